#include "checkpoint/container/pickle/pickle.h"

#include <string.h>

const char *pickle_string(const Pickle *node) {
    if (!pickle_is(node, PICKLE_STRING) && !pickle_is(node, PICKLE_OLD_STRING))
        return NULL;
    return memchr(node->text, '\0', node->count) ? NULL : node->text;
}

const Pickle *pickle_part(const Pickle *object, PicklePart part) {
    return pickle_is(object, PICKLE_OBJECT) ? object->items[part] : NULL;
}

const char *pickle_global_name(const Pickle *node) {
    return pickle_is(node, PICKLE_GLOBAL) ? strchr(node->text, '\n') + 1 : NULL;
}

bool pickle_is_global(const Pickle *node, const char *module, const char *name) {
    if (!pickle_is(node, PICKLE_GLOBAL))
        return false;
    if (!module)
        return string_equal(pickle_global_name(node), name);
    size_t length = strlen(module);
    return !strncmp(node->text, module, length) && node->text[length] == '\n' && !strcmp(node->text + length + 1, name);
}

bool pickle_is_object(const Pickle *node, const char *module, const char *name) {
    return pickle_is_global(pickle_part(node, PART_CALLABLE), module, name);
}

static const Pickle *argument(const Pickle *object, size_t index) {
    const Pickle *arguments = pickle_part(object, PART_ARGUMENTS);
    return arguments && index < arguments->count ? arguments->items[index] : NULL;
}

static const Pickle *plain_sequence(const Pickle *node) {
    if (pickle_is_object(node, "torch", "Size") || pickle_is_object(node, NULL, "set") ||
        pickle_is_object(node, NULL, "frozenset"))
        node = argument(node, 0);
    else if (pickle_is(node, PICKLE_OBJECT))
        node = node->items[PART_LIST];
    bool is_sequence = pickle_is(node, PICKLE_TUPLE) || pickle_is(node, PICKLE_LIST) || pickle_is(node, PICKLE_SET) ||
                       pickle_is(node, PICKLE_FROZENSET);
    return is_sequence ? node : NULL;
}

size_t pickle_length(const Pickle *sequence) {
    sequence = plain_sequence(sequence);
    return sequence ? sequence->count : 0;
}

const Pickle *pickle_at(const Pickle *sequence, size_t index) {
    sequence = plain_sequence(sequence);
    return sequence && index < sequence->count ? sequence->items[index] : NULL;
}

/* Before protocol 3, bytes are pickled as a call that encodes a string as Latin-1. */
static bool to_raw_bytes(const Pickle *node, uint8_t *raw, size_t size) {
    bool is_encoded = pickle_is_object(node, "_codecs", "encode");
    if (is_encoded)
        node = argument(node, 0);
    if (!pickle_is(node, is_encoded ? PICKLE_STRING : PICKLE_BYTES))
        return false;
    size_t at = 0, length = 0;
    for (; at < node->count && length < size; length++) {
        uint8_t byte = (uint8_t)node->text[at++];
        raw[length] = is_encoded && byte >= 0x80 ? (uint8_t)(byte << 6 | (node->text[at++] & 0x3f)) : byte;
    }
    return at == node->count && length == size;
}

static bool numpy_to_int(const Pickle *scalar, int64_t *value) {
    const char *code = pickle_string(argument(argument(scalar, 0), 0));
    unsigned width = string_equal(code, "i8") ? 8 : string_equal(code, "i4") ? 4 : 0;
    uint8_t raw[8];
    if (!width || !to_raw_bytes(argument(scalar, 1), raw, width))
        return false;
    uint64_t bits = load_little_endian(raw, width);
    *value = width == 4 ? (int32_t)bits : (int64_t)bits;
    return true;
}

bool pickle_to_int(const Pickle *node, int64_t *value) {
    if (pickle_is_object(node, NULL, "scalar"))
        return numpy_to_int(node, value);
    if (argument(node, 0) && !argument(node, 1))
        node = argument(node, 0);
    if (!pickle_is(node, PICKLE_INT) && !pickle_is(node, PICKLE_BOOL))
        return false;
    *value = node->integer;
    return true;
}

const char *pickle_enum_name(const Pickle *node) {
    return pickle_is_object(node, NULL, "getattr") ? pickle_string(argument(node, 1)) : NULL;
}

bool pickle_to_double(const Pickle *node, double *value) {
    int64_t integer;
    if (pickle_is(node, PICKLE_FLOAT))
        *value = node->number;
    else if (pickle_to_int(node, &integer))
        *value = (double)integer;
    else
        return false;
    return true;
}

bool pickle_to_shape(const Pickle *node, uint64_t *shape, unsigned *rank) {
    node = plain_sequence(node);
    if (!node || node->count > MAX_RANK)
        return false;
    for (size_t axis = 0; axis < node->count; axis++) {
        int64_t extent;
        if (!pickle_to_int(node->items[axis], &extent) || extent < 0)
            return false;
        shape[axis] = (uint64_t)extent;
    }
    *rank = node->count;
    return true;
}

bool pickle_is_true(const Pickle *node) {
    if (!node || node->kind == PICKLE_NONE)
        return false;
    if (node->kind == PICKLE_BOOL || node->kind == PICKLE_INT)
        return node->integer != 0;
    if (node->kind == PICKLE_FLOAT)
        return node->number != 0;
    return node->kind == PICKLE_TENSOR || node->count > 0;
}

static const Pickle *attributes(const Pickle *object) {
    const Pickle *state = pickle_part(object, PART_STATE);
    /* A class with __slots__ has a pair: its dict or None, and its slots. */
    if (pickle_is(state, PICKLE_TUPLE) && state->count == 2)
        state = state->items[!pickle_is(state->items[0], PICKLE_DICT)];
    return pickle_is(state, PICKLE_DICT) ? state : NULL;
}

const Pickle *pickle_dict(const Pickle *mapping) {
    if (pickle_is(mapping, PICKLE_DICT))
        return mapping;
    const Pickle *items = pickle_part(mapping, PART_DICT);
    return items ? items : attributes(mapping);
}

size_t pickle_dict_length(const Pickle *mapping) {
    const Pickle *dict = pickle_dict(mapping);
    return dict ? dict->count / 2 : 0;
}

const Pickle *pickle_key_at(const Pickle *mapping, size_t index) {
    const Pickle *dict = pickle_dict(mapping);
    return dict && index < dict->count / 2 ? dict->items[2 * index] : NULL;
}

const Pickle *pickle_value_at(const Pickle *mapping, size_t index) {
    const Pickle *dict = pickle_dict(mapping);
    return dict && index < dict->count / 2 ? dict->items[2 * index + 1] : NULL;
}

static const Pickle *search(const Pickle *dict, const char *key) {
    size_t length = strlen(key);
    for (size_t at = dict ? dict->count : 0; at >= 2; at -= 2) {
        const Pickle *candidate = dict->items[at - 2];
        if (candidate->count == length && string_equal(pickle_string(candidate), key))
            return dict->items[at - 1];
    }
    return NULL;
}

const Pickle *pickle_get(const Pickle *mapping, const char *key) {
    const Pickle *value = search(pickle_dict(mapping), key);
    return value ? value : search(attributes(mapping), key);
}

uint64_t pickle_count(const Pickle *mapping, const char *key) {
    int64_t value = 0;
    return pickle_to_int(pickle_get(mapping, key), &value) && value > 0 ? (uint64_t)value : 0;
}

void *pickle_map_get(const Map *map, const Pickle *node) {
    return map_get_bytes(map, &node, sizeof node);
}
