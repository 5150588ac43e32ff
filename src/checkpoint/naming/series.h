/* What a name says about a checkpoint's place among others. A series is the names that one trainer's pattern gives,
 * such as "epoch=1-step=100.ckpt" and "epoch=2-step=200.ckpt". */
#pragma once

#include "checkpoint/naming/numbers.h"

typedef struct {
    int64_t step;        /* a counter's, else a number that ends the name; or NO_STEP */
    int64_t first_group; /* the step, if its digits turn out not to be grouped in thousands */
    int64_t epoch;       /* beside a step in another unit; or NO_STEP */
    int64_t rank;        /* the sum of its ranks; or NO_STEP */
    double counter;      /* the counter as a decimal number, even where that is no step; or 0 */
    StepUnit unit;       /* UNIT_NONE without a counter */
    size_t bare_count;   /* of whole numbers and dates that no word explains */
    bool is_sure, is_ungrouped;
    bool has_later_number; /* after the counter, as in "epoch_2_batch_100" */
    bool is_shard;         /* "1-of-4" */
} NamePlace;

NamePlace name_place(const char *name);

/* Stands for a number in a series, since no name holds it. */
#define ANY_NUMBER '/'

typedef enum {
    MASK_SERIES,   /* all but seeds, versions and ranks */
    MASK_COUNTERS, /* the same, from the first counter on */
    MASK_RANKS,
    MASK_WHOLE_NUMBERS, /* as the first, but fractions stay */
} NameMask;

/* The name with some of its numbers replaced by ANY_NUMBER. */
const char *name_masked(Arena *arena, const char *name, NameMask mask);
/* The name without the "-v1" that Lightning adds where a name is taken; NULL if it has none. */
const char *name_without_version(Arena *arena, const char *name);
/* Whether it has a word such as "avg" or "swa" that is no part of a metric's name. */
bool name_says_average(const char *name);
/* For two names of one series: whether a's coming first in natural order fails to show that it is the older, as they
 * first differ in a metric, or in a date that does not start with its year. */
bool name_hides_order(const char *a, const char *b);
