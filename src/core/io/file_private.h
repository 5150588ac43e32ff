/* A file on disk as a byte source, and what a Reading must know of it. */
#pragma once

#include "core/io/bytes.h"

#include <stdatomic.h>
#include <sys/stat.h>

typedef struct {
    Bytes bytes;
    int descriptor;
    int64_t modified_ns;
    bool may_map;
    _Atomic(uint8_t *) mapping;
    atomic_bool has_changed, has_faulted;
    atomic_uint_fast64_t lent_bytes;
} File;

static inline int64_t time_to_ns(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

/* Takes over the descriptor. Only a file that is held for long is worth mapping. */
void file_init(File *file, const char *name, int descriptor, const struct stat *status, bool is_held);
void file_close(File *file);
MUST_USE Error *file_verify(File *file, bool was_mapped);
/* For the SIGBUS handler: if the address is in the file's mapping, marks the file and makes the access succeed. */
bool file_absorb_fault(File *file, const void *address);

/* Notes a read, for reading_verify and reading_take_count. */
MUST_USE Error *reading_touch(Reading *reading, File *file, size_t length, bool is_mapped);
/* Verifies a file that is about to be closed. */
MUST_USE Error *reading_forget(Reading *reading, File *file);
/* Whether a fault in a mapping, such as truncation causes, can be survived. */
bool reading_catch_faults(void);
