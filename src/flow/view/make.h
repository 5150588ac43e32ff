/* Making views, and the engine that they share. */
#pragma once

#include "flow/recipe/recipe.h"
#include "flow/view/view.h"

typedef struct Engine Engine;

/* Takes the mount-wide options. Starts no thread. */
MUST_USE Error *engine_new(const Options *options, Engine **engine);
MUST_USE Error *engine_start(Engine *engine);
/* After this the engine holds no view. */
void engine_stop(Engine *engine);
void engine_free(Engine *engine);
Cache *engine_cache(const Engine *engine);
size_t engine_thread_count(const Engine *engine);
/* Frees the error. */
void engine_log(Engine *engine, Error *error);
/* Called now and then: lets go of decoded chunks if nothing was read since the last call. */
void engine_rest(Engine *engine);

/* All of it must outlive the view. */
typedef struct {
    Engine *engine;
    const Catalog *assets;
    bool shared, single_file;
} ViewSetting;

/* options are copied. One view is made at a time. */
MUST_USE Error *view_make(const ViewSetting *setting, uint64_t id, const SourceSet *set, const Options *options,
                          const Command *command, View **view);
/* The top of a mount that follows a run: no checkpoint, only the file "latest". */
MUST_USE Error *view_make_watch(const ViewSetting *setting, const SourceSet *set, View **view);
void view_set_latest(View *view, const char *text);
/* Whether anything but its maker holds it. */
bool view_is_held(const View *view);
