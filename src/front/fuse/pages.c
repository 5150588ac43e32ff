#include "front/fuse/pages.h"
#include "core/base/limits.h"

#define SMALLEST_TRACKED (32 * MIB)

static ServedFile *find(ServedPages *pages, fuse_ino_t inode) {
    for (size_t i = 0; i < pages->count; i++) {
        if (pages->files[i].inode == inode)
            return &pages->files[i];
    }
    return NULL;
}

/* Dropping a page that is being read would wait for us. None is: RELEASE comes after the last read, and the lock holds
 * back the next OPEN. */
static void drop_others(ServedPages *pages, uint64_t view_id) {
    size_t kept = 0;
    for (size_t i = 0; i < pages->count; i++) {
        ServedFile file = pages->files[i];
        if (file.opens || file.view_id == view_id)
            pages->files[kept++] = file;
        else
            fuse_lowlevel_notify_inval_inode(pages->fuse, file.inode, 0, 0);
    }
    pages->count = kept;
}

bool pages_note_open(ServedPages *pages, fuse_ino_t inode, uint64_t view_id, uint64_t size) {
    if (view_id == 0 || size < SMALLEST_TRACKED)
        return false;
    pthread_mutex_lock(&pages->lock);
    drop_others(pages, view_id);
    ServedFile *file = find(pages, inode);
    /* A file that is opened untracked must never be tracked later, when it might pass for closed. */
    if (!file && !pages->has_overflowed && pages->count < PAGES_TRACKED_FILES) {
        file = &pages->files[pages->count++];
        *file = (ServedFile){inode, view_id, 0};
    }
    pages->has_overflowed |= !file;
    if (file)
        file->opens++;
    pthread_mutex_unlock(&pages->lock);
    return file;
}

void pages_note_close(ServedPages *pages, fuse_ino_t inode) {
    pthread_mutex_lock(&pages->lock);
    find(pages, inode)->opens--;
    pthread_mutex_unlock(&pages->lock);
}
