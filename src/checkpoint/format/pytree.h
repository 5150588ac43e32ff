/* What the formats of JAX programs share. */
#pragma once

#include "checkpoint/format/format.h"

#define MAX_PYTREE_NAME 1024

/* After the last entry: refuses two of one name, sets each one's top key, marks training state, and finds the step. */
MUST_USE Error *pytree_finish_model(Scan *scan, Model *model);
