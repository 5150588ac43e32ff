/* Megatron-LM finds a checkpoint through a tracker file that names an iteration's folder. Without one it starts from
 * random weights. */
#include "checkpoint/format/mcore.h"
#include "checkpoint/naming/files.h"
#include "core/base/text.h"

#include <inttypes.h>
#include <string.h>

const char *megatron_add_tracker(Catalog *catalog, int64_t iteration, const Model *owner) {
    Arena *arena = catalog->arena;
    const char *text = iteration ? arena_format(arena, "%" PRId64, iteration) : MEGATRON_RELEASE_FOLDER;
    SideFile tracker = {.path = MEGATRON_TRACKER_FILE,
                        .bytes = bytes_memory(arena, MEGATRON_TRACKER_FILE, text, strlen(text)),
                        .owner = owner};
    SideFile *earlier = (SideFile *)catalog_side_file(catalog, MEGATRON_TRACKER_FILE);
    if (earlier)
        *earlier = tracker;
    else
        VEC_PUSH(arena, &catalog->side_files, tracker);
    return iteration ? arena_format(arena, "iter_%07" PRId64, iteration) : text;
}

void mcore_add_iteration(Catalog *catalog) {
    const SideFile *marker = catalog_side_file(catalog, MCORE_MARKER);
    if (catalog->archive || !marker || !marker->owner || !marker->owner->all_weights)
        return;
    /* NeMo names its folders otherwise, and is given them directly. An export has a tracker instead of the name. */
    const char *name = path_base(catalog->path);
    uint64_t iteration = 0;
    if (!name_has_numbers(name, "iter_#", &iteration) && !string_equal(name, MEGATRON_RELEASE_FOLDER)) {
        if (!catalog_side_file(catalog, MEGATRON_TRACKER_FILE))
            return;
        iteration = catalog->step == NO_STEP ? 0 : (uint64_t)catalog->step;
    }
    catalog->iteration_folder = megatron_add_tracker(catalog, (int64_t)iteration, marker->owner);
}
