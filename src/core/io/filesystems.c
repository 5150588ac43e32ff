#include "core/io/filesystems.h"
#include "core/base/disk.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <sys/xattr.h>

enum { XFS_MAGIC = 0x58465342, ZFS_MAGIC = 0x2fc12fc1, FUSE_MAGIC = 0x65735546 };
/* From RFC 7530, section 6.2.1. */
enum { ACE_ALLOW = 0, ACE_DENY = 1, ACE_INHERIT_ONLY = 8, ACE_READ = 1, ACE_EXECUTE = 0x20, ACE_WORDS = 4 };
#define ACE_EVERYONE "EVERYONE@"

static uint32_t filesystem_type(int descriptor) {
    struct statfs filesystem;
    return fstatfs(descriptor, &filesystem) == 0 ? (uint32_t)filesystem.f_type : 0;
}

StorageKind storage_kind(int descriptor) {
    switch (filesystem_type(descriptor)) {
    case EXT4_SUPER_MAGIC:
    case XFS_MAGIC:
    case BTRFS_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case TMPFS_MAGIC:
    case OVERLAYFS_SUPER_MAGIC:
        return STORAGE_MAPPABLE;
    case ZFS_MAGIC:
    case SQUASHFS_MAGIC:
    case RAMFS_MAGIC:
        return STORAGE_LOCAL;
    default:
        return STORAGE_REMOTE;
    }
}

static bool means_no_list(int number) {
    return number == ENODATA || number == ENOTSUP;
}

/* On NFSv4 every file has a list, and the first entry that names a user and the right decides:
 *
 *  | count | type | flags | rights | length | who, padded to a word | type | ...      in big-endian 32-bit words */
static bool nfs4_list_allows(const char *path, uint32_t right) {
    uint32_t words[4096];
    ssize_t size = getxattr(path, "system.nfs4_acl", words, sizeof words);
    if (size < 0)
        return means_no_list(errno);
    for (size_t at = 1, end = (size_t)size / sizeof *words; at + ACE_WORDS <= end;) {
        const uint32_t *entry = words + at;
        uint32_t type = be32toh(entry[0]), length = be32toh(entry[3]);
        at += ACE_WORDS + divide_up(length, sizeof *words);
        if (at > end || be32toh(entry[1]) & ACE_INHERIT_ONLY || !(be32toh(entry[2]) & right))
            continue;
        if (type == ACE_DENY)
            return false;
        if (type == ACE_ALLOW && length == strlen(ACE_EVERYONE) && !memcmp(entry + ACE_WORDS, ACE_EVERYONE, length))
            return true;
    }
    return false;
}

/* A list may deny what the mode allows, so one that is not understood counts against. */
static bool lacks_list(const char *path, const char *attribute) {
    return getxattr(path, attribute, NULL, 0) < 0 && means_no_list(errno);
}

static bool anyone_may(const char *path, mode_t bits, uint32_t right) {
    struct stat status;
    return disk_stat(AT_FDCWD, path, 0, &status) == 0 && (status.st_mode & bits) == bits &&
           lacks_list(path, "system.posix_acl_access") && lacks_list(path, "system.cifs_acl") &&
           nfs4_list_allows(path, right);
}

/* Whatever its modes say, a FUSE mount such as sshfs admits only its owner, unless it has allow_other. */
static bool mount_admits_anyone(int descriptor) {
    struct stat status;
    if (filesystem_type(descriptor) != FUSE_MAGIC)
        return true;
    FILE *table = fstat(descriptor, &status) == 0 ? fopen("/proc/self/mountinfo", "re") : NULL;
    if (!table)
        return false;
    char device[32], *line = NULL;
    snprintf(device, sizeof device, " %u:%u /", major(status.st_dev), minor(status.st_dev));
    bool admits = false;
    for (size_t capacity = 0; !admits && getline(&line, &capacity, table) > 0;)
        admits = strstr(line, device) && strstr(strrchr(line, ' '), ",allow_other");
    free(line);
    fclose(table);
    return admits;
}

bool storage_is_public(int descriptor) {
    char link[32], path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (!anyone_may(link, S_IRUSR | S_IRGRP | S_IROTH, ACE_READ) || !realpath(link, path))
        return false;
    for (char *slash; (slash = strrchr(path, '/')) && slash != path;) {
        *slash = '\0';
        if (!anyone_may(path, S_IXUSR | S_IXGRP | S_IXOTH, ACE_EXECUTE))
            return false;
    }
    return mount_admits_anyone(descriptor);
}
