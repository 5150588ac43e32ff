/* Comparing the files beside the weights: equal shapes do not make two models the same model. */
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

#include <string.h>

#define HARMLESS_KEYS                                                                                                \
    "_name_or_path transformers_version _diffusers_version peft_version torch_dtype dtype use_cache target_modules " \
    "base_model_name_or_path inference_mode"
#define LORA_SCALING "r lora_alpha use_rslora alpha_pattern rank_pattern"

static uint64_t combine(uint64_t a, uint64_t b) {
    return hash_bytes((uint64_t[]){a, b}, 2 * sizeof a);
}

static uint64_t hash_string(const char *string) {
    return hash_bytes(string, strlen(string));
}

/* Equal for equal values, whatever the order of keys. cJSON_Compare is quadratic, and finds Infinity unequal. */
static uint64_t hash_json(const cJSON *item) {
    if (!item)
        return 0;
    uint64_t hash = (uint64_t)item->type & 0xff;
    if (cJSON_IsString(item))
        return combine(hash, hash_string(item->valuestring));
    if (cJSON_IsNumber(item))
        return hash_bytes(&item->valuedouble, sizeof item->valuedouble);
    for (const cJSON *child = item->child; child; child = child->next)
        hash = child->string ? hash + combine(hash_string(child->string), hash_json(child))
                             : combine(hash, hash_json(child));
    return hash;
}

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

static uint64_t hash_vocabulary(const cJSON *root, const char *name) {
    if (!string_equal(name, "tokenizer.json"))
        return hash_json(root);
    /* The rest, such as padding and truncation, changes with use. */
    const cJSON *vocabulary = json_get(json_get(root, "model"), "vocab"), *token;
    uint64_t hash = hash_json(vocabulary ? vocabulary : root);
    cJSON_ArrayForEach (token, json_get(root, "added_tokens"))
        hash += combine(hash_json(json_get(token, "id")), hash_json(json_get(token, "content")));
    return hash;
}

/* Remembered, since every view of a sweep asks again. */
static Error *digest(Planner *planner, size_t index, const SideFile *file, bool by_meaning, uint64_t *hash) {
    Source *source = planner->recipe->ingredients.items[index].candidate.source;
    AUTO(arena) Arena *scratch = arena_new();
    const char *key = arena_format(scratch, "%d%s", by_meaning, file->path);
    const uint64_t *known = map_get(&source->digests, key);
    if (known) {
        *hash = *known;
        return NULL;
    }
    const cJSON *root = by_meaning ? try_json(scratch, planner, file) : NULL;
    *hash = root ? hash_vocabulary(root, path_base(file->path)) : 0;
    char block[65536];
    for (uint64_t offset = 0; !root && offset < min_u64(file->bytes->size, GIB); offset += sizeof block) {
        size_t length = min_u64(file->bytes->size - offset, sizeof block);
        TRY(bytes_read(file->bytes, planner->reading, offset, length, block));
        *hash = combine(*hash, hash_bytes(block, length));
    }
    TRY(error_prefer(STEAL(planner->read_failure), reading_verify(planner->reading)));
    map_put(source->arena, &source->digests, arena_string(source->arena, key),
            arena_copy(source->arena, hash, sizeof *hash));
    return NULL;
}

typedef struct {
    size_t source;
    const SideFile *file;
} Seen;

static Error *compare_vocabularies(Planner *planner, Seen first, Seen second) {
    for (int by_meaning = 0; by_meaning <= string_ends(first.file->path, ".json"); by_meaning++) {
        uint64_t a, b;
        TRY(digest(planner, first.source, first.file, by_meaning, &a));
        TRY(digest(planner, second.source, second.file, by_meaning, &b));
        if (a == b)
            return NULL;
    }
    return error_new("cannot average these sources: their tokenizer vocabularies differ, so one row of an embedding "
                     "means different tokens\n  %s\n  %s\nIf that is meant, supply the tokenizer: --assets FOLDER",
                     second.file->bytes->name, first.file->bytes->name);
}

static void list_differences(Arena *arena, const cJSON *own, const cJSON *other, Strings *keys, Map *listed) {
    const cJSON *item;
    size_t left = 1000;
    cJSON_ArrayForEach (item, own) {
        if (!left--)
            break;
        if (!string_matches(item->string, HARMLESS_KEYS) && !map_get(listed, item->string) &&
            hash_json(item) != hash_json(json_get(other, item->string))) {
            const char *key = arena_string(arena, item->string);
            map_put(arena, listed, key, key);
            VEC_PUSH(arena, keys, key);
        }
    }
}

static Error *compare_configs(Planner *planner, const SideFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    const cJSON *usual = try_json(scratch, planner, file);
    Strings keys = {0};
    Map listed = {0};
    for (size_t source = 0; usual && source < planner->source_count; source++) {
        AUTO(arena) Arena *parsed = arena_new();
        const SideFile *twin = catalog_side_file(planner->catalogs[source], file->path);
        const cJSON *config = twin == file ? NULL : try_json(parsed, planner, twin);
        if (!config)
            continue;
        list_differences(scratch, usual, config, &keys, &listed);
        list_differences(scratch, config, usual, &keys, &listed);
        FOR_EACH (key, keys) {
            const cJSON *a = json_get(usual, *key), *b = json_get(config, *key), *only = a ? a : b;
            /* A later PEFT writes keys that an earlier one lacks, with values that mean the same. */
            bool is_default = (!a || !b) && (cJSON_IsFalse(only) || (cJSON_IsObject(only) && !only->child));
            if (string_ends(file->path, "adapter_config.json") && string_matches(*key, LORA_SCALING) && only &&
                !is_default && hash_json(a) != hash_json(b))
                return error_new("cannot average these adapters: their LoRA scaling differs in \"%s\"\n  %s\n  %s\n"
                                 "Merge each into its base model, and average those.",
                                 *key, twin->bytes->name, file->bytes->name);
        }
    }
    Text list = {.arena = scratch};
    FOR_EACH (key, keys)
        text_format(&list, "%s%s", list.length ? ", " : "", *key);
    if (keys.count)
        WARN(planner, "%s differs between the sources in: %s; the template's is shown", file->path, list.data);
    if (!usual)
        WARN(planner, "%s is not a valid JSON object, so it was not compared between the sources", file->path);
    return NULL;
}

bool assets_supply_tokenizer(const Catalog *assets) {
    FOR_EACH (file, assets->side_files) {
        if (name_is(path_base(file->path), NAME_VOCABULARY) || string_ends(file->path, "_vocab.txt"))
            return true;
    }
    return false;
}

/* NeMo puts 32 random hexadecimal digits before an artifact's name. */
static const char *without_nemo_prefix(const char *path) {
    return strspn(path, "0123456789abcdef") == 32 && path[32] == '_' ? path + 33 : path;
}

static Error *check_vocabularies(Planner *planner) {
    Map first_seen = {0};
    for (size_t source = planner->source_count; source-- > 0;) {
        FOR_EACH (file, planner->recipe->ingredients.items[source].candidate.source->catalog->side_files) {
            const char *path = without_nemo_prefix(file->path);
            if (planner_weight(planner, source) == 0 && source != planner->recipe->template)
                break;
            if (!name_is(path_base(path), NAME_VOCABULARY))
                continue;
            Seen seen = {source, file};
            const Seen *first = map_get(&first_seen, path);
            if (!first)
                map_put(planner->scratch, &first_seen, path, arena_copy(planner->scratch, &seen, sizeof seen));
            else if (first->source != source)
                TRY(compare_vocabularies(planner, *first, seen));
        }
    }
    return NULL;
}

Error *check_companions(Planner *planner, const Catalog *assets) {
    if (planner->source_count < 2)
        return NULL;
    FOR_EACH (file, planner->plan->template->side_files) {
        if (string_matches(path_base(file->path), "config.json adapter_config.json"))
            TRY(compare_configs(planner, file));
    }
    return assets_supply_tokenizer(assets) ? NULL : check_vocabularies(planner);
}
