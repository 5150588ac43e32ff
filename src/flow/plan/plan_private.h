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
    bool is_kept, is_dropped; /* by the options */
} Slot;

typedef struct Refusal Refusal;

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
    Refusal *refusal;    /* NULL while nothing is refused */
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

/* One reason not to average the sources. The plan goes on, so that a single refusal can list them all. */
typedef struct {
    const char *heading;       /* mismatches are grouped by it: "These tensors differ in shape" */
    const Slot *slot;          /* the tensor, if it is about one */
    const char *subject;       /* a setting or a file; NULL for the slot's id */
    const char *const *values; /* for each source, what it has, or NULL. May itself be NULL */
    const char *advice;        /* a sentence, shown once under the group; or NULL */
    /* What settles it. keep and drop need no value where there is a slot. Otherwise NULL means that no option helps. */
    OptionId option;
    const char *value;
} Mismatch;

/* The strings are copied. */
void planner_refuse(Planner *planner, Mismatch mismatch);
/* NULL if nothing was refused. */
MUST_USE Error *planner_refusal(Planner *planner);
/* A pattern for keep or drop that matches only this name. */
const char *pattern_of_name(Arena *arena, const char *name);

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
