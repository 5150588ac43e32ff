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

/* The values are the program's exit statuses. */
typedef enum { ERROR_REFUSED = 1, ERROR_USAGE = 2, ERROR_MOUNT = 3 } ErrorKind;
typedef struct Error Error;

#define MAKES_ERROR MUST_USE __attribute__((returns_nonnull))

/* In every format here, only the format's own newlines stay: control characters and bad UTF-8 in an argument are
 * escaped, so untrusted names are safe to pass. */
MAKES_ERROR PRINTF(1) Error *error_new(const char *format, ...);
MAKES_ERROR PRINTF(1) Error *error_usage(const char *format, ...);
/* Appends ": " and the text of errno. */
MAKES_ERROR PRINTF(1) Error *error_system(const char *format, ...);
MAKES_ERROR Error *error_no_memory(void);
MAKES_ERROR PRINTF(2) Error *error_context(Error *error, const char *format, ...);
/* Adds a line at the end: a detail, or the way out. */
MAKES_ERROR PRINTF(2) Error *error_hint(Error *error, const char *format, ...);
MAKES_ERROR Error *error_with_kind(Error *error, ErrorKind kind);
MAKES_ERROR Error *error_with_number(Error *error, int number);
MAKES_ERROR Error *error_copy(const Error *error);

/* The first if there is one, freeing the other; else the second. */
MUST_USE Error *error_prefer(Error *first, Error *second);

const char *error_message(const Error *error);
ErrorKind error_kind(const Error *error);
/* The errno behind the error, or 0. */
int error_number(const Error *error);
void error_free(Error *error);
void error_cleanup(Error **error);
