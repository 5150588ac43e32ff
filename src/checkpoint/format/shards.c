/* Models split over several files, with an index that maps each tensor to its file. */
#include "checkpoint/format/format.h"
#include "checkpoint/naming/gguf_names.h"
#include "core/base/map.h"
#include "core/io/json.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Arena *arena;
    Map file_of_tensor, seen_files;
    Strings tensors, files;
} Index;

static Error *note_mapping(void *context, const char *tensor, Span value) {
    Index *index = context;
    const char *file = map_get_bytes(&index->seen_files, value.start, value.length);
    if (!file) {
        const cJSON *string;
        TRY(json_parse(index->arena, value, &string));
        if (!cJSON_IsString(string))
            return error_new("the file of \"%s\" is not a string", tensor);
        file = string->valuestring;
        TRY(path_check_inner(file));
        map_put_bytes(index->arena, &index->seen_files, value.start, value.length, file);
        VEC_PUSH(index->arena, &index->files, file);
    }
    if (index->tensors.count >= MAX_TENSORS)
        return error_new("more than the limit of 1,000,000 tensors");
    map_put(index->arena, &index->file_of_tensor, tensor, file);
    VEC_PUSH(index->arena, &index->tensors, tensor);
    return NULL;
}

static int compare_names(const void *a, const void *b) {
    return string_compare_natural(*(const char *const *)a, *(const char *const *)b);
}

static Error *parse_index(Index *index, Span text) {
    Span map;
    TRY(json_find_member(index->arena, text, "weight_map", &map));
    if (map.start)
        TRY(json_each_member(index->arena, map, note_mapping, index));
    if (!index->files.count)
        return error_new("its weight_map is missing or empty");
    qsort(index->files.items, index->files.count, sizeof(char *), compare_names);
    return NULL;
}

static Error *check_against_index(const Index *index, const Model *model) {
    Map found = {0};
    FOR_EACH (entry, model->entries) {
        const Entry *twin = map_put(index->arena, &found, entry->name, entry);
        if (twin)
            return error_new("\"%s\" is in both %s and %s", entry->name, twin->file->name, entry->file->name);
    }
    FOR_EACH (name, index->tensors) {
        const Entry *entry = map_get(&found, *name);
        const char *file = map_get(&index->file_of_tensor, *name);
        if (!entry || !string_equal(entry->file->name, file))
            return error_new("it puts \"%s\" in %s, which does not hold it", *name, file);
    }
    return NULL;
}

Error *shards_read(Scan *scan, const char *index_path, Model **model) {
    AUTO(arena) Arena *scratch = arena_new();
    Index index = {.arena = scratch};
    const Bytes *bytes;
    char *text;
    TRY(store_open(scan->store, index_path, &bytes));
    TRY(bytes_load(scratch, bytes, scan->reading, MAX_JSON_BYTES, &text));
    TRY_IN(parse_index(&index, (Span){text, bytes->size}), "%s", bytes->name);
    *model = catalog_add_model(scan->catalog, NULL, path_folder(scratch, index_path));
    (*model)->index_name = arena_string(scan->arena, path_base(index_path));
    FOR_EACH (name, index.files) {
        const Bytes *shard;
        Error *error = store_open(scan->store, path_join(scratch, (*model)->folder, *name), &shard);
        if (error)
            return error_hint(error, "%s names this shard. Restore it, or leave this checkpoint out.", bytes->name);
        TRY(scan_into_model(scan, *name, shard, *model));
    }
    TRY_IN(check_against_index(&index, *model), "%s", bytes->name);
    return NULL;
}

typedef struct {
    const char *name;
    const WeightFile *template_file;
    VEC(Output *) outputs;
    uint64_t size;
} Shard;
typedef VEC(Shard *) Shards;

static bool is_shown(const Output *output) {
    return output->fate != FATE_DROPPED;
}

static uint64_t output_size(const Output *output) {
    return is_shown(output) ? output_stored_size(output) : 0;
}

static Shard *add_shard(Arena *arena, Shards *shards, const char *name, const WeightFile *template_file) {
    Shard *shard = NEW(arena, Shard);
    *shard = (Shard){.name = name, .template_file = template_file};
    VEC_PUSH(arena, shards, shard);
    return shard;
}

static Shards shard_as_template(Arena *arena, const WriteJob *job) {
    Shards shards = {0};
    Map shard_of_file = {0};
    FOR_EACH (file, job->model->files)
        map_put(arena, &shard_of_file, (*file)->name, add_shard(arena, &shards, (*file)->name, *file));
    for (size_t i = 0; shards.count && i < job->output_count; i++) {
        Output *output = job->outputs[i];
        bool has_file = !output->is_added && output->entry->file;
        Shard *shard = has_file ? map_get(&shard_of_file, output->entry->file->name) : shards.items[shards.count - 1];
        VEC_PUSH(arena, &shard->outputs, output);
    }
    return shards;
}

/* "h.12" of "h.12.mlp.weight"; without a number, the first word. */
static size_t layer_prefix(const char *name) {
    size_t length = strcspn(name, "0123456789");
    return name[length] ? length + strspn(name + length, "0123456789") : strcspn(name, "._");
}

static Shards shard_by_size(Arena *arena, const WriteJob *job, uint64_t limit) {
    Shards shards = {0};
    Map shard_of_layer = {0};
    Shard *shard = add_shard(arena, &shards, NULL, job->template_file);
    for (size_t i = 0; i < job->output_count; i++) {
        Output *output = job->outputs[i];
        uint64_t size = output_size(output);
        size_t prefix = layer_prefix(output->name);
        Shard *known = limit == SHARD_BY_LAYER ? map_get_bytes(&shard_of_layer, output->name, prefix) : NULL;
        if (known)
            shard = known;
        else if (limit && shard->outputs.count && (limit == SHARD_BY_LAYER || shard->size + size > limit))
            shard = add_shard(arena, &shards, NULL, job->template_file);
        if (limit == SHARD_BY_LAYER)
            map_put_bytes(arena, &shard_of_layer, output->name, prefix, shard);
        shard->size += size;
        VEC_PUSH(arena, &shard->outputs, output);
    }
    return shards;
}

static int compare_outputs(const void *a, const void *b) {
    return strcmp((*(Output *const *)a)->name, (*(Output *const *)b)->name);
}

static Error *write_index(Arena *scratch, const WriteJob *job, Tree *tree, const char *folder, const char *name) {
    VEC(Output *) shown = {0};
    uint64_t total = 0;
    for (size_t i = 0; i < job->output_count; i++) {
        if (is_shown(job->outputs[i]))
            VEC_PUSH(scratch, &shown, job->outputs[i]);
        total += output_size(job->outputs[i]);
    }
    if (shown.count)
        qsort(shown.items, shown.count, sizeof(Output *), compare_outputs);
    Text text = {.arena = scratch};
    text_format(&text, "{\n  \"metadata\": {\n    \"total_size\": %" PRIu64 "\n  },\n  \"weight_map\": {", total);
    FOR_EACH (output, shown) {
        text_add(&text, output == shown.items ? "\n    " : ",\n    ");
        json_quote(&text, output_stored_name(job, *output));
        text_add(&text, ": ");
        json_quote(&text, (*output)->file + strlen(folder) + (*folder != '\0'));
    }
    text_add(&text, "\n  }\n}\n");
    return tree_add_text(tree, path_join(scratch, folder, name), text.data, text.length);
}

const char *output_stored_name(const WriteJob *job, const Output *output) {
    if (!job->is_native)
        return output->name;
    if (!output->is_added)
        return output->entry->name;
    return *output->root ? arena_format(job->arena, "%s.%s", output->root, output->name) : output->name;
}

static Error *write_shard(const WriteJob *job, const Format *format, const Shard *shard, Tree *tree, const char *path) {
    WriteJob shard_job = *job;
    shard_job.template_file = shard->template_file;
    shard_job.outputs = shard->outputs.items;
    shard_job.output_count = shard->outputs.count;
    VFile file = {.arena = job->arena};
    TRY_IN(format->write_file(&shard_job, &file), "%s", path);
    FOR_EACH (output, shard->outputs)
        (*output)->file = is_shown(*output) ? path : NULL;
    return tree_add_file(tree, path, &file);
}

static bool shows_any(const Shard *shard) {
    FOR_EACH (output, shard->outputs) {
        if (is_shown(*output))
            return true;
    }
    return false;
}

static Error *write_parts(Arena *scratch, const WriteJob *job, const Format *format, const char *name, Tree *tree,
                          const char *folder) {
    Shards shards = name && (job->shard_size || job->is_one_file) ? shard_by_size(scratch, job, job->shard_size)
                                                                  : shard_as_template(scratch, job);
    WriteJob part_job = *job;
    part_job.part_count = shards.count;
    for (size_t i = 0; i < job->output_count; i++)
        part_job.tensor_total += is_shown(job->outputs[i]);
    FOR_EACH (shard, shards) {
        if (name)
            (*shard)->name = shards.count > 1 ? name_of_part(scratch, name, part_job.part + 1, shards.count) : name;
        TRY(write_shard(&part_job, format, *shard, tree, path_join(job->arena, folder, (*shard)->name)));
        part_job.part++;
    }
    return NULL;
}

Error *shards_write(const WriteJob *job, const Format *format, const char *name, Tree *tree, const char *folder) {
    AUTO(arena) Arena *scratch = arena_new();
    if (format->has_parts)
        return write_parts(scratch, job, format, name, tree, folder);
    uint64_t limit = job->shard_size;
    bool follows_template = !name;
    Shards shards = follows_template ? shard_as_template(scratch, job) : shard_by_size(scratch, job, limit);
    const char *index_name = follows_template ? job->model->index_name : NULL;
    if (!follows_template && shards.count == 1) {
        shards.items[0]->name = name;
    } else if (!follows_template) {
        index_name = arena_format(scratch, "%s.index.json", name);
        /* BLOOM's published shards, a layer each, have an underscore here. */
        char joint = limit == SHARD_BY_LAYER && string_ends(name, ".bin") ? '_' : '-';
        for (size_t i = 0; i < shards.count; i++)
            shards.items[i]->name = arena_format(scratch, "%s%c%05zu-of-%05zu%s", path_stem(scratch, name), joint,
                                                 i + 1, shards.count, path_extension(name));
    }
    FOR_EACH (shard, shards) {
        if (!index_name || shows_any(*shard))
            TRY(write_shard(job, format, *shard, tree, path_join(job->arena, folder, (*shard)->name)));
    }
    return index_name ? write_index(scratch, job, tree, folder, index_name) : NULL;
}
