/* The option slice: a new stack of layers, made of ranges of the sources' own. */
#pragma once

#include "flow/plan/plan_private.h"

/* One layer of the view. */
typedef struct {
    size_t slice;
    int64_t offset; /* from the slice's start */
} NewLayer;

struct Slicing {
    const Slices *slices;
    VEC(NewLayer) layers;
    const Catalog **originals; /* for each source, as is the next */
    size_t *layer_counts;
};

LayerRange slicing_range(const Slicing *slicing, size_t slice, size_t source);
/* The source itself, or, where it takes no part in the slice, the first that does. */
size_t slicing_donor(const Slicing *slicing, size_t slice, size_t source);
/* The number that a layer of the view has in that source. */
size_t slicing_old_number(const Slicing *slicing, NewLayer layer, size_t source);
/* Makes the config.json of the template's new catalog describe the new layers. */
MUST_USE Error *slicing_revise_config(Planner *planner, Catalog *template);
