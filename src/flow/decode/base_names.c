#include "flow/decode/base_names.h"
#include "checkpoint/naming/adapters.h"
#include "checkpoint/naming/keys.h"
#include "core/base/map.h"
#include "core/base/text.h"

#include <string.h>

/* From the strictest reading of a name to the loosest. */
typedef enum {
    FORM_EXACT,
    FORM_FLAT,     /* "_" for ".", and without the parts that only wrap a model */
    FORM_HEADLESS, /* the same, without its first part: "transformer" or "bert" */
    FORM_COUNT
} Form;

struct BaseNames {
    Arena *arena;
    Map places[FORM_COUNT];
    Map first_parts;
    bool has_components;
};

/* Stands for a key that two tensors have. */
static const BasePlace ambiguous;

/* transformers moves "model" about between versions of one architecture. */
static const char *without_wrappers(Arena *arena, const char *component, const char *name) {
    Text text = {.arena = arena};
    if (component && string_matches(name, "text_model[._]*"))
        name += strlen("text_model.");
    for (size_t length; *name; name += length) {
        length = strcspn(name, ".") + (strchr(name, '.') != NULL);
        if (!string_starts(name, "model."))
            text_append(&text, name, length);
    }
    return key_plain(arena, text_string(&text));
}

/* NULL if the name has no such form. */
static const char *key_for(Arena *arena, Form form, const char *component, const char *name) {
    name = form == FORM_EXACT ? name : without_wrappers(arena, component, name);
    if (form == FORM_HEADLESS) {
        name = strchr(name, '.');
        if (!name || !strchr(++name, '.'))
            return NULL;
    }
    char *key = arena_format(arena, "%s/%s", component ? component : "", name);
    for (char *dot = key; form != FORM_EXACT && (dot = strchr(dot, '.'));)
        *dot = '_';
    return key;
}

static const char *first_part(Arena *arena, const char *component, const char *name) {
    name = without_wrappers(arena, component, name);
    return arena_substring(arena, name, strcspn(name, "."));
}

static const char *name_in_root(const Entry *entry) {
    for (size_t i = 0; entry->top && root_key_at(i); i++) {
        if (string_equal(entry->top, root_key_at(i)) && entry->name[strlen(entry->top)])
            return entry->name + strlen(entry->top) + 1;
    }
    return entry->name;
}

static void add_entry(BaseNames *names, const Model *model, const Entry *entry) {
    Arena *arena = names->arena;
    const char *name = name_in_root(entry), *component = component_of_folder(model->folder);
    component = component ? component : component_of_weight(name, &name);
    names->has_components |= component != NULL;
    const BasePlace *kept = arena_copy(arena, &(BasePlace){model, entry}, sizeof *kept);
    map_put(arena, &names->first_parts, first_part(arena, component, name), kept);
    for (Form form = 0; form < FORM_COUNT; form++) {
        const char *key = key_for(arena, form, component, name);
        if (key && map_put(arena, &names->places[form], key, kept))
            map_put(arena, &names->places[form], key, &ambiguous);
    }
}

const BaseNames *base_names_new(Arena *arena, const Catalog *base) {
    BaseNames *names = NEW(arena, BaseNames);
    names->arena = arena;
    for (size_t i = 0; i < base->models.count; i++) {
        const Model *model = base->models.items[i];
        FOR_EACH (entry, model->entries) {
            if (entry->tensor && !entry->is_train_state && !key_is(entry->top, KEY_TRAIN_STATE))
                add_entry(names, model, entry);
        }
    }
    return names;
}

static const BasePlace *look_up(const BaseNames *names, const char *component, const char *name) {
    static const struct {
        Form own, base;
    } ways[] = {
        {FORM_EXACT, FORM_EXACT}, {FORM_FLAT, FORM_FLAT}, {FORM_HEADLESS, FORM_FLAT}, {FORM_FLAT, FORM_HEADLESS}};
    /* A first part that the base has too is no mere prefix. */
    bool may_differ_by_prefix = !map_get(&names->first_parts, first_part(names->arena, component, name));
    for (size_t i = 0; i < (may_differ_by_prefix ? COUNT_OF(ways) : 2); i++) {
        const char *key = key_for(names->arena, ways[i].own, component, name);
        const BasePlace *place = key ? map_get(&names->places[ways[i].base], key) : NULL;
        if (place)
            return place == &ambiguous ? NULL : place;
    }
    return NULL;
}

const BasePlace *base_names_find(const BaseNames *names, const char *component, const char *name) {
    /* An adapter that names no part of a pipeline was trained on its denoiser. */
    const BasePlace *place = names->has_components ? look_up(names, component ? component : "unet", name) : NULL;
    return place || (component && names->has_components) ? place : look_up(names, NULL, name);
}
