/* The metadata files of a view. Attributes are carried over as text. */
#include "checkpoint/format/zarr/zarr_private.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    Arena *arena;
    Tree *tree;
    const char *folder;
    int version;
    Map consolidated; /* a Text of JSON members, by the path of the group that gathers them */
} Describer;

static void add_member(Text *text, const char *key, Span value) {
    if (!value.start)
        return;
    text_format(text, ",\n  \"%s\": ", key);
    text_append(text, value.start, value.length);
}

static void describe_v2_array(Text *text, const ZarrOutput *output) {
    const ZarrArray *array = output->node.metadata.array;
    const DTypeInfo *info = dtype_info(array->dtype);
    const char *dtype = array->is_spelled_void ? "<V2" : info->numpy ? info->numpy : info->name;
    text_add(text, ",\n  \"shape\": ");
    json_add_shape(text, array->shape, array->rank);
    text_add(text, ",\n  \"chunks\": ");
    json_add_shape(text, array->chunk_shape, array->rank);
    text_format(text, ",\n  \"dtype\": \"%s\",\n  \"fill_value\": ", dtype);
    zarr_add_fill(text, array, output->like);
    text_add(text, ",\n  \"order\": \"C\",\n  \"compressor\": null,\n  \"filters\": null");
    if (array->keys.separator == '/')
        text_add(text, ",\n  \"dimension_separator\": \"/\"");
}

static void describe_v3_array(Text *text, const ZarrOutput *output) {
    const ZarrArray *array = output->node.metadata.array;
    text_add(text, ",\n  \"node_type\": \"array\",\n  \"shape\": ");
    json_add_shape(text, array->shape, array->rank);
    text_format(text, ",\n  \"data_type\": \"%s\",\n  \"fill_value\": ", dtype_info(array->dtype)->name);
    zarr_add_fill(text, array, output->like);
    text_add(text, ",\n  \"chunk_grid\": {\"name\": \"regular\", \"configuration\": {\"chunk_shape\": ");
    json_add_shape(text, array->chunk_shape, array->rank);
    text_format(text, "}},\n  \"chunk_key_encoding\": {\"name\": \"%s\", \"configuration\": {\"separator\": \"%c\"}}",
                array->keys.has_prefix ? "default" : "v2", array->keys.separator);
    text_add(text, ",\n  \"codecs\": [{\"name\": \"bytes\", \"configuration\": {\"endian\": \"little\"}}]");
    add_member(text, "dimension_names", array->dimension_names);
}

/* members, if not NULL, is a version 3 group's consolidated metadata. */
static Span describe(const Describer *describer, const ZarrOutput *output, const Text *members) {
    const ZarrMetadata *metadata = &output->node.metadata;
    Text text = {.arena = describer->arena};
    text_format(&text, "{\n  \"zarr_format\": %d", describer->version);
    if (metadata->array)
        (describer->version == 2 ? describe_v2_array : describe_v3_array)(&text, output);
    else if (describer->version == 3)
        text_add(&text, ",\n  \"node_type\": \"group\"");
    if (describer->version == 3)
        add_member(&text, "attributes", metadata->attributes);
    if (members) {
        text_add(&text, ",\n  \"consolidated_metadata\": {\"kind\": \"inline\", \"must_understand\": false, ");
        text_add(&text, "\"metadata\": {\n");
        text_add(&text, text_string(members));
        text_add(&text, "}}");
    }
    text_add(&text, "\n}\n");
    return (Span){text.data, text.length};
}

/* Gives a copy to each consolidated group above the path. */
static void consolidate(Describer *describer, const char *path, Span document) {
    for (const char *rest = path; *rest;) {
        Text *members = map_get_bytes(&describer->consolidated, path, rest == path ? 0 : (size_t)(rest - path) - 1);
        if (members) {
            text_add(members, members->length ? ",\n" : "");
            json_quote(members, rest);
            text_add(members, ": ");
            text_append(members, document.start, document.length);
        }
        rest += strcspn(rest, "/");
        rest += *rest == '/';
    }
}

static Error *add_document(Describer *describer, const ZarrOutput *output, const char *name, Span document) {
    const char *path = path_join(describer->arena, output->node.path, name);
    if (describer->version == 2 && !string_equal(name, ".zmetadata"))
        consolidate(describer, path, document);
    path = path_join(describer->arena, describer->folder, path);
    return tree_add_text(describer->tree, path, document.start, document.length);
}

/* All but a file that holds consolidated metadata, which must wait for the nodes below. */
static Error *add_own_files(Describer *describer, const ZarrOutput *output) {
    const ZarrMetadata *metadata = &output->node.metadata;
    Span document = describe(describer, output, NULL);
    if (describer->version == 3) {
        consolidate(describer, output->node.path, document);
        return metadata->is_consolidated ? NULL : add_document(describer, output, "zarr.json", document);
    }
    TRY(add_document(describer, output, metadata->array ? ".zarray" : ".zgroup", document));
    return metadata->attributes.start ? add_document(describer, output, ".zattrs", metadata->attributes) : NULL;
}

static Error *add_consolidated_file(Describer *describer, const ZarrOutput *output, const Text *members) {
    if (describer->version == 3)
        return add_document(describer, output, "zarr.json", describe(describer, output, members));
    Text text = {.arena = describer->arena};
    text_add(&text, "{\"zarr_consolidated_format\": 1, \"metadata\": {\n");
    text_add(&text, text_string(members));
    text_add(&text, "}}\n");
    return add_document(describer, output, ".zmetadata", (Span){text.data, text.length});
}

static int depth_of(const char *path) {
    int depth = 0;
    for (; *path; path++)
        depth += *path == '/';
    return depth;
}

/* zarr-python 3 expects consolidated nodes that share a parent to stand together. */
static int compare_outputs(const void *left, const void *right) {
    const char *a = ((const ZarrOutput *)left)->node.path, *b = ((const ZarrOutput *)right)->node.path;
    int deeper = depth_of(a) - depth_of(b);
    return deeper ? deeper : strcmp(a, b);
}

Error *zarr_add_metadata(Arena *arena, Tree *tree, const char *folder, int version, ZarrOutput *outputs, size_t count) {
    Describer describer = {.arena = arena, .tree = tree, .folder = folder, .version = version};
    if (count)
        qsort(outputs, count, sizeof *outputs, compare_outputs);
    for (size_t i = 0; i < count; i++) {
        const char *path = outputs[i].node.path;
        if (outputs[i].node.metadata.is_consolidated)
            map_put_bytes(arena, &describer.consolidated, path, strlen(path),
                          arena_copy(arena, &(Text){.arena = arena}, sizeof(Text)));
        TRY(add_own_files(&describer, &outputs[i]));
    }
    for (size_t i = 0; i < count; i++) {
        const char *path = outputs[i].node.path;
        const Text *members = map_get_bytes(&describer.consolidated, path, strlen(path));
        if (members)
            TRY(add_consolidated_file(&describer, &outputs[i], members));
    }
    return NULL;
}
