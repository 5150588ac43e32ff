/* One libFuzzer program for every parser. $FUZZ_TARGET says which. */
#include "checkpoint/container/pickle/document.h"
#include "checkpoint/container/tar/tar.h"
#include "checkpoint/container/zip/zip.h"
#include "checkpoint/format/gguf/gguf.h"
#include "checkpoint/format/torch/torch.h"
#include "core/io/codec.h"
#include "flow/recipe/recipe.h"
#include "fuzz.h"

#include <stdio.h>
#include <string.h>

static Scan start_scan(const Input *input, Store *store) {
    return (Scan){catalog_new(input->arena, "/input"), input->arena, store, input->reading};
}

/* Files, told apart by content as in a mount. */
static Error *fuzz_file(const Input *input) {
    Scan scan = start_scan(input, store_for_archive(input->arena, "input"));
    scan.catalog->file_name = "input";
    TRY(scan_into_model(&scan, "input", input->bytes, catalog_add_model(scan.catalog, NULL, "")));
    fuzz_serve_formats(input, scan.catalog);
    return NULL;
}

/* Decoding and encoding its blocks, and parsing each key as a comparison would. */
static Error *fuzz_gguf(const Input *input) {
    static const char *const paths[] = {"@dequantize", "@dequantize@dtype:q8_0", "@keep:*@shard-size:100"};
    Scan scan = start_scan(input, store_for_archive(input->arena, "input"));
    Model *model = catalog_add_model(scan.catalog, NULL, "");
    TRY(scan_into_model(&scan, scan.catalog->file_name = "input", input->bytes, model));
    if (model->format != &gguf_format)
        return NULL;
    fuzz_serve_formats(input, scan.catalog);
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        Options options = {0};
        require(!options_from_path(input->arena, paths[i], &options));
        fuzz_serve(input, scan.catalog, &options);
    }
    const GgufFile *file = model->files.items[0]->detail;
    FOR_EACH (key, file->keys)
        TRY(gguf_key_value(input->arena, input->reading, file, key, &(const Document *){NULL}));
    return NULL;
}

/* Zarr, DCP, DeepSpeed and FSDP. */
static Error *fuzz_folder(const Input *input) {
    Store *store;
    Listing listing;
    TRY(fuzz_split_folder(input, &store));
    TRY(format_list_folder(store, input->arena, "", &listing));
    const Format *format = format_of_folder(store, "", &listing);
    if (!format)
        return NULL;
    Scan scan = start_scan(input, store);
    TRY(format->read_folder(&scan, "", &listing));
    if (scan.catalog->models.count)
        fuzz_serve_formats(input, scan.catalog);
    return NULL;
}

static Error *read_model(const Input *input, Store *store, const char *folder, const Catalog **catalog) {
    Scan scan = start_scan(input, store);
    Listing listing;
    TRY(store_list(store, input->arena, folder, &listing));
    FOR_EACH (item, listing) {
        const Bytes *bytes;
        TRY(store_open(store, path_join(input->arena, folder, item->name), &bytes));
        if (string_ends(item->name, ".json"))
            VEC_PUSH(input->arena, &scan.catalog->side_files, (SideFile){.path = item->name, .bytes = bytes});
        else if (!scan.catalog->models.count)
            TRY(scan_into_model(&scan, item->name, bytes, catalog_add_model(scan.catalog, NULL, "")));
    }
    *catalog = scan.catalog;
    return scan.catalog->models.count ? NULL : error_new("no weights");
}

/* Two adapters, joined and then added to a base that may be quantised. */
static Error *fuzz_decode(const Input *input) {
    Store *store;
    const Catalog *adapters[2], *base;
    Options joining = {0}, adding = {0};
    require(!options_from_path(input->arena, "@dequantize@base:2", &adding));
    TRY(fuzz_split_folder(input, &store));
    TRY(read_model(input, store, "a", &adapters[0]));
    TRY(read_model(input, store, "b", &adapters[1]));
    TRY(read_model(input, store, "base", &base));
    fuzz_serve_pair(input, adapters, NULL, &joining);
    fuzz_serve_pair(input, adapters, base, &adding);
    return NULL;
}

/* Few mutations keep the checksum of an OCDBT frame, so it is put right. */
static Error *fuzz_orbax(const Input *input) {
    enum { LENGTH_AT = 4, HEADER_BYTES = 12, CHECKSUM_BYTES = 4 };
    Input mended = *input;
    char *data = arena_substring(input->arena, input->text.start, input->text.length);
    mended.text.start = data;
    for (size_t at = 0; at + HEADER_BYTES <= input->text.length; at++) {
        uint64_t length = load_little_endian(data + at + LENGTH_AT, sizeof length);
        if (memcmp(data + at, "\x0c\xdb", 2) != 0 || length < HEADER_BYTES || length > input->text.length - at)
            continue;
        uint32_t checksum = codec_crc32c(data + at, length - CHECKSUM_BYTES);
        memcpy(data + at + length - CHECKSUM_BYTES, &checksum, CHECKSUM_BYTES);
    }
    return fuzz_folder(&mended);
}

/* What a document promises of its size and height must bound a walk over it. */
static uint64_t walk_document(const Document *document, unsigned depth) {
    require(depth + document->height <= MAX_NESTING);
    uint64_t size = 1;
    FOR_EACH (member, document->members) {
        require(!member->key == (document->kind == DOCUMENT_LIST));
        size += walk_document(member->value, depth + 1);
    }
    require(size <= document->size && size <= MAX_DOCUMENT_SIZE);
    return size;
}

static Error *fuzz_yaml(const Input *input) {
    const Document *root;
    TRY(document_parse_yaml(input->arena, input->text, &root));
    walk_document(root, 0);
    return NULL;
}

static Error *rewrite_pickle(const Input *input, const Bytes *bytes, Text *out) {
    const Pickle *root;
    uint64_t offset = 0;
    TRY(pickle_read(input->arena, bytes, input->reading, &offset, &root));
    require(offset <= bytes->size);
    const Document *document = pickle_to_document(input->arena, root);
    if (document)
        walk_document(document, 0);
    *out = (Text){.arena = input->arena};
    return pickle_write(root, NULL, NULL, out);
}

/* What the writer emits, the reader must accept whole. */
static Error *fuzz_pickle(const Input *input) {
    Text written;
    TRY(rewrite_pickle(input, input->bytes, &written));
    const Pickle *root;
    uint64_t offset = 0;
    const Bytes *bytes = bytes_memory(input->arena, "written", written.data, written.length);
    AUTO(error) Error *error = pickle_read(input->arena, bytes, input->reading, &offset, &root);
    if (error)
        fprintf(stderr, "%s\n", error_message(error));
    require(!error && offset == written.length);
    return NULL;
}

static Error *fuzz_zip(const Input *input) {
    Store *store;
    TRY(zip_read_store(input->arena, input->bytes, input->reading, &store));
    return fuzz_read_store(input, store, "");
}

/* Few mutations keep a header's checksum, so in every other input it is put right. */
static const Bytes *with_tar_checksums(const Input *input) {
    enum { CHECKSUM_AT = 148, CHECKSUM_BYTES = 8, MAGIC_AT = 257 };
    uint8_t *data = arena_copy(input->arena, input->text.start, input->text.length);
    for (size_t at = 0; input->text.length % 2 == 0 && at + TAR_BLOCK <= input->text.length; at += TAR_BLOCK) {
        if (memcmp(data + at + MAGIC_AT, "ustar", 5) != 0)
            continue;
        memset(data + at + CHECKSUM_AT, ' ', CHECKSUM_BYTES);
        unsigned sum = 0;
        for (size_t i = 0; i < TAR_BLOCK; i++)
            sum += data[at + i];
        snprintf((char *)data + at + CHECKSUM_AT, CHECKSUM_BYTES, "%06o", sum);
    }
    return bytes_memory(input->arena, "input", data, input->text.length);
}

static Error *fuzz_tar(const Input *input) {
    Store *store;
    TRY(tar_read_store(input->arena, with_tar_checksums(input), input->reading, &store));
    return fuzz_read_store(input, store, "");
}

/* Options meet a small model, so that they are used as well as parsed. */
static void serve_with_options(const Input *input, const Options *options) {
    static const char header[] = "{\"a.weight\":{\"dtype\":\"F32\",\"shape\":[2,2],\"data_offsets\":[0,16]},"
                                 "\"count\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[16,24]}}";
    Text file = {.arena = input->arena};
    text_little_endian(&file, strlen(header), 8);
    text_add(&file, header);
    text_repeat(&file, 'A', 24);
    Scan scan = start_scan(input, store_for_archive(input->arena, "input"));
    scan.catalog->file_name = "input";
    const Bytes *bytes = bytes_memory(input->arena, "input", file.data, file.length);
    require(!scan_into_model(&scan, "input", bytes, catalog_add_model(scan.catalog, NULL, "")));
    fuzz_serve(input, scan.catalog, options);
}

/* The paths in a recipe are not opened. */
static Error *fuzz_recipe(const Input *input) {
    Search search = {0};
    Options options = {0};
    const char *text = arena_substring(input->arena, input->text.start, input->text.length);
    TRY(recipe_file_parse(input->arena, (Span){text, input->text.length}, "/input", &search, &options));
    serve_with_options(input, &options);
    return NULL;
}

static Error *fuzz_view_path(const Input *input) {
    Options options = {0};
    const char *name = arena_substring(input->arena, input->text.start, min_u64(input->text.length, NAME_MAX));
    if (*name != '@')
        return NULL;
    TRY(options_from_path(input->arena, name, &options));
    serve_with_options(input, &options);
    return NULL;
}

/* Targets that share a function differ in their seeds. */
static Error *run_target(void *input) {
    static const struct {
        const char *names;
        Error *(*run)(const Input *input);
    } targets[] = {{"safetensors torch flax numpy", fuzz_file},
                   {"gguf", fuzz_gguf},
                   {"zarr dcp deepspeed fsdp", fuzz_folder},
                   {"orbax", fuzz_orbax},
                   {"decode", fuzz_decode},
                   {"pickle", fuzz_pickle},
                   {"zip", fuzz_zip},
                   {"tar", fuzz_tar},
                   {"yaml", fuzz_yaml},
                   {"mergekit", fuzz_mergekit},
                   {"recipe", fuzz_recipe},
                   {"path", fuzz_view_path}};
    const char *name = getenv("FUZZ_TARGET");
    for (size_t i = 0; name && i < COUNT_OF(targets); i++) {
        if (string_matches(name, targets[i].names))
            return targets[i].run(input);
    }
    fputs("Set FUZZ_TARGET to one of the targets in tests/fuzz/targets.c.\n", stderr);
    exit(EXIT_FAILURE);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Input input = {.arena = arena_new(), .text = {(const char *)data, size}};
    input.bytes = bytes_memory(input.arena, "input", data, size);
    require(!engine_new(&(EngineSettings){.threads = 1}, &input.engine));
    input.reading = reading_new(engine_cache(input.engine));
    require(input.reading);
    error_free(arena_guard(run_target, &input));
    reading_free(input.reading);
    engine_free(input.engine);
    arena_free(input.arena);
    return 0;
}
