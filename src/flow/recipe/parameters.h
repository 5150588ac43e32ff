/* The numbers that may differ from tensor to tensor: by pattern, and along a gradient over the layers. */
#pragma once

#include "flow/recipe/recipe.h"

/* Where one tensor lies. */
typedef struct {
    const char *id;
    double depth; /* from 0 in the first layer, of the model or its slice, to 1 in the last; 0 outside the layers */
    size_t slice;
    const char **source_ids; /* in a sliced model, its id in each source, or NULL where that takes no part */
} TensorPlace;

/* What one tensor gets. */
typedef struct {
    MergeTerm *terms; /* for each ingredient. A base that the method uses has weight 1 */
    double scale;
} TensorParameters;

/* For each pattern of each parameter, whether a tensor has matched it. */
typedef struct {
    bool *matched[PARAMETER_COUNT];
} PatternUses;

/* The option that gives a parameter for all tensors, and the one that gives it by pattern; or OPTION_COUNT. */
OptionId parameter_option(ParameterId id);
OptionId parameter_pattern_option(ParameterId id);
/* As it would be typed. NULL for the weights and alpha, which have none. */
const char *parameter_default(ParameterId id);
void gradient_write(Text *text, const Gradient *gradient);

bool parameters_have_gradient(const Options *options);
/* Whether every tensor gets the same. */
bool parameters_are_uniform(const Options *options);
/* Whether some list gives each source its own value, other than the list of weights. */
bool parameters_depend_on_order(const Options *options);
MUST_USE Error *parameters_check_counts(const Options *options, size_t source_count);

PatternUses pattern_uses_new(Arena *arena, const Options *options);
MUST_USE Error *parameters_resolve(Arena *arena, const Recipe *recipe, TensorPlace place, PatternUses *uses,
                                   TensorParameters *parameters);
