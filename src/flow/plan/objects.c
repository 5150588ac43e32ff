/* Weights that are no tensors, and so can only be copied: NumPy arrays, pickled objects and files of either. Copying is
 * right only where they are the same in every source. */
#include "checkpoint/format/torch/torch.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/keys.h"
#include "core/io/codec.h"
#include "flow/plan/plan_private.h"

#include <string.h>

/* Two saves of a model that are the same this far are the same. */
#define LONGEST_COMPARISON (64 * MIB)
#define ZSTD_MAGIC "\x28\xb5\x2f\xfd"
#define LARGEST_PLAIN_OBJECT MIB
#define NPY_MAGIC "\x93NUMPY"
enum { STEP_BYTES = 32768, NPY_HEAD_BYTES = 64 };

static Error *bytes_differ(Reading *reading, const Bytes *a, const Bytes *b, bool *differ) {
    uint8_t first[STEP_BYTES], second[STEP_BYTES];
    *differ = a->size != b->size;
    for (uint64_t offset = 0; a != b && !*differ && offset < min_u64(a->size, LONGEST_COMPARISON);
         offset += STEP_BYTES) {
        size_t length = min_u64(a->size - offset, STEP_BYTES);
        TRY(reading_use_slot(reading, 0));
        TRY(bytes_read(a, reading, offset, length, first));
        TRY(reading_use_slot(reading, 1));
        TRY(bytes_read(b, reading, offset, length, second));
        *differ = memcmp(first, second, length) != 0;
    }
    return NULL;
}

/* A distributed checkpoint may compress its objects. A large one is taken for weights unseen. */
static Error *compressed_holds_weights(Reading *reading, const Bytes *bytes, bool *holds) {
    AUTO(arena) Arena *scratch = arena_new();
    uint8_t *plain = NEW_ARRAY(scratch, uint8_t, LARGEST_PLAIN_OBJECT);
    size_t length;
    TRY_IN(codec_zstd_head(bytes, reading, plain, LARGEST_PLAIN_OBJECT, &length), "%s", bytes->name);
    *holds = length == LARGEST_PLAIN_OBJECT;
    return *holds ? NULL : torch_holds_weights(bytes_memory(scratch, bytes->name, plain, length), reading, holds);
}

static Error *holds_weights(Reading *reading, const char *name, const Bytes *bytes, bool *holds) {
    *holds = false;
    if (key_names_records(name))
        return NULL;
    char head[NPY_HEAD_BYTES + 1] = {0};
    TRY(bytes_read(bytes, reading, 0, min_u64(bytes->size, NPY_HEAD_BYTES), head));
    if (string_starts(head, ZSTD_MAGIC))
        return compressed_holds_weights(reading, bytes, holds);
    if (!string_starts(head, NPY_MAGIC))
        return torch_holds_weights(bytes, reading, holds);
    *holds = memmem(head, sizeof head, "'<f", 3) || memmem(head, sizeof head, "'>f", 3);
    return NULL;
}

static void refuse_differing(Planner *planner, const char *name) {
    planner_refuse(planner,
                   (Mismatch){.heading = "These hold weights that differ, in a form that avgfs cannot average",
                              .subject = name,
                              .advice = "--keep takes the template's, unaveraged. To average them, save them as "
                                        "tensors.",
                              .option = OPTION_KEEP,
                              .value = pattern_of_name(planner->scratch, name)});
}

/* Saves nearly always list their files alike, so the search starts at the file's own position. */
static const SideFile *find_twin(const Catalog *catalog, const SideFile *file, size_t position) {
    for (size_t i = 0; i < catalog->side_files.count; i++) {
        const SideFile *other = &catalog->side_files.items[(position + i) % catalog->side_files.count];
        if (string_equal(name_without_nemo_prefix(other->path), name_without_nemo_prefix(file->path)))
            return other;
    }
    return NULL;
}

static Error *check_side_file(Planner *planner, const SideFile *file) {
    size_t position = (size_t)(file - planner->plan->template->side_files.items);
    bool differs = false, holds = file->holds_weights || name_is(path_base(file->path), NAME_PICKLED_MODEL);
    for (size_t source = 0; source < planner->source_count && !differs; source++) {
        const SideFile *twin =
            planner_weight(planner, source) != 0 ? find_twin(planner->catalogs[source], file, position) : NULL;
        if (twin)
            TRY(bytes_differ(planner->reading, file->bytes, twin->bytes, &differs));
    }
    if (differs && !holds)
        TRY(holds_weights(planner->reading, file->path, file->bytes, &holds));
    if (differs && holds)
        refuse_differing(planner, file->path);
    return NULL;
}

static Error *check_side_files(Planner *planner, const Catalog *assets) {
    FOR_EACH (file, planner->plan->template->side_files) {
        if (file->is_train_state || !(file->holds_weights || name_is(path_base(file->path), NAME_SAVED_OBJECT)))
            continue;
        if (!planner_matches(planner, OPTION_KEEP, file->path) && !planner_keeps_file(planner, "", file->path) &&
            !catalog_side_file(assets, file->path))
            TRY(check_side_file(planner, file));
    }
    return NULL;
}

static const PickledObject *object_of(const Exposed *exposed) {
    return (const PickledObject *)exposed->entry;
}

static bool may_be_weights(const Planner *planner, const Exposed *exposed) {
    const PickledObject *object = object_of(exposed);
    if (exposed->role == ROLE_TRAIN_STATE || key_is(exposed->name, KEY_EXTRA_STATE) ||
        (object->is_array && key_is_record(object->entry.name, object->entry.top, object->rank, object->count)))
        return false;
    if (exposed->role == ROLE_OTHER)
        return options_look_beside_root(planner->options);
    return exposed->in_first_root || planner->plan->models.items[exposed->model].is_native;
}

static Error *confirm(Planner *planner, const Exposed *exposed, bool *holds) {
    const PickledObject *object = object_of(exposed);
    *holds = object->is_array;
    return *holds ? NULL : holds_weights(planner->reading, exposed->name, object->bytes, holds);
}

static Error *check_not_lost(Planner *planner, const Exposed *exposed) {
    bool holds = false;
    if (!planner_matches(planner, OPTION_DROP, exposed->id) && !exposed->entry->is_transient)
        TRY(confirm(planner, exposed, &holds));
    if (holds)
        planner_refuse(planner,
                       (Mismatch){.heading = "These hold weights that are no tensors, which a conversion loses",
                                  .subject = exposed->id,
                                  .advice = "Keep the sources' format, or leave them out with --drop.",
                                  .option = OPTION_DROP,
                                  .value = pattern_of_name(planner->scratch, exposed->id)});
    return NULL;
}

/* A list of numbers beside the weights that grows from save to save, whatever it is called. */
static bool is_history(const Exposed *usual, const Exposed *other) {
    const PickledObject *a = object_of(usual), *b = object_of(other);
    return a->is_array && b->is_array && a->rank == 1 && b->rank == 1 && a->count != b->count &&
           (usual->role == ROLE_OTHER || !usual->entry->top) && !key_sounds_like_weight(usual->id);
}

/* open has the template's objects that have not been found to differ. */
static Error *compare_objects(Planner *planner, size_t source, Map *open) {
    AUTO(arena) Arena *arena = arena_new();
    Exposure objects = expose_objects(arena, planner->catalogs[source], planner->options);
    FOR_EACH (exposed, objects) {
        Exposed *usual = map_get(open, exposed->id);
        bool differs = false, holds = false;
        if (usual && usual->entry && !is_history(usual, exposed))
            TRY(bytes_differ(planner->reading, object_of(usual)->bytes, object_of(exposed)->bytes, &differs));
        if (!differs)
            continue;
        TRY(confirm(planner, usual, &holds));
        if (holds)
            refuse_differing(planner, usual->id);
        usual->entry = NULL;
    }
    return NULL;
}

Error *check_objects(Planner *planner, const Catalog *assets) {
    Exposure objects = expose_objects(planner->scratch, planner->plan->template, planner->options);
    Map open = {0};
    FOR_EACH (exposed, objects) {
        const Entry *entry = exposed->entry;
        const ModelPlan *model = &planner->plan->models.items[exposed->model];
        bool is_kept = planner_matches(planner, OPTION_KEEP, exposed->id);
        is_kept |= entry->file && planner_keeps_file(planner, model->model->folder, entry->file->name);
        if (!may_be_weights(planner, exposed))
            continue;
        /* Beside the root, a vector that no conversion could name is rather a setting, such as an image mean. */
        bool is_setting = exposed->role == ROLE_OTHER && object_of(exposed)->is_array && object_of(exposed)->rank < 2;
        if (model->is_native && !is_kept)
            map_put(planner->scratch, &open, exposed->id, exposed);
        else if (!model->is_native && !is_setting)
            TRY(check_not_lost(planner, exposed));
    }
    for (size_t source = 0; open.count && source < planner->source_count; source++) {
        if (source != planner->recipe->template && planner_weight(planner, source) != 0)
            TRY(compare_objects(planner, source, &open));
    }
    return check_side_files(planner, assets);
}
