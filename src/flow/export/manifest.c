#include "core/base/cancellation.h"
#include "core/base/disk.h"
#include "core/io/filesystems.h"
#include "flow/export/export.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

/* Units start on page boundaries, so that clients of a network filesystem never write the same page. */
#define UNIT_BYTES (4 * MIB)
#define READ_BYTES MIB
/* What creating a file costs, counted as bytes. */
#define FILE_WORK (16 * KIB)
#define MAX_WRITERS 64

typedef struct {
    Manifest *manifest;
    const Export *export;
    int staging;
    bool reserves; /* blocks before writing them, which would cost network storage a flush */
    gid_t group;   /* that new files get */
    uint64_t first_unit, end_unit;
    atomic_uint_fast64_t next_unit, bytes_done;
    _Atomic(Error *) error;
} Share;

typedef struct {
    int file;
    uint64_t offset, nonzero_end;
    const LateChecksum *checksums;
    size_t checksum_count, checksum;
    uint32_t *crcs; /* by checksum */
} UnitWriter;

static uint64_t units_of(const ManifestItem *item) {
    return item->is_folder ? 0 : max_u64(1, divide_up(item->size, UNIT_BYTES));
}

static Error *add_item(Arena *arena, Manifest *manifest, View *view, Node node, const char *path) {
    NodeInfo info;
    TRY(view_stat(view, node, &info));
    if (info.link) {
        VEC_PUSH(arena, &manifest->links, (ManifestLink){path, info.link});
        return NULL;
    }
    ManifestItem item = {.path = path,
                         .node = node,
                         .size = info.is_folder ? 0 : info.size,
                         .position = manifest->work,
                         .first_unit = manifest->unit_count,
                         .first_crc = manifest->crc_count,
                         .is_folder = info.is_folder,
                         .readers = info.readers};
    VEC_PUSH(arena, &manifest->items, item);
    if (!info.is_folder) {
        if (!checked_add(manifest->work, item.size + FILE_WORK, &manifest->work))
            return error_new("the view is too large to export");
        size_t checksum_count;
        view_checksums(view, node, &checksum_count);
        manifest->unit_count += units_of(&item);
        /* Units and checksums both ascend, so the sum of their indices names an overlap. */
        manifest->crc_count += checksum_count ? units_of(&item) + checksum_count : 0;
        return NULL;
    }
    char name[NAME_MAX + 1];
    Node child;
    for (uint64_t index = 0; view_child(view, node, index, name, &child); index++)
        TRY(add_item(arena, manifest, view, child, path_join(arena, path, name)));
    return NULL;
}

static Error *find_only_file(View *view, Node *node) {
    const char *load_path = view_load_path(view);
    char name[NAME_MAX + 1];
    Node other;
    NodeInfo info = {.is_folder = true};
    if (*load_path ? view_lookup(view, ROOT_NODE, load_path, node)
                   : view_child(view, ROOT_NODE, 0, name, node) && !view_child(view, ROOT_NODE, 1, name, &other))
        TRY(view_stat(view, *node, &info));
    if (info.is_folder)
        return error_new("this view is not one file\nTo export a folder, give DEST no checkpoint extension.");
    return NULL;
}

Error *manifest_build(Arena *arena, const Export *export, Manifest *manifest) {
    *manifest = (Manifest){0};
    Node top = ROOT_NODE;
    if (export->is_file)
        TRY(find_only_file(export->view, &top));
    TRY(add_item(arena, manifest, export->view, top, STAGED_DATA));
    manifest->crcs = NEW_ARRAY(arena, uint32_t, manifest->crc_count);
    return NULL;
}

/* The last item that starts at or before the unit; a folder starts where the next file does. */
static const ManifestItem *item_of_unit(const Manifest *manifest, uint64_t unit) {
    size_t low = 0, high = manifest->items.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(manifest->items.items[middle].first_unit <= unit ? &low : &high) = middle;
    }
    return &manifest->items.items[low];
}

/* NULL past the end. */
static const ManifestItem *file_at(const Manifest *manifest, uint64_t position) {
    FOR_EACH (item, manifest->items)
        if (!item->is_folder && position < item->position + item->size + FILE_WORK)
            return item;
    return NULL;
}

/* The first unit of a part, or for part_count the end. */
static uint64_t first_unit_of_part(const Manifest *manifest, uint64_t part, uint64_t part_count) {
    uint64_t position = manifest->work / part_count * part + manifest->work % part_count * part / part_count;
    const ManifestItem *item = file_at(manifest, position);
    if (!item)
        return manifest->unit_count;
    return item->first_unit + min_u64(divide_up(position - item->position, UNIT_BYTES), units_of(item));
}

static void add_to_crcs(UnitWriter *writer, const uint8_t *data, size_t length) {
    uint64_t end = writer->offset + length;
    for (; writer->checksum < writer->checksum_count; writer->checksum++) {
        const LateChecksum *checksum = &writer->checksums[writer->checksum];
        uint64_t from = max_u64(checksum->start, writer->offset), to = min_u64(checksum->start + checksum->length, end);
        if (from < to)
            writer->crcs[writer->checksum] =
                (uint32_t)crc32_z(writer->crcs[writer->checksum], data + (from - writer->offset), to - from);
        if (checksum->start + checksum->length > end)
            return;
    }
}

static Error *write_segments(void *context, const struct iovec *segments, int count) {
    UnitWriter *writer = context;
    for (int i = 0; i < count; i++) {
        if (!disk_write_at(writer->file, segments[i].iov_base, segments[i].iov_len, writer->offset))
            return error_system("cannot write");
        const uint8_t *data = segments[i].iov_base;
        add_to_crcs(writer, data, segments[i].iov_len);
        for (size_t at = 0; at < segments[i].iov_len && !writer->nonzero_end; at++)
            writer->nonzero_end = data[at] ? writer->offset + at + 1 : 0;
        writer->offset += segments[i].iov_len;
    }
    return NULL;
}

static int write_flags(const Manifest *manifest) {
    return O_WRONLY | O_CLOEXEC | (manifest->is_temporary ? 0 : O_NOFOLLOW);
}

static Error *write_unit(Share *share, uint64_t unit) {
    View *view = share->export->view;
    const ManifestItem *item = item_of_unit(share->manifest, unit);
    uint64_t index = unit - item->first_unit, start = index * UNIT_BYTES, end = min_u64(start + UNIT_BYTES, item->size);
    int file = openat(share->staging, item->path, write_flags(share->manifest) | O_CREAT,
                      0666 & readers_mask(item->readers, share->group));
    if (file < 0)
        return error_system("cannot create %s", item->path);
    UnitWriter writer = {.file = file, .offset = start};
    writer.checksums = view_checksums(view, item->node, &writer.checksum_count);
    if (writer.checksum_count)
        writer.crcs = share->manifest->crcs + item->first_crc + index;

    /* Claimed blocks spare each write some work under the file's lock. If this fails, the write says what matters. */
    if (share->reserves && item->size > UNIT_BYTES)
        fallocate(file, 0, (off_t)start, (off_t)(end - start));
    Error *error = NULL;
    for (uint64_t offset = start; offset < end && !error; offset += READ_BYTES)
        error =
            view_read_unsealed(view, item->node, offset, min_u64(READ_BYTES, end - offset), write_segments, &writer);
    /* The disk works while the next unit is computed. */
    if (!share->manifest->is_temporary)
        sync_file_range(file, (off_t)start, (off_t)(end - start), SYNC_FILE_RANGE_WRITE);
    if (close(file) && !error)
        error = error_system("cannot write");
    const uint64_t edges[] = {share->first_unit, share->end_unit - 1};
    for (size_t i = 0; i < COUNT_OF(edges); i++)
        if (writer.nonzero_end && item == item_of_unit(share->manifest, edges[i]))
            share->manifest->witnesses[i] = item->position + writer.nonzero_end;
    atomic_fetch_add(&share->bytes_done, end - start);
    return error;
}

/* Keeps the first error, which stops every writer. */
static void fail(Share *share, Error *error) {
    Error *none = NULL;
    if (error && !atomic_compare_exchange_strong(&share->error, &none, error))
        error_free(error);
}

/* False when there is no more to do. */
static bool write_next_unit(Share *share) {
    uint64_t unit = atomic_fetch_add(&share->next_unit, 1);
    if (unit >= share->end_unit || atomic_load(&share->error))
        return false;
    fail(share, write_unit(share, unit));
    return true;
}

static bool has_failed(void *share) {
    return atomic_load(&((Share *)share)->error);
}

static bool is_cancelled_or_failed(void *share) {
    fail(share, export_check_cancelled(((Share *)share)->export));
    return has_failed(share);
}

static void *run_writer(void *share) {
    cancellation_set(has_failed, share);
    while (write_next_unit(share))
        continue;
    return NULL;
}

/* The units of an item that lie in the share, counted from the item's first. */
static bool clip_to_share(const Share *share, const ManifestItem *item, uint64_t *from, uint64_t *to) {
    *from = max_u64(share->first_unit, item->first_unit) - item->first_unit;
    *to = min_u64(max_u64(share->end_unit, item->first_unit) - item->first_unit, units_of(item));
    return *from < *to;
}

static Error *write_units(Share *share) {
    const Export *export = share->export;
    uint64_t total = 0, from, to;
    FOR_EACH (item, share->manifest->items)
        if (clip_to_share(share, item, &from, &to))
            total += min_u64(to * UNIT_BYTES, item->size) - from * UNIT_BYTES;

    pthread_t threads[MAX_WRITERS];
    size_t count = 0, wanted = min_u64(min_u64(export->threads, MAX_WRITERS), share->end_unit - share->first_unit);
    while (count + 1 < wanted && !pthread_create(&threads[count], NULL, run_writer, share))
        count++;
    cancellation_set(is_cancelled_or_failed, share);
    while (write_next_unit(share)) {
        if (export->show_progress)
            export->show_progress(export->context, atomic_load(&share->bytes_done), total);
        fail(share, export_check_cancelled(export));
    }
    cancellation_set(NULL, NULL);
    while (count)
        pthread_join(threads[--count], NULL);
    return atomic_load(&share->error);
}

Error *manifest_write_share(Manifest *manifest, const Export *export, int staging) {
    uint64_t part_count = max_u64(export->part_count, 1), from, to;
    struct stat status;
    if (fstat(staging, &status))
        return error_system("cannot look at the hidden folder");
    Share share = {.manifest = manifest,
                   .export = export,
                   .staging = staging,
                   .group = status.st_gid,
                   .reserves = !manifest->is_temporary && storage_kind(staging) != STORAGE_REMOTE,
                   .first_unit = first_unit_of_part(manifest, export->part, part_count),
                   .end_unit = first_unit_of_part(manifest, export->part + 1, part_count)};
    atomic_store(&share.next_unit, share.first_unit);
    FOR_EACH (item, manifest->items)
        if (item->is_folder && mkdirat(staging, item->path, readers_mask(item->readers, share.group)) &&
            errno != EEXIST)
            return error_system("cannot create %s", item->path);
    FOR_EACH (link, manifest->links)
        if (symlinkat(link->target, staging, link->path) && errno != EEXIST)
            return error_system("cannot create the symbolic link %s", link->path);
    TRY(write_units(&share));
    FOR_EACH (item, manifest->items)
        if (!manifest->is_temporary && (item->is_folder || clip_to_share(&share, item, &from, &to))) {
            TRY(disk_sync(staging, item->path));
            TRY(export_check_cancelled(export));
        }
    return NULL;
}

Error *manifest_check_witness(const Manifest *manifest, int staging, uint64_t witness) {
    const ManifestItem *item = witness ? file_at(manifest, witness - 1) : NULL;
    if (!item)
        return NULL;
    AUTO(descriptor) int file = openat(staging, item->path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    uint8_t byte = 0;
    if (file < 0 || pread(file, &byte, 1, (off_t)(witness - 1 - item->position)) < 0)
        return error_system("cannot read %s", item->path);
    return byte ? NULL : error_new("%s has changed since it was written", item->path);
}

/* crcs is by unit. */
static uint32_t combine_crcs(const LateChecksum *checksum, const uint32_t *crcs) {
    uint64_t end = checksum->start + checksum->length;
    uLong crc = 0;
    for (uint64_t from = checksum->start, to; from < end; from = to) {
        to = min_u64((from / UNIT_BYTES + 1) * UNIT_BYTES, end);
        crc = crc32_combine(crc, crcs[from / UNIT_BYTES], (z_off_t)(to - from));
    }
    return (uint32_t)crc;
}

static Error *seal_file(const Manifest *manifest, const ManifestItem *item, View *view, int staging) {
    AUTO(descriptor) int file = openat(staging, item->path, write_flags(manifest));
    struct stat status;
    if (file < 0 || fstat(file, &status))
        return error_system("cannot open %s", item->path);
    if ((uint64_t)status.st_size != item->size)
        return error_new("%s has changed since it was written", item->path);
    size_t count;
    const LateChecksum *checksums = view_checksums(view, item->node, &count);
    for (size_t i = 0; i < count; i++) {
        uint32_t crc = combine_crcs(&checksums[i], manifest->crcs + item->first_crc + i);
        const uint8_t bytes[] = {(uint8_t)crc, (uint8_t)(crc >> 8), (uint8_t)(crc >> 16), (uint8_t)(crc >> 24)};
        for (size_t place = 0; place < COUNT_OF(checksums[i].places); place++)
            if (!disk_write_at(file, bytes, sizeof bytes, checksums[i].places[place]))
                return error_system("cannot write");
    }
    return count && !manifest->is_temporary && fsync(file) ? error_system("cannot write") : NULL;
}

Error *manifest_seal(const Manifest *manifest, View *view, int staging) {
    FOR_EACH (item, manifest->items)
        if (!item->is_folder)
            TRY(seal_file(manifest, item, view, staging));
    return NULL;
}
