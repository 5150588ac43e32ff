/* Following a live run: looking again, and naming a fixed view of the newest window in the file "latest". */
#include "flow/session/session_private.h"

#include <inttypes.h>
#include <string.h>

/* How long a replaced window waits for a reader of "latest" to look it up, before its sources are let go. */
enum { GRACE_SECONDS = 5 };

static void log_once(Session *session, Error *error) {
    uint64_t hash = hash_bytes(error_message(error), strlen(error_message(error)));
    if (hash == session->last_failure)
        error_free(error);
    else
        session_log(session, error);
    session->last_failure = hash;
}

static const char *window_name(Arena *arena, const Options *options, const Candidates *window) {
    Text name = {.arena = arena};
    FOR_EACH (candidate, *window) {
        if (candidate == window->items || candidate->step != candidate[-1].step)
            text_format(&name, "%s%" PRId64, name.length ? "_" : "@steps:", candidate->step);
    }
    /* Naming steps drops an inherited list of weights, so it is said again. */
    FOR_EACH (weight, options->weighting.list) {
        text_add(&name, weight == options->weighting.list.items ? "@weights:" : "_");
        text_double(&name, *weight);
    }
    /* An inherited every would count back from whatever is newest, and might pass these steps by. */
    if (options->every)
        text_add(&name, "@every:1");
    int64_t first = window->items[0].step, last = window->items[window->count - 1].step;
    if (name.length <= NAME_MAX)
        return name.data;
    return arena_format(arena, "@min-step:%" PRId64 "@max-step:%" PRId64, options->pick.count ? 0 : first, last);
}

static void replace_latest(Session *session, View *view, const char *text) {
    pthread_mutex_lock(&session->lock);
    View *old = session->latest;
    session->latest = view;
    pthread_mutex_unlock(&session->lock);
    view_set_latest(session->root, text);
    if (old)
        session_extend(session, old, GRACE_SECONDS);
    view_release(old);
}

typedef struct {
    Session *session;
    Arena *scratch;
    Reading *reading;
    const char *name, *text;
} Window;

static Error *choose_window(void *context) {
    Window *window = context;
    Session *session = window->session;
    Candidates chosen;
    window->scratch = arena_new();
    TRY(recipe_select(window->scratch, window->reading, session->set, &session->options, &chosen, &(Strings){0}));
    window->name = window_name(window->scratch, &session->options, &chosen);
    window->text = arena_format(window->scratch, "%s/%s\n", session->request->mount_point, window->name);
    return NULL;
}

void session_update_latest(Session *session) {
    const Candidates *candidates = &session->set->candidates;
    uint64_t sources = 1;
    FOR_EACH (candidate, *candidates) {
        uint64_t facts[] = {sources, (uint64_t)candidate->step, (uint64_t)candidate->source->catalog->facts.newest_ns};
        sources = hash_bytes(facts, sizeof facts);
    }
    if (sources == session->last_window)
        return;
    AUTO(reading) Reading *reading = reading_new(session->search.cache);
    Window window = {.session = session, .reading = reading};
    Error *error = reading ? arena_guard(choose_window, &window) : error_no_memory();
    View *view = NULL;
    if (!error)
        error = session_find_or_make(session, window.name, 0, &view);
    /* What the sources themselves cause will not mend by trying again. */
    if (!error || !error_is_from_system(error))
        session->last_window = sources;
    /* Too few sources are normal at first, but not when rotation keeps them too few for any window. */
    bool is_stuck = !session->latest && candidates->count && candidates->count <= session->most_sources;
    session->most_sources = max_u64(session->most_sources, candidates->count);
    /* Otherwise the last good window stays, even while rotation leaves too few sources for a new one. */
    if (!error)
        replace_latest(session, view, window.text);
    else if (error_cause(error) == CAUSE_TOO_FEW_SOURCES && !is_stuck)
        error_free(error);
    else
        log_once(session, error);
    arena_free(window.scratch);
}

typedef struct {
    Session *session;
    SourceSet *set;
} Look;

static Error *look_again(void *context) {
    Look *look = context;
    return sources_find(&look->session->search, look->session->set, &look->set);
}

void session_follow(Session *session) {
    Look look = {session, NULL};
    Error *error = arena_guard(look_again, &look);
    if (error) {
        log_once(session, error);
        return;
    }
    pthread_mutex_lock(&session->making);
    SourceSet *old = session->set;
    session->set = look.set;
    pthread_mutex_unlock(&session->making);
    source_set_free(old);
    session_update_latest(session);
}
