#include "checkpoint/container/pickle/pickle.h"

#include <string.h>

Pickle *pickle_new(Arena *arena, PickleKind kind) {
    Pickle *node = NEW(arena, Pickle);
    node->kind = kind;
    return node;
}

Pickle *pickle_new_bool(Arena *arena, bool value) {
    Pickle *node = pickle_new(arena, PICKLE_BOOL);
    node->integer = value;
    return node;
}

Pickle *pickle_new_int(Arena *arena, int64_t value) {
    Pickle *node = pickle_new(arena, PICKLE_INT);
    node->integer = value;
    return node;
}

Pickle *pickle_new_float(Arena *arena, double value) {
    Pickle *node = pickle_new(arena, PICKLE_FLOAT);
    node->number = value;
    return node;
}

static Pickle *new_text(Arena *arena, PickleKind kind, const char *text) {
    Pickle *node = pickle_new(arena, kind);
    node->text = text;
    node->count = (uint32_t)strlen(text);
    return node;
}

Pickle *pickle_new_string(Arena *arena, const char *string) {
    return new_text(arena, PICKLE_STRING, arena_string(arena, string));
}

Pickle *pickle_new_global(Arena *arena, const char *module, const char *name) {
    return new_text(arena, PICKLE_GLOBAL, arena_format(arena, "%s\n%s", module, name));
}

Pickle *pickle_new_tensor(Arena *arena, const Tensor *tensor) {
    Pickle *node = pickle_new(arena, PICKLE_TENSOR);
    node->tensor = tensor;
    return node;
}

/* What can grow has room for the next power of two, so that a node need not store its capacity. */
static size_t capacity_for(PickleKind kind, size_t count) {
    bool can_grow = kind == PICKLE_LIST || kind == PICKLE_DICT || kind == PICKLE_SET;
    return can_grow && count > 1 ? (size_t)1 << (64 - __builtin_clzll(count - 1)) : count;
}

Pickle *pickle_new_items(Arena *arena, PickleKind kind, const Pickle *const *items, size_t count) {
    Pickle *node = pickle_new(arena, kind);
    node->count = (uint32_t)count;
    if (count) {
        node->items = NEW_ARRAY(arena, const Pickle *, capacity_for(kind, count));
        memcpy(node->items, items, count * sizeof *items);
    }
    return node;
}

Pickle *pickle_new_shape(Arena *arena, const uint64_t *shape, unsigned rank) {
    const Pickle *items[MAX_RANK];
    for (unsigned axis = 0; axis < rank; axis++)
        items[axis] = pickle_new_int(arena, (int64_t)shape[axis]);
    return pickle_new_items(arena, PICKLE_TUPLE, items, rank);
}

Pickle *pickle_new_object(Arena *arena, PickleCall call, const Pickle *callable, const Pickle *arguments) {
    const Pickle *parts[PART_COUNT] = {callable, arguments ? arguments : pickle_new(arena, PICKLE_TUPLE)};
    Pickle *node = pickle_new_items(arena, PICKLE_OBJECT, parts, PART_COUNT);
    node->call = call;
    return node;
}

Pickle *pickle_new_ordered_dict(Arena *arena) {
    Pickle *node = pickle_new_object(arena, CALL_REDUCE, pickle_new_global(arena, "collections", "OrderedDict"), NULL);
    node->items[PART_DICT] = pickle_new(arena, PICKLE_DICT);
    return node;
}

static Pickle *copy_node(Arena *arena, const Pickle *node) {
    Pickle *copy = pickle_has_items(node) ? pickle_new_items(arena, node->kind, node->items, node->count)
                                          : arena_copy(arena, node, sizeof *node);
    copy->call = node->call;
    copy->is_unshared = false;
    return copy;
}

Pickle *pickle_copy(Arena *arena, const Pickle *node) {
    Pickle *copy = copy_node(arena, node);
    for (PicklePart part = PART_LIST; node->kind == PICKLE_OBJECT && part <= PART_STATE; part++)
        if (pickle_has_items(node->items[part]))
            copy->items[part] = copy_node(arena, node->items[part]);
    return copy;
}

static Pickle *growing_part(Arena *arena, Pickle *object, PicklePart part, PickleKind kind) {
    if (!object->items[part])
        object->items[part] = pickle_new(arena, kind);
    return (Pickle *)object->items[part];
}

void pickle_append(Arena *arena, Pickle *sequence, const Pickle *item) {
    if (sequence->kind == PICKLE_OBJECT)
        sequence = growing_part(arena, sequence, PART_LIST, PICKLE_LIST);
    size_t capacity = capacity_for(sequence->kind, sequence->count);
    if (sequence->count == capacity)
        sequence->items = arena_reserve(arena, sequence->items, &capacity, max_u64(1, 2 * capacity), sizeof item);
    sequence->items[sequence->count++] = item;
}

void pickle_add(Arena *arena, Pickle *mapping, const Pickle *key, const Pickle *value) {
    if (mapping->kind == PICKLE_OBJECT)
        mapping = growing_part(arena, mapping, PART_DICT, PICKLE_DICT);
    pickle_append(arena, mapping, key);
    pickle_append(arena, mapping, value);
}

void pickle_set(Arena *arena, Pickle *mapping, const char *key, const Pickle *value) {
    if (mapping->kind == PICKLE_OBJECT) {
        bool has_items = mapping->items[PART_DICT] || pickle_is_object(mapping, "collections", "OrderedDict");
        PicklePart part = has_items ? PART_DICT : PART_STATE;
        if (!pickle_is(mapping->items[part], PICKLE_DICT))
            mapping->items[part] = NULL;
        mapping = growing_part(arena, mapping, part, PICKLE_DICT);
    }
    for (size_t at = mapping->count; at >= 2; at -= 2) {
        if (string_equal(pickle_string(mapping->items[at - 2]), key)) {
            mapping->items[at - 1] = value;
            return;
        }
    }
    pickle_add(arena, mapping, pickle_new_string(arena, key), value);
}

void pickle_map_put(Arena *arena, Map *map, const Pickle *node, const void *value) {
    map_put_bytes(arena, map, arena_copy(arena, &node, sizeof node), sizeof node, value);
}
