#include "flow/decode/revise.h"

#define OWN(arena, copy, original, list)              \
    do {                                              \
        (copy)->list = (__typeof__((copy)->list)){0}; \
        FOR_EACH (item, (original)->list)             \
            VEC_PUSH(arena, &(copy)->list, *item);    \
    } while (0)

Catalog *revise_catalog(Arena *arena, const Catalog *original) {
    Catalog *copy = arena_copy(arena, original, sizeof *original);
    copy->arena = arena;
    OWN(arena, copy, original, models);
    OWN(arena, copy, original, side_files);
    OWN(arena, copy, original, hidden);
    return copy;
}

Model *revise_model(Catalog *copy, size_t position) {
    const Model *original = copy->models.items[position];
    Model *model = copy->models.items[position] = arena_copy(copy->arena, original, sizeof *original);
    OWN(copy->arena, model, original, files);
    FOR_EACH (file, model->files)
        *file = arena_copy(copy->arena, *file, sizeof **file);
    FOR_EACH (file, copy->side_files)
        file->owner = file->owner == original ? model : file->owner;
    return model;
}

void revise_side_file(Catalog *copy, SideFile file) {
    FOR_EACH (known, copy->side_files) {
        if (string_equal(known->path, file.path)) {
            *known = file;
            return;
        }
    }
    VEC_PUSH(copy->arena, &copy->side_files, file);
}

void revise_text(Catalog *copy, const SideFile *file, Span text) {
    SideFile revised = *file;
    revised.bytes =
        bytes_memory(copy->arena, file->bytes->name, arena_copy(copy->arena, text.start, text.length), text.length);
    revise_side_file(copy, revised);
}
