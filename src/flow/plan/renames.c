/* What "missing present" must not pass: sources that share nothing, and one tensor under two names. Either would come
 * out whole and unaveraged. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

#include <math.h>

/* One rename is enough to refuse, so only so many of the template's tensors, and of the others, are looked at. */
enum { MOST_SUSPECTS = 256, SAMPLE = 256, SMALLEST_SAMPLE = 32 };
/* Two saves of one weight correlate far better, and two different weights hardly at all. */
#define SAME_WEIGHT_CORRELATION 0.9

static size_t holder_count(const Planner *planner, const Slot *slot) {
    size_t count = 0;
    for (size_t source = 0; source < planner->source_count; source++)
        count += slot->entries[source] != NULL;
    return count;
}

static Error *refuse_unrelated(const Planner *planner, size_t source) {
    const char *own = NULL, *other = NULL;
    FOR_EACH (slot, planner->slots) {
        const char **example = (*slot)->entries[source] ? &own : &other;
        if (!*example && (*slot)->exposed.role == ROLE_WEIGHT)
            *example = (*slot)->exposed.id;
    }
    const char *label = planner_label(planner, source);
    Error *error = error_new("cannot average these sources: %s has no tensor name in common with the rest", label);
    if (own && other)
        error = error_hint(error, "  it has \"%s\"\n  they have \"%s\"", own, other);
    return error_hint(error, "If the weights lie under a key, name it with --root. Otherwise leave that source out.");
}

/* A step counter in common does not relate two models. */
static Error *check_related(const Planner *planner) {
    bool *shares[2], has_floats = false;
    for (size_t i = 0; i < COUNT_OF(shares); i++)
        shares[i] = NEW_ARRAY(planner->scratch, bool, planner->source_count);
    FOR_EACH (each, planner->slots) {
        const Slot *slot = *each;
        const Tensor *tensor = slot->exposed.entry->tensor;
        if (slot->exposed.role != ROLE_WEIGHT || slot->is_beside_root)
            continue;
        bool is_averaged = tensor && dtype_is_averaged(tensor->dtype), is_shared = holder_count(planner, slot) > 1;
        has_floats |= is_averaged;
        for (size_t source = 0; is_shared && source < planner->source_count; source++)
            shares[is_averaged][source] |= slot->entries[source] != NULL;
    }
    for (size_t source = 0; source < planner->source_count && planner->weights_by_id.count; source++) {
        if (!shares[has_floats][source])
            return refuse_unrelated(planner, source);
    }
    return NULL;
}

typedef struct {
    Slot *slot;
    double *sample; /* centred, and of length 1 or else all 0; NULL until it is needed */
} Suspect;

static Error *take_sample(Planner *planner, Suspect *suspect) {
    if (suspect->sample)
        return NULL;
    const Tensor *tensor = suspect->slot->exposed.entry->tensor;
    double *values = suspect->sample = NEW_ARRAY(planner->scratch, double, SAMPLE), mean = 0, squares = 0;
    size_t count = min_u64(element_count(tensor), SAMPLE);
    if (!is_float(tensor) || count < SMALLEST_SAMPLE)
        return NULL;
    TRY(tensor_values(planner->reading, tensor, (element_count(tensor) - count) / 2, count, values));
    for (size_t i = 0; i < count; i++)
        mean += values[i];
    mean /= (double)count;
    for (size_t i = 0; i < count; i++) {
        values[i] -= mean;
        squares += values[i] * values[i];
    }
    for (size_t i = 0; i < count; i++)
        values[i] = squares > 0 ? values[i] / sqrt(squares) : 0;
    return NULL;
}

static bool exclude_each_other(const Planner *planner, const Slot *a, const Slot *b) {
    if (a->exposed.model != b->exposed.model || !string_equal(a->exposed.root, b->exposed.root) ||
        !tensor_same_shape(a->exposed.entry->tensor, b->exposed.entry->tensor))
        return false;
    for (size_t source = 0; source < planner->source_count; source++) {
        if (a->entries[source] && b->entries[source])
            return false;
    }
    return true;
}

static Error *are_one_tensor(Planner *planner, Suspect *a, Suspect *b, bool *are) {
    *are = keys_look_alike(a->slot->exposed.name, b->slot->exposed.name);
    if (*are)
        return NULL;
    TRY(take_sample(planner, a));
    TRY(take_sample(planner, b));
    double correlation = 0;
    for (size_t i = 0; i < SAMPLE; i++)
        correlation += a->sample[i] * b->sample[i];
    *are = correlation > SAME_WEIGHT_CORRELATION;
    return NULL;
}

static void refuse_rename(Planner *planner, Slot *a, Slot *b) {
    const char **values = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
    const char *other = arena_format(planner->scratch, "\"%s\"", b->exposed.id);
    for (size_t source = 0; source < planner->source_count; source++)
        values[source] = a->entries[source] ? "so called" : b->entries[source] ? other : NULL;
    a->is_refused = b->is_refused = true;
    planner_refuse(planner,
                   (Mismatch){.heading = "These tensors seem to have another name in some sources",
                              .slot = a,
                              .values = values,
                              .advice = "Load the sources with one version of the model, and save them again."});
}

static bool is_suspect(const Planner *planner, const Slot *slot) {
    const Entry *entry = slot->exposed.entry;
    return slot->exposed.role == ROLE_WEIGHT && entry->tensor && !entry->is_transient && !slot->is_kept &&
           !slot->is_dropped && !slot_is_complete(planner, slot) &&
           !key_is_stale_buffer(slot->exposed.name, entry->tensor->rank);
}

Error *check_pairing(Planner *planner) {
    if (planner->source_count < 2)
        return NULL;
    TRY(check_related(planner));
    VEC(Suspect) suspects = {0};
    size_t counts[2] = {0};
    FOR_EACH (slot, planner->slots) {
        if (counts[(*slot)->is_added] < MOST_SUSPECTS && is_suspect(planner, *slot)) {
            counts[(*slot)->is_added]++;
            VEC_PUSH(planner->scratch, &suspects, (Suspect){*slot, NULL});
        }
    }
    FOR_EACH (a, suspects) {
        for (Suspect *b = a + 1; b != suspects.items + suspects.count && !a->slot->is_refused; b++) {
            bool is_rename = false;
            if (!b->slot->is_refused && exclude_each_other(planner, a->slot, b->slot))
                TRY(are_one_tensor(planner, a, b, &is_rename));
            if (is_rename)
                refuse_rename(planner, a->slot, b->slot);
        }
    }
    return NULL;
}
