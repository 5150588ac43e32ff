#pragma once

#include "flow/recipe/selection.h"

typedef VEC(size_t) Positions;

/* By position among the candidates, in rising order. */
typedef struct {
    Positions chosen;   /* one that is chosen twice is there twice */
    Positions decisive; /* not chosen, but the choice would be another if they are not what their names say */
    Positions counted;  /* all that it counted, where that matters */
    Strings warnings;
} Choice;

/* From names, steps and metrics alone. */
MUST_USE Error *select_by_options(Arena *arena, const Candidates *all, const Options *options, Choice *choice);
/* Refuses a choice among the checkpoints of two training runs that wrote to one folder. */
MUST_USE Error *select_check_reruns(Arena *arena, const Selection *selection, const Options *options,
                                    const Command *command);
