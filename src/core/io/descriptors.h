/* The pool of descriptors. A file is held open, and so survives its deletion, while that leaves half of the process's
 * descriptors free. Beyond that it is opened again for each use, and must prove to be the same file.
 *
 * The pool needs no table or lock: Linux gives out the lowest free number, so a number tells how many are in use, by
 * avgfs and by its host together. Nothing held is ever taken away. */
#pragma once

#include "core/base/error.h"

#include <stdatomic.h>
#include <sys/stat.h>

typedef struct Pooled Pooled;
struct Pooled {
    atomic_int held; /* or -1 */
    Pooled *folder;  /* that path starts from; NULL if this is a folder itself */
    const char *path, *name;
    dev_t device;
    ino_t inode;
};

/* Holds the descriptor, if there is room and none is held. */
void pooled_offer(Pooled *pooled, int descriptor);
/* Ends a use: closes the descriptor unless it is held. */
void pooled_put(Pooled *pooled, int descriptor);
/* Starts a use. If there is room by now, the file is held from here on. Thread-safe. */
MUST_USE Error *pooled_take(Pooled *pooled, int *descriptor);
/* What the server says of the file. */
MUST_USE Error *pooled_stat(Pooled *pooled, struct stat *status);
/* Only while there is no use. */
void pooled_close(Pooled *pooled);

/* As error_system, for a call on a source that was there before. */
MAKES_ERROR Error *source_failure(const char *name, const char *action);
