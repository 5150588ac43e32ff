#include "checkpoint/format/deepspeed/zero.h"

#include <inttypes.h>

static Error *refuse_parallel(const char *evidence, const char *kind) {
    return error_new("%s shows that this ZeRO save is also %s-parallel, which is not supported\n"
                     "Consolidate it with DeepSpeed first",
                     evidence, kind);
}

/* The listing is in natural order, so ranks arrive counting from 0. */
static Error *add_file(Scan *scan, const char *path, uint64_t rank, const char *suffix, ZeroFiles *files) {
    const char *name = path_base(path);
    if (rank < files->count)
        return error_new("%s and %s are the same rank", files->items[rank].name, name);
    if (rank > files->count)
        return error_new("zero_pp_rank_%zu_mp_rank_00_%s is missing", files->count, suffix);
    const Bytes *bytes = NULL;
    ZeroFile file = {.name = name};
    TRY(store_open(scan->store, path, &bytes));
    TRY(torch_load(scan->arena, bytes, scan->reading, &file.file));
    VEC_PUSH(scan->arena, files, file);
    return NULL;
}

static Error *open_files(Scan *scan, Listing *listing, Zero *zero) {
    FOR_EACH (item, *listing) {
        if (string_matches(item->name, "*expert_*_model_states.pt expp_rank_*_optim_states.pt"))
            return refuse_parallel(item->name, "expert");
        uint64_t ranks[2];
        bool is_shard = is_optimizer_file(item->name, ranks);
        if (!is_shard && !name_has_numbers(item->name, STAGE_3_STATE_FILE, ranks)) {
            ranks[0] = 0;
            if (!name_has_numbers(item->name, STATE_FILE, &ranks[1]))
                continue;
        }
        if (ranks[1])
            return error_hint(refuse_parallel(item->name, "model"), "A pipeline save needs its layer_* files");
        item->claimed = true;
        const char *path = path_join(scan->arena, zero->folder, item->name);
        TRY(is_shard ? add_file(scan, path, ranks[0], "optim_states.pt", &zero->shards)
                     : add_file(scan, path, ranks[0], "model_states.pt", &zero->states));
    }
    return NULL;
}

/* partition_count is one number, or one for each parameter group; groups of experts have fewer partitions. */
static Error *read_world_size(const Pickle *optimizer, uint64_t *world_size) {
    const Pickle *counts = pickle_get(optimizer, "partition_count");
    *world_size = pickle_count(optimizer, "partition_count");
    for (size_t i = 0; i < pickle_length(counts); i++) {
        int64_t count = 0;
        if (!pickle_to_int(pickle_at(counts, i), &count) || count < 1)
            return error_new("partition_count is not a list of counts");
        if (i && (uint64_t)count != *world_size)
            return refuse_parallel("partition_count", "expert");
        *world_size = count;
    }
    return *world_size ? NULL : error_new("there is no partition_count");
}

/* 0 if it names none. */
static uint64_t read_stage(const Pickle *optimizer) {
    static const char *const names[] = {"optimizer_states", "gradients", "weights"};
    const char *name = pickle_enum_name(pickle_get(optimizer, "zero_stage"));
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (string_equal(name, names[i]))
            return i + 1;
    return pickle_count(optimizer, "zero_stage");
}

static Error *check_shards(Zero *zero) {
    if (!zero->shards.count)
        return error_new("zero_pp_rank_0_mp_rank_00_optim_states.pt is missing, and stage 3 keeps its weights only in "
                         "the optimiser's files");
    zero->stage = read_stage(zero_optimizer(zero, 0));
    /* The bfloat16 optimiser names no stage, and partitions as stage 1 does. */
    if (!zero->stage && string_starts(zero->shards.items[0].name, "bf16_"))
        zero->stage = 1;
    if (zero->stage < 1 || zero->stage > 3)
        return error_new("%s has no zero_stage from 1 to 3", zero->shards.items[0].name);

    for (size_t rank = 0; rank < zero->shards.count; rank++) {
        const char *name = zero->shards.items[rank].name;
        uint64_t world_size = 0;
        TRY_IN(read_world_size(zero_optimizer(zero, rank), &world_size), "%s", name);
        if (world_size > zero->shards.count)
            return error_new("zero_pp_rank_%zu_mp_rank_00_optim_states.pt is missing: partition_count is %" PRIu64,
                             zero->shards.count, world_size);
        if (world_size < zero->shards.count)
            return error_new("%s has partition_count %" PRIu64 ", but there are %zu such files, so some are left from "
                             "another save",
                             name, world_size, zero->shards.count);
    }
    return NULL;
}

static Error *check_state(const Zero *zero) {
    if (!zero->states.count)
        return error_new("there is no *mp_rank_00_model_states.pt file to name the parameters");
    const Pickle *state = torch_root(zero->states.items[0].file);
    if (pickle_count(state, "mp_world_size") > 1)
        return refuse_parallel("mp_world_size", "model");
    if (pickle_is_true(pickle_get(state, "ds_autoep_layers")) || pickle_is_true(pickle_get(state, "autoep_layers")))
        return refuse_parallel("autoep_layers", "expert");
    if (!pickle_dict(pickle_get(state, "module")))
        return error_new("%s holds no module, as in a pipeline save, but there are no layer_*-model_states.pt files",
                         zero->states.items[0].name);
    return NULL;
}

/* The weights go beside the tag, where a trainer puts the config. accelerate gives each further model a further tag. */
static const char *place_of_model(const Catalog *catalog, const char *folder) {
    const char *above = path_folder(catalog->arena, folder);
    FOR_EACH (model, catalog->models) {
        if (string_equal((*model)->folder, above))
            return folder;
    }
    return above;
}

static Error *read_folder(Scan *scan, const char *folder, Listing *listing) {
    Zero zero = {.catalog = scan->catalog, .arena = scan->arena, .folder = folder};
    TRY(open_files(scan, listing, &zero));
    TRY(check_state(&zero));
    TRY(check_shards(&zero));
    if (zero.stage == 3 && zero.states.count < zero.shards.count)
        return error_new("zero_pp_rank_%zu_mp_rank_00_model_states.pt is missing", zero.states.count);
    zero.model = catalog_add_model(scan->catalog, format_named("safetensors"), place_of_model(scan->catalog, folder));
    zero.model->all_weights = true;
    zero.model->detail = (void *)zero.states.items[0].file;
    uint64_t step = pickle_count(torch_root(zero.states.items[0].file), "global_steps");
    if (step)
        scan->catalog->step = (int64_t)step;
    return zero_add_weights(&zero);
}

Error *zero_read(Scan *scan, const char *folder, Listing *listing) {
    TRY_IN(read_folder(scan, folder, listing), "%s", store_name(scan->store, scan->arena, folder));
    return NULL;
}

const TorchFile *zero_state_of(const Catalog *catalog, const Model *model) {
    return catalog->layout == &deepspeed_format && !model->files.count ? model->detail : NULL;
}
