/* Small jobs on the system's own files and folders. A folder descriptor may be AT_FDCWD. */
#pragma once

#include "core/base/text.h"

#include <sys/stat.h>

/* AUTO(descriptor) closes one that is not negative. */
void descriptor_cleanup(const int *descriptor);

/* As fstatat, but a network filesystem asks its server and not its cache. An empty path means the descriptor itself.
 * A client may remember that a name is absent until this is called on the folder. */
int disk_stat(int folder, const char *path, int flags, struct stat *status);
/* For reading, or -1. Waits for the holder of a lease, as a file server is, but not for the writer of a named pipe. */
int disk_open(int folder, const char *path);

/* Absolute, with the links resolved in as much of it as exists. */
const char *disk_resolve(Arena *arena, const char *path);
/* Without "." and ".."; empty if the folder cannot be read. */
Strings disk_list(Arena *arena, const char *folder);
/* Appends the whole file. */
MUST_USE Error *disk_read(int folder, const char *name, Text *text);
/* Creates or replaces the file's content, and waits until it is on disk. */
MUST_USE Error *disk_write(int folder, const char *name, const void *data, size_t length);
/* All of it, or false with errno set. */
bool disk_write_at(int file, const void *data, size_t length, uint64_t offset);
/* Waits until a file or folder is on disk. */
MUST_USE Error *disk_sync(int folder, const char *name);
/* Makes the folders on the way too. One that exists is fine. */
MUST_USE Error *disk_make_folder(Arena *arena, const char *path);
/* As much as can be removed. Follows no link and enters no other filesystem. */
void disk_remove(const char *path);

/* Whether a symbolic link spells a path within folder. */
bool disk_link_within(const char *link, const char *folder);
/* Whether a process, given as "/proc/PID", has path or something under it open. */
bool disk_has_open(const char *process, const char *path);
