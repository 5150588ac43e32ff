/* A read-only tree of named byte sources: a folder on disk, or the members of an archive. Paths are relative to its
 * top, which is "". */
#pragma once

#include "core/io/bytes.h"
#include "core/io/readers.h"

typedef struct Store Store;

typedef struct {
    const char *name;
    bool is_folder, is_link;
    bool claimed; /* for readers: a format has dealt with it */
} StoreItem;
typedef VEC(StoreItem) Listing;

/* bytes is NULL where the file is absent, and is valid only during the call. */
typedef Error *(*StoreVisitor)(void *context, Reading *reading, const Bytes *bytes);

/* In natural order. */
MUST_USE Error *store_list(Store *store, Arena *arena, const char *folder, Listing *listing);
/* On network storage the answer may be as old as the first question, or the listing of its folder. */
bool store_has_file(Store *store, const char *path);
/* Held open for as long as the store lives, so that it survives deletion, unless descriptors are short. */
MUST_USE Error *store_open(Store *store, const char *path, const Bytes **bytes);
/* As store_open, but held only from its first read, or from bytes_hold. */
MUST_USE Error *store_find(Store *store, const char *path, const Bytes **bytes);
/* bytes_let_go, for a path that may have been opened. */
void store_let_go(Store *store, const char *path);
/* On network storage, opens files in parallel that those two are about to be asked for. With will_read it also fetches
 * the start of each. What is never asked for may stay open until store_end_scan. */
void store_expect(Store *store, const Strings *paths, bool will_read);
/* Likewise for small files that may exist, and are about to be visited. */
void store_preload(Store *store, const Strings *paths);
/* Settles the facts. Until now a visit to a private file made the store private; from now on it fails in a public one.
 */
void store_end_scan(Store *store);
/* For files too many to hold open; the only call that is thread-safe. A file that changed after the store was opened
 * is an error, and so is an absent one whose nearest folder changed. The file is verified after the visit. Decoded
 * bytes made from it during the visit are verified before they are cached. */
MUST_USE Error *store_visit(Store *store, Reading *reading, const char *path, StoreVisitor visitor, void *context);
/* The full name of a path, for messages. */
const char *store_name(const Store *store, Arena *arena, const char *path);

/* What is known of the files that a store on disk has opened. */
typedef struct {
    uint64_t size;
    int64_t newest_ns;
    uint64_t versions; /* a hash of each one's path, size and time */
    Readers file_readers, folder_readers;
    bool is_public; /* anyone may reach and read them all */
    bool is_remote; /* one lies on network storage */
} StoreFacts;

/* Processes visited the same versions of files if no change that one saw is later than the start of another. */
typedef struct {
    int64_t started_ns;
    _Atomic int64_t newest_change_ns;
} VisitTimes;

VisitTimes visit_times_start(void);

typedef struct {
    bool shared;       /* other users can read the mount */
    const char *avoid; /* a mount point of ours, never to be touched; or NULL */
    VisitTimes *times; /* kept up to date; or NULL */
} StoreRules;

MUST_USE Error *store_on_disk(Arena *arena, const char *folder, StoreRules rules, Store **store);
StoreFacts store_facts(const Store *store);
/* False unless the bytes are a whole file on disk. */
bool bytes_readers(const Bytes *bytes, Readers *readers);
/* Files are stamped by a coarse clock. After this, any change is stamped later than the stores that are open. */
void store_wait_for_clock(void);

Store *store_for_archive(Arena *arena, const char *name);
/* A leading "./" is dropped, an unsafe path is refused, and a repeated one replaces the earlier. */
MUST_USE Error *store_add_member(Store *archive, const char *path, const Bytes *bytes);

StoreItem *listing_find(const Listing *listing, const char *name);
