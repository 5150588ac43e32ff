/* Pairing each source's tensors with the template's, by name. */
#include "flow/plan/plan_private.h"

#include <string.h>

/* Stands in a map for a plain name that two tensors of one source have. */
static const char collision;

typedef struct {
    Planner *planner;
    Map slots_by_plain_id, others_by_id;
    Map first_roots, further_roots; /* the template's */
} Pairing;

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
    slot->is_dropped = planner_matches(planner, OPTION_DROP, exposed.id);
    slot->is_kept = planner_matches(planner, OPTION_KEEP, exposed.id);
    if (exposed.entry->file)
        slot->is_kept |= planner_keeps_file(planner, planner->plan->models.items[exposed.model].model->folder,
                                            exposed.entry->file->name);
    VEC_PUSH(planner->scratch, &planner->slots, slot);
    if (exposed.role == ROLE_OTHER)
        map_put(planner->scratch, &pairing->others_by_id, exposed.id, slot);
    if (exposed.role != ROLE_WEIGHT)
        return NULL;
    if (map_put(planner->scratch, &planner->weights_by_id, exposed.id, slot))
        return error_new("%s: two of its tensors would both be called \"%s\"", planner_label(planner, source),
                         exposed.id);
    note_plain_id(planner->scratch, &pairing->slots_by_plain_id, exposed_plain_id(planner->scratch, &exposed), slot);
    map_put(planner->scratch, exposed.in_first_root ? &pairing->first_roots : &pairing->further_roots, exposed.root,
            slot);
    return NULL;
}

static void refuse_further_model(Planner *planner, const Exposed *exposed, size_t source) {
    const char **values = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
    const char *pattern = pattern_of_name(planner->scratch, exposed->qualifier);
    values[source] = "present";
    planner_refuse(
        planner,
        (Mismatch){.heading = "These belong to a model that the template lacks",
                   .subject = exposed->id,
                   .values = values,
                   .advice = "--drop leaves it out. To show it, choose a template that has it, with --template.",
                   .option = OPTION_DROP,
                   .value = *pattern ? arena_format(planner->scratch, "%s*", pattern) : NULL});
}

/* A tensor that the template lacks goes beside the template's of the same model and root. */
static Error *add_extra(Pairing *pairing, Exposed exposed, size_t source) {
    Planner *planner = pairing->planner;
    Slot *known = map_get(&planner->weights_by_id, exposed.id);
    if (known && !known->entries[source]) {
        known->entries[source] = exposed.entry;
        return NULL;
    }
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
    if (!planner_matches(planner, OPTION_DROP, exposed.id))
        refuse_further_model(planner, &exposed, source);
    return NULL;
}

/* Sources nearly always list their tensors in one order, and a look there spares a hash and a cache miss. */
static Slot *find_by_id(const Planner *planner, const Exposed *exposed, size_t position) {
    Slot *slot = position < planner->slots.count ? planner->slots.items[position] : NULL;
    bool is_it = slot && slot->exposed.role == ROLE_WEIGHT && string_equal(slot->exposed.id, exposed->id);
    return is_it ? slot : map_get(&planner->weights_by_id, exposed->id);
}

static Slot *find_by_plain_id(const Pairing *pairing, Arena *arena, const Map *own_ids, const Exposed *exposed) {
    const char *id = exposed_plain_id(arena, exposed);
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

/* Pairs those that it can by plain id, and leaves the rest in the list. */
static void pair_by_plain_id(Pairing *pairing, Arena *arena, size_t source, const Map *own_ids, Exposure *unpaired) {
    size_t left = 0;
    FOR_EACH (exposed, *unpaired) {
        Slot *slot = find_by_plain_id(pairing, arena, own_ids, exposed);
        /* A flat file holds what lay beside the root among its weights. */
        slot = slot ? slot : map_get(&pairing->others_by_id, exposed->id);
        if (slot && !slot->entries[source])
            slot->entries[source] = exposed->entry;
        else
            unpaired->items[left++] = *exposed;
    }
    unpaired->count = left;
}

static void pair_others(Pairing *pairing, size_t source, const Exposure *exposure) {
    FOR_EACH (exposed, *exposure) {
        if (exposed->role != ROLE_OTHER)
            continue;
        Slot *slot = map_get(&pairing->others_by_id, exposed->id);
        if (!slot && !options_has(pairing->planner->options, OPTION_ROOT))
            slot = map_get(&pairing->planner->weights_by_id, exposed->id);
        if (slot && !slot->entries[source])
            slot->entries[source] = exposed->entry;
    }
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
            note_plain_id(scratch, &own_ids, exposed_plain_id(scratch, exposed), exposed);
    }
    pair_by_plain_id(pairing, scratch, source, &own_ids, &unmatched);
    if (unmatched.count) {
        respell_by_prefix(planner, scratch, source, &unmatched);
        pair_by_plain_id(pairing, scratch, source, &own_ids, &unmatched);
    }
    FOR_EACH (exposed, unmatched)
        TRY(add_extra(pairing, *exposed, source));
    pair_others(pairing, source, &exposure);
    return NULL;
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
        TRY(settle_ties(planner));
    return find_weights_beside_roots(planner);
}
