/*  CACHE/models--ORG--NAME/refs/REVISION       holds a commit's hash
 *  CACHE/models--ORG--NAME/snapshots/COMMIT/   is the model at that commit */
#include "flow/source/hub.h"
#include "checkpoint/naming/files.h"
#include "core/base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
#define MODEL_PREFIX "models--"
#define SNAPSHOTS "snapshots"

static bool is_id(const char *id) {
    size_t owner = strspn(id, WORD "-.");
    return owner && id[owner] == '/' && strspn(id, WORD) && strspn(id + owner + 1, WORD) &&
           !id[owner + 1 + strspn(id + owner + 1, WORD "-.")] && !strstr(id, "--") && !strstr(id, "..");
}

/* The library expands "~" and variables in its settings, which a file of settings leaves as they are. */
static const char *expand(Arena *arena, const char *value) {
    Text text = {.arena = arena};
    const char *home = getenv("HOME");
    if (home && string_matches(value, "~ ~/*")) {
        text_add(&text, home);
        value++;
    }
    while (*value) {
        bool has_braces = string_starts(value, "${");
        size_t length = *value == '$' ? strspn(value + 1 + has_braces, WORD) : 0;
        bool is_variable = length && (!has_braces || value[2 + length] == '}');
        const char *found = is_variable ? getenv(arena_substring(arena, value + 1 + has_braces, length)) : NULL;
        text_append(&text, found ? found : value, found ? strlen(found) : 1);
        value += found ? 1 + length + (has_braces ? 2 : 0) : 1;
    }
    return text_string(&text);
}

static const char *cache_folder(Arena *arena) {
    static const struct {
        const char *variable, *inside;
    } places[] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "hub"},
        {"XDG_CACHE_HOME", "huggingface/hub"},
    };
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *value = getenv(places[i].variable);
        if (value)
            return path_join(arena, expand(arena, value), places[i].inside);
    }
    return expand(arena, "~/.cache/huggingface/hub");
}

const char *hub_snapshot(Arena *arena, const char *model_folder, const char *revision) {
    AUTO(error) Error *unsafe = path_check_inner(revision);
    if (unsafe)
        return NULL;
    Text text = {.arena = arena};
    AUTO(error) Error *absent = disk_read(AT_FDCWD, arena_format(arena, "%s/refs/%s", model_folder, revision), &text);
    const char *commit = absent ? revision : text_string(&text);
    commit = arena_substring(arena, commit, strcspn(commit, " \r\n"));
    if (!*commit || commit[strspn(commit, "0123456789abcdef")])
        return NULL;
    const char *snapshot = path_join(arena, SNAPSHOTS, commit);
    return access(path_join(arena, model_folder, snapshot), F_OK) == 0 ? snapshot : NULL;
}

static Error *advise_download(Arena *arena, Error *error, const char *id, const char *revision) {
    Text command = {.arena = arena};
    text_format(&command, "hf download %s%s", id, revision ? " --revision " : "");
    if (revision)
        text_shell_word(&command, revision);
    return error_hint(error, "Nor is a model of that id in the Hugging Face cache %s. To download it:\n  %s",
                      cache_folder(arena), command.data);
}

Error *hub_locate(Arena *arena, const char *folder, const char *name, const char **path) {
    *path = path_join(arena, *name == '/' ? "" : folder, name);
    if (access(*path, F_OK) == 0)
        return NULL;
    int number = errno;
    const char *id = arena_substring(arena, name, strcspn(name, "@"));
    const char *revision = name[strlen(id)] ? name + strlen(id) + 1 : NULL;
    if ((number != ENOENT && number != ENOTDIR) || !is_id(id))
        return error_system("%s", name);
    const char *owner = path_folder(arena, id);
    const char *model = arena_format(arena, "%s/" MODEL_PREFIX "%s--%s", cache_folder(arena), owner, path_base(id));
    const char *snapshot = hub_snapshot(arena, model, revision ? revision : "main");
    if (snapshot) {
        *path = path_absolute(arena, path_join(arena, model, snapshot));
        return NULL;
    }
    errno = number;
    Error *error = error_system("%s", name);
    return name_extension(id) ? error : advise_download(arena, error, id, revision);
}

HubModel hub_model_at(Arena *arena, const char *path) {
    const char *snapshots = path_folder(arena, path), *model = path_base(path_folder(arena, snapshots));
    if (!string_equal(path_base(snapshots), SNAPSHOTS) || !string_starts(model, MODEL_PREFIX))
        return (HubModel){0};
    model += strlen(MODEL_PREFIX);
    const char *name = strstr(model, "--");
    const char *id = name ? arena_format(arena, "%.*s/%s", (int)(name - model), model, name + 2) : "";
    return is_id(id) ? (HubModel){id, path_base(path)} : (HubModel){0};
}
