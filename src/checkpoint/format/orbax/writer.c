/* Each item becomes folders of raw zarr arrays, which Orbax restores as it does a database. */
#include "checkpoint/format/orbax/orbax_private.h"
#include "checkpoint/format/zarr/zarr.h"
#include "core/base/map.h"

/* Orbax needs an array for each leaf that it lists as one, and every position of a tuple. */
#define DROPPED_LEAF "{\"value_type\": \"None\", \"skip_deserialize\": true}"

static Error *write_item(const WriteJob *job, const Map *outputs, const OrbaxItem *item, Tree *tree,
                         const char *folder) {
    AUTO(arena) Arena *scratch = arena_new();
    Text leaves = {.arena = scratch};
    bool has_dropped = false;
    FOR_EACH (leaf, item->leaves) {
        Output *output = leaf->name ? map_get(outputs, leaf->name) : NULL;
        Span value = leaf->value;
        has_dropped |= leaf->name && !output;
        if (leaf->name && !output)
            TRY(json_set_member(scratch, value, "value_metadata", DROPPED_LEAF, &value));
        if (output)
            TRY_IN(zarr_write_array(job->arena, tree, path_join(job->arena, folder, leaf->path), item->zarr_version,
                                    output),
                   "cannot show \"%s\"", output->id);
        text_add(&leaves, leaves.length ? ", " : "");
        json_quote(&leaves, leaf->key);
        text_add(&leaves, ": ");
        text_append(&leaves, value.start, value.length);
    }
    Span metadata = item->metadata;
    if (has_dropped)
        TRY(json_set_member(scratch, metadata, LEAVES_KEY, arena_format(scratch, "{%s}", text_string(&leaves)),
                            &metadata));
    TRY(json_set_member(scratch, metadata, OCDBT_KEY, "false", &metadata));
    return tree_add_text(tree, path_join(scratch, folder, ITEM_METADATA), metadata.start, metadata.length);
}

Error *orbax_write_folder(const WriteJob *job, Tree *tree, const char *folder) {
    if (!job->is_native)
        return error_usage("an Orbax checkpoint keeps its tree\nTo change that, choose --format safetensors or flax.");
    AUTO(arena) Arena *scratch = arena_new();
    Map outputs = {0};
    for (size_t i = 0; i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        if (output->is_added)
            return error_new("the template's Orbax metadata has no place for \"%s\"\nChoose a --template that has it, "
                             "or --format safetensors, or leave it out with --drop.",
                             output->id);
        if (output->mix)
            map_put(scratch, &outputs, output->entry->name, output);
    }
    FOR_EACH (item, *(const OrbaxItems *)job->model->detail)
        TRY(write_item(job, &outputs, item, tree, path_join(job->arena, folder, item->folder)));
    return NULL;
}
