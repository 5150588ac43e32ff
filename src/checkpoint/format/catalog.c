#include "checkpoint/format/catalog.h"
#include "core/base/text.h"

Catalog *catalog_new(Arena *arena, const char *path) {
    Catalog *catalog = NEW(arena, Catalog);
    *catalog = (Catalog){.arena = arena, .path = arena_string(arena, path), .step = NO_STEP, .progress = NO_STEP};
    return catalog;
}

Model *catalog_add_model(Catalog *catalog, const Format *format, const char *folder) {
    Model *model = NEW(catalog->arena, Model);
    *model = (Model){.format = format, .folder = arena_string(catalog->arena, folder)};
    VEC_PUSH(catalog->arena, &catalog->models, model);
    return model;
}

Error *catalog_add_entry(Catalog *catalog, Model *model, Entry entry) {
    if (++catalog->entry_count > MAX_TENSORS)
        return error_new("%s: more than the limit of 1,000,000 tensors", catalog->path);
    VEC_PUSH(catalog->arena, &model->entries, entry);
    return NULL;
}

void catalog_hide(Catalog *catalog, const char *path, const char *reason) {
    VEC_PUSH(catalog->arena, &catalog->hidden, (HiddenFile){arena_string(catalog->arena, path), reason});
}

const SideFile *catalog_side_file(const Catalog *catalog, const char *path) {
    FOR_EACH (file, catalog->side_files) {
        if (string_equal(file->path, path))
            return file;
    }
    return NULL;
}
