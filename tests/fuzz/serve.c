/* Going on from a parsed input to its bytes, where a length that a parser let through would do its harm. */
#include "fuzz.h"

#include <string.h>

enum { SAMPLE_BYTES = 600, MAX_FILES = 12 };
#define SEPARATOR "\n=FILE="

/* Copies, so that the sanitizer sees each byte. */
static Error *take(void *context, const struct iovec *segments, int count) {
    uint8_t copy[SAMPLE_BYTES];
    size_t *length = context;
    for (int i = 0; i < count; i++) {
        memcpy(copy + *length, segments[i].iov_base, segments[i].iov_len);
        *length += segments[i].iov_len;
    }
    __asm__ volatile("" : : "r"(copy) : "memory");
    return NULL;
}

static void read_sample(View *view, Node node, uint64_t size, uint64_t offset) {
    size_t length = 0;
    AUTO(error) Error *error = view_read(view, node, offset, SAMPLE_BYTES, take, &length);
    require(length == (error ? 0 : min_u64(SAMPLE_BYTES, size - offset)));
}

static void read_folder(View *view, Node folder, int *budget) {
    char name[NAME_MAX + 1];
    Node node, found;
    for (uint64_t i = 0; *budget > 0 && view_child(view, folder, i, name, &node); i++) {
        --*budget;
        require(*name && !strchr(name, '/') && !string_equal(name, ".") && !string_equal(name, ".."));
        require(view_lookup(view, folder, name, &found) && found == node);
        NodeInfo info;
        AUTO(error) Error *error = view_stat(view, node, &info);
        if (error || info.is_live)
            continue;
        if (info.is_folder) {
            read_folder(view, node, budget);
            continue;
        }
        for (uint64_t half = 0; half <= 2 && (!half || info.size > SAMPLE_BYTES); half++)
            read_sample(view, node, info.size, (info.size - min_u64(info.size, SAMPLE_BYTES)) / 2 * half);
    }
}

/* Text for a terminal or a table holds no escape character, whatever the tensors are called. */
static void check_descriptions(const View *view) {
    AUTO(arena) Arena *scratch = arena_new();
    Text text = {.arena = scratch};
    view_describe(view, &text);
    view_describe_warnings(view, &text);
    view_tensor_table(view, &text);
    error_free(view_recipe_json(view, &text));
    require(!strchr(text_string(&text), '\033'));
}

void fuzz_serve_pair(const Input *input, const Catalog *const catalogs[2], const Catalog *base,
                     const Options *options) {
    SourceSet set = {.arena = input->arena};
    Selection selection = {.set = &set};
    for (size_t i = 0; i < 2; i++) {
        Source *source = source_new(input->arena);
        source->catalog = catalogs[i];
        VEC_PUSH(input->arena, &selection.chosen,
                 (Candidate){.source = source, .label = "input", .step = (int64_t)i, .typed_at = i});
    }
    if (base) {
        selection.base = (Candidate){.source = source_new(input->arena), .label = "base", .step = NO_STEP};
        selection.base.source->catalog = base;
    }
    ViewSetting setting = {.engine = input->engine, .assets = catalog_new(input->arena, "assets")};
    AUTO(view) View *view = NULL;
    AUTO(error) Error *error = view_make(&setting, 0, &selection, options, NULL, &view);
    if (error) {
        require(!strchr(error_message(error), '\033'));
        return;
    }
    check_descriptions(view);
    read_folder(view, ROOT_NODE, &(int){MAX_FILES});
}

void fuzz_serve(const Input *input, const Catalog *catalog, const Options *options) {
    fuzz_serve_pair(input, (const Catalog *[]){catalog, catalog}, NULL, options);
}

void fuzz_serve_formats(const Input *input, const Catalog *catalog) {
    static const char *const paths[] = {"@format:safetensors", "@format:torch@dtype:bf16", "@format:zarr2",
                                        "@format:zarr3",       "@bare@ints:mean",          "@train-state:hide",
                                        "@format:npz"};
    Options options = {0};
    fuzz_serve(input, catalog, &options);
    require(!options_from_path(input->arena, paths[input->text.length % COUNT_OF(paths)], &options));
    fuzz_serve(input, catalog, &options);
}

Error *fuzz_split_folder(const Input *input, Store **store) {
    *store = store_for_archive(input->arena, "input");
    const char *end = input->text.start + input->text.length;
    for (const char *at = memmem(input->text.start, input->text.length, SEPARATOR, strlen(SEPARATOR)); at;) {
        const char *path = at + strlen(SEPARATOR), *newline = memchr(path, '\n', (size_t)(end - path));
        if (!newline)
            break;
        const char *start = newline + 1;
        at = memmem(start, (size_t)(end - start), SEPARATOR, strlen(SEPARATOR));
        size_t size = (size_t)((at ? at : end) - start);
        path = arena_substring(input->arena, path, (size_t)(newline - path));
        /* A copy has an end of its own for the sanitizer to guard. */
        TRY(store_add_member(*store, path,
                             bytes_memory(input->arena, "file", arena_copy(input->arena, start, size), size)));
    }
    return NULL;
}

Error *fuzz_read_store(const Input *input, Store *store, const char *folder) {
    Listing listing;
    TRY(store_list(store, input->arena, folder, &listing));
    FOR_EACH (item, listing) {
        const char *path = path_join(input->arena, folder, item->name);
        require(!path_check_inner(path));
        if (item->is_folder) {
            TRY(fuzz_read_store(input, store, path));
            continue;
        }
        const Bytes *bytes;
        uint8_t sample[SAMPLE_BYTES];
        TRY(store_open(store, path, &bytes));
        size_t length = min_u64(bytes->size, sizeof sample);
        TRY(bytes_read(bytes, input->reading, 0, length, sample));
        TRY(bytes_read(bytes, input->reading, bytes->size - length, length, sample));
    }
    return NULL;
}
