#include "avgfs/transform.h"

static Error *check_options(const Options *options) {
    static const OptionId dependents[] = {OPTION_TP, OPTION_PP, OPTION_RELEASE, OPTION_TP_RULE};
    for (size_t i = 0; i < COUNT_OF(dependents); i++)
        if (!options->layout && options_has(options, dependents[i]))
            return error_usage("--%s needs --layout megatron", option_info(dependents[i])->name);
    return NULL;
}

Error *transform_apply(Arena *arena, Reading *reading, const Options *options, const Catalog *assets,
                       const Catalog *source, const Catalog **result, bool *uses_config) {
    (void)arena, (void)reading, (void)assets;
    *result = source;
    *uses_config = false;
    TRY(check_options(options));
    if (options->layout)
        return error_new("%s: --layout %s needs a Megatron-DeepSpeed checkpoint", source->path, options->layout);
    return NULL;
}
