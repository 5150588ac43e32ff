/* What JAX programs call the parts of a pytree, the nested dicts and tuples that they save. Names are dotted. */
#pragma once

#include "core/base/arena.h"

/* For each name, whether it is optimiser or RNG state. In a tuple that has no name, so its neighbours tell. */
bool *pytree_find_train_state(Arena *arena, const char *const *names, size_t count);
