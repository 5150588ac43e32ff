#include "checkpoint/format/pytree.h"
#include "checkpoint/naming/keys.h"
#include "checkpoint/naming/pytree.h"
#include "core/base/map.h"

#include <string.h>

static Error *read_step(Scan *scan, Entry *entry) {
    const Tensor *tensor = entry->tensor;
    DTypeKind kind = tensor ? dtype_info(tensor->dtype)->kind : KIND_FLOAT;
    if (!key_is_step(entry->name) || (kind != KIND_SIGNED && kind != KIND_UNSIGNED) || tensor->rank)
        return NULL;
    uint8_t element[sizeof(int64_t)];
    TRY(tensor_read(tensor, scan->reading, NULL, 0, tensor->size, element));
    WideInteger step = dtype_load_integer(tensor->dtype, element);
    entry->is_train_state = true;
    if ((scan->catalog->step == NO_STEP || string_equal(entry->name, "step")) && step >= 0 && step <= INT64_MAX)
        scan->catalog->step = (int64_t)step;
    return NULL;
}

Error *pytree_finish_model(Scan *scan, Model *model) {
    AUTO(arena) Arena *scratch = arena_new();
    Strings names = {0};
    Map seen = {0};
    FOR_EACH (entry, model->entries) {
        if (map_put(scratch, &seen, entry->name, entry))
            return error_new("two arrays would both be named \"%s\"\nRename one of them", entry->name);
        VEC_PUSH(scratch, &names, entry->name);
    }
    const bool *is_train_state = pytree_find_train_state(scratch, names.items, names.count);
    model->all_weights = true;
    FOR_EACH (entry, model->entries) {
        const char *dot = strchr(entry->name, '.');
        entry->top = dot ? arena_substring(scan->arena, entry->name, (size_t)(dot - entry->name)) : NULL;
        entry->is_train_state |= *is_train_state++;
        /* The top key alone must not make training state of what the whole tree shows to be a weight. */
        if (!entry->is_train_state && key_is(entry->top, KEY_TRAIN_STATE))
            entry->top = "";
        TRY(read_step(scan, entry));
    }
    return NULL;
}
