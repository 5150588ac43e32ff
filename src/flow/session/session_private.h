#pragma once

#include "flow/session/session.h"
#include "flow/view/make.h"

#include <pthread.h>

typedef struct {
    char name[NAME_MAX + 1];
    View *view;
    uint64_t identity; /* of its selection */
    double expires;
} NamedView;

/* Under follow: a selection, with what keeps it alive. */
typedef struct {
    Arena *arena;
    SourceSet *set;
    Selection selection;
} Window;

struct Session {
    Arena *arena;
    const SessionRequest *request;
    Options options; /* the recipe file's, with the command line's on top */
    Search search;
    Command command;
    Strings other_paths; /* the recipe file and the assets */
    ViewSetting setting;
    View *root;

    pthread_mutex_t lock; /* never held while a source is waited for */
    uint64_t last_id;
    SourceSet *set;   /* only the keeper replaces it */
    NamedView *views; /* in order of id */
    size_t view_count;
    View *latest; /* retained, so that it cannot expire */
    bool is_stopping, has_keeper;
    pthread_cond_t stop;
    pthread_t keeper;

    /* The keeper's own: what the last look came to, so that a failure is neither retried nor logged each second. */
    uint64_t settled_sources, last_failure;
    size_t most_sources;
    Window shown;   /* in latest */
    Window waiting; /* for a save to end: holding it spares opening the others at each look */
};

/* The options and sources of a view's name, in arena. */
MUST_USE Error *session_select(Session *session, Arena *arena, const SourceSet *set, const char *name, Options *options,
                               Selection *selection);
/* Returns it retained, to last for at least lifetime seconds once it is released. One of that name is not replaced. */
MUST_USE Error *session_add_view(Session *session, const char *name, const Selection *selection, const Options *options,
                                 double lifetime, View **view);
/* The selection_identity of the view of that name; 0 if there is none. */
uint64_t session_identity_of(Session *session, const char *name);
void session_extend(Session *session, const View *view, double lifetime);
void session_expire_views(Session *session);

/* Looks at the run folders again, and updates the file "latest". */
void session_follow(Session *session);
void session_update_latest(Session *session);
void window_release(Window *window);
