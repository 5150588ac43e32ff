#include "flow/view/assets.h"
#include "flow/view/view_private.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LATEST_BYTES = PATH_MAX + NAME_MAX + 3 };

static Error *add_live(View *view, LiveKind kind, const char *path) {
    TRY(tree_add_text(view->files.tree, path, "", 0));
    view->live[kind] = tree_node(view->files.tree, path);
    return NULL;
}

static Error *add_inspection(View *view) {
    view->size = tree_size(view->files.tree);
    if (view->recipe.ingredients.count) {
        /* Made when they are read, so that mounting takes no samples and a thousand views do not each hold them. */
        TRY(add_live(view, LIVE_RECIPE, ".avgfs/recipe.json"));
        TRY(add_live(view, LIVE_TENSORS, ".avgfs/tensors.tsv"));
        TRY(add_live(view, LIVE_NON_FINITE, NON_FINITE_FILE));
        TRY(add_live(view, LIVE_LOAD_PATH, ".avgfs/load-path"));
        TRY(tree_add_computed(view->files.tree, ".avgfs/tensors", view_tensor_files(view)));
    }
    TRY(add_live(view, LIVE_SOURCES, ".avgfs/sources.json"));
    TRY(add_live(view, LIVE_STATS, ".avgfs/stats.json"));
    TRY(add_live(view, LIVE_ERRORS, ".avgfs/errors.log"));
    tree_unlist(view->files.tree, ".avgfs");
    return NULL;
}

static void copy_lines(Arena *arena, Strings *to, const Strings *from) {
    FOR_EACH (line, *from)
        VEC_PUSH(arena, to, arena_string(arena, *line));
}

typedef struct {
    View *view;
    Reading *reading;
    const SourceSet *set;
    const Selection *selection; /* NULL for a watch, as is the next */
    const Options *options;
    const Command *command;
    bool is_root;
    const Loan *loan; /* or NULL */
} Making;

static Error *add_plan(const Making *making) {
    View *view = making->view;
    if (making->loan) {
        view_borrow(view, making->loan);
        return NULL;
    }
    TRY(plan_make(view->arena, making->reading, &view->recipe, view->setting.assets, view->setting.single_file,
                  &view->plan));
    view_watch_mixes(view);
    return NULL;
}

static Error *add_checkpoint(const Making *making) {
    View *view = making->view;
    Options options;
    TRY(options_merge(view->arena, making->options, &(Options){0}, &options));
    if (view->setting.is_for_check)
        options.lora = LORA_INSPECT;
    TRY(recipe_make(view->arena, making->selection, &options, making->command, &view->recipe));
    view->given_assets = view->setting.assets;
    TRY(assets_for_view(view->arena, making->reading, &options, &view->setting.assets));
    TRY(add_plan(making));
    copy_lines(view->arena, &view->warnings, &view->recipe.warnings);
    copy_lines(view->arena, &view->warnings, &view->plan.warnings);
    bool is_public = view->setting.assets->facts.is_public;
    view->file_readers = view->setting.assets->facts.file_readers;
    FOR_EACH (ingredient, view->recipe.ingredients) {
        const StoreFacts *facts = &ingredient->candidate.source->catalog->facts;
        is_public &= facts->is_public;
        view->folder_readers = readers_of_both(view->folder_readers, facts->folder_readers);
        view->file_readers = readers_of_both(view->file_readers, facts->file_readers);
        view->files.is_remote |= facts->is_remote;
        view->modified_ns = facts->newest_ns > view->modified_ns ? facts->newest_ns : view->modified_ns;
    }
    view->is_private = view->setting.shared && !is_public;
    if (view->is_private)
        VEC_PUSH(view->arena, &view->warnings,
                 "not everyone may reach and read every source, so other users cannot read this view");
    return view->setting.plan_only || making->loan ? NULL : view_write_checkpoint(view, making->reading);
}

static Error *fill_view(void *context) {
    const Making *making = context;
    View *view = making->view;
    view->files.tree = tree_new(view->arena);
    /* Only the session's own view is ever described. */
    if (making->is_root) {
        if (making->selection)
            copy_lines(view->arena, &view->notes, &making->selection->notes);
        copy_lines(view->arena, &view->notes, &making->set->notes);
        copy_lines(view->arena, &view->warnings, &making->set->warnings);
    }
    if (making->options) {
        TRY(add_checkpoint(making));
    } else {
        view->latest = NEW_ARRAY(view->arena, char, LATEST_BYTES);
        view->modified_ns = time(NULL) * 1000000000LL;
        TRY(add_live(view, LIVE_LATEST, "latest"));
    }
    TRY(add_inspection(view));
    view->layout_hash = view_hash_layout(view);
    return NULL;
}

static void release_memory(void *object) {
    View *view = object;
    if (atomic_fetch_sub(&view->keepers, 1) == 1)
        arena_free(view->arena);
}

void view_keep_memory(Arena *holder, View *view) {
    atomic_fetch_add(&view->keepers, 1);
    arena_defer(holder, release_memory, view);
}

static Error *make(const ViewSetting *setting, Making making, View **made) {
    AUTO(arena) Arena *arena = arena_new();
    AUTO(arena) Arena *lease = arena_new();
    AUTO(view) View *view = making.view = NEW(arena, View);
    *view = (View){.files = counted_tree(setting->engine, STEAL(lease)),
                   .arena = STEAL(arena),
                   .setting = *setting,
                   .load_path = "",
                   .lock = PTHREAD_MUTEX_INITIALIZER};
    view_keep_memory(view->files.arena, view);
    AUTO(reading) Reading *reading = making.reading = reading_new(engine_cache(setting->engine));
    if (!reading)
        return error_no_memory();
    Error *error = arena_guard(fill_view, &making);
    engine_count_reading(setting->engine, reading);
    TRY(reading_finish(reading, error));
    *made = STEAL(view);
    return NULL;
}

Error *view_make(const ViewSetting *setting, bool is_root, const Selection *selection, const Options *options,
                 const Command *command, View **view) {
    return make(
        setting,
        (Making){
            .set = selection->set, .selection = selection, .options = options, .command = command, .is_root = is_root},
        view);
}

void view_set_id(View *view, uint64_t id) {
    view->id = id;
}

Error *view_share(View *other, const Selection *selection, const Options *options, View **view) {
    AUTO(arena) Arena *scratch = arena_new();
    const Loan *loan = view_find_loan(scratch, *view, other);
    if (!loan)
        return NULL;
    ViewSetting setting = (*view)->setting;
    setting.assets = (*view)->given_assets;
    View *borrower;
    TRY(make(&setting, (Making){.set = selection->set, .selection = selection, .options = options, .loan = loan},
             &borrower));
    view_release(*view);
    *view = borrower;
    return NULL;
}

Error *view_make_watch(const ViewSetting *setting, const SourceSet *set, View **view) {
    return make(setting, (Making){.set = set, .is_root = true}, view);
}

void view_set_latest(View *view, const char *text) {
    pthread_mutex_lock(&view->lock);
    *(char *)mempcpy(view->latest, text, strnlen(text, LATEST_BYTES - 1)) = '\0';
    pthread_mutex_unlock(&view->lock);
}

View *view_retain(View *view) {
    counted_tree_retain(&view->files);
    return view;
}

void view_release(View *view) {
    if (view)
        counted_tree_release(&view->files);
}

void view_cleanup(View **view) {
    view_release(*view);
}

bool view_is_held(const View *view) {
    return view->files.references > 1;
}

uint64_t view_id(const View *view) {
    return view->id;
}

const char *view_load_path(const View *view) {
    return view->load_path;
}

size_t view_readers(const View *view) {
    return counted_tree_readers(&view->files);
}

uint64_t view_size(const View *view) {
    return view->size;
}

bool view_lookup(View *view, Node folder, const char *name, Node *node) {
    return tree_holds(view->files.tree, folder) && tree_lookup(view->files.tree, folder, name, node);
}

bool view_child(View *view, Node folder, uint64_t index, char name[NAME_MAX + 1], Node *node) {
    return tree_holds(view->files.tree, folder) && tree_child(view->files.tree, folder, index, name, node);
}

static LiveKind live_kind(const View *view, Node node) {
    LiveKind kind = 0;
    while (kind < LIVE_KINDS && (node == ROOT_NODE || view->live[kind] != node))
        kind++;
    return kind;
}

typedef struct {
    View *view;
    LiveKind kind;
    Text text;
} Snapshot;

static Error *take_snapshot(void *context) {
    Snapshot *snapshot = context;
    View *view = snapshot->view;
    snapshot->text.arena = arena_new();
    if (snapshot->kind == LIVE_STATS) {
        engine_add_stats(view->setting.engine, &snapshot->text);
    } else if (snapshot->kind == LIVE_ERRORS) {
        engine_add_log(view->setting.engine, &snapshot->text);
    } else if (snapshot->kind == LIVE_RECIPE) {
        return view_recipe_json(view, &snapshot->text);
    } else if (snapshot->kind == LIVE_SOURCES) {
        return view->setting.list_sources(view->setting.context, &snapshot->text);
    } else if (snapshot->kind == LIVE_LOAD_PATH) {
        text_format(&snapshot->text, "%s\n", *view->load_path ? view->load_path : ".");
    } else if (snapshot->kind == LIVE_TENSORS) {
        view_tensor_table(view, &snapshot->text);
    } else if (snapshot->kind == LIVE_NON_FINITE && view->non_finite) {
        text_format(&snapshot->text, "%s\n", error_message(view->non_finite));
    } else if (snapshot->kind == LIVE_LATEST) {
        char latest[LATEST_BYTES];
        pthread_mutex_lock(&view->lock);
        memcpy(latest, view->latest, sizeof latest);
        pthread_mutex_unlock(&view->lock);
        text_add(&snapshot->text, latest);
    }
    return NULL;
}

Error *view_snapshot(View *view, Node node, char **text, size_t *length) {
    Snapshot snapshot = {view, live_kind(view, node), {0}};
    Error *error = arena_guard(take_snapshot, &snapshot);
    *text = error ? NULL : strdup(text_string(&snapshot.text));
    *length = snapshot.text.length;
    arena_free(snapshot.text.arena);
    return error || *text ? error : error_no_memory();
}

typedef struct {
    const View *view;
    Node node;
    NodeInfo *info;
} Look;

static Error *describe_file(void *context) {
    const Look *look = context;
    FILE_ARENA(arena);
    const VFile *file = tree_file(look->view->files.tree, look->node, arena);
    /* A side file that passes through keeps its own mode. */
    Readers readers = look->view->file_readers;
    if (file->extents.count == 1 && file->extents.items[0].bytes)
        bytes_readers(file->extents.items[0].bytes, &readers);
    look->info->size = file->size;
    look->info->readers = readers_of_both(look->info->readers, readers);
    return NULL;
}

Error *view_stat(View *view, Node node, NodeInfo *info) {
    if (!tree_holds(view->files.tree, node))
        return error_new("no such file in the view");
    LiveKind kind = live_kind(view, node);
    /* These two may name sources of views that the reader may not see. */
    *info = (NodeInfo){.is_folder = tree_is_folder(view->files.tree, node),
                       .is_live = kind != LIVE_KINDS,
                       .is_private =
                           view->is_private || ((kind == LIVE_ERRORS || kind == LIVE_SOURCES) && view->setting.shared),
                       .readers = view->folder_readers,
                       .link = tree_link(view->files.tree, node),
                       .parent = tree_parent(view->files.tree, node),
                       .modified_ns = view->modified_ns};
    if (!info->is_live)
        return info->is_folder ? NULL : arena_guard(describe_file, &(Look){view, node, info});
    char *text;
    size_t length;
    TRY(view_snapshot(view, node, &text, &length));
    free(text);
    info->size = length;
    info->modified_ns = kind == LIVE_TENSORS || kind == LIVE_RECIPE ? view->modified_ns : time(NULL) * 1000000000LL;
    return NULL;
}

Error *view_read(View *view, Node node, uint64_t offset, size_t length, Deliver deliver, void *context) {
    return view_note_failure(view, engine_read_with_checksums(&view->files, node, offset, length, deliver, context));
}

Error *view_read_unsealed(View *view, Node node, uint64_t offset, size_t length, Deliver deliver, void *context) {
    return view_note_failure(view, engine_read(&view->files, node, offset, length, deliver, context));
}

const LateChecksum *view_checksums(View *view, Node node, size_t *count) {
    FILE_ARENA(arena);
    const VFile *file = tree_file(view->files.tree, node, arena);
    *count = file->checksums.count;
    return file->checksums.items;
}
