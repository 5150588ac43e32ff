/* A base model's "h.0.weight" is "transformer.h.0.weight" in the same model with a head. The prefix is not looked up by
 * architecture: it is the one under which most of the unpaired names and shapes agree. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

#include <string.h>

enum { DEEPEST_PREFIX = 3 };

typedef struct {
    const char *text;
    bool is_the_templates;
    size_t votes;
} Prefix;

/* The tensors of one model and root. Their ids start alike, with its key. */
typedef struct {
    Map prefixes[2]; /* the source's, and the template's */
    Prefix *best;
    size_t runner_up, paired, unpaired[2];
} Family;

typedef struct {
    Arena *arena;
    Map families;
    Map unpaired[2]; /* Exposed, by plain id */
} Election;

static Family *family_of(Election *election, const Exposed *exposed) {
    size_t length = strlen(exposed->id) - strlen(exposed->name);
    Family *family = map_get_bytes(&election->families, exposed->id, length);
    if (!family) {
        family = NEW(election->arena, Family);
        map_put_bytes(election->arena, &election->families, exposed->id, length, family);
    }
    return family;
}

static void vote(Arena *arena, Family *family, const char *text, bool is_the_templates) {
    Prefix *prefix = map_get(&family->prefixes[is_the_templates], text);
    if (!prefix) {
        prefix = NEW(arena, Prefix);
        *prefix = (Prefix){text, is_the_templates, 0};
        map_put(arena, &family->prefixes[is_the_templates], text, prefix);
    }
    prefix->votes++;
    if (family->best && prefix != family->best)
        family->runner_up = max_u64(family->runner_up, min_u64(prefix->votes, family->best->votes));
    if (!family->best || prefix->votes > family->best->votes)
        family->best = prefix;
}

static void try_prefixes(Election *election, const Exposed *exposed, bool is_the_templates) {
    Arena *arena = election->arena;
    const char *name = key_plain(arena, exposed->name), *rest = name;
    for (int depth = 0; depth < DEEPEST_PREFIX && (rest = strchr(rest, '.')); depth++) {
        rest++;
        const Exposed *twin = map_get(&election->unpaired[!is_the_templates], exposed_id_with(arena, exposed, rest));
        if (twin && have_same_rows(twin->entry->tensor, exposed->entry->tensor))
            vote(arena, family_of(election, exposed), arena_substring(arena, name, (size_t)(rest - name)),
                 is_the_templates);
    }
}

static bool is_clear(const Family *family) {
    const Prefix *best = family->best;
    return best && best->votes > family->paired && best->votes >= 2 * family->runner_up &&
           2 * best->votes >= family->unpaired[!best->is_the_templates] && !key_is_ema(best->text);
}

static void respell(Arena *arena, const Prefix *prefix, Exposed *exposed) {
    const char *name = key_plain(arena, exposed->name);
    if (prefix->is_the_templates && !key_is(name, KEY_HEAD) && !string_starts(name, prefix->text))
        name = arena_format(arena, "%s%s", prefix->text, name);
    else if (!prefix->is_the_templates && string_starts(name, prefix->text))
        name += strlen(prefix->text);
    else
        return;
    exposed->id = exposed_id_with(arena, exposed, name);
    exposed->name = exposed->id + strlen(exposed->id) - strlen(name);
}

void respell_by_prefix(Planner *planner, Arena *arena, size_t source, Exposure *unpaired) {
    Election election = {.arena = arena};
    Exposure open = {0};
    FOR_EACH (slot, planner->slots) {
        if ((*slot)->is_added || (*slot)->exposed.role != ROLE_WEIGHT)
            continue;
        if ((*slot)->entries[source])
            family_of(&election, &(*slot)->exposed)->paired++;
        else
            VEC_PUSH(arena, &open, (*slot)->exposed);
    }
    const Exposure *sides[] = {unpaired, &open};
    for (size_t side = 0; side < COUNT_OF(sides); side++) {
        FOR_EACH (exposed, *sides[side]) {
            map_put(arena, &election.unpaired[side], exposed_plain_id(arena, exposed), exposed);
            family_of(&election, exposed)->unpaired[side]++;
        }
    }
    for (size_t side = 0; side < COUNT_OF(sides); side++) {
        FOR_EACH (exposed, *sides[side])
            try_prefixes(&election, exposed, side);
    }
    FOR_EACH (exposed, *unpaired) {
        const Family *family = family_of(&election, exposed);
        if (is_clear(family))
            respell(arena, family->best, exposed);
    }
}
