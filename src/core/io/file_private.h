/* A file on disk as a byte source, and what a Reading and a Fetch must know of it. */
#pragma once

#include "core/io/descriptors.h"
#include "core/io/fetch.h"
#include "core/io/filesystems.h"
#include "core/io/store.h"

typedef struct {
    Bytes bytes;
    Pooled pooled;
    int64_t modified_ns;
    Readers readers;
    StorageKind storage;
    void *visitor; /* the store, if the file lives only for one visit */
    _Atomic(uint8_t *) mapping;
    atomic_bool has_changed, has_faulted;
    atomic_uint_fast64_t lent_bytes;
} File;

static inline int64_t time_to_ns(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

/* The file at path in folder. It holds no descriptor yet. */
void file_init(File *file, Pooled *folder, const char *path, const char *name, const struct stat *status,
               StorageKind storage);
void file_close(File *file);
/* Not verified. */
MUST_USE Error *file_read_at(File *file, uint64_t offset, size_t length, void *out);
/* Brings a range into the system's page cache, if the file is held. */
void file_warm(File *file, uint64_t offset, uint64_t length);
MUST_USE Error *file_verify(File *file, bool was_mapped);
/* For the SIGBUS handler: if the address is in the file's mapping, marks the file and makes the access succeed. */
bool file_absorb_fault(File *file, const void *address);

/* Notes a read, for reading_verify and reading_take_count. */
MUST_USE Error *reading_touch(Reading *reading, File *file, size_t length, bool is_mapped);
/* Verifies a file that is about to be closed. */
MUST_USE Error *reading_forget(Reading *reading, File *file);
/* file_absorb_fault, for the files that this thread is reading. */
bool reading_absorb_fault(const void *address);
bool reading_keeps_mappings(const Reading *reading);
/* The fetch that it advises or reads from, or NULL. */
Fetch *reading_fetch(const Reading *reading);

/* A range in a fetch. Its owner is a File, or else a store that visited path. */
typedef struct Fetched {
    void *owner;
    const char *path;
    uint64_t offset, length;
    uint8_t *data; /* NULL unless it was read */
    /* Of a visited file: */
    uint64_t file_size;
    bool is_absent;
    /* The first range of a File counts those that are still to be read. */
    struct Fetched *first;
    size_t unread;
} Fetched;

/* Copies the path, and takes over the data. */
void fetch_add(Fetch *fetch, Fetched range);
/* Says that something added has failed verification, so that none of it is used. */
void fetch_spoil(Fetch *fetch);
/* In memory from malloc; NULL if there is no room, or on any failure. */
uint8_t *fetch_read(Fetch *fetch, File *file, uint64_t offset, uint64_t length);
/* These three accept NULL for the fetch. The last two find only what has been verified. */
bool fetch_takes_advice(const Fetch *fetch);
const Fetched *fetch_find_file(const Fetch *fetch, void *owner, const char *path);
const uint8_t *fetch_find(const Fetch *fetch, void *owner, const char *path, uint64_t offset, uint64_t length);
