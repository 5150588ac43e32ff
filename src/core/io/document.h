/* Settings as a tree of plain values, whether they were written as YAML, as JSON or as a pickle. A value may stand in
 * several places, but never inside itself, and every reader bounds the size and height of the tree, so that a caller
 * may simply recurse. */
#pragma once

#include "core/io/json.h"

#define MAX_DOCUMENT_SIZE 4000000

typedef enum {
    DOCUMENT_NULL,
    DOCUMENT_BOOL,
    DOCUMENT_NUMBER,
    DOCUMENT_STRING,
    DOCUMENT_LIST,
    DOCUMENT_MAP
} DocumentKind;

typedef struct Document Document;

typedef struct {
    const char *key; /* NULL in a list */
    const Document *value;
    uint32_t line; /* of the key or the item */
} DocumentMember;

struct Document {
    DocumentKind kind;
    uint32_t line; /* from 1, and 0 where the source has no lines */
    uint32_t height;
    uint64_t size;    /* the work of walking it: a shared value counts each time, and a long text for several */
    const char *text; /* a string, any YAML scalar as it was written, or the class of a pickled object; else NULL */
    double number;    /* of a boolean too */
    VEC(DocumentMember) members;
};

/* text may be NULL. Neither it nor a member's key is copied. */
Document *document_new(Arena *arena, DocumentKind kind, const char *text);
Document *document_new_number(Arena *arena, DocumentKind kind, double number);
void document_add(Arena *arena, Document *parent, DocumentMember member);

static inline bool document_is(const Document *document, DocumentKind kind) {
    return document && document->kind == kind;
}

static inline bool document_is_scalar(const Document *document) {
    return document && document->kind < DOCUMENT_LIST;
}

/* NULL unless it is a map with that key. It searches. */
const Document *document_get(const Document *map, const char *key);
/* A scalar as it would be typed; NULL for anything else. */
const char *document_text(Arena *arena, const Document *scalar);
/* False unless it is a whole number from 0 to 2^53. */
bool document_to_count(const Document *document, uint64_t *value);

/* The result points into item. NULL for NULL. */
const Document *document_from_json(Arena *arena, const cJSON *item);
/* One YAML document, with aliases and merge keys resolved, and plain scalars typed as OmegaConf types them. Other tags
 * are ignored, and the last of two equal keys holds. An error gives line and column. */
MUST_USE Error *document_parse_yaml(Arena *arena, Span text, const Document **root);
/* For a file of instructions, where nothing may be lost: two equal keys are an error, and so is a NUL in a text. */
MUST_USE Error *document_parse_strict_yaml(Arena *arena, Span text, const Document **root);
/* YAML if the name ends as that does, else JSON. An error names the source. */
MUST_USE Error *document_read(Arena *arena, const Bytes *bytes, const char *name, Reading *reading,
                              const Document **root);
