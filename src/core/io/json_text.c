/* JSON as text: finding members without parsing them, editing one, and writing. */
#include "core/io/json.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    const char *at, *end;
} Cursor;

static bool is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

/* The next byte that is not space, or NUL at the end. */
static char peek(Cursor *cursor) {
    while (cursor->at < cursor->end && is_space(*cursor->at))
        cursor->at++;
    return (char)(cursor->at < cursor->end ? *cursor->at : 0);
}

static bool take(Cursor *cursor, char byte) {
    if (peek(cursor) != byte)
        return false;
    cursor->at++;
    return true;
}

static bool skip_string(Cursor *cursor) {
    for (const char *at = cursor->at + 1; at < cursor->end; at++) {
        if (*at == '"') {
            cursor->at = at + 1;
            return true;
        }
        at += *at == '\\' && at + 1 < cursor->end;
    }
    return false;
}

/* Finds where a value ends; whoever parses it checks the rest. */
static bool skip_value(Cursor *cursor) {
    const char *start = cursor->at;
    size_t depth = 0;
    while (cursor->at < cursor->end) {
        char byte = *cursor->at;
        bool closes = byte == '}' || byte == ']';
        if (depth == 0 && (closes || byte == ',' || is_space(byte)))
            break;
        if (byte != '"')
            cursor->at++;
        else if (!skip_string(cursor))
            return false;
        depth += byte == '{' || byte == '[';
        depth -= closes;
    }
    return depth == 0 && cursor->at != start;
}

static Error *decode_key(Arena *arena, Span quoted, const char **key) {
    bool has_nul = memchr(quoted.start, '\0', quoted.length);
    if (!has_nul && !memchr(quoted.start, '\\', quoted.length)) {
        *key = arena_substring(arena, quoted.start + 1, quoted.length - 2);
        return NULL;
    }
    for (size_t i = 0; i + 6 < quoted.length; i += quoted.start[i] == '\\' ? 2 : 1)
        has_nul |= !memcmp(quoted.start + i, "\\u0000", 6);
    if (has_nul)
        return error_new("the name %.*s holds a NUL character", (int)min_u64(quoted.length, 200), quoted.start);
    AUTO(arena) Arena *scratch = arena_new();
    const cJSON *string;
    TRY(json_parse(scratch, quoted, &string));
    *key = arena_string(arena, string->valuestring);
    return NULL;
}

/* What may stand before the brace is for cJSON to say, so it is shown that with a short value. */
static Error *enter_object(Span object, Cursor *cursor) {
    const char *brace = object.length ? memchr(object.start, '{', object.length) : NULL;
    if (!brace)
        return json_syntax_error(object, object.start);
    *cursor = (Cursor){brace + 1, object.start + object.length};
    if (brace == object.start)
        return NULL;
    AUTO(arena) Arena *scratch = arena_new();
    Text lead = {.arena = scratch};
    text_append(&lead, object.start, (size_t)(brace - object.start));
    text_add(&lead, "{}");
    const cJSON *empty;
    return json_parse(scratch, (Span){lead.data, lead.length}, &empty);
}

Error *json_each_member(Arena *arena, Span object, JsonMemberVisitor visit, void *context) {
    Cursor cursor = {0};
    TRY(enter_object(object, &cursor));
    for (bool is_first = true; !take(&cursor, '}'); is_first = false) {
        if ((!is_first && !take(&cursor, ',')) || peek(&cursor) != '"')
            return json_syntax_error(object, cursor.at);
        Span quoted = {cursor.at, 0};
        if (!skip_string(&cursor))
            return json_syntax_error(object, cursor.at);
        quoted.length = (size_t)(cursor.at - quoted.start);
        if (!take(&cursor, ':') || !peek(&cursor))
            return json_syntax_error(object, cursor.at);
        const char *start = cursor.at, *key = NULL;
        if (!skip_value(&cursor))
            return json_syntax_error(object, cursor.at);
        TRY(decode_key(arena, quoted, &key));
        TRY(visit(context, key, (Span){start, (size_t)(cursor.at - start)}));
    }
    peek(&cursor);
    return cursor.at == cursor.end ? NULL : json_syntax_error(object, cursor.at);
}

typedef struct {
    const char *key;
    Span found, last;
} Search;

static Error *note_member(void *context, const char *key, Span value) {
    Search *search = context;
    search->last = value;
    if (string_equal(key, search->key))
        search->found = value;
    return NULL;
}

Error *json_find_member(Arena *arena, Span object, const char *key, Span *value) {
    Search search = {.key = key};
    TRY(json_each_member(arena, object, note_member, &search));
    *value = search.found;
    return NULL;
}

Error *json_set_member(Arena *arena, Span object, const char *key, const char *value, Span *edited) {
    Search search = {.key = key};
    TRY(json_each_member(arena, object, note_member, &search));
    Span place = search.found;
    if (!place.start && search.last.start)
        place.start = search.last.start + search.last.length;
    else if (!place.start)
        place.start = (const char *)memchr(object.start, '{', object.length) + 1;
    Text text = {.arena = arena};
    text_append(&text, object.start, (size_t)(place.start - object.start));
    if (!search.found.start) {
        text_add(&text, search.last.start ? ",\n  " : "\n  ");
        json_quote(&text, key);
        text_add(&text, ": ");
    }
    text_add(&text, value);
    const char *rest = place.start + place.length;
    text_append(&text, rest, (size_t)(object.start + object.length - rest));
    *edited = (Span){text.data, text.length};
    return NULL;
}

typedef struct {
    const char *key;
    const char *copied; /* how far the object has been dealt with */
    Text text;
    bool has_member, drops_comma;
} Removal;

/* A member's text runs from the end of the one before it, so it starts with their comma. */
static Error *copy_other_member(void *context, const char *key, Span value) {
    Removal *removal = context;
    const char *start = removal->copied;
    removal->copied = value.start + value.length;
    if (string_equal(key, removal->key)) {
        removal->drops_comma = !removal->has_member;
        return NULL;
    }
    if (removal->drops_comma)
        start = (const char *)memchr(start, ',', (size_t)(value.start - start)) + 1;
    text_append(&removal->text, start, (size_t)(removal->copied - start));
    removal->has_member = true;
    removal->drops_comma = false;
    return NULL;
}

Error *json_remove_member(Arena *arena, Span object, const char *key, Span *edited) {
    const char *brace = memchr(object.start, '{', object.length);
    Removal removal = {.key = key, .copied = brace ? brace + 1 : object.start, .text = {.arena = arena}};
    text_append(&removal.text, object.start, (size_t)(removal.copied - object.start));
    TRY(json_each_member(arena, object, copy_other_member, &removal));
    text_append(&removal.text, removal.copied, (size_t)(object.start + object.length - removal.copied));
    *edited = (Span){removal.text.data, removal.text.length};
    return NULL;
}

static void quote(Text *text, const char *string, bool keeps_bytes) {
    text_add(text, "\"");
    while (*string) {
        const char *start = string;
        for (size_t length; *string != '"' && *string != '\\' && (length = utf8_printable(string));)
            string += length;
        text_append(text, start, (size_t)(string - start));
        if (!*string)
            break;
        uint32_t code;
        size_t length = utf8_decode(string, &code);
        if (*string == '"' || *string == '\\')
            text_format(text, "\\%c", *string);
        else
            text_format(text, "\\u%04x", length ? code : keeps_bytes ? 0xdc00U | (unsigned char)*string : 0xfffd);
        string += length ? length : 1;
    }
    text_add(text, "\"");
}

void json_quote(Text *text, const char *string) {
    quote(text, string, false);
}

void json_quote_path(Text *text, const char *path) {
    quote(text, path, true);
}

void json_add_shape(Text *text, const uint64_t *shape, unsigned rank) {
    text_add(text, "[");
    for (unsigned axis = 0; axis < rank; axis++)
        text_format(text, "%s%" PRIu64, axis ? "," : "", shape[axis]);
    text_add(text, "]");
}

Text *json_edit_replace(JsonEdit *edit, Span value) {
    size_t before = (size_t)(value.start - edit->rest.start);
    text_append(&edit->text, edit->rest.start, before);
    edit->rest = (Span){value.start + value.length, edit->rest.length - before - value.length};
    return &edit->text;
}

Span json_edit_finish(JsonEdit *edit) {
    text_append(&edit->text, edit->rest.start, edit->rest.length);
    return (Span){edit->text.data, edit->text.length};
}
