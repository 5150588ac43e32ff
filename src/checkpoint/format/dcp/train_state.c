/* Which values of a distributed checkpoint are training state: by their keys, or by an optimiser's form. */
#include "checkpoint/format/dcp/dcp_private.h"
#include "checkpoint/naming/keys.h"

#include <string.h>

#define GROUPS "param_groups"
#define STATE "state"

/* The optimiser may lie deep, as in {"app": {"model": ..., "optim": ...}}. The last key is another matter: a model's
 * own parameter may be called anything. */
static bool has_state_key(const DcpValue *value) {
    size_t depth = pickle_length(value->path), budget = strlen(value->name);
    if (depth == 0)
        return key_is(value->name, KEY_FLAT_TRAIN_STATE);
    for (size_t i = 0; i < depth && i < MAX_NESTING; i++) {
        const Pickle *node = pickle_at(value->path, i);
        const char *key = node->count <= budget ? pickle_string(node) : NULL;
        if (!key)
            break;
        budget -= strlen(key);
        bool may_be_weight = i + 1 == depth && (dtype_is_averaged(value->dtype) || strchr(key, '.'));
        if (!may_be_weight && key_is(key, KEY_TRAIN_STATE))
            return true;
    }
    return false;
}

/* The next place, from `from` on, where the word is a whole part of the dotted name; or NULL. */
static const char *find_part(const char *name, const char *from, const char *word) {
    for (const char *at = from; (at = strstr(at, word)); at++) {
        if ((at == name || at[-1] == '.') && (at[strlen(word)] == '.' || !at[strlen(word)]))
            return at;
    }
    return NULL;
}

static bool lies_in_optimiser(const Map *optimisers, const char *name, const char *word) {
    for (const char *at = name; (at = find_part(name, at, word)); at++) {
        if (map_get_bytes(optimisers, name, (size_t)(at - name)))
            return true;
    }
    return false;
}

/* Optimizer.state_dict() has "state" beside "param_groups", whatever key it is saved under. */
void dcp_mark_train_state(DcpMetadata *metadata) {
    AUTO(arena) Arena *scratch = arena_new();
    Map optimisers = {0}; /* by what their names start with */
    FOR_EACH (value, metadata->values) {
        const char *groups = find_part(value->name, value->name, GROUPS);
        if (groups)
            map_put_bytes(scratch, &optimisers, value->name, (size_t)(groups - value->name), value);
    }
    FOR_EACH (value, metadata->values)
        value->is_train_state = has_state_key(value) || lies_in_optimiser(&optimisers, value->name, GROUPS) ||
                                lies_in_optimiser(&optimisers, value->name, STATE);
}
