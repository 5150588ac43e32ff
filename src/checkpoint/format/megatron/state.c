/* What the readers and the layouts of Megatron's family share. */
#include "checkpoint/format/megatron/megatron.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define TRACKER_FILE "latest_checkpointed_iteration.txt"
#define MAX_DIGITS 9

const char *megatron_add_tracker(Catalog *catalog, int64_t iteration) {
    Arena *arena = catalog->arena;
    const char *text = iteration ? arena_format(arena, "%" PRId64, iteration) : "release";
    const Bytes *bytes = bytes_memory(arena, TRACKER_FILE, text, strlen(text));
    VEC_PUSH(arena, &catalog->side_files, (SideFile){.path = TRACKER_FILE, .bytes = bytes});
    return iteration ? arena_format(arena, "iter_%07" PRId64, iteration) : text;
}

void megatron_place_model(Catalog *catalog, Model *model, const char *iteration_folder, const char *rank_folder) {
    model->folder = path_join(catalog->arena, iteration_folder, rank_folder);
    model->qualifier = arena_format(catalog->arena, "%s/", rank_folder);
}

uint64_t state_count(const Pickle *mapping, const char *key) {
    int64_t value = 0;
    return pickle_to_int(pickle_get(mapping, key), &value) && value > 0 ? (uint64_t)value : 0;
}

bool name_has_numbers(const char *name, const char *pattern, uint64_t *numbers) {
    for (; *pattern; pattern++) {
        if (*pattern != '#') {
            if (*name++ != *pattern)
                return false;
            continue;
        }
        size_t digits = strspn(name, "0123456789");
        if (!digits || digits > MAX_DIGITS)
            return false;
        if (numbers)
            *numbers++ = strtoull(name, NULL, 10);
        name += digits;
    }
    return !*name;
}
