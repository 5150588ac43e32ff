/* A hash table in an arena; {0} is empty. Keys are not copied. Values are never NULL. */
#pragma once

#include "core/base/arena.h"

typedef struct {
    struct MapSlot *slots;
    size_t count, capacity;
} Map;

void *map_get(const Map *map, const char *key);
void *map_get_bytes(const Map *map, const void *key, size_t length);
/* These return the value that was replaced, or NULL. */
void *map_put(Arena *arena, Map *map, const char *key, const void *value);
void *map_put_bytes(Arena *arena, Map *map, const void *key, size_t length, const void *value);

uint64_t hash_bytes(const void *data, size_t length);
