#include "checkpoint/format/foreign.h"
#include "checkpoint/container/zip/zip.h"
#include "checkpoint/naming/files.h"

#include <ctype.h>
#include <string.h>
#include <unistd.h>

#define HDF5_MAGIC "\x89HDF\r\n\x1a\n"
#define TABLE_MAGIC 0xdb4775248b80fb57 /* ends the index of a TensorFlow checkpoint */
#define PICKLE_PROTOCOL_OPCODE 0x80
#define SAVE_AS_ARRAYS "Save the weights as safetensors or npz, average those, and load them back."

typedef struct {
    const char *names, *what, *way_out;
} Foreign;

enum { KERAS, TENSORFLOW, ONNX, EQUINOX };
static const Foreign kinds[] = {
    [KERAS] = {"*.keras *.h5 *.hdf5", "a Keras or HDF5 file", SAVE_AS_ARRAYS},
    [TENSORFLOW] = {"*.data-[0-9]*-of-[0-9]* saved_model.pb *.tflite", "part of a TensorFlow model", SAVE_AS_ARRAYS},
    [ONNX] = {"*.onnx *.onnx_data *.onnx.data", "an ONNX model",
              "Average the checkpoints that it came from, and export the average to ONNX."},
    [EQUINOX] = {"*.eqx", "an Equinox file", SAVE_AS_ARRAYS},
};
/* Trainers pickle all sorts of things, so this name says nothing about a folder. */
static const Foreign plain_pickle = {"*.pkl *.pickle", "a pickle that torch.save did not write", SAVE_AS_ARRAYS};

static Error *refuse(const char *path, const Foreign *kind) {
    return error_hint(error_new("%s: is %s, which avgfs does not read", path, kind->what), "%s", kind->way_out);
}

static Error *refuse_by_name(const char *path) {
    AUTO(arena) Arena *scratch = arena_new();
    char *name = arena_string(scratch, path_base(path));
    for (char *at = name; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (string_matches(name, kinds[i].names))
            return refuse(path, &kinds[i]);
    }
    return NULL;
}

static bool is_keras_zip(const Bytes *bytes, Reading *reading) {
    AUTO(arena) Arena *scratch = arena_new();
    ZipArchive archive;
    AUTO(error) Error *error = zip_read_directory(scratch, bytes, reading, &archive);
    for (size_t i = 0; !error && i < archive.members.count; i++) {
        if (string_equal(archive.members.items[i].name, "model.weights.h5"))
            return true;
    }
    return false;
}

Error *foreign_refuse_file(const Bytes *bytes, Reading *reading) {
    uint8_t head[8] = {0}, tail[8] = {0};
    if (bytes->size >= sizeof head) {
        TRY(bytes_read(bytes, reading, 0, sizeof head, head));
        TRY(bytes_read(bytes, reading, bytes->size - sizeof tail, sizeof tail, tail));
    }
    if (!memcmp(head, HDF5_MAGIC, sizeof head) || (zip_recognise(head) && is_keras_zip(bytes, reading)))
        return refuse(bytes->name, &kinds[KERAS]);
    if (load_little_endian(tail, sizeof tail) == TABLE_MAGIC)
        return refuse(bytes->name, &kinds[TENSORFLOW]);
    if (head[0] == PICKLE_PROTOCOL_OPCODE && string_matches(path_base(bytes->name), plain_pickle.names))
        return refuse(bytes->name, &plain_pickle);
    return refuse_by_name(bytes->name);
}

Error *foreign_refuse_path(const char *path, StoreRules rules) {
    AUTO(arena) Arena *scratch = arena_new();
    /* TensorFlow's users name a checkpoint by what its files' names start with. */
    const char *index = arena_format(scratch, "%s.index", path);
    if (access(path, F_OK) != 0)
        return access(index, F_OK) == 0 ? refuse(index, &kinds[TENSORFLOW]) : NULL;
    Store *store;
    Listing listing = {0};
    AUTO(error) Error *error = store_on_disk(scratch, path, rules, &store);
    error = error ? error : store_list(store, scratch, "", &listing);
    for (size_t i = 0; !error && i < listing.count; i++)
        TRY(refuse_by_name(path_join(scratch, path, listing.items[i].name)));
    return NULL;
}

Error *foreign_refuse_lone_rank(const Catalog *catalog) {
    if (!name_has_numbers(catalog->file_name, FSDP_RANK_FILE, NULL))
        return NULL;
    FOR_EACH (entry, catalog->models.items[0]->entries) {
        if (entry->opaque)
            return error_new("%s: is one FSDP rank's part of a model\nName the folder that holds every rank.",
                             catalog->path);
    }
    return NULL;
}
