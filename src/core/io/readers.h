/* Who may read something, as far as mode bits tell. A result is open to no one whom its sources shut out. */
#pragma once

#include <sys/stat.h>

/* {0} is anyone. */
typedef struct {
    enum { READERS_ANYONE, READERS_GROUP, READERS_OWNER } reach;
    gid_t group;
} Readers;

static inline Readers readers_of(const struct stat *status) {
    mode_t others = S_ISDIR(status->st_mode) ? S_IXOTH : S_IROTH, group = others << 3;
    if (!(status->st_mode & group))
        return (Readers){READERS_OWNER, 0};
    return (Readers){status->st_mode & others ? READERS_ANYONE : READERS_GROUP, status->st_gid};
}

static inline Readers readers_of_both(Readers a, Readers b) {
    if (a.reach == READERS_GROUP && b.reach == READERS_GROUP && a.group != b.group)
        return (Readers){READERS_OWNER, 0};
    return a.reach > b.reach ? a : b;
}

/* The mode bits that a file of the given group may have. */
static inline mode_t readers_mask(Readers readers, gid_t group) {
    if (readers.reach == READERS_ANYONE)
        return S_IRWXU | S_IRWXG | S_IRWXO;
    return S_IRWXU | (readers.reach == READERS_GROUP && readers.group == group ? S_IRWXG : 0);
}
