/* Which sources a view averages, and with what weights. */
#pragma once

#include "core/io/json.h"
#include "flow/recipe/methods.h"
#include "flow/recipe/selection.h"

typedef struct {
    Candidate candidate;
    double weight;   /* unless the recipe is plain, only 1 or 0: whether any tensor may take it in */
    size_t times;    /* how often it was given; its weights have been added */
    Gradient stated; /* its weight in a recipe that is not plain */
} Ingredient;

typedef struct {
    Options options;
    VEC(Ingredient) ingredients; /* the sources, and then the base */
    const Method *method;
    MergeRule rule;
    bool has_base;
    bool is_merge; /* it has a base, or a method other than linear */
    bool is_plain; /* one weighted average for all tensors. Otherwise parameters.h gives each its own numbers */
    size_t template;
    double divisor;
    bool has_fixed_divisor; /* else each mix is divided by the sum of its own weights */
    Strings warnings;
    const Command *command; /* for refusals; NULL where nothing was typed */
} Recipe;

static inline size_t recipe_source_count(const Recipe *recipe) {
    return recipe->ingredients.count - recipe->has_base;
}

/* The values in force of an option that describes the method, defaults included; none for any other option. */
Strings recipe_method_option(Arena *arena, const Recipe *recipe, OptionId id);
/* If so, the sources have no stated weights of their own. */
bool recipe_has_alpha_gradient(const Recipe *recipe);

/* The arena holds the chosen sources open. command is NULL where nothing was typed. */
MUST_USE Error *recipe_make(Arena *arena, const Selection *selection, const Options *options, const Command *command,
                            Recipe *recipe);

enum { RECIPE_VERSION = 2 };

bool recipe_file_recognise(const char *path);
MUST_USE Error *recipe_file_parse(Arena *arena, Span text, const char *folder, Search *search, Options *options);
MUST_USE Error *recipe_file_read(Arena *arena, const char *path, Search *search, Options *options);
/* Reads samples of the sources. The text's arena takes scratch memory too. */
MUST_USE Error *recipe_file_write(const Recipe *recipe, const Catalog *assets, Cache *cache, Text *text);
/* Adds the options that make a recipe of an earlier version give what it gave then. */
MUST_USE Error *recipe_migrate(Arena *arena, int version, Options *options);
