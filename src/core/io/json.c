/* Parsing with cJSON, after making the text into something that it reads safely. */
#include "core/io/json.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* A node of cJSON's costs about 100 bytes, however short its text. */
#define MAX_VALUES 4000000

Error *json_syntax_error(Span text, const char *at) {
    size_t line = 1, column = 1;
    for (const char *scan = text.start; scan < at; scan++) {
        line += *scan == '\n';
        column = *scan == '\n' ? 1 : column + ((*scan & 0xc0) != 0x80);
    }
    return error_new("not UTF-8 JSON at line %zu, column %zu", line, column);
}

typedef struct {
    Arena *arena;
    Span original;
    char *edited; /* a copy, made at the first edit */
} Repair;

static void overwrite(Repair *repair, size_t at, const char *replacement) {
    if (!repair->edited)
        repair->edited = arena_copy(repair->arena, repair->original.start, repair->original.length);
    memcpy(repair->edited + at, replacement, strlen(replacement));
}

static bool stands_at(Span text, size_t at, const char *word) {
    return strlen(word) <= text.length - at && !memcmp(text.start + at, word, strlen(word));
}

static bool is_surrogate_at(Span text, size_t at, const char *second_digits) {
    return text.length - at >= 6 && stands_at(text, at, "\\u") && (text.start[at + 2] | 0x20) == 'd' &&
           text.start[at + 3] && strchr(second_digits, text.start[at + 3]);
}

static bool is_pair_at(Span text, size_t at) {
    return is_surrogate_at(text, at, "89abAB") && is_surrogate_at(text, at + 6, "cdefCDEF");
}

/* Of the \u that stands here. */
static bool has_hex_digits(Span text, size_t at) {
    for (size_t digit = at + 2; digit < at + 6; digit++)
        if (digit >= text.length || !isxdigit((unsigned char)text.start[digit]))
            return false;
    return true;
}

/* Moves to the closing quote. Python writes lone surrogates, which cJSON refuses. cJSON would also end a string at a
 * NUL, and take a malformed \u for one. */
static Error *repair_string(Repair *repair, size_t *place) {
    Span text = repair->original;
    size_t at = *place + 1;
    for (; at < text.length && text.start[at] != '"'; at++) {
        if (text.start[at] && text.start[at] != '\\')
            continue;
        if (!text.start[at] || (stands_at(text, at, "\\u") && !has_hex_digits(text, at)))
            return json_syntax_error(text, text.start + at);
        if (is_pair_at(text, at))
            at += 6;
        else if (is_surrogate_at(text, at, "89abcdefABCDEF") || stands_at(text, at, "\\u0000"))
            overwrite(repair, at, "\\ufffd");
        at++;
    }
    *place = at;
    return NULL;
}

Span json_restore_bytes(Arena *arena, Span text) {
    Text restored = {.arena = arena};
    for (size_t at = 0, length; at < text.length; at += length) {
        length = text.start[at] != '\\' ? 1 : is_pair_at(text, at) ? 8 : min_u64(2, text.length - at);
        if (is_surrogate_at(text, at, "cC") && has_hex_digits(text, at) && text.start[at + 4] >= '8') {
            char digits[] = {text.start[at + 4], text.start[at + 5], '\0'};
            text_repeat(&restored, (char)strtol(digits, NULL, 16), 1);
            length = 6;
        } else {
            text_append(&restored, text.start + at, length);
        }
    }
    return (Span){text_string(&restored), restored.length};
}

/* Every replacement has the length of what it replaces, so that positions in errors stay true. */
static Error *repair_text(Repair *repair) {
    Span text = repair->original;
    size_t values = 0, depth = 0;
    for (size_t at = 0; at < text.length; at++) {
        char byte = text.start[at];
        if (byte == '"')
            TRY(repair_string(repair, &at));
        else if (byte == 'N' && stands_at(text, at, "NaN"))
            overwrite(repair, at, "\"\x01\"");
        else if (byte == 'I' && stands_at(text, at, "Infinity"))
            overwrite(repair, at, "1e999999");
        else if (byte == ']' || byte == '}')
            depth -= depth > 0;
        else if ((byte == '[' || byte == '{') && ++depth > MAX_NESTING)
            return error_new("JSON nested deeper than the limit of 1,000");
        if ((byte == ',' || byte == '[' || byte == '{') && ++values > MAX_VALUES)
            return error_new("more than the limit of 4,000,000 JSON values");
    }
    return NULL;
}

static void restore_nans(cJSON *item) {
    for (; item; item = item->next) {
        if (cJSON_IsString(item) && string_equal(item->valuestring, "\x01"))
            item->type = cJSON_NULL;
        restore_nans(item->child);
    }
}

static void delete_tree(void *root) {
    cJSON_Delete(root);
}

/* cJSON notes its last error in a global. */
static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;

static void take_turn(void) {
    pthread_mutex_lock(&one_at_a_time);
}

static void end_turn(void) {
    pthread_mutex_unlock(&one_at_a_time);
}

/* A library's host may fork while another of its threads is parsing. */
__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(take_turn, end_turn, end_turn);
}

Error *json_parse(Arena *arena, Span text, const cJSON **root) {
    if (text.length > MAX_JSON_BYTES)
        return error_new("more than the limit of 100 MB of JSON");
    Repair repair = {arena, text, NULL};
    TRY(repair_text(&repair));
    text = (Span){repair.edited ? repair.edited : repair.original.start, repair.original.length};

    const char *stop = text.start, *end = text.start + text.length;
    take_turn();
    errno = 0;
    cJSON *tree = cJSON_ParseWithLengthOpts(text.start, text.length, &stop, false);
    bool lacked_memory = errno == ENOMEM;
    end_turn();
    if (!tree)
        return lacked_memory ? error_no_memory() : json_syntax_error(text, stop);
    arena_defer(arena, delete_tree, tree);
    while (stop < end && *stop && strchr(" \t\r\n", *stop))
        stop++;
    if (stop != end)
        return json_syntax_error(text, stop);
    if (repair.edited)
        restore_nans(tree);
    *root = tree;
    return NULL;
}

Error *json_read(Arena *arena, const Bytes *bytes, Reading *reading, const cJSON **root, Span *text) {
    char *data;
    TRY(bytes_load(arena, bytes, reading, MAX_JSON_BYTES, &data));
    if (text)
        *text = (Span){data, bytes->size};
    TRY_IN(json_parse(arena, (Span){data, bytes->size}, root), "%s", bytes->name);
    return NULL;
}

const cJSON *json_get(const cJSON *object, const char *key) {
    return cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
}

const char *json_get_string(const cJSON *object, const char *key) {
    const cJSON *item = json_get(object, key);
    return item && cJSON_IsString(item) ? item->valuestring : NULL;
}

bool json_to_count(const cJSON *item, uint64_t *value) {
    if (!item || !cJSON_IsNumber(item) || !(item->valuedouble >= 0 && item->valuedouble <= 0x1p53) ||
        item->valuedouble != floor(item->valuedouble))
        return false;
    *value = (uint64_t)item->valuedouble;
    return true;
}

Error *json_to_shape(const cJSON *item, uint64_t *shape, unsigned *rank) {
    if (!item || !cJSON_IsArray(item))
        return error_new("a shape is missing, or is not a list");
    *rank = 0;
    for (const cJSON *size = item->child; size; size = size->next) {
        if (*rank == MAX_RANK)
            return error_new("a shape's rank is over the limit of %d", MAX_RANK);
        if (!json_to_count(size, &shape[(*rank)++]))
            return error_new("a shape holds something that is not a size");
    }
    return NULL;
}
