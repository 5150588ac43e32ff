/* The models of a mergekit file, and the layers that each gives. */
#include "flow/recipe/mergekit_private.h"

#include <string.h>

enum { MOST_MODELS = 256 };

const DocumentMember *mergekit_member(const Document *map, const char *key) {
    for (size_t i = 0; document_is(map, DOCUMENT_MAP) && i < map->members.count; i++) {
        const DocumentMember *member = &map->members.items[i];
        if (string_equal(member->key, key) && member->value->kind != DOCUMENT_NULL)
            return member;
    }
    return NULL;
}

static const char *find_way_round(const char *key) {
    static const struct {
        const char *keys, *way;
    } unsupported[] = {
        {"modules", "List the models under \"models\"."},
        {"tokenizer", "To choose among equal vocabularies, name a model as \"tokenizer_source\"."},
        {"chat_template", "Save the template as chat_template.jinja, and give that file with --assets."},
        {"lora", "Export the adapted model first: avgfs export --base MODEL ADAPTER DEST"},
        {"residual_weight override_architecture", "Remove it."},
        {"name embed_slerp", "Remove it: it changes no weight in mergekit either."},
        {"random_seed", "Remove it. The option --seed chooses the random masks."},
    };
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        if (string_matches(key, unsupported[i].keys))
            return unsupported[i].way;
    }
    return NULL;
}

Error *mergekit_check_keys(const Document *map, uint32_t line, const char *what, const char *known) {
    if (map->kind != DOCUMENT_MAP)
        return REFUSE_LINE(line, "%s must be a map, with keys among: %s", what, known);
    FOR_EACH (member, map->members) {
        if (string_matches(member->key, known))
            continue;
        if (mergekit_is_parameter(member->key) && string_matches("parameters", known))
            return REFUSE_LINE(member->line,
                               "\"%s\" is a parameter, and no key of %s\nIndent it under \"parameters\" to use it. "
                               "mergekit ignores it here, so remove it for the same result.",
                               member->key, what);
        const char *way = find_way_round(member->key);
        if (!way)
            return REFUSE_LINE(member->line, "unknown key \"%s\"\nThe keys of %s are: %s", member->key, what, known);
        if (member->value->kind != DOCUMENT_NULL)
            return REFUSE_LINE(member->line, "the key \"%s\" is not supported\n%s", member->key, way);
    }
    return NULL;
}

static Error *read_text(const DocumentMember *member, const char **text) {
    *text = member->value->text ? member->value->text : "";
    return **text ? NULL : REFUSE_LINE(member->line, "\"%s\" must be a name", member->key);
}

/* mergekit once saved a name as {model: {path: NAME, revision: COMMIT}}. */
Error *mergekit_model_name(Arena *arena, const DocumentMember *member, const char **name) {
    const DocumentMember *revision = NULL;
    if (mergekit_member(member->value, "model")) {
        TRY(mergekit_check_keys(member->value, member->line, "a model's name", "model"));
        member = mergekit_member(member->value, "model");
    }
    if (mergekit_member(member->value, "path")) {
        TRY(mergekit_check_keys(member->value, member->line, "a model's name", "path revision"));
        revision = mergekit_member(member->value, "revision");
        member = mergekit_member(member->value, "path");
    }
    TRY(read_text(member, name));
    if (strchr(*name, '+'))
        return REFUSE_LINE(member->line, "\"%s\" has the form model+adapter, which is not supported\n%s", *name,
                           find_way_round("lora"));
    if (revision) {
        const char *commit;
        TRY(read_text(revision, &commit));
        *name = arena_format(arena, "%s@%s", *name, commit);
    }
    return NULL;
}

const Share *mergekit_share(const Slice *slice, const char *model) {
    FOR_EACH (share, slice->shares) {
        if (string_equal(share->model, model))
            return share;
    }
    return NULL;
}

static Error *read_parameters(const Document *owner, const Document **parameters) {
    const DocumentMember *member = mergekit_member(owner, "parameters");
    *parameters = member ? member->value : NULL;
    if (member && member->value->kind != DOCUMENT_MAP)
        return REFUSE_LINE(member->line, "\"parameters\" must map names to values, as in \"weight: 0.5\"");
    return NULL;
}

static Error *check_list(const DocumentMember *member, size_t most) {
    if (member->value->kind != DOCUMENT_LIST || !member->value->members.count)
        return REFUSE_LINE(member->line, "\"%s\" must be a list that is not empty", member->key);
    if (member->value->members.count > most)
        return REFUSE_LINE(member->line, "\"%s\" has more than the limit of %zu entries", member->key, most);
    return NULL;
}

static Error *read_layers(const DocumentMember *item, LayerRange *layers) {
    const DocumentMember *range = mergekit_member(item->value, "layer_range");
    if (!range)
        return REFUSE_LINE(item->line, "this source needs a \"layer_range\"");
    const DocumentMember *ends = range->value->members.items;
    uint64_t start, end;
    if (range->value->kind != DOCUMENT_LIST || range->value->members.count != 2 ||
        !document_to_count(ends[0].value, &start) || !document_to_count(ends[1].value, &end) || start >= end)
        return REFUSE_LINE(range->line, "\"layer_range\" must be [START, END], with 0 <= START < END");
    *layers = (LayerRange){(int64_t)start, (int64_t)end};
    return NULL;
}

static Error *read_share(Arena *arena, const DocumentMember *item, bool has_layers, Slice *slice) {
    TRY(mergekit_check_keys(item->value, item->line, has_layers ? "a source" : "a model",
                            has_layers ? "model layer_range parameters" : "model parameters"));
    const DocumentMember *model = mergekit_member(item->value, "model");
    if (!model)
        return REFUSE_LINE(item->line, "this entry needs a \"model\"");
    Share share = {.line = item->line};
    TRY(mergekit_model_name(arena, model, &share.model));
    if (mergekit_share(slice, share.model))
        return REFUSE_LINE(item->line, "the model \"%s\" is in this list twice", share.model);
    if (has_layers)
        TRY(read_layers(item, &share.layers));
    if (slice->shares.count && range_length(share.layers) != range_length(slice->shares.items[0].layers))
        return REFUSE_LINE(item->line, "the sources of a slice must give the same number of layers");
    TRY(read_parameters(item->value, &share.parameters));
    VEC_PUSH(arena, &slice->shares, share);
    return NULL;
}

static Error *read_shares(Arena *arena, const DocumentMember *list, bool has_layers, Slice *slice) {
    TRY(check_list(list, MOST_MODELS));
    FOR_EACH (item, list->value->members)
        TRY(read_share(arena, item, has_layers, slice));
    return NULL;
}

static Error *read_base(Arena *arena, const Document *owner, const char **base) {
    const DocumentMember *member = mergekit_member(owner, "base_model");
    return member ? mergekit_model_name(arena, member, base) : NULL;
}

static Error *read_slices(MergeFile *file, const DocumentMember *list) {
    const char *usual_base = file->base;
    TRY(check_list(list, MAX_SLICES));
    FOR_EACH (item, list->value->members) {
        TRY(mergekit_check_keys(item->value, item->line, "a slice", "sources base_model parameters"));
        const DocumentMember *sources = mergekit_member(item->value, "sources");
        if (!sources)
            return REFUSE_LINE(item->line, "this slice needs \"sources\"");
        const char *base = usual_base;
        TRY(read_base(file->arena, item->value, &base));
        if ((usual_base || file->slices.count) && !string_equal(base, file->base))
            return REFUSE_LINE(item->line, "a \"base_model\" that differs from slice to slice is not supported");
        file->base = base;
        Slice slice = {.line = item->line};
        TRY(read_shares(file->arena, sources, true, &slice));
        TRY(read_parameters(item->value, &slice.parameters));
        VEC_PUSH(file->arena, &file->slices, slice);
    }
    return NULL;
}

/* The base takes part though it is not listed. */
static Error *read_model_list(MergeFile *file, const DocumentMember *list) {
    Slice slice = {.line = list->line};
    TRY(read_shares(file->arena, list, false, &slice));
    if (file->base && !mergekit_share(&slice, file->base))
        VEC_PUSH(file->arena, &slice.shares,
                 (Share){.model = file->base, .line = mergekit_member(file->root, "base_model")->line});
    VEC_PUSH(file->arena, &file->slices, slice);
    return NULL;
}

static Error *check_slice(const MergeFile *file, const Slice *slice) {
    const char *method = file->method;
    if ((file->subtracts_base || string_equal(method, "slerp")) && !mergekit_share(slice, file->base))
        return REFUSE_LINE(slice->line, "the base_model \"%s\" must be among this slice's sources", file->base);
    size_t count = slice->shares.count - file->subtracts_base;
    const char *needed = string_equal(method, "passthrough") && count != 1       ? "one model"
                         : string_matches(method, "slerp nuslerp") && count != 2 ? "two models"
                         : string_equal(method, "model_stock") && count < 2      ? "at least two models"
                                                                                 : NULL;
    return needed ? REFUSE_LINE(slice->line, "%s takes %s%s, not %zu", method, needed,
                                file->subtracts_base ? " beside the base" : "", count)
                  : NULL;
}

static void add_source(MergeFile *file, Map *seen, const char *model) {
    if (!map_put(file->arena, seen, model, model) && !(file->subtracts_base && string_equal(model, file->base)))
        VEC_PUSH(file->arena, &file->sources, model);
}

static Error *list_sources(MergeFile *file) {
    Map seen = {0};
    bool takes_pair = string_matches(file->method, "slerp nuslerp");
    if (string_equal(file->method, "slerp"))
        add_source(file, &seen, file->base);
    FOR_EACH (slice, file->slices) {
        TRY(check_slice(file, slice));
        FOR_EACH (share, slice->shares)
            add_source(file, &seen, share->model);
        if (takes_pair && file->sources.count > 2)
            return REFUSE_LINE(slice->line, "%s of other models than in the first slice is not supported",
                               file->method);
        if (file->sources.count > MOST_MODELS)
            return REFUSE_LINE(slice->line, "more than the limit of %d models", MOST_MODELS);
    }
    /* One that is in no slice still supplies the config. */
    if (file->base)
        add_source(file, &seen, file->base);
    return file->sources.count ? NULL : REFUSE_LINE(file->slices.items[0].line, "there is no model beside the base");
}

Error *mergekit_read_models(MergeFile *file) {
    const DocumentMember *models = mergekit_member(file->root, "models");
    const DocumentMember *slices = mergekit_member(file->root, "slices");
    if (models && slices)
        return REFUSE_LINE(slices->line, "\"models\" and \"slices\" exclude each other");
    if (!models && !slices)
        return error_new("not a mergekit recipe: it needs \"models\" or \"slices\"");
    TRY(read_base(file->arena, file->root, &file->base));
    TRY(read_parameters(file->root, &file->parameters));
    TRY(models ? read_model_list(file, models) : read_slices(file, slices));
    if (!file->base && (method_of(file->options)->base == BASE_NEEDED || string_equal(file->method, "slerp")))
        return REFUSE_LINE(mergekit_member(file->root, "merge_method")->line, "%s needs a \"base_model\"",
                           file->method);
    file->subtracts_base = file->base && !string_matches(file->method, "linear karcher slerp passthrough");
    return list_sources(file);
}
