/* What the readers and the layouts of Megatron's family share. */
#include "checkpoint/format/megatron/megatron.h"
#include "checkpoint/naming/files.h"

#include <inttypes.h>
#include <string.h>

const char *megatron_add_tracker(Catalog *catalog, int64_t iteration) {
    Arena *arena = catalog->arena;
    const char *text = iteration ? arena_format(arena, "%" PRId64, iteration) : "release";
    const Bytes *bytes = bytes_memory(arena, MEGATRON_TRACKER_FILE, text, strlen(text));
    VEC_PUSH(arena, &catalog->side_files, (SideFile){.path = MEGATRON_TRACKER_FILE, .bytes = bytes});
    return iteration ? arena_format(arena, "iter_%07" PRId64, iteration) : text;
}

void megatron_place_model(Catalog *catalog, Model *model, const char *iteration_folder, const char *rank_folder) {
    model->folder = path_join(catalog->arena, iteration_folder, rank_folder);
    model->qualifier = arena_format(catalog->arena, "%s/", rank_folder);
}
