/* What a stored recipe left unsaid, in today's options. No other code knows how an earlier release behaved. */
#include "flow/recipe/recipe.h"

static const struct {
    int last_version; /* in which this was the default */
    OptionId id;
    const char *value;
} former_defaults[] = {
    {1, OPTION_LORA, "factors"},
    {1, OPTION_NON_FINITE, "allow"},
    {1, OPTION_BESIDE_ROOT, "keep"},
    {1, OPTION_UNMATCHED, "ignore"},
    /* Naming the template settles settings that differ. */
    {1, OPTION_TEMPLATE, "newest"},
};

Error *recipe_migrate(Arena *arena, int version, Options *options) {
    for (size_t i = 0; i < COUNT_OF(former_defaults); i++)
        if (version <= former_defaults[i].last_version && !options_has(options, former_defaults[i].id))
            TRY(options_set(arena, options, former_defaults[i].id, former_defaults[i].value));
    return NULL;
}
