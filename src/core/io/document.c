#include "core/io/document.h"

#include <math.h>
#include <string.h>

enum { BYTES_PER_VALUE = 64 };

static uint64_t size_of_text(const char *text) {
    return text ? strlen(text) / BYTES_PER_VALUE : 0;
}

Document *document_new(Arena *arena, DocumentKind kind, const char *text) {
    Document *document = NEW(arena, Document);
    *document = (Document){.kind = kind, .size = 1 + size_of_text(text), .text = text};
    return document;
}

Document *document_new_number(Arena *arena, DocumentKind kind, double number) {
    Document *document = document_new(arena, kind, NULL);
    document->number = number;
    return document;
}

void document_add(Arena *arena, Document *parent, DocumentMember member) {
    VEC_PUSH(arena, &parent->members, member);
    parent->size += member.value->size + size_of_text(member.key);
    parent->height = (uint32_t)max_u64(parent->height, member.value->height + 1);
}

const Document *document_get(const Document *map, const char *key) {
    for (size_t i = document_is(map, DOCUMENT_MAP) ? map->members.count : 0; i-- > 0;) {
        if (string_equal(map->members.items[i].key, key))
            return map->members.items[i].value;
    }
    return NULL;
}

const char *document_text(Arena *arena, const Document *scalar) {
    if (!document_is_scalar(scalar))
        return NULL;
    if (scalar->text)
        return scalar->text;
    if (scalar->kind != DOCUMENT_NUMBER)
        return scalar->kind == DOCUMENT_NULL ? "null" : scalar->number != 0 ? "true" : "false";
    if (scalar->number == floor(scalar->number) && fabs(scalar->number) <= 0x1p53)
        return arena_format(arena, "%.0f", scalar->number);
    Text text = {.arena = arena};
    text_double(&text, scalar->number);
    return text_string(&text);
}

bool document_to_count(const Document *document, uint64_t *value) {
    if (!document_is(document, DOCUMENT_NUMBER) || !(document->number >= 0 && document->number <= 0x1p53) ||
        document->number != floor(document->number))
        return false;
    *value = (uint64_t)document->number;
    return true;
}

const Document *document_from_json(Arena *arena, const cJSON *item) {
    if (!item)
        return NULL;
    if (cJSON_IsString(item))
        return document_new(arena, DOCUMENT_STRING, item->valuestring);
    if (cJSON_IsNumber(item))
        return document_new_number(arena, DOCUMENT_NUMBER, item->valuedouble);
    if (cJSON_IsBool(item))
        return document_new_number(arena, DOCUMENT_BOOL, cJSON_IsTrue(item));
    DocumentKind kind = cJSON_IsObject(item) ? DOCUMENT_MAP : cJSON_IsArray(item) ? DOCUMENT_LIST : DOCUMENT_NULL;
    Document *document = document_new(arena, kind, NULL);
    for (const cJSON *child = item->child; child; child = child->next)
        document_add(arena, document, (DocumentMember){child->string, document_from_json(arena, child), 0});
    return document;
}

Error *document_read(Arena *arena, const Bytes *bytes, const char *name, Reading *reading, const Document **root) {
    if (string_matches(name, "*.[yY][aA][mM][lL] *.[yY][mM][lL]")) {
        char *text;
        TRY(bytes_load(arena, bytes, reading, MAX_JSON_BYTES, &text));
        TRY_IN(document_parse_yaml(arena, (Span){text, bytes->size}, root), "%s", bytes->name);
        return NULL;
    }
    const cJSON *json;
    TRY(json_read(arena, bytes, reading, &json, NULL));
    *root = document_from_json(arena, json);
    return NULL;
}
