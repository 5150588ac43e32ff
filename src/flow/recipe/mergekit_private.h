/* A mergekit file between its two steps: mergekit_models.c reads who takes part, mergekit_parameters.c how much. */
#pragma once

#include "core/io/document.h"
#include "flow/recipe/mergekit.h"

#define REFUSE_LINE(line, format, ...) error_new("line %u: " format, (unsigned)(line), ##__VA_ARGS__)

/* A model's part in one slice. */
typedef struct {
    const char *model;
    uint32_t line;
    LayerRange layers;
    const Document *parameters; /* a map, or NULL; as are the others of this name */
} Share;

typedef struct {
    uint32_t line;
    VEC(Share) shares;
    const Document *parameters;
} Slice;

typedef struct {
    Arena *arena;
    const Document *root, *parameters;
    const char *method;  /* as mergekit spells it */
    VEC(Slice) slices;   /* a list of models is one slice, without layers */
    Strings sources;     /* in recipe order */
    const char *base;    /* base_model, or NULL */
    bool subtracts_base; /* otherwise it is one of the sources */
    Options *options;
    Strings *warnings;
} MergeFile;

/* A key with an empty value counts as absent, and gives NULL. */
const DocumentMember *mergekit_member(const Document *map, const char *key);
/* known holds the keys, separated by spaces. */
MUST_USE Error *mergekit_check_keys(const Document *map, uint32_t line, const char *what, const char *known);
MUST_USE Error *mergekit_model_name(Arena *arena, const DocumentMember *member, const char **name);
/* NULL if the model has no part in the slice. */
const Share *mergekit_share(const Slice *slice, const char *model);

bool mergekit_is_parameter(const char *name);

MUST_USE Error *mergekit_read_models(MergeFile *file);
MUST_USE Error *mergekit_set_parameters(MergeFile *file);
