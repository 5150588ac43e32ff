/* What llama.cpp calls its files, tensors and keys. */
#pragma once

#include "core/base/arena.h"

#define GGUF_EXTENSION ".gguf"

/* Of "STEM-00002-of-00003.gguf". Both are 0 for any other name. */
typedef struct {
    uint64_t number, count;
} NamePart;

NamePart name_part(const char *name);
/* That name for one part of the model whose whole file, or any part, has the given name or path. */
const char *name_of_part(Arena *arena, const char *name, uint64_t number, uint64_t count);
/* The name or path of the first part, if this is a later one; else NULL. */
const char *name_of_first_part(Arena *arena, const char *name);
/* The end of a name that says nothing of its place in a run, as "-Q8_0-00001-of-00002.gguf". NULL unless GGUF. */
const char *gguf_name_ending(const char *name);

/* Whether llama.cpp accepts a tensor of this name, if it has several rows, in a narrower type than float32. */
bool gguf_name_is_matrix(const char *name);
/* Whether a tensor is worked out from the settings, rather than trained. */
bool gguf_name_is_setting(const char *name);

typedef enum {
    GGUF_KEY_COUNTS,  /* where two sources state it */
    GGUF_KEY_MATTERS, /* also where only some do */
    GGUF_KEY_HARMLESS,
    GGUF_KEY_VOCABULARY,
} GgufKeyKind;

GgufKeyKind gguf_key_kind(const char *name);
/* Whether leaving the key out means this value. */
bool gguf_key_is_default(const char *name, const char *value);
