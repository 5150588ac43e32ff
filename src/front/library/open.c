/* Opening and closing views. */
#include "front/library/library_private.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

static avgfs_option public_options[OPTION_COUNT];
static char usual_values[OPTION_COUNT][LONGEST_DEFAULT];

static void describe_options(void) {
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        const OptionInfo *info = option_info(id);
        public_options[id] = (avgfs_option){info->name, info->argument, info->help, info->flags & OPTION_REPEATS,
                                            option_spell_default(id, usual_values[id])};
    }
}

const avgfs_option *avgfs_option_at(size_t index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_options);
    return index < OPTION_COUNT ? &public_options[index] : NULL;
}

static Error *set_options(Arena *arena, const char *const *assignments, Options *options) {
    for (; assignments && *assignments; assignments++) {
        char *value = arena_string(arena, *assignments);
        OptionId id;
        TRY(option_find(strsep(&value, "="), &id));
        TRY(options_set(arena, options, id, value));
    }
    return NULL;
}

static void release_origin(Origin *origin) {
    if (--origin->references)
        return;
    session_close(origin->session);
    arena_free(origin->arena);
}

static void handle_cleanup(avgfs_view **view) {
    if (!*view)
        return;
    Origin *origin = (*view)->origin;
    view_release((*view)->plan);
    arena_free((*view)->arena);
    if (origin)
        release_origin(origin);
}

/* A forked child may have inherited a lock without the thread that holds it, so it frees nothing. */
void avgfs_close(avgfs_view *view) {
    if (view && view->origin->process == getpid())
        handle_cleanup(&view);
}

static avgfs_view *handle_new(void) {
    AUTO(arena) Arena *arena = arena_new();
    avgfs_view *view = NEW(arena, avgfs_view);
    view->arena = STEAL(arena);
    return view;
}

static Origin *origin_new(void) {
    AUTO(arena) Arena *arena = arena_new();
    Origin *origin = NEW(arena, Origin);
    *origin = (Origin){.references = 1, .arena = STEAL(arena), .process = getpid(), .request = {.without_root = true}};
    return origin;
}

static Error *find_sources(Origin *origin, const char *const *sources, const char *const *options) {
    SessionRequest *request = &origin->request;
    for (; sources && *sources; sources++) {
        if (!**sources)
            return error_usage("a path is empty");
        VEC_PUSH(origin->arena, &request->sources, arena_string(origin->arena, *sources));
        VEC_PUSH(origin->arena, &origin->typed_sources, path_absolute(origin->arena, *sources));
    }
    if (!request->sources.count)
        return error_usage("no source was given");
    TRY(set_options(origin->arena, options, &request->options));
    if (request->options.follow)
        return error_usage("follow needs a mount: to see newer checkpoints, open the run again");
    return session_open(request, &origin->session);
}

static Error *make_plan(avgfs_view *view) {
    TRY(choice_make_view(view->origin->session, &view->choice, SHAPE_PLAN, &view->plan));
    contents_list(view);
    return NULL;
}

typedef struct {
    const avgfs_view *base;
    const char *const *sources, *const *options;
    const char *path;
    avgfs_view **view;
} Opening;

static Error *open_first(Arena *scratch, void *context) {
    (void)scratch;
    const Opening *opening = context;
    AUTO(handle) avgfs_view *view = handle_new();
    view->origin = origin_new();
    TRY(find_sources(view->origin, opening->sources, opening->options));
    TRY(choice_of_session(view->arena, view->origin->session, &view->choice));
    TRY(make_plan(view));
    *opening->view = STEAL(view);
    return NULL;
}

avgfs_error *avgfs_open(const char *const *sources, const char *const *options, avgfs_view **view) {
    *view = NULL;
    return guest_run(NULL, open_first, &(Opening){.sources = sources, .options = options, .view = view});
}

static Error *open_other(Arena *scratch, void *context) {
    const Opening *opening = context;
    Options overrides = {0};
    if (opening->path)
        TRY(options_from_path(scratch, opening->path, &overrides));
    TRY(set_options(scratch, opening->options, &overrides));
    AUTO(handle) avgfs_view *view = handle_new();
    view->origin = opening->base->origin;
    view->origin->references++;
    TRY(choice_derive(view->arena, view->origin->session, &opening->base->choice, &overrides, &view->choice));
    TRY(make_plan(view));
    *opening->view = STEAL(view);
    return NULL;
}

avgfs_error *avgfs_at(const avgfs_view *view, const char *path, const char *const *options, avgfs_view **other) {
    *other = NULL;
    return guest_run(view, open_other, &(Opening){.base = view, .options = options, .path = path, .view = other});
}
