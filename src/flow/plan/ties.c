/* A tied tensor is saved under both of its names by torch.save, and under one by safetensors. A source that omits a
 * name contributes the tensor that it is tied to. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

#include <string.h>

/* No real model ties one tensor to more, or has more embeddings. Each search is bounded by this. */
enum { MOST_TWINS = 64 };

typedef VEC(Slot *) Slots;

/* One model of the template. */
typedef struct {
    Planner *planner;
    Arena *arena;
    ModelPlan *model;
    Slots slots, embeddings, heads;
    ModelConfig *configs; /* of each source */
    bool any_unties;
    Map sharers; /* by the hash of a tensor that some source lacks: the Slots that have that storage */
} Ties;

static const Tensor *tensor_in(const Slot *slot, size_t source) {
    return slot->entries[source] ? slot->entries[source]->tensor : NULL;
}

static bool are_tied(const Tensor *a, const Tensor *b) {
    return a && b && a->size && tensor_same(a, b);
}

static bool is_among(const Slots *slots, const Slot *slot) {
    FOR_EACH (each, *slots) {
        if (*each == slot)
            return true;
    }
    return false;
}

static void note_sharer(Ties *ties, Slot *slot, const Tensor *tensor, bool may_start) {
    uint64_t hash = tensor_hash(tensor);
    Slots *sharers = map_get_bytes(&ties->sharers, &hash, sizeof hash);
    if (!sharers && may_start) {
        sharers = NEW(ties->arena, Slots);
        map_put_bytes(ties->arena, &ties->sharers, arena_copy(ties->arena, &hash, sizeof hash), sizeof hash, sharers);
    }
    if (sharers && sharers->count < MOST_TWINS)
        VEC_PUSH(ties->arena, sharers, slot);
}

static void survey(Ties *ties) {
    for (int takes_complete = 0; takes_complete < 2; takes_complete++) {
        FOR_EACH (slot, ties->slots) {
            if (slot_is_complete(ties->planner, *slot) != takes_complete)
                continue;
            for (size_t source = 0; source < ties->planner->source_count; source++) {
                if (tensor_in(*slot, source))
                    note_sharer(ties, *slot, tensor_in(*slot, source), !takes_complete);
            }
        }
    }
    FOR_EACH (slot, ties->slots) {
        const Exposed *exposed = &(*slot)->exposed;
        if (!exposed->entry->tensor || exposed->entry->tensor->rank != 2)
            continue;
        Slots *kind = key_is(exposed->name, KEY_HEAD)        ? &ties->heads
                      : key_is(exposed->name, KEY_EMBEDDING) ? &ties->embeddings
                                                             : NULL;
        if (kind && kind->count < MOST_TWINS)
            VEC_PUSH(ties->arena, kind, *slot);
    }
}

/* Whether this is the tie that a config speaks of, rather than one between two embeddings or two layers. */
static bool joins_head_to_embedding(const Ties *ties, const Slot *a, const Slot *b) {
    return is_among(&ties->embeddings, a) != is_among(&ties->embeddings, b);
}

/* torch.save writes every name, so what its file lacks was not there, unless a config says otherwise. */
static bool may_omit_names(const Ties *ties, size_t source) {
    FOR_EACH (model, ties->planner->catalogs[source]->models) {
        if ((*model)->format->is_flat)
            return true;
    }
    return ties->configs[source].ties_embeddings;
}

/* What another source keeps in the same storage. */
static const Slot *twin_by_storage(const Ties *ties, const Slot *slot, size_t source) {
    const Slot *twin = NULL;
    if (!may_omit_names(ties, source))
        return NULL;
    for (size_t holder = 0; holder < ties->planner->source_count && !twin; holder++) {
        const Tensor *tensor = tensor_in(slot, holder);
        uint64_t hash = tensor ? tensor_hash(tensor) : 0;
        const Slots *sharers = tensor ? map_get_bytes(&ties->sharers, &hash, sizeof hash) : NULL;
        for (size_t i = 0; sharers && i < sharers->count; i++) {
            const Slot *other = sharers->items[i];
            if (!tensor_in(other, source) || !are_tied(tensor, tensor_in(other, holder)))
                continue;
            if (!joins_head_to_embedding(ties, slot, other))
                return other;
            twin = twin || ties->configs[source].unties_embeddings ? twin : other;
        }
    }
    return twin;
}

/* The shapes are compared in a source that has both, since another may have added tokens. */
static bool could_be_twin(const Ties *ties, const Slot *slot, const Slot *other, size_t source) {
    if (other == slot || !tensor_in(other, source) || !string_equal(slot->exposed.root, other->exposed.root))
        return false;
    for (size_t holder = 0; holder < ties->planner->source_count; holder++) {
        if (tensor_in(slot, holder) && tensor_in(other, holder))
            return tensor_same_shape(tensor_in(slot, holder), tensor_in(other, holder));
    }
    return have_same_rows(slot->exposed.entry->tensor, tensor_in(other, source));
}

/* Of an encoder's and a decoder's embedding, the head is the decoder's. *is_unclear is set if several remain. */
static const Slot *choose_twin(const Ties *ties, const Slot *slot, const Slots *candidates, size_t source,
                               bool *is_unclear) {
    for (int wants_decoder = 1; wants_decoder >= 0; wants_decoder--) {
        const Slot *twin = NULL;
        FOR_EACH (other, *candidates) {
            if (!could_be_twin(ties, slot, *other, source) ||
                (wants_decoder && !key_is((*other)->exposed.name, KEY_OF_DECODER)))
                continue;
            *is_unclear |= twin && !are_tied(tensor_in(twin, source), tensor_in(*other, source));
            twin = *other;
        }
        if (twin)
            return twin;
    }
    return NULL;
}

/* A head of unknown name shows itself where a source that stores it says that it is untied, or holds a copy. */
static Error *is_head_by_evidence(const Ties *ties, const Slot *slot, const Slot *embedding, bool *is_head) {
    *is_head = false;
    for (size_t holder = 0; holder < ties->planner->source_count && !ties->heads.count; holder++) {
        if (!tensor_in(slot, holder) || !tensor_in(embedding, holder))
            continue;
        bool differ = false;
        if (!ties->configs[holder].unties_embeddings)
            TRY(tensors_differ(ties->planner->reading, tensor_in(slot, holder), tensor_in(embedding, holder), &differ));
        *is_head = !differ;
        break;
    }
    return NULL;
}

/* BERT's "predictions.decoder.bias" goes with the head, and is "predictions.bias" while that is tied. */
static const Slot *twin_of_bias(const Ties *ties, const Slot *slot, size_t source) {
    const char *id = key_of_tied_bias(ties->arena, slot->exposed.id);
    const Slot *twin = id ? map_get(&ties->planner->weights_by_id, id) : NULL;
    return twin && could_be_twin(ties, slot, twin, source) ? twin : NULL;
}

static Error *twin_by_config(Ties *ties, Slot *slot, size_t source, const Slot **twin) {
    bool is_embedding = is_among(&ties->embeddings, slot), is_unclear = false;
    bool is_known = is_embedding || is_among(&ties->heads, slot);
    *twin = choose_twin(ties, slot, is_embedding ? &ties->heads : &ties->embeddings, source, &is_unclear);
    if (*twin && !is_known)
        TRY(is_head_by_evidence(ties, slot, *twin, &is_known));
    if (!*twin || !is_known) {
        *twin = twin_of_bias(ties, slot, source);
    } else if (is_unclear) {
        *twin = NULL;
        slot->is_refused = true;
        planner_refuse(ties->planner,
                       (Mismatch){.heading = "These are tied in some sources, to one of several embeddings",
                                  .slot = slot,
                                  .advice = "Save every source with the same ties."});
    }
    return NULL;
}

/* Whether the template's loader, which ties the two, gives the average without being shown this one. */
static Error *may_stay_omitted(const Ties *ties, const Slot *slot, const Slot *twin, bool *may) {
    *may = true;
    for (size_t source = 0; source < ties->planner->source_count && *may; source++) {
        const Tensor *own = tensor_in(slot, source), *other = tensor_in(twin, source);
        bool differ = !own != !other || (ties->configs[source].unties_embeddings && !are_tied(own, other));
        if (own && !differ)
            TRY(tensors_differ(ties->planner->reading, own, other, &differ));
        *may = !differ;
    }
    return NULL;
}

static Error *fill_slot(Ties *ties, Slot *slot) {
    size_t template = ties->planner->recipe->template;
    const Slot **twins = NEW_ARRAY(ties->arena, const Slot *, ties->planner->source_count);
    for (size_t source = 0; source < ties->planner->source_count && !slot->is_refused; source++) {
        if (!slot->entries[source] && !(twins[source] = twin_by_storage(ties, slot, source)) &&
            ties->configs[source].ties_embeddings)
            TRY(twin_by_config(ties, slot, source, &twins[source]));
    }
    bool is_head = false;
    for (size_t source = 0; source < ties->planner->source_count; source++) {
        if (twins[source]) {
            slot->entries[source] = twins[source]->entries[source];
            is_head |= joins_head_to_embedding(ties, slot, twins[source]);
        }
    }
    if (twins[template]) {
        TRY(may_stay_omitted(ties, slot, twins[template], &slot->is_omitted));
        if (!tensor_same_shape(slot->exposed.entry->tensor, tensor_in(slot, template)))
            slot->exposed.entry = slot->entries[template];
    }
    ties->model->unties_embeddings |= is_head && !slot->is_omitted && (twins[template] || ties->any_unties);
    return NULL;
}

static bool is_stored_head(const Ties *ties, const Slot *slot) {
    if (ties->heads.count || is_among(&ties->embeddings, slot))
        return is_among(&ties->heads, slot);
    size_t template = ties->planner->recipe->template;
    FOR_EACH (embedding, ties->embeddings) {
        if (are_tied(tensor_in(slot, template), tensor_in(*embedding, template)))
            return true;
    }
    return false;
}

/* A tensor that the template omits is left out by keep, and its loader would then tie it to an average. */
static Error *check_kept_twin(Ties *ties, Slot *slot) {
    size_t template = ties->planner->recipe->template;
    const Slot *twin = twin_by_storage(ties, slot, template);
    if (!twin && ties->configs[template].ties_embeddings)
        TRY(twin_by_config(ties, slot, template, &twin));
    if (twin && !twin->is_kept)
        planner_refuse(ties->planner,
                       (Mismatch){.heading = "The template ties these to another tensor, so they cannot be kept alone",
                                  .slot = slot,
                                  .advice = "Keep both, or choose a --template that stores them. --drop leaves the "
                                            "tie as it is.",
                                  .option = OPTION_DROP});
    return NULL;
}

static Error *settle_model(Ties *ties) {
    Planner *planner = ties->planner;
    bool any_incomplete = false;
    ties->configs = NEW_ARRAY(ties->arena, ModelConfig, planner->source_count);
    for (size_t source = 0; source < planner->source_count; source++) {
        ties->configs[source] = read_model_config(planner, source, ties->model->model->folder);
        ties->any_unties |= ties->configs[source].unties_embeddings;
    }
    FOR_EACH (slot, ties->slots)
        any_incomplete |= !slot_is_complete(planner, *slot);
    bool template_ties = ties->configs[planner->recipe->template].ties_embeddings;
    if (!any_incomplete && !(template_ties && ties->any_unties))
        return NULL;
    survey(ties);
    FOR_EACH (each, ties->slots) {
        Slot *slot = *each;
        if (slot->is_dropped || !slot->exposed.entry->tensor)
            continue;
        if (slot->is_kept && slot->is_added)
            TRY(check_kept_twin(ties, slot));
        else if (!slot_is_complete(planner, slot))
            TRY(fill_slot(ties, slot));
        else if (ties->any_unties && !slot->is_added)
            ties->model->unties_embeddings |= is_stored_head(ties, slot);
    }
    ties->model->unties_embeddings &= template_ties;
    return NULL;
}

Error *settle_ties(Planner *planner) {
    AUTO(arena) Arena *arena = arena_new();
    Slots *slots = NEW_ARRAY(arena, Slots, planner->plan->models.count);
    FOR_EACH (slot, planner->slots) {
        if ((*slot)->exposed.role == ROLE_WEIGHT)
            VEC_PUSH(arena, &slots[(*slot)->exposed.model], *slot);
    }
    for (size_t i = 0; i < planner->plan->models.count; i++)
        TRY(settle_model(&(Ties){planner, arena, &planner->plan->models.items[i], .slots = slots[i]}));
    size_t shown = 0;
    FOR_EACH (slot, planner->slots) {
        if (!(*slot)->is_omitted)
            planner->slots.items[shown++] = *slot;
    }
    planner->slots.count = shown;
    return NULL;
}
