#include "checkpoint/naming/pytree.h"
#include "checkpoint/naming/keys.h"
#include "core/base/map.h"
#include "core/base/text.h"

#include <string.h>

/* Below these, keys are a model's own, and may be anything. */
static const char *const model_keys = "params *_params params_* batch_stats";
/* optax's and flax.optim's spellings, beside those that any trainer uses. */
static const char *const state_keys = "opt_state* *_opt_state* param_states";
/* The fields of optax's states. */
static const char *const optax_fields =
    "count mu nu trace sum_of_squares v v_row v_col e_g e_x m n nu_max rng_key inner_state inner_states "
    "inner_opt_state hyperparams hyperparams_states mini_step gradient_step acc_grads skip_state notfinite_count "
    "last_finite total_notfinite prev_updates step_sizes ns_coeffs";
/* Whatever lies beside one of these is state too: schedule-free optimisers and Lookahead. */
static const char *const wrapper_fields = "base_optimizer_state steps_since_sync";
/* Those that may as well name a module, and that no state has alone. */
static const char *const ambiguous_fields = "mu v m n";
/* flax.optim, T5X and older releases of nnx keep the model inside the optimiser, beside its state. */
static const char *const optimised_keys = "target model params";

typedef struct {
    bool is_in_tuple, has_count, has_other_key, has_telling_key, wraps_optimiser, has_state;
    bool has_layer; /* anywhere below it */
} Branch;

typedef struct {
    Arena *arena;
    const char *name, *key, *previous;
    size_t start, next;
} Step;

/* Moves to the next key, and is false at the end or where a model begins. */
static bool advance(Step *step) {
    if (step->key && !step->name[step->next - 1])
        return false;
    size_t length = strcspn(step->name + step->next, ".");
    step->start = step->next;
    step->next += length + 1;
    step->previous = step->key;
    step->key = arena_substring(step->arena, step->name + step->start, length);
    return !string_matches(step->previous ? step->previous : "", model_keys);
}

static void note_branches(Arena *arena, Map *branches, const char *name) {
    AUTO(arena) Arena *scratch = arena_new();
    bool is_layer = string_matches(name, "*.kernel *.kernel.value *.embedding *.embedding.value");
    for (Step step = {.arena = scratch, .name = name}; advance(&step);) {
        Branch *branch = map_get_bytes(branches, name, step.start);
        if (!branch)
            map_put_bytes(arena, branches, name, step.start, branch = NEW(arena, Branch));
        int64_t index;
        branch->is_in_tuple = step.previous && string_to_count(step.previous, &index);
        branch->has_count |= string_matches(step.key, "count mini_step notfinite_count");
        branch->has_other_key |= !string_matches(step.key, optax_fields);
        branch->has_telling_key |= !string_matches(step.key, ambiguous_fields);
        branch->has_state |= string_matches(step.key, "state opt_state");
        branch->has_layer |= is_layer;
        branch->wraps_optimiser |= string_matches(step.key, wrapper_fields);
    }
}

static bool is_optax_state(const Branch *branch) {
    return branch->wraps_optimiser ||
           (!branch->has_other_key && (branch->has_count || (branch->is_in_tuple && branch->has_telling_key)));
}

/* Whether a key that trainers use for training state leads to weights all the same. */
static bool leads_to_weights(const Map *branches, Step step) {
    bool is_optimiser = strstr(step.key, "opt") != NULL;
    if (!advance(&step))
        return false;
    const Branch *inner = map_get_bytes(branches, step.name, step.start);
    /* Only an optimiser's state mirrors the model's layers. */
    return is_optimiser ? inner->has_state && string_matches(step.key, optimised_keys) : inner->has_layer;
}

static bool is_train_state(const Map *branches, const char *name) {
    AUTO(arena) Arena *scratch = arena_new();
    for (Step step = {.arena = scratch, .name = name}; advance(&step);) {
        if (is_optax_state(map_get_bytes(branches, name, step.start)) || string_matches(step.key, state_keys))
            return true;
        /* Deeper down, "scaler" or "opt" may well be a module. */
        if (key_is(step.key, KEY_TRAIN_STATE) && (!step.start || string_starts(step.key, "optimi")) &&
            !leads_to_weights(branches, step))
            return true;
    }
    return false;
}

bool *pytree_find_train_state(Arena *arena, const char *const *names, size_t count) {
    Map branches = {0};
    bool *found = NEW_ARRAY(arena, bool, count);
    for (size_t i = 0; i < count; i++)
        note_branches(arena, &branches, names[i]);
    for (size_t i = 0; i < count; i++)
        found[i] = is_train_state(&branches, names[i]);
    return found;
}
