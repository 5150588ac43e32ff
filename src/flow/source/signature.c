/* Noticing under follow that a checkpoint is being written, or was written again. */
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/gguf_names.h"
#include "core/base/disk.h"
#include "flow/source/save_private.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DEPTH = 2 };

static uint64_t version_of(const struct stat *status) {
    uint64_t facts[] = {status->st_ino, (uint64_t)status->st_size, (uint64_t)status->st_mtim.tv_sec,
                        (uint64_t)status->st_mtim.tv_nsec};
    return hash_bytes(facts, sizeof facts);
}

uint64_t stamp_version(const char *path) {
    struct stat status;
    return disk_stat(AT_FDCWD, path, 0, &status) == 0 ? version_of(&status) : 0;
}

typedef struct {
    const char *path;
    Signature *signature;
    off_t largest_size;
} Walk;

static bool has_inside(Arena *arena, const char *folder, const char *name) {
    return access(path_join(arena, folder, name), F_OK) == 0;
}

static void add_stamp(Walk *walk, const char *path, const struct stat *status) {
    Signature *signature = walk->signature;
    if (status->st_size > walk->largest_size) {
        walk->largest_size = status->st_size;
        signature->largest = signature->stamps.count;
    }
    VEC_PUSH(signature->arena, &signature->stamps, (Stamp){path, version_of(status)});
}

static void sign(Walk *walk, const char *path, unsigned depth, bool is_train_state) {
    Signature *signature = walk->signature;
    Arena *arena = signature->arena;
    struct stat status;
    if (disk_stat(AT_FDCWD, path, 0, &status) != 0)
        return;
    if (depth == DEPTH)
        signature->top_version = version_of(&status);
    signature->hash += hash_bytes(path, strlen(path)) ^ version_of(&status);
    if (status.st_mtim.tv_sec > signature->newest_seconds)
        signature->newest_seconds = status.st_mtim.tv_sec;
    /* A folder of chunks may hold millions; its own time tells when one is added. */
    if (!S_ISDIR(status.st_mode) || !depth || has_inside(arena, path, ".zarray") ||
        (string_ends(path, "/c") && has_inside(arena, path, "../zarr.json"))) {
        if (!is_train_state)
            add_stamp(walk, path, &status);
        return;
    }
    Strings names = disk_list(arena, path);
    FOR_EACH (name, names) {
        if (!name_is(*name, NAME_TOOL_FOLDER))
            sign(walk, path_join(arena, path, *name), depth - 1,
                 is_train_state || name_is(*name, NAME_TRAIN_STATE) || name_is(*name, NAME_ZERO_STATE));
    }
}

static Error *walk_all(void *context) {
    Walk *walk = context;
    walk->signature->arena = arena_new();
    sign(walk, walk->path, DEPTH, false);
    NamePart part = name_part(walk->path);
    for (uint64_t number = 2; part.number == 1 && number <= part.count; number++)
        sign(walk, name_of_part(walk->signature->arena, walk->path, number, part.count), 0, false);
    return NULL;
}

Error *signature_take(const char *path, Signature *signature) {
    *signature = (Signature){0};
    return arena_guard(walk_all, &(Walk){path, signature, 0});
}

/* A folder's own time shows what was added or renamed. A save in place rewrites the largest file; the rest take turns.
 */
static bool has_changed(const Save *save, size_t turn) {
    char state[PATH_MAX];
    if (*save->metric_name && save->state_version &&
        snprintf(state, sizeof state, "%s/%s", save->path, save->metric_file) < (int)sizeof state &&
        stamp_version(state) != save->state_version)
        return true;
    if (!save->has_facts)
        return false;
    if (stamp_version(save->path) != save->settled.top_version)
        return true;
    if (!save->settled.stamps.count || save->settled.stamps.items[save->settled.stamps.count - 1].path == save->path)
        return false;
    const Stamp *largest = &save->settled.stamps.items[save->settled.largest];
    const Stamp *other = &save->settled.stamps.items[turn % save->settled.stamps.count];
    return stamp_version(largest->path) != largest->version ||
           (other != largest && stamp_version(other->path) != other->version);
}

bool save_has_changed(Save *save, bool *was_asked) {
    *was_asked = false;
    if (pthread_mutex_trylock(&save->asking) != 0)
        return false;
    *was_asked = save->has_facts || *save->metric_name;
    bool result = has_changed(save, save->turn++);
    pthread_mutex_unlock(&save->asking);
    return result;
}
