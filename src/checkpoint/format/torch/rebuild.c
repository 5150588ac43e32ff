/* How PyTorch pickles storages and tensors.
 *
 *     storage     the persistent id ("storage", type, key, location, count[, view])
 *     tensor      _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks[, flags])
 *                 _rebuild_tensor_v3(storage, offset, shape, strides, requires_grad, hooks, dtype[, flags])
 *     parameter   _rebuild_parameter(tensor, ...)
 *     subclass    _rebuild_from_type_v2(function, class, that function's arguments, state)
 */
#include "checkpoint/format/torch/torch_private.h"

#include <inttypes.h>

enum { ID_TAG, ID_TYPE, ID_KEY, ID_LOCATION, ID_COUNT, ID_VIEW };
enum { ARG_STORAGE, ARG_OFFSET, ARG_SHAPE, ARG_STRIDES, ARG_REQUIRES_GRAD, ARG_HOOKS, ARG_DTYPE };
enum { SUBCLASS_FUNCTION = 0, SUBCLASS_ARGUMENTS = 2, MAX_WRAPPERS = 4 };

/* The first type of a dtype is the one to write. The rest are only read. */
static const struct {
    const char *name;
    DType dtype;
} storage_types[] = {
    {"FloatStorage", DTYPE_F32},   {"BFloat16Storage", DTYPE_BF16},    {"HalfStorage", DTYPE_F16},
    {"DoubleStorage", DTYPE_F64},  {"LongStorage", DTYPE_I64},         {"IntStorage", DTYPE_I32},
    {"ShortStorage", DTYPE_I16},   {"CharStorage", DTYPE_I8},          {"ByteStorage", DTYPE_U8},
    {"BoolStorage", DTYPE_BOOL},   {"ComplexFloatStorage", DTYPE_C64}, {"ComplexDoubleStorage", DTYPE_C128},
    {"UntypedStorage", DTYPE_U8},  {"_UntypedStorage", DTYPE_U8},      {"QInt8Storage", DTYPE_I8},
    {"QUInt8Storage", DTYPE_U8},   {"QInt32Storage", DTYPE_I32},       {"QUInt4x2Storage", DTYPE_U8},
    {"QUInt2x4Storage", DTYPE_U8},
};

const char *torch_storage_type(DType dtype) {
    for (size_t i = 0; i < COUNT_OF(storage_types); i++)
        if (storage_types[i].dtype == dtype)
            return storage_types[i].name;
    return NULL;
}

static DType storage_dtype(const Pickle *type) {
    const char *name = pickle_global_name(type);
    for (size_t i = 0; i < COUNT_OF(storage_types); i++)
        if (string_equal(storage_types[i].name, name))
            return storage_types[i].dtype;
    return DTYPE_NONE;
}

DType torch_dtype_of(const Pickle *global) {
    const char *name = pickle_global_name(global);
    DType dtype = name && pickle_is_global(global, "torch", name) ? dtype_from_name(name) : DTYPE_NONE;
    return dtype != DTYPE_NONE && dtype_size(dtype) ? dtype : DTYPE_NONE;
}

const Pickle *torch_dtype_global(Arena *arena, DType dtype) {
    return pickle_new_global(arena, "torch", dtype_info(dtype)->name);
}

static bool to_count(const Pickle *node, uint64_t *count) {
    int64_t value;
    if (!pickle_to_int(node, &value) || value < 0)
        return false;
    *count = (uint64_t)value;
    return true;
}

bool torch_is_storage(const Pickle *node) {
    return pickle_is(node, PICKLE_PERSISTENT) &&
           string_equal(pickle_string(pickle_at(node->items[0], ID_TAG)), "storage");
}

Error *torch_storage_id(const Pickle *node, StorageId *id) {
    const Pickle *fields = torch_is_storage(node) ? node->items[0] : NULL, *view = pickle_at(fields, ID_VIEW);
    *id = (StorageId){.key = pickle_string(pickle_at(fields, ID_KEY)), .type = pickle_at(fields, ID_TYPE)};
    bool is_sound = id->key && pickle_is(id->type, PICKLE_GLOBAL) && to_count(pickle_at(fields, ID_COUNT), &id->count);
    /* Up to PyTorch 0.4, a storage could be a range of another. */
    if (is_sound && pickle_length(view))
        is_sound = to_count(pickle_at(view, 1), &id->first) && to_count(pickle_at(view, 2), &id->count);
    if (!is_sound)
        return error_new("the description of a storage is damaged");
    id->dtype = storage_dtype(id->type);
    return id->dtype ? NULL : error_new("the storage type %s is not supported", pickle_global_name(id->type));
}

/* The record, and the range of it that the storage is. */
static Error *find_storage(const TorchFile *file, const StorageId *id, Piece *piece, uint64_t *size) {
    *piece = (Piece){.bytes = map_get(&file->records, id->key), .flags = file->is_big_endian ? PIECE_BIG_ENDIAN : 0};
    if (!piece->bytes)
        return error_new("the file lacks the data of storage \"%s\"", id->key);
    if (!checked_multiply(id->first, dtype_size(id->dtype), &piece->offset) ||
        !checked_multiply(id->count, dtype_size(id->dtype), size) ||
        !range_within(piece->offset, *size, piece->bytes->size))
        return error_new("storage \"%s\" has %" PRIu64 " bytes, too few for its %" PRIu64 " elements", id->key,
                         piece->bytes->size, id->count);
    return NULL;
}

Error *torch_storage_tensor(Arena *arena, const TorchFile *file, const StorageId *id, const Tensor **tensor) {
    Piece piece;
    uint64_t size;
    TRY(find_storage(file, id, &piece, &size));
    if (!size)
        return tensor_contiguous(arena, id->dtype, &id->count, 1, piece.bytes, 0, tensor);
    piece.box.extent = &id->count;
    return tensor_from_pieces(arena, id->dtype, &id->count, 1, &piece, 1, tensor);
}

typedef struct {
    const Pickle *function, *arguments;
} Call;

static Call call_of(const Pickle *node) {
    return (Call){pickle_part(node, PART_CALLABLE), pickle_part(node, PART_ARGUMENTS)};
}

static bool calls(Call call, const char *prefix) {
    return pickle_is(call.function, PICKLE_GLOBAL) && string_starts(call.function->text, prefix);
}

static bool is_parameter(Call call) {
    return calls(call, "torch._utils\n_rebuild_parameter") ||
           pickle_is_global(call.function, "torch.nn.parameter", "Parameter");
}

static bool is_subclass(Call call) {
    return calls(call, "torch._tensor\n_rebuild_from_type") || calls(call, "torch.tensor\n_rebuild_from_type");
}

static Call inner_call(Call subclass) {
    return (Call){pickle_at(subclass.arguments, SUBCLASS_FUNCTION), pickle_at(subclass.arguments, SUBCLASS_ARGUMENTS)};
}

static Call unwrap(const Pickle *node) {
    Call call = call_of(node);
    for (int i = 0; i < MAX_WRAPPERS; i++) {
        if (is_subclass(call))
            call = inner_call(call);
        else if (is_parameter(call) || calls(call, "torch._utils\n_rebuild_device_tensor_from_cpu_tensor"))
            call = call_of(pickle_at(call.arguments, 0));
        else
            break;
    }
    return call;
}

bool torch_is_tensor(const Pickle *node) {
    Call call = call_of(node);
    return pickle_is(node, PICKLE_TENSOR) || calls(call, "torch._utils\n_rebuild_") || is_subclass(call) ||
           (is_parameter(call) && pickle_length(call.arguments));
}

bool torch_is_module(const Pickle *node) {
    return pickle_get(pickle_part(node, PART_STATE), "_modules") != NULL;
}

static bool has_dtype_argument(Call call) {
    return calls(call, "torch._utils\n_rebuild_tensor_v3");
}

bool torch_is_quantised(const Pickle *node) {
    return calls(unwrap(node), "torch._utils\n_rebuild_qtensor");
}

const char *torch_opaque_kind(const Pickle *node) {
    Call call = unwrap(node);
    if (pickle_is(node, PICKLE_TENSOR))
        return NULL;
    if (calls(call, "torch._utils\n_rebuild_tensor"))
        return has_dtype_argument(call) && !torch_dtype_of(pickle_at(call.arguments, ARG_DTYPE)) ? "raw-bits" : NULL;
    if (calls(call, "torch._utils\n_rebuild_sparse"))
        return "sparse";
    if (torch_is_quantised(node))
        return "quantised";
    if (calls(call, "torch._utils\n_rebuild_meta"))
        return "meta";
    return calls(call, "torch._utils\n_rebuild_nested") ? "nested" : "custom";
}

bool torch_requires_grad(const Pickle *node) {
    return pickle_is_true(pickle_at(unwrap(node).arguments, ARG_REQUIRES_GRAD));
}

static const Pickle *wrap_like(Arena *arena, const Pickle *original, const Pickle *plain, int depth) {
    Call call = call_of(original);
    bool wraps_call = is_subclass(call) && pickle_length(call.arguments) > SUBCLASS_ARGUMENTS;
    if (depth == MAX_WRAPPERS || !(wraps_call || (is_parameter(call) && call.arguments->count)))
        return plain;
    Pickle *wrapper = pickle_copy(arena, original), *arguments = pickle_copy(arena, call.arguments);
    wrapper->items[PART_ARGUMENTS] = arguments;
    arguments->is_unshared = true;
    if (wraps_call) {
        arguments->items[SUBCLASS_FUNCTION] = plain->items[PART_CALLABLE];
        arguments->items[SUBCLASS_ARGUMENTS] = plain->items[PART_ARGUMENTS];
    } else {
        arguments->items[0] = wrap_like(arena, arguments->items[0], plain, depth + 1);
    }
    return wrapper;
}

const Pickle *torch_wrap_like(Arena *arena, const Pickle *original, const Pickle *plain) {
    return wrap_like(arena, original, plain, 0);
}

typedef struct {
    DType dtype;
    unsigned rank;
    uint64_t offset, shape[MAX_RANK], strides[MAX_RANK];
} Layout;

static Error *read_layout(Call call, Layout *layout) {
    unsigned stride_count;
    if (pickle_length(pickle_at(call.arguments, ARG_SHAPE)) > MAX_RANK)
        return error_new("its rank is over the limit of %d", MAX_RANK);
    if (!to_count(pickle_at(call.arguments, ARG_OFFSET), &layout->offset) ||
        !pickle_to_shape(pickle_at(call.arguments, ARG_SHAPE), layout->shape, &layout->rank) ||
        !pickle_to_shape(pickle_at(call.arguments, ARG_STRIDES), layout->strides, &stride_count) ||
        stride_count != layout->rank)
        return error_new("its offset, shape or strides are damaged");
    return NULL;
}

/* Turns the elements of a layout that has some into bytes. False if it reaches past the storage. */
static bool scale_layout(Layout *layout, uint64_t storage_size) {
    uint64_t size = dtype_size(layout->dtype), last, span;
    if (!checked_multiply(layout->offset, size, &layout->offset))
        return false;
    last = layout->offset;
    for (unsigned axis = 0; axis < layout->rank; axis++) {
        uint64_t *stride = &layout->strides[axis];
        if (layout->shape[axis] == 1)
            *stride = 0; /* it means nothing, and PyTorch leaves any number there */
        if (!checked_multiply(*stride, size, stride) || !checked_multiply(*stride, layout->shape[axis] - 1, &span) ||
            !checked_add(last, span, &last))
            return false;
    }
    return range_within(last, size, storage_size);
}

static bool is_contiguous(const Layout *layout) {
    uint64_t expected = dtype_size(layout->dtype);
    for (unsigned axis = layout->rank; axis--; expected *= layout->shape[axis])
        if (layout->shape[axis] != 1 && layout->strides[axis] != expected)
            return false;
    return true;
}

static Error *read_tensor(Arena *arena, const TorchFile *file, Call call, const Tensor **tensor) {
    StorageId id;
    Piece piece;
    uint64_t storage_size, size;
    TRY(torch_storage_id(pickle_at(call.arguments, ARG_STORAGE), &id));
    TRY(find_storage(file, &id, &piece, &storage_size));
    bool has_dtype = has_dtype_argument(call);
    Layout layout = {.dtype = has_dtype ? torch_dtype_of(pickle_at(call.arguments, ARG_DTYPE)) : id.dtype};
    TRY(read_layout(call, &layout));
    TRY(shape_size(layout.dtype, layout.shape, layout.rank, &size));
    if (!size)
        return tensor_contiguous(arena, layout.dtype, layout.shape, layout.rank, piece.bytes, 0, tensor);
    if (!scale_layout(&layout, storage_size))
        return error_new("it reaches past the end of its storage");
    const Pickle *flags = pickle_at(call.arguments, ARG_DTYPE + has_dtype);
    piece.flags |= pickle_is_true(pickle_get(flags, "conj")) ? PIECE_CONJUGATE : 0;
    piece.flags |= pickle_is_true(pickle_get(flags, "neg")) ? PIECE_NEGATE : 0;
    piece.box.extent = layout.shape;
    piece.stride = is_contiguous(&layout) ? NULL : layout.strides;
    piece.offset += layout.offset;
    return tensor_from_pieces(arena, layout.dtype, layout.shape, layout.rank, &piece, 1, tensor);
}

Error *torch_tensor_at(Arena *arena, const TorchFile *file, const Pickle *node, const Tensor **tensor) {
    *tensor = pickle_is(node, PICKLE_TENSOR) ? node->tensor : NULL;
    if (*tensor || !torch_is_tensor(node) || torch_opaque_kind(node))
        return NULL;
    return read_tensor(arena, file, unwrap(node), tensor);
}
