/* auto_unmount: a small process that clears the mount of a daemon that was killed. libfuse has its own, but before 3.15
 * that asks as root whether the mount is dead, which an ordinary user's mount refuses to answer. */
#pragma once

#include "core/base/error.h"

#include <sys/types.h>

/* It waits until every copy of *line is closed. Call this before any source is opened, since it would keep them. */
MUST_USE Error *janitor_start(const char *point, int *line);
/* Says which mount at that point is the daemon's. */
void janitor_tell(int line, dev_t device);
