/* Reading from network storage in parallel, ahead of work that would read one thing after another.
 *
 *     bytes_advise(bytes, fetch_advisor(fetch), offset, length);   for each range that the work needs
 *     fetch_run(fetch, room);
 *     reading_use_fetch(reading, fetch);                            the work's reads now come from memory
 *
 * A fetch is only advice. What it leaves out, or fails to get, the work reads by itself, and so meets any error. */
#pragma once

#include "core/io/bytes.h"

typedef struct Fetch Fetch;

/* NULL without memory. */
Fetch *fetch_new(Cache *cache);
void fetch_cleanup(Fetch **fetch);
/* Collects advice. It is not for reading. */
Reading *fetch_advisor(const Fetch *fetch);

/* For advice that takes I/O to find: the job runs on a thread of the fetch, and advises its own reading, about that
 * many bytes. The context is copied. */
typedef Error *(*FetchJob)(const void *context, Reading *reading);
void fetch_add_job(Reading *advisor, FetchJob job, const void *context, size_t context_size, uint64_t bytes);

/* About the memory that fetching all the advice takes. */
uint64_t fetch_size(Fetch *fetch);
/* Reads what was advised, as far as it fits the room, and verifies it. Gives the source bytes read. */
uint64_t fetch_run(Fetch *fetch, uint64_t room);
/* In place of fetch_run, for the headers in a file: only brings the advice into the system's page cache. */
void fetch_warm(Fetch *fetch);
/* Until it is called with NULL. */
void reading_use_fetch(Reading *reading, Fetch *fetch);
