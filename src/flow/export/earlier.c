/* Telling an earlier export from a user's own files. A recipe beside them proves nothing: people write recipes, and
 * one outlives the export that was deleted. */
#include "core/base/disk.h"
#include "flow/export/export.h"
#include "flow/session/session.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <zlib.h>

/* Whole microseconds, which more filesystems keep. */
static long stamp_nanoseconds(const char *recipe) {
    return (long)(crc32_z(0, (const Bytef *)recipe, strlen(recipe)) % 1000000 * 1000);
}

static void stamp(const char *path, const struct timespec times[2]) {
    AUTO(arena) Arena *arena = arena_new();
    Strings names = disk_list(arena, path);
    FOR_EACH (name, names)
        stamp(path_join(arena, path, *name), times);
    utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

void earlier_stamp(const char *data_path, const char *recipe_path, const char *recipe) {
    const struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {time(NULL) - 1, stamp_nanoseconds(recipe)}};
    stamp(data_path, times);
    stamp(recipe_path, times);
}

bool earlier_wrote_recipe(const char *recipe) {
    return recipe && strstr(recipe, "\"fingerprint\"");
}

typedef struct {
    const char *recipe_path;
    struct timespec stamp;
    bool has_stamp;
    SessionRequest request;
    Session *session;
    View *view; /* of the earlier recipe; made only for a file without the stamp */
} Earlier;

static void earlier_cleanup(Earlier *earlier) {
    view_release(earlier->view);
    session_close(earlier->session);
}

typedef struct {
    uint8_t *written;
    uint64_t offset;
    bool is_same;
} Comparison;

static Error *compare_segments(void *context, const struct iovec *segments, int count) {
    Comparison *comparison = context;
    const uint8_t *at = comparison->written;
    for (int i = 0; i < count; at += segments[i++].iov_len)
        comparison->is_same &= !memcmp(at, segments[i].iov_base, segments[i].iov_len);
    return NULL;
}

/* An unsealed read gives as 0 the checksums that an export fills in. */
static void blank_checksums(View *view, Node node, const Comparison *comparison, size_t length) {
    size_t count;
    const LateChecksum *checksums = view_checksums(view, node, &count);
    for (size_t i = 0; i < count; i++) {
        for (size_t byte = 0; byte < 2 * sizeof(uint32_t); byte++) {
            uint64_t at = checksums[i].places[byte / sizeof(uint32_t)] + byte % sizeof(uint32_t) - comparison->offset;
            if (at < length)
                comparison->written[at] = 0;
        }
    }
}

static bool has_same_bytes(Arena *arena, View *view, Node node, const char *path, uint64_t size) {
    NodeInfo info;
    AUTO(error) Error *error = view_stat(view, node, &info);
    Comparison comparison = {NEW_ARRAY(arena, uint8_t, min_u64(size, MIB)), 0, true};
    AUTO(descriptor) int file = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    if (error || file < 0 || info.is_folder || info.size != size)
        return false;
    for (; comparison.offset < size && comparison.is_same && !error; comparison.offset += MIB) {
        size_t length = min_u64(size - comparison.offset, MIB);
        if (pread(file, comparison.written, length, (off_t)comparison.offset) != (ssize_t)length)
            return false;
        blank_checksums(view, node, &comparison, length);
        error = view_read_unsealed(view, node, comparison.offset, length, compare_segments, &comparison);
    }
    return !error && comparison.is_same;
}

/* inner is the file's path in the export, or "" for an export of one file. */
static bool recipe_gives(Arena *arena, Earlier *earlier, const char *path, const char *inner, uint64_t size) {
    if (!earlier->view) {
        earlier->request = (SessionRequest){.sources = {&earlier->recipe_path, 1, 1}, .single_file = !*inner};
        AUTO(error) Error *error = session_open(&earlier->request, &earlier->session);
        if (error)
            return false;
        earlier->view = session_root(earlier->session);
    }
    Node node = ROOT_NODE;
    char *rest = arena_string(arena, *inner ? inner : view_load_path(earlier->view));
    for (const char *name; (name = strsep(&rest, "/"));) {
        if (!view_lookup(earlier->view, node, name, &node))
            return false;
    }
    return has_same_bytes(arena, earlier->view, node, path, size);
}

/* As in the iteration folder of a Megatron export. Such a link holds nothing that could be lost. */
static bool is_link_to_namesake(Arena *arena, const char *path) {
    char target[PATH_MAX] = {0};
    return readlink(path, target, sizeof target - 1) > 0 &&
           string_equal(target, path_join(arena, "..", path_base(path)));
}

static Error *check_item(Earlier *earlier, const char *top, const char *inner) {
    AUTO(arena) Arena *arena = arena_new();
    const char *path = path_join(arena, top, inner);
    struct stat status;
    if (lstat(path, &status) || (S_ISDIR(status.st_mode) && access(path, R_OK)))
        return error_system("cannot look at %s", path);
    if (S_ISDIR(status.st_mode)) {
        Strings names = disk_list(arena, path);
        FOR_EACH (name, names)
            TRY(check_item(earlier, top, path_join(arena, inner, *name)));
        return NULL;
    }
    if (S_ISLNK(status.st_mode) && *inner && is_link_to_namesake(arena, path))
        return NULL;
    bool is_stamped = earlier->has_stamp && status.st_mtim.tv_sec == earlier->stamp.tv_sec &&
                      status.st_mtim.tv_nsec == earlier->stamp.tv_nsec;
    if (S_ISREG(status.st_mode) && (is_stamped || recipe_gives(arena, earlier, path, inner, (uint64_t)status.st_size)))
        return NULL;
    return error_new("nothing shows that an earlier export wrote %s, so not even --force replaces it\n"
                     "Move it away or delete it, or name a new DEST.",
                     path);
}

Error *earlier_check_files(const char *destination, const char *recipe_path, const char *recipe) {
    struct stat status;
    if (stat(recipe_path, &status))
        return error_system("%s", recipe_path);
    /* Some filesystems, Lustre among them, keep whole seconds. */
    AUTO(earlier)
    Earlier earlier = {.recipe_path = recipe_path,
                       .stamp = status.st_mtim,
                       .has_stamp = !status.st_mtim.tv_nsec || status.st_mtim.tv_nsec == stamp_nanoseconds(recipe)};
    return check_item(&earlier, destination, "");
}
