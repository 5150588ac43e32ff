/* A view is an immutable tree of virtual files. Reference-counted and thread-safe. */
#pragma once

#include "core/engine/engine.h"
#include "core/io/readers.h"

typedef struct View View;

/* Empty until a read of the view has met a NaN or infinity that the sources do not all share; then the refusal. */
#define NON_FINITE_FILE ".avgfs/non-finite.txt"

typedef struct {
    bool is_folder;
    bool is_live;     /* its text changes: read it with view_snapshot */
    bool is_private;  /* other users must not read it */
    Readers readers;  /* by the modes of what it is made from */
    const char *link; /* if it is a symbolic link, its target; that lives as long as the view */
    uint64_t size;
    Node parent;
    int64_t modified_ns;
} NodeInfo;

View *view_retain(View *view);
void view_release(View *view);
void view_cleanup(View **view);
/* Never reused. The session's own view is 0. */
uint64_t view_id(const View *view);

/* .avgfs is found by name but not listed. */
bool view_lookup(View *view, Node folder, const char *name, Node *node);
/* False past the last child. */
bool view_child(View *view, Node folder, uint64_t index, char name[NAME_MAX + 1], Node *node);
MUST_USE Error *view_stat(View *view, Node node, NodeInfo *info);
/* The caller frees *text. */
MUST_USE Error *view_snapshot(View *view, Node node, char **text, size_t *length);

/* As engine_read_with_checksums. */
MUST_USE Error *view_read(View *view, Node node, uint64_t offset, size_t length, Deliver deliver, void *context);
/* As engine_read: for an export, which sums what it writes. */
MUST_USE Error *view_read_unsealed(View *view, Node node, uint64_t offset, size_t length, Deliver deliver,
                                   void *context);
/* The CRCs that an export fills in. They live as long as the view. */
const LateChecksum *view_checksums(View *view, Node node, size_t *count);

/* What a loader should be given, relative to the view: "" or a name such as "averaged.pt". */
const char *view_load_path(const View *view);
/* The name of its first model's format. */
const char *view_format(const View *view);
/* Bytes in the listed files that are not computed entries, for statfs. */
uint64_t view_size(const View *view);
/* How many threads should read it at once. */
size_t view_readers(const View *view);
/* For people: sources, steps, weights, what was copied or hidden. Warnings stand apart, since -q keeps them. */
void view_describe(const View *view, Text *text);
void view_describe_warnings(const View *view, Text *text);
/* The contents of .avgfs/recipe.json and .avgfs/tensors.tsv. */
MUST_USE Error *view_recipe_json(const View *view, Text *text);
void view_tensor_table(const View *view, Text *text);
