/* Letting waits for storage overlap. */
#pragma once

#include "core/base/error.h"

/* The most that run at once, and a good width for work that mostly waits. */
#define PARALLEL_WAITS 32

/* Calls work for each index below count, on up to width threads, of which the caller's is one. Where threads or
 * descriptors are short it uses fewer. No thread outlives the call, so calls may nest and a fork may follow.
 *
 * Each call of work has its own arena_guard, and must use no arena that another uses. After a failure later indexes may
 * be left out. The error is that of the lowest index, as in a plain loop. */
MUST_USE Error *parallel_for(size_t count, size_t width, Error *(*work)(void *context, size_t index), void *context);
