/* What an export's model card says that its view does not know. */
#pragma once

#include "core/base/arena.h"

typedef struct {
    const char *name;
    double value;
} CardScore;

typedef struct {
    VEC(CardScore) scores;
} Card;
