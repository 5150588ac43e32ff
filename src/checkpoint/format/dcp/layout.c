/* New records in files of the template's names, and its metadata with three dicts made anew. A tensor that the
 * template does not have is one chunk. */
#include "checkpoint/format/dcp/dcp_private.h"

#include <string.h>

#define MODULE "torch.distributed.checkpoint.metadata"
#define FIRST_FILE "__0_0.distcp"

typedef struct {
    const WriteJob *job;
    DcpLayout *layout;
    Arena *scratch;
    const DcpMetadata *template; /* NULL for a flat job */
    Map files, envelopes;
    Pickle *values, *records, *paths; /* state_dict_metadata, storage_data and planner_data */
} Writer;

/* The template's .metadata is read again here, so it may disagree with the catalog. */
MAKES_ERROR static Error *changed(void) {
    return error_because(CAUSE_SOURCE_CHANGED, DCP_METADATA " has changed since it was read");
}

static DcpFile *data_file(Writer *writer, const char *name) {
    DcpLayout *layout = writer->layout;
    DcpFile *file = map_get(&writer->files, name);
    if (!file) {
        file = NEW(layout->arena, DcpFile);
        file->name = arena_string(layout->arena, name);
        file->template_file = map_get(&layout->folder->files, name);
        map_put(writer->scratch, &writer->files, file->name, file);
        VEC_PUSH(layout->arena, &layout->files, file);
    }
    return file;
}

static Error *find_envelope(Writer *writer, const Mix *mix, const Box *box, const DcpEnvelope **found) {
    uint64_t key[1 + MAX_RANK] = {mix->dtype};
    size_t key_size = (1 + mix_rank(mix)) * sizeof *key;
    for (unsigned axis = 0; axis < mix_rank(mix); axis++)
        key[1 + axis] = box ? box->extent[axis] : mix_shape(mix)[axis];
    *found = map_get_bytes(&writer->envelopes, key, key_size);
    if (*found)
        return NULL;
    AUTO(arena) Arena *scratch = arena_new();
    VFile archive = {.arena = scratch};
    TRY(torch_write_tensor(mix, box, &archive));
    Arena *arena = writer->layout->arena;
    DcpEnvelope *envelope = NEW(arena, DcpEnvelope);
    *envelope = (DcpEnvelope){.head = {.arena = arena}, .tail = {.arena = arena}, .size = archive.size};
    if (archive.checksums.count)
        envelope->checksum = archive.checksums.items[0];
    Text *side = &envelope->head;
    FOR_EACH (extent, archive.extents) {
        if (extent->literal)
            text_append(side, extent->literal, extent->length);
        else
            side = &envelope->tail;
    }
    map_put_bytes(writer->scratch, &writer->envelopes, arena_copy(writer->scratch, key, key_size), key_size, envelope);
    *found = envelope;
    return NULL;
}

/* box is NULL for the whole tensor. */
static Error *add_mix_row(Writer *writer, DcpFile *file, size_t output, const Box *box) {
    Arena *arena = writer->layout->arena;
    const Mix *mix = writer->job->outputs[output]->mix;
    DcpRow row = {.output = output};
    TRY(find_envelope(writer, mix, box, &row.envelope));
    size_t size = mix_rank(mix) * sizeof(uint64_t);
    if (box && size)
        row.box = (Box){arena_copy(arena, box->start, size), arena_copy(arena, box->extent, size)};
    VEC_PUSH(arena, &file->rows, row);
    LateChecksum sum = row.envelope->checksum;
    uint64_t base = file->size;
    if (sum.length)
        VEC_PUSH(arena, &file->checksums,
                 (LateChecksum){base + sum.start, sum.length, {base + sum.places[0], base + sum.places[1]}});
    file->size = min_u64(base + row.envelope->size, MAX_FILE_BYTES);
    return NULL;
}

static Pickle *new_instance(const Writer *writer, const char *module, const char *class_name) {
    return pickle_new_object(writer->scratch, CALL_NEW, pickle_new_global(writer->scratch, module, class_name), NULL);
}

static const Pickle *new_call(const Writer *writer, const char *module, const char *name, const Pickle *argument) {
    return pickle_new_object(writer->scratch, CALL_REDUCE, pickle_new_global(writer->scratch, module, name),
                             PICKLE_TUPLE_OF(writer->scratch, argument));
}

static const Pickle *new_size(const Writer *writer, const uint64_t *numbers, unsigned rank) {
    return new_call(writer, "torch", "Size", pickle_new_shape(writer->scratch, numbers, rank));
}

static Error *copy_info(const Writer *writer, const DcpRecord *record, Pickle **info) {
    const Pickle *original = record->info;
    if (!writer->template || !pickle_is(original, PICKLE_FOLDED)) {
        *info = pickle_copy(writer->scratch, original);
        return NULL;
    }
    /* It is a copy already, and is pickled as any other copy is. */
    TRY(pickle_unfold(writer->template->folds, writer->scratch, &original));
    *info = (Pickle *)original;
    (*info)->is_unshared = false;
    if (pickle_has_items(pickle_part(original, PART_STATE)))
        ((Pickle *)original->items[PART_STATE])->is_unshared = false;
    return NULL;
}

/* Without a mix, the template's record is copied. */
static Error *write_record(Writer *writer, const DcpRecord *record, Output *const *output) {
    Arena *scratch = writer->scratch;
    const WriteJob *job = writer->job;
    DcpFile *file = data_file(writer, record->file);
    uint64_t offset = file->size;
    Pickle *info = NULL;
    TRY(copy_info(writer, record, &info));
    if (output && (*output)->mix) {
        TRY(add_mix_row(writer, file, (size_t)(output - job->outputs), record->value ? &record->box : NULL));
        if (record->is_compressed)
            pickle_set(scratch, info, "transform_descriptors", pickle_new(scratch, PICKLE_NONE));
    } else {
        if (!file->template_file || !range_within(record->offset, record->length, file->template_file->size))
            return changed();
        VEC_PUSH(writer->layout->arena, &file->rows, (DcpRow){.offset = record->offset, .length = record->length});
        file->size = min_u64(offset + record->length, MAX_FILE_BYTES);
    }
    pickle_set(scratch, info, "offset", pickle_new_int(scratch, (int64_t)offset));
    pickle_set(scratch, info, "length", pickle_new_int(scratch, (int64_t)(file->size - offset)));
    pickle_add(scratch, writer->records, record->index, info);
    return NULL;
}

static const Pickle *describe_as(const Writer *writer, const DcpValue *value, const Mix *mix) {
    if (!mix || mix->dtype == value->dtype)
        return value->description;
    Pickle *description = pickle_copy(writer->scratch, value->description);
    Pickle *properties = pickle_copy(writer->scratch, pickle_get(description, "properties"));
    properties->items[PART_STATE]->items[0] = torch_dtype_global(writer->scratch, mix->dtype);
    pickle_set(writer->scratch, description, "properties", properties);
    return description;
}

static bool is_shown(const Writer *writer, const DcpValue *value, const Output *output) {
    if (value->dtype)
        return output && output->fate != FATE_DROPPED;
    return !(writer->job->hide_train_state && value->is_train_state);
}

static bool is_shaped(const DcpValue *value, const Mix *mix) {
    return tensor_same_shape(&(Tensor){.rank = value->rank, .shape = value->shape},
                             &(Tensor){.rank = mix_rank(mix), .shape = mix_shape(mix)});
}

/* For each value, its place in the job, or NULL. */
static Error *find_outputs(const Writer *writer, Output *const ***places) {
    const WriteJob *job = writer->job;
    const DcpMetadata *template = writer->template;
    if (template->values.count != writer->layout->folder->value_count)
        return changed();
    *places = NEW_ARRAY(writer->scratch, Output *const *, template->values.count);
    for (size_t i = 0; i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        if (output->is_added)
            continue;
        size_t number = *(const size_t *)output->entry->origin;
        const DcpValue *value = &template->values.items[number];
        if (!value->dtype || (output->mix && !is_shaped(value, output->mix)))
            return changed();
        (*places)[number] = &job->outputs[i];
    }
    return NULL;
}

static Error *write_template(Writer *writer) {
    const DcpMetadata *template = writer->template;
    const DcpValue *values = template->values.items;
    Output *const **places = NULL;
    TRY(find_outputs(writer, &places));
    FOR_EACH (value, template->values) {
        const Output *output = places[value - values] ? *places[value - values] : NULL;
        if (!is_shown(writer, value, output))
            continue;
        pickle_add(writer->scratch, writer->values, value->key,
                   describe_as(writer, value, output ? output->mix : NULL));
        if (value->path)
            pickle_add(writer->scratch, writer->paths, value->key, value->path);
    }
    FOR_EACH (record, template->records) {
        Output *const *place = record->value ? places[record->value - values] : NULL;
        if (record->value && is_shown(writer, record->value, place ? *place : NULL))
            TRY_IN(write_record(writer, record, place), "cannot show \"%s\"", record->value->name);
    }
    return NULL;
}

static const Pickle *describe_whole(const Writer *writer, const Mix *mix, const Pickle *origin) {
    Arena *scratch = writer->scratch;
    const Pickle *size = new_size(writer, mix_shape(mix), mix_rank(mix)), *no = pickle_new_bool(scratch, false);
    const Pickle *layout =
        new_call(writer, "torch.serialization", "_get_layout", pickle_new_string(scratch, "torch.strided"));
    const Pickle *contiguous = new_call(writer, MODULE, "_MEM_FORMAT_ENCODING", pickle_new_int(scratch, 0));
    Pickle *properties = new_instance(writer, MODULE, "TensorProperties");
    properties->items[PART_STATE] =
        PICKLE_TUPLE_OF(scratch, torch_dtype_global(scratch, mix->dtype), layout, no, contiguous, no);

    Pickle *chunk = new_instance(writer, MODULE, "ChunkStorageMetadata"), *chunks = pickle_new(scratch, PICKLE_LIST);
    pickle_set(scratch, chunk, "offsets", origin);
    pickle_set(scratch, chunk, "sizes", size);
    pickle_append(scratch, chunks, chunk);
    Pickle *description = new_instance(writer, MODULE, "TensorStorageMetadata");
    pickle_set(scratch, description, "properties", properties);
    pickle_set(scratch, description, "size", size);
    pickle_set(scratch, description, "chunks", chunks);
    return description;
}

/* The keys of a dotted root, and then the name. */
static const Pickle *new_path(const Writer *writer, const char *root, const char *name) {
    Arena *scratch = writer->scratch;
    VEC(const Pickle *) keys = {0};
    while (*root) {
        size_t length = strcspn(root, ".");
        VEC_PUSH(scratch, &keys, pickle_new_string(scratch, arena_substring(scratch, root, length)));
        root += length + (root[length] == '.');
    }
    VEC_PUSH(scratch, &keys, pickle_new_string(scratch, name));
    return pickle_new_items(scratch, PICKLE_TUPLE, keys.items, keys.count);
}

static Error *write_new_tensor(Writer *writer, Output *const *place) {
    const Output *output = *place;
    static const uint64_t zeros[MAX_RANK];
    Arena *scratch = writer->scratch;
    if (dtype_size(output->mix->dtype) == 0)
        return error_new("a distributed checkpoint cannot hold its dtype, %s", dtype_info(output->mix->dtype)->name);
    const char *root = writer->job->is_native && output->root ? output->root : "";
    const Pickle *name = pickle_new_string(scratch, output_stored_name(writer->job, output));
    const Pickle *origin = new_size(writer, zeros, mix_rank(output->mix));
    pickle_add(scratch, writer->values, name, describe_whole(writer, output->mix, origin));
    pickle_add(scratch, writer->paths, name, new_path(writer, root, output->name));

    Pickle *index = new_instance(writer, MODULE, "MetadataIndex");
    pickle_set(scratch, index, "fqn", name);
    pickle_set(scratch, index, "index", pickle_new_int(scratch, 0));
    pickle_set(scratch, index, "offset", origin);
    Pickle *info = new_instance(writer, "torch.distributed.checkpoint.filesystem", "_StorageInfo");
    pickle_set(scratch, info, "relative_path", pickle_new_string(scratch, FIRST_FILE));
    return write_record(writer, &(DcpRecord){.index = index, .info = info, .file = FIRST_FILE}, place);
}

/* A folded object holds no other, so each is written before the next takes its room. */
static Error *unfold(void *folds, const Pickle *parent, const Pickle *key, const Pickle **node) {
    (void)parent, (void)key;
    return pickle_unfold(folds, NULL, node);
}

static Error *write_metadata(const Writer *writer) {
    Arena *scratch = writer->scratch;
    const DcpMetadata *template = writer->template;
    Pickle *root = template ? pickle_copy(scratch, template->root) : new_instance(writer, MODULE, "Metadata");
    pickle_set(scratch, root, "state_dict_metadata", writer->values);
    pickle_set(scratch, root, "storage_data", writer->records);
    if (!template || pickle_is_true(pickle_get(root, "planner_data")))
        pickle_set(scratch, root, "planner_data", writer->paths);
    writer->layout->metadata.arena = writer->layout->arena;
    return pickle_write(root, unfold, template ? template->folds : NULL, &writer->layout->metadata);
}

Error *dcp_lay_out(const WriteJob *job, DcpLayout *layout) {
    AUTO(arena) Arena *scratch = arena_new();
    DcpMetadata template;
    Writer writer = {.job = job,
                     .layout = layout,
                     .scratch = scratch,
                     .template = job->is_native ? &template : NULL,
                     .values = pickle_new(scratch, PICKLE_DICT),
                     .records = pickle_new(scratch, PICKLE_DICT),
                     .paths = pickle_new(scratch, PICKLE_DICT)};
    if (job->is_native) {
        const Bytes *bytes = layout->folder->metadata;
        TRY_IN(dcp_parse(scratch, bytes, job->reading, &template), "%s", bytes->name);
        TRY(write_template(&writer));
    }
    for (size_t i = 0; i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        if (!job->is_native || (output->is_added && output->mix))
            TRY_IN(write_new_tensor(&writer, &job->outputs[i]), "cannot show \"%s\"", output->id);
    }
    return write_metadata(&writer);
}
