/* What a model's config.json says about its tensors. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

/* NULL if it is absent or no JSON object. A failure to read it is another matter, and fails the plan at its end. */
static const cJSON *try_json(Arena *arena, Planner *planner, const SideFile *file) {
    const cJSON *root = NULL;
    AUTO(error) Error *error = file ? json_read(arena, file->bytes, planner->reading, &root, NULL) : NULL;
    if (error && error_is_from_system(error))
        planner->read_failure = error_prefer(planner->read_failure, error_copy(error));
    return error || !cJSON_IsObject(root) ? NULL : root;
}

ModelConfig read_model_config(Planner *planner, size_t source, const char *folder) {
    AUTO(arena) Arena *scratch = arena_new();
    const SideFile *file = catalog_side_file(planner->catalogs[source], path_join(scratch, folder, "config.json"));
    const cJSON *config = try_json(scratch, planner, file), *ties = json_get(config, TIES_SETTING);
    ties = ties ? ties : json_get(json_get(config, "text_config"), TIES_SETTING);
    /* transformers leaves the key out where it has its default, which is true. */
    return (ModelConfig){.ties_embeddings =
                             ties ? cJSON_IsTrue(ties) : json_get(config, "transformers_version") != NULL,
                         .unties_embeddings = cJSON_IsFalse(ties),
                         .is_quantised = cJSON_IsObject(json_get(config, "quantization_config"))};
}
