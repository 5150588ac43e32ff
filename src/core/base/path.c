#include "core/base/text.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char *path_join(Arena *arena, const char *folder, const char *name) {
    bool needs_slash = *folder && *name && !string_ends(folder, "/");
    return arena_format(arena, "%s%s%s", folder, needs_slash ? "/" : "", name);
}

const char *path_base(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *path_folder(Arena *arena, const char *path) {
    const char *slash = strrchr(path, '/');
    return arena_substring(arena, path, !slash ? 0 : slash == path ? 1 : (size_t)(slash - path));
}

const char *path_extension(const char *path) {
    const char *base = path_base(path), *dot = strrchr(base, '.');
    return dot && dot != base ? dot : base + strlen(base);
}

char *path_stem(Arena *arena, const char *path) {
    const char *base = path_base(path);
    return arena_substring(arena, base, (size_t)(path_extension(path) - base));
}

char *path_absolute(Arena *arena, const char *path) {
    char buffer[PATH_MAX];
    char *whole = path_join(arena, *path != '/' && getcwd(buffer, sizeof buffer) ? buffer : "", path);
    for (size_t length = strlen(whole); length > 1 && whole[length - 1] == '/';)
        whole[--length] = '\0';
    const char *base = path_base(whole);
    if (string_equal(base, ".") || string_equal(base, ".."))
        return realpath(whole, buffer) ? arena_string(arena, buffer) : whole;
    return realpath(path_folder(arena, whole), buffer) ? path_join(arena, buffer, base) : whole;
}

bool path_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return string_starts(path, folder) && (!path[length] || path[length] == '/' || string_ends(folder, "/"));
}

Error *path_check_inner(const char *path) {
    for (const char *part = path;; part++) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") >= length)
            return error_new("the file name \"%s\" is not allowed inside a checkpoint: it is absolute, or has an "
                             "empty, \".\" or \"..\" part",
                             path);
        part += length;
        if (!*part)
            return NULL;
    }
}
