/* An optimiser that trains 16-bit weights keeps its own float32 copy, and writes that over them at its next step. A
 * view has only the template's, so resuming from it would undo the average. */
#include "checkpoint/format/scan_private.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/keys.h"
#include "core/base/map.h"

#include <string.h>

typedef struct {
    Map shapes;     /* of the 16-bit weights */
    uint64_t count; /* their elements */
} Narrow;

static Narrow find_narrow_weights(Arena *arena, const Catalog *catalog) {
    Narrow narrow = {0};
    FOR_EACH (model, catalog->models) {
        FOR_EACH (entry, (*model)->entries) {
            const Tensor *tensor = entry->tensor;
            if (!entry_is_float_weight(entry) || dtype_size(tensor->dtype) != 2 || tensor->size <= 2)
                continue;
            map_put_bytes(arena, &narrow.shapes, tensor->shape, tensor->rank * sizeof *tensor->shape, tensor);
            narrow.count += tensor->size / 2;
        }
    }
    return narrow;
}

/* Under any name: a float32 twin of a 16-bit weight, or of them all, that is none of the optimiser's moments. */
static bool is_wide_twin(const Narrow *narrow, const Entry *entry) {
    const Tensor *tensor = entry->tensor;
    if (!narrow->count || tensor->dtype != DTYPE_F32 || key_is(entry->name, KEY_MOMENT))
        return false;
    return map_get_bytes(&narrow->shapes, tensor->shape, tensor->rank * sizeof *tensor->shape) ||
           (tensor->rank == 1 && tensor->shape[0] >= narrow->count);
}

static bool holds_masters(const Narrow *narrow, const Model *model, bool is_all_state) {
    FOR_EACH (entry, model->entries) {
        bool is_state = is_all_state || entry->is_train_state || key_is(entry->top, KEY_TRAIN_STATE);
        if (!is_state || (entry->tensor && !dtype_is_averaged(entry->tensor->dtype)))
            continue;
        /* Megatron's distributed optimiser always has them, in buffers whose names change with each release. */
        bool is_megatrons = key_is(entry->name, KEY_FLAT_TRAIN_STATE) && !(model->format && model->format->is_pytree);
        if ((model->all_weights && is_megatrons) || key_is(entry->name, KEY_MASTER_WEIGHTS) ||
            (entry->tensor && is_wide_twin(narrow, entry)))
            return true;
    }
    return false;
}

static Error *look_into(Scan *scan, const Narrow *narrow, const SideFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    Scan trial = scan_for_trial(scan, scratch);
    Model *model = catalog_add_model(trial.catalog, NULL, "");
    AUTO(error) Error *error = scan_into_model(&trial, file->path, file->bytes, model);
    if (error && error_is_from_system(error))
        return STEAL(error);
    scan->catalog->hides_train_state = !error && holds_masters(narrow, model, true);
    return NULL;
}

Error *scan_master_weights(Scan *scan) {
    Catalog *catalog = scan->catalog;
    if (catalog->hides_train_state)
        return NULL;
    AUTO(arena) Arena *scratch = arena_new();
    Narrow narrow = find_narrow_weights(scratch, catalog);
    FOR_EACH (model, catalog->models)
        catalog->hides_train_state |= holds_masters(&narrow, *model, false);
    FOR_EACH (file, catalog->side_files) {
        const char *name = path_base(file->path);
        if (!catalog->hides_train_state && file->is_train_state && narrow.count && name_checkpoint_extension(name))
            TRY(look_into(scan, &narrow, file));
    }
    return NULL;
}
