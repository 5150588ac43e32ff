/* Which documents of the sources are compared, and which of their differences are refused. */
#include "checkpoint/container/pickle/document.h"
#include "checkpoint/format/deepspeed/deepspeed.h"
#include "checkpoint/format/safetensors/safetensors.h"
#include "checkpoint/naming/adapters.h"
#include "flow/plan/settings_private.h"

#include <string.h>

/* A larger file under a name that says nothing is data. */
#define LARGEST_UNNAMED (256 * KIB)
#define INSIDE "the checkpoint"

typedef struct {
    VEC(Scope *) list;
    Map by_name;
} Scopes;

Error *digest_file(Planner *planner, size_t index, const SideFile *file, uint64_t *digest) {
    Source *source = planner->recipe->ingredients.items[index].candidate.source;
    const uint64_t *known = source_digest(source, file->path);
    *digest = known ? *known : 1;
    if (known)
        return NULL;
    char block[65536];
    for (uint64_t offset = 0; offset < min_u64(file->bytes->size, GIB); offset += sizeof block) {
        size_t length = min_u64(file->bytes->size - offset, sizeof block);
        TRY(bytes_read(file->bytes, planner->reading, offset, length, block));
        *digest = hash_pair(*digest, hash_bytes(block, length));
    }
    TRY(reading_verify(planner->reading));
    source_note_digest(source, file->path, *digest);
    return NULL;
}

static Error *read_document(Arena *arena, Planner *planner, const SideFile *file, const Document **document) {
    if (settings_file_kind(path_base(file->path)) != SETTINGS_PICKLED)
        return document_read(arena, file->bytes, file->path, planner->reading, document);
    const TorchFile *saved;
    TRY(torch_load(arena, file->bytes, planner->reading, &saved));
    *document = pickle_to_document(arena, torch_root(saved));
    return NULL;
}

Error *try_document(Arena *arena, Planner *planner, const SideFile *file, const Document **document) {
    Error *error = read_document(arena, planner, file, document);
    if (!error || error_cause(error) != CAUSE_BAD_DATA)
        return error;
    error_free(error);
    *document = NULL;
    return NULL;
}

static Scope *scope_named(Comparison *comparison, Scopes *scopes, const char *name, SettingsFile kind) {
    Arena *arena = comparison->arena;
    size_t count = comparison->planner->source_count;
    Scope *scope = map_get(&scopes->by_name, name);
    if (scope)
        return scope;
    scope = NEW(arena, Scope);
    *scope = (Scope){.name = name,
                     .kind = kind,
                     .is_inside = kind == SETTINGS_PICKLED,
                     .files = NEW_ARRAY(arena, const SideFile *, count),
                     .has_settings = NEW_ARRAY(arena, bool, count),
                     .versions = NEW_ARRAY(arena, uint64_t, count)};
    map_put(arena, &scopes->by_name, name, scope);
    VEC_PUSH(arena, &scopes->list, scope);
    return scope;
}

static void find_files(Comparison *comparison, size_t source, Scopes *scopes) {
    FOR_EACH (file, source_catalog(comparison->planner, source)->side_files) {
        SettingsFile kind = file->is_train_state ? SETTINGS_NONE : settings_file_kind(path_base(file->path));
        bool is_data = kind == SETTINGS_UNNAMED && file->bytes->size > LARGEST_UNNAMED;
        bool is_spent =
            source_is_applied(comparison->planner, source) && string_equal(path_base(file->path), PEFT_CONFIG);
        if (kind && !is_data && !is_spent && !catalog_side_file(comparison->assets, file->path))
            scope_named(comparison, scopes, file->path, kind)->files[source] = file;
    }
}

static const SideFile *file_or_stand_in(const Comparison *comparison, const Scope *scope, size_t source) {
    const char *other = settings_file_stand_in(path_base(scope->name));
    if (scope->files[source] || !other || !source_counts(comparison->planner, source))
        return scope->files[source];
    return catalog_side_file(source_catalog(comparison->planner, source),
                             path_join(comparison->arena, path_folder(comparison->arena, scope->name), other));
}

static Error *note_file(Comparison *comparison, const Scope *scope, size_t source, const SideFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    const Document *document = NULL;
    bool is_own = file == scope->files[source];
    /* A model's config that cannot be read cannot be shown to agree. */
    if (is_own && scope->kind == SETTINGS_OF_MODEL && !options_has(comparison->planner->options, OPTION_TEMPLATE)) {
        Error *error = read_document(scratch, comparison->planner, file, &document);
        if (error)
            return error_hint(error, "Mend it, or say whose settings hold with --template or --assets.");
    } else {
        TRY(try_document(scratch, comparison->planner, file, &document));
    }
    if (document)
        note_settings(comparison, scope, source, document, !is_own);
    return NULL;
}

/* The checkpoints of one run mostly hold the same bytes, which are then not parsed. */
static Error *note_files(Comparison *comparison, const Scope *scope) {
    Planner *planner = comparison->planner;
    uint64_t first = 0, digest = 0;
    for (size_t source = 0; source < planner->source_count && digest == first; source++) {
        const SideFile *file = file_or_stand_in(comparison, scope, source);
        if (file)
            TRY(digest_file(planner, source, file, &digest));
        first = first ? first : digest;
    }
    for (size_t source = 0; source < planner->source_count && digest != first; source++) {
        const SideFile *file = file_or_stand_in(comparison, scope, source);
        if (file)
            TRY(note_file(comparison, scope, source, file));
    }
    return NULL;
}

static Error *read_inside(Arena *arena, const Catalog *catalog, const Model *model, const Document **document) {
    const void *detail = model->files.count ? model->files.items[0]->detail : NULL;
    const TorchFile *saved = model->format == &torch_format && detail ? detail : zero_state_of(catalog, model);
    if (saved) {
        *document = pickle_to_document(arena, torch_root(saved));
    } else if (model->format == &safetensors_format && detail) {
        const cJSON *metadata;
        TRY(json_parse(arena, (Span){detail, strlen(detail)}, &metadata));
        *document = document_from_json(arena, metadata);
    }
    return NULL;
}

/* Ranks and stages repeat the same arguments, so there is one scope for a checkpoint that a layout took whole. */
static Error *note_insides(Comparison *comparison, size_t source, Scopes *scopes) {
    const Catalog *catalog = source_catalog(comparison->planner, source);
    FOR_EACH (each, catalog->models) {
        const Model *model = *each;
        AUTO(arena) Arena *scratch = arena_new();
        const Document *document = NULL;
        TRY(read_inside(scratch, catalog, model, &document));
        if (!document || !document->members.count)
            continue;
        const char *name = catalog->layout || !*model->folder
                               ? INSIDE
                               : arena_format(comparison->arena, INSIDE " in %s", model->folder);
        Scope *scope = scope_named(comparison, scopes, name, SETTINGS_PICKLED);
        if (!catalog->layout || !scope->has_settings[source])
            note_settings(comparison, scope, source, document, false);
    }
    return NULL;
}

/* Whether a source that leaves a setting out may mean the value that another states. */
static bool may_be_meant(const Comparison *comparison, const Setting *setting, size_t source,
                         const Statement *statement) {
    Value value = statement->value;
    if (!value.hash || setting_is_default(setting->name, value.shown) ||
        map_get(&comparison->stated, stated_key(comparison->arena, setting, source, value)))
        return true;
    /* Libraries write out more from version to version, and transformers leaves defaults out of nested configs. */
    bool is_other_version = setting->scope->versions[source] != setting->scope->versions[statement->source];
    bool may_be_default = !setting_has_default(setting->name) || (setting->is_nested && !strchr(setting->name, '.'));
    return is_other_version && may_be_default;
}

/* NULL where the sources agree. */
static const char **differing_values(const Comparison *comparison, const Setting *setting) {
    size_t count = comparison->planner->source_count;
    const Statement *first = NULL;
    /* Not a stand-in's, which states much that the file it stands for never does. */
    FOR_EACH (statement, setting->statements) {
        if (!first && (setting->scope->is_inside || setting->scope->files[statement->source]))
            first = statement;
    }
    if (!first)
        return NULL;
    bool differs = false;
    FOR_EACH (statement, setting->statements)
        differs |= statement->value.hash != first->value.hash;
    if (!differs && !setting->counts_alone)
        return NULL;
    const char **values = NEW_ARRAY(comparison->arena, const char *, count);
    FOR_EACH (statement, setting->statements)
        values[statement->source] = statement->value.shown;
    for (size_t source = 0; source < count; source++) {
        if (values[source] || !setting->scope->has_settings[source])
            continue;
        differs = differs || !may_be_meant(comparison, setting, source, first);
        values[source] = "not set";
    }
    return differs ? values : NULL;
}

/* The source that weighs most, unless the choice of template also decides which tensors there are. */
static size_t likely_template(const Planner *planner) {
    size_t best = planner->recipe->template;
    bool is_free = !planner->refusal && !options_has(planner->options, OPTION_MISSING) &&
                   !options_has(planner->options, OPTION_RESIZED) && !options_has(planner->options, OPTION_KEEP);
    for (size_t source = 0; is_free && source < planner->source_count; source++)
        best = planner_weight(planner, source) > planner_weight(planner, best) ? source : best;
    return best;
}

static bool assets_supply_config(const Catalog *assets) {
    return catalog_side_file(assets, "config.json") || catalog_side_file(assets, "model_config.yaml");
}

Mismatch mismatch_of_settings(Comparison *comparison, bool assets_settle_it) {
    const Planner *planner = comparison->planner;
    size_t template = likely_template(planner);
    return (Mismatch){
        .heading = "These settings give the weights their meaning, and differ",
        .advice = arena_format(comparison->arena, "--template says whose settings hold: %zu is %s.%s", template,
                               planner_label(planner, template),
                               assets_settle_it ? " --assets takes them from a config or a folder instead." : ""),
        .option = OPTION_TEMPLATE,
        .value = arena_format(comparison->arena, "%zu", template)};
}

static void refuse_differences(Comparison *comparison) {
    Planner *planner = comparison->planner;
    Arena *arena = comparison->arena;
    Mismatch mismatch = mismatch_of_settings(comparison, true);
    FOR_EACH (each, comparison->settings) {
        const Setting *setting = *each;
        bool is_settled = setting->scope->is_inside && assets_supply_config(comparison->assets);
        mismatch.values = is_settled ? NULL : differing_values(comparison, setting);
        mismatch.subject = arena_format(arena, "%s: %s", setting->scope->name, setting->path);
        if (mismatch.values)
            planner_refuse(planner, mismatch);
    }
}

Error *check_companions(Planner *planner, const Catalog *assets) {
    TRY(check_asset_configs(planner, assets));
    if (planner->source_count < 2)
        return NULL;
    AUTO(arena) Arena *arena = arena_new();
    Comparison comparison = {.planner = planner, .assets = assets, .arena = arena};
    Scopes files = {0}, insides = {0};
    for (size_t source = 0; source < planner->source_count; source++) {
        if (!source_counts(planner, source))
            continue;
        find_files(&comparison, source, &files);
        if (!source_is_applied(planner, source))
            TRY(note_insides(&comparison, source, &insides));
    }
    FOR_EACH (scope, files.list)
        TRY(note_files(&comparison, *scope));
    TRY(compare_gguf_keys(&comparison));
    if (!assets_supply_tokenizer(assets))
        TRY(compare_token_files(&comparison));
    if (!options_has(planner->options, OPTION_TEMPLATE))
        refuse_differences(&comparison);
    return NULL;
}
