/* The sources that a view's options select, opened. */
#pragma once

#include "flow/recipe/options.h"
#include "flow/source/find.h"

typedef struct {
    const SourceSet *set;
    Candidates chosen;    /* in recipe order, each with its source */
    Candidate base;       /* its source is NULL if there is none */
    Candidates available; /* the set's, less those that were left out here */
    Strings notes, warnings;
    bool is_provisional; /* a save that was not whole had a say in it */
} Selection;

/* Applies skip, the bounds, every, and then last, steps, pick or best. Opens little but what it selects; the arena
 * holds that open, and must not outlive the set. May wait long for storage. command is NULL where nothing was typed. */
MUST_USE Error *selection_make(Arena *arena, const SourceSet *set, const Options *options, const Command *command,
                               Selection *selection);
/* As JSON, the path and step of each source that last, pick and best would choose among under these options. */
MUST_USE Error *selection_list_json(const SourceSet *set, const Options *options, Text *text);
/* Equal for selections of the same checkpoints in the same order. */
uint64_t selection_identity(const Selection *selection);
