/* One error type that gathers context on its way up. A function that can fail returns Error *, NULL for success;
 * whoever receives an error owns it. A good message says what, where and what to do. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MUST_USE __attribute__((warn_unused_result))
#define PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
/* Scope-bound release: AUTO(arena) Arena *scratch = arena_new(); hand over with STEAL. */
#define AUTO(kind) __attribute__((cleanup(kind##_cleanup)))
#define STEAL(pointer)                         \
    __extension__({                            \
        __typeof__(pointer) stolen_ = pointer; \
        (pointer) = NULL;                      \
        stolen_;                               \
    })
#define TRY(call)                 \
    do {                          \
        Error *failure_ = (call); \
        if (failure_)             \
            return failure_;      \
    } while (0)
/* As TRY, putting "context: " before the message. */
#define TRY_IN(call, ...)                                \
    do {                                                 \
        Error *failure_ = (call);                        \
        if (failure_)                                    \
            return error_context(failure_, __VA_ARGS__); \
    } while (0)

/* What callers decide by. The message is only for people. */
typedef enum {
    CAUSE_USAGE = 1,
    CAUSE_BAD_DATA,   /* the sources are damaged, or cannot be averaged */
    CAUSE_NON_FINITE, /* the result holds a NaN or infinity that the sources do not all share */
    CAUSE_IO,
    CAUSE_NO_RESOURCES, /* memory, descriptors, threads, disk space */
    CAUSE_SOURCE_CHANGED,
    CAUSE_TOO_FEW_SOURCES,
    CAUSE_CANCELLED,
    CAUSE_CANNOT_MOUNT,
} ErrorCause;
typedef struct Error Error;

#define MAKES_ERROR MUST_USE __attribute__((returns_nonnull))

/* In every format here, only the format's own newlines stay: control characters and bad UTF-8 in an argument are
 * escaped, so untrusted names are safe to pass. */
MAKES_ERROR PRINTF(2) Error *error_because(ErrorCause cause, const char *format, ...);
/* Bad data. */
MAKES_ERROR PRINTF(1) Error *error_new(const char *format, ...);
MAKES_ERROR PRINTF(1) Error *error_usage(const char *format, ...);
/* Appends ": " and the text of errno, which also decides between I/O and no resources. */
MAKES_ERROR PRINTF(1) Error *error_system(const char *format, ...);
MAKES_ERROR Error *error_no_memory(void);
MAKES_ERROR PRINTF(2) Error *error_context(Error *error, const char *format, ...);
/* Adds a line at the end: a detail, or the way out. */
MAKES_ERROR PRINTF(2) Error *error_hint(Error *error, const char *format, ...);
MAKES_ERROR Error *error_with_cause(Error *error, ErrorCause cause);
MAKES_ERROR Error *error_copy(const Error *error);

/* The first if there is one, freeing the other; else the second. */
MUST_USE Error *error_prefer(Error *first, Error *second);

const char *error_message(const Error *error);
ErrorCause error_cause(const Error *error);
/* Whether the machine failed rather than the input, so that the same call may succeed later. */
bool error_is_from_system(const Error *error);
/* The errno of the system call that failed, or 0. */
int error_number(const Error *error);
void error_free(Error *error);
void error_cleanup(Error **error);
