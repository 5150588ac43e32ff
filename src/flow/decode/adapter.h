/* The LoRA factors in one model of a checkpoint, and their scales. */
#pragma once

#include "checkpoint/format/catalog.h"
#include "checkpoint/naming/adapters.h"
#include "flow/decode/peft_config.h"

/* It adds scale * up * down to one weight. */
typedef struct {
    const char *name;   /* as the file has it */
    const char *prefix; /* of its keys in a config */
    const char *target; /* what the config calls it */
    const Entry *down, *up;
    const Entry *alpha_entry; /* or NULL */
    FactorSpelling spelling;
    uint64_t rank;
    double alpha, scale;
    bool is_transposed; /* as the file says */
    bool is_product;    /* the factors are float matrices of one rank */
} Module;

typedef enum {
    ADAPTER_NONE,
    ADAPTER_PEFT,     /* beside adapter_config.json */
    ADAPTER_FILE,     /* by kohya's or diffusers' rules, under which the file tells its own scales */
    ADAPTER_INTERNAL, /* factors as a trainer holds them, whose scale is in its code */
} AdapterKind;

typedef VEC(const Entry *) Entries;

typedef struct {
    AdapterKind kind;
    const Catalog *catalog;
    const Model *model;
    VEC(Module) modules;
    Entries variant_factors;  /* others that the model does not depend on linearly */
    Entries wholes;           /* all else */
    const char *obstacle;     /* why the products are not all that it does, or cannot be had: "it has use_dora" */
    const PeftConfig *config; /* of ADAPTER_PEFT */
    const cJSON *metadata;    /* the config in a diffusers file, or NULL */
} Adapter;

/* The PEFT_CONFIG that goes with the model, or NULL. */
const SideFile *adapter_config_file(Arena *arena, const Catalog *catalog, const Model *model);
/* Reads its config and its alphas. */
MUST_USE Error *adapter_read(Arena *arena, Reading *reading, const Catalog *catalog, const Model *model,
                             Adapter *adapter);
/* For the table: "LoRA rank 8, alpha 16". NULL without modules. */
const char *adapter_describe(Arena *arena, const Adapter *adapter);

typedef struct {
    const Module *module; /* any source's */
    uint64_t rank;
} NewRank;

/* Makes the config or metadata of the adapter, which is that model of a revised catalog, give these modules their
 * ranks and a scale of 1. */
MUST_USE Error *adapter_rewrite(const Adapter *adapter, Reading *reading, const NewRank *ranks, size_t count,
                                bool sets_targets, Catalog *copy, size_t position);
