#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/gguf_names.h"
#include "checkpoint/naming/series.h"
#include "checkpoint/naming/steps.h"
#include "core/base/disk.h"
#include "core/base/map.h"
#include "flow/source/hub.h"
#include "flow/source/run_private.h"
#include "flow/source/save_private.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* So many of a series of folders are looked into before the rest are taken to be like them. */
enum { LOOKED_INTO = 3 };
/* Series of files that are opened although their names are not those of checkpoints. */
enum { UNKNOWN_SERIES = 8 };

typedef struct {
    Arena *arena;
    Store *store;
    const char *path;
    Listing listing;
    Map verdicts;      /* by series */
    bool takes_arrays; /* NumPy's files are its checkpoints */
} Folder;

static bool holds_model(Arena *arena, const Listing *listing) {
    return names_of_models(arena, listing).count || listing_find_kind(listing, NAME_MODEL_MARK) ||
           (listing_find(listing, "weights") && listing_find(listing, "context"));
}

/* An npy file with a bare number is rather a layer than a step. */
static bool is_weight_file(const Folder *folder, const StoreItem *item) {
    bool is_array = folder->takes_arrays && name_is(item->name, NAME_ARRAYS) &&
                    (string_ends(item->name, ".npz") || name_place(item->name).unit != UNIT_NONE);
    return !item->is_folder && (is_array || name_may_be_checkpoint(item->name)) &&
           !name_is(item->name, NAME_TRAIN_STATE);
}

static bool has_nothing_but_arrays(Arena *arena, const Listing *listing) {
    FOR_EACH (item, *listing) {
        if (item->is_folder ? string_equal(item->name, CHECKPOINTS_FOLDER)
                            : name_may_be_checkpoint(item->name) && !name_is(item->name, NAME_TRAIN_STATE))
            return false;
    }
    return !holds_model(arena, listing);
}

static bool is_checkpoint_folder(const Folder *folder, const char *name) {
    Listing inner;
    AUTO(error) Error *error = format_list_folder(folder->store, folder->arena, name, &inner);
    /* One that could not be listed may be a checkpoint, and opening it will say what is wrong. */
    if (error)
        return error_number(error) != EACCES && error_number(error) != ENOENT;
    FOR_EACH (item, inner) {
        bool holds_weights =
            name_is(item->name, NAME_ARRAYS) ? name_is(item->name, NAME_ARRAY_WEIGHTS) : is_weight_file(folder, item);
        if (holds_weights && name_step(item->name) == NO_STEP)
            return true;
    }
    if (holds_model(folder->arena, &inner) || format_of_folder(folder->store, name, &inner))
        return true;
    /* Under a bare step, LeRobot and Orbax keep the model one level down. */
    int64_t step;
    FOR_EACH (item, inner) {
        if (item->is_folder && string_to_count(name, &step) && name_step(item->name) == NO_STEP &&
            !name_is(item->name, NAME_TRAIN_STATE) &&
            is_checkpoint_folder(folder, path_join(folder->arena, name, item->name)))
            return true;
    }
    return false;
}

typedef struct {
    size_t looked_into;
    bool are_checkpoints;
} Verdict;

/* One whole checkpoint vouches for its series, so that a long run costs no more, and a damaged one keeps its place. */
static bool is_in_checkpoint_series(Folder *folder, const char *name) {
    const char *series = name_masked(folder->arena, name, MASK_SERIES);
    Verdict *verdict = map_get(&folder->verdicts, series);
    if (!verdict)
        map_put(folder->arena, &folder->verdicts, series, verdict = NEW(folder->arena, Verdict));
    if (!verdict->are_checkpoints && verdict->looked_into++ < LOOKED_INTO)
        verdict->are_checkpoints = is_checkpoint_folder(folder, name);
    return verdict->are_checkpoints;
}

/* A Trainer checkpoint under ZeRO 3 may have its weights nowhere but in DeepSpeed's folder. */
static bool holds_one_zero_tag(const Listing *listing) {
    size_t tags = 0, others = 0;
    FOR_EACH (item, *listing) {
        tags += name_is(item->name, NAME_ZERO_STATE);
        others += !name_is(item->name, NAME_ZERO_STATE) && name_step(item->name) != NO_STEP;
    }
    return tags == 1 && !others && (listing_find(listing, TRAINER_STATE_FILE) || listing_find(listing, "config.json"));
}

/* As "consolidated.00.pth" and "consolidated.01.pth". */
static bool holds_ranks_of_one_save(const Folder *folder) {
    bool has_first = false, has_other = false;
    FOR_EACH (item, folder->listing) {
        NamePlace place = name_place(item->name);
        if (is_weight_file(folder, item) && (place.rank == NO_STEP || place.step != NO_STEP))
            return false;
        has_first |= is_weight_file(folder, item) && place.rank == 0;
        has_other |= is_weight_file(folder, item) && place.rank > 0;
    }
    return has_first && has_other;
}

/* The DeepSpeed state inside a Trainer checkpoint has a step too, but does not make a run of it. */
static bool is_numbered(const Folder *folder, const StoreItem *item, bool has_model) {
    if (has_model && name_is(item->name, NAME_ZERO_STATE))
        return false;
    int64_t step = name_step(item->name);
    if (step == NO_STEP || step == name_step(path_base(folder->path)))
        return false;
    return item->is_folder || is_weight_file(folder, item);
}

static bool may_be_member(Folder *folder, const StoreItem *item, bool has_model) {
    if (item->name[0] == '.')
        return false;
    if (is_numbered(folder, item, has_model))
        return true;
    return !has_model && (item->is_folder ? is_in_checkpoint_series(folder, item->name) : is_weight_file(folder, item));
}

/* The first word of a small file in the folder, or "". */
static const char *read_word(const Folder *folder, const char *name) {
    char text[128] = {0};
    AUTO(descriptor)
    int descriptor = open(path_join(folder->arena, folder->path, name), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0 || read(descriptor, text, sizeof text - 1) <= 0)
        return "";
    return arena_substring(folder->arena, text, strcspn(text, " \r\n"));
}

/* The file that a training job updates after each save. */
static const char *read_tracker(const Folder *folder) {
    const char *tag = read_word(folder, DEEPSPEED_TRACKER_FILE);
    return *tag ? tag : read_word(folder, MEGATRON_TRACKER_FILE);
}

static bool is_gguf(const StoreItem *item) {
    return !item->is_folder && string_ends(item->name, GGUF_EXTENSION);
}

/* A GGUF model counts once, however many parts it has, and not at all where it was converted from what lies beside. */
static void sift_gguf_files(Arena *arena, Folder *folder, bool has_model) {
    Listing kept = {0}, others = {0};
    FOR_EACH (item, folder->listing) {
        const char *first = name_of_first_part(folder->arena, item->name);
        if (!first || !listing_find(&folder->listing, first))
            VEC_PUSH(arena, &kept, *item);
        if (!is_gguf(item))
            VEC_PUSH(arena, &others, *item);
    }
    size_t models = kept.count - others.count, originals = 0;
    if (!models)
        return;
    FOR_EACH (item, others)
        originals += item->is_folder ? name_step(item->name) != NO_STEP && is_in_checkpoint_series(folder, item->name)
                                     : is_weight_file(folder, item);
    folder->listing = has_model || originals >= min_u64(models, 2) ? others : kept;
}

static bool holds_parts_of_one_model(const Listing *listing) {
    FOR_EACH (item, *listing) {
        if (!is_gguf(item) && name_is(item->name, NAME_ONE_MODEL_MARK))
            return true;
    }
    return false;
}

static bool looks_like_run(const Folder *folder, bool has_model, size_t numbered, bool stands_alone) {
    if (has_model || numbered)
        return numbered && (stands_alone || !has_model);
    if (name_step(path_base(folder->path)) != NO_STEP && !listing_find(&folder->listing, CHECKPOINTS_FOLDER))
        return false;
    size_t files = 0, with_numbers = 0;
    FOR_EACH (item, folder->listing) {
        files += is_weight_file(folder, item);
        with_numbers += (item->is_folder || is_weight_file(folder, item)) &&
                        (name_trailing_number(item->name) != NO_STEP || name_place(item->name).step != NO_STEP);
    }
    if (listing_find_kind(&folder->listing, NAME_TRACKER))
        return true;
    if (holds_parts_of_one_model(&folder->listing) || (!stands_alone && holds_ranks_of_one_save(folder)) ||
        (files == 1 && !with_numbers))
        return false;
    return with_numbers > 1 || (stands_alone && !listing_find(&folder->listing, "config.json"));
}

static void list_members(Arena *arena, Folder *folder, bool has_model, const char *tracker, RunFolder *run) {
    const Listing *listing = &folder->listing;
    /* A tracker may name a folder with no step, such as Megatron's "release", which is then the whole run. */
    bool is_one = *tracker && run->last_step == INT64_MAX && listing_find(listing, tracker);
    bool *is_member = NEW_ARRAY(folder->arena, bool, listing->count);
    for (size_t i = listing->count; i-- > 0;) {
        const StoreItem *item = &listing->items[i];
        is_member[i] = is_one ? string_equal(item->name, tracker) : may_be_member(folder, item, has_model);
    }
    for (size_t i = 0; i < listing->count; i++) {
        if (is_member[i])
            VEC_PUSH(arena, &run->members, listing->items[i]);
    }
}

static Error *holds_weights(const char *path, StoreRules rules, bool *holds) {
    AUTO(arena) Arena *scratch = arena_new();
    AUTO(reading) Reading *reading = reading_new(NULL);
    if (!reading)
        return error_no_memory();
    Catalog *catalog;
    AUTO(error) Error *error = catalog_read(scratch, path, rules, reading, &catalog);
    *holds = false;
    for (size_t i = 0; !error && i < catalog->models.count; i++) {
        FOR_EACH (entry, catalog->models.items[i]->entries)
            *holds |= entry->tensor && entry_may_be_weight(entry);
    }
    return error && error_is_from_system(error) && error_number(error) != ENOENT && error_number(error) != EACCES
               ? STEAL(error)
               : NULL;
}

static bool is_numbered_file_of_unknown_kind(const StoreItem *item) {
    NamePlace place = name_place(item->name);
    return !item->is_folder && item->name[0] != '.' && !name_may_be_checkpoint(item->name) &&
           !name_is(item->name, NAME_ARRAYS) && (place.unit != UNIT_NONE || place.bare_count) && place.rank == NO_STEP;
}

/* "layer_0" to "layer_11" are rather the parts of one model. */
static bool merely_enumerates(const Listing *series) {
    FOR_EACH (item, *series) {
        for (NameNumber number = {0}; name_next_number(item->name, &number);) {
            if (number.kind == NUMBER_COUNTER || number.kind == NUMBER_DATE || number.value > (int64_t)series->count)
                return false;
        }
    }
    return true;
}

/* HiFi-GAN's "g_00005000" has no extension, and other trainers invent one. Taken as one checkpoint, their folder would
 * be shown with nothing averaged. */
static Error *list_members_by_content(Arena *arena, Folder *folder, StoreRules rules, RunFolder *run) {
    Map by_series = {0};
    VEC(Listing *) all = {0};
    FOR_EACH (item, folder->listing) {
        if (!is_numbered_file_of_unknown_kind(item))
            continue;
        const char *key = name_masked(folder->arena, item->name, MASK_SERIES);
        Listing *series = map_get(&by_series, key);
        if (!series)
            map_put(folder->arena, &by_series, key, series = NEW(folder->arena, Listing));
        VEC_PUSH(folder->arena, series, *item);
        if (series->count == 2 && all.count < UNKNOWN_SERIES)
            VEC_PUSH(folder->arena, &all, series);
    }
    FOR_EACH (series, all) {
        if (merely_enumerates(*series))
            continue;
        bool is_weights = false;
        for (size_t i = 0; i < min_u64((*series)->count, LOOKED_INTO) && !is_weights; i++)
            TRY(holds_weights(path_join(folder->arena, folder->path, (*series)->items[i].name), rules, &is_weights));
        for (size_t i = 0; is_weights && i < (*series)->count; i++)
            VEC_PUSH(arena, &run->members, (*series)->items[i]);
        run->is_run |= is_weights;
    }
    return NULL;
}

/* As Ultralytics' "weights". Any other lone folder is the one checkpoint so far. */
static Error *enter_lone_run(Arena *arena, const Folder *folder, StoreRules rules, RunFolder *run) {
    const StoreItem *lone = run->members.items;
    if (run->members.count != 1 || !lone->is_folder || lone->is_link || name_place(lone->name).step != NO_STEP)
        return NULL;
    RunFolder inner;
    TRY(run_inspect(arena, path_join(folder->arena, folder->path, lone->name), rules, false, &inner));
    if (inner.is_run) {
        inner.inside = path_join(arena, lone->name, inner.inside);
        *run = inner;
    }
    return NULL;
}

Error *run_inspect(Arena *arena, const char *path, StoreRules rules, bool stands_alone, RunFolder *run) {
    AUTO(arena) Arena *scratch = arena_new();
    Folder folder = {.arena = scratch, .path = path};
    *run = (RunFolder){.inside = "", .last_step = INT64_MAX};
    TRY(store_on_disk(scratch, path, rules, &folder.store));
    TRY(format_list_folder(folder.store, arena, "", &folder.listing));
    if (format_of_folder(folder.store, "", &folder.listing) || holds_one_zero_tag(&folder.listing))
        return NULL;
    /* A model in a Hugging Face cache is a folder of revisions, of which the main one is meant. */
    const char *snapshot = listing_find(&folder.listing, "snapshots") ? hub_snapshot(arena, path, "main") : NULL;
    if (snapshot) {
        run->is_run = true;
        run->inside = path_folder(arena, snapshot);
        VEC_PUSH(arena, &run->members, (StoreItem){.name = path_base(snapshot), .is_folder = true});
        return NULL;
    }
    bool has_model = holds_model(scratch, &folder.listing);
    folder.takes_arrays = has_nothing_but_arrays(scratch, &folder.listing);
    sift_gguf_files(arena, &folder, has_model);
    size_t numbered = 0;
    FOR_EACH (item, folder.listing)
        numbered += is_numbered(&folder, item, has_model);
    run->has_final_model = has_model && numbered;

    const StoreItem *inner = listing_find(&folder.listing, CHECKPOINTS_FOLDER);
    if (!has_model && !numbered && inner && inner->is_folder && !string_equal(path_base(path), inner->name)) {
        TRY(run_inspect(arena, path_join(scratch, path, inner->name), rules, true, run));
        run->inside = run->is_run ? path_join(arena, CHECKPOINTS_FOLDER, run->inside) : "";
        if (run->is_run)
            return NULL;
    }
    run->is_run = looks_like_run(&folder, has_model, numbered, stands_alone);
    const char *tracker = read_tracker(&folder);
    if (name_trailing_number(tracker) != NO_STEP)
        run->last_step = name_trailing_number(tracker);
    run->listing = folder.listing;
    if (run->is_run)
        list_members(arena, &folder, has_model, tracker, run);
    if (stands_alone && !has_model && !run->members.count && name_step(path_base(path)) == NO_STEP &&
        !holds_parts_of_one_model(&folder.listing))
        return list_members_by_content(arena, &folder, rules, run);
    return enter_lone_run(arena, &folder, rules, run);
}

bool run_looks_like_checkpoint(const char *path, StoreRules rules) {
    AUTO(arena) Arena *scratch = arena_new();
    Folder folder = {.arena = scratch, .path = path, .takes_arrays = true};
    AUTO(error) Error *error = store_on_disk(scratch, path, rules, &folder.store);
    const char *name = path_base(path);
    /* Tokenised data is a .bin too. */
    if (error)
        return is_weight_file(&folder, &(StoreItem){.name = name}) &&
               (!string_ends(name, ".bin") || strstr(name, "model"));
    return is_checkpoint_folder(&folder, "") || store_has_file(folder.store, "config.json");
}
