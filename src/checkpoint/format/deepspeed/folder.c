#include "checkpoint/format/deepspeed/deepspeed_private.h"

bool is_layer_file(const char *name, uint64_t numbers[2]) {
    if (name_has_numbers(name, "layer_#-model_#-model_states.pt", numbers))
        return true;
    numbers[1] = 0;
    return name_has_numbers(name, "layer_#-model_states.pt", numbers);
}

bool is_optimizer_file(const char *name, uint64_t numbers[2]) {
    return name_has_numbers(name, "zero_pp_rank_#_mp_rank_#_optim_states.pt", numbers) ||
           name_has_numbers(name, "bf16_zero_pp_rank_#_mp_rank_#_optim_states.pt", numbers);
}

static bool is_zero_file(const char *name, uint64_t numbers[2]) {
    return is_optimizer_file(name, numbers) || name_has_numbers(name, STAGE_3_STATE_FILE, numbers);
}

static bool has_file(const Listing *listing, bool (*is_wanted)(const char *name, uint64_t numbers[2])) {
    uint64_t numbers[2];
    FOR_EACH (item, *listing) {
        if (!item->is_folder && is_wanted(item->name, numbers))
            return true;
    }
    return false;
}

static bool is_tag(Store *store, const char *folder, const Listing *listing) {
    (void)store;
    return has_file(listing, is_layer_file) ? !*folder : has_file(listing, is_zero_file);
}

static Error *read_tag(Scan *scan, const char *folder, Listing *listing) {
    scan->catalog->layout = &deepspeed_format;
    scan->catalog->hides_train_state = true;
    return has_file(listing, is_layer_file) ? pipeline_read(scan, listing) : zero_read(scan, folder, listing);
}

const Format deepspeed_format = {
    .name = "deepspeed", .is_folder = is_tag, .read_folder = read_tag, .is_last_resort = true};
