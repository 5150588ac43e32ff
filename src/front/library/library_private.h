/* The functions of avgfs.h. */
#pragma once

#include "core/base/map.h"
#include "flow/session/choice.h"
#include "flow/view/tensors.h"

#include <avgfs.h>
#include <sys/types.h>

/* What avgfs_open found, shared by the views that come from it. */
typedef struct {
    atomic_uint references;
    Arena *arena;
    pid_t process;
    SessionRequest request;
    Strings typed_sources; /* absolute, since the host may change its folder */
    Session *session;
} Origin;

/* Immutable once it is handed out. */
struct avgfs_view {
    Arena *arena;
    Origin *origin;
    Choice choice;
    View *plan;
    VEC(avgfs_source) sources;
    VEC(avgfs_tensor) tensors;
    VEC(const Output *) outputs; /* for each tensor */
    Map tensors_by_name;
    Strings warnings;
    double source_bytes; /* about what reading every tensor takes */
};

/* Runs work under a guard, in the C locale and the default floating-point mode, and able to survive a truncated source.
 * Then it leaves the host's thread as it found it. The arena is scratch. view may be NULL; one from before a fork is
 * refused. */
typedef Error *(*GuestWork)(Arena *scratch, void *context);
avgfs_error *guest_run(const avgfs_view *view, GuestWork work, void *context);
/* A copy for the host, which it gives to avgfs_free. */
MUST_USE Error *guest_give_string(const char *string, char **copy);

/* Fills in the lists of a view that has its plan. */
void contents_list(avgfs_view *view);
/* Escaped, and without repeats. */
Strings contents_warnings(Arena *arena, const View *view);
