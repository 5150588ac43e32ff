/* Finding the settings that count in one source's document. */
#include "flow/plan/settings_private.h"

#include <string.h>

/* Beyond these lie logs and data, not settings. */
enum { LONGEST_KEY = 200, WIDEST_MAP = 5000, LONGEST_LIST = 64, DEEPEST = 40, MOST_KEYS = 200000, LEAST_HERTZ = 100 };

typedef struct {
    Comparison *comparison;
    const Scope *scope;
    size_t source;
    Arena *scratch;
    bool is_stand_in;
    size_t keys;
} Walk;

typedef struct {
    const char *path;   /* as the source spells it */
    const char *prefix; /* in usual spellings, and without holders */
    const char *group;
    unsigned depth;
    bool is_model;      /* every key counts, unless it is harmless */
    bool is_harmless;   /* under a harmless key */
    bool is_vocabulary; /* under one that is named so */
    bool is_held;       /* among a trainer's settings, rather than in a pickled model */
} Place;

const char *stated_key(Arena *arena, const Setting *setting, size_t source, Value value) {
    return arena_format(arena, "%s\n%s\n%zu\n%s", setting->scope->name, setting->name, source, value.shown);
}

static void note_value(Comparison *comparison, const Setting *like, const char *key, size_t source, Value value) {
    Arena *arena = comparison->arena;
    Setting *setting = map_get(&comparison->settings_by_key, key);
    if (!setting) {
        setting = arena_copy(arena, like, sizeof *like);
        setting->path = arena_string(arena, like->path);
        setting->name = arena_string(arena, like->name);
        map_put(arena, &comparison->settings_by_key, arena_string(arena, key), setting);
        VEC_PUSH(arena, &comparison->settings, setting);
    }
    const Value *first = setting->statements.count ? &setting->statements.items[0].value : NULL;
    value.shown = first && first->hash == value.hash ? first->shown : arena_string(arena, value.shown);
    VEC_PUSH(arena, &setting->statements, (Statement){source, value});
    if (setting->counts_alone)
        map_put(arena, &comparison->stated, stated_key(arena, setting, source, value), setting);
}

static unsigned traits_of(Comparison *comparison, const char *name) {
    const unsigned *known = map_get(&comparison->traits_by_name, name);
    if (known)
        return *known;
    unsigned traits = setting_traits(name);
    map_put(comparison->arena, &comparison->traits_by_name, arena_string(comparison->arena, name),
            arena_copy(comparison->arena, &traits, sizeof traits));
    return traits;
}

static void state(Walk *walk, const Place *place, const char *name, unsigned traits, Value value) {
    const char *key = arena_format(walk->scratch, "%s\n%s%s", walk->scope->name, place->prefix, name);
    const Setting *known = map_get(&walk->comparison->settings_by_key, key);
    /* A source that uses two spellings at once is compared in each. */
    if (known && known->statements.items[known->statements.count - 1].source == walk->source)
        key = arena_format(walk->scratch, "%s\n\n%s", walk->scope->name, place->path);
    Setting setting = {.scope = walk->scope,
                       .path = place->path,
                       .name = name,
                       .traits = traits,
                       .is_nested = *place->prefix != '\0',
                       .counts_alone = (traits & SETTING_MATTERS) && (place->is_held || !*place->prefix)};
    note_value(walk->comparison, &setting, key, walk->source, value);
}

/* Made-up labels, as a model without a head has, and null where the library works a value out. */
static bool says_nothing(const Document *parent, const char *name, unsigned traits, const Document *value) {
    const char *switch_key = setting_switch(name);
    const Document *is_used = switch_key ? document_get(parent, switch_key) : NULL;
    if (document_is(is_used, DOCUMENT_BOOL) && is_used->number == 0)
        return true;
    if (traits & SETTING_DERIVED)
        return value->kind == DOCUMENT_NULL || (value->kind == DOCUMENT_STRING && !*value->text);
    if (!(traits & SETTING_LABELS))
        return false;
    FOR_EACH (member, value->members) {
        const char *label = member->value->kind == DOCUMENT_STRING ? member->value->text : member->key;
        if (!label || !label_is_placeholder(label))
            return false;
    }
    return true;
}

static bool counts(const Place *place, unsigned traits, const Document *value) {
    if (place->is_model || ((traits & SETTING_MATTERS_AS_LIST) && !document_is_scalar(value)))
        return true;
    bool is_share = (traits & SETTING_RATE) && value->kind == DOCUMENT_NUMBER && value->number < LEAST_HERTZ;
    return (traits & SETTING_MATTERS) && !is_share;
}

static bool is_section(unsigned traits, const Document *value) {
    if (value->kind == DOCUMENT_MAP) {
        bool is_one_value =
            (traits & (SETTING_MATTERS | SETTING_MATTERS_AS_LIST | SETTING_SIDES)) || document_get(value, "content");
        bool is_opened = traits & (SETTING_HOLDER | SETTING_GROUP);
        return value->members.count && value->members.count <= WIDEST_MAP && (is_opened || !is_one_value);
    }
    bool has_section = false;
    for (size_t i = 0; value->members.count <= LONGEST_LIST && i < value->members.count; i++)
        has_section |= value->members.items[i].value->kind == DOCUMENT_MAP || value->members.items[i].value->height > 1;
    return has_section;
}

/* True if the value is a vocabulary, and so no setting. */
static bool take_tokens(Walk *walk, const Place *place, const char *name, unsigned traits, const Document *value) {
    Tokens tokens = {0};
    bool may_be_one = place->is_vocabulary || !(place->is_harmless || counts(place, traits, value));
    if (!may_be_one || !tokens_of(walk->scratch, value, &tokens))
        return false;
    const char *subject = arena_format(walk->scratch, "%s: %s%s", walk->scope->name, place->prefix, name);
    (place->is_vocabulary ? note_vocabulary : note_order)(walk->comparison, subject, walk->source, &tokens);
    return place->is_vocabulary;
}

static void walk_members(Walk *walk, const Place *place, const Document *section);

static void enter(Walk *walk, Place place, const char *name, unsigned traits, const Document *section) {
    bool is_holder = (traits & SETTING_HOLDER) && !place.is_model;
    /* So that a section differs from null, and a list of modules from a longer one. */
    if (place.is_model && !(traits & SETTING_GROUP) && !walk->is_stand_in) {
        size_t count = section->kind == DOCUMENT_LIST ? section->members.count : 0;
        const char *shown = count ? arena_format(walk->scratch, "%zu items", count) : "{...}";
        state(walk, &place, name, 0, (Value){hash_pair(count, 0), shown});
    }
    place.group = traits & SETTING_GROUP ? name : NULL;
    if (!is_holder && !place.group)
        place.prefix = arena_format(walk->scratch, "%s%s.", place.prefix, name);
    place.is_model |= (traits & SETTING_MODEL_SECTION) && !place.is_harmless && !walk->scope->is_inside;
    place.is_held |= is_holder;
    walk->scope->has_settings[walk->source] |= is_holder && !walk->is_stand_in;
    place.depth++;
    walk_members(walk, &place, section);
}

/* Safetensors metadata can hold a config only as text. */
static const Document *open_text(Arena *arena, const Document *value) {
    const cJSON *json = NULL;
    if (value->kind != DOCUMENT_STRING || *value->text != '{')
        return value;
    AUTO(error) Error *error = json_parse(arena, (Span){value->text, strlen(value->text)}, &json);
    return error ? value : document_from_json(arena, json);
}

static void visit(Walk *walk, Place place, const Document *parent, const char *key, const Document *value) {
    const char *name = setting_name(walk->scratch, place.group, key), *choice = NULL;
    unsigned traits = traits_of(walk->comparison, name);
    if ((traits & SETTING_IGNORED) || says_nothing(parent, name, traits, value))
        return;
    if (traits & SETTING_VERSION)
        walk->scope->versions[walk->source] += value_of(walk->scratch, value, 0).hash;
    if (traits & (SETTING_HOLDER | SETTING_MODEL_SECTION))
        value = open_text(walk->scratch, value);
    place.path = arena_format(walk->scratch, "%s%s%s", place.path, *place.path ? "." : "", key);
    place.is_vocabulary |= (traits & SETTING_VOCABULARY) != 0;
    place.is_harmless |= (traits & SETTING_HARMLESS) && !(traits & SETTING_HOLDER);
    place.is_model &= !place.is_harmless;
    if (take_tokens(walk, &place, name, traits, value))
        return;
    if (is_section(traits, value)) {
        enter(walk, place, name, traits, value);
        return;
    }
    if (counts(&place, traits, value))
        state(walk, &place, name, traits, value_of(walk->scratch, value, traits));
    const char *chosen = value->kind == DOCUMENT_BOOL && value->number != 0 ? setting_chosen_by(name, &choice) : NULL;
    if (chosen)
        state(walk, &place, chosen, 0, value_of(walk->scratch, &(Document){DOCUMENT_STRING, .text = choice}, 0));
}

static void walk_members(Walk *walk, const Place *place, const Document *section) {
    for (size_t i = 0; i < section->members.count && place->depth < DEEPEST && walk->keys++ < MOST_KEYS; i++) {
        const DocumentMember *member = &section->members.items[i];
        const char *key = member->key ? member->key : arena_format(walk->scratch, "%zu", i);
        if (strlen(key) <= LONGEST_KEY)
            visit(walk, *place, section, key, member->value);
    }
}

void note_settings(Comparison *comparison, const Scope *scope, size_t source, const Document *document,
                   bool is_stand_in) {
    AUTO(arena) Arena *scratch = arena_new();
    Walk walk = {comparison, scope, source, scratch, is_stand_in, 0};
    Place top = {.path = "", .prefix = "", .is_held = !scope->is_inside};
    top.is_model = scope->kind == SETTINGS_OF_MODEL && !is_stand_in;
    scope->has_settings[source] |= !scope->is_inside && !is_stand_in;
    Tokens tokens = {0};
    if (!top.is_model && tokens_of(scratch, document, &tokens))
        note_order(comparison, scope->name, source, &tokens);
    if (document->kind == DOCUMENT_LIST && top.is_model)
        visit(&walk, top, document, "modules", document);
    else if (document->members.count <= WIDEST_MAP)
        walk_members(&walk, &top, document);
}
