/* The scores by which Lightning's ModelCheckpoint ranks its files. Each file lists those that were kept when it was
 * saved, itself among them, under "callbacks.ModelCheckpoint{'monitor': 'val_loss', ...}.best_k_models.PATH". */
#include "core/base/text.h"
#include "core/tensor/decoded.h"
#include "flow/source/save_private.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const Tensor *find_score(Arena *arena, const Catalog *catalog, const char *name) {
    const char *monitor = arena_format(arena, "{'monitor': '%s',", name);
    FOR_EACH (model, catalog->models) {
        if (!(*model)->files.count)
            continue;
        /* A metric such as "val/acc" in the pattern of its names puts each file in a folder of its own. */
        const char *path =
            catalog->file_name ? catalog->path : path_join(arena, catalog->path, (*model)->files.items[0]->name);
        const char *endings[] = {arena_format(arena, "/%s/%s", path_base(path_folder(arena, path)), path_base(path)),
                                 arena_format(arena, "/%s", path_base(path))};
        for (size_t i = 0; i < COUNT_OF(endings); i++) {
            FOR_EACH (entry, (*model)->entries) {
                if (entry->tensor && strstr(entry->name, monitor) && strstr(entry->name, "}.best_k_models.") &&
                    string_ends(entry->name, endings[i]))
                    return entry->tensor;
            }
        }
    }
    return NULL;
}

static Error *read_number(const Tensor *tensor, Cache *cache, double *value) {
    AUTO(reading) Reading *reading = reading_new(cache);
    if (!reading)
        return error_no_memory();
    return reading_finish(reading, tensor_read_values(tensor, reading, 0, 1, value));
}

Error *save_callback_score(Save *save, const char *name, double *value) {
    AUTO(arena) Arena *scratch = arena_new();
    Opened opened = {.save = save};
    *value = NAN;
    TRY(saves_open(scratch, &opened, 1, NEED_SOURCE));
    if (!opened.source || opened.facts.state != SAVE_WHOLE)
        return NULL;
    const Tensor *score = find_score(scratch, opened.source->catalog, name);
    if (!score || !dtype_is_averaged(score->dtype) || tensor_element_count(score) != 1)
        return NULL;
    TRY(read_number(score, save->rules.cache, value));
    pthread_mutex_lock(&save->asking);
    save->metric = *value;
    snprintf(save->metric_name, sizeof save->metric_name, "%s", name);
    pthread_mutex_unlock(&save->asking);
    return NULL;
}
