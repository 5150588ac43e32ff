/* Weights that a pickle holds in another form than a tensor. */
#include "checkpoint/format/torch/torch_private.h"
#include "checkpoint/naming/keys.h"

bool torch_float_array(Arena *arena, const Pickle *node, PickledObject *array) {
    const Pickle *shape, *dtype, *data;
    if (pickle_is_object(node, NULL, "_reconstruct")) {
        const Pickle *state = pickle_part(node, PART_STATE);
        shape = pickle_at(state, 1), dtype = pickle_at(state, 2), data = pickle_at(state, 4);
    } else if (pickle_is_object(node, NULL, "_frombuffer")) {
        const Pickle *arguments = pickle_part(node, PART_ARGUMENTS);
        data = pickle_at(arguments, 0), dtype = pickle_at(arguments, 1), shape = pickle_at(arguments, 2);
    } else {
        return false;
    }
    /* Before protocol 3, bytes are a call that encodes a string. It is only compared, so it need not be decoded. */
    if (pickle_is(data, PICKLE_OBJECT))
        data = pickle_at(pickle_part(data, PART_ARGUMENTS), 0);
    const char *code = pickle_string(pickle_at(pickle_part(dtype, PART_ARGUMENTS), 0));
    uint64_t extents[MAX_RANK];
    unsigned rank;
    if (!code || !string_matches(code, "[fc]*") || !data || data->kind < PICKLE_STRING ||
        data->kind > PICKLE_BYTEARRAY || !pickle_to_shape(shape, extents, &rank))
        return false;
    *array = (PickledObject){.is_array = true, .rank = rank, .count = 1};
    for (unsigned axis = 0; axis < rank; axis++) {
        if (!checked_multiply(array->count, extents[axis], &array->count))
            return false;
    }
    array->bytes = bytes_memory(arena, "a NumPy array", data->text, data->count);
    return true;
}

static bool is_weight(const Entry *entry, unsigned rank, uint64_t count) {
    return !entry->is_train_state && !key_is(entry->top, KEY_TRAIN_STATE) &&
           !key_is_record(entry->name, entry->top, rank, count);
}

static Error *list_contents(Catalog *catalog, Model *model, const Bytes *bytes, Reading *reading) {
    TorchFile *file = NEW(catalog->arena, TorchFile);
    Error *error = torch_open(catalog->arena, catalog->arena, bytes, reading, file);
    if (error && error_is_from_system(error))
        return error;
    if (error) {
        error_free(error);
        *file = (TorchFile){0};
        uint64_t offset = 0;
        TRY(pickle_read(catalog->arena, bytes, reading, &offset, &file->root));
        if (offset != bytes->size)
            return error_new("more follows the pickle");
    }
    return torch_list_tensors(catalog, model, NULL, file);
}

Error *torch_holds_weights(const Bytes *bytes, Reading *reading, bool *holds) {
    AUTO(arena) Arena *scratch = arena_new();
    Catalog *catalog = catalog_new(scratch, bytes->name);
    Model *model = catalog_add_model(catalog, &torch_format, "");
    AUTO(error) Error *error = list_contents(catalog, model, bytes, reading);
    reading_drop_chunks(reading);
    *holds = error != NULL;
    if (error)
        return error_is_from_system(error) ? STEAL(error) : NULL;
    FOR_EACH (entry, model->entries) {
        const Tensor *tensor = entry->tensor;
        *holds |= tensor && dtype_is_averaged(tensor->dtype) &&
                  is_weight(entry, tensor->rank, tensor->size / dtype_size(tensor->dtype));
    }
    FOR_EACH (object, model->objects)
        *holds |= is_weight(&object->entry, object->rank, object->count);
    return NULL;
}
