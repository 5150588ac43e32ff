/* The steps of making a plan: expose each catalog's tensors, pair them by id, then decide each one's fate. */
#pragma once

#include "flow/plan/plan.h"

/* A tensor as the options show it. */
typedef struct {
    const char *id;
    const char *name; /* the end of id */
    const char *root; /* NULL unless a weight */
    const char *qualifier;
    const Entry *entry;
    size_t model;
    Role role;
    bool in_first_root;
} Exposed;
typedef VEC(Exposed) Exposure;

/* One tensor of the view, and its entry in each source that has it. */
typedef struct {
    Exposed exposed;
    const Entry **entries;
    bool is_added;
} Slot;

typedef struct {
    Arena *arena, *scratch;
    Reading *reading;
    const Recipe *recipe;
    const Options *options;
    Plan *plan;
    size_t source_count;
    const Catalog **catalogs;
    bool is_blend; /* false if the view is one source as it stands, which even quantised weights survive */
    VEC(Slot *) slots;
    Map weights_by_id;
    uint64_t compared_bytes;
    Error *read_failure; /* of a config that was only being consulted */
} Planner;

static inline const char *planner_label(const Planner *planner, size_t source) {
    return planner->recipe->ingredients.items[source].candidate.label;
}

static inline double planner_weight(const Planner *planner, size_t source) {
    return planner->recipe->ingredients.items[source].weight;
}

#define WARN(planner, ...) \
    VEC_PUSH((planner)->arena, &(planner)->plan->warnings, arena_format((planner)->arena, __VA_ARGS__))

/* Ids go to id_arena. *has_root says whether a root option, if any, matched. */
MUST_USE Error *expose(Arena *arena, Arena *id_arena, const Catalog *catalog, const Options *options,
                       Exposure *exposure, bool *has_root);
MUST_USE Error *pair_sources(Planner *planner);
MUST_USE Error *decide_fates(Planner *planner);
MUST_USE Error *decide_integers(Planner *planner, const Slot *slot, MixOp *op, const char **reason);
MUST_USE Error *check_integer_mix(Planner *planner, const Mix *mix);
/* Codes and their scales must be kept together, or not be there. */
MUST_USE Error *check_quantisation(Planner *planner);

/* Refuses sources whose tokenizers or LoRA scaling differ, and warns of other differences in their configs. */
MUST_USE Error *check_companions(Planner *planner, const Catalog *assets);

typedef struct {
    bool ties_embeddings, unties_embeddings, is_quantised;
} ModelConfig;
/* What the config.json of a folder says; nothing if it has none. */
ModelConfig read_model_config(Planner *planner, size_t source, const char *folder);

/* Starts a refusal, to which the caller adds lines; and ends one with the usual way out. */
MAKES_ERROR Error *refuse_tensor(const Slot *slot, const char *why);
MAKES_ERROR Error *hint_keep(Planner *planner, const Slot *slot, Error *error);
