#include "flow/export/temporary.h"
#include "core/base/disk.h"
#include "core/base/memory.h"
#include "flow/export/job_private.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <unistd.h>

#define SHARED_MEMORY "/dev/shm"
#define NAME_PREFIX "avgfs-"
#define LOCKED_MARK ".avgfs-locked"
#define USE_DISK "To write it under $TMPDIR instead: --via disk"
#define CHANGE_DISK "Set TMPDIR to a writable folder on a disk with room."
/* What computing takes beside the result. */
#define WORKING_BYTES (32 * MIB)
enum { WORKING_DESCRIPTORS = 64 };

typedef struct {
    uint64_t bytes, files, largest;
} Need;

typedef struct {
    Arena *arena;
    const Export *export;
    Temporary *copy;
} Writing;

Error *via_parse(const char *name, Via *via) {
    static const char *const names[] = {
        [VIA_AUTO] = "auto", [VIA_FUSE] = "fuse", [VIA_MEMORY] = "memory", [VIA_DISK] = "disk"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (string_equal(name, names[i])) {
            *via = (Via)i;
            return NULL;
        }
    return error_usage("via needs one of " VIA_NAMES ", not \"%s\"", name);
}

const char *temporary_parent(Arena *arena) {
    const char *folder = getenv("TMPDIR");
    return disk_resolve(arena, folder && *folder ? folder : "/tmp");
}

Error *temporary_name(Arena *arena, const char *parent, const char **path) {
    uint64_t random;
    if (getrandom(&random, sizeof random, 0) != sizeof random)
        return error_system("cannot name a temporary folder");
    *path = path_join(arena, parent, arena_format(arena, NAME_PREFIX "%016" PRIx64, random));
    return NULL;
}

/* Memory would stay taken until a reboot, after a job was killed whole. A copy is marked once it is locked.
 * Other folders are left alone, since their locks may not reach between machines. */
static void remove_abandoned(Arena *arena) {
    Strings names = disk_list(arena, SHARED_MEMORY);
    FOR_EACH (name, names) {
        if (!string_matches(*name, NAME_PREFIX "????????????????"))
            continue;
        const char *path = path_join(arena, SHARED_MEMORY, *name);
        AUTO(descriptor) int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        struct stat status;
        if (folder >= 0 && !fstat(folder, &status) && status.st_uid == geteuid() &&
            !fstatat(folder, LOCKED_MARK, &status, AT_SYMLINK_NOFOLLOW) && !flock(folder, LOCK_EX | LOCK_NB))
            disk_remove(path);
    }
}

static Need measure(const Manifest *manifest) {
    Need need = {0};
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    FOR_EACH (item, manifest->items) {
        need.bytes += divide_up(item->size, page) * page;
        need.files += !item->is_folder;
        need.largest = max_u64(need.largest, item->size);
    }
    return need;
}

static uint64_t soft_limit(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) || limit.rlim_cur == RLIM_INFINITY ? UINT64_MAX : limit.rlim_cur;
}

static bool is_in_memory(const char *folder) {
    struct statfs disk;
    return !statfs(folder, &disk) && (disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC);
}

static uint64_t writable_bytes(const char *folder) {
    return access(folder, W_OK | X_OK) ? 0 : room_free_bytes(folder);
}

static Error *check_room(Arena *arena, uint64_t needed, uint64_t room, const char *bound, const char *remedy) {
    if (needed <= room)
        return NULL;
    return error_because(CAUSE_NO_RESOURCES, "it needs %s, and %s leaves room for %s\n%s",
                         size_to_string(arena, needed), bound, size_to_string(arena, room), remedy);
}

static Error *check_memory(Arena *arena, Need need, const char *remedy) {
    MemoryRoom room = memory_room(arena, "/proc");
    return check_room(arena, need.bytes, room.bytes - min_u64(room.bytes, WORKING_BYTES), room.bound, remedy);
}

static Error *choose_disk(Arena *arena, Need need, const char **parent) {
    *parent = temporary_parent(arena);
    if (access(*parent, W_OK | X_OK))
        return error_hint(error_system("cannot write to %s", *parent), CHANGE_DISK);
    TRY(check_room(arena, need.bytes, room_free_bytes(*parent), *parent, CHANGE_DISK));
    if (is_in_memory(*parent))
        TRY_IN(check_memory(arena, need, CHANGE_DISK), "%s is held in memory", *parent);
    return NULL;
}

static Error *choose_memory(Arena *arena, Need need, const char **parent, bool *is_linked) {
    remove_abandoned(arena);
    TRY(check_memory(arena, need, USE_DISK));
    uint64_t room = is_in_memory(SHARED_MEMORY) ? writable_bytes(SHARED_MEMORY) : 0;
    /* A DataLoader passes its batches through there, so a small one is not filled up. */
    *is_linked = need.bytes > room - min_u64(room / 2, GIB);
    if (*is_linked && need.files + WORKING_DESCRIPTORS > soft_limit(RLIMIT_NOFILE) / 2) {
        *is_linked = false;
        TRY_IN(check_room(arena, need.bytes, room, SHARED_MEMORY, USE_DISK),
               "its %" PRIu64 " files are too many to hold open", need.files);
    }
    *parent = room ? disk_resolve(arena, SHARED_MEMORY) : temporary_parent(arena);
    return NULL;
}

Error *temporary_plan(Arena *arena, View *view, Via via, Temporary *copy) {
    *copy = (Temporary){0};
    TRY(manifest_build(arena, &(Export){.view = view}, &copy->manifest));
    copy->manifest.is_temporary = true;
    Need need = measure(&copy->manifest);
    copy->size = need.bytes;
    TRY(check_room(arena, need.largest, soft_limit(RLIMIT_FSIZE), "the limit on a file's size",
                   "Raise it with ulimit -f, or cut the model into smaller files with --shard-size."));
    const char *parent = NULL;
    TRY(via == VIA_DISK ? choose_disk(arena, need, &parent) : choose_memory(arena, need, &parent, &copy->is_linked));
    TRY(temporary_name(arena, parent, &copy->folder));
    copy->load_path = path_join(arena, path_join(arena, copy->folder, STAGED_DATA), view_load_path(view));
    return NULL;
}

/* Its place is made first, so that running out of memory loses no descriptor. */
static int *add_descriptor(const Writing *writing) {
    VEC_PUSH(writing->arena, &writing->copy->descriptors, -1);
    return &writing->copy->descriptors.items[writing->copy->descriptors.count - 1];
}

static Error *link_memory_files(const Writing *writing, int folder) {
    /* Not getpid: /proc may be that of another PID namespace. */
    const char *process = disk_resolve(writing->arena, "/proc/self");
    FOR_EACH (item, writing->copy->manifest.items) {
        if (item->is_folder) {
            if (mkdirat(folder, item->path, S_IRWXU))
                return error_system("cannot create %s", item->path);
            continue;
        }
        int *file = add_descriptor(writing);
        *file = memfd_create("avgfs", MFD_CLOEXEC);
        if (*file < 0 || symlinkat(arena_format(writing->arena, "%s/fd/%d", process, *file), folder, item->path))
            return error_hint(error_system("cannot create %s", item->path), USE_DISK);
    }
    return NULL;
}

static Error *write_copy(void *context) {
    const Writing *writing = context;
    Temporary *copy = writing->copy;
    int *place = add_descriptor(writing);
    copy->was_made = !mkdir(copy->folder, S_IRWXU);
    if (!copy->was_made || (*place = open(copy->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return error_hint(error_system("cannot create %s", copy->folder), CHANGE_DISK);
    int folder = *place;
    if (!flock(folder, LOCK_EX))
        TRY(disk_write(folder, LOCKED_MARK, "", 0));
    if (copy->is_linked)
        TRY(link_memory_files(writing, folder));
    TRY(manifest_write_share(&copy->manifest, writing->export, folder));
    return manifest_seal(&copy->manifest, writing->export->view, folder);
}

Error *temporary_write(Arena *arena, const Export *export, Temporary *copy) {
    Error *error = arena_guard(write_copy, &(Writing){arena, export, copy});
    if (error)
        temporary_remove(copy);
    return error;
}

void temporary_remove(Temporary *copy) {
    if (copy->was_made)
        disk_remove(copy->folder);
    FOR_EACH (descriptor, copy->descriptors)
        descriptor_cleanup(descriptor);
    copy->was_made = false;
    copy->descriptors.count = 0;
}
