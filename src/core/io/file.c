#include "core/io/faults.h"
#include "core/io/file_private.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define SMALLEST_MAPPED (256 * KIB)
/* Mapped pages count as the daemon's resident memory and need page tables, so they are let go this often. */
#define UNMAP_INTERVAL (256 * MIB)
#define HUGE_PAGE (2 * MIB)

static Error *changed_error(File *file) {
    file->has_changed = true;
    return error_because(CAUSE_SOURCE_CHANGED, "%s: changed after it was opened; mount again to use the new version",
                         file->bytes.name);
}

static Error *read_through(File *file, int descriptor, uint64_t offset, size_t length, char *out) {
    for (size_t done = 0; done < length;) {
        ssize_t count = pread(descriptor, out + done, length - done, (off_t)(offset + done));
        if (count == 0)
            return changed_error(file);
        if (count < 0 && errno != EINTR)
            return source_failure(file->bytes.name, "read");
        done += count > 0 ? (size_t)count : 0;
    }
    return NULL;
}

Error *file_read_at(File *file, uint64_t offset, size_t length, void *out) {
    int descriptor;
    TRY(pooled_take(&file->pooled, &descriptor));
    Error *error = read_through(file, descriptor, offset, length, out);
    pooled_put(&file->pooled, descriptor);
    return error;
}

void file_warm(File *file, uint64_t offset, uint64_t length) {
    char unused[128 * KIB];
    for (uint64_t done = 0; done < length && file->pooled.held >= 0; done += sizeof unused)
        error_free(file_read_at(file, offset + done, min_u64(length - done, sizeof unused), unused));
}

static const uint8_t *find_fetched(File *file, const Reading *reading, uint64_t offset, size_t length) {
    return file->storage == STORAGE_REMOTE ? fetch_find(reading_fetch(reading), file, NULL, offset, length) : NULL;
}

static Error *file_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    File *file = (File *)bytes;
    const uint8_t *fetched = find_fetched(file, reading, offset, length);
    if (fetched) {
        memcpy(out, fetched, length);
        return NULL;
    }
    TRY(reading_touch(reading, file, length, false));
    return file_read_at(file, offset, length, out);
}

/* Mapping is very slow on network filesystems, and pays only for a file that stays open. */
static bool may_map(const File *file) {
    return file->storage == STORAGE_MAPPABLE && !file->visitor && file->pooled.held >= 0 &&
           file->bytes.size >= SMALLEST_MAPPED && !file->has_faulted;
}

/* Under a cap, mappings would starve malloc. */
static bool has_address_space(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
}

/* Sources of one size are mapped side by side and read in step. Were they a multiple of 128 MiB apart, their addresses
 * would collide in the first-level cache of AMD's CPUs, so the length is an odd number of huge pages. */
static size_t mapping_length(const File *file) {
    return (divide_up(file->bytes.size, HUGE_PAGE) | 1) * HUGE_PAGE;
}

/* MAP_FAILED once mapping has been tried in vain. */
static uint8_t *map_once(File *file) {
    uint8_t *mapping = file->mapping;
    if (mapping)
        return mapping;
    uint8_t *fresh = MAP_FAILED;
    if (has_address_space() && faults_catch())
        fresh = mmap(NULL, mapping_length(file), PROT_READ, MAP_SHARED, file->pooled.held, 0);
    if (atomic_compare_exchange_strong(&file->mapping, &mapping, fresh))
        return fresh;
    if (fresh != MAP_FAILED)
        munmap(fresh, mapping_length(file));
    return mapping;
}

static Error *file_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    File *file = (File *)bytes;
    *data = find_fetched(file, reading, offset, length);
    uint8_t *mapping = may_map(file) ? map_once(file) : MAP_FAILED;
    if (mapping == MAP_FAILED)
        return NULL;
    TRY(reading_touch(reading, file, length, true));
    /* A strided reader borrows a wide span for a few bytes of each row, and comes back for the same pages. */
    uint64_t counted = min_u64(length, MIB), lent = atomic_fetch_add(&file->lent_bytes, counted);
    if (lent % UNMAP_INTERVAL + counted >= UNMAP_INTERVAL && !reading_keeps_mappings(reading))
        madvise(mapping, bytes->size, MADV_DONTNEED);
    *data = mapping + offset;
    return NULL;
}

/* A visited file is read at once, since it is about to be closed. The end of the visit verifies it. */
static void file_advise(const Bytes *bytes, Reading *reading, uint64_t offset, uint64_t length) {
    File *file = (File *)bytes;
    Fetch *fetch = reading_fetch(reading);
    if (file->storage != STORAGE_REMOTE || !fetch_takes_advice(fetch))
        return;
    Fetched range = {.owner = file, .offset = offset, .length = length, .file_size = bytes->size};
    if (file->visitor) {
        AUTO(error) Error *error = reading_touch(reading, file, 0, false);
        range.owner = file->visitor;
        range.path = file->pooled.path;
        range.data = error ? NULL : fetch_read(fetch, file, offset, length);
    }
    fetch_add(fetch, range);
}

static const BytesOps file_ops = {file_read, file_borrow, file_advise};

void file_init(File *file, Pooled *folder, const char *path, const char *name, const struct stat *status,
               StorageKind storage) {
    *file = (File){.bytes = {&file_ops, (uint64_t)status->st_size, name},
                   .pooled = {-1, folder, path, name, status->st_dev, status->st_ino},
                   .modified_ns = time_to_ns(status->st_mtim),
                   .readers = readers_of(status),
                   .storage = storage};
}

void bytes_hold(const Bytes *bytes) {
    if (bytes->ops == &file_ops)
        error_free(file_read_at((File *)bytes, 0, 0, NULL));
}

void bytes_let_go(const Bytes *bytes) {
    if (bytes->ops != &file_ops)
        return;
    File *file = (File *)bytes;
    file_close(file);
    file->mapping = NULL;
}

bool bytes_readers(const Bytes *bytes, Readers *readers) {
    if (bytes->ops == &file_ops)
        *readers = ((const File *)bytes)->readers;
    return bytes->ops == &file_ops;
}

void file_close(File *file) {
    uint8_t *mapping = file->mapping;
    if (mapping && mapping != MAP_FAILED)
        munmap(mapping, mapping_length(file));
    pooled_close(&file->pooled);
}

Error *file_verify(File *file, bool was_mapped) {
    struct stat status;
    TRY(pooled_stat(&file->pooled, &status));
    /* Not ctime: that also moves when the file is renamed or deleted, which does no harm. */
    if (file->has_changed || (uint64_t)status.st_size != file->bytes.size ||
        time_to_ns(status.st_mtim) != file->modified_ns)
        return changed_error(file);
    if (was_mapped && file->has_faulted)
        return error_because(CAUSE_IO, "%s: cannot read: I/O error", file->bytes.name);
    return NULL;
}

bool file_absorb_fault(File *file, const void *address) {
    uint8_t *mapping = file->mapping;
    if (!mapping || mapping == MAP_FAILED || (uintptr_t)address - (uintptr_t)mapping >= file->bytes.size)
        return false;
    /* The mark comes first, so any thread that sees these zeros fails in file_verify. */
    file->has_faulted = true;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    return mmap(mapping, mapping_length(file), PROT_READ, flags, -1, 0) != MAP_FAILED;
}
