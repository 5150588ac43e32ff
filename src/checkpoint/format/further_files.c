/* Files that may hold weights, under names that no stock loader looks for. Alone they are the checkpoint's models.
 * Beside its models each is a copy, which is hidden; a side file; or further weights, which are averaged too. */
#include "checkpoint/container/zip/zip.h"
#include "checkpoint/format/scan_private.h"
#include "checkpoint/naming/files.h"
#include "core/base/map.h"

#include <string.h>

enum { LAST_PREFERENCE = 5, MAX_ORIGINALS = 16, NEMO_HASH_DIGITS = 32 };
#define LFS_POINTER "version https://git-lfs"

typedef struct {
    Scan *scan;
    Arena *scratch;
    bool is_nemo;
    size_t main_count;   /* the models that the walk found */
    Map stems;           /* the model of each */
    Map shards;          /* the paths that an index has dealt with */
    const Bytes *a_text; /* a file that only its name makes a checkpoint */
} Sorter;

/* "a.safetensors", "a.fp16.safetensors" and "a.pt" are usually one model. */
static const char *model_stem(Arena *arena, const char *path) {
    const char *index = strstr(path_base(path), ".index.");
    char *stem = arena_substring(arena, path, index ? (size_t)(index - path) : strlen(path));
    *(char *)path_extension(stem) = '\0';
    if (string_matches(path_extension(stem), ".fp16 .bf16 .fp32"))
        *(char *)path_extension(stem) = '\0';
    return stem;
}

static int preference(const char *path) {
    if (name_is(path_base(path), NAME_INDEX))
        return strstr(path, ".safetensors") ? 0 : 1;
    return (string_ends(path, ".safetensors") ? 2 : 4) + string_matches(path, "*.fp16.* *.bf16.* *.fp32.*");
}

static const char *own_name(const Model *model) {
    return model->index_name ? model->index_name : model->files.count ? model->files.items[0]->name : NULL;
}

static void note_stem(Sorter *sorter, const Model *model) {
    Arena *scratch = sorter->scratch;
    const char *stem = own_name(model) ? model_stem(scratch, path_join(scratch, model->folder, own_name(model))) : NULL;
    if (stem && !map_get(&sorter->stems, stem))
        map_put(scratch, &sorter->stems, stem, model);
}

static void note_shards(Sorter *sorter, const Model *model) {
    FOR_EACH (file, model->files)
        map_put(sorter->scratch, &sorter->shards, path_join(sorter->scratch, model->folder, (*file)->name), sorter);
}

/* The model that loaders take in preference to this file, or NULL. */
static const Model *find_rival(const Sorter *sorter, const char *path) {
    int kind = name_model_kind(path_base(path));
    const char *folder = path_folder(sorter->scratch, path);
    for (size_t i = 0; kind >= 0 && i < sorter->main_count; i++) {
        const Model *model = sorter->scan->catalog->models.items[i];
        /* A file that a config names stands for the first kind. */
        int own = own_name(model) ? name_model_kind(own_name(model)) : -1;
        if (string_equal(model->folder, folder) && (own < 0 ? 0 : own) == kind)
            return model;
    }
    return map_get(&sorter->stems, model_stem(sorter->scratch, path));
}

/* NeMo puts a random hash before an artifact's name. */
static const char *without_hash(const char *name) {
    bool has_hash = strspn(name, "0123456789abcdef") == NEMO_HASH_DIGITS && name[NEMO_HASH_DIGITS] == '_';
    return has_hash ? name + NEMO_HASH_DIGITS + 1 : name;
}

static Error *add_model(Sorter *sorter, const char *path, bool is_extra) {
    Scan *scan = sorter->scan;
    int64_t step = scan->catalog->step;
    Model *model = NULL;
    TRY(scan_model(scan, path, &model));
    note_stem(sorter, model);
    note_shards(sorter, model);
    if (!is_extra)
        return NULL;
    scan->catalog->step = step;
    const char *name = sorter->is_nemo ? without_hash(path_base(path)) : path_base(path);
    model->is_extra = true;
    model->qualifier = arena_format(scan->arena, "%s/", path_join(sorter->scratch, model->folder, name));
    return NULL;
}

static Error *pass_through(const Sorter *sorter, const char *path, bool is_train_state, bool holds_weights) {
    Catalog *catalog = sorter->scan->catalog;
    size_t count = catalog->side_files.count;
    TRY(scan_side_files(sorter->scan, path, false, is_train_state, NULL));
    if (catalog->side_files.count > count)
        catalog->side_files.items[count].holds_weights = holds_weights;
    return NULL;
}

static Error *hide(const Sorter *sorter, const char *path) {
    catalog_hide(sorter->scan->catalog, path, UNAVERAGED);
    return NULL;
}

/* A pickle spells NumPy's dtypes as the strings f2, f4 and f8, after a length of one or four bytes. */
static Error *mentions_float_arrays(const Sorter *sorter, const Bytes *bytes, bool *does) {
    AUTO(arena) Arena *scratch = arena_new();
    size_t length = min_u64(bytes->size, MIB);
    char *head = NEW_ARRAY(scratch, char, length + 1);
    TRY(bytes_read(bytes, sorter->scan->reading, 0, length, head));
    bool has_array = memmem(head, length, "_reconstruct", 12) || memmem(head, length, "_frombuffer", 11);
    *does = false;
    for (const char *width = "248"; has_array && *width; width++)
        *does |= memmem(head, length, (char[]){2, 'f', *width}, 3) ||
                 memmem(head, length, (char[]){2, 0, 0, 0, 'f', *width}, 6);
    return NULL;
}

static Error *pass_without_tensors(const Sorter *sorter, const char *path, const Bytes *bytes, bool is_train_state) {
    bool has_arrays = false;
    is_train_state |= name_is(path_base(path), NAME_LIKELY_TRAIN_STATE);
    if (!is_train_state)
        TRY(mentions_float_arrays(sorter, bytes, &has_arrays));
    return pass_through(sorter, path, is_train_state, has_arrays);
}

/* A file that is in no format of weights, though it is named like one. */
static Error *sort_unread(Sorter *sorter, const char *path, const Bytes *bytes, const Format *archive) {
    enum { PICKLE_START = 0x80 };
    char head[PROBE_BYTES + 1] = {0};
    size_t length = min_u64(bytes->size, PROBE_BYTES);
    TRY(bytes_read(bytes, sorter->scan->reading, 0, length, head));
    bool is_text = length && strlen(head) == length && !string_starts(head, LFS_POINTER);
    if (is_text && !archive && !string_ends(path, ".safetensors") && (uint8_t)*head != PICKLE_START) {
        sorter->a_text = bytes;
        return pass_through(sorter, path, false, false);
    }
    if (!sorter->main_count && !string_ends(path, ".nemo"))
        return scan_unknown_format(sorter->scan, bytes);
    if ((uint8_t)*head == PICKLE_START)
        return pass_without_tensors(sorter, path, bytes, false);
    return sorter->is_nemo ? pass_through(sorter, path, false, true) : hide(sorter, path);
}

/* A zip that is whole, and yet no checkpoint, is a program such as TorchScript. Anything else is damaged. */
static bool is_whole_zip(const Sorter *sorter, const Bytes *bytes) {
    AUTO(arena) Arena *scratch = arena_new();
    ZipArchive archive;
    AUTO(error) Error *error = zip_read_directory(scratch, bytes, sorter->scan->reading, &archive);
    return !error;
}

static Error *find_original(const Sorter *sorter, const char *path, const Model *model, const Model *rival,
                            bool *is_copy) {
    Scan *scan = sorter->scan;
    if (rival)
        TRY(model_is_copy(scan->reading, model, rival, true, is_copy));
    bool is_needed = sorter->is_nemo || name_is(path_base(path), NAME_FURTHER_MODEL);
    for (size_t i = 0; !is_needed && !*is_copy && i < min_u64(sorter->main_count, MAX_ORIGINALS); i++)
        TRY(model_is_copy(scan->reading, model, scan->catalog->models.items[i], false, is_copy));
    return NULL;
}

static Error *sort_by_contents(Sorter *sorter, const char *path, const Bytes *bytes, const Model *rival) {
    AUTO(arena) Arena *scratch = arena_new();
    Scan trial = scan_for_trial(sorter->scan, scratch);
    Model *model = NULL;
    AUTO(error) Error *error = scan_model(&trial, path, &model);
    if (error && ((error_is_from_system(error) && !rival) || !(rival || is_whole_zip(sorter, bytes))))
        return STEAL(error);
    if (error)
        return sorter->is_nemo && !rival ? pass_through(sorter, path, false, true) : hide(sorter, path);

    bool has_weights = false, has_train_state = false, is_copy = false;
    FOR_EACH (entry, model->entries) {
        has_weights |= entry_is_float_weight(entry) || entry->opaque;
        has_train_state |= entry->tensor && dtype_is_averaged(entry->tensor->dtype);
    }
    if (!has_weights && !model->index_name && !rival)
        return pass_without_tensors(sorter, path, bytes, has_train_state);
    TRY(find_original(sorter, path, model, rival, &is_copy));
    if (!is_copy && has_weights)
        return add_model(sorter, path, true);
    FOR_EACH (file, model->files) {
        if (model->index_name)
            hide(sorter, path_join(scratch, model->folder, (*file)->name));
    }
    note_shards(sorter, model);
    return hide(sorter, path);
}

static Error *sort_further_file(Sorter *sorter, const char *path) {
    const char *name = path_base(path);
    const Model *rival = find_rival(sorter, path);
    bool is_index = name_is(name, NAME_INDEX);
    /* These are not worth opening: they may be many, and are never anything but copies. */
    if ((sorter->main_count && !sorter->is_nemo && name_is(path, NAME_WEIGHT_COPY)) || (is_index && rival) ||
        (sorter->scan->catalog->models.count && !is_index && name_is(name, NAME_PIECE) &&
         (sorter->main_count || name_is(name, NAME_SHARD))))
        return hide(sorter, path);
    const Bytes *bytes = NULL;
    const Format *format = NULL;
    TRY(sorter->main_count || rival ? scan_open_side_file(sorter->scan, path, &bytes)
                                    : store_open(sorter->scan->store, path, &bytes));
    if (!bytes)
        return NULL;
    if (!is_index)
        TRY(format_of_file(sorter->scan, bytes, &format));
    if (!is_index && !(format && format->read_file))
        return rival ? hide(sorter, path) : sort_unread(sorter, path, bytes, format);
    return sorter->main_count || rival ? sort_by_contents(sorter, path, bytes, rival) : add_model(sorter, path, false);
}

/* A further file leaves the ids of the model beside it as they are without it. */
static void keep_main_ids(Sorter *sorter) {
    Catalog *catalog = sorter->scan->catalog;
    Map occupied = {0}, crowded = {0}, with_extras = {0};
    FOR_EACH (each, catalog->models) {
        const Model *model = *each;
        if (model->is_extra)
            map_put(sorter->scratch, &with_extras, model->folder, model);
        else if (model->entries.count && map_put(sorter->scratch, &occupied, model->folder, model))
            map_put(sorter->scratch, &crowded, model->folder, model);
    }
    FOR_EACH (each, catalog->models) {
        Model *model = *each;
        if (!model->qualifier && map_get(&with_extras, model->folder) && !map_get(&crowded, model->folder))
            model->qualifier = *model->folder ? arena_format(catalog->arena, "%s/", model->folder) : "";
    }
}

Error *scan_further_files(Scan *scan, const Strings *paths, bool is_nemo) {
    AUTO(arena) Arena *scratch = arena_new();
    Sorter sorter = {.scan = scan, .scratch = scratch, .is_nemo = is_nemo, .main_count = scan->catalog->models.count};
    FOR_EACH (model, scan->catalog->models)
        note_stem(&sorter, *model);
    for (int rank = 0; rank <= LAST_PREFERENCE; rank++) {
        FOR_EACH (path, *paths) {
            if (preference(*path) == rank && !map_get(&sorter.shards, *path))
                TRY(sort_further_file(&sorter, *path));
        }
    }
    keep_main_ids(&sorter);
    return !scan->catalog->models.count && sorter.a_text ? scan_unknown_format(scan, sorter.a_text) : NULL;
}
