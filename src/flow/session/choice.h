/* Views that no path names, for a front that keeps its own: first the sources are chosen, then any number of views are
 * made of just those. The session is one that was opened without_root, and is never started. Thread-safe. */
#pragma once

#include "flow/recipe/selection.h"
#include "flow/session/session.h"

struct Choice {
    Options options;
    Selection selection;
    const Command *command; /* NULL but for the session's own */
};

typedef enum { SHAPE_PLAN, SHAPE_FILES, SHAPE_SINGLE_FILE } ViewShape;

/* The arena holds a choice's sources open, and must not outlive the session. This one comes first, and once. */
MUST_USE Error *choice_of_session(Arena *arena, Session *session, Choice *choice);
/* By the rules of a view's path. */
MUST_USE Error *choice_derive(Arena *arena, Session *session, const Choice *base, const Options *overrides,
                              Choice *choice);
MUST_USE Error *choice_make_view(Session *session, const Choice *choice, ViewShape shape, View **view);
