/* From what the user typed to checkpoints in recipe order. Where names suffice, none is opened. */
#pragma once

#include "core/base/text.h"
#include "flow/source/command.h"
#include "flow/source/save.h"

/* One SOURCE argument, or one source of a recipe. */
typedef struct {
    const char *path;
    int64_t step;            /* a recipe's, or NO_STEP */
    const char *fingerprint; /* a recipe's, or NULL */
    const char *as_written;  /* in a recipe, where it may be a hub id; or NULL */
} Wanted;

typedef struct {
    VEC(Wanted) wanted;
    Wanted base;                    /* its path is NULL if none is named */
    const char *assets_fingerprint; /* a recipe's, or NULL */
    Strings sources_in;             /* where a recipe's paths are looked for first */
    Strings skip;
    Strings warnings; /* about the recipe */
    bool is_final;    /* each is one checkpoint, and their order stands */
    bool is_counted;  /* the user gave a weight for each, and so knows which they are */
    bool follow;
    StoreRules rules;
    Cache *cache;
    const char *working_folder; /* for relative paths, since a daemon leaves it */
    const Command *command;     /* for refusals */
} Search;

typedef struct {
    Save *save;
    Source *source;    /* NULL until it is selected */
    const char *label; /* its path as the user would type it */
    const char *note;  /* for the table, or NULL */
    int64_t step;
    size_t typed_at;        /* which argument it came from */
    bool is_discovered;     /* in a run folder or by a glob */
    size_t run;             /* shared by those that one job saved one after another; 0 if it is in no such series */
    bool has_successor;     /* a newer one of its run was left out by skip */
    bool has_trainer_state; /* known once it is selected */
    const char *defect;     /* why its name shows it to be unfinished, or NULL */
} Candidate;
typedef VEC(Candidate) Candidates;

/* Immutable once it is shared, and reference-counted. */
typedef struct SourceSet {
    atomic_uint references;
    Arena *arena;
    const Search *search;
    Candidates candidates;  /* in recipe order */
    struct SourceSet *base; /* of the search's base alone; or NULL */
    Strings notes;          /* runs, and what was skipped */
    Strings warnings;
    const char *doubt; /* why that order may not be the order in time; or NULL */

    /* The finder's own. */
    Arena *probes; /* holds open what it looked into, until source_set_let_go */
    Map saves;     /* by real path, so that one checkpoint is one source */
    VEC(Save *) watched;
    uint64_t look;
    size_t next_watched;
} SourceSet;

/* previous is the last result under follow, else NULL. */
MUST_USE Error *sources_find(const Search *search, const SourceSet *previous, SourceSet **set);
/* Closes what the search had to open and no view has taken. */
void source_set_let_go(SourceSet *set);
SourceSet *source_set_retain(SourceSet *set);
void source_set_release(SourceSet *set);
void source_set_cleanup(SourceSet **set);

/* Whether a pattern of the option skip matches a source's name or path. */
bool skip_matches(Arena *arena, const char *pattern, const char *label, const char *path);
MAKES_ERROR Error *skip_refuse_unused(const char *pattern);
/* Adds the words that leave out one source: "--skip run/checkpoint-5". */
void skip_add_option(Text *options, const char *label);
/* Ends a refusal of damaged checkpoints with the way to leave them out. */
MAKES_ERROR Error *skip_hint(Error *error, const Command *command, const char *options);
/* "skipped LABEL: REASON" */
const char *skip_note(Arena *arena, const char *label, const char *reason);
