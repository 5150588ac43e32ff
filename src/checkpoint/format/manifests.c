/* A list of the template's hashes is false of the view, and a loader that checks it would report corruption. */
#include "checkpoint/format/scan_private.h"
#include "checkpoint/naming/files.h"

#include <ctype.h>
#include <string.h>

#define MAX_MANIFEST_BYTES (4 * MIB)
/* Every file of a manifest is listed, so a few are enough to look for. */
enum { MAX_NAMES = 16 };

/* MD5, SHA-1, SHA-256 or SHA-512. */
static bool has_digest(const char *text) {
    for (size_t length; *text; text += max_u64(length, 1)) {
        length = strspn(text, "0123456789abcdefABCDEF");
        if ((length == 32 || length == 40 || length == 64 || length == 128) && !isalnum((unsigned char)text[length]))
            return true;
    }
    return false;
}

static bool names_weights(const Catalog *catalog, const char *text) {
    size_t left = MAX_NAMES;
    FOR_EACH (model, catalog->models) {
        if (!(*model)->files.count && (strstr(text, ".distcp") || strstr(text, ".zarray") || strstr(text, "zarr.json")))
            return true;
        FOR_EACH (file, (*model)->files) {
            if (!left--)
                return false;
            if (strstr(text, (*file)->name))
                return true;
        }
    }
    return false;
}

static Error *is_manifest(Scan *scan, const SideFile *file, bool *is_one) {
    const char *name = path_base(file->path);
    *is_one = name_is(name, NAME_MANIFEST);
    if (*is_one || !scan->catalog->models.count || file->is_train_state || file->owner ||
        !name_is(name, NAME_MAY_BE_MANIFEST) || name_is(name, NAME_NO_MANIFEST) || name_is(name, NAME_TOKENIZER) ||
        file->bytes->size > MAX_MANIFEST_BYTES)
        return NULL;
    AUTO(arena) Arena *scratch = arena_new();
    char *text;
    TRY(bytes_load(scratch, file->bytes, scan->reading, MAX_MANIFEST_BYTES, &text));
    *is_one = has_digest(text) && names_weights(scan->catalog, text);
    return NULL;
}

Error *scan_manifests(Scan *scan) {
    Catalog *catalog = scan->catalog;
    size_t kept = 0;
    FOR_EACH (file, catalog->side_files) {
        bool is_stale;
        TRY(is_manifest(scan, file, &is_stale));
        if (is_stale)
            catalog_hide(catalog, file->path, "hashes of the template's weights");
        else
            catalog->side_files.items[kept++] = *file;
    }
    catalog->side_files.count = kept;
    return NULL;
}
