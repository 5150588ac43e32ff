/* One array: a file of its own, or a member of an npz. */
#include "checkpoint/format/numpy/numpy_private.h"

#include <inttypes.h>
#include <string.h>

Error *npy_describe(Arena *arena, const NpyHeader *header, const Bytes *bytes, uint64_t data_offset, Entry *entry) {
    if (!header->dtype) {
        entry->opaque = "no plain numbers";
        return NULL;
    }
    uint64_t size = 0, strides[MAX_RANK], held = bytes->size - data_offset;
    TRY(shape_size(header->dtype, header->shape, header->rank, &size));
    if (held < size)
        return error_new("it is truncated, or still being written: it holds %" PRIu64 " of %" PRIu64 " bytes", held,
                         size);
    if (held > size)
        return error_new("%" PRIu64 " bytes follow its array; if they are further arrays, save them all as one npz",
                         held - size);
    for (unsigned axis = 0; size && axis < header->rank; axis++)
        strides[axis] = axis ? strides[axis - 1] * header->shape[axis - 1] : dtype_size(header->dtype);
    Piece piece = {.box.extent = header->shape,
                   .stride = header->is_fortran && size ? strides : NULL,
                   .bytes = bytes,
                   .offset = data_offset,
                   .flags = header->is_big_endian ? PIECE_BIG_ENDIAN : 0};
    return tensor_from_pieces(arena, header->dtype, header->shape, header->rank, &piece, 1, &entry->tensor);
}

Error *npy_write_output(const Output *output, VFile *out) {
    const Mix *mix = output->mix;
    const char *descr = mix->dtype == DTYPE_BF16 ? "<V2" : dtype_info(mix->dtype)->numpy;
    if (!descr)
        return error_hint(error_new("\"%s\": NumPy has no dtype for %s", output->name, dtype_info(mix->dtype)->name),
                          "To leave it out: --drop '%s'", output->id);
    AUTO(arena) Arena *scratch = arena_new();
    Text header = {.arena = scratch};
    npy_add_header(&header, descr, mix_shape(mix), mix_rank(mix));
    vfile_add_literal(out, header.data, header.length);
    vfile_add_mix(out, mix, NULL);
    return NULL;
}

Error *npy_refuse_shards(const WriteJob *job) {
    return job->shard_size ? error_usage("the option shard-size does not apply to NumPy's files") : NULL;
}

static bool recognise(Scan *scan, const Bytes *bytes, const uint8_t *head) {
    (void)scan, (void)bytes;
    return !memcmp(head, NPY_MAGIC, strlen(NPY_MAGIC));
}

static Error *read_array(Scan *scan, const Bytes *bytes, Entry *entry) {
    AUTO(arena) Arena *scratch = arena_new();
    uint8_t preamble[NPY_PREAMBLE_BYTES] = {0};
    size_t length = 0;
    NpyHeader header;
    TRY(bytes_read(bytes, scan->reading, 0, min_u64(sizeof preamble, bytes->size), preamble));
    TRY(npy_header_length(preamble, bytes->size, &length));
    char *text = NEW_ARRAY(scratch, char, length + 1);
    TRY(bytes_read(bytes, scan->reading, 0, length, text));
    TRY(npy_parse_header(text, length, &header));
    return npy_describe(scan->arena, &header, bytes, length, entry);
}

static Error *read_file(Scan *scan, Model *model, WeightFile *file) {
    Entry entry = {.name = "tensor", .file = file};
    TRY(read_array(scan, file->bytes, &entry));
    return entry.tensor ? catalog_add_entry(scan->catalog, model, entry) : error_new("it holds no plain numbers");
}

static Error *write_file(const WriteJob *job, VFile *out) {
    TRY(npy_refuse_shards(job));
    const Output *only = NULL;
    size_t count = 0;
    for (size_t i = 0; i < job->output_count; i++) {
        if (job->outputs[i]->mix)
            only = job->outputs[i], count++;
    }
    if (count != 1)
        return error_new("an npy file holds one array, and there are %zu\nUse npz instead.", count);
    return npy_write_output(only, out);
}

const Format npy_format = {
    .name = "npy",
    .recognise = recognise,
    .folder_file = "weights.npy",
    .is_flat = true,
    .read_file = read_file,
    .write_file = write_file,
};
