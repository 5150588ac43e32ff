/* The LoRA modules of the sources, lined up. */
#pragma once

#include "flow/decode/adapter.h"
#include "flow/decode/factors.h"
#include "flow/plan/plan_private.h"

typedef VEC(Adapter) Adapters;

struct SourceAdapters {
    Adapters adapters;
    bool is_all_adapters; /* and so of no use without a base model */
    bool is_applied;      /* it was an adapter, and is now the base with that added */
};

/* Replaces each adapter among the sources by the base with that adapter added. */
MUST_USE Error *apply_adapters(Planner *planner, size_t base);
/* What no adapter changes is the base's under every method, and so is copied. */
void spare_unadapted(Planner *planner);

/* One module of the view. */
typedef struct {
    Slot *down, *up, *alpha; /* alpha is NULL unless a source has one */
    const Module **modules;  /* for each source, or NULL */
    const Module *example;   /* the template's if it has one */
    bool is_kept;            /* it is the template's alone */
} Joint;

/* The adapters that make up one model of the view. */
typedef struct {
    Planner *planner;
    size_t model;
    const Adapter **adapters; /* for each source, or NULL */
    VEC(Joint *) joints;      /* but for those that are dropped */
    VEC(Slot *) variant_factors, wholes;
} AdapterSet;

/* Whether the source's factors are part of the result. */
bool joint_takes(const Planner *planner, const Joint *joint, size_t source);
/* Gives a slot a tensor that is already combined, in place of its sources'. */
void slot_settle(Planner *planner, Slot *slot, const Tensor *tensor, DType dtype, const char *how);

/* Refuses adapters that one file or one config cannot describe together. */
void check_joinable(const AdapterSet *set, const Catalog *assets, bool single_file, bool *is_joinable);
/* Makes one adapter whose products are the weighted sum of the sources'. */
MUST_USE Error *join_adapters(const AdapterSet *set, bool shares_down);
/* For LORA_INSPECT: each module's product takes the place of its factors. */
MUST_USE Error *show_products(const AdapterSet *set);
MUST_USE Error *add_factors_error(const AdapterSet *set, FactorsError *error);
