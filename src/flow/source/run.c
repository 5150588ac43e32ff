#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/steps.h"
#include "core/base/disk.h"
#include "core/base/map.h"
#include "flow/source/run_private.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    Arena *arena;
    Store *store;
    const char *path;
    Listing listing;
} Folder;

static bool holds_model(Arena *arena, const Listing *listing) {
    return names_of_models(arena, listing).count || listing_find_kind(listing, NAME_MODEL_MARK) ||
           (listing_find(listing, "weights") && listing_find(listing, "context"));
}

static bool is_weight_file(const StoreItem *item) {
    return !item->is_folder && name_checkpoint_extension(item->name) && !name_is(item->name, NAME_TRAIN_STATE);
}

static bool is_checkpoint_folder(const Folder *folder, const char *name) {
    Listing inner;
    AUTO(error) Error *error = format_list_folder(folder->store, folder->arena, name, &inner);
    /* One that could not be listed may be a checkpoint, and opening it will say what is wrong. */
    if (error)
        return error_number(error) != EACCES && error_number(error) != ENOENT;
    FOR_EACH (item, inner) {
        if (is_weight_file(item) && name_step(item->name) == NO_STEP)
            return true;
    }
    return holds_model(folder->arena, &inner) || format_of_folder(folder->store, name, &inner);
}

/* The DeepSpeed state inside a Trainer checkpoint has a step too, but does not make a run of it. */
static bool is_numbered(const Folder *folder, const StoreItem *item, bool has_model) {
    if (has_model && name_is(item->name, NAME_ZERO_STATE))
        return false;
    int64_t step = name_step(item->name);
    if (step == NO_STEP || step == name_step(path_base(folder->path)))
        return false;
    return item->is_folder || is_weight_file(item);
}

static bool may_be_member(const Folder *folder, const StoreItem *item, bool has_model) {
    if (item->name[0] == '.')
        return false;
    if (is_numbered(folder, item, has_model))
        return true;
    return !has_model && (item->is_folder ? is_checkpoint_folder(folder, item->name) : is_weight_file(item));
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

static bool looks_like_run(const Folder *folder, bool has_model, size_t numbered, bool stands_alone) {
    if (has_model || numbered)
        return numbered && (stands_alone || !has_model);
    if (name_step(path_base(folder->path)) != NO_STEP && !listing_find(&folder->listing, CHECKPOINTS_FOLDER))
        return false;
    size_t files = 0, with_numbers = 0;
    FOR_EACH (item, folder->listing) {
        files += is_weight_file(item);
        with_numbers += (item->is_folder || is_weight_file(item)) && name_trailing_number(item->name) != NO_STEP;
    }
    if (listing_find_kind(&folder->listing, NAME_TRACKER))
        return true;
    if (listing_find_kind(&folder->listing, NAME_ONE_MODEL_MARK) || (files == 1 && !with_numbers))
        return false;
    return with_numbers > 1 || (stands_alone && !listing_find(&folder->listing, "config.json"));
}

Error *run_inspect(Arena *arena, const char *path, StoreRules rules, bool stands_alone, RunFolder *run) {
    AUTO(arena) Arena *scratch = arena_new();
    Folder folder = {.arena = scratch, .path = path};
    *run = (RunFolder){.last_step = INT64_MAX};
    TRY(store_on_disk(scratch, path, rules, &folder.store));
    TRY(format_list_folder(folder.store, scratch, "", &folder.listing));
    if (format_of_folder(folder.store, "", &folder.listing))
        return NULL;
    /* A model in a Hugging Face cache is a folder of revisions, of which the main one is meant. */
    const char *revision = listing_find(&folder.listing, "snapshots") ? read_word(&folder, "refs/main") : "";
    if (*revision && !revision[strspn(revision, "0123456789abcdef")]) {
        run->is_run = true;
        VEC_PUSH(arena, &run->members, path_join(arena, "snapshots", revision));
        return NULL;
    }
    bool has_model = holds_model(scratch, &folder.listing);
    size_t numbered = 0;
    FOR_EACH (item, folder.listing)
        numbered += is_numbered(&folder, item, has_model);
    run->has_final_model = has_model && numbered;

    const StoreItem *inner = listing_find(&folder.listing, CHECKPOINTS_FOLDER);
    if (!has_model && !numbered && inner && inner->is_folder && !string_equal(path_base(path), inner->name)) {
        TRY(run_inspect(arena, path_join(scratch, path, inner->name), rules, true, run));
        FOR_EACH (member, run->members)
            *member = path_join(arena, CHECKPOINTS_FOLDER, *member);
        if (run->is_run)
            return NULL;
    }
    run->is_run = looks_like_run(&folder, has_model, numbered, stands_alone);
    const char *tracker = read_tracker(&folder);
    if (name_trailing_number(tracker) != NO_STEP)
        run->last_step = name_trailing_number(tracker);
    FOR_EACH (item, folder.listing) {
        /* A tracker may name a folder with no step, such as Megatron's "release", which is then the whole run. */
        bool is_member = *tracker && run->last_step == INT64_MAX && listing_find(&folder.listing, tracker)
                             ? string_equal(item->name, tracker)
                             : may_be_member(&folder, item, has_model);
        if (run->is_run && is_member)
            VEC_PUSH(arena, &run->members, arena_string(arena, item->name));
    }
    return NULL;
}

static bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

typedef struct {
    const char *pattern, *numbers;
} Member;

/* "netG_epoch_10.pth" is the pattern "netG_epoch_[0-9]*.pth" with the number 10. */
static Member split_name(Arena *arena, const char *name) {
    Text pattern = {.arena = arena}, numbers = {.arena = arena};
    for (size_t length; *name; name += length) {
        length = strspn(name, "0123456789");
        if (length) {
            text_add(&pattern, "[0-9]*");
            text_format(&numbers, "%.*s ", (int)length, name);
        } else {
            length = strcspn(name, "0123456789");
            text_append(&pattern, name, length);
        }
    }
    return (Member){text_string(&pattern), text_string(&numbers)};
}

Error *run_check_one_series(const char *label, const Strings *members) {
    AUTO(arena) Arena *arena = arena_new();
    Map pattern_of_numbers = {0}, pairs = {0};
    FOR_EACH (name, *members) {
        Member member = split_name(arena, *name);
        const char *stem = name_without_extension(arena, *name);
        if (!*member.numbers || name_is_alias(*name) || name_is(*name, NAME_UNFINISHED) ||
            name_is(stem, NAME_EMA_SIBLING) || name_is(stem, NAME_AVERAGE))
            continue;
        const char *other = map_put(arena, &pattern_of_numbers, member.numbers, member.pattern);
        /* One number in common may be a soup; a second is a pattern. */
        if (other && map_put(arena, &pairs, arena_format(arena, "%s/%s", other, member.pattern), other))
            return error_new("%s: holds two series of checkpoints with the same numbers, which are not one run\n"
                             "Name the one to average:\n  '%s/%s'\n  '%s/%s'",
                             label, label, other, label, member.pattern);
    }
    return NULL;
}

bool run_has_trainer_state(Arena *arena, const char *path) {
    return exists(path_join(arena, path, TRAINER_STATE_FILE));
}

const char *run_reason_to_skip(Arena *arena, const char *path) {
    const char *name = path_base(path), *stem = name_without_extension(arena, path);
    if (name_is(name, NAME_UNFINISHED) || exists(arena_format(arena, "%s-unfinished", stem)))
        return "an unfinished save";
    if (name_is(path_base(stem), NAME_EMA_SIBLING))
        return "the EMA sibling of a checkpoint";
    if (name_is(path_base(stem), NAME_AVERAGE) || exists(arena_format(arena, "%s.recipe.json", path)) ||
        exists(path_join(arena, path, ".avgfs/recipe.json")))
        return "an earlier average";
    /* The Trainer writes its arguments with the weights, and its state last. */
    if (name_is(name, NAME_TRAINER_CHECKPOINT) && exists(path_join(arena, path, TRAINER_ARGUMENTS_FILE)) &&
        !run_has_trainer_state(arena, path))
        return "unfinished: it has no trainer_state.json";
    return NULL;
}

static bool has_inside(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path && exists(path);
}

static void sign(const char *path, unsigned depth, Signature *signature) {
    struct stat status;
    if (stat(path, &status) != 0)
        return;
    uint64_t facts[] = {hash_bytes(path, strlen(path)), status.st_ino, (uint64_t)status.st_size,
                        (uint64_t)status.st_mtim.tv_sec, (uint64_t)status.st_mtim.tv_nsec};
    signature->hash += hash_bytes(facts, sizeof facts);
    if (status.st_mtim.tv_sec > signature->newest_seconds)
        signature->newest_seconds = status.st_mtim.tv_sec;
    if (!S_ISDIR(status.st_mode) || !depth)
        return;
    /* A folder of chunks may hold millions; its own time tells when one is added. */
    char inner[PATH_MAX];
    bool holds_chunks = has_inside(path, ".zarray") || (string_ends(path, "/c") && has_inside(path, "../zarr.json"));
    DIR *stream = holds_chunks ? NULL : opendir(path);
    if (!stream)
        return;
    for (const struct dirent *item; (item = readdir(stream));) {
        if (!string_matches(item->d_name, ". .. .git .cache") &&
            snprintf(inner, sizeof inner, "%s/%s", path, item->d_name) < (int)sizeof inner)
            sign(inner, depth - 1, signature);
    }
    closedir(stream);
}

Signature run_signature(const char *path) {
    Signature signature = {0};
    sign(path, 2, &signature);
    return signature;
}
