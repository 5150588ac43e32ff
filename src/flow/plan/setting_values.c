/* The value of a setting, whichever way a library spelled it. */
#include "flow/plan/settings_private.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SHOWN_BYTES = 60 };

/* A list of one, a token with its flags, and a square all stand for a scalar. */
static const Document *unwrap(const Document *document, unsigned traits) {
    const Document *content = document_get(document, "content");
    if (content)
        return content;
    if (!document->members.count || !(traits & (SETTING_UNORDERED | SETTING_SIDES)))
        return document;
    const Document *first = document->members.items[0].value;
    FOR_EACH (member, document->members) {
        if (member->value->kind != DOCUMENT_NUMBER || member->value->number != first->number)
            return document;
    }
    return first;
}

/* Safetensors metadata and command lines hold numbers as text. */
static bool to_number(const Document *scalar, double *number) {
    *number = scalar->number;
    if (scalar->kind != DOCUMENT_STRING)
        return scalar->kind == DOCUMENT_NUMBER;
    char *end;
    *number = strtod(scalar->text, &end);
    bool is_number = end != scalar->text && isfinite(*number);
    if (is_number && string_equal(end, "k"))
        *number *= 1000;
    return is_number && (!*end || string_equal(end, "k"));
}

static bool is_path(const char *text) {
    return strpbrk(text, "/:") && string_matches(text, "/?* ./* ../* ~/* nemo:* *://*");
}

static const char *usual_text(Arena *arena, const Document *scalar, unsigned traits) {
    double number;
    if (to_number(scalar, &number)) {
        /* A value may have passed through float32. */
        return number == floor(number) && fabs(number) <= 0x1p53 ? arena_format(arena, "%.0f", number)
                                                                 : arena_format(arena, "%.7g", number);
    }
    if (scalar->kind != DOCUMENT_STRING)
        return scalar->kind == DOCUMENT_NULL ? "null" : scalar->number != 0 ? "true" : "false";
    if (traits & SETTING_LABELS)
        return scalar->text;
    const char *dot = traits & SETTING_CLASS ? strrchr(scalar->text, '.') : NULL;
    return is_path(scalar->text) ? "a path" : setting_value(dot ? dot + 1 : scalar->text);
}

static uint64_t hash_text(const char *text) {
    return hash_bytes(text, strlen(text));
}

static uint64_t hash_value(Arena *arena, const Document *document, unsigned traits) {
    if (document_is_scalar(document)) {
        const char *text = usual_text(arena, document, traits);
        bool is_empty = !*text || (strlen(text) <= strlen("false") && string_matches(text, "null None [fF]alse"));
        return is_empty ? 0 : hash_text(string_equal(text, "True") ? "true" : text);
    }
    /* Of an object, such as an activation, the class says what it is, and the attributes are its state. */
    if (document->text && (traits & SETTING_MATTERS))
        return hash_text(document->text);
    uint64_t hash = 0;
    FOR_EACH (member, document->members) {
        uint64_t item = hash_value(arena, member->value, traits);
        if (member->key)
            hash += item ? hash_pair(hash_text(member->key), item) : 0;
        else
            hash = traits & SETTING_UNORDERED ? hash + hash_pair(1, item) : hash_pair(hash, item);
    }
    return hash;
}

static void show(Text *text, const Document *document, unsigned traits) {
    if (document_is_scalar(document) || (document->text && (traits & SETTING_MATTERS))) {
        const char *word = document_is_scalar(document) ? usual_text(text->arena, document, traits) : document->text;
        text_format(text, "%.*s", SHOWN_BYTES, *word ? word : "\"\"");
        return;
    }
    text_add(text, document->kind == DOCUMENT_MAP ? "{" : "[");
    FOR_EACH (member, document->members) {
        text_add(text, member == document->members.items ? "" : ", ");
        if (text->length > SHOWN_BYTES) {
            text_add(text, "...");
            break;
        }
        if (member->key)
            text_format(text, "%.*s: ", SHOWN_BYTES, member->key);
        show(text, member->value, traits);
    }
    text_add(text, document->kind == DOCUMENT_MAP ? "}" : "]");
}

Value value_of(Arena *arena, const Document *document, unsigned traits) {
    document = unwrap(document, traits);
    Text shown = {.arena = arena};
    show(&shown, document, traits);
    Value value = {hash_value(arena, document, traits), text_string(&shown)};
    /* Two long values may start alike. */
    if (shown.length >= SHOWN_BYTES)
        value.shown = arena_format(arena, "%s (hash %04x)", value.shown, (unsigned)(value.hash & 0xffff));
    return value;
}
