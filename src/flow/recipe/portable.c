#include "flow/recipe/portable.h"
#include "checkpoint/naming/steps.h"
#include "core/base/map.h"
#include "core/io/json.h"
#include "flow/recipe/options.h"
#include "flow/source/hub.h"

#include <string.h>
#include <unistd.h>

/* One more folder in front of end, which points into path. It stops short of the first slash. */
static const char *lengthen(const char *path, const char *end) {
    const char *slash = end > path + 1 ? memrchr(path, '/', (size_t)(end - 1 - path)) : NULL;
    return slash ? slash + 1 : end;
}

PortablePath portable_path(Arena *arena, const char *path) {
    HubModel model = hub_model_at(arena, path);
    if (model.id)
        return (PortablePath){path, arena_format(arena, "%s@%s", model.id, model.commit), model.id};
    /* A step says little without its run. */
    const char *end = path_base(path);
    if (name_step(end) == NO_STEP && name_step(path_base(path_folder(arena, path))) != NO_STEP)
        end = lengthen(path, lengthen(path, end));
    else if (name_step(end) != NO_STEP)
        end = lengthen(path, end);
    return (PortablePath){path, end, NULL};
}

/* A pattern may start with a slash too. */
static bool may_hold_paths(const char *key) {
    OptionId id;
    AUTO(error) Error *unknown = key ? option_find(key, &id) : NULL;
    return !key || unknown || option_info(id)->flags & OPTION_NAMES_FILE || id == OPTION_BASE;
}

static void collect(Arena *arena, const cJSON *item, Map *seen, PortablePaths *paths) {
    if (!may_hold_paths(item->string))
        return;
    if (cJSON_IsString(item) && *item->valuestring == '/' && !map_put(arena, seen, item->valuestring, item))
        VEC_PUSH(arena, paths, portable_path(arena, item->valuestring));
    for (const cJSON *child = item->child; child; child = child->next)
        collect(arena, child, seen, paths);
}

static bool ends_another(const PortablePaths *paths, const PortablePath *own) {
    FOR_EACH (other, *paths) {
        if (other != own && string_ends(other->path, own->name) &&
            other->path[strlen(other->path) - strlen(own->name) - 1] == '/')
            return true;
    }
    return false;
}

static const char *quoted(Arena *arena, const char *path) {
    Text text = {.arena = arena};
    json_quote_path(&text, path);
    return text.data;
}

Error *portable_recipe(Arena *arena, const char *recipe, const char **result, PortablePaths *paths) {
    const cJSON *root;
    TRY(json_parse(arena, json_restore_bytes(arena, (Span){recipe, strlen(recipe)}), &root));
    *paths = (PortablePaths){0};
    collect(arena, root, &(Map){0}, paths);
    Map names = {0};
    FOR_EACH (own, *paths) {
        while (!own->hub_id && own->name > own->path + 1 && ends_another(paths, own))
            own->name = lengthen(own->path, own->name);
        const char *name = *own->name == '~' ? path_join(arena, ".", own->name) : own->name;
        map_put(arena, &names, quoted(arena, own->path), quoted(arena, name));
    }
    Text text = {.arena = arena};
    for (const char *start; (start = strchr(recipe, '"'));) {
        const char *end = start + 1;
        while (*end != '"')
            end += *end == '\\' ? 2 : 1;
        const char *string = arena_substring(arena, start, (size_t)(++end - start)), *name = map_get(&names, string);
        text_append(&text, recipe, (size_t)(start - recipe));
        text_add(&text, name ? name : string);
        recipe = end;
    }
    text_add(&text, recipe);
    *result = text.data;
    return NULL;
}

const char *portable_find(Arena *arena, Strings folders, const char *path) {
    for (path += strspn(path, "/"); *path; path += strcspn(path, "/"), path += strspn(path, "/")) {
        FOR_EACH (folder, folders) {
            const char *place = path_absolute(arena, path_join(arena, *folder, path));
            if (!access(place, F_OK))
                return place;
        }
    }
    return NULL;
}
