/* Lets long work deep inside a read ask whether whoever started the read still wants it. */
#pragma once

#include "core/base/error.h"

#include <pthread.h>

/* Holds for this thread's reads, until it is called with NULL. is_cancelled is called on this thread alone. */
void cancellation_set(bool (*is_cancelled)(void *context), void *context);
MUST_USE Error *cancellation_check(void);
/* Waits for a lock that may be held for long. On failure it is not taken. */
MUST_USE Error *cancellation_lock(pthread_mutex_t *lock);
