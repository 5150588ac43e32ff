/* The steps of making a plan: expose each catalog's tensors, pair them by id, then decide each one's fate. */
#pragma once

#include "flow/plan/plan.h"
#include "flow/recipe/parameters.h"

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
    bool is_beside_root;      /* a weight, though it lies outside every root */
    bool is_omitted;          /* the template's loader makes it from the tensor that it is tied to */
    bool is_refused;
    const char *copy_reason;     /* if set, it is the template's although it could be averaged */
    const char *combined;        /* if set, how its entry was made of the sources' already */
    TensorParameters parameters; /* of a weight, unless the recipe is plain */
} Slot;

typedef struct Refusal Refusal;
typedef struct SourceAdapters SourceAdapters;
typedef struct Slicing Slicing;

typedef struct {
    Arena *arena, *scratch;
    Reading *reading;
    const Recipe *recipe;
    const Options *options;
    Plan *plan;
    size_t source_count;
    const Catalog **catalogs;
    bool is_blend;            /* false if the view is one source as it stands, which even quantised weights survive */
    SourceAdapters *adapters; /* for each source */
    const Slicing *slicing;   /* NULL without the option slice */
    VEC(Slot *) slots;
    Map weights_by_id;
    uint64_t compared_bytes;
    bool *keep_used, *drop_used; /* for each pattern */
    struct {
        bool is_surveyed, has_other_widths;
        size_t reshaped; /* tensors of another shape, but for added tokens */
    } shapes;
    Refusal *refusal;    /* NULL while nothing is refused */
    Error *read_failure; /* of a config that was only being consulted */
} Planner;

static inline const char *planner_label(const Planner *planner, size_t source) {
    return planner->recipe->ingredients.items[source].candidate.label;
}

static inline double planner_weight(const Planner *planner, size_t source) {
    return planner->recipe->ingredients.items[source].weight;
}

static inline double slot_weight(const Planner *planner, const Slot *slot, size_t source) {
    return slot->parameters.terms ? slot->parameters.terms[source].weight : planner_weight(planner, source);
}

static inline bool slot_is_complete(const Planner *planner, const Slot *slot) {
    for (size_t source = 0; source < planner->source_count; source++) {
        if (!slot->entries[source])
            return false;
    }
    return true;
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

/* One that is settled by taking the tensor from the template, or by leaving it out if the template lacks it. */
Mismatch mismatch_to_spare(const Slot *slot, const char *heading, const char *advice);
/* The strings are copied. */
void planner_refuse(Planner *planner, Mismatch mismatch);
/* NULL if nothing was refused. */
MUST_USE Error *planner_refusal(Planner *planner);
/* A pattern for keep or drop that matches only this name. */
const char *pattern_of_name(Arena *arena, const char *name);

/* Ids go to id_arena. *has_root says whether a root option, if any, matched. */
MUST_USE Error *expose(Arena *arena, Arena *id_arena, const Catalog *catalog, const Options *options,
                       Exposure *exposure, bool *has_root);
/* The entry of each is that of a PickledObject. */
Exposure expose_objects(Arena *arena, const Catalog *catalog, const Options *options);
/* The id that it would have under another name. */
const char *exposed_id_with(Arena *arena, const Exposed *exposed, const char *name);
const char *exposed_plain_id(Arena *arena, const Exposed *exposed);

MUST_USE Error *pair_sources(Planner *planner);
/* Gives a source's unpaired tensors the template's names, where a prefix is all that parts them. */
void respell_by_prefix(Planner *planner, Arena *arena, size_t source, Exposure *unpaired);
MUST_USE Error *settle_ties(Planner *planner);
MUST_USE Error *find_weights_beside_roots(Planner *planner);
MUST_USE Error *check_pairing(Planner *planner);

/* The first comes before pairing, and the second straight after it. */
MUST_USE Error *read_adapters(Planner *planner);
MUST_USE Error *combine_adapters(Planner *planner, const Catalog *assets, bool single_file);
/* Whether the source is an adapter, and its catalog now that of the base with the adapter added. */
bool source_is_applied(const Planner *planner, size_t source);

/* option is keep or drop. These note which patterns are used; check_patterns then refuses the rest. */
bool planner_matches(Planner *planner, OptionId option, const char *name);
bool planner_keeps_file(Planner *planner, const char *folder, const char *name);
void check_patterns(Planner *planner);
void refuse_unused_pattern(Planner *planner, OptionId option, const char *pattern);

/* These two replace catalogs, before anything else looks at them. */
MUST_USE Error *slice_sources(Planner *planner);
MUST_USE Error *choose_tokenizer(Planner *planner);
TensorPlace place_in_slices(const Planner *planner, const Exposed *exposed);
/* Adds its slice, and the layer that each source gives. */
void describe_slice(const Planner *planner, const Exposed *exposed, Text *text);

/* merged.c */
/* The first part of the name that is all digits; NULL if there is none. */
const char *find_layer_number(const char *name, int64_t *number);
MUST_USE Error *check_adapters_are_plain(const Planner *planner);
MUST_USE Error *resolve_parameters(Planner *planner);
bool planner_subtracts_base(const Planner *planner);
/* sources gives each term's place in the recipe. */
const Merge *make_merge(Planner *planner, const Slot *slot, const uint16_t *sources, size_t term_count);
/* The reason of a float tensor that is averaged by a recipe that is not plain. */
const char *describe_parameters(Planner *planner, const Slot *slot, const Output *output);

MUST_USE Error *check_state(Planner *planner);
MUST_USE Error *check_objects(Planner *planner, const Catalog *assets);
/* Refuses what the sources disagree in. True if the tensor is averaged once that is settled, and not kept. */
bool check_agreement(Planner *planner, const Slot *slot);
/* Whether loaders ignore it, so that a source may lack it. */
bool slot_is_stale(const Slot *slot);
/* NULL if the view shows it. */
const char *reason_to_drop(const Planner *planner, const Slot *slot);
MUST_USE Error *decide_fates(Planner *planner);
/* The mix that a float tensor would get. */
MUST_USE Error *try_average(Planner *planner, const Slot *slot, const Mix **mix);
/* The first comes before the fates, and the second after them. */
MUST_USE Error *check_formats(const Planner *planner);
MUST_USE Error *note_encodings(Planner *planner);
MUST_USE Error *decide_integers(Planner *planner, Slot *slot, MixOp *op, const char **reason);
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

/* values.c */
enum { VALUES_AT_ONCE = 1024 };
/* At most VALUES_AT_ONCE elements of a float tensor. */
MUST_USE Error *tensor_values(Reading *reading, const Tensor *tensor, uint64_t first, size_t count, double *values);
/* Floats of two dtypes are compared by value. It stops at the first difference. */
MUST_USE Error *tensors_differ(Reading *reading, const Tensor *a, const Tensor *b, bool *differ);
/* Whether any source that has a weight differs from usual. */
MUST_USE Error *slot_differs(Planner *planner, const Slot *slot, const Tensor *usual, bool *differs);
MUST_USE Error *tensor_first_rows(Arena *arena, const Tensor *tensor, uint64_t rows, const Tensor **first);
uint64_t element_count(const Tensor *tensor);
/* These two accept NULL. */
bool is_float(const Tensor *tensor);
/* Whether their shapes differ at most in the length of the first axis. */
bool have_same_rows(const Tensor *a, const Tensor *b);
