/* New records in files of the template's names, and its metadata with three dicts made anew. A tensor that the
 * template does not have is one chunk. */
#include "checkpoint/format/dcp/dcp.h"

#include <string.h>

#define MODULE "torch.distributed.checkpoint.metadata"
#define FIRST_FILE "__0_0.distcp"

typedef struct {
    const char *name;
    VFile contents;
} DataFile;

typedef struct {
    const WriteJob *job;
    Arena *scratch;
    Map files_by_name;
    VEC(DataFile *) files;
    Pickle *values, *records, *paths; /* state_dict_metadata, storage_data and planner_data */
} Writer;

static VFile *data_file(Writer *writer, const char *name) {
    DataFile *file = map_get(&writer->files_by_name, name);
    if (!file) {
        file = NEW(writer->job->arena, DataFile);
        *file = (DataFile){name, {.arena = writer->job->arena}};
        map_put(writer->scratch, &writer->files_by_name, name, file);
        VEC_PUSH(writer->scratch, &writer->files, file);
    }
    return &file->contents;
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

/* Without a mix, the template's record is copied. box is NULL for the whole tensor. */
static Error *write_record(Writer *writer, const DcpRecord *record, const Mix *mix, const Box *box) {
    Arena *scratch = writer->scratch;
    VFile *file = data_file(writer, record->file);
    uint64_t offset = file->size;
    Pickle *info = pickle_copy(scratch, record->info);
    if (mix) {
        VFile archive = {.arena = writer->job->arena};
        TRY(torch_write_tensor(mix, box, &archive));
        vfile_add_file(file, &archive);
        if (record->is_compressed)
            pickle_set(scratch, info, "transform_descriptors", pickle_new(scratch, PICKLE_NONE));
    } else {
        vfile_add_copy(file, record->bytes, 0, record->length);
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

static Error *write_template(Writer *writer, const DcpMetadata *template) {
    const WriteJob *job = writer->job;
    const DcpValue *values = template->values.items;
    const Output **outputs = NEW_ARRAY(writer->scratch, const Output *, template->values.count);
    for (size_t i = 0; i < job->output_count; i++)
        if (!job->outputs[i]->is_added)
            outputs[(const DcpValue *)job->outputs[i]->entry->origin - values] = job->outputs[i];

    FOR_EACH (value, template->values) {
        const Output *output = outputs[value - values];
        if (!is_shown(writer, value, output))
            continue;
        pickle_add(writer->scratch, writer->values, value->key,
                   describe_as(writer, value, output ? output->mix : NULL));
        if (value->path)
            pickle_add(writer->scratch, writer->paths, value->key, value->path);
    }
    FOR_EACH (record, template->records) {
        const Output *output = record->value ? outputs[record->value - values] : NULL;
        if (record->value && is_shown(writer, record->value, output))
            TRY_IN(write_record(writer, record, output ? output->mix : NULL, &record->box), "cannot show \"%s\"",
                   record->value->name);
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

static Error *write_new_tensor(Writer *writer, const Output *output) {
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
    return write_record(writer, &(DcpRecord){.index = index, .info = info, .file = FIRST_FILE}, output->mix, NULL);
}

static Error *write_metadata(const Writer *writer, const DcpMetadata *template, Tree *tree, const char *folder) {
    Arena *scratch = writer->scratch;
    Pickle *root = template ? pickle_copy(scratch, template->root) : new_instance(writer, MODULE, "Metadata");
    pickle_set(scratch, root, "state_dict_metadata", writer->values);
    pickle_set(scratch, root, "storage_data", writer->records);
    if (!template || pickle_is_true(pickle_get(root, "planner_data")))
        pickle_set(scratch, root, "planner_data", writer->paths);
    Text text = {.arena = scratch};
    TRY(pickle_write(root, NULL, NULL, &text));
    VFile file = {.arena = writer->job->arena};
    vfile_add_literal(&file, text.data, text.length);
    return tree_add_file(tree, path_join(scratch, folder, DCP_METADATA), &file);
}

Error *dcp_write_folder(const WriteJob *job, Tree *tree, const char *folder) {
    AUTO(arena) Arena *scratch = arena_new();
    Writer writer = {.job = job,
                     .scratch = scratch,
                     .values = pickle_new(scratch, PICKLE_DICT),
                     .records = pickle_new(scratch, PICKLE_DICT),
                     .paths = pickle_new(scratch, PICKLE_DICT)};
    const DcpMetadata *template = job->is_native ? job->model->detail : NULL;
    if (template)
        TRY(write_template(&writer, template));
    for (size_t i = 0; i < job->output_count; i++) {
        Output *output = job->outputs[i];
        if (output->fate != FATE_DROPPED)
            output->file = *folder ? folder : ".";
        if (!template || (output->is_added && output->mix))
            TRY_IN(write_new_tensor(&writer, output), "cannot show \"%s\"", output->id);
    }
    FOR_EACH (file, writer.files)
        TRY(tree_add_file(tree, path_join(scratch, folder, (*file)->name), &(*file)->contents));
    return write_metadata(&writer, template, tree, folder);
}
