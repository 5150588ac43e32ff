/* The look before the average: one pass over a view's sources, and a verdict on each. */
#pragma once

#include "core/tensor/comparison.h"
#include "flow/view/view.h"

/* Up to this many sources, every pair is compared. Beyond it, each source is compared with the next few. */
#define CHECK_ALL_PAIRS 64

typedef enum { CHECK_EVERYTHING, CHECK_NON_FINITE } CheckDepth;

/* {0} is silent. */
typedef struct {
    /* Called often, on the caller's thread, with bytes of the sources. False cancels the check. */
    bool (*on_progress)(void *context, uint64_t done, uint64_t total);
    void *context;
} CheckWatch;

typedef enum { VERDICT_SOUND, VERDICT_DIVERGED, VERDICT_DUPLICATE, VERDICT_FAR } Verdict;

/* Every norm and distance is L2, over the float tensors that are averaged. It is NaN where a source that it involves is
 * to blame for a NaN or infinity, or where it was not measured. */
typedef struct {
    size_t position; /* in the recipe */
    const char *label, *path;
    int64_t step;
    double weight; /* normalised */
    uint64_t value_count;
    double norm, from_average;
    NonFiniteCount non_finite;
    size_t flawed_tensors; /* in which it is to blame */
    const char *first_flawed;
    Verdict verdict;
    size_t other; /* the source that it duplicates, or the nearest to one that is far */
} CheckedSource;

/* The tensors of one numbered block, or of one module outside the blocks. */
typedef struct {
    const char *name;
    double norm;                          /* of the average */
    double *from_average, *from_previous; /* for each source */
    double movement;                      /* the median of from_previous between sound sources, over norm */
} CheckedLayer;

typedef struct {
    const char *id;
    double norm;     /* of the average */
    double spread;   /* the sources' root mean square distance from the average, over norm */
    size_t farthest; /* a source */
} CheckedTensor;

typedef struct {
    Verdict verdict; /* VERDICT_SOUND for a remark */
    const char *text;
} Finding;

typedef struct {
    VEC(CheckedSource) sources; /* those of weight 0 are not read, and are left out */
    VEC(CheckedLayer) layers;
    VEC(CheckedTensor) tensors; /* the few that differ most */
    VEC(Finding) findings;
    const char *advice; /* options that leave out the sources at fault, or NULL */
    size_t tensor_count, unread_sources;
    uint64_t source_bytes;
    double norm; /* of the average */
    size_t reach;
    double *distances;      /* see check_distance */
    const char *shared_nan; /* the first tensor with a NaN that no source is to blame for, or NULL */
    bool has_adapters;
    double factors_error; /* the relative error of --lora factors, or NaN */
    bool is_finite;       /* no source holds a NaN or infinity that the others do not share */
} Check;

/* The result lives in the arena, and must not outlive the view. For adapters it makes a plan, so no view may be
 * being made meanwhile. */
MUST_USE Error *check_run(Arena *arena, View *view, CheckDepth depth, const CheckWatch *watch, Check *check);
/* A read stops at the first NaN, so its error may name only some of the sources to blame. Given such an error, this
 * reads all the sources, and gives one whose command leaves out each of them. Any other error, or none, is passed on.
 */
MUST_USE Error *check_complete_refusal(Arena *arena, View *view, const CheckWatch *watch, Error *error);
double check_distance(const Check *check, size_t a, size_t b);
/* "12 NaN in "w" and 2 more tensors" */
const char *check_describe_non_finite(Arena *arena, const CheckedSource *source);

void check_add_table(const Check *check, Text *text);
void check_add_findings(const Check *check, Text *text);
void check_add_json(const Check *check, Text *text);
/* One page that needs no other file, and runs no script. */
#define CHECK_HTML_START "<!doctype html><!-- avgfs -->"
void check_add_html(const Check *check, Text *text);
