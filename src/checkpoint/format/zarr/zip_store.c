/* A zarr store in a zip. Its view is a folder, because readers of zip stores check CRCs. */
#include "checkpoint/container/zip/zip.h"
#include "checkpoint/format/zarr/zarr.h"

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
    /* If the system failed, unpacking will say so. */
    return error && error_is_from_system(error);
}

static Error *zarr_zip_unpack(Scan *scan, const Bytes *bytes, Store **store) {
    return zip_read_store(scan->arena, bytes, scan->reading, store);
}

const Format zarr_zip_format = {
    .name = "zarr-zip",
    .recognise = zarr_zip_recognise,
    .unpack = zarr_zip_unpack,
};
