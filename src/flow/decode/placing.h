/* Where each part of an adapter goes in a base model. Only names and shapes are looked at. */
#pragma once

#include "flow/decode/adapter.h"
#include "flow/decode/base_names.h"

#define HEAD_NAME "lm_head.weight"

typedef enum {
    PART_PRODUCT,    /* a module's, added to the tensor */
    PART_WHOLE,      /* stands for the tensor */
    PART_DIFFERENCE, /* added to the tensor */
} PartKind;

typedef enum {
    FIT_GOOD,
    FIT_ABSENT,    /* the base has no such tensor, or several that it might be */
    FIT_NOT_FLOAT, /* the base's tensor is quantised, or integers */
    FIT_OTHER_SHAPE,
    FIT_EITHER_WAY, /* a square weight, which may or may not be stored transposed */
} Fit;

typedef struct {
    PartKind kind;
    const char *name;     /* the module's, or the entry's */
    const Entry *entry;   /* of a product, its up factor */
    const Module *module; /* of a product */
    Fit fit;
    const Model *model; /* the base's, as is the next; NULL if it is absent */
    const Entry *target;
    bool is_transposed;
    bool is_head; /* of a language model, which a base that ties it may not store */
} Placement;
typedef VEC(Placement) Placements;

/* The adapter has no obstacle. */
Placements adapter_place(Arena *arena, const Adapter *adapter, const BaseNames *names);
