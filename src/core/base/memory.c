#include "core/base/memory.h"
#include "core/base/disk.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

/* The names of one version of control groups. */
typedef struct {
    const char *type, *controller; /* version 2 names no controller */
    const char *limit, *soft_limit, *usage, *active_cache, *inactive_cache;
} Hierarchy;

static const Hierarchy hierarchies[] = {
    {"cgroup2", "", "memory.max", "memory.high", "memory.current", "active_file ", "inactive_file "},
    {"cgroup", "memory", "memory.limit_in_bytes", NULL, "memory.usage_in_bytes", "total_active_file ",
     "total_inactive_file "},
};

static Strings split(Arena *arena, const char *string, const char *separator) {
    Strings parts = {0};
    for (char *rest = arena_string(arena, string), *part; (part = strsep(&rest, separator));)
        VEC_PUSH(arena, &parts, part);
    return parts;
}

static Strings read_lines(Arena *arena, const char *folder, const char *name) {
    Text text = {.arena = arena};
    error_free(disk_read(AT_FDCWD, path_join(arena, folder, name), &text));
    return split(arena, text_string(&text), "\n");
}

/* The number after the key that starts a line. */
static uint64_t read_number(Arena *arena, const char *folder, const char *name, const char *key, uint64_t otherwise) {
    Strings lines = read_lines(arena, folder, name);
    FOR_EACH (line, lines) {
        const char *value = string_starts(*line, key) ? *line + strlen(key) : "";
        value += strspn(value, " ");
        if (isdigit((unsigned char)*value))
            return strtoull(value, NULL, 10);
    }
    return otherwise;
}

static bool is_listed(Arena *arena, const char *list, const char *word) {
    return strstr(arena_format(arena, ",%s,", list), arena_format(arena, ",%s,", word));
}

/* A line is: ID:CONTROLLERS:PATH */
static const char *own_group(Arena *arena, const char *proc, const Hierarchy *hierarchy) {
    Strings lines = read_lines(arena, proc, "self/cgroup");
    FOR_EACH (line, lines) {
        Strings fields = split(arena, *line, ":");
        if (fields.count >= 3 && is_listed(arena, fields.items[1], hierarchy->controller))
            return *line + (fields.items[2] - fields.items[0]);
    }
    return NULL;
}

static void bound_by_group(Arena *arena, const Hierarchy *hierarchy, const char *folder, MemoryRoom *room) {
    uint64_t limit = read_number(arena, folder, hierarchy->limit, "", UINT64_MAX);
    if (hierarchy->soft_limit)
        limit = min_u64(limit, read_number(arena, folder, hierarchy->soft_limit, "", UINT64_MAX));
    if (limit == UINT64_MAX)
        return;
    uint64_t used = read_number(arena, folder, hierarchy->usage, "", 0);
    used -= min_u64(used, read_number(arena, folder, "memory.stat", hierarchy->active_cache, 0));
    used -= min_u64(used, read_number(arena, folder, "memory.stat", hierarchy->inactive_cache, 0));
    uint64_t left = limit - min_u64(limit, used);
    if (left < room->bytes)
        *room = (MemoryRoom){left, arena_format(arena, "the job's memory limit of %s", size_to_string(arena, limit))};
}

/* A line is: ID PARENT MAJOR:MINOR ROOT POINT OPTIONS... - TYPE SOURCE OPTIONS */
static void bound_by_hierarchy(Arena *arena, const char *proc, const Hierarchy *hierarchy, MemoryRoom *room) {
    const char *group = own_group(arena, proc, hierarchy);
    Strings lines = group ? read_lines(arena, proc, "self/mountinfo") : (Strings){0};
    FOR_EACH (line, lines) {
        Strings fields = split(arena, *line, " ");
        if (fields.count < 10 || !string_equal(fields.items[fields.count - 3], hierarchy->type) ||
            (*hierarchy->controller && !is_listed(arena, fields.items[fields.count - 1], hierarchy->controller)))
            continue;
        /* A container may see only its own part of the hierarchy. */
        const char *root = string_equal(fields.items[3], "/") ? "" : fields.items[3], *point = fields.items[4];
        const char *inner = string_starts(group, arena_format(arena, "%s/", root)) ? group + strlen(root) : "";
        for (; *inner && !string_equal(inner, "/"); inner = path_folder(arena, inner))
            bound_by_group(arena, hierarchy, arena_format(arena, "%s%s", point, inner), room);
        bound_by_group(arena, hierarchy, point, room);
    }
}

MemoryRoom memory_room(Arena *arena, const char *proc) {
    MemoryRoom room = {.bound = "the machine's memory"};
    uint64_t available = read_number(arena, proc, "meminfo", "MemAvailable:", UINT64_MAX);
    room.bytes = available > UINT64_MAX / KIB ? UINT64_MAX : available * KIB;
    for (size_t i = 0; i < COUNT_OF(hierarchies); i++)
        bound_by_hierarchy(arena, proc, &hierarchies[i], &room);
    return room;
}
