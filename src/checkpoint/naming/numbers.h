/* The numbers in a checkpoint's name, and what each one counts. A new convention is a new row in numbers.c. */
#pragma once

#include "core/base/arena.h"

typedef enum {
    UNIT_NONE,
    UNIT_UPDATES,
    UNIT_SAVES, /* "checkpoint-5", which is an epoch to some trainers and an update to others */
    UNIT_EPOCHS,
} StepUnit;

typedef enum {
    NUMBER_BARE,    /* "model_5" */
    NUMBER_COUNTER, /* "step-5", "5epoch" */
    NUMBER_VARIANT, /* "seed5", "v5": it tells runs apart */
    NUMBER_RANK,    /* "rank5": it tells the parts of one save apart */
    NUMBER_DATE,
    NUMBER_OTHER, /* a metric, or part of a word such as "7b" */
} NumberKind;

typedef struct {
    const char *start, *end;
    NumberKind kind;
    int64_t value;       /* NO_STEP unless it is whole */
    int64_t first_group; /* the 10 of "10_000" */
    bool is_ungrouped;   /* "1000_512", which shows that what follows is no group of thousands */
    /* Of a counter. */
    StepUnit unit;
    size_t precedence; /* the lowest is the step */
    bool is_sure;      /* it is a step even in a name that stands alone, which the 3 of "bert_3epochs" is not */
} NameNumber;

/* Goes on to the next number of the name. Start with {0}. */
bool name_next_number(const char *name, NameNumber *number);
