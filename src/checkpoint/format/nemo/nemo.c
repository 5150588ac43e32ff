/* A .nemo file is a tar of a model's config, its weights and its artifacts. */
#include "checkpoint/container/tar/tar.h"
#include "checkpoint/format/torch/torch.h"
#include "checkpoint/naming/files.h"

#include <zlib.h>

#define CONFIG_FILE "model_config.yaml"
#define WEIGHTS_FILE "model_weights.ckpt"

static bool is_gzip(const uint8_t *head) {
    return head[0] == 0x1f && head[1] == 0x8b;
}

/* NeMo archives the folder ".", so that is its first member, after the extended header that gives its time. */
static bool is_gzipped_folder(const uint8_t *head) {
    enum { GZIP_WRAPPER = 16 };
    uint8_t block[TAR_BLOCK] = {0};
    z_stream stream = {.next_in = (uint8_t *)head, .avail_in = PROBE_BYTES, .next_out = block, .avail_out = TAR_BLOCK};
    if (inflateInit2(&stream, MAX_WBITS + GZIP_WRAPPER) != Z_OK)
        return false;
    inflate(&stream, Z_SYNC_FLUSH);
    inflateEnd(&stream);
    return tar_recognise(block) && block[0] == '.' && block[1] == '/';
}

/* Other archives are not checkpoints, and pass through as side files. One that is named .nemo is taken at its word, so
 * that its damage is reported. */
static bool recognise(Scan *scan, const Bytes *bytes, const uint8_t *head) {
    bool is_named = string_ends(bytes->name, extension_of_format(nemo_format.name));
    if (is_gzip(head))
        return is_named || is_gzipped_folder(head);
    if (!tar_recognise(head) || is_named)
        return tar_recognise(head);
    AUTO(arena) Arena *scratch = arena_new();
    Store *store;
    AUTO(error) Error *error = tar_read_store(scratch, bytes, scan->reading, &store);
    /* If the system failed, unpacking will say so. */
    return error ? error_is_from_system(error) : store_has_file(store, CONFIG_FILE);
}

static Error *refuse_gzip(Arena *arena, const char *path) {
    Text archive = {.arena = arena}, folder = {.arena = arena};
    text_shell_word(&archive, path);
    text_shell_word(&folder, arena_format(arena, "%s-unpacked",
                                          path_join(arena, path_folder(arena, path), path_stem(arena, path))));
    return error_new("%s: this archive is compressed with gzip, so it cannot be read in place\n"
                     "Unpack it, and give the folder instead: mkdir %s && tar -xzf %s -C %s",
                     path, folder.data, archive.data, folder.data);
}

static Error *unpack(Scan *scan, const Bytes *bytes, Store **store) {
    uint8_t head[2];
    TRY(bytes_read(bytes, scan->reading, 0, sizeof head, head));
    if (is_gzip(head))
        return refuse_gzip(scan->arena, bytes->name);
    return tar_read_store(scan->arena, bytes, scan->reading, store);
}

static Error *pack(Arena *arena, const Tree *contents, VFile *out) {
    /* NeMo 2 keeps the config in a context folder. */
    if (!tree_has(contents, CONFIG_FILE) && !tree_has(contents, "context"))
        return error_new("a .nemo file needs " CONFIG_FILE ", and the sources have none\n"
                         "To take the config and the tokenizer from a .nemo file or a folder: --assets PATH");
    return tar_write(arena, contents, out);
}

const Format nemo_format = {
    .name = "nemo",
    .recognise = recognise,
    .unpack = unpack,
    .pack = pack,
    .inner_format = &torch_format,
    .inner_file = WEIGHTS_FILE,
};
