#include "checkpoint/naming/pytree.h"
#include "checkpoint/naming/keys.h"
#include "core/base/map.h"
#include "core/base/text.h"

#include <string.h>

/* Below these, keys are a model's own, and may be anything. */
static const char *const model_keys = "params *_params params_* batch_stats";
/* flax.optim's spelling, beside those that any trainer uses. */
static const char *const state_keys = "param_states";
/* The fields of optax's states. */
static const char *const optax_fields =
    "count mu nu trace sum_of_squares v v_row v_col e_g e_x m n nu_max rng_key inner_state inner_states "
    "inner_opt_state hyperparams hyperparams_states mini_step gradient_step acc_grads skip_state notfinite_count "
    "last_finite total_notfinite prev_updates step_sizes ns_coeffs";
/* Whatever lies beside one of these is state too: schedule-free optimisers and Lookahead. */
static const char *const wrapper_fields = "base_optimizer_state steps_since_sync";

typedef struct {
    bool is_in_tuple, has_count, has_other_key, wraps_optimiser;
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
    for (Step step = {.arena = scratch, .name = name}; advance(&step);) {
        Branch *branch = map_get_bytes(branches, name, step.start);
        if (!branch)
            map_put_bytes(arena, branches, name, step.start, branch = NEW(arena, Branch));
        int64_t index;
        branch->is_in_tuple = step.previous && string_to_count(step.previous, &index);
        branch->has_count |= string_matches(step.key, "count mini_step notfinite_count");
        branch->has_other_key |= !string_matches(step.key, optax_fields);
        branch->wraps_optimiser |= string_matches(step.key, wrapper_fields);
    }
}

static bool is_train_state(const Map *branches, const char *name) {
    AUTO(arena) Arena *scratch = arena_new();
    for (Step step = {.arena = scratch, .name = name}; advance(&step);) {
        const Branch *branch = map_get_bytes(branches, name, step.start);
        if (branch->wraps_optimiser || (!branch->has_other_key && (branch->is_in_tuple || branch->has_count)))
            return true;
        /* Deeper down, "scaler" or "opt" may well be a module. */
        if (string_starts(step.key, "opt_state") || string_matches(step.key, state_keys) ||
            (key_is(step.key, KEY_TRAIN_STATE) && (!step.start || string_starts(step.key, "optimi"))))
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

bool pytree_is_under_opt_state(const char *name) {
    return string_matches(name, "opt_state.* *.opt_state.*");
}
