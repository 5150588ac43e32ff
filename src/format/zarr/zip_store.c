/* A zarr store in a zip. Its view is a folder, because readers of zip stores check CRCs. */
#include "avgfs/zarr.h"
#include "avgfs/zip.h"

#include <string.h>

static bool zarr_zip_recognise(Scan *scan, const Bytes *bytes, const uint8_t *head) {
    if (!zip_recognise(head))
        return false;
    AUTO(arena) Arena *scratch = arena_new();
    ZipArchive archive = {0};
    AUTO(error) Error *error = zip_read_directory(scratch, bytes, scan->reading, &archive);
    for (size_t i = 0; !error && i < archive.members.count; i++) {
        const char *name = path_base(archive.members.items[i].name);
        if (string_equal(name, ".zarray") || string_equal(name, "zarr.json"))
            return true;
    }
    return false;
}

/* `zip -r` puts a store inside a folder, whose name would differ from one checkpoint to the next. */
static size_t shared_folder_length(const ZipArchive *archive) {
    const char *first = archive->members.count ? archive->members.items[0].name : "";
    size_t length = strcspn(first, "/");
    if (!first[length++])
        return 0;
    for (size_t i = 0; i < archive->members.count; i++)
        if (strncmp(archive->members.items[i].name, first, length) != 0)
            return 0;
    return length;
}

static Error *zarr_zip_unpack(Scan *scan, const Bytes *bytes, Store **store) {
    AUTO(arena) Arena *scratch = arena_new();
    ZipArchive archive = {0};
    TRY(zip_read_directory(scratch, bytes, scan->reading, &archive));
    size_t skipped = shared_folder_length(&archive);
    *store = store_for_archive(scan->arena, bytes->name);
    FOR_EACH (member, archive.members) {
        const Bytes *contents = NULL;
        if (string_ends(member->name, "/"))
            continue;
        TRY(zip_member_bytes(scan->arena, &archive, member, scan->reading, &contents));
        TRY(store_add_member(*store, member->name + skipped, contents));
    }
    return NULL;
}

const Format zarr_zip_format = {
    .name = "zarr-zip",
    .recognise = zarr_zip_recognise,
    .extension = ".zip",
    .unpack = zarr_zip_unpack,
};
