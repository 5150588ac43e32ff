/* Finding the roots that hold a catalog's weights, and naming tensors from them. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

#include <string.h>

typedef struct {
    Strings roots; /* empty: the whole object less its training state */
    bool are_given;
} Roots;

static Strings list_tops(Arena *arena, const Model *model) {
    Strings tops = {0};
    Map seen = {0};
    FOR_EACH (entry, model->entries) {
        if (entry->top && !entry->is_train_state && !map_put(arena, &seen, entry->top, entry))
            VEC_PUSH(arena, &tops, entry->top);
    }
    return tops;
}

static Strings default_roots(Arena *arena, const Model *model) {
    Strings tops = list_tops(arena, model), roots = {0};
    for (size_t i = 0; root_key_at(i) && !roots.count; i++) {
        FOR_EACH (top, tops) {
            if (string_equal(*top, root_key_at(i)))
                VEC_PUSH(arena, &roots, *top);
        }
    }
    FOR_EACH (top, tops) {
        if (key_is_stage(*top))
            VEC_PUSH(arena, &roots, *top);
    }
    FOR_EACH (top, tops) {
        if (roots.count && key_is_ema(*top))
            VEC_PUSH(arena, &roots, *top);
    }
    return roots;
}

/* The rest of a name that lies under the root, or NULL. */
static const char *name_under(const Entry *entry, const Roots *roots, const char *root) {
    size_t length = strlen(root);
    if (!roots->are_given && !string_equal(entry->top, root))
        return NULL;
    if (strncmp(entry->name, root, length) != 0 || (entry->name[length] && entry->name[length] != '.'))
        return NULL;
    return entry->name[length] ? entry->name + length + 1 : entry->name;
}

static Roots choose_roots(Arena *arena, const Model *model, const Options *options) {
    Roots given = {.are_given = true};
    FOR_EACH (root, options->given[OPTION_ROOT]) {
        bool is_present = false;
        for (size_t i = 0; i < model->entries.count && !is_present; i++)
            is_present = name_under(&model->entries.items[i], &given, *root);
        if (is_present)
            VEC_PUSH(arena, &given.roots, *root);
    }
    if (given.roots.count)
        return given;
    return (Roots){model->all_weights ? (Strings){0} : default_roots(arena, model), false};
}

static const char *qualifier_of(Arena *arena, const Model *model, const Map *crowded) {
    if (model->qualifier)
        return model->qualifier;
    const char *path = model->folder;
    if (map_get(crowded, model->folder) && model->files.count)
        path = path_join(arena, path, model->index_name ? model->index_name : model->files.items[0]->name);
    return *path ? arena_format(arena, "%s/", path) : "";
}

static Exposed expose_entry(Arena *id_arena, const Entry *entry, const Roots *roots, const char *qualifier) {
    Exposed exposed = {.name = entry->name, .qualifier = qualifier, .entry = entry, .role = ROLE_OTHER};
    FOR_EACH (root, roots->roots) {
        const char *name = exposed.root ? NULL : name_under(entry, roots, *root);
        if (name && (roots->are_given || !entry->is_train_state)) {
            exposed.name = name;
            exposed.root = *root;
            exposed.in_first_root = root == roots->roots.items;
        }
    }
    /* Beside a root, a tensor at the top, such as "rng_state", is judged by its own key. */
    const char *key = entry->top ? entry->top : roots->roots.count ? entry->name : NULL;
    if (!exposed.root && (entry->is_train_state || key_is(key, KEY_TRAIN_STATE))) {
        exposed.role = ROLE_TRAIN_STATE;
    } else if (!roots->roots.count) {
        exposed.root = "";
        exposed.in_first_root = true;
    }
    exposed.role = exposed.root ? ROLE_WEIGHT : exposed.role;
    exposed.id = exposed.in_first_root ? exposed.name : entry->name;
    if (*qualifier) {
        exposed.id = arena_format(id_arena, "%s%s", qualifier, exposed.id);
        exposed.name = exposed.id + strlen(exposed.id) - strlen(exposed.name);
    }
    return exposed;
}

static Error *missing_root(Arena *arena, const Catalog *catalog, const Options *options, const Strings *tops) {
    Text list = {.arena = arena};
    for (size_t i = 0; i < tops->count && i < 20; i++)
        text_format(&list, "%s%s", i ? ", " : "", tops->items[i]);
    return error_hint(
        error_new("%s: has no tensor under the root \"%s\"", catalog->path, options->given[OPTION_ROOT].items[0]),
        "Its keys that hold tensors: %s", text_string(&list));
}

static Map find_crowded_folders(Arena *arena, const Catalog *catalog) {
    Map occupied = {0}, crowded = {0};
    FOR_EACH (model, catalog->models) {
        if ((*model)->entries.count && map_put(arena, &occupied, (*model)->folder, *model))
            map_put(arena, &crowded, (*model)->folder, *model);
    }
    return crowded;
}

Exposure expose_objects(Arena *arena, const Catalog *catalog, const Options *options) {
    Map crowded = find_crowded_folders(arena, catalog);
    Exposure exposure = {0};
    for (size_t i = 0; i < catalog->models.count; i++) {
        const Model *model = catalog->models.items[i];
        if (!model->objects.count)
            continue;
        Roots roots = choose_roots(arena, model, options);
        const char *qualifier = qualifier_of(arena, model, &crowded);
        FOR_EACH (object, model->objects) {
            Exposed exposed = expose_entry(arena, &object->entry, &roots, qualifier);
            exposed.model = i;
            VEC_PUSH(arena, &exposure, exposed);
        }
    }
    return exposure;
}

const char *exposed_id_with(Arena *arena, const Exposed *exposed, const char *name) {
    int length = (int)(strlen(exposed->id) - strlen(exposed->name));
    return name == exposed->name ? exposed->id : arena_format(arena, "%.*s%s", length, exposed->id, name);
}

const char *exposed_plain_id(Arena *arena, const Exposed *exposed) {
    return exposed_id_with(arena, exposed, key_plain(arena, exposed->name));
}

Error *expose(Arena *arena, Arena *id_arena, const Catalog *catalog, const Options *options, Exposure *exposure,
              bool *has_root) {
    Map crowded = find_crowded_folders(arena, catalog);
    *exposure = (Exposure){0};
    *has_root = !options_has(options, OPTION_ROOT);
    for (size_t i = 0; i < catalog->models.count; i++) {
        const Model *model = catalog->models.items[i];
        Roots roots = choose_roots(arena, model, options);
        const char *qualifier = qualifier_of(id_arena, model, &crowded);
        *has_root |= roots.are_given;
        FOR_EACH (entry, model->entries) {
            Exposed exposed = expose_entry(id_arena, entry, &roots, qualifier);
            exposed.model = i;
            VEC_PUSH(arena, exposure, exposed);
        }
    }
    /* A flat file has no root to choose, and may well be averaged with the root of a nested one. */
    FOR_EACH (model, catalog->models) {
        Strings tops = *has_root ? (Strings){0} : list_tops(arena, *model);
        if (tops.count)
            return missing_root(arena, catalog, options, &tops);
    }
    return NULL;
}
