/* A document from libyaml's events. libyaml's own loader bounds neither nesting nor aliases, and allows cycles. */
#include "core/base/map.h"
#include "core/io/document.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

typedef struct {
    Arena *arena, *scratch;
    yaml_parser_t parser;
    yaml_event_t event;
    Map anchors;
    uint64_t size;
    bool is_strict;
} Reader;

typedef VEC(DocumentMember) Members;

static void close_reader(void *context) {
    Reader *reader = context;
    yaml_event_delete(&reader->event);
    yaml_parser_delete(&reader->parser);
}

MAKES_ERROR static Error *refuse_at(yaml_mark_t mark, const char *problem) {
    return error_new("not valid YAML at line %zu, column %zu: %s", mark.line + 1, mark.column + 1, problem);
}

static Error *advance(Reader *reader) {
    yaml_parser_t *parser = &reader->parser;
    yaml_event_delete(&reader->event);
    if (yaml_parser_parse(parser, &reader->event))
        return NULL;
    if (!parser->problem)
        return error_no_memory();
    if (parser->error == YAML_READER_ERROR)
        return error_new("not valid YAML at byte %zu: %s", parser->problem_offset, parser->problem);
    return refuse_at(parser->problem_mark, parser->problem);
}

static bool is_one_of(const char *text, const char *words) {
    return strlen(text) <= strlen("false") && string_matches(text, words);
}

static bool to_number(Arena *scratch, const char *text, double *number) {
    const char *digits = text + (*text == '+' || *text == '-');
    if (is_one_of(digits, ".inf .Inf .INF .nan .NaN .NAN")) {
        *number = (digits[1] | 0x20) == 'n' ? NAN : *text == '-' ? -INFINITY : INFINITY;
        return true;
    }
    if (!strspn(digits, "0123456789."))
        return false;
    char *plain = arena_string(scratch, text), *end = plain;
    for (const char *at = text; *at; at++)
        if (*at != '_')
            *end++ = *at;
    *end = '\0';
    bool is_octal = *digits == '0' && !digits[strspn(digits, "01234567_")];
    *number = is_octal ? (double)strtoll(plain, &end, 8) : strtod(plain, &end);
    return end != plain && !*end;
}

static Document *read_scalar(const Reader *reader) {
    const yaml_event_t *event = &reader->event;
    const char *text = arena_string(reader->arena, (const char *)event->data.scalar.value);
    const char *tag = (const char *)event->data.scalar.tag;
    Document *scalar = document_new(reader->arena, DOCUMENT_STRING, text);
    bool is_typed = tag && string_matches(tag, YAML_INT_TAG " " YAML_FLOAT_TAG " " YAML_BOOL_TAG " " YAML_NULL_TAG);
    if (!is_typed && (tag || event->data.scalar.style != YAML_PLAIN_SCALAR_STYLE))
        return scalar;
    bool is_true = is_one_of(text, "[tT]rue TRUE [yY]es YES [oO]n ON");
    if (!*text || is_one_of(text, "~ [nN]ull NULL")) {
        scalar->kind = DOCUMENT_NULL;
    } else if (is_true || is_one_of(text, "[fF]alse FALSE [nN]o NO [oO]ff OFF")) {
        scalar->kind = DOCUMENT_BOOL;
        scalar->number = is_true;
    } else if (to_number(reader->scratch, text, &scalar->number)) {
        scalar->kind = DOCUMENT_NUMBER;
    }
    return scalar;
}

static Error *read_value(Reader *reader, unsigned depth, const Document **value);

static Error *read_list(Reader *reader, unsigned depth, Document *list) {
    for (;;) {
        TRY(advance(reader));
        if (reader->event.type == YAML_SEQUENCE_END_EVENT)
            return NULL;
        DocumentMember item = {.line = (uint32_t)reader->event.start_mark.line + 1};
        TRY(read_value(reader, depth + 1, &item.value));
        document_add(reader->arena, list, item);
    }
}

/* The value of "<<" is a map or a list of them. */
static bool take_merged(Arena *scratch, const Document *value, bool may_be_list, Members *merged) {
    bool is_valid = value->kind == DOCUMENT_MAP || (value->kind == DOCUMENT_LIST && may_be_list);
    FOR_EACH (member, value->members) {
        if (value->kind == DOCUMENT_MAP)
            VEC_PUSH(scratch, merged, *member);
        else
            is_valid = is_valid && take_merged(scratch, member->value, false, merged);
    }
    return is_valid;
}

/* Of equal keys the map's own last holds, and else the first that was merged. */
static void fill_map(const Reader *reader, const Members *own, const Members *merged, Document *map) {
    Map winners = {0};
    FOR_EACH (member, *own)
        map_put(reader->scratch, &winners, member->key, member);
    FOR_EACH (member, *merged) {
        if (map_get(&winners, member->key))
            continue;
        map_put(reader->scratch, &winners, member->key, member);
        document_add(reader->arena, map, *member);
    }
    FOR_EACH (member, *own) {
        if (map_get(&winners, member->key) == member)
            document_add(reader->arena, map, *member);
    }
}

static Error *read_map(Reader *reader, unsigned depth, Document *map) {
    Members own = {0}, merged = {0};
    Map seen = {0};
    TRY(advance(reader));
    while (reader->event.type != YAML_MAPPING_END_EVENT) {
        yaml_mark_t mark = reader->event.start_mark;
        bool is_plain = reader->event.type == YAML_SCALAR_EVENT && reader->event.data.scalar.plain_implicit;
        const Document *key = NULL, *value = NULL;
        TRY(read_value(reader, depth + 1, &key));
        if (!document_is_scalar(key))
            return refuse_at(mark, "a key is a list or a map");
        const Document *earlier = reader->is_strict ? map_put(reader->scratch, &seen, key->text, key) : NULL;
        if (earlier)
            return error_new("line %zu: the key \"%s\" is given twice, first on line %u", mark.line + 1, key->text,
                             earlier->line);
        TRY(advance(reader));
        TRY(read_value(reader, depth + 1, &value));
        if (!is_plain || !string_equal(key->text, "<<"))
            VEC_PUSH(reader->scratch, &own, (DocumentMember){key->text, value, (uint32_t)mark.line + 1});
        else if (!take_merged(reader->scratch, value, true, &merged))
            return refuse_at(mark, "only maps can be merged");
        TRY(advance(reader));
    }
    fill_map(reader, &own, &merged, map);
    return NULL;
}

static Error *charge(Reader *reader, unsigned depth, const Document *value) {
    reader->size += value->size;
    if (reader->size > MAX_DOCUMENT_SIZE)
        return refuse_at(reader->event.start_mark, "with its aliases, it passes the limit of 4,000,000 values");
    if (depth + value->height > MAX_NESTING)
        return refuse_at(reader->event.start_mark, "it nests deeper than the limit of 1,000");
    return NULL;
}

/* Starts at the value's first event, and ends at its last. An anchor is noted only then, so there are no cycles. */
static Error *read_value(Reader *reader, unsigned depth, const Document **value) {
    const yaml_event_t *event = &reader->event;
    if (event->type == YAML_ALIAS_EVENT) {
        *value = map_get(&reader->anchors, (const char *)event->data.alias.anchor);
        return *value ? charge(reader, depth, *value)
                      : refuse_at(event->start_mark, "an alias names no value that ends before it");
    }
    bool is_scalar = event->type == YAML_SCALAR_EVENT, is_list = event->type == YAML_SEQUENCE_START_EVENT;
    const yaml_char_t *name = is_scalar ? event->data.scalar.anchor
                              : is_list ? event->data.sequence_start.anchor
                                        : event->data.mapping_start.anchor;
    const char *anchor = name ? arena_string(reader->scratch, (const char *)name) : NULL;
    Document *made =
        is_scalar ? read_scalar(reader) : document_new(reader->arena, is_list ? DOCUMENT_LIST : DOCUMENT_MAP, NULL);
    made->line = (uint32_t)event->start_mark.line + 1;
    *value = made;
    if (is_scalar && reader->is_strict && strlen(made->text) != event->data.scalar.length)
        return refuse_at(event->start_mark, "a text holds a NUL");
    TRY(charge(reader, depth, made));
    if (!is_scalar)
        TRY(is_list ? read_list(reader, depth, made) : read_map(reader, depth, made));
    if (anchor)
        map_put(reader->scratch, &reader->anchors, anchor, made);
    return NULL;
}

static Error *parse(Arena *arena, Span text, bool is_strict, const Document **root) {
    AUTO(arena) Arena *scratch = arena_new();
    Reader *reader = NEW(scratch, Reader);
    *reader = (Reader){.arena = arena, .scratch = scratch, .is_strict = is_strict};
    arena_defer(scratch, close_reader, reader);
    if (!yaml_parser_initialize(&reader->parser))
        return error_no_memory();
    yaml_parser_set_input_string(&reader->parser, (const unsigned char *)text.start, text.length);
    TRY(advance(reader));
    TRY(advance(reader));
    *root = document_new(arena, DOCUMENT_NULL, "");
    if (reader->event.type == YAML_STREAM_END_EVENT)
        return NULL;
    TRY(advance(reader));
    TRY(read_value(reader, 0, root));
    TRY(advance(reader));
    TRY(advance(reader));
    return reader->event.type == YAML_STREAM_END_EVENT
               ? NULL
               : refuse_at(reader->event.start_mark, "a second document starts");
}

Error *document_parse_yaml(Arena *arena, Span text, const Document **root) {
    return parse(arena, text, false, root);
}

Error *document_parse_strict_yaml(Arena *arena, Span text, const Document **root) {
    return parse(arena, text, true, root);
}
