/* A view's fields, for the files that build, describe and read it. */
#pragma once

#include "flow/plan/plan.h"
#include "flow/view/make.h"

#include <pthread.h>

typedef enum {
    LIVE_STATS,
    LIVE_ERRORS,
    LIVE_RECIPE,
    LIVE_TENSORS,
    LIVE_LATEST,
    LIVE_NON_FINITE,
    LIVE_SOURCES,
    LIVE_LOAD_PATH,
    LIVE_KINDS
} LiveKind;

struct View {
    CountedTree files; /* its references are the view's */
    uint64_t id;
    Arena *arena;
    atomic_uint keepers; /* of the arena: the view itself, and those that borrow from it */
    /* The view whose plan and files it uses, or NULL. The plan's mixes then have the lender's weights: pass them
     * through files.reweighting. */
    View *lender;
    uint64_t layout_hash; /* equal for views that differ only in their weights */
    ViewSetting setting;
    Recipe recipe; /* with no ingredients in a watch */
    Plan plan;
    const Catalog *given_assets; /* before the view named them */
    const char *load_path;
    uint64_t size;
    Strings notes, warnings;
    VEC(HiddenFile) hidden;
    bool is_private;
    Readers file_readers, folder_readers;
    int64_t modified_ns;
    Node live[LIVE_KINDS]; /* ROOT_NODE where there is none */
    pthread_mutex_t lock;  /* for latest, and the index of .avgfs/tensors */
    char *latest;
    Error *_Atomic non_finite; /* the first read's that failed for this cause */
};

/* Keeps the view's arena, though not its place in a session, for as long as the holder lives. */
void view_keep_memory(Arena *holder, View *view);
uint64_t view_hash_layout(const View *view);
typedef struct Loan Loan;
/* NULL unless the two differ only in their weights. */
const Loan *view_find_loan(Arena *scratch, const View *draft, View *other);
/* In place of planning and writing. */
void view_borrow(View *view, const Loan *loan);

/* The checkpoint's own files. */
MUST_USE Error *view_write_checkpoint(View *view, Reading *reading);
MUST_USE Error *view_add_side_files(View *view, Reading *reading, Tree *tree, bool with_template_files);
/* For people: an ingredient's weight, and one line with the method and its settings. */
const char *describe_weight(Arena *arena, const Recipe *recipe, size_t position);
void describe_method(const Recipe *recipe, Text *text);
/* README.md and the portable recipe. */
MUST_USE Error *card_add_files(View *view, Reading *reading);
/* Replaces the absolute paths in a file of JSON settings. */
MUST_USE Error *card_shorten_paths(Arena *arena, Span *settings);
/* The same for prose or YAML. */
const char *card_shorten_text(const View *view, Arena *arena, const char *original);
/* Applies the option non-finite to the plan's mixes, and lets their errors name the tensor and the source. */
void view_watch_mixes(View *view);
const MixWitness *view_witness(View *view);
/* Returns the error, having kept a copy for NON_FINITE_FILE if it belongs there. */
MUST_USE Error *view_note_failure(View *view, Error *error);
/* These end a refusal with the view's command: with further options, or without each source whose entry in left_out is
 * not NULL. */
MAKES_ERROR Error *hint_command_with(Arena *arena, Error *error, const Recipe *recipe, const char *options);
MAKES_ERROR Error *hint_command_without(Arena *arena, Error *error, const Recipe *recipe, const char *const *left_out);
/* The computed folder .avgfs/tensors. */
const Computed *view_tensor_files(View *view);
/* The text of NAME.txt, whose size does not depend on the values. Neither uses an arena. */
size_t summary_size(const View *view, const Output *output);
MUST_USE Error *summary_compute(const View *view, const Output *output, Reading *reading, char *text, size_t size);
