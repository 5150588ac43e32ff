#include "flow/recipe/mergekit.h"
#include "flow/recipe/portable.h"
#include "flow/session/session_private.h"
#include "flow/source/fingerprint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static Error *read_arguments(Session *session) {
    const SessionRequest *request = session->request;
    Options from_file = {0};
    session->search.sources_in = request->options.given[OPTION_SOURCES_IN];
    session->command =
        (Command){request->command_head, request->command_tail, request->sources, false, request->command_verb};
    FOR_EACH (source, request->sources) {
        /* A shell's glob may name a run's own settings beside its checkpoints. */
        bool is_mergekit =
            mergekit_recognise(*source) && (request->sources.count == 1 || mergekit_names_method(*source));
        if (is_mergekit && request->sources.count > 1)
            return error_usage("%s: a mergekit recipe must be the only source\nIf a shell expanded run/* to this, name "
                               "the run folder itself.",
                               *source);
        if (!is_mergekit && !recipe_file_recognise(*source)) {
            VEC_PUSH(session->arena, &session->search.wanted, (Wanted){.path = *source, .step = NO_STEP});
            continue;
        }
        if (request->sources.count > 1)
            return error_usage("%s: a JSON file is taken for a recipe, and a recipe must be the only source", *source);
        session->command.is_recipe = true;
        TRY((is_mergekit ? mergekit_read : recipe_file_read)(session->arena, *source, &session->search, &from_file));
        VEC_PUSH(session->arena, &session->other_paths, path_absolute(session->arena, *source));
    }
    if (session->search.sources_in.count && !session->command.is_recipe)
        return error_usage("the option sources-in finds the sources of a recipe, but no recipe was given");
    return options_merge(session->arena, &from_file, &request->options, &session->options);
}

static Error *make_engine(Session *session) {
    const Options *options = &session->options;
    EngineSettings settings = {.cpu = options->cpu,
                               .threads = (size_t)options->threads,
                               .has_budget = options_has(options, OPTION_CACHE),
                               .budget = options->cache,
                               .on_log = session->request->on_log};
    return engine_new(&settings, &session->setting.engine);
}

static Error *list_sources(void *context, Text *text) {
    Session *session = context;
    pthread_mutex_lock(&session->lock);
    AUTO(source_set) SourceSet *set = source_set_retain(session->set);
    pthread_mutex_unlock(&session->lock);
    return selection_list_json(set, &session->options, text);
}

/* The end of a path looks like a hub id, so advice to download it would mislead. */
static Error *check_portable_sources(const Session *session) {
    const Search *search = &session->search;
    bool is_portable = session->command.is_recipe && string_ends(session->request->sources.items[0], PORTABLE_RECIPE);
    FOR_EACH (wanted, search->wanted) {
        if ((is_portable || search->sources_in.count) && wanted->fingerprint && !strchr(wanted->as_written, '@') &&
            access(wanted->path, F_OK))
            return error_hint(error_because(CAUSE_IO, "cannot find the recipe's source %s", wanted->as_written),
                              "Name a folder that holds it: --sources-in FOLDER");
    }
    return NULL;
}

static Error *open_root(Session *session) {
    TRY(sources_find(&session->search, NULL, &session->set));
    if (session->request->without_root)
        return NULL;
    if (session->search.follow) {
        TRY(view_make_watch(&session->setting, session->set, &session->root));
        session_update_latest(session);
    } else {
        AUTO(arena) Arena *scratch = arena_new();
        Selection selection;
        TRY(selection_make(scratch, session->set, &session->options, &session->command, &selection));
        TRY(view_make(&session->setting, true, &selection, &session->options, &session->command, &session->root));
    }
    source_set_let_go(session->set);
    return NULL;
}

Error *session_open(const SessionRequest *request, Session **opened) {
    AUTO(arena) Arena *fresh = arena_new();
    AUTO(session) Session *session = NEW(fresh, Session);
    Arena *arena = STEAL(fresh);
    *session = (Session){.arena = arena,
                         .request = request,
                         .setting = {.shared = request->shared,
                                     .single_file = request->single_file,
                                     .card = request->card,
                                     .list_sources = list_sources,
                                     .context = session,
                                     .plan_only = request->plan_only,
                                     .is_for_check = request->plan_only}};
    pthread_mutex_init(&session->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&session->stop, &monotonic);
    session->views = NEW_ARRAY(arena, NamedView, request->without_root ? 0 : MAX_VIEWS);

    TRY(read_arguments(session));
    TRY(check_portable_sources(session));
    TRY(method_check_options(&session->options));
    TRY(make_engine(session));
    Search *search = &session->search;
    search->follow = session->options.follow && request->mount_point;
    search->rules = (StoreRules){request->shared, request->mount_point, request->visit_times};
    search->cache = engine_cache(session->setting.engine);
    search->skip = session->options.given[OPTION_SKIP];
    search->is_counted = session->options.weighting.list.count == search->wanted.count ||
                         (session->options.source_ema.count == search->wanted.count && search->wanted.count > 1) ||
                         (options_has(&session->options, OPTION_ALPHA) && search->wanted.count == 2);
    if (options_has(&request->options, OPTION_BASE))
        search->base = (Wanted){.path = session->options.base, .step = NO_STEP};
    search->command = &session->command;
    search->working_folder = path_absolute(arena, ".");
    TRY(assets_open(arena, &session->options, search->rules, search->cache, &session->setting.assets));
    if (!options_has(&request->options, OPTION_ASSETS))
        TRY(fingerprint_check_assets(search->assets_fingerprint, session->setting.assets, search->cache));
    FOR_EACH (path, session->options.given[OPTION_ASSETS])
        VEC_PUSH(arena, &session->other_paths, *path);
    TRY(open_root(session));
    *opened = STEAL(session);
    return NULL;
}

static bool wait_a_second(Session *session) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec++;
    pthread_mutex_lock(&session->lock);
    while (!session->is_stopping && pthread_cond_timedwait(&session->stop, &session->lock, &until) == 0)
        continue;
    bool goes_on = !session->is_stopping;
    pthread_mutex_unlock(&session->lock);
    return goes_on;
}

static void *keep_house(void *context) {
    Session *session = context;
    while (wait_a_second(session)) {
        session_expire_views(session);
        engine_rest(session->setting.engine);
        if (session->search.follow)
            session_follow(session);
    }
    return NULL;
}

Error *session_start(Session *session) {
    TRY(engine_start(session->setting.engine));
    errno = pthread_create(&session->keeper, NULL, keep_house, session);
    session->has_keeper = errno == 0;
    return session->has_keeper ? NULL : error_system("cannot start a thread");
}

void session_close(Session *session) {
    if (!session)
        return;
    pthread_mutex_lock(&session->lock);
    session->is_stopping = true;
    pthread_cond_signal(&session->stop);
    pthread_mutex_unlock(&session->lock);
    if (session->has_keeper)
        pthread_join(session->keeper, NULL);
    engine_stop(session->setting.engine);
    for (size_t i = 0; i < session->view_count; i++)
        view_release(session->views[i].view);
    view_release(session->latest);
    view_release(session->root);
    window_release(&session->shown);
    window_release(&session->waiting);
    source_set_release(session->set);
    engine_free(session->setting.engine);
    pthread_cond_destroy(&session->stop);
    pthread_mutex_destroy(&session->lock);
    arena_free(session->arena);
}

void session_cleanup(Session **session) {
    session_close(*session);
}

View *session_root(Session *session) {
    return view_retain(session->root);
}

void session_log(Session *session, Error *error) {
    engine_log(session->setting.engine, error);
}

bool session_follows(const Session *session) {
    return session->search.follow;
}

size_t session_thread_count(const Session *session) {
    return engine_thread_count(session->setting.engine);
}

Strings session_source_paths(Session *session, Arena *arena) {
    Strings paths = {0};
    FOR_EACH (path, session->other_paths)
        VEC_PUSH(arena, &paths, arena_string(arena, *path));
    if (session->set->base)
        VEC_PUSH(arena, &paths, arena_string(arena, save_path(session->set->base->candidates.items[0].save)));
    /* A mount point is empty, so it covers no checkpoint, though it may cover a run that has none yet. */
    FOR_EACH (candidate, session->set->candidates) {
        if (!session->request->mount_point)
            VEC_PUSH(arena, &paths, arena_string(arena, save_path(candidate->save)));
    }
    FOR_EACH (wanted, session->search.wanted) {
        if (session->search.follow)
            VEC_PUSH(arena, &paths, path_absolute(arena, wanted->path));
    }
    return paths;
}
