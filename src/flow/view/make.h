/* Making views. */
#pragma once

#include "flow/recipe/recipe.h"
#include "flow/view/card.h"
#include "flow/view/view.h"

/* All of it must outlive the view. */
typedef struct {
    Engine *engine;
    const Catalog *assets;
    bool shared, single_file;
    bool plan_only;    /* the tree holds no checkpoint */
    bool is_for_check; /* its mixes are for comparing the sources, and need not give their average */
    const Card *card;  /* for export; or NULL */
    /* Writes .avgfs/sources.json. */
    Error *(*list_sources)(void *context, Text *text);
    void *context;
} ViewSetting;

/* options are copied. Thread-safe. Any view but the session's own is given its id afterwards. */
MUST_USE Error *view_make(const ViewSetting *setting, bool is_root, const Selection *selection, const Options *options,
                          const Command *command, View **view);
void view_set_id(View *view, uint64_t id);
/* Quick, and false only if view_share would not succeed. */
bool view_may_share(const View *view, const View *other);
/* If a view that was just made differs from the other only in its weights, replaces it with one that keeps little else.
 */
MUST_USE Error *view_share(View *other, const Selection *selection, const Options *options, View **view);
/* The top of a mount that follows a run: no checkpoint, only the file "latest". */
MUST_USE Error *view_make_watch(const ViewSetting *setting, const SourceSet *set, View **view);
void view_set_latest(View *view, const char *text);
/* Whether anything but its maker holds it. */
bool view_is_held(const View *view);

MUST_USE Error *assets_open(Arena *arena, Options *options, StoreRules rules, Cache *cache, const Catalog **assets);
