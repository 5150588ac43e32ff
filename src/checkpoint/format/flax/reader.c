#include "checkpoint/format/flax/flax_private.h"
#include "checkpoint/format/pytree.h"

#include <inttypes.h>

enum { MAX_NODES = 4 * MAX_TENSORS, MAX_DEPTH = 100, HEADERS_PROBED = 100000, LONGEST_DTYPE = 64 };

typedef struct {
    Scan *scan;
    Model *model;
    WeightFile *file;
    Unpacker unpacker;
    size_t node_count;
} Reader;

typedef struct {
    const char *dtype_name;
    uint64_t shape[MAX_RANK];
    unsigned rank;
    Packed data;
} Array;

static bool is_array(const Packed *packed) {
    return packed->kind == PACKED_EXTENSION &&
           (packed->extension == EXTENSION_ARRAY || packed->extension == EXTENSION_SCALAR);
}

static bool is_container(const Packed *packed) {
    return packed->kind == PACKED_MAP || packed->kind == PACKED_LIST;
}

static Error *expect(Unpacker *unpacker, PackedKind kind, Packed *packed) {
    TRY(unpack_next(unpacker, packed));
    return packed->kind == kind ? NULL : error_new("it is not a shape, a dtype and data");
}

static Error *read_shape_and_dtype(Arena *arena, Unpacker *unpacker, Array *array) {
    Packed packed;
    TRY(expect(unpacker, PACKED_LIST, &packed));
    TRY(expect(unpacker, PACKED_LIST, &packed));
    if (packed.number > MAX_RANK)
        return error_new("it has more than the limit of %d axes", MAX_RANK);
    array->rank = (unsigned)packed.number;
    for (unsigned axis = 0; axis < array->rank; axis++) {
        TRY(expect(unpacker, PACKED_COUNT, &packed));
        array->shape[axis] = packed.number;
    }
    TRY(expect(unpacker, PACKED_STRING, &packed));
    return unpack_string(arena, unpacker, &packed, LONGEST_DTYPE, &array->dtype_name);
}

static Error *find_first_array(Unpacker *unpacker, bool *is_found) {
    AUTO(arena) Arena *scratch = arena_new();
    for (uint64_t seen = 0, left = 1; left && seen < HEADERS_PROBED; seen++, left--) {
        Packed packed;
        TRY(unpack_header(unpacker, &packed));
        if (!seen && !is_container(&packed))
            break;
        if (is_array(&packed)) {
            TRY(read_shape_and_dtype(scratch, unpacker, &(Array){0}));
            *is_found = true;
            break;
        }
        unpacker->offset += packed.kind == PACKED_EXTENSION ? packed.number : 0;
        left += is_container(&packed) ? packed.number << (packed.kind == PACKED_MAP) : 0;
    }
    return NULL;
}

/* There is no magic number, so it takes an array to tell. */
static bool recognise(Scan *scan, const Bytes *bytes, const uint8_t *head) {
    bool is_found = false;
    if (*head < 0x80)
        return false;
    AUTO(error) Error *error = find_first_array(&(Unpacker){.bytes = bytes, .reading = scan->reading}, &is_found);
    /* If the system failed, reading will say so. */
    return is_found || (error && error_is_from_system(error));
}

static Error *read_key(Reader *reader, FlaxNode *node) {
    Packed key;
    TRY(unpack_next(&reader->unpacker, &key));
    node->has_number_key = key.kind == PACKED_COUNT;
    if (!node->has_number_key)
        return unpack_string(reader->scan->arena, &reader->unpacker, &key, MAX_PYTREE_NAME, &node->key);
    node->key = arena_format(reader->scan->arena, "%" PRIu64, key.number);
    return NULL;
}

static Error *read_node(Reader *reader, FlaxNode *node, unsigned depth) {
    Arena *arena = reader->scan->arena;
    if (depth > MAX_DEPTH || ++reader->node_count > MAX_NODES)
        return error_new("it passes the limit of %d values, nested %d deep", MAX_NODES, MAX_DEPTH);
    TRY(unpack_next(&reader->unpacker, &node->packed));
    for (uint64_t i = 0; is_container(&node->packed) && i < node->packed.number; i++) {
        FlaxNode *child = NEW(arena, FlaxNode);
        if (node->packed.kind == PACKED_MAP)
            TRY(read_key(reader, child));
        else
            child->key = arena_format(arena, "%" PRIu64, i);
        TRY(read_node(reader, child, depth + 1));
        VEC_PUSH(arena, &node->children, child);
    }
    node->end = reader->unpacker.offset;
    return NULL;
}

static const FlaxNode *child_named(const FlaxNode *node, const char *key) {
    FOR_EACH (child, node->children) {
        if (string_equal((*child)->key, key))
            return *child;
    }
    return NULL;
}

/* flax finds the members of a tuple by their keys, so those must count up. */
static bool is_tuple(const FlaxNode *node) {
    for (size_t i = 0; node && i < node->children.count; i++) {
        int64_t index;
        if (!string_to_count(node->children.items[i]->key, &index) || (uint64_t)index != i)
            return false;
    }
    return node && is_container(&node->packed);
}

static Error *read_array(Reader *reader, const FlaxNode *node, Array *array, const Bytes **data) {
    if (!is_array(&node->packed))
        return error_new("a chunk is no array");
    reader->unpacker.offset = node->packed.body;
    TRY(read_shape_and_dtype(reader->scan->arena, &reader->unpacker, array));
    TRY(expect(&reader->unpacker, PACKED_BINARY, &array->data));
    if (reader->unpacker.offset != node->end)
        return error_new("its data does not end where the array does");
    return bytes_range(reader->scan->arena, reader->file->bytes, array->data.body, array->data.number, NULL, data);
}

static Error *read_chunked(Reader *reader, FlaxNode *node, Array *array, const Bytes **data) {
    const FlaxNode *shape = child_named(node, "shape"), *chunks = child_named(node, "chunks");
    if (!is_tuple(shape) || !is_tuple(chunks) || shape->children.count > MAX_RANK || !chunks->children.count)
        return error_new("its shape or its chunks are missing or out of order");
    FOR_EACH (extent, shape->children) {
        if ((*extent)->packed.kind != PACKED_COUNT)
            return error_new("its shape is not of counts");
        array->shape[array->rank++] = (*extent)->packed.number;
    }
    const Bytes **parts = NEW_ARRAY(reader->scan->arena, const Bytes *, chunks->children.count);
    for (size_t i = 0; i < chunks->children.count; i++) {
        Array chunk = {0};
        TRY(read_array(reader, chunks->children.items[i], &chunk, &parts[i]));
        if (chunk.rank != 1 || (i && !string_equal(chunk.dtype_name, array->dtype_name)))
            return error_new("its chunks are not flat arrays of one dtype");
        array->dtype_name = chunk.dtype_name;
        node->chunk_elements = max_u64(node->chunk_elements, chunk.shape[0]);
    }
    return bytes_chain(reader->scan->arena, parts, chunks->children.count, data);
}

static Error *add_entry(Reader *reader, FlaxNode *node, const char *name) {
    Arena *arena = reader->scan->arena;
    Array array = {0};
    const Bytes *data = NULL;
    TRY(is_array(&node->packed) ? read_array(reader, node, &array, &data) : read_chunked(reader, node, &array, &data));
    Entry entry = {.name = arena_string(arena, name), .file = reader->file, .origin = node};
    node->is_entry = true;
    DType dtype = dtype_from_name(array.dtype_name);
    if (!dtype_size(dtype)) {
        entry.opaque = array.dtype_name;
        return catalog_add_entry(reader->scan->catalog, reader->model, entry);
    }
    uint64_t size;
    TRY(shape_size(dtype, array.shape, array.rank, &size));
    if (size != data->size)
        return error_new("it holds %" PRIu64 " bytes, but its shape needs %" PRIu64, data->size, size);
    TRY(tensor_contiguous(arena, dtype, array.shape, array.rank, data, 0, &entry.tensor));
    return catalog_add_entry(reader->scan->catalog, reader->model, entry);
}

static Error *add_entries(Reader *reader, const FlaxNode *parent, Text *name) {
    size_t length = name->length;
    FOR_EACH (each, parent->children) {
        FlaxNode *node = *each;
        name->length = length;
        text_format(name, "%s%s", parent == reader->file->detail ? "" : ".", node->key);
        if (name->length > MAX_PYTREE_NAME)
            return error_new("a name is over the limit of %d bytes", MAX_PYTREE_NAME);
        if (is_array(&node->packed) || child_named(node, CHUNKED_MARK))
            TRY_IN(add_entry(reader, node, name->data), "\"%s\"", name->data);
        else
            TRY(add_entries(reader, node, name));
    }
    return NULL;
}

static Error *read_file(Scan *scan, Model *model, WeightFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    Reader reader = {scan, model, file, {.bytes = file->bytes, .reading = scan->reading}, 0};
    FlaxNode *top = file->detail = NEW(scan->arena, FlaxNode);
    TRY(read_node(&reader, top, 0));
    if (top->end != file->bytes->size)
        return error_new("%" PRIu64 " trailing bytes follow its values", file->bytes->size - top->end);
    if (child_named(top, CHUNKED_MARK))
        return error_new("it is one array with no name");
    TRY(add_entries(&reader, top, &(Text){.arena = scratch}));
    const FlaxNode *step = child_named(top, "step");
    if (step && step->packed.kind == PACKED_COUNT && step->packed.number <= INT64_MAX && scan->catalog->step == NO_STEP)
        scan->catalog->step = (int64_t)step->packed.number;
    return pytree_finish_model(scan, model);
}

const Format flax_format = {
    .name = "flax",
    .is_pytree = true,
    .recognise = recognise,
    .folder_file = "flax_model.msgpack",
    .read_file = read_file,
    .write_file = flax_write_file,
};
