/* A mergekit file, and after "=CONFIG=" the config.json of the model that it is applied to. */
#include "flow/recipe/mergekit.h"
#include "flow/recipe/parameters.h"
#include "fuzz.h"

#include <string.h>

#define SEPARATOR "=CONFIG="

enum { LAYERS = 4, TENSOR_BYTES = 8 };

static const Bytes *tiny_model(Arena *arena) {
    static const char *const parts[] = {"self_attn.q_proj", "mlp.down_proj"};
    Strings names = {0};
    VEC_PUSH(arena, &names, "embed_tokens");
    for (size_t i = 0; i < LAYERS * COUNT_OF(parts); i++)
        VEC_PUSH(arena, &names, arena_format(arena, "layers.%zu.%s", i / COUNT_OF(parts), parts[i % COUNT_OF(parts)]));
    VEC_PUSH(arena, &names, "lm_head");
    Text header = {.arena = arena}, file = {.arena = arena};
    for (size_t i = 0; i < names.count; i++)
        text_format(&header, "%s\"%s.weight\":{\"dtype\":\"F32\",\"shape\":[1,2],\"data_offsets\":[%zu,%zu]}",
                    i ? "," : "{", names.items[i], i * TENSOR_BYTES, (i + 1) * TENSOR_BYTES);
    text_add(&header, "}");
    text_little_endian(&file, header.length, 8);
    text_add(&file, header.data);
    text_repeat(&file, 'A', names.count * TENSOR_BYTES);
    return bytes_memory(arena, "model.safetensors", file.data, file.length);
}

Error *fuzz_mergekit(const Input *input) {
    Arena *arena = input->arena;
    Span text = input->text;
    const char *end = text.start + text.length, *config = memmem(text.start, text.length, SEPARATOR, strlen(SEPARATOR));
    text.length = config ? (size_t)(config - text.start) : text.length;
    Search search = {0};
    Options options = {0};
    AUTO(error) Error *error = mergekit_parse(arena, text, &search, &options);
    /* A fault of the file must be found as such, and not as one of the options that it becomes. */
    require(!error || error_cause(error) != CAUSE_USAGE);
    if (error)
        return NULL;
    require(!method_check_options(&options) && !parameters_check_counts(&options, search.wanted.count));

    Scan scan = {catalog_new(arena, "/input"), arena, store_for_archive(arena, "input"), input->reading};
    require(!scan_into_model(&scan, "model.safetensors", tiny_model(arena), catalog_add_model(scan.catalog, NULL, "")));
    if (config) {
        config += strlen(SEPARATOR);
        VEC_PUSH(
            arena, &scan.catalog->side_files,
            (SideFile){"config.json", .bytes = bytes_memory(arena, "config.json", config, (size_t)(end - config))});
    }
    const Catalog *const pair[] = {scan.catalog, scan.catalog};
    fuzz_serve_pair(input, pair, search.base.path ? scan.catalog : NULL, &options);
    return NULL;
}
