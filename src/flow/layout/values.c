/* What a layer's file holds besides tensors, such as a module's extra state. A layout carries it over or refuses it. */
#include "flow/layout/layout_private.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_DEPTH = 16 };

typedef struct {
    Arena *arena;
    const Layer *layer;
    uint64_t rank, rank_count;
    Map tensors, holders; /* the names of this rank's tensors, and of what they lie in */
    Map by_key;
    LayerValues *values;
} Gatherer;

static Error *gather_dict(Gatherer *gatherer, const Pickle *dict, const char *prefix, unsigned depth) {
    Arena *arena = gatherer->arena;
    for (size_t i = 0; i < pickle_dict_length(dict); i++) {
        const Pickle *key = pickle_key_at(dict, i), *node = pickle_value_at(dict, i);
        int64_t number = 0;
        const char *name = pickle_string(key)            ? arena_format(arena, "%s%s", prefix, key->text)
                           : pickle_to_int(key, &number) ? arena_format(arena, "%s%" PRId64, prefix, number)
                                                         : arena_format(arena, "%s#%zu", prefix, i);
        if (map_get(&gatherer->tensors, name))
            continue;
        if (map_get(&gatherer->holders, name) && pickle_has_items(node)) {
            if (depth == MAX_DEPTH)
                return error_new("\"%s\" in %s nests too deeply", name, layer_file(gatherer->layer, gatherer->rank));
            TRY(gather_dict(gatherer, node, arena_format(arena, "%s.", name), depth + 1));
            continue;
        }
        const Pickle **ranks = map_get(&gatherer->by_key, name);
        if (!ranks) {
            ranks = NEW_ARRAY(arena, const Pickle *, gatherer->rank_count);
            map_put(arena, &gatherer->by_key, name, ranks);
            VEC_PUSH(arena, gatherer->values, (LayerValue){name, gatherer->layer, ranks});
        }
        ranks[gatherer->rank] = node;
    }
    return NULL;
}

Error *layer_values(const Conversion *conversion, const Layer *layer, LayerValues *values) {
    Arena *arena = conversion->arena;
    Gatherer gatherer = {
        .arena = arena, .layer = layer, .rank_count = conversion->transformer.pipeline->rank_count, .values = values};
    *values = (LayerValues){0};
    for (; gatherer.rank < gatherer.rank_count; gatherer.rank++) {
        AUTO(arena) Arena *scratch = arena_new();
        const Model *model = layer->ranks[gatherer.rank];
        gatherer.tensors = gatherer.holders = (Map){0};
        FOR_EACH (entry, model->entries) {
            map_put(scratch, &gatherer.tensors, entry->name, entry);
            for (const char *dot = entry->name; (dot = strchr(dot, '.')); dot++)
                map_put_bytes(scratch, &gatherer.holders, entry->name, (size_t)(dot - entry->name), entry);
        }
        TRY(gather_dict(&gatherer, torch_root(model->files.items[0]->detail), "", 0));
    }
    return NULL;
}

Error *layer_refuse_values(const Conversion *conversion, const Layer *layer, const char *target) {
    LayerValues values;
    TRY(layer_values(conversion, layer, &values));
    FOR_EACH (value, values) {
        /* Transformer Engine's scaling history, which no other runtime uses. */
        if (!pickle_is(value->ranks[0], PICKLE_NONE) && !string_ends(value->key, "_extra_state"))
            return error_new("%s has no place for \"%s\" in %s", target, value->key, layer_file(layer, 0));
    }
    return NULL;
}

/* A storage would be looked for in another file than its own. */
static Error *refuse_storage(void *context, const Pickle *parent, const Pickle *key, const Pickle **node) {
    (void)context, (void)parent, (void)key;
    return pickle_is(*node, PICKLE_PERSISTENT) ? error_new("it holds a bare storage") : NULL;
}

Error *value_recut(const LayerValue *value, uint64_t rank_count, uint64_t degree, const Pickle **ranks) {
    AUTO(arena) Arena *scratch = arena_new();
    Text first = {0};
    for (uint64_t rank = 0; rank < rank_count; rank++) {
        const char *file = layer_file(value->layer, rank);
        if (!value->ranks[rank])
            return error_new("\"%s\" differs between ranks: %s lacks it", value->key, file);
        Text text = {.arena = scratch};
        TRY_IN(pickle_write(value->ranks[rank], refuse_storage, NULL, &text), "\"%s\" in %s", value->key, file);
        first = rank ? first : text;
        if (degree != rank_count && !string_ends(value->key, "_extra_state") &&
            (text.length != first.length || memcmp(text.data, first.data, text.length) != 0))
            return error_new("\"%s\" in %s is no tensor, and differs between ranks\nKeep --tp %" PRIu64, value->key,
                             file, rank_count);
    }
    for (uint64_t rank = 0; rank < degree; rank++)
        ranks[rank] = value->ranks[rank * rank_count / degree];
    return NULL;
}
