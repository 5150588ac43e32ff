/* A zip with a member NAME.npy for each array. */
#include "checkpoint/container/zip/zip.h"
#include "checkpoint/format/numpy/numpy_private.h"
#include "checkpoint/naming/keys.h"
#include "checkpoint/naming/pytree.h"
#include "core/base/map.h"

#include <string.h>

#define ENDING ".npy"
#define MARIAN_SETTINGS "special:"
enum { LOCAL_NAME_LENGTH_AT = 26, LOCAL_NAME_AT = 30, USUAL_HEADER_BYTES = 256 };

/* The origin of an entry. */
typedef struct {
    const char *name;
    const Bytes *bytes;
    uint32_t crc;
    bool is_entry; /* the others are text and settings, which a view takes from the template as they are */
} Member;
/* The detail of a file. */
typedef VEC(Member) Members;

typedef struct {
    Scan *scan;
    Model *model;
    WeightFile *file;
    ZipArchive archive;
} Reader;

/* The first name is enough, even if the rest is missing. */
static bool recognise(Scan *scan, const Bytes *bytes, const uint8_t *head) {
    (void)scan;
    size_t end = LOCAL_NAME_AT + load_little_endian(head + LOCAL_NAME_LENGTH_AT, 2);
    return zip_recognise(head) &&
           (string_ends(bytes->name, ".npz") ||
            (end <= PROBE_BYTES && !memcmp(head + end - strlen(ENDING), ENDING, strlen(ENDING))));
}

static Error *read_header(const Reader *reader, const ZipMember *member, NpyHeader *header, size_t *length) {
    AUTO(arena) Arena *scratch = arena_new();
    Reading *reading = reader->scan->reading;
    char *text = NEW_ARRAY(scratch, char, USUAL_HEADER_BYTES + 1);
    TRY(zip_member_head(&reader->archive, member, reading, min_u64(USUAL_HEADER_BYTES, member->size), text));
    TRY(npy_header_length((const uint8_t *)text, member->size, length));
    if (*length > USUAL_HEADER_BYTES) {
        text = NEW_ARRAY(scratch, char, *length + 1);
        TRY(zip_member_head(&reader->archive, member, reading, *length, text));
    }
    text[*length] = '\0';
    return npy_parse_header(text, *length, header);
}

static Error *read_array(const Reader *reader, const ZipMember *stored, Member *member) {
    Scan *scan = reader->scan;
    NpyHeader header;
    size_t length = 0;
    TRY(read_header(reader, stored, &header, &length));
    if (header.is_text || string_starts(member->name, MARIAN_SETTINGS))
        return NULL;
    member->is_entry = true;
    Entry entry = {.name = arena_substring(scan->arena, member->name, strlen(member->name) - strlen(ENDING)),
                   .file = reader->file,
                   .origin = member};
    TRY(npy_describe(scan->arena, &header, member->bytes, length, &entry));
    return catalog_add_entry(scan->catalog, reader->model, entry);
}

/* Names may be a module's, where "input_scaler" at the top is a weight, or a pytree's with slashes for dots. */
static void mark_train_state(Entry *entries, size_t count) {
    AUTO(arena) Arena *scratch = arena_new();
    const char **dotted = NEW_ARRAY(scratch, const char *, count);
    for (size_t i = 0; i < count; i++) {
        char *name = arena_string(scratch, entries[i].name);
        for (char *slash = name; (slash = strchr(slash, '/'));)
            *slash = '.';
        dotted[i] = name;
    }
    const bool *is_optax_state = pytree_find_train_state(scratch, dotted, count);
    for (size_t i = 0; i < count; i++) {
        const char *name = entries[i].name, *top = arena_substring(scratch, name, strcspn(name, "./"));
        entries[i].is_train_state =
            !key_is(name, KEY_OPTIMISED) &&
            (key_is(name, KEY_ARRAY_TRAIN_STATE) || (is_optax_state[i] && !key_is(top, KEY_TRAIN_STATE)));
    }
}

static Error *read_step(Scan *scan, const Model *model) {
    for (size_t i = 0; step_key_at(i) && scan->catalog->step == NO_STEP; i++) {
        FOR_EACH (entry, model->entries) {
            const Tensor *tensor = entry->tensor;
            DTypeKind kind = tensor ? dtype_info(tensor->dtype)->kind : KIND_FLOAT;
            if ((kind != KIND_SIGNED && kind != KIND_UNSIGNED) || tensor->rank ||
                !string_equal(entry->name, step_key_at(i)))
                continue;
            uint8_t element[sizeof(uint64_t)];
            TRY(tensor_read(tensor, scan->reading, NULL, 0, tensor->size, element));
            WideInteger step = dtype_load_integer(tensor->dtype, element);
            scan->catalog->step = step >= 0 && step <= INT64_MAX ? (int64_t)step : NO_STEP;
        }
    }
    return NULL;
}

static Error *read_file(Scan *scan, Model *model, WeightFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    Reader reader = {.scan = scan, .model = model, .file = file};
    TRY(zip_read_directory(scratch, file->bytes, scan->reading, &reader.archive));
    if (reader.archive.members.count > MAX_TENSORS)
        return error_new("it holds more than the limit of %d arrays", MAX_TENSORS);
    Members *members = file->detail = NEW(scan->arena, Members);
    members->items = NEW_ARRAY(scan->arena, Member, reader.archive.members.count);
    Map names = {0};
    FOR_EACH (stored, reader.archive.members) {
        Member *member = &members->items[members->count++];
        *member = (Member){.name = arena_string(scan->arena, stored->name), .crc = stored->crc};
        if (map_put(scratch, &names, member->name, member))
            return error_new("two of its members are named \"%s\"", member->name);
        TRY(zip_member_bytes(scan->arena, &reader.archive, stored, scan->reading, &member->bytes));
        if (string_ends(member->name, ENDING))
            TRY_IN(read_array(&reader, stored, member), "%s", member->bytes->name);
    }
    mark_train_state(model->entries.items, model->entries.count);
    return read_step(scan, model);
}

static Error *write_output(const WriteJob *job, const Output *output, ZipWriter *zip) {
    if (!output->mix) {
        const Member *member = output->entry->origin;
        zip_add_copy(zip, member->name, member->bytes, member->crc);
        return NULL;
    }
    AUTO(arena) Arena *scratch = arena_new();
    const char *name = arena_format(scratch, "%s" ENDING, output_stored_name(job, output));
    if (strlen(name) > UINT16_MAX)
        return error_new("a tensor's name is longer than the 64 KiB that a zip allows");
    VFile array = {.arena = job->arena};
    TRY(npy_write_output(output, &array));
    zip_add_checked(zip, name, &array);
    return NULL;
}

/* Those of the template's members up to this one that are no entries. Arrays saved by position need their order. */
static void copy_members_before(const Members *members, const Member *limit, size_t *next, ZipWriter *zip) {
    for (; *next < members->count && &members->items[*next] != limit; ++*next) {
        const Member *member = &members->items[*next];
        if (!member->is_entry)
            zip_add_copy(zip, member->name, member->bytes, member->crc);
    }
}

static Error *write_file(const WriteJob *job, VFile *out) {
    TRY(npy_refuse_shards(job));
    AUTO(arena) Arena *scratch = arena_new();
    ZipWriter zip = {.out = out, .directory = {.arena = scratch}};
    const Members *members = job->is_native && job->template_file ? job->template_file->detail : &(Members){0};
    size_t next = 0;
    for (size_t i = 0; i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        copy_members_before(members, output->is_added ? NULL : output->entry->origin, &next, &zip);
        if (output->fate != FATE_DROPPED)
            TRY(write_output(job, output, &zip));
    }
    copy_members_before(members, NULL, &next, &zip);
    zip_finish(&zip);
    return NULL;
}

const Format npz_format = {
    .name = "npz",
    .recognise = recognise,
    .folder_file = "weights.npz",
    .is_flat = true,
    .read_file = read_file,
    .write_file = write_file,
};
