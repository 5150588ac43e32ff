/* One run of avgfs: the sources, the cache, and the views made from them. It knows nothing of FUSE. */
#pragma once

#include "core/io/store.h"
#include "flow/recipe/options.h"
#include "flow/view/card.h"
#include "flow/view/view.h"

typedef struct Session Session;
typedef struct Choice Choice; /* see choice.h */

/* All of it must outlive the session. */
typedef struct {
    Options options;
    Strings sources; /* as typed */
    /* Absolute, with links resolved; NULL without a mount. Never scanned, and the start of the path in `latest`. */
    const char *mount_point;
    bool shared;             /* other users can read the mount */
    bool single_file;        /* for export: show a folder's model as one file, without its side files */
    bool plan_only;          /* for a check: the view shows no files */
    bool without_root;       /* the front makes its own views, through choice.h */
    const Card *card;        /* for export; or NULL */
    VisitTimes *visit_times; /* for export; or NULL */
    /* The command's text before and after its sources, quoted for a shell, to print it again in recipe order. */
    const char *command_head, *command_tail;
    /* For what only the owner of the process may do. Either may be NULL; they are called from any thread. */
    void (*on_log)(const char *message);
    void (*on_views_dropped)(void);
    const char *command_verb; /* as in a Command */
} SessionRequest;

/* Finds and checks the sources and builds the session's own view. Leaves no thread running, so a fork may follow. */
MUST_USE Error *session_open(const SessionRequest *request, Session **session);
/* Starts prefetch, the expiry of views and, with follow, the watch. The threads inherit the caller's signal mask. */
MUST_USE Error *session_start(Session *session);
/* Every view must have been released. */
void session_close(Session *session);
void session_cleanup(Session **session);

/* The rest is thread-safe. Views are returned retained, and one that is retained never expires. */
View *session_root(Session *session);
/* name starts with "@". May block while the view is made. */
MUST_USE Error *session_view_named(Session *session, const char *name, View **view);
/* NULL once it has expired. Counts as a use. */
View *session_view_by_id(Session *session, uint64_t id);

/* Adds a line to .avgfs/errors.log, and frees the error. */
void session_log(Session *session, Error *error);
/* Whether its root is a watch, which only a mount can show. */
bool session_follows(const Session *session);
size_t session_thread_count(const Session *session);
/* Absolute paths of each recipe file and asset, and without a mount of each checkpoint. Only before session_start. */
Strings session_source_paths(Session *session, Arena *arena);
