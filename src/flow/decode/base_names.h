/* Finding the tensor of a base model that a name in an adapter means. Loaders rename a model's tensors, and kohya's
 * files have "_" for ".", so the two names are seldom equal. */
#pragma once

#include "checkpoint/format/catalog.h"

typedef struct BaseNames BaseNames;

typedef struct {
    const Model *model;
    const Entry *entry;
} BasePlace;

const BaseNames *base_names_new(Arena *arena, const Catalog *base);
/* name is a tensor's, without PEFT_PREFIX. component is the part of a pipeline that it is in, or NULL. Gives NULL where
 * the base has no such tensor, or several that it might be. */
const BasePlace *base_names_find(const BaseNames *names, const char *component, const char *name);
