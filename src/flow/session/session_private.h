#pragma once

#include "flow/session/session.h"
#include "flow/view/make.h"

#include <pthread.h>

typedef struct {
    char name[NAME_MAX + 1];
    View *view;
    double expires;
} NamedView;

struct Session {
    Arena *arena;
    const SessionRequest *request;
    Options options; /* the recipe file's, with the command line's on top */
    Search search;
    Command command;
    Strings other_paths; /* the recipe file and the assets */
    ViewSetting setting;
    View *root;

    /* Held while a view is made, which may take long; taken before lock. */
    pthread_mutex_t making;
    SourceSet *set;
    uint64_t last_id;

    pthread_mutex_t lock;
    NamedView *views; /* in order of id */
    size_t view_count;
    View *latest; /* retained, so that it cannot expire */
    bool is_stopping, has_keeper;
    pthread_cond_t stop;
    pthread_t keeper;

    /* The keeper's own: what the last look came to, so that a failure is neither retried nor logged each second. */
    uint64_t last_window, last_failure;
    size_t most_sources;
};

/* Returns it retained, to last for at least lifetime seconds once it is released. */
MUST_USE Error *session_find_or_make(Session *session, const char *name, double lifetime, View **view);
void session_extend(Session *session, const View *view, double lifetime);
void session_expire_views(Session *session);

/* Looks at the run folders again, and updates the file "latest". */
void session_follow(Session *session);
void session_update_latest(Session *session);
