#pragma once

#include "flow/source/save.h"

#include <limits.h>
#include <pthread.h>

typedef struct {
    const char *path;
    uint64_t version; /* from its inode, size and time */
} Stamp;

/* A checkpoint's files at one moment. */
typedef struct {
    Arena *arena;
    uint64_t hash; /* changes whenever a save goes on */
    int64_t newest_seconds;
    uint64_t top_version;
    VEC(Stamp) stamps; /* of the files that are no training state */
    size_t largest;
} Signature;

/* The caller frees signature->arena, even on failure. */
MUST_USE Error *signature_take(const char *path, Signature *signature);
/* 0 for a file that is absent. */
uint64_t stamp_version(const char *path);

/* Whether it is anything but training state. */
bool entry_may_be_weight(const Entry *entry);

/* Retained; NULL if it is closed, or closing. */
Source *save_share_source(Save *save);

struct Save {
    atomic_uint references;
    Arena *arena;
    const char *path;
    SaveRules rules;
    uint64_t look;
    atomic_bool knows_if_view, is_view;

    /* Held while storage is asked, which may hang; taken before lock. */
    pthread_mutex_t asking;
    SaveFacts facts;
    bool has_facts;
    Error *failure;
    Signature settled; /* under follow, as it was when it was opened */
    size_t turn;       /* which of its files save_has_changed asks about next */
    char metric_name[NAME_MAX + 1];
    double metric;
    const char *metric_file; /* that the metric came from, relative to path */
    uint64_t state_version;  /* of that file */
    uint64_t compared_with;  /* the last answer of saves_are_twins */
    bool is_twin, knows_origin;
    LogStart origin;

    pthread_mutex_t lock;
    Source *source; /* not retained: it clears this as it closes */
};
