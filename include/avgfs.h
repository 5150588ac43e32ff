/* libavgfs: the weighted average of ML checkpoints, computed into your own memory. See libavgfs(3).
 *
 * A function that can fail returns NULL for success, or an error that the caller frees. Any function may be called from
 * any thread, on one view too, until that view is closed. A list of strings ends in NULL, and may itself be NULL. */
#ifndef AVGFS_H
#define AVGFS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct avgfs_error avgfs_error;
typedef struct avgfs_view avgfs_view;

typedef enum {
    AVGFS_USAGE = 1,
    AVGFS_BAD_DATA,   /* the sources are damaged, or cannot be averaged */
    AVGFS_NON_FINITE, /* the result holds a NaN or infinity that the sources do not all share */
    AVGFS_IO,
    AVGFS_NO_RESOURCES, /* memory, descriptors, disk space */
    AVGFS_SOURCE_CHANGED,
    AVGFS_TOO_FEW_SOURCES,
    AVGFS_CANCELLED,
} avgfs_cause;

avgfs_cause avgfs_error_cause(const avgfs_error *error);
/* For people. It lives as long as the error. */
const char *avgfs_error_message(const avgfs_error *error);
/* These two accept NULL. The second is for each string that is said to be the caller's. */
void avgfs_error_free(avgfs_error *error);
void avgfs_free(char *string);

/* "0.1.0"; static. */
const char *avgfs_version(void);

/* The structs that the library returns may gain fields at their ends. */
typedef struct {
    const char *name;     /* "min-step" */
    const char *argument; /* "N", or choices as "a|b"; NULL for a flag */
    const char *help;
    bool repeats;
    const char *usual; /* the value that means the same as leaving it out, or NULL */
} avgfs_option;

/* Static; NULL past the last. */
const avgfs_option *avgfs_option_at(size_t index);

/* sources are as on the command line. Each option is "name=value", or the name of a flag. Only headers are read. The
 * lists are copied, and the caller closes the view. */
avgfs_error *avgfs_open(const char *const *sources, const char *const *options, avgfs_view **view);
/* Another view of the same sources, with these options on top of the view's own. path is NULL, or more options as a
 * mount spells them: "@last:3@weights:ramp". The caller closes it, before or after the first view. */
avgfs_error *avgfs_at(const avgfs_view *view, const char *path, const char *const *options, avgfs_view **other);
/* Accepts NULL. */
void avgfs_close(avgfs_view *view);

typedef struct {
    const char *path; /* absolute */
    int64_t step;     /* -1 if unknown */
    double weight;    /* its share of the average; NaN with a method, a base (which comes last) or weights that vary */
    int64_t modified_ns;
} avgfs_source;

typedef struct {
    const char *name;
    const char *dtype; /* as PyTorch spells it: "bfloat16". NULL if it cannot be read, as a sparse tensor cannot */
    size_t rank;
    const uint64_t *shape;
    uint64_t size;  /* in bytes */
    size_t tied_to; /* the index of the first tensor that is the same one; usually its own */
    bool is_weight; /* part of the model's state dict, unlike training state or a second model beside it */
} avgfs_tensor;

/* These live as long as the view, and are NULL past the last. */
const avgfs_source *avgfs_source_at(const avgfs_view *view, size_t index);
const avgfs_tensor *avgfs_tensor_at(const avgfs_view *view, size_t index);
const char *avgfs_warning_at(const avgfs_view *view, size_t index);

/* Whether it combines LoRA adapters. Their factors are then right only with the rank and scale in its own config. */
bool avgfs_rescales_adapters(const avgfs_view *view);

avgfs_error *avgfs_find(const avgfs_view *view, const char *name, size_t *index);
/* One spelling for the names that mean one tensor, without what wrappers such as torch.compile add. It is the caller's.
 */
avgfs_error *avgfs_plain_name(const char *name, char **plain);

typedef struct {
    size_t tensor;     /* its index */
    const char *dtype; /* NULL for the tensor's own. A float tensor may be given another, with still one rounding */
    const uint64_t *start, *extent; /* a box inside it, with a number for each axis; both NULL for all of it */
    void *data;                     /* receives the elements in C order */
    size_t size;                    /* of data, in bytes; it must be just what the box needs */
} avgfs_request;

/* Where a function takes stop, that may be NULL. Once another thread or a signal handler makes *stop nonzero, the
 * function soon fails with AVGFS_CANCELLED. */

/* Computes the requests on several threads. All are checked before any is begun. After a later failure the content of
 * every buffer is undefined. */
avgfs_error *avgfs_read(const avgfs_view *view, const avgfs_request *requests, size_t count, const volatile int *stop);

/* The recipe, as `avgfs plan --json` prints it, and the report of `avgfs check --json`. The text is the caller's. */
avgfs_error *avgfs_recipe(const avgfs_view *view, char **json);
avgfs_error *avgfs_check(const avgfs_view *view, const volatile int *stop, char **json);
/* The path and step of each source that avgfs_at can choose, by position. It opens them all. The text is the caller's.
 */
avgfs_error *avgfs_choices(const avgfs_view *view, char **json);
/* As `avgfs export`. Unless warnings is NULL, it gets a string that is the caller's, with a line for each. */
avgfs_error *avgfs_export(const avgfs_view *view, const char *destination, bool force, const volatile int *stop,
                          char **warnings);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
