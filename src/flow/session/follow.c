/* Following a live run: looking again, and naming a fixed view of the newest window in the file "latest". */
#include "flow/recipe/parameters.h"
#include "flow/session/session_private.h"

#include <inttypes.h>
#include <string.h>

/* How long a replaced window waits for a reader of "latest" to look it up, before its sources are let go. */
enum { GRACE_SECONDS = 5, WINDOW_SUFFIX_BYTES = 32 };

static void log_once(Session *session, Error *error) {
    uint64_t hash = hash_bytes(error_message(error), strlen(error_message(error)));
    if (hash == session->last_failure)
        error_free(error);
    else
        session_log(session, error);
    session->last_failure = hash;
}

/* The options that most likely select this window again. */
static const char *spell_window(Arena *arena, const Options *options, const Candidates *window) {
    int64_t first = window->items[0].step, last = window->items[window->count - 1].step;
    if (first < 0 || last < 0)
        return "";
    Text name = {.arena = arena};
    FOR_EACH (candidate, *window) {
        if (candidate == window->items || candidate->step != candidate[-1].step)
            text_format(&name, "%s%" PRId64, name.length ? "_" : "@steps:", candidate->step);
    }
    /* Naming steps drops an inherited list of weights, so it is said again. */
    const Gradients *weights = &options->parameters[PARAMETER_WEIGHT].values;
    FOR_EACH (weight, *weights) {
        text_add(&name, weight == weights->items ? "@weights:" : "_");
        gradient_write(&name, weight);
    }
    /* An inherited every would count back from whatever is newest, and might pass these steps by. */
    if (options->every)
        text_add(&name, "@every:1");
    if (name.length <= NAME_MAX - WINDOW_SUFFIX_BYTES)
        return name.data;
    return arena_format(arena, "@min-step:%" PRId64 "@max-step:%" PRId64, options->pick.count ? 0 : first, last);
}

typedef struct {
    Session *session;
    Window *window;
    View *view;
    const char *text;
} Update;

/* A name that would lead to other checkpoints, as when a step was saved again, gets a part that is no option: once
 * that view has expired its path is absent, and never another average. */
static const char *name_window(const Update *update) {
    Session *session = update->session;
    Arena *arena = update->window->arena;
    const Selection *selection = &update->window->selection;
    const char *name = spell_window(arena, &session->options, &selection->chosen);
    uint64_t named = *name ? session_identity_of(session, name) : 0;
    if (*name && !named) {
        AUTO(arena) Arena *scratch = arena_new();
        Options options;
        Selection again;
        AUTO(error) Error *error = session_select(session, scratch, selection->set, name, &options, &again);
        named = error ? 0 : selection_identity(&again);
    }
    if (named == selection_identity(selection))
        return name;
    return arena_format(arena, "%s@window:%" PRIu64, name, selection->set->look);
}

static bool holds_path(const Candidates *candidates, const Candidate *wanted) {
    FOR_EACH (candidate, *candidates) {
        if (string_equal(save_path(candidate->save), save_path(wanted->save)))
            return true;
    }
    return false;
}

/* Whether older checkpoints would only fill the place of one that was deleted, or is being saved again. */
static bool steps_back(const Selection *old, const Selection *new) {
    const Candidate *lost = NULL;
    FOR_EACH (candidate, old->chosen)
        lost = holds_path(&new->available, candidate) ? lost : candidate;
    bool gains_older = false;
    for (size_t i = 0; lost && i < new->chosen.count; i++) {
        const Candidate *gained = &new->chosen.items[i];
        if (holds_path(&old->chosen, gained))
            continue;
        if (gained->step > lost->step || save_look(gained->save) > old->set->look)
            return false;
        gains_older = true;
    }
    return gains_older;
}

static Error *make_window(void *context) {
    Update *update = context;
    Session *session = update->session;
    Window *window = update->window;
    window->arena = arena_new();
    TRY(selection_make(window->arena, window->set, &session->options, NULL, &window->selection));
    const Selection *old = &session->shown.selection;
    if (session->latest &&
        (selection_identity(old) == selection_identity(&window->selection) || steps_back(old, &window->selection)))
        return NULL;
    const char *name = name_window(update);
    update->text = arena_format(window->arena, "%s/%s\n", session->request->mount_point, name);
    TRY_IN(session_add_view(session, name, &window->selection, &session->options, 0, &update->view), "%s", name);
    if (session_identity_of(session, name) == selection_identity(&window->selection))
        return NULL;
    view_release(STEAL(update->view));
    return error_because(CAUSE_IO, "%s: was looked up while the run changed", name);
}

void window_release(Window *window) {
    arena_free(window->arena);
    source_set_release(window->set);
    *window = (Window){0};
}

static void replace_latest(Session *session, const Update *update) {
    pthread_mutex_lock(&session->lock);
    View *old = session->latest;
    session->latest = update->view;
    pthread_mutex_unlock(&session->lock);
    view_set_latest(session->root, update->text);
    if (old)
        session_extend(session, old, GRACE_SECONDS);
    view_release(old);
    window_release(&session->shown);
    session->shown = *update->window;
}

static uint64_t identity_of_set(const SourceSet *set) {
    uint64_t identity = 1;
    FOR_EACH (candidate, set->candidates) {
        uint64_t facts[] = {identity, (uint64_t)candidate->step, save_identity(candidate->save), !candidate->defect};
        identity = hash_bytes(facts, sizeof facts);
    }
    return identity;
}

static void report(Session *session, Error *error) {
    size_t count = session->set->candidates.count;
    /* Too few sources are normal at first, but not when rotation keeps them too few for any window. */
    bool is_stuck = !session->latest && count && count <= session->most_sources;
    if (error_cause(error) == CAUSE_TOO_FEW_SOURCES && !is_stuck)
        error_free(error);
    else
        log_once(session, error);
}

void session_update_latest(Session *session) {
    uint64_t sources = identity_of_set(session->set);
    if (sources == session->settled_sources)
        return;
    Window window = {.set = source_set_retain(session->set)};
    Update update = {session, &window, NULL, NULL};
    Error *error = arena_guard(make_window, &update);
    /* What whole sources cause will not mend by trying again. */
    bool is_settled = !window.selection.is_provisional && !(error && error_is_from_system(error));
    session->settled_sources = is_settled ? sources : 0;
    /* After a failure the last good window stays, even while rotation leaves too few sources for a new one. */
    if (error && error_cause(error) == CAUSE_TOO_FEW_SOURCES && !is_settled)
        error_free(error);
    else if (error)
        report(session, error);
    if (is_settled)
        session->most_sources = max_u64(session->most_sources, session->set->candidates.count);
    window_release(&session->waiting);
    if (update.view)
        replace_latest(session, &update);
    else if (is_settled)
        window_release(&window);
    else
        session->waiting = window;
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
    pthread_mutex_lock(&session->lock);
    SourceSet *old = session->set;
    session->set = look.set;
    pthread_mutex_unlock(&session->lock);
    source_set_release(old);
    session_update_latest(session);
    source_set_let_go(look.set);
}
