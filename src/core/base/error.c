#include "core/base/error.h"
#include "core/base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct Error {
    ErrorCause cause;
    int number;
    const char *message; /* in the same allocation */
};

enum { FORMAT_BYTES = 1024, LINE_BYTES = 16384 };
/* Stands for the format's own newlines while its arguments are escaped. */
#define OWN_NEWLINE "\x1e\xff\x1e"

static const Error no_memory = {CAUSE_NO_RESOURCES, 0, "out of memory"};

Error *error_no_memory(void) {
    return (Error *)&no_memory;
}

static Error *assemble(ErrorCause cause, int number, const char *first, const char *between, const char *second) {
    size_t size = strlen(first) + strlen(between) + strlen(second) + 1;
    Error *error = malloc(sizeof *error + size);
    if (!error)
        return error_no_memory();
    snprintf((char *)(error + 1), size, "%s%s%s", first, between, second);
    *error = (Error){cause, number, (const char *)(error + 1)};
    return error;
}

static void mark_newlines(const char *format, char *marked) {
    for (char *end = marked + FORMAT_BYTES - sizeof OWN_NEWLINE; *format && marked < end; format++) {
        if (*format == '\n')
            marked = stpcpy(marked, OWN_NEWLINE);
        else
            *marked++ = *format;
    }
    *marked = '\0';
}

static void format_safely(char *line, const char *format, va_list arguments) {
    char marked[FORMAT_BYTES], raw[LINE_BYTES];
    mark_newlines(format, marked);
    vsnprintf(raw, sizeof raw, marked, arguments);
    const char *end = line + LINE_BYTES - sizeof "\\xNN...";
    const char *at = raw;
    while (*at && line < end) {
        size_t length = utf8_printable(at);
        if (string_starts(at, OWN_NEWLINE)) {
            *line++ = '\n';
            at += strlen(OWN_NEWLINE);
        } else if (length) {
            line = mempcpy(line, at, length);
            at += length;
        } else {
            line += sprintf(line, "\\x%02x", (unsigned char)*at++);
        }
    }
    stpcpy(line, *at ? "..." : "");
}

#define FORMAT_LINE(line, format)           \
    char line[LINE_BYTES];                  \
    va_list arguments;                      \
    va_start(arguments, format);            \
    format_safely(line, format, arguments); \
    va_end(arguments)

Error *error_because(ErrorCause cause, const char *format, ...) {
    FORMAT_LINE(line, format);
    return assemble(cause, 0, line, "", "");
}

Error *error_new(const char *format, ...) {
    FORMAT_LINE(line, format);
    return assemble(CAUSE_BAD_DATA, 0, line, "", "");
}

Error *error_usage(const char *format, ...) {
    FORMAT_LINE(line, format);
    return assemble(CAUSE_USAGE, 0, line, "", "");
}

static ErrorCause cause_of(int number) {
    bool is_shortage = number == ENOMEM || number == EMFILE || number == ENFILE || number == EAGAIN ||
                       number == ENOSPC || number == EDQUOT;
    return is_shortage ? CAUSE_NO_RESOURCES : CAUSE_IO;
}

Error *error_system(const char *format, ...) {
    int number = errno;
    char buffer[128];
    FORMAT_LINE(line, format);
    return assemble(cause_of(number), number, line, ": ", strerror_r(number, buffer, sizeof buffer));
}

static Error *replace(Error *old, Error *replacement) {
    if (replacement == &no_memory)
        return old;
    error_free(old);
    return replacement;
}

Error *error_context(Error *error, const char *format, ...) {
    FORMAT_LINE(line, format);
    /* Several layers may know the file; it is named once. */
    if (string_starts(error->message, line) &&
        (error->message[strlen(line)] == ':' || error->message[strlen(line)] == '/'))
        return error;
    return replace(error, assemble(error->cause, error->number, line, ": ", error->message));
}

Error *error_hint(Error *error, const char *format, ...) {
    FORMAT_LINE(line, format);
    return replace(error, assemble(error->cause, error->number, error->message, "\n", line));
}

Error *error_with_cause(Error *error, ErrorCause cause) {
    if (error != &no_memory)
        error->cause = cause;
    return error;
}

Error *error_copy(const Error *error) {
    return assemble(error->cause, error->number, error->message, "", "");
}

Error *error_prefer(Error *first, Error *second) {
    if (!first)
        return second;
    error_free(second);
    return first;
}

const char *error_message(const Error *error) {
    return error->message;
}

ErrorCause error_cause(const Error *error) {
    return error->cause;
}

bool error_is_from_system(const Error *error) {
    return error->cause == CAUSE_IO || error->cause == CAUSE_NO_RESOURCES;
}

int error_number(const Error *error) {
    return error->number;
}

void error_free(Error *error) {
    if (error != &no_memory)
        free(error);
}

void error_cleanup(Error **error) {
    error_free(*error);
}
