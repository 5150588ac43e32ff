/* The keys keep the template's bytes and order, but for those that describe the file itself. */
#include "checkpoint/format/gguf/gguf_private.h"

#include <string.h>

#define KEY_FILE_TYPE "general.file_type"
#define KEY_QUANTISATION_VERSION "general.quantization_version"

enum { FILE_F32 = 0, FILE_F16 = 1, FILE_Q8_0 = 7, FILE_BF16 = 32, QUANTISATION_VERSION = 2 };

typedef struct {
    const char *name;
    ValueType type;
    uint64_t value;
    bool is_settled; /* it is written, or must not be */
} OwnKey;
typedef VEC(OwnKey) OwnKeys;

static bool is_dequantized(const Model *model) {
    FOR_EACH (entry, model->entries) {
        if (entry->dequantized && entry->tensor)
            return true;
    }
    return false;
}

static OwnKeys list_own_keys(Arena *arena, const WriteJob *job) {
    OwnKeys keys = {0};
    if (job->part == 0 && (job->dtype || is_dequantized(job->model))) {
        uint64_t type = job->quantises             ? FILE_Q8_0
                        : job->dtype == DTYPE_F32  ? FILE_F32
                        : job->dtype == DTYPE_BF16 ? FILE_BF16
                                                   : FILE_F16;
        VEC_PUSH(arena, &keys, (OwnKey){KEY_FILE_TYPE, VALUE_U32, type, false});
    }
    if (job->part == 0 && job->quantises)
        VEC_PUSH(arena, &keys, (OwnKey){KEY_QUANTISATION_VERSION, VALUE_U32, QUANTISATION_VERSION, false});
    bool is_whole = job->part_count == 1;
    VEC_PUSH(arena, &keys, (OwnKey){KEY_PART, VALUE_U16, job->part, is_whole});
    VEC_PUSH(arena, &keys, (OwnKey){KEY_PART_COUNT, VALUE_U16, job->part_count, is_whole});
    VEC_PUSH(arena, &keys, (OwnKey){KEY_TENSOR_TOTAL, VALUE_I32, job->tensor_total, is_whole});
    return keys;
}

static void add_name(Text *text, const char *name) {
    text_little_endian(text, strlen(name), 8);
    text_add(text, name);
}

/* Gives the number of keys that it added. */
static size_t settle_key(VFile *keys, OwnKey *key) {
    if (key->is_settled)
        return 0;
    key->is_settled = true;
    Text text = {.arena = keys->arena};
    add_name(&text, key->name);
    text_little_endian(&text, key->type, 4);
    text_little_endian(&text, key->value, key->type == VALUE_U16 ? 2 : 4);
    vfile_add_shared(keys, text.data, text.length);
    return 1;
}

/* template is NULL for a later part. Gives the number of keys. */
static size_t add_keys(VFile *keys, const GgufFile *template, OwnKeys *own_keys) {
    size_t count = 0;
    if (template && template->keys.count) {
        uint64_t from = template->keys.items[0].start;
        FOR_EACH (key, template->keys) {
            OwnKey *own = NULL;
            FOR_EACH (each, *own_keys)
                own = string_equal(each->name, key->name) ? each : own;
            if (own) {
                vfile_add_copy(keys, template->bytes, from, key->start - from);
                from = key->end;
            }
            count += own ? settle_key(keys, own) : 1;
        }
        vfile_add_copy(keys, template->bytes, from, template->keys.items[template->keys.count - 1].end - from);
    }
    FOR_EACH (own, *own_keys)
        count += settle_key(keys, own);
    return count;
}

static const Mix *copy_of(Arena *arena, const Tensor *tensor) {
    const Tensor **terms = NEW(arena, const Tensor *);
    *terms = tensor;
    return arena_copy(arena, &(Mix){.op = MIX_COPY, .dtype = tensor->dtype, .term_count = 1, .terms = terms},
                      sizeof(Mix));
}

static Error *describe(const WriteJob *job, const Output *output, GgufTensor *tensor) {
    if (!output->mix) {
        *tensor = *(const GgufTensor *)output->entry->origin;
        return NULL;
    }
    *tensor = (GgufTensor){.type = TYPE_Q8_0, .rank = mix_rank(output->mix), .shape = mix_shape(output->mix)};
    if (output->encoding)
        return gguf_quantised(job->arena, job->kernel, output, &tensor->stored);
    if (!gguf_type_of_dtype(output->mix->dtype, &tensor->type))
        return error_hint(error_new("GGUF has no type for %s", dtype_info(output->mix->dtype)->name),
                          "To leave it out: --drop '%s'", output->id);
    return NULL;
}

static void pad(VFile *file, uint64_t alignment) {
    static const uint8_t zeros[MAX_ALIGNMENT];
    vfile_add_shared(file, zeros, -file->size % alignment);
}

Error *gguf_write_file(const WriteJob *job, VFile *out) {
    if (job->part_count > MAX_PARTS)
        return error_new("more than the limit of 65,535 parts\nGive a larger --shard-size.");
    AUTO(arena) Arena *scratch = arena_new();
    const GgufFile *template = job->part == 0 ? job->model->files.items[0]->detail : NULL;
    uint64_t alignment = template ? template->alignment : USUAL_ALIGNMENT, tensor_count = 0;
    Text start = {.arena = scratch}, list = {.arena = scratch};
    VFile keys = {.arena = job->arena}, data = {.arena = scratch};
    for (size_t i = 0; i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        if (output->fate == FATE_DROPPED)
            continue;
        const char *name = output_stored_name(job, output);
        GgufTensor tensor;
        TRY_IN(describe(job, output, &tensor), "\"%s\"", name);
        add_name(&list, name);
        text_little_endian(&list, tensor.rank, 4);
        for (unsigned axis = tensor.rank; axis-- > 0;)
            text_little_endian(&list, tensor.shape[axis], 8);
        text_little_endian(&list, tensor.type, 4);
        text_little_endian(&list, data.size, 8);
        vfile_add_mix(&data, tensor.stored ? copy_of(job->arena, tensor.stored) : output->mix, NULL);
        pad(&data, alignment);
        tensor_count++;
    }
    OwnKeys own_keys = list_own_keys(scratch, job);
    text_add(&start, GGUF_MAGIC);
    text_little_endian(&start, GGUF_VERSION, 4);
    text_little_endian(&start, tensor_count, 8);
    text_little_endian(&start, add_keys(&keys, template, &own_keys), 8);
    vfile_add_literal(out, start.data, start.length);
    vfile_add_file(out, &keys);
    vfile_add_literal(out, text_string(&list), list.length);
    pad(out, alignment);
    vfile_add_file(out, &data);
    return NULL;
}
