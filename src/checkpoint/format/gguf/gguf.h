/* GGUF, the format of llama.cpp: a model's weights, settings and vocabulary in one file, or in numbered parts. */
#pragma once

#include "checkpoint/format/format.h"
#include "core/base/map.h"
#include "core/io/document.h"

extern const Format gguf_format;

/* A key stays in its file, since a vocabulary takes megabytes. */
typedef struct {
    const char *name;
    uint64_t start, value_start, end; /* the value starts with its type */
    uint64_t hash;                    /* of the value's bytes */
} GgufKey;

/* The detail of a WeightFile. Only the first part has the model's keys. */
typedef struct {
    const Bytes *bytes;
    VEC(GgufKey) keys;
    Map keys_by_name;
    uint64_t alignment;
    uint64_t part, part_count, tensor_total; /* as its keys state them, else 0 */
} GgufFile;

MUST_USE Error *gguf_key_value(Arena *arena, Reading *reading, const GgufFile *file, const GgufKey *key,
                               const Document **value);
