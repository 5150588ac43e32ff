/* JSON as people and Python write it. cJSON alters numbers when it prints, so output is built, or edited, as text. */
#pragma once

#include "core/base/text.h"
#include "core/io/bytes.h"

#include <cJSON.h>

typedef struct {
    const char *start;
    size_t length;
} Span;

/* Accepts a byte-order mark, NaN (as null) and Infinity. An error gives line and column. Freed with the arena. */
MUST_USE Error *json_parse(Arena *arena, Span text, const cJSON **root);
/* Loads and parses; an error names the source. text may be NULL. */
MUST_USE Error *json_read(Arena *arena, const Bytes *bytes, Reading *reading, const cJSON **root, Span *text);
/* Case-sensitive, and NULL unless object is an object with that key. */
const cJSON *json_get(const cJSON *object, const char *key);
const char *json_get_string(const cJSON *object, const char *key);
/* False unless it is a whole number from 0 to 2^53. */
bool json_to_count(const cJSON *item, uint64_t *value);
/* An array of at most MAX_RANK counts. */
MUST_USE Error *json_to_shape(const cJSON *item, uint64_t *shape, unsigned *rank);

/* Calls visit with each member of an object, in order, without parsing the values. Keys are decoded into the arena. */
typedef Error *(*JsonMemberVisitor)(void *context, const char *key, Span value);
MUST_USE Error *json_each_member(Arena *arena, Span object, JsonMemberVisitor visit, void *context);
/* The text of one member's value; start is NULL where there is none. */
MUST_USE Error *json_find_member(Arena *arena, Span object, const char *key, Span *value);
/* The object's text with one member's value replaced by JSON text, or added; all else is kept byte for byte. */
MUST_USE Error *json_set_member(Arena *arena, Span object, const char *key, const char *value, Span *edited);
/* The same without any member of that name. */
MUST_USE Error *json_remove_member(Arena *arena, Span object, const char *key, Span *edited);

/* Replaces several values of a text, from first to last. Start with text's arena, and rest as the whole original. */
typedef struct {
    Text text;
    Span rest;
} JsonEdit;
/* Passes over a value that lies in rest. Its replacement is to be added to the text that is returned. */
Text *json_edit_replace(JsonEdit *edit, Span value);
Span json_edit_finish(JsonEdit *edit);

MAKES_ERROR Error *json_syntax_error(Span text, const char *at);

void json_quote(Text *text, const char *string);
/* A byte that is not UTF-8 becomes \udc80 to \udcff, as in Python's os.fsdecode. The second undoes that in JSON text.
 */
void json_quote_path(Text *text, const char *path);
Span json_restore_bytes(Arena *arena, Span text);
void json_add_shape(Text *text, const uint64_t *shape, unsigned rank);
