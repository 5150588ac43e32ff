#include "checkpoint/format/dcp/dcp_private.h"
#include "checkpoint/format/mcore.h"
#include "core/io/fetch.h"
#include "core/io/json.h"

#include <string.h>

#define DATA_EXTENSION ".distcp"
#define COMMON_FILE "common.pt"
#define COMMON_VALUE "common_state/shard_0_1"
/* An object that is larger may well hold weights. */

typedef struct {
    Scan *scan;
    Arena *scratch;
    Model *model;
    DcpFolder *folder;
    DcpMetadata *metadata;
    Map unused; /* for each data file, how many of its bytes no record has taken */
} Reader;

static bool is_folder(Store *store, const char *folder, const Listing *listing) {
    (void)store, (void)folder;
    FOR_EACH (item, *listing) {
        if (!item->is_folder && (string_equal(item->name, DCP_METADATA) || string_ends(item->name, DATA_EXTENSION)))
            return true;
    }
    return false;
}

static Error *open_file(const Reader *reader, const char *name, const Bytes **bytes) {
    return store_open(reader->scan->store, path_join(reader->scratch, reader->model->folder, name), bytes);
}

static const Bytes *file_of(const Reader *reader, const DcpRecord *record) {
    return map_get(&reader->folder->files, record->file);
}

static Error *record_bytes(Arena *arena, const Reader *reader, const DcpRecord *record, const Bytes **bytes) {
    return bytes_range(arena, file_of(reader, record), record->offset, record->length, NULL, bytes);
}

static Error *open_record(Reader *reader, const DcpRecord *record) {
    Arena *arena = reader->scan->arena;
    const Bytes *file = file_of(reader, record);
    if (!file) {
        TRY(open_file(reader, record->file, &file));
        map_put(arena, &reader->folder->files, arena_string(arena, record->file), file);
        map_put(reader->scratch, &reader->unused, record->file,
                arena_copy(reader->scratch, &file->size, sizeof file->size));
    }
    /* Making the range says how the file falls short. */
    if (!range_within(record->offset, record->length, file->size))
        return record_bytes(reader->scratch, reader, record, &file);
    /* This also bounds the work of reading them. */
    uint64_t *unused = map_get(&reader->unused, record->file);
    if (record->length > *unused)
        return error_new("%s: " DCP_METADATA " lists records in it that overlap", file->name);
    *unused -= record->length;
    return NULL;
}

/* A record is a zip, of which the two ends are about to be read. On network storage each is a round trip. */
static void warm_records(const Reader *reader) {
    enum { END_BYTES = 2048 };
    AUTO(fetch) Fetch *fetch = fetch_new(reading_cache(reader->scan->reading));
    if (!fetch)
        return;
    FOR_EACH (record, reader->metadata->records) {
        if (!record->value || record->is_compressed)
            continue;
        uint64_t length = min_u64(record->length, END_BYTES);
        bytes_advise(file_of(reader, record), fetch_advisor(fetch), record->offset, length);
        bytes_advise(file_of(reader, record), fetch_advisor(fetch), record->offset + record->length - length, length);
    }
    fetch_warm(fetch);
}

static Entry entry_of(Arena *arena, const DcpValue *value) {
    Entry entry = {.name = arena_string(arena, value->name), .is_train_state = value->is_train_state};
    const Pickle *top = pickle_length(value->path) > 1 ? pickle_at(value->path, 0) : NULL;
    if (top && top->count < strlen(value->name) && pickle_string(top) && string_starts(value->name, top->text) &&
        value->name[top->count] == '.')
        entry.top = arena_string(arena, top->text);
    return entry;
}

static Error *add_tensor(const Reader *reader, const DcpValue *value) {
    Scan *scan = reader->scan;
    size_t number = (size_t)(value - reader->metadata->values.items);
    Entry entry = entry_of(scan->arena, value);
    entry.origin = arena_copy(scan->arena, &number, sizeof number);

    AUTO(arena) Arena *scratch = arena_new();
    Piece *pieces = NEW_ARRAY(scratch, Piece, value->records.count);
    for (size_t i = 0; i < value->records.count; i++) {
        const DcpRecord *record = value->records.items[i];
        TRY(dcp_record_piece(scan->arena, scratch, scan->reading, file_of(reader, record), record, &pieces[i]));
    }
    Error *error = tensor_from_pieces(scan->arena, value->dtype, value->shape, value->rank, pieces,
                                      value->records.count, &entry.tensor);
    if (error && !value->is_train_state)
        return error;
    /* A flattened optimiser buffer need not store its padding. */
    if (error)
        entry.opaque = "stored in part";
    error_free(error);
    return catalog_add_entry(scan->catalog, reader->model, entry);
}

static Error *add_object(const Reader *reader, const DcpValue *value) {
    Arena *arena = reader->scan->arena;
    if (value->is_train_state || string_equal(value->name, COMMON_VALUE))
        return NULL;
    PickledObject object = {.entry = entry_of(arena, value)};
    TRY(record_bytes(arena, reader, value->records.items[0], &object.bytes));
    VEC_PUSH(arena, &reader->model->objects, object);
    return NULL;
}

/* NULL unless it is a small, readable PyTorch file: these objects are otherwise only copied. */
static const Pickle *peek(const Reader *reader, const Bytes *bytes) {
    const TorchFile *file;
    if (bytes->size > 16 * MIB)
        return NULL;
    AUTO(error) Error *error = torch_load(reader->scratch, bytes, reader->scan->reading, &file);
    return error ? NULL : torch_root(file);
}

static const Pickle *peek_value(const Reader *reader, const DcpValue *value) {
    const Bytes *bytes;
    AUTO(error) Error *error = record_bytes(reader->scratch, reader, value->records.items[0], &bytes);
    return error ? NULL : peek(reader, bytes);
}

static int64_t find_step(const Reader *reader) {
    const char *common_path = path_join(reader->scratch, reader->model->folder, COMMON_FILE);
    const SideFile *common = catalog_side_file(reader->scan->catalog, common_path);
    if (common)
        return torch_find_step(peek(reader, common->bytes));
    Pickle *counters = pickle_new(reader->scratch, PICKLE_DICT);
    FOR_EACH (value, reader->metadata->values) {
        if (value->dtype)
            continue;
        if (string_equal(value->name, COMMON_VALUE))
            return torch_find_step(pickle_at(peek_value(reader, value), 0));
        const Pickle *counter = key_is_step(value->name) ? peek_value(reader, value) : NULL;
        if (counter)
            pickle_add(reader->scratch, counters, value->key, counter);
    }
    return torch_find_step(counters);
}

static Error *claim_files(const Reader *reader, Listing *listing) {
    Scan *scan = reader->scan;
    FOR_EACH (item, *listing) {
        const char *path = path_join(reader->scratch, reader->model->folder, item->name);
        if (item->is_folder)
            continue;
        if (map_get(&reader->folder->files, item->name) || string_equal(item->name, DCP_METADATA)) {
            item->claimed = true;
        } else if (string_matches(item->name, "*" DATA_EXTENSION " __*" DCP_METADATA " " DCP_METADATA ".*")) {
            item->claimed = true;
            catalog_hide(scan->catalog, path, "not listed in " DCP_METADATA);
        } else if (string_matches(item->name, MCORE_MARKER " " COMMON_FILE " train_state.pt meta.pt")) {
            item->claimed = true;
            TRY(scan_side_files(scan, path, false, false, reader->model));
        }
    }
    return NULL;
}

static Error *read_metadata(Reader *reader, const Listing *listing) {
    Scan *scan = reader->scan;
    const Bytes *bytes;
    if (!listing_find(listing, DCP_METADATA))
        return error_new("%s: it has " DATA_EXTENSION " files but no " DCP_METADATA "\n%s",
                         store_name(scan->store, reader->scratch, reader->model->folder),
                         listing_find(listing, "__0" DCP_METADATA)
                             ? "Each rank saved its own. Save with use_collectives=True."
                             : "The save did not finish, or a copy left out that hidden file.");
    TRY(open_file(reader, DCP_METADATA, &bytes));
    reader->folder->metadata = bytes;
    TRY_IN(dcp_parse(reader->scratch, bytes, scan->reading, reader->metadata), "%s", bytes->name);
    reader->folder->value_count = reader->metadata->values.count;
    if (!listing_find(listing, MCORE_MARKER))
        return NULL;
    const cJSON *marker;
    TRY(open_file(reader, MCORE_MARKER, &bytes));
    TRY(json_read(reader->scratch, bytes, scan->reading, &marker, NULL));
    reader->model->all_weights = json_get_string(marker, MCORE_BACKEND_KEY) != NULL;
    return NULL;
}

static bool holds_tensors(const DcpMetadata *metadata) {
    FOR_EACH (value, metadata->values) {
        if (value->dtype)
            return true;
    }
    return false;
}

/* A checkpoint of objects alone, inside one of a model, says how to build that model: modelopt_state is one. */
static Error *pass_through(Scan *scan, const char *folder, Listing *listing) {
    Catalog *catalog = scan->catalog;
    if (--catalog->models.count == 0 || !*folder)
        return error_new("%s: it holds pickled objects but no tensors\nSave it with flatten_state_dict=True.",
                         store_name(scan->store, scan->arena, folder));
    FOR_EACH (item, *listing)
        item->claimed = true;
    const Model *first = catalog->models.items[0];
    return scan_side_files(scan, folder, true, false, first->format->write_folder ? first : NULL);
}

static Error *read_folder(Scan *scan, const char *folder, Listing *listing) {
    AUTO(arena) Arena *scratch = arena_new();
    Reader reader = {.scan = scan,
                     .scratch = scratch,
                     .model = catalog_add_model(scan->catalog, &dcp_format, folder),
                     .folder = NEW(scan->arena, DcpFolder),
                     .metadata = NEW(scratch, DcpMetadata)};
    *reader.folder = (DcpFolder){.lock = PTHREAD_MUTEX_INITIALIZER};
    reader.model->detail = reader.folder;
    TRY(read_metadata(&reader, listing));
    if (!holds_tensors(reader.metadata))
        return pass_through(scan, folder, listing);
    FOR_EACH (record, reader.metadata->records) {
        if (record->value)
            TRY_IN(open_record(&reader, record), "cannot read \"%s\"", record->value->name);
    }
    warm_records(&reader);
    const char *name = store_name(scan->store, scratch, folder);
    FOR_EACH (value, reader.metadata->values)
        TRY_IN((value->dtype ? add_tensor : add_object)(&reader, value), "%s: \"%s\"", name, value->name);
    TRY(claim_files(&reader, listing));
    if (scan->catalog->step == NO_STEP)
        scan->catalog->step = find_step(&reader);
    return NULL;
}

const Format dcp_format = {
    .name = "dcp",
    .is_folder = is_folder,
    .read_folder = read_folder,
    .write_folder = dcp_write_folder,
};
