/* Comparing the keys of GGUF sources, which hold what a config and a tokenizer do elsewhere. The view has the
 * template's keys whatever the assets are. */
#include "checkpoint/format/gguf/gguf.h"
#include "checkpoint/naming/gguf_names.h"
#include "flow/plan/settings_private.h"

/* One model. */
typedef struct {
    Comparison *comparison;
    const GgufFile **files; /* for each source, or NULL */
    const char *place;      /* what a key's name follows in a message */
    Mismatch mismatch;
} Rivals;

static const GgufKey *key_of(const Rivals *rivals, size_t source, const char *name) {
    return rivals->files[source] ? map_get(&rivals->files[source]->keys_by_name, name) : NULL;
}

/* The checkpoints of one run mostly hold the same bytes, which are then not parsed. */
static bool is_same_everywhere(const Rivals *rivals, const GgufKey *key) {
    for (size_t source = 0; source < rivals->comparison->planner->source_count; source++) {
        const GgufKey *other = key_of(rivals, source, key->name);
        if (rivals->files[source] && (!other || other->hash != key->hash))
            return false;
    }
    return true;
}

static Error *compare_tokens(const Rivals *rivals, const char *name, const char *subject) {
    Planner *planner = rivals->comparison->planner;
    for (size_t source = 0; source < planner->source_count; source++) {
        AUTO(arena) Arena *scratch = arena_new();
        const GgufKey *key = key_of(rivals, source, name);
        const Document *list = NULL;
        Tokens tokens = {0};
        if (key)
            TRY(gguf_key_value(scratch, planner->reading, rivals->files[source], key, &list));
        if (tokens_of(scratch, list, &tokens))
            note_vocabulary(rivals->comparison, subject, source, &tokens);
    }
    return NULL;
}

static Error *compare_setting(const Rivals *rivals, const char *name, const char *subject, bool counts_alone) {
    Planner *planner = rivals->comparison->planner;
    AUTO(arena) Arena *scratch = arena_new();
    const char **values = NEW_ARRAY(scratch, const char *, planner->source_count);
    Value first = {0};
    bool differs = false, is_unstated = false;
    for (size_t source = 0; source < planner->source_count; source++) {
        const GgufKey *key = key_of(rivals, source, name);
        if (!key) {
            values[source] = rivals->files[source] ? "not set" : NULL;
            is_unstated |= rivals->files[source] != NULL;
            continue;
        }
        const Document *document = NULL;
        TRY(gguf_key_value(scratch, planner->reading, rivals->files[source], key, &document));
        Value value = value_of(scratch, document, SETTING_LABELS);
        first = first.shown ? first : value;
        differs |= value.hash != first.hash;
        values[source] = value.shown;
    }
    Mismatch mismatch = rivals->mismatch;
    mismatch.subject = subject;
    mismatch.values = values;
    if (differs || (is_unstated && counts_alone && !gguf_key_is_default(name, first.shown)))
        planner_refuse(planner, mismatch);
    return NULL;
}

static Error *compare_keys(const Rivals *rivals) {
    Comparison *comparison = rivals->comparison;
    Map seen = {0};
    for (size_t source = 0; source < comparison->planner->source_count; source++) {
        if (!rivals->files[source])
            continue;
        FOR_EACH (key, rivals->files[source]->keys) {
            if (map_put(comparison->arena, &seen, key->name, key) || is_same_everywhere(rivals, key))
                continue;
            GgufKeyKind kind = gguf_key_kind(key->name);
            const char *subject = arena_format(comparison->arena, "%s%s", rivals->place, key->name);
            if (kind == GGUF_KEY_VOCABULARY)
                TRY(compare_tokens(rivals, key->name, subject));
            else if (kind != GGUF_KEY_HARMLESS && !options_has(comparison->planner->options, OPTION_TEMPLATE))
                TRY(compare_setting(rivals, key->name, subject, kind == GGUF_KEY_MATTERS));
        }
    }
    return NULL;
}

/* Models pair as their tensors do: by folder, and by name where a folder has several. */
static const char *place_of(Arena *arena, const Catalog *catalog, const Model *model) {
    const char *path = model->folder;
    FOR_EACH (other, catalog->models) {
        if (*other != model && string_equal((*other)->folder, model->folder))
            path = path_join(arena, model->folder, model->files.items[0]->name);
    }
    return *path ? arena_format(arena, "%s: ", path) : "";
}

Error *compare_gguf_keys(Comparison *comparison) {
    Planner *planner = comparison->planner;
    Arena *arena = comparison->arena;
    VEC(Rivals *) all = {0};
    Map by_place = {0};
    for (size_t source = 0; source < planner->source_count; source++) {
        const Catalog *catalog = source_catalog(planner, source);
        FOR_EACH (model, catalog->models) {
            if ((*model)->format != &gguf_format || !source_counts(planner, source))
                continue;
            const char *place = place_of(arena, catalog, *model);
            Rivals *rivals = map_get(&by_place, place);
            if (!rivals) {
                rivals = NEW(arena, Rivals);
                *rivals = (Rivals){comparison, NEW_ARRAY(arena, const GgufFile *, planner->source_count), place,
                                   mismatch_of_settings(comparison, false)};
                map_put(arena, &by_place, place, rivals);
                VEC_PUSH(arena, &all, rivals);
            }
            rivals->files[source] = (*model)->files.items[0]->detail;
        }
    }
    FOR_EACH (rivals, all)
        TRY(compare_keys(*rivals));
    return NULL;
}
