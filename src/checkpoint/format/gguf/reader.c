#include "checkpoint/format/gguf/gguf_private.h"
#include "checkpoint/naming/gguf_names.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    const char *name;
    GgufTensor *tensor;
    uint64_t offset;
} Listed;

static bool recognise(Scan *scan, const Bytes *bytes, const uint8_t *head) {
    (void)scan, (void)bytes;
    return memcmp(head, GGUF_MAGIC, strlen(GGUF_MAGIC)) == 0;
}

static Error *read_counts(Cursor *cursor, uint64_t *tensor_count, uint64_t *key_count) {
    uint64_t magic, version;
    TRY(cursor_number(cursor, 4, &magic));
    TRY(cursor_number(cursor, 4, &version));
    if (version && version % (1 << 24) == 0)
        return error_new("is a big-endian GGUF file, which avgfs does not read\n"
                         "To convert it in place: gguf-convert-endian FILE little");
    /* Version 3 only added big-endian files. */
    if (version != 2 && version != GGUF_VERSION)
        return error_new("is GGUF version %" PRIu64 ", but avgfs reads 2 and 3", version);
    TRY(cursor_number(cursor, 8, tensor_count));
    TRY(cursor_number(cursor, 8, key_count));
    return *tensor_count > MAX_TENSORS ? error_new("more than the limit of 1,000,000 tensors") : NULL;
}

static Error *read_listed(Cursor *cursor, Arena *arena, Listed *listed) {
    uint64_t rank, type;
    TRY(cursor_number(cursor, 4, &rank));
    if (rank > MAX_RANK)
        return error_new("its rank of %" PRIu64 " is over the limit of %d", rank, MAX_RANK);
    uint64_t *shape = NEW_ARRAY(arena, uint64_t, rank);
    for (uint64_t axis = rank; axis-- > 0;)
        TRY(cursor_number(cursor, 8, &shape[axis]));
    TRY(cursor_number(cursor, 4, &type));
    if (!gguf_type(type))
        return error_new("unknown tensor type %" PRIu64, type);
    listed->tensor = NEW(arena, GgufTensor);
    *listed->tensor = (GgufTensor){.type = (uint32_t)type, .rank = (unsigned)rank, .shape = shape};
    return cursor_number(cursor, 8, &listed->offset);
}

static Error *stored_size(const GgufTensor *tensor, uint64_t *size) {
    const TensorType *type = gguf_type(tensor->type);
    TRY(shape_size(type->dtype ? type->dtype : DTYPE_U8, tensor->shape, tensor->rank, size));
    if (type->dtype)
        return NULL;
    if (!tensor->rank || tensor->shape[tensor->rank - 1] % type->block_elements)
        return error_new("its rows are not whole %s blocks of %u", type->name, type->block_elements);
    *size = *size / type->block_elements * type->block_bytes;
    return NULL;
}

static Error *add_entry(Scan *scan, Model *model, WeightFile *file, const Listed *listed, uint64_t start) {
    GgufTensor *tensor = listed->tensor;
    const TensorType *type = gguf_type(tensor->type);
    uint64_t size;
    TRY(stored_size(tensor, &size));
    if (!range_within(start, size, file->bytes->size))
        return gguf_truncated(file->bytes, start + size);
    Entry entry = {.name = listed->name, .file = file, .origin = tensor};
    if (type->dtype) {
        TRY(tensor_contiguous(scan->arena, type->dtype, tensor->shape, tensor->rank, file->bytes, start,
                              &tensor->stored));
        entry.tensor = tensor->stored;
        return catalog_add_entry(scan->catalog, model, entry);
    }
    TRY(tensor_contiguous(scan->arena, DTYPE_U8, &size, 1, file->bytes, start, &tensor->stored));
    entry.opaque = type->name;
    entry.is_quantised = true;
    entry.shown_dtype = gguf_may_narrow(entry.name, tensor->shape, tensor->rank) ? DTYPE_F16 : DTYPE_F32;
    if (type->decode)
        TRY(gguf_decoded(scan->arena, type, tensor->stored, tensor->shape, tensor->rank, &entry.dequantized));
    return catalog_add_entry(scan->catalog, model, entry);
}

static Error *read_part(Scan *scan, Model *model, WeightFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    Cursor cursor = {.arena = scratch, .bytes = file->bytes, .reading = scan->reading};
    GgufFile *gguf = file->detail = NEW(scan->arena, GgufFile);
    gguf->bytes = file->bytes;
    uint64_t tensor_count = 0, key_count = 0;
    TRY(read_counts(&cursor, &tensor_count, &key_count));
    TRY(cursor_keys(&cursor, scan->arena, key_count, gguf));
    VEC(Listed) list = {0};
    while (list.count < tensor_count) {
        Listed listed = {0};
        TRY(cursor_name(&cursor, scan->arena, &listed.name));
        TRY_IN(read_listed(&cursor, scan->arena, &listed), "\"%s\"", listed.name);
        VEC_PUSH(scratch, &list, listed);
    }
    uint64_t data_start = cursor.at + -cursor.at % gguf->alignment, end = 0;
    FOR_EACH (listed, list) {
        if (listed->offset != end)
            return error_new("\"%s\" %s", listed->name,
                             listed->offset < end ? "overlaps another tensor" : "has a hole before it");
        TRY_IN(add_entry(scan, model, file, listed, data_start + end), "\"%s\"", listed->name);
        end += listed->tensor->stored->size;
        end += -end % gguf->alignment;
    }
    if (data_start + end < file->bytes->size)
        return error_new("%" PRIu64 " trailing bytes belong to no tensor", file->bytes->size - data_start - end);
    return NULL;
}

static Error *check_part(Arena *arena, const Model *model, const WeightFile *file) {
    const GgufFile *gguf = file->detail;
    NamePart named = name_part(file->name);
    if (gguf->part_count <= 1 && named.count <= 1 && !gguf->part)
        return NULL;
    if (gguf->part_count > MAX_PARTS)
        return error_new("more than the limit of 65,535 parts");
    if (gguf->part_count <= 1 || gguf->part >= gguf->part_count)
        return error_new("its name or keys say that it is split, but they state no such part");
    if (named.number != gguf->part + 1 || named.count != gguf->part_count)
        return error_new("holds part %" PRIu64 " of %" PRIu64 " of a model, so its name must end as in %s",
                         gguf->part + 1, gguf->part_count,
                         name_of_part(arena, path_base(file->name), gguf->part + 1, gguf->part_count));
    if (gguf->part != model->files.count - 1)
        return error_new("is only part %" PRIu64 " of a model, which is named by its first: %s", named.number,
                         name_of_part(arena, file->name, 1, named.count));
    return NULL;
}

static Error *read_later_parts(Scan *scan, Arena *scratch, Model *model, const WeightFile *first) {
    const GgufFile *gguf = first->detail;
    for (uint64_t number = 2; number <= gguf->part_count; number++) {
        const char *name = name_of_part(scratch, first->name, number, gguf->part_count);
        const Bytes *bytes;
        Error *error = store_open(scan->store, path_join(scratch, model->folder, name), &bytes);
        if (error)
            return error_hint(error, "The model has %" PRIu64 " parts. Restore this one, or leave the checkpoint out.",
                              gguf->part_count);
        TRY(scan_into_model(scan, name, bytes, model));
    }
    FOR_EACH (file, model->files) {
        uint64_t total = ((const GgufFile *)(*file)->detail)->tensor_total;
        if (gguf->part_count > 1 && total != model->entries.count)
            return error_new("its parts hold %zu tensors, but %s counts %" PRIu64, model->entries.count, (*file)->name,
                             total);
    }
    return NULL;
}

/* The first part reads the others. */
static Error *read_file(Scan *scan, Model *model, WeightFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    if (model->index_name)
        return error_new("is a GGUF file, which no index file may name");
    TRY(read_part(scan, model, file));
    TRY(check_part(scratch, model, file));
    if (model->files.count > 1)
        return NULL;
    model->all_weights = true;
    TRY(read_later_parts(scan, scratch, model, file));
    Map names = {0};
    FOR_EACH (entry, model->entries) {
        if (map_put(scratch, &names, entry->name, entry))
            return error_new("\"%s\" is listed twice", entry->name);
    }
    return NULL;
}

const Format gguf_format = {
    .name = "gguf",
    .recognise = recognise,
    .folder_file = "model.gguf",
    .is_flat = true,
    .read_file = read_file,
    .write_file = gguf_write_file,
    .has_parts = true,
    .converter = "llama.cpp's convert_hf_to_gguf.py",
    .choose_dtype = gguf_choose_dtype,
    .note_encoding = gguf_note_encoding,
};
