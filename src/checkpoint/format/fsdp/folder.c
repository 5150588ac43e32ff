/* verl's folders.
 *
 *     global_step_N/   data.pt, actor/ and perhaps critic/; it stands for its actor
 *     actor/           {model,optim,extra_state}_world_size_W_rank_R.pt, fsdp_config.json, huggingface/
 *     huggingface/     the config and tokenizer, which some versions put beside the ranks; perhaps whole weights
 */
#include "checkpoint/format/fsdp/fsdp_private.h"
#include "checkpoint/naming/files.h"

#include <inttypes.h>
#include <string.h>

#define ACTOR_FOLDER "actor"
#define ASSET_FOLDER "huggingface"
#define ADAPTER_FOLDER "lora_adapter"

static bool has_ranks(const Listing *listing) {
    FOR_EACH (item, *listing) {
        if (!item->is_folder && name_has_numbers(item->name, FSDP_RANK_FILE, NULL))
            return true;
    }
    return false;
}

static bool has_folder(const Listing *listing, const char *name) {
    const StoreItem *item = listing_find(listing, name);
    return item && item->is_folder;
}

static bool is_save(Store *store, const char *folder, const Listing *listing) {
    if (has_ranks(listing) || !has_folder(listing, ACTOR_FOLDER))
        return has_ranks(listing);
    AUTO(arena) Arena *scratch = arena_new();
    Listing actor;
    AUTO(error) Error *error = store_list(store, scratch, path_join(scratch, folder, ACTOR_FOLDER), &actor);
    /* If the system failed, reading the folder will say so. */
    return error ? error_is_from_system(error) : has_ranks(&actor);
}

static Error *refuse_missing(Scan *scan, const char *folder, uint64_t world_size, size_t rank) {
    const char *name = arena_format(scan->arena, "model_world_size_%" PRIu64 "_rank_%zu.pt", world_size, rank);
    return error_new("%s is missing", store_name(scan->store, scan->arena, path_join(scan->arena, folder, name)));
}

/* The listing is in natural order, so ranks arrive counting from 0. */
static Error *list_ranks(Scan *scan, const char *folder, Listing *listing, Strings *paths) {
    const StoreItem *first = NULL;
    uint64_t world_size = 1, numbers[2];
    size_t count = 0;
    FOR_EACH (item, *listing) {
        if (item->is_folder || !name_has_numbers(item->name, FSDP_RANK_FILE, numbers))
            continue;
        if (!first)
            first = item, world_size = numbers[0];
        if (numbers[0] != world_size || numbers[1] >= world_size || numbers[1] < count)
            return error_new("%s: %s and %s are not of one save\nMove the files of the other save away.",
                             store_name(scan->store, scan->arena, folder), first->name, item->name);
        item->claimed = true;
        if (numbers[1] == count) {
            VEC_PUSH(scan->arena, paths, path_join(scan->arena, folder, item->name));
            count++;
        }
    }
    return count < world_size ? refuse_missing(scan, folder, world_size, count) : NULL;
}

static const char *reason_to_hide(const StoreItem *item) {
    if (name_is(item->name, NAME_TRAIN_STATE))
        return "training state";
    if (name_extension(item->name) || name_is(item->name, NAME_INDEX) || name_is(item->name, NAME_FOREIGN_WEIGHTS))
        return "another copy of the weights, not averaged";
    return name_is(item->name, NAME_TOOL_FOLDER) ? "not part of the model" : NULL;
}

/* Shows what is no weight beside the model. Of two files with one name, the first stays. */
static Error *move_assets(Scan *scan, const char *folder, Listing *listing, const char *shown_in, bool with_folders) {
    Catalog *catalog = scan->catalog;
    FOR_EACH (item, *listing) {
        if (item->claimed)
            continue;
        item->claimed = true;
        const char *path = path_join(scan->arena, folder, item->name), *reason = reason_to_hide(item);
        const char *shown = path_join(scan->arena, shown_in, item->name);
        if (!reason && ((item->is_folder && !with_folders) || catalog_side_file(catalog, shown)))
            reason = "not part of the model";
        if (reason) {
            catalog_hide(catalog, path, reason);
            continue;
        }
        size_t first = catalog->side_files.count;
        TRY(scan_side_files(scan, path, item->is_folder, false, NULL));
        for (size_t i = first; i < catalog->side_files.count; i++) {
            SideFile *file = &catalog->side_files.items[i];
            file->path = arena_format(scan->arena, "%s%s", shown, file->path + strlen(path));
        }
    }
    return NULL;
}

static Error *add_assets(Scan *scan, const char *folder, Listing *listing, const char *shown_in) {
    if (has_folder(listing, ASSET_FOLDER)) {
        const char *path = path_join(scan->arena, folder, ASSET_FOLDER);
        Listing assets;
        listing_find(listing, ASSET_FOLDER)->claimed = true;
        TRY(store_list(scan->store, scan->arena, path, &assets));
        TRY(move_assets(scan, path, &assets, shown_in, true));
    }
    return move_assets(scan, folder, listing, shown_in, false);
}

static Error *read_role(Scan *scan, const char *folder, Listing *listing, const char *shown_in) {
    /* The ranks then hold PEFT's names, for which transformers would load no weights at all. */
    if (has_folder(listing, ADAPTER_FOLDER))
        return error_new("%s: this is a LoRA run, whose base weights do not change\n"
                         "Name the adapters instead: RUN/global_step_*/" ACTOR_FOLDER "/" ADAPTER_FOLDER,
                         store_name(scan->store, scan->arena, folder));
    Strings paths = {0};
    TRY(list_ranks(scan, folder, listing, &paths));
    Model *model = catalog_add_model(scan->catalog, format_named("safetensors"), shown_in);
    model->all_weights = true;
    TRY(fsdp_read_ranks(scan, &paths, model));
    return add_assets(scan, folder, listing, shown_in);
}

static Error *read_save(Scan *scan, const char *folder, Listing *listing) {
    scan->catalog->hides_train_state = true;
    if (has_ranks(listing))
        return read_role(scan, folder, listing, folder);
    FOR_EACH (item, *listing) {
        item->claimed = true;
        if (!string_equal(item->name, ACTOR_FOLDER))
            catalog_hide(scan->catalog, path_join(scan->arena, folder, item->name), "not part of the actor");
    }
    const char *actor = path_join(scan->arena, folder, ACTOR_FOLDER);
    Listing inner;
    TRY(store_list(scan->store, scan->arena, actor, &inner));
    return read_role(scan, actor, &inner, folder);
}

const Format fsdp_format = {.name = "fsdp", .is_folder = is_save, .read_folder = read_save};
