/* Small files that say where a checkpoint's weights are: a transformers config, and DeepSpeed's tracker. */
#include "checkpoint/format/scan_private.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/keys.h"
#include "core/io/json.h"

#include <string.h>

/* Without such a file there is nothing else to name, and the config need not be read. */
static bool has_choice(const Listing *listing, const Strings *usual) {
    FOR_EACH (item, *listing) {
        if (string_matches(item->name, "*.safetensors *.safetensors.index.json") && !name_is(item->name, NAME_PIECE) &&
            !(usual->count && string_equal(item->name, usual->items[0])))
            return true;
    }
    return false;
}

Error *scan_name_in_config(Scan *scan, const char *folder, const Listing *listing, const Strings *usual,
                           const char **name) {
    *name = NULL;
    const StoreItem *item = listing_find(listing, "config.json");
    if (!item || item->is_folder || !has_choice(listing, usual))
        return NULL;
    AUTO(arena) Arena *scratch = arena_new();
    const Bytes *bytes;
    char *text;
    TRY(store_open(scan->store, path_join(scratch, folder, item->name), &bytes));
    TRY(bytes_load(scratch, bytes, scan->reading, MAX_JSON_BYTES, &text));
    if (!strstr(text, WEIGHT_FILE_SETTING))
        return NULL;
    const cJSON *config;
    TRY_IN(json_parse(scratch, (Span){text, bytes->size}, &config), "%s", bytes->name);
    const char *named = json_get_string(config, WEIGHT_FILE_SETTING);
    if (named && !listing_find(listing, named))
        return error_new("%s: its " WEIGHT_FILE_SETTING " is \"%s\", but no such file lies beside it\n"
                         "Put the file there, or remove the key.",
                         bytes->name, named);
    *name = named ? arena_string(scan->arena, named) : NULL;
    return NULL;
}

Error *scan_tracked_tag(Scan *scan, const Listing *listing, const char **name) {
    const StoreItem *tracker = listing_find(listing, DEEPSPEED_TRACKER_FILE), *tag = NULL;
    if (tracker && !tracker->is_folder) {
        const Bytes *bytes;
        char word[NAME_MAX + 1] = {0};
        TRY(store_open(scan->store, tracker->name, &bytes));
        TRY(bytes_read(bytes, scan->reading, 0, min_u64(bytes->size, NAME_MAX), word));
        word[strcspn(word, " \r\n")] = '\0';
        tag = listing_find(listing, word);
    } else {
        size_t count = 0;
        FOR_EACH (item, *listing)
            count += name_is(item->name, NAME_ZERO_STATE);
        tag = count == 1 ? listing_find_kind(listing, NAME_ZERO_STATE) : NULL;
    }
    *name = tag && tag->is_folder ? tag->name : NULL;
    return NULL;
}
