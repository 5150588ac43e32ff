/* Pairing each source's tensors with the template's, by name alone. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

#include <string.h>

/* Stands in a map for a plain name that two tensors of one source have. */
static const char collision;

typedef struct {
    Planner *planner;
    Map slots_by_plain_id;
    Map first_roots, further_roots; /* the template's */
} Pairing;

static const char *plain_id(Arena *arena, const Exposed *exposed) {
    const char *name = key_unwrapped(arena, exposed->name);
    int prefix_length = (int)(strlen(exposed->id) - strlen(exposed->name));
    return name == exposed->name ? exposed->id : arena_format(arena, "%.*s%s", prefix_length, exposed->id, name);
}

static void note_plain_id(Arena *arena, Map *map, const char *id, const void *value) {
    if (map_put(arena, map, id, value))
        map_put(arena, map, id, &collision);
}

static Error *add_slot(Pairing *pairing, Exposed exposed, size_t source, bool is_added) {
    Planner *planner = pairing->planner;
    if (planner->slots.count >= MAX_TENSORS)
        return error_new("the sources together have more than the limit of 1,000,000 tensors");
    Slot *slot = NEW(planner->scratch, Slot);
    *slot = (Slot){.exposed = exposed,
                   .entries = NEW_ARRAY(planner->scratch, const Entry *, planner->source_count),
                   .is_added = is_added};
    slot->entries[source] = exposed.entry;
    VEC_PUSH(planner->scratch, &planner->slots, slot);
    if (exposed.role != ROLE_WEIGHT)
        return NULL;
    if (map_put(planner->scratch, &planner->weights_by_id, exposed.id, slot))
        return error_new("%s: two of its tensors would both be called \"%s\"", planner_label(planner, source),
                         exposed.id);
    note_plain_id(planner->scratch, &pairing->slots_by_plain_id, plain_id(planner->scratch, &exposed), slot);
    map_put(planner->scratch, exposed.in_first_root ? &pairing->first_roots : &pairing->further_roots, exposed.root,
            slot);
    return NULL;
}

/* A tensor that the template lacks goes beside the template's of the same model and root. */
static Error *add_extra(Pairing *pairing, Exposed exposed, size_t source) {
    Planner *planner = pairing->planner;
    const char *id = arena_string(planner->arena, exposed.id);
    exposed.name = id + strlen(id) - strlen(exposed.name);
    exposed.id = id;
    FOR_EACH (slot, planner->slots) {
        const Exposed *neighbour = &(*slot)->exposed;
        if (neighbour->role == ROLE_WEIGHT && string_equal(neighbour->qualifier, exposed.qualifier) &&
            (exposed.in_first_root ? neighbour->in_first_root : string_equal(neighbour->root, exposed.root))) {
            exposed.model = neighbour->model;
            exposed.root = neighbour->root;
            exposed.qualifier = neighbour->qualifier;
            return add_slot(pairing, exposed, source, true);
        }
    }
    return error_hint(error_new("cannot average \"%s\": %s has it, but the template %s has no such model", exposed.id,
                                planner_label(planner, source), planner_label(planner, planner->recipe->template)),
                      "Choose a template that has it, with --template, or leave that source out.");
}

static const char *folder_of(const Planner *planner, const Exposed *exposed) {
    return planner->plan->template->models.items[exposed->model]->folder;
}

static bool are_tied(const Entry *a, const Entry *b) {
    return a && b && a->tensor && b->tensor && a->tensor->size && tensor_same(a->tensor, b->tensor);
}

/* The entry of a source that stands for a tensor that it omits because its config ties them. */
static const Entry *find_stand_in(Planner *planner, const Slot *slot, size_t source) {
    const Entry *wanted = slot->exposed.entry, *embedding = NULL;
    bool is_head = key_is(slot->exposed.id, KEY_HEAD);
    FOR_EACH (other, planner->slots) {
        const Entry *entry = (*other)->entries[source];
        if (!entry || !entry->tensor || (*other)->exposed.model != slot->exposed.model || !wanted->tensor ||
            !tensor_same_shape(entry->tensor, wanted->tensor))
            continue;
        for (size_t i = 0; i < planner->source_count; i++) {
            if (are_tied(slot->entries[i], (*other)->entries[i]))
                return entry;
        }
        if (is_head && !embedding && key_is((*other)->exposed.id, KEY_EMBEDDING))
            embedding = entry;
    }
    return embedding;
}

/* Returns false for a tensor that the template rightly omits, since every source ties it. */
static bool fill_tied(Planner *planner, Slot *slot) {
    const char *folder = folder_of(planner, &slot->exposed);
    for (size_t source = 0; source < planner->source_count; source++) {
        if (!slot->entries[source] && read_model_config(planner, source, folder).ties_embeddings)
            slot->entries[source] = find_stand_in(planner, slot, source);
    }
    size_t template = planner->recipe->template;
    if (!slot->entries[template] || !read_model_config(planner, template, folder).ties_embeddings)
        return true;
    bool all_tie = true;
    for (size_t source = 0; source < planner->source_count; source++)
        all_tie &= !read_model_config(planner, source, folder).unties_embeddings;
    planner->plan->unties_embeddings |= !all_tie && key_is(slot->exposed.id, KEY_HEAD);
    return !all_tie || !slot->is_added;
}

static void settle_ties(Planner *planner) {
    /* Each search reads every slot, and no real model has more than a few tied tensors. */
    size_t searches_left = 64;
    Map omitted = {0};
    FOR_EACH (slot, planner->slots) {
        const char *id = (*slot)->exposed.id;
        bool is_complete = true;
        for (size_t source = 0; source < planner->source_count; source++)
            is_complete &= (*slot)->entries[source] != NULL;
        if ((*slot)->exposed.role != ROLE_WEIGHT || (is_complete && !key_is(id, KEY_HEAD)) || !searches_left ||
            !(key_is(id, KEY_HEAD) || key_is(id, KEY_EMBEDDING) || key_is(id, KEY_MAY_BE_TIED)))
            continue;
        searches_left--;
        if (!fill_tied(planner, *slot))
            map_put(planner->scratch, &omitted, id, *slot);
    }
    size_t kept = 0;
    FOR_EACH (slot, planner->slots) {
        if (map_get(&omitted, (*slot)->exposed.id) != *slot)
            planner->slots.items[kept++] = *slot;
    }
    planner->slots.count = kept;
}

/* Sources nearly always list their tensors in one order, and a look there spares a hash and a cache miss. */
static Slot *find_by_id(const Planner *planner, const Exposed *exposed, size_t position) {
    Slot *slot = position < planner->slots.count ? planner->slots.items[position] : NULL;
    bool is_it = slot && slot->exposed.role == ROLE_WEIGHT && string_equal(slot->exposed.id, exposed->id);
    return is_it ? slot : map_get(&planner->weights_by_id, exposed->id);
}

static Slot *find_by_plain_id(const Pairing *pairing, Arena *arena, const Map *own_ids, const Exposed *exposed) {
    const char *id = plain_id(arena, exposed);
    void *slot = map_get(&pairing->slots_by_plain_id, id);
    return slot == &collision || map_get(own_ids, id) == &collision ? NULL : slot;
}

static bool is_wanted(const Pairing *pairing, const Exposed *exposed) {
    return exposed->role == ROLE_WEIGHT && (exposed->in_first_root || map_get(&pairing->further_roots, exposed->root));
}

/* First roots pair whatever they are called, which must not set one source's EMA against another's raw weights. */
static Error *check_roots(const Pairing *pairing, size_t source, const Exposure *exposure) {
    const Planner *planner = pairing->planner;
    FOR_EACH (exposed, *exposure) {
        const Map *same = exposed->in_first_root ? &pairing->first_roots : &pairing->further_roots;
        const Map *other = exposed->in_first_root ? &pairing->further_roots : &pairing->first_roots;
        if (exposed->root && map_get(other, exposed->root) && !map_get(same, exposed->root))
            return error_new("cannot average %s with %s: only one of them has a root before \"%s\"\n"
                             "Name only roots that both have, with --root.",
                             planner_label(planner, source), planner_label(planner, planner->recipe->template),
                             exposed->root);
    }
    return NULL;
}

static Error *check_related(Planner *planner, size_t source, const Exposure *unmatched) {
    const Slot *example = NULL;
    FOR_EACH (slot, planner->slots) {
        if ((*slot)->is_added || (*slot)->exposed.role != ROLE_WEIGHT)
            continue;
        if ((*slot)->entries[source])
            return NULL;
        example = example ? example : *slot;
    }
    if (!example || !unmatched->count)
        return NULL;
    const char *label = planner_label(planner, source), *template = planner_label(planner, planner->recipe->template);
    if (planner->options->missing_present) {
        WARN(planner, "%s and %s have no tensor name in common; --root names the key that holds the weights", label,
             template);
        return NULL;
    }
    return error_new(
        "cannot average these sources: they have no tensor name in common\n  %s has \"%s\"\n  %s has \"%s\"\n"
        "If the weights lie under a key, name it: --root KEY\nTo show the union: --missing present",
        label, unmatched->items[0].id, template, example->exposed.id);
}

static Error *pair_source(Pairing *pairing, size_t source, bool *has_root) {
    Planner *planner = pairing->planner;
    AUTO(arena) Arena *scratch = arena_new();
    Exposure exposure, unmatched = {0};
    TRY(expose(scratch, scratch, planner->catalogs[source], planner->options, &exposure, has_root));
    TRY(check_roots(pairing, source, &exposure));
    FOR_EACH (exposed, exposure) {
        if (!is_wanted(pairing, exposed))
            continue;
        Slot *slot = find_by_id(planner, exposed, (size_t)(exposed - exposure.items));
        if (slot && !slot->entries[source])
            slot->entries[source] = exposed->entry;
        else
            VEC_PUSH(scratch, &unmatched, *exposed);
    }
    Map own_ids = {0};
    FOR_EACH (exposed, exposure) {
        if (unmatched.count && is_wanted(pairing, exposed))
            note_plain_id(scratch, &own_ids, plain_id(scratch, exposed), exposed);
    }
    FOR_EACH (exposed, unmatched) {
        Slot *slot = find_by_plain_id(pairing, scratch, &own_ids, exposed);
        if (slot && !slot->entries[source])
            slot->entries[source] = exposed->entry;
        else
            TRY(add_extra(pairing, *exposed, source));
    }
    return check_related(planner, source, &unmatched);
}

Error *pair_sources(Planner *planner) {
    Pairing pairing = {.planner = planner};
    size_t template = planner->recipe->template;
    Exposure exposure;
    bool any_has_root, has_root = false;
    TRY(expose(planner->scratch, planner->arena, planner->plan->template, planner->options, &exposure, &any_has_root));
    FOR_EACH (exposed, exposure)
        TRY(add_slot(&pairing, *exposed, template, false));
    for (size_t source = planner->source_count; source-- > 0;) {
        if (source != template)
            TRY(pair_source(&pairing, source, &has_root));
        any_has_root |= has_root;
    }
    if (!any_has_root)
        return error_new("no source has a tensor under the root \"%s\"", planner->options->given[OPTION_ROOT].items[0]);

    if (planner->source_count > 1)
        settle_ties(planner);
    return NULL;
}
