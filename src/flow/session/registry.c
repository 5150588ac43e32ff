/* Views by path: made at their first look-up, and dropped when they have gone unused for a while. */
#include "flow/session/session_private.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

enum { DEFAULT_IDLE_SECONDS = 600 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double idle_seconds(const Session *session) {
    return session->options.view_idle ? (double)session->options.view_idle : DEFAULT_IDLE_SECONDS;
}

static View *use(NamedView *named, double lifetime) {
    double until = now() + lifetime;
    named->expires = until > named->expires ? until : named->expires;
    return view_retain(named->view);
}

/* Entered with the lock. NULL, with no error, if there is room for a view of that name. */
static Error *find_name_or_room(Session *session, const char *name, double lifetime, View **view) {
    *view = NULL;
    for (size_t i = 0; i < session->view_count && !*view; i++) {
        if (string_equal(session->views[i].name, name))
            *view = use(&session->views[i], lifetime);
    }
    if (*view)
        return NULL;
    if (session->view_count == MAX_VIEWS)
        return error_because(CAUSE_NO_RESOURCES,
                             "the limit of 1,024 views in use is reached; unused ones go after %g seconds (view-idle)",
                             idle_seconds(session));
    if ((session->last_id + 2) >> (64 - NODE_BITS))
        return error_because(CAUSE_NO_RESOURCES, "this mount has used up its view numbers; mount again");
    return NULL;
}

static Error *find_name(Session *session, const char *name, double lifetime, View **view) {
    pthread_mutex_lock(&session->lock);
    Error *error = find_name_or_room(session, name, lifetime, view);
    pthread_mutex_unlock(&session->lock);
    return error;
}

static View *find_id(Session *session, uint64_t id, double lifetime) {
    pthread_mutex_lock(&session->lock);
    size_t low = 0;
    for (size_t high = session->view_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (view_id(session->views[middle].view) < id)
            low = middle + 1;
        else
            high = middle;
    }
    bool is_found = low < session->view_count && view_id(session->views[low].view) == id;
    View *view = is_found ? use(&session->views[low], lifetime) : NULL;
    pthread_mutex_unlock(&session->lock);
    return view;
}

uint64_t session_identity_of(Session *session, const char *name) {
    uint64_t identity = 0;
    pthread_mutex_lock(&session->lock);
    for (size_t i = 0; i < session->view_count && !identity; i++)
        identity = string_equal(session->views[i].name, name) ? session->views[i].identity : 0;
    pthread_mutex_unlock(&session->lock);
    return identity;
}

Error *session_select(Session *session, Arena *arena, const SourceSet *set, const char *name, Options *options,
                      Selection *selection) {
    Options overrides = {0};
    TRY(options_from_path(arena, name, &overrides));
    TRY(options_merge(arena, &session->options, &overrides, options));
    return selection_make(arena, set, options, NULL, selection);
}

/* The newest view that probably differs from this one only in its weights, retained; or NULL. */
static View *find_sibling(Session *session, const View *view) {
    View *sibling = NULL;
    pthread_mutex_lock(&session->lock);
    for (size_t i = session->view_count; !sibling && i-- > 0;) {
        if (view_may_share(view, session->views[i].view))
            sibling = view_retain(session->views[i].view);
    }
    pthread_mutex_unlock(&session->lock);
    return !sibling && view_may_share(view, session->root) ? session_root(session) : sibling;
}

typedef struct {
    Session *session;
    const Selection *selection;
    const Options *options;
    View *view, *sibling;
} Making;

static Error *make(void *context) {
    Making *making = context;
    Session *session = making->session;
    TRY(view_make(&session->setting, false, making->selection, making->options, NULL, &making->view));
    /* Only a mount piles views up, and only its readers are known to mind a borrowed plan. */
    making->sibling = session->request->mount_point ? find_sibling(session, making->view) : NULL;
    return making->sibling ? view_share(making->sibling, making->selection, making->options, &making->view) : NULL;
}

/* Another thread may have added a view of that name meanwhile, and then that one stands. */
static Error *add(Session *session, const char *name, uint64_t identity, View *made, double lifetime, View **view) {
    pthread_mutex_lock(&session->lock);
    Error *error = find_name_or_room(session, name, lifetime, view);
    if (!error && !*view) {
        view_set_id(made, ++session->last_id);
        NamedView *named = &session->views[session->view_count++];
        *named = (NamedView){.view = view_retain(made), .identity = identity};
        snprintf(named->name, sizeof named->name, "%s", name);
        *view = use(named, lifetime);
    }
    pthread_mutex_unlock(&session->lock);
    return error;
}

/* No lock is held while it is made, so a source that hangs holds up only the views that use it. */
Error *session_add_view(Session *session, const char *name, const Selection *selection, const Options *options,
                        double lifetime, View **view) {
    TRY(find_name(session, name, lifetime, view));
    if (*view)
        return NULL;
    Making making = {session, selection, options, NULL, NULL};
    Error *error = arena_guard(make, &making);
    view_release(making.sibling);
    if (!error)
        error = add(session, name, selection_identity(selection), making.view, lifetime, view);
    view_release(making.view);
    return error;
}

typedef struct {
    Session *session;
    const char *name;
    SourceSet *set;
    Arena *scratch;
    View **view;
} Lookup;

static Error *select_and_add(void *context) {
    Lookup *lookup = context;
    Session *session = lookup->session;
    Options options;
    Selection selection;
    lookup->scratch = arena_new();
    TRY(session_select(session, lookup->scratch, lookup->set, lookup->name, &options, &selection));
    return session_add_view(session, lookup->name, &selection, &options, idle_seconds(session), lookup->view);
}

Error *session_view_named(Session *session, const char *name, View **view) {
    if (strlen(name) > NAME_MAX)
        return error_new("a view's name is over the limit of %d bytes", NAME_MAX);
    TRY_IN(find_name(session, name, idle_seconds(session), view), "%s", name);
    if (*view)
        return NULL;
    pthread_mutex_lock(&session->lock);
    AUTO(source_set) SourceSet *set = source_set_retain(session->set);
    pthread_mutex_unlock(&session->lock);
    Lookup lookup = {session, name, set, NULL, view};
    Error *error = arena_guard(select_and_add, &lookup);
    arena_free(lookup.scratch);
    return error ? error_context(error, "%s", name) : NULL;
}

View *session_view_by_id(Session *session, uint64_t id) {
    return id ? find_id(session, id, idle_seconds(session)) : session_root(session);
}

void session_extend(Session *session, const View *view, double lifetime) {
    view_release(find_id(session, view_id(view), lifetime < idle_seconds(session) ? lifetime : idle_seconds(session)));
}

void session_expire_views(Session *session) {
    View *expired[MAX_VIEWS];
    size_t expired_count = 0, kept = 0;
    double time = now();
    pthread_mutex_lock(&session->lock);
    for (size_t i = 0; i < session->view_count; i++) {
        const NamedView *named = &session->views[i];
        if (named->expires < time && !view_is_held(named->view))
            expired[expired_count++] = named->view;
        else if (kept++ != i)
            session->views[kept - 1] = *named;
    }
    session->view_count = kept;
    pthread_mutex_unlock(&session->lock);
    for (size_t i = 0; i < expired_count; i++)
        view_release(expired[i]);
    if (expired_count && session->request->on_views_dropped)
        session->request->on_views_dropped();
}
