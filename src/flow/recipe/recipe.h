/* Which sources a view averages, and with what weights. */
#pragma once

#include "core/io/json.h"
#include "flow/recipe/options.h"
#include "flow/recipe/selection.h"

typedef struct {
    Candidate candidate;
    double weight;
    size_t times; /* how often it was given; its weights have been added */
} Ingredient;

typedef struct {
    Options options;
    VEC(Ingredient) ingredients;
    size_t template;
    double divisor;
    bool has_fixed_divisor; /* else each mix is divided by the sum of its own weights */
    Strings warnings;
    const Command *command; /* for refusals; NULL where nothing was typed */
} Recipe;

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
