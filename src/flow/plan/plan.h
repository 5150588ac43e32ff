/* From a recipe's catalogs to mixes: each tensor's fate, decided and checked before a byte is served. */
#pragma once

#include "checkpoint/format/format.h"
#include "flow/recipe/recipe.h"

/* What becomes of one model of the template. */
typedef struct {
    const Model *model;
    const Format *format; /* never an archive */
    bool is_native;
    bool is_one_file;       /* its loader reads no shards */
    bool unties_embeddings; /* its config ties them, but the average does not */
    VEC(Output *) outputs;
} ModelPlan;

typedef struct {
    const Catalog *template; /* after its layout's transform */
    VEC(ModelPlan) models;
    VEC(Output *) outputs;
    const Format *archive; /* to pack the view into, or NULL */
    bool keeps_archive;    /* the template has the members of that archive already */
    bool hide_train_state;
    bool uses_asset_config;
    bool has_adapters;
    bool rescales_adapters;    /* they were joined, and their factors go with a new rank and scale */
    double lora_factors_error; /* under LORA_INSPECT, as a share of the update; otherwise, or if it has none, NaN */
    const char **source_notes; /* for the table: for each source, its LoRA rank and alpha, or NULL */
    Strings warnings;
} Plan;

/* assets may be empty but not NULL. */
MUST_USE Error *plan_make(Arena *arena, Reading *reading, const Recipe *recipe, const Catalog *assets, bool single_file,
                          Plan *plan);

bool assets_supply_tokenizer(const Catalog *assets);
