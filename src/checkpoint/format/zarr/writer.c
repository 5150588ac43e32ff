/* Decides where each tensor of a view lies in a store, and on what grid. */
#include "checkpoint/format/zarr/zarr_private.h"
#include "checkpoint/naming/keys.h"

#include <string.h>

#define NEW_CHUNK_BYTES (16 * MIB)

typedef struct {
    const WriteJob *job;
    Arena *arena;
    Tree *tree;
    const char *folder;
    int version;
    const ZarrStore *template; /* NULL unless the model is a zarr store */
    bool keeps_hierarchy;
    VEC(ZarrOutput) outputs;
    Map groups, arrays; /* the paths taken */
    Map roots;          /* the template's spelling of each root, as a path */
} Writer;

/* As one file name that no other name maps to, and that zarr does not use. */
static const char *escape_name(Arena *arena, const char *name) {
    Text text = {.arena = arena};
    for (const char *at = name; *at;) {
        size_t length = utf8_printable(at);
        bool is_reserved = at == name && (*at == '.' || string_equal(name, "zarr.json"));
        if (length == 0 || is_reserved || strchr("/\\%", *at)) {
            text_format(&text, "%%%02X", (unsigned char)*at++);
        } else {
            text_append(&text, at, length);
            at += length;
        }
    }
    return *name ? text.data : "%";
}

/* A dotted name and its path have the same length, so the end of one is the end of the other. */
static const char *path_from_root(Arena *arena, const Output *output) {
    const ZarrNode *node = zarr_node_of(output->entry);
    if (node && *node->path && string_ends(output->entry->name, output->name)) {
        const char *end = node->path + strlen(node->path) - strlen(output->name);
        if (end == node->path || end[-1] == '/')
            return end;
    }
    return escape_name(arena, output->name);
}

/* Notes what comes before the name in an array's path: "model/" or "model." for the root "model". */
static void note_root(Writer *writer, const Output *output, const char *path) {
    if (!output->root || map_get(&writer->roots, output->root) || !string_ends(output->entry->name, output->name))
        return;
    size_t length = strlen(output->entry->name) - strlen(output->name);
    map_put(writer->arena, &writer->roots, output->root, arena_substring(writer->arena, path, length));
}

static const char *array_path(Writer *writer, const Output *output) {
    const ZarrNode *node = zarr_node_of(output->entry);
    bool is_lone = node && !*node->path && writer->job->output_count == 1;
    if (node && !output->is_added && (is_lone || (*node->path && writer->keeps_hierarchy))) {
        note_root(writer, output, node->path);
        return node->path;
    }
    const char *root = writer->keeps_hierarchy && output->root ? map_get(&writer->roots, output->root) : NULL;
    return arena_format(writer->arena, "%s%s", root ? root : "", path_from_root(writer->arena, output));
}

static void add_group(Writer *writer, const char *path) {
    if (map_put(writer->arena, &writer->groups, path, path))
        return;
    bool is_templates = writer->template && (writer->keeps_hierarchy || !*path);
    const ZarrNode *node = is_templates ? map_get(&writer->template->nodes, path) : NULL;
    if (node && !node->metadata.array)
        VEC_PUSH(writer->arena, &writer->outputs, (ZarrOutput){.node = *node});
    else if (!writer->job->is_native || !writer->template || !writer->template->is_megatron)
        VEC_PUSH(writer->arena, &writer->outputs, (ZarrOutput){.node.path = path});
}

static void add_groups_above(Writer *writer, const char *path) {
    while (*path) {
        path = path_folder(writer->arena, path);
        add_group(writer, path);
    }
}

static void add_template_groups(Writer *writer) {
    bool hides_train_state = writer->job->hide_train_state || !writer->job->is_native;
    for (size_t i = 0; i < writer->template->groups.count; i++) {
        const char *path = writer->template->groups.items[i]->path;
        if (hides_train_state && key_is(arena_substring(writer->arena, path, strcspn(path, "/")), KEY_TRAIN_STATE))
            continue;
        add_group(writer, path);
        add_groups_above(writer, path);
    }
}

/* Trailing axes stay whole while they fit. The first that does not is split evenly, so that little is padded. */
static const uint64_t *new_chunk_shape(Arena *arena, const ZarrArray *array) {
    uint64_t *shape = NEW_ARRAY(arena, uint64_t, array->rank);
    uint64_t room = NEW_CHUNK_BYTES / dtype_size(array->dtype);
    for (unsigned axis = array->rank; axis-- > 0;) {
        uint64_t extent = max_u64(array->shape[axis], 1);
        shape[axis] = divide_up(extent, divide_up(extent, room));
        room = max_u64(room / extent, 1);
    }
    return shape;
}

static ZarrArray *raw_array(const Writer *writer, const Mix *mix, const ZarrArray *like) {
    ZarrArray *array = NEW(writer->arena, ZarrArray);
    *array = (ZarrArray){.version = writer->version, .dtype = mix->dtype, .rank = mix_rank(mix)};
    array->shape = mix_shape(mix);
    array->chunk_shape = like ? like->chunk_shape : new_chunk_shape(writer->arena, array);
    array->keys = writer->version == 2 ? (ZarrKeys){false, '.'} : (ZarrKeys){true, '/'};
    if (like && like->version == writer->version) {
        array->keys = like->keys;
        array->dimension_names = like->dimension_names;
        array->is_spelled_void = like->is_spelled_void && like->dtype == mix->dtype && writer->job->is_native;
    }
    return array;
}

static Error *plan_array(const Writer *writer, const Output *output, const char *path, ZarrOutput *array) {
    if (!zarr_has_dtype(output->mix->dtype))
        return error_new("zarr has no dtype for %s\nLeave it out with --drop, or choose another --format",
                         dtype_info(output->mix->dtype)->name);
    const ZarrNode *source = zarr_node_of(output->entry);
    *array = (ZarrOutput){.node.path = path, .like = source ? source->metadata.array : NULL};
    array->node.metadata.array = raw_array(writer, output->mix, array->like);
    if (source)
        array->node.metadata.attributes = source->metadata.attributes;
    return NULL;
}

Error *zarr_write_array(Arena *arena, Tree *tree, const char *folder, int version, Output *output) {
    ZarrOutput array = {0};
    TRY(plan_array(&(Writer){.job = &(WriteJob){0}, .arena = arena, .version = version}, output, "", &array));
    output->file = *folder ? folder : ".";
    TRY(zarr_add_chunks(arena, tree, folder, array.node.metadata.array, output->mix));
    return zarr_add_metadata(arena, tree, folder, version, &array, 1);
}

static Error *add_array(Writer *writer, Output *output) {
    Arena *arena = writer->arena;
    ZarrOutput array = {0};
    TRY(plan_array(writer, output, array_path(writer, output), &array));
    if (map_put(arena, &writer->arrays, array.node.path, output))
        return error_new("another array has its path, \"%s\"", array.node.path);
    VEC_PUSH(arena, &writer->outputs, array);
    add_groups_above(writer, array.node.path);
    const char *folder = path_join(arena, writer->folder, array.node.path);
    output->file = *folder ? folder : ".";
    return zarr_add_chunks(arena, writer->tree, folder, array.node.metadata.array, output->mix);
}

static Error *refuse_arrays_in_arrays(Writer *writer) {
    FOR_EACH (output, writer->outputs)
        if (output->node.metadata.array && map_get(&writer->groups, output->node.path))
            return error_new("\"%s\" is an array in one source and a group in another\nLeave it out with --drop",
                             output->node.path);
    return NULL;
}

static void add_warnings(const Writer *writer) {
    const WriteJob *job = writer->job;
    bool has_bfloat16 = false;
    for (size_t i = 0; i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        has_bfloat16 = has_bfloat16 || (output->mix && output->mix->dtype == DTYPE_BF16);
    }
    if (has_bfloat16)
        VEC_PUSH(job->arena, job->warnings,
                 "tensorstore reads bfloat16 arrays, but zarr-python 3 does not: for it, use --dtype float32");
}

static Error *write_store(int version, const WriteJob *job, Tree *tree, const char *folder) {
    Writer writer = {.job = job, .arena = job->arena, .tree = tree, .folder = folder, .version = version};
    if (job->model && (job->model->format == &zarr2_format || job->model->format == &zarr3_format)) {
        writer.template = job->model->detail;
        writer.keeps_hierarchy = job->is_native || !job->bare;
    }
    for (size_t i = 0; i < job->output_count; i++)
        if (job->outputs[i]->mix)
            TRY_IN(add_array(&writer, job->outputs[i]), "cannot show \"%s\"", job->outputs[i]->id);
    if (writer.keeps_hierarchy)
        add_template_groups(&writer);
    if (!map_get(&writer.arrays, ""))
        add_group(&writer, "");
    TRY(refuse_arrays_in_arrays(&writer));
    add_warnings(&writer);
    return zarr_add_metadata(job->arena, tree, folder, version, writer.outputs.items, writer.outputs.count);
}

Error *zarr2_write_folder(const WriteJob *job, Tree *tree, const char *folder) {
    return write_store(2, job, tree, folder);
}

Error *zarr3_write_folder(const WriteJob *job, Tree *tree, const char *folder) {
    return write_store(3, job, tree, folder);
}
