/* How Megatron cuts each tensor over the tensor-parallel ranks, and cutting it again for another degree. */
#include "flow/layout/layout_private.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#define GATE_KEYS "mlp.dense_h_to_4h.weight mlp.dense_h_to_4h.bias"

static const struct {
    LayerRole role;
    Cut cut;
    const char *keys;
} known_cuts[] = {
    {LAYER_EMBEDDING, CUT_ROWS, "word_embeddings.weight"},
    {LAYER_EMBEDDING, CUT_REPLICA, "word_embeddings.norm.* position_embeddings.weight tokentype_embeddings.weight"},
    {LAYER_BLOCK, CUT_ROWS, "self_attention.query_key_value.weight self_attention.query_key_value.bias " GATE_KEYS},
    {LAYER_BLOCK, CUT_COLUMNS, "self_attention.dense.weight mlp.dense_4h_to_h.weight"},
    {LAYER_BLOCK, CUT_REPLICA,
     "input_layernorm.* post_attention_layernorm.* self_attention.dense.bias mlp.dense_4h_to_h.bias "
     "self_attention.rotary_emb.inv_freq"},
    {LAYER_NORM, CUT_REPLICA, "weight bias"},
    {LAYER_HEAD, CUT_ROWS, "lm_head.weight"},
};

static Cut cut_of_rule(const char *rule) {
    return string_ends(rule, ":replica") ? CUT_REPLICA
           : string_ends(rule, ":dim0")  ? CUT_ROWS
           : string_ends(rule, ":dim1")  ? CUT_COLUMNS
                                         : CUT_UNKNOWN;
}

Error *sharded_check_rules(const Strings *rules) {
    FOR_EACH (rule, *rules) {
        if (cut_of_rule(*rule) == CUT_UNKNOWN)
            return error_usage("--tp-rule %s: expected GLOB:replica, GLOB:dim0 or GLOB:dim1", *rule);
    }
    return NULL;
}

/* The user's rules cover only the keys that are not known, so that a broad one cannot spoil those. The last wins. */
static Cut find_cut(const Conversion *conversion, LayerRole role, const char *key) {
    if (role == LAYER_BLOCK && conversion->transformer.is_gated && string_matches(key, GATE_KEYS))
        return CUT_GATED;
    for (size_t i = 0; i < COUNT_OF(known_cuts); i++)
        if (known_cuts[i].role == role && string_matches(key, known_cuts[i].keys))
            return known_cuts[i].cut;
    Cut cut = CUT_UNKNOWN;
    FOR_EACH (rule, conversion->options->given[OPTION_TP_RULE]) {
        if (!fnmatch(arena_substring(conversion->arena, *rule, strrchr(*rule, ':') - *rule), key, 0))
            cut = cut_of_rule(*rule);
    }
    return cut;
}

static const char *describe(Arena *arena, const Tensor *tensor) {
    if (!tensor)
        return "absent";
    return arena_format(arena, "%s %s", dtype_info(tensor->dtype)->name,
                        shape_to_string(arena, tensor->shape, tensor->rank));
}

static Error *check_alike(Arena *arena, const Sharded *sharded) {
    const Tensor *first = sharded->ranks[0];
    for (uint64_t rank = 1; rank < sharded->rank_count; rank++) {
        const Tensor *other = sharded->ranks[rank];
        if (first ? !other || other->dtype != first->dtype || !tensor_same_shape(first, other) : other != NULL)
            return error_new("\"%s\" differs between ranks\n  %s  %s\n  %s  %s", sharded->key,
                             layer_file(sharded->layer, 0), describe(arena, first), layer_file(sharded->layer, rank),
                             describe(arena, other));
    }
    return NULL;
}

Error *sharded_gather(const Conversion *conversion, const Layer *layer, ShardedLayer *gathered) {
    Arena *arena = conversion->arena;
    uint64_t rank_count = conversion->transformer.pipeline->rank_count;
    *gathered = (ShardedLayer){0};
    for (uint64_t rank = 0; rank < rank_count; rank++) {
        FOR_EACH (entry, layer->ranks[rank]->entries) {
            if (!entry->tensor)
                return error_new("\"%s\" in %s is %s", entry->name, layer_file(layer, rank), entry->opaque);
            Sharded *sharded = map_get(&gathered->by_key, entry->name);
            if (!sharded) {
                sharded = NEW(arena, Sharded);
                *sharded = (Sharded){entry->name, layer, find_cut(conversion, layer->role, entry->name),
                                     NEW_ARRAY(arena, const Tensor *, rank_count), rank_count};
                map_put(arena, &gathered->by_key, entry->name, sharded);
                VEC_PUSH(arena, &gathered->tensors, sharded);
            }
            sharded->ranks[rank] = entry->tensor;
        }
    }
    FOR_EACH (sharded, gathered->tensors)
        TRY(check_alike(arena, *sharded));
    return NULL;
}

/* Slice index of count equal ones. */
static Error *take_share(Arena *arena, const Tensor *whole, unsigned axis, uint64_t index, uint64_t count,
                         const Tensor **share) {
    uint64_t length = whole->shape[axis] / count;
    return tensor_slice(arena, whole, axis, index * length, length, share);
}

/* A gated tensor is two tensors stacked in every rank, so each half is joined and cut on its own. */
static Error *recut_pieces(Arena *arena, const Sharded *sharded, uint64_t degree, const Tensor **ranks) {
    unsigned axis = sharded->cut == CUT_COLUMNS, halves = sharded->cut == CUT_GATED ? 2 : 1;
    const Tensor *first = sharded->ranks[0];
    if (first->rank <= axis || first->shape[axis] % halves)
        return error_new("%s cannot be joined along dimension %u", describe(arena, first), axis);

    const Tensor *wholes[2], **parts = NEW_ARRAY(arena, const Tensor *, sharded->rank_count);
    for (unsigned half = 0; half < halves; half++) {
        for (uint64_t rank = 0; rank < sharded->rank_count; rank++)
            TRY(take_share(arena, sharded->ranks[rank], axis, half, halves, &parts[rank]));
        TRY(tensor_join(arena, parts, sharded->rank_count, axis, &wholes[half]));
    }
    if (wholes[0]->shape[axis] % degree)
        return error_new("--tp %" PRIu64 " does not divide its %" PRIu64 " %s", degree, wholes[0]->shape[axis],
                         axis ? "columns" : "rows");
    for (uint64_t rank = 0; rank < degree; rank++) {
        const Tensor *shares[2];
        for (unsigned half = 0; half < halves; half++)
            TRY(take_share(arena, wholes[half], axis, rank, degree, &shares[half]));
        TRY(tensor_join(arena, shares, halves, axis, &ranks[rank]));
    }
    return NULL;
}

Error *sharded_recut(Arena *arena, const Sharded *sharded, uint64_t degree, const Tensor **ranks) {
    const char *file = path_base(layer_file(sharded->layer, 0));
    if (degree == sharded->rank_count || sharded->cut == CUT_REPLICA) {
        for (uint64_t rank = 0; rank < degree; rank++)
            ranks[rank] = sharded->ranks[rank * sharded->rank_count / degree];
        return NULL;
    }
    if (sharded->cut == CUT_UNKNOWN)
        return error_new("it is not known how \"%s\" in %s is cut over ranks\n"
                         "Keep --tp %" PRIu64 ", or give a rule: --tp-rule '%s:replica', or :dim0 or :dim1",
                         sharded->key, file, sharded->rank_count, sharded->key);
    TRY_IN(recut_pieces(arena, sharded, degree, ranks), "\"%s\" in %s", sharded->key, file);
    return NULL;
}
