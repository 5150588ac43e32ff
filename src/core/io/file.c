#include "core/io/file_private.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#define SMALLEST_MAPPED (256 * KIB)
/* Mapped pages count as the daemon's resident memory and need page tables, so they are let go this often. */
#define UNMAP_INTERVAL (256 * MIB)
#define HUGE_PAGE (2 * MIB)
#define XFS_MAGIC 0x58465342

static Error *changed_error(File *file) {
    file->has_changed = true;
    return error_because(CAUSE_SOURCE_CHANGED, "%s: changed after it was opened; mount again to use the new version",
                         file->bytes.name);
}

static Error *file_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    File *file = (File *)bytes;
    TRY(reading_touch(reading, file, length, false));
    for (size_t done = 0; done < length;) {
        ssize_t count = pread(file->descriptor, (char *)out + done, length - done, (off_t)(offset + done));
        if (count == 0)
            return changed_error(file);
        if (count < 0 && errno != EINTR)
            return error_system("%s: cannot read", bytes->name);
        done += count > 0 ? (size_t)count : 0;
    }
    return NULL;
}

/* Mapping is very slow on network filesystems, and under a cap on address space it would starve malloc. */
static bool is_worth_mapping(const File *file) {
    struct statfs filesystem;
    struct rlimit address_space;
    if (fstatfs(file->descriptor, &filesystem) != 0 || getrlimit(RLIMIT_AS, &address_space) != 0 ||
        address_space.rlim_cur != RLIM_INFINITY)
        return false;
    static const uint32_t local[] = {EXT4_SUPER_MAGIC, XFS_MAGIC,   BTRFS_SUPER_MAGIC,
                                     F2FS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC};
    for (size_t i = 0; i < COUNT_OF(local); i++) {
        if ((uint32_t)filesystem.f_type == local[i])
            return true;
    }
    return false;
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
    if (is_worth_mapping(file) && reading_catch_faults())
        fresh = mmap(NULL, mapping_length(file), PROT_READ, MAP_SHARED, file->descriptor, 0);
    if (atomic_compare_exchange_strong(&file->mapping, &mapping, fresh))
        return fresh;
    if (fresh != MAP_FAILED)
        munmap(fresh, mapping_length(file));
    return mapping;
}

static Error *file_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    File *file = (File *)bytes;
    uint8_t *mapping = file->may_map && !file->has_faulted ? map_once(file) : MAP_FAILED;
    if (mapping == MAP_FAILED)
        return NULL;
    TRY(reading_touch(reading, file, length, true));
    /* A strided reader borrows a wide span for a few bytes of each row, and comes back for the same pages. */
    uint64_t counted = min_u64(length, MIB), lent = atomic_fetch_add(&file->lent_bytes, counted);
    if (lent % UNMAP_INTERVAL + counted >= UNMAP_INTERVAL)
        madvise(mapping, bytes->size, MADV_DONTNEED);
    *data = mapping + offset;
    return NULL;
}

/* Faults in a mapping read ahead by themselves, into large pages. Advice reads into small ones, which is slower. */
static void file_advise(const Bytes *bytes, uint64_t offset, uint64_t length) {
    File *file = (File *)bytes;
    if (!file->may_map || map_once(file) == MAP_FAILED)
        posix_fadvise(file->descriptor, (off_t)offset, (off_t)length, POSIX_FADV_WILLNEED);
}

void file_init(File *file, const char *name, int descriptor, const struct stat *status, bool is_held) {
    static const BytesOps ops = {file_read, file_borrow, file_advise};
    *file = (File){.bytes = {&ops, (uint64_t)status->st_size, name},
                   .descriptor = descriptor,
                   .modified_ns = time_to_ns(status->st_mtim),
                   .may_map = is_held && (uint64_t)status->st_size >= SMALLEST_MAPPED};
}

void file_close(File *file) {
    uint8_t *mapping = file->mapping;
    if (mapping && mapping != MAP_FAILED)
        munmap(mapping, mapping_length(file));
    close(file->descriptor);
}

Error *file_verify(File *file, bool was_mapped) {
    struct stat status;
    if (fstat(file->descriptor, &status) != 0)
        return error_system("%s: cannot check that it is unchanged", file->bytes.name);
    /* Not ctime: that also moves when the file is renamed or deleted, which does no harm. */
    if (file->has_changed || (uint64_t)status.st_size != file->bytes.size ||
        time_to_ns(status.st_mtim) != file->modified_ns)
        return changed_error(file);
    if (was_mapped && file->has_faulted)
        return error_new("%s: cannot read: I/O error", file->bytes.name);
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
