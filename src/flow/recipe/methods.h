/* The merge methods, and the options that each uses. avgfs-methods(7) describes them. */
#pragma once

#include "core/tensor/merge.h"
#include "flow/recipe/options.h"

typedef enum { BASE_NONE, BASE_OPTIONAL, BASE_NEEDED } BaseUse;

typedef struct {
    const char *name;
    BaseUse base;
    MergeRule rule; /* with its defaults */
} Method;

/* As the option spells them. */
#define METHOD_NAMES                                                                                               \
    "linear|slerp|nuslerp|multislerp|karcher|model-stock|task-arithmetic|ties|dare-linear|dare-ties|della-linear|" \
    "della|breadcrumbs|breadcrumbs-ties|sce"

const Method *method_of(const Options *options);
bool method_is_linear(const Method *method);
/* True also of every option that has nothing to do with methods, and of base. */
bool method_uses(const Method *method, OptionId id);
/* The method's rule, with normalize and rescale as the options say. */
MergeRule method_rule(const Options *options);
/* Refuses an option that the method does not use, and the lack of a base that it needs. */
MUST_USE Error *method_check_options(const Options *options);
/* Whether an option of base is left behind when overrides choose another method. */
bool method_leaves_behind(const Options *base, const Options *overrides, OptionId id);
