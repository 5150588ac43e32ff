/* A checkpoint on disk that is open only while a view uses it. Reference-counted and thread-safe. */
#pragma once

#include "flow/source/source.h"

typedef struct {
    StoreRules rules;
    Cache *cache;
    bool follow; /* it may still be written, so it is opened only once it has stopped changing */
} SaveRules;

/* Held by the arena. path is absolute. look counts the searches under follow before the one that found it. */
Save *save_new(Arena *arena, const char *path, SaveRules rules, uint64_t look);
void save_hold(Arena *arena, Save *save);
const char *save_path(const Save *save);
uint64_t save_look(const Save *save);
/* Tells it from any other, and from the same path written again. */
uint64_t save_identity(const Save *save);

typedef enum {
    SAVE_WHOLE,
    SAVE_WEIGHTLESS, /* it opens, but holds only training state */
    SAVE_BROKEN,     /* unfinished, damaged, or no checkpoint at all */
    SAVE_LOST,       /* deleted, or no longer what it was */
} SaveState;

/* What opening it showed. */
typedef struct {
    SaveState state;
    int64_t step, progress; /* as in its catalog */
    bool has_trainer_state, has_trainer_arguments;
    bool is_view; /* a mounted average, or a copy of one */
} SaveFacts;

typedef struct {
    Save *save;
    SaveFacts facts;
    Source *source; /* NULL if it is broken or lost */
    Error *failure; /* why */
} Opened;

typedef enum {
    NEED_SOURCE,
    NEED_FACTS,       /* source is NULL */
    NEED_PRESENCE,    /* the same, but it is not taken on trust that it is still there */
    NEED_FACTS_FIRST, /* it may be selected next, so the last few of those that had to be opened stay open */
} Need;

/* Opens each item's save, all at once. The arena owns the results. Fails only if the machine does. */
MUST_USE Error *saves_open(Arena *arena, Opened *items, size_t count, Need need);
/* Whether it is a mounted average or a copy of one, without opening it. */
bool save_is_view(Save *save);
/* Whether both hold the same weights, by samples of each tensor. False if either does not open. */
MUST_USE Error *saves_are_twins(Save *a, Save *b, bool *are_twins);
/* NaN where trainer_state.json does not have it. Does not open the checkpoint. */
MUST_USE Error *save_metric(Save *save, const char *name, double *value, bool *has_state);
/* The score that Lightning recorded in it, or NaN. Opens the checkpoint; save_metric then remembers the score. */
MUST_USE Error *save_callback_score(Save *save, const char *name, double *value);

/* The first record in the log of its trainer_state.json. */
typedef struct {
    int64_t step;    /* NO_STEP if there is none */
    uint64_t record; /* a hash */
} LogStart;
/* Does not open the checkpoint. The answer is remembered. */
MUST_USE Error *save_origin(Save *save, bool asks_again, LogStart *origin);
/* Under follow: whether it was written again since it was looked into. Asks about four files at most.
 * *was_asked stays false where nothing rests on its content. */
bool save_has_changed(Save *save, bool *was_asked);
