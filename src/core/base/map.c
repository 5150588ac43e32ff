#include "core/base/map.h"

#include <string.h>

typedef struct MapSlot {
    const void *key, *value;
    uint32_t hash, length;
} Slot;

static uint64_t stir(uint64_t value) {
    __extension__ unsigned __int128 product = (unsigned __int128)value * 0x9e3779b97f4a7c15ULL;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

uint64_t hash_bytes(const void *data, size_t length) {
    /* An address is a seed that a file cannot know, so it cannot hold names that all collide. */
    uint64_t hash = stir((uintptr_t)&hash_bytes) ^ length;
    const uint8_t *at = data;
    for (; length >= 8; at += 8, length -= 8) {
        uint64_t word;
        memcpy(&word, at, 8);
        hash = stir(hash ^ word);
    }
    return stir(stir(hash ^ load_little_endian(at, (unsigned)length)));
}

static Slot *find(const Map *map, const void *key, uint32_t length, uint32_t hash) {
    for (size_t at = hash;; at++) {
        Slot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->value || (slot->hash == hash && slot->length == length && !memcmp(slot->key, key, length)))
            return slot;
    }
}

static void grow(Arena *arena, Map *map) {
    Map grown = {.count = map->count, .capacity = map->capacity ? map->capacity * 2 : 4};
    grown.slots = NEW_ARRAY(arena, Slot, grown.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        const Slot *slot = &map->slots[i];
        if (slot->value)
            *find(&grown, slot->key, slot->length, slot->hash) = *slot;
    }
    *map = grown;
}

void *map_get_bytes(const Map *map, const void *key, size_t length) {
    return map->count ? (void *)find(map, key, (uint32_t)length, (uint32_t)hash_bytes(key, length))->value : NULL;
}

void *map_put_bytes(Arena *arena, Map *map, const void *key, size_t length, const void *value) {
    if ((map->count + 1) * 4 > map->capacity * 3)
        grow(arena, map);
    uint32_t hash = (uint32_t)hash_bytes(key, length);
    Slot *slot = find(map, key, (uint32_t)length, hash);
    const void *old = slot->value;
    map->count += !old;
    *slot = (Slot){key, value, hash, (uint32_t)length};
    return (void *)old;
}

void *map_get(const Map *map, const char *key) {
    return map_get_bytes(map, key, strlen(key));
}

void *map_put(Arena *arena, Map *map, const char *key, const void *value) {
    return map_put_bytes(arena, map, key, strlen(key), value);
}
