/* Building text and binary records, and small questions about strings and paths. */
#pragma once

#include "core/base/arena.h"

/* Start with {.arena = arena}. data ends in a NUL once anything was added. */
typedef struct {
    Arena *arena;
    char *data;
    size_t length, capacity;
} Text;

void text_append(Text *text, const void *data, size_t length);
void text_add(Text *text, const char *string);
PRINTF(2) void text_format(Text *text, const char *format, ...);
void text_repeat(Text *text, char byte, size_t count);
void text_little_endian(Text *text, uint64_t value, unsigned width);
/* Safe for a terminal or a TSV cell: control characters, backslashes and bad UTF-8 become \xNN. */
void text_escaped(Text *text, const char *untrusted);
/* As one word for a POSIX shell. */
void text_shell_word(Text *text, const char *word);
/* The fewest digits that read back as the same value. */
void text_double(Text *text, double value);
/* Never NULL. */
const char *text_string(const Text *text);

bool string_equal(const char *a, const char *b); /* either may be NULL */
bool string_starts(const char *string, const char *prefix);
bool string_ends(const char *string, const char *suffix);
/* Whether one of the fnmatch patterns, separated by spaces, matches. */
bool string_matches(const char *string, const char *patterns);
/* Runs of digits compare as numbers. */
int string_compare_natural(const char *a, const char *b);
/* Decimal digits alone, at most INT64_MAX. */
bool string_to_count(const char *string, int64_t *value);
/* Decodes %XX in place. False for a bad escape, or one of NUL. */
bool string_unescape_percents(char *string);
/* The length of the valid UTF-8 sequence that starts the string, or 0. code is its character. */
size_t utf8_decode(const char *string, uint32_t *code);
/* That length, but 0 also for a character that controls a terminal. */
size_t utf8_printable(const char *string);
/* For people: "1.5 GiB". */
const char *size_to_string(Arena *arena, uint64_t bytes);

/* Either side may be "". */
char *path_join(Arena *arena, const char *folder, const char *name);
const char *path_base(const char *path);
/* "" where there is no slash. */
char *path_folder(Arena *arena, const char *path);
/* With its dot; "" where there is none. */
const char *path_extension(const char *path);
char *path_stem(Arena *arena, const char *path);
/* From the working folder, without following the last link. The path need not exist. */
char *path_absolute(Arena *arena, const char *path);
/* Whether path is folder or lies under it, by spelling alone. */
bool path_within(const char *path, const char *folder);
/* Refuses a name from inside a checkpoint that is empty or absolute, or has an empty, "." or ".." part. */
MUST_USE Error *path_check_inner(const char *path);
