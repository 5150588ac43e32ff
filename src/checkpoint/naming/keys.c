#include "checkpoint/naming/keys.h"
#include "checkpoint/naming/files.h"
#include "core/base/text.h"

#include <string.h>

static const struct {
    KeyKind kind;
    const char *patterns;
} keys[] = {
    {KEY_TRAIN_STATE, "optim optim_* optim[A-Z]* *_optim optimizer* optimiser* *_optimizer *_optimizer_state"},
    {KEY_TRAIN_STATE, "opt opt[A-Z] opt_state*"},
    {KEY_TRAIN_STATE, "scheduler* lr_scheduler* *_scheduler *_scheduler_state*"},
    {KEY_TRAIN_STATE, "scaler scaler_state* *_scaler *rng_state* rng rng_* random_state*"},
    {KEY_MOMENT, "state.* *.state.* param_groups.* *.param_groups.* *exp_avg* *momentum* *[._]mu.* *[._]nu.*"},
    {KEY_MASTER_WEIGHTS, "*master* *fp32_param* *fp32_weight* *main_param*"},
    {KEY_PARAMETER, "weight bias *.weight *.bias *.weight_* *_weight *.kernel *.gamma *.beta *embed* *lora_[AB]*"},
    {KEY_HASH, "*[Hh]ash* *sha1* *sha256* *SHA256* *sha512* *md5* *crc32* *blake[23]* *checksum* *digest*"},
    {KEY_HASH_OF_OTHER, "*base* *parent* *data[_s]* *commit* *git* *config* *tokenizer*"},
    /* DeepSpeed and apex */
    {KEY_MASTER_WEIGHTS, "*fp32_groups* *fp32_flat_groups* *fp32_from_fp16*"},
    /* Lookahead, schedule-free optimisers */
    {KEY_MASTER_WEIGHTS, "*slow_buff* *slow_param* *state.*.z"},
    /* kohya */
    {KEY_HASH_OF_OTHER, "ss_*"},
    /* Lightning */
    {KEY_TRAIN_STATE, "MixedPrecision* native_amp_scaling_state"},
    /* Megatron */
    {KEY_TRAIN_STATE, "rerun_state_machine* chained_*.optimizer chained_*.optimizer.*"},
    {KEY_FLAT_TRAIN_STATE, "rerun_state_machine* chained_*.optimizer chained_*.optimizer.*"},
    {KEY_FLAT_TRAIN_STATE, "optimizer optimizer.* optimizer/* optimizer_states* rng_state*"},
    /* transformers */
    {KEY_HEAD, "lm_head.weight *[./]lm_head.weight embed_out.weight proj_out.weight"},
    {KEY_EMBEDDING, "*embed_tokens.weight *wte.weight *word_embeddings.weight *shared.weight *embed_in.weight"},
    {KEY_EMBEDDING, "*tok_embeddings.weight"},
    {KEY_MAY_BE_TIED, "*decoder.weight *decoder.bias"},
};

static const char *const root_keys[] = {"state_dict", "model", "module", "model_state_dict"};

static const struct {
    const char *prefix;
    bool is_leading_only; /* further in, it may be a module's own name */
} wrappers[] = {
    {"module.", true},     /* DistributedDataParallel */
    {"_orig_mod.", false}, /* torch.compile */
};

bool key_is(const char *key, KeyKind kind) {
    for (size_t i = 0; key && i < COUNT_OF(keys); i++) {
        if (keys[i].kind == kind && string_matches(key, keys[i].patterns))
            return true;
    }
    return false;
}

const char *root_key_at(size_t index) {
    return index < COUNT_OF(root_keys) ? root_keys[index] : NULL;
}

bool key_is_stage(const char *key) {
    int64_t number;
    return string_starts(key, "model") && string_to_count(key + strlen("model"), &number);
}

bool key_is_ema(const char *key) {
    return name_has_word(key, "ema") && !key_is(key, KEY_TRAIN_STATE);
}

static bool starts_with_wrapper(const char *rest, bool is_leading) {
    for (size_t i = 0; i < COUNT_OF(wrappers); i++) {
        if ((is_leading || !wrappers[i].is_leading_only) && string_starts(rest, wrappers[i].prefix))
            return true;
    }
    return false;
}

const char *key_unwrapped(Arena *arena, const char *name) {
    bool has_wrapper = false;
    for (size_t i = 0; i < COUNT_OF(wrappers); i++)
        has_wrapper |= strstr(name, wrappers[i].prefix) != NULL;
    if (!has_wrapper)
        return name;
    Text plain = {.arena = arena};
    for (size_t length; *name; name += length) {
        length = strcspn(name, ".") + (strchr(name, '.') != NULL);
        if (!starts_with_wrapper(name, !plain.length))
            text_append(&plain, name, length);
    }
    return text_string(&plain);
}
