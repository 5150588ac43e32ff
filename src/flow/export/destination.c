#include "core/base/disk.h"
#include "core/io/links.h"
#include "flow/export/export.h"
#include "flow/recipe/portable.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LAST_OPERAND "The last path is DEST: name a new one."

static const char *recipe_path(Arena *arena, const Export *export) {
    return arena_format(arena, "%s" RECIPE_SUFFIX, export->destination);
}

/* NULL where there is none. */
static const char *read_earlier_recipe(Arena *arena, const Export *export) {
    Text text = {.arena = arena};
    AUTO(error) Error *error = disk_read(AT_FDCWD, recipe_path(arena, export), &text);
    return error ? NULL : text_string(&text);
}

static bool lies_in(Arena *arena, const char *source, const char *path) {
    return path_within(disk_resolve(arena, source), path) || path_within(path_absolute(arena, source), path);
}

/* What is open would not tell: a source's files need not be. A run may hold a link to its own average. */
static bool holds_source(Arena *arena, const Export *export, const char *path) {
    FOR_EACH (source, export->typed_sources)
        if (lies_in(arena, *source, path))
            return true;
    const char *real = path_join(arena, disk_resolve(arena, path_folder(arena, path)), path_base(path));
    FOR_EACH (source, export->sources)
        if (lies_in(arena, *source, path) || links_lead_into(*source, real))
            return true;
    return false;
}

static Error *check_recipe(Arena *arena, const Export *export) {
    const char *path = recipe_path(arena, export), *earlier = read_earlier_recipe(arena, export);
    struct stat status;
    if (lstat(path, &status))
        return errno == ENOENT ? NULL : error_system("%s", path);
    if (holds_source(arena, export, path) && !export->repeats_own_recipe) {
        const char *recipe;
        TRY(export_recipe(arena, export, &recipe));
        if (!string_equal(earlier, recipe))
            return error_new("its recipe would replace the source %s\nChoose another DEST.", path);
    }
    /* One that avgfs wrote is left over from an export that has been deleted. */
    if (!earlier_wrote_recipe(earlier))
        return error_new("its recipe would replace %s, which avgfs did not write\nChoose another DEST.", path);
    return NULL;
}

static bool is_empty_folder(Arena *arena, const char *path) {
    struct stat status;
    return !lstat(path, &status) && S_ISDIR(status.st_mode) && !access(path, R_OK) && !disk_list(arena, path).count;
}

static Error *check_destination(Arena *arena, const Export *export, bool *replaces) {
    const char *path = export->destination;
    struct stat status, parent;
    *replaces = false;
    /* So that a network filesystem forgets which names were absent. */
    disk_stat(AT_FDCWD, path_folder(arena, path), 0, &parent);
    if (lstat(path, &status))
        return errno == ENOENT ? check_recipe(arena, export) : error_system("cannot reach it");
    if (holds_source(arena, export, path))
        return error_new("it is a source, or holds one\n" LAST_OPERAND);
    if (S_ISDIR(status.st_mode) && !stat(path_folder(arena, path), &parent) && parent.st_dev != status.st_dev)
        return error_new("it is a mount point\nName a new folder inside it.");
    if (export->is_file || !is_empty_folder(arena, path)) {
        const char *earlier = read_earlier_recipe(arena, export);
        if (!earlier_wrote_recipe(earlier))
            return error_new("it exists, and is not an earlier export (avgfs wrote no %s" RECIPE_SUFFIX
                             "), so not even --force replaces it\n" LAST_OPERAND,
                             path_base(path));
        if (!export->force)
            return error_new("it exists\nTo replace that earlier export: --force");
        TRY(check_recipe(arena, export));
        *replaces = true;
        return earlier_check_files(path, recipe_path(arena, export), earlier);
    }
    return check_recipe(arena, export);
}

Error *destination_check(Arena *arena, const Export *export) {
    bool replaces;
    return check_destination(arena, export, &replaces);
}

bool destination_is_current(Arena *arena, const Export *export, const char *recipe) {
    disk_stat(AT_FDCWD, path_folder(arena, export->destination), 0, &(struct stat){0});
    return !access(path_join(arena, export->destination, export->has_card ? PORTABLE_RECIPE : ""), F_OK) &&
           !is_empty_folder(arena, export->destination) && string_equal(read_earlier_recipe(arena, export), recipe);
}

/* Network filesystems cannot swap two names; there a folder's name is absent for a moment. */
static bool replace(const char *staged, const char *destination, const char *aside) {
    if (!renameat2(AT_FDCWD, staged, AT_FDCWD, destination, RENAME_EXCHANGE) || !rename(staged, destination))
        return true;
    if (rename(destination, aside))
        return false;
    if (!rename(staged, destination))
        return true;
    int number = errno;
    rename(aside, destination);
    errno = number;
    return false;
}

/* A folder that takes another's place keeps its mode and group. A file is open to no more than the one before it. */
static Error *keep_mode(const char *staged, const char *destination) {
    struct stat before, own;
    if (stat(destination, &before) || stat(staged, &own))
        return NULL;
    mode_t mode = S_ISDIR(before.st_mode) && S_ISDIR(own.st_mode) ? before.st_mode & ALLPERMS
                                                                  : own.st_mode & (before.st_mode | S_IRWXU) & ALLPERMS;
    if (S_ISDIR(own.st_mode) && own.st_gid != before.st_gid && chown(staged, (uid_t)-1, before.st_gid))
        mode &= ~(mode_t)S_IRWXG | (mode & S_IRWXO) << 3;
    return mode == (own.st_mode & ALLPERMS) || !chmod(staged, mode) ? NULL : error_system("cannot keep its mode");
}

/* The recipe marks the destination as an export, so it is never there without one. */
static bool create(const char *data, const char *destination, const char *recipe, const char *recipe_place) {
    if (rename(recipe, recipe_place))
        return false;
    if (!rename(data, destination))
        return true;
    int number = errno;
    rename(recipe_place, recipe);
    errno = number;
    return false;
}

Error *destination_publish(Arena *arena, const Export *export, const char *recipe, const char *staging) {
    /* Much time may have passed since the first check. */
    bool replaces;
    TRY(check_destination(arena, export, &replaces));
    const char *destination = export->destination, *data = path_join(arena, staging, STAGED_DATA),
               *staged_recipe = path_join(arena, staging, STAGED_RECIPE), *place = recipe_path(arena, export),
               *aside = path_join(arena, staging, "replaced"), *folder = path_folder(arena, destination);
    TRY(disk_write(AT_FDCWD, staged_recipe, recipe, strlen(recipe)));
    TRY(keep_mode(data, destination));
    earlier_stamp(data, staged_recipe, recipe);
    bool moved = replaces ? replace(data, destination, aside) && !rename(staged_recipe, place)
                          : create(data, destination, staged_recipe, place);
    return moved ? disk_sync(AT_FDCWD, folder) : error_system("cannot move it into place");
}
