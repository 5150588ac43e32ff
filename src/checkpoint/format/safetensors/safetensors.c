/*  | u64 N | N bytes: {"name": {"dtype", "shape", "data_offsets": [begin, end]}, "__metadata__": {...}} | data |
 *
 * Offsets count from the start of the data, which the tensors must cover with no hole or overlap. */
#include "checkpoint/format/safetensors/safetensors.h"
#include "checkpoint/naming/keys.h"
#include "checkpoint/naming/steps.h"
#include "core/base/map.h"
#include "core/io/json.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8 };
#define METADATA "__metadata__"

static const char *const dtype_names[DTYPE_COUNT] = {
    [DTYPE_F64] = "F64",
    [DTYPE_F32] = "F32",
    [DTYPE_F16] = "F16",
    [DTYPE_BF16] = "BF16",
    [DTYPE_C64] = "C64",
    [DTYPE_BOOL] = "BOOL",
    [DTYPE_I8] = "I8",
    [DTYPE_U8] = "U8",
    [DTYPE_I16] = "I16",
    [DTYPE_U16] = "U16",
    [DTYPE_I32] = "I32",
    [DTYPE_U32] = "U32",
    [DTYPE_I64] = "I64",
    [DTYPE_U64] = "U64",
    [DTYPE_F8_E4M3] = "F8_E4M3",
    [DTYPE_F8_E5M2] = "F8_E5M2",
    [DTYPE_F8_E4M3FNUZ] = "F8_E4M3FNUZ",
    [DTYPE_F8_E5M2FNUZ] = "F8_E5M2FNUZ",
    [DTYPE_F8_E8M0] = "F8_E8M0",
    [DTYPE_F4] = "F4",
    [DTYPE_F6_E2M3] = "F6_E2M3",
    [DTYPE_F6_E3M2] = "F6_E3M2",
};

static bool recognise(Scan *scan, const Bytes *bytes, const uint8_t *head) {
    (void)scan, (void)bytes;
    uint64_t length = load_little_endian(head, LENGTH_BYTES);
    return head[LENGTH_BYTES] == '{' && length >= 2 && length >> 48 == 0 && memcmp(head, "PK\3\4", 4) != 0;
}

typedef struct {
    Entry entry;
    uint64_t begin;
    size_t position;
} Found;

typedef struct {
    Scan *scan;
    Arena *scratch;
    WeightFile *file;
    uint64_t data_start;
    VEC(Found) found;
} Header;

static Error *read_metadata(Header *header, const cJSON *metadata, Span text) {
    if (cJSON_IsNull(metadata))
        return NULL;
    bool is_valid = cJSON_IsObject(metadata);
    for (const cJSON *item = metadata->child; item; item = item->next)
        is_valid &= cJSON_IsString(item);
    if (!is_valid)
        return error_new("it must map names to strings");
    const char *progress = json_get_string(metadata, PROGRESS_METADATA);
    if (progress)
        string_to_count(progress, &header->scan->catalog->progress);
    header->file->detail = arena_substring(header->scan->arena, text.start, text.length);
    return NULL;
}

static Error *read_tensor(Header *header, const char *name, const cJSON *item) {
    const char *dtype_name = json_get_string(item, "dtype");
    DType dtype = DTYPE_COUNT - 1;
    while (dtype != DTYPE_NONE && !(dtype_name && string_equal(dtype_names[dtype], dtype_name)))
        dtype--;
    if (dtype == DTYPE_NONE)
        return error_new("unknown dtype \"%s\"", dtype_name ? dtype_name : "");
    uint64_t shape[MAX_RANK], offsets[MAX_RANK], size;
    unsigned rank, offset_count;
    TRY(json_to_shape(json_get(item, "shape"), shape, &rank));
    TRY(shape_size(dtype, shape, rank, &size));
    AUTO(error) Error *bad_offsets = json_to_shape(json_get(item, "data_offsets"), offsets, &offset_count);
    if (bad_offsets || offset_count != 2 || offsets[1] < offsets[0])
        return error_new("data_offsets must be [begin, end]");
    if (offsets[1] - offsets[0] != size)
        return error_new("its shape and dtype need %" PRIu64 " bytes, but its offsets span %" PRIu64, size,
                         offsets[1] - offsets[0]);
    const Bytes *bytes = header->file->bytes;
    if (!range_within(header->data_start, offsets[1], bytes->size))
        return error_hint(error_new("truncated: it ends at byte %" PRIu64 ", but the file has %" PRIu64,
                                    header->data_start + offsets[1], bytes->size),
                          "Wait for the save or copy to finish, or leave this checkpoint out.");
    Arena *arena = header->scan->arena;
    Found found = {{.name = arena_string(arena, name), .file = header->file}, offsets[0], header->found.count};
    TRY(tensor_contiguous(arena, dtype, shape, rank, bytes, header->data_start + offsets[0], &found.entry.tensor));
    VEC_PUSH(header->scratch, &header->found, found);
    return NULL;
}

static Error *read_member(void *context, const char *name, Span value) {
    Header *header = context;
    bool is_metadata = string_equal(name, METADATA);
    if (is_metadata && header->file->detail)
        return error_new("\"%s\" is listed twice", name);
    if (!is_metadata && header->found.count >= MAX_TENSORS)
        return error_new("more than the limit of 1,000,000 tensors");
    /* Member by member, since a tree of the whole header would be many times its size. */
    _Alignas(max_align_t) char buffer[256];
    AUTO(arena) Arena *arena = arena_in(buffer, sizeof buffer);
    const cJSON *item;
    TRY_IN(json_parse(arena, value, &item), "\"%s\"", name);
    TRY_IN(is_metadata ? read_metadata(header, item, value) : read_tensor(header, name, item), "\"%s\"", name);
    return NULL;
}

static int compare_found(const void *left, const void *right) {
    const Found *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    if (a->entry.tensor->size != b->entry.tensor->size)
        return a->entry.tensor->size < b->entry.tensor->size ? -1 : 1;
    return a->position < b->position ? -1 : 1;
}

/* The stock writer lists tensors in order of name and of offset, which spares a table and a sort. */
static Error *sort_and_check_names(Header *header) {
    bool has_sorted_names = true, has_sorted_data = true;
    for (const Found *next = header->found.items + 1; next < header->found.items + header->found.count; next++) {
        has_sorted_names &= strcmp(next[-1].entry.name, next->entry.name) < 0;
        has_sorted_data &= compare_found(next - 1, next) < 0;
    }
    Map names = {0};
    FOR_EACH (found, header->found) {
        if (!has_sorted_names && map_put(header->scratch, &names, found->entry.name, found))
            return error_new("\"%s\" is listed twice", found->entry.name);
    }
    if (!has_sorted_data)
        qsort(header->found.items, header->found.count, sizeof(Found), compare_found);
    return NULL;
}

static Error *read_file(Scan *scan, Model *model, WeightFile *file) {
    uint8_t prefix[LENGTH_BYTES];
    TRY(bytes_read(file->bytes, scan->reading, 0, sizeof prefix, prefix));
    uint64_t length = load_little_endian(prefix, sizeof prefix);
    if (length > MAX_JSON_BYTES)
        return error_new("its header of %" PRIu64 " bytes is over the limit of 100 MB", length);
    AUTO(arena) Arena *scratch = arena_new();
    const Bytes *header_bytes;
    char *text;
    TRY(bytes_range(scratch, file->bytes, LENGTH_BYTES, length, NULL, &header_bytes));
    TRY(bytes_load(scratch, header_bytes, scan->reading, MAX_JSON_BYTES, &text));
    Header header = {.scan = scan, .scratch = scratch, .file = file, .data_start = LENGTH_BYTES + length};
    TRY(json_each_member(scratch, (Span){text, length}, read_member, &header));

    if (header.found.count)
        TRY(sort_and_check_names(&header));
    uint64_t end = 0;
    FOR_EACH (found, header.found) {
        if (found->begin != end)
            return error_new("\"%s\" %s", found->entry.name,
                             found->begin < end ? "overlaps another tensor" : "has a hole before it");
        end += found->entry.tensor->size;
        TRY(catalog_add_entry(scan->catalog, model, found->entry));
    }
    if (header.data_start + end != file->bytes->size)
        return error_new("%" PRIu64 " trailing bytes belong to no tensor", file->bytes->size - header.data_start - end);
    return NULL;
}

typedef struct {
    Text others;
    bool has_hash;
} HashFilter;

static Error *filter_member(void *context, const char *key, Span value) {
    HashFilter *filter = context;
    if (key_is(key, KEY_HASH) && !key_is(key, KEY_HASH_OF_OTHER)) {
        filter->has_hash = true;
        return NULL;
    }
    text_add(&filter->others, filter->others.length > 1 ? "," : "");
    json_quote(&filter->others, key);
    text_add(&filter->others, ":");
    text_append(&filter->others, value.start, value.length);
    return NULL;
}

/* The template's hash of its own tensors is false of the view's, and tools identify a model by it. */
static Error *drop_hashes(Arena *arena, Span *metadata) {
    HashFilter filter = {.others = {.arena = arena}};
    text_add(&filter.others, "{");
    TRY(json_each_member(arena, *metadata, filter_member, &filter));
    text_add(&filter.others, "}");
    if (filter.has_hash)
        *metadata = (Span){filter.others.data, filter.others.length};
    return NULL;
}

/* transformers 4 refuses a file whose metadata names no format. */
static Error *add_metadata(Text *header, const char *kept) {
    Span metadata = {"{\"format\":\"pt\"}", strlen("{\"format\":\"pt\"}")}, format;
    if (kept) {
        metadata = (Span){kept, strlen(kept)};
        TRY(drop_hashes(header->arena, &metadata));
        TRY(json_find_member(header->arena, metadata, "format", &format));
        if (!format.start)
            TRY(json_set_member(header->arena, metadata, "format", "\"pt\"", &metadata));
    }
    text_add(header, "{\"" METADATA "\":");
    text_append(header, metadata.start, metadata.length);
    return NULL;
}

static Error *check_writable(const Output *output, const char *name) {
    DType dtype = output->mix ? output->mix->dtype : DTYPE_NONE;
    if (!dtype_names[dtype] && !(dtype == DTYPE_F4_X2 && mix_rank(output->mix)))
        return error_new("safetensors has no dtype for %s", output->mix ? dtype_info(dtype)->name : "it");
    const char *at = name;
    uint32_t code;
    for (size_t length; (length = utf8_decode(at, &code));)
        at += length;
    return *at || string_equal(name, METADATA) ? error_new("safetensors does not allow this name") : NULL;
}

static void describe_tensor(Text *header, const char *name, const Mix *mix, uint64_t begin) {
    uint64_t shape[MAX_RANK];
    unsigned rank = mix_rank(mix);
    for (unsigned axis = 0; axis < rank; axis++)
        shape[axis] = mix_shape(mix)[axis] << (mix->dtype == DTYPE_F4_X2 && axis == rank - 1);
    text_add(header, ",");
    json_quote(header, name);
    text_format(header,
                ":{\"dtype\":\"%s\",\"shape\":", dtype_names[mix->dtype == DTYPE_F4_X2 ? DTYPE_F4 : mix->dtype]);
    json_add_shape(header, shape, rank);
    text_format(header, ",\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", begin, begin + mix_size(mix, NULL));
}

static size_t alignment_of(const Output *output) {
    return output->mix ? min_u64(max_u64(dtype_size(output->mix->dtype), 1), LENGTH_BYTES) : 1;
}

static Error *write_file(const WriteJob *job, VFile *out) {
    AUTO(arena) Arena *scratch = arena_new();
    Text header = {.arena = scratch};
    VFile data = {.arena = scratch};
    text_repeat(&header, 0, LENGTH_BYTES);
    TRY(add_metadata(&header, job->template_file ? job->template_file->detail : NULL));
    /* Widest first keeps every tensor aligned, with no padding between them. */
    for (size_t alignment = LENGTH_BYTES; alignment; alignment /= 2) {
        for (size_t i = 0; i < job->output_count; i++) {
            const Output *output = job->outputs[i];
            if (output->fate == FATE_DROPPED || alignment_of(output) != alignment)
                continue;
            const char *name = output_stored_name(job, output);
            Error *error = check_writable(output, name);
            if (error)
                return error_hint(error_context(error, "\"%s\"", name), "To leave it out: --drop '%s'", output->id);
            describe_tensor(&header, name, output->mix, data.size);
            vfile_add_mix(&data, output->mix, NULL);
        }
    }
    text_add(&header, "}");
    text_repeat(&header, ' ', -header.length % LENGTH_BYTES);
    uint64_t length = header.length - LENGTH_BYTES;
    if (length > MAX_JSON_BYTES)
        return error_hint(error_new("the header would be over the limit of 100 MB"),
                          "Split the file with --shard-size.");
    for (size_t i = 0; i < LENGTH_BYTES; i++)
        header.data[i] = (char)(length >> 8 * i & 0xff);
    vfile_add_literal(out, header.data, header.length);
    vfile_add_file(out, &data);
    return NULL;
}

const Format safetensors_format = {
    .name = "safetensors",
    .recognise = recognise,
    .folder_file = "model.safetensors",
    .is_flat = true,
    .read_file = read_file,
    .write_file = write_file,
};
