/* Linux keeps the pages of every view that was read. In a sweep those are dead weight, a model's worth for each
 * candidate, and they crowd out the sources that every candidate needs. So when a large file of one @ view is opened,
 * the pages of other @ views' closed files are dropped. */
#pragma once

#include "front/fuse/channel.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

enum { PAGES_TRACKED_FILES = 512 };

typedef struct {
    fuse_ino_t inode;
    uint64_t view_id;
    size_t opens;
} ServedFile;

/* Start with the lock initialised. */
typedef struct {
    pthread_mutex_t lock;
    struct fuse_session *fuse;
    ServedFile files[PAGES_TRACKED_FILES];
    size_t count;
    bool has_overflowed;
} ServedPages;

/* Before OPEN is answered. If it returns true, pages_note_close must follow at RELEASE. */
bool pages_note_open(ServedPages *pages, fuse_ino_t inode, uint64_t view_id, uint64_t size);
void pages_note_close(ServedPages *pages, fuse_ino_t inode);
