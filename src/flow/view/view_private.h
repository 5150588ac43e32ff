/* A view's fields, for the files that build, describe and read it. */
#pragma once

#include "flow/plan/plan.h"
#include "flow/view/make.h"

#include <pthread.h>

typedef enum { LIVE_STATS, LIVE_ERRORS, LIVE_TENSORS, LIVE_LATEST, LIVE_KINDS } LiveKind;

struct View {
    CountedTree files; /* its references are the view's */
    uint64_t id;
    Arena *arena;
    ViewSetting setting;
    Recipe recipe; /* with no ingredients in a watch */
    Plan plan;
    const char *load_path;
    uint64_t size;
    Strings notes, warnings;
    VEC(HiddenFile) hidden;
    bool is_private;
    int64_t modified_ns;
    Node live[LIVE_KINDS]; /* ROOT_NODE where there is none */
    pthread_mutex_t lock;  /* for latest, and the index of .avgfs/tensors */
    char *latest;
};

/* The checkpoint's own files. */
MUST_USE Error *view_write_checkpoint(View *view, Reading *reading);
MUST_USE Error *view_add_side_files(View *view, Reading *reading, Tree *tree, bool with_template_files);
/* The computed folder .avgfs/tensors. */
const Computed *view_tensor_files(View *view);
/* The text of NAME.txt, whose size does not depend on the values. Neither uses an arena. */
size_t summary_size(const View *view, const Output *output);
MUST_USE Error *summary_compute(const View *view, const Output *output, Reading *reading, char *text, size_t size);
