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
    /* optax */
    {KEY_MOMENT, "*.trace.* *.acc_grads.* *.sum_of_squares.* *.nu_max.* *.v_row.* *.v_col.* *.ns_coeffs"},
    {KEY_MASTER_WEIGHTS, "*master* *fp32_param* *fp32_weight* *main_param*"},
    {KEY_PARAMETER, "weight bias *.weight *.bias *.weight_* *_weight *.kernel *.gamma *.beta *embed* *lora_[AB]*"},
    {KEY_HASH, "*[Hh]ash* *sha1* *sha256* *SHA256* *sha512* *md5* *crc32* *blake[23]* *checksum* *digest*"},
    {KEY_HASH_OF_OTHER, "*base* *parent* *data[_s]* *commit* *git* *config* *tokenizer*"},
    /* DeepSpeed and apex */
    {KEY_MASTER_WEIGHTS, "*fp32_groups* *fp32_flat_groups* *fp32_from_fp16*"},
    /* Lookahead, schedule-free optimisers */
    {KEY_MASTER_WEIGHTS, "*slow_buff* *slow_param* *state.*.z *.weight_sum *.weight_sum.value"},
    /* In an npz: optax and big_vision, MLX, TensorFlow 1, Chainer; flax.optim */
    {KEY_ARRAY_TRAIN_STATE, "opt/* optim[/.]* optimi[sz]er optimi[sz]er[/._]* opt_state* */opt_state/* rng rng[/._]*"},
    {KEY_ARRAY_TRAIN_STATE, "*/Adam */Adam[_:]* *[/.]exp_avg *[/.]exp_avg_sq */optimizer:*"},
    {KEY_OPTIMISED, "opt/target/* optimizer/target/*"},
    /* kohya */
    {KEY_HASH_OF_OTHER, "ss_*"},
    /* Lightning */
    {KEY_TRAIN_STATE, "MixedPrecision* native_amp_scaling_state"},
    {KEY_RECORDS, "loops hyper_parameters datamodule_hyper_parameters"},
    {KEY_CALLBACKS, "callbacks"},
    /* Megatron */
    {KEY_TRAIN_STATE, "rerun_state_machine* chained_*.optimizer chained_*.optimizer.*"},
    {KEY_FLAT_TRAIN_STATE, "rerun_state_machine* chained_*.optimizer chained_*.optimizer.*"},
    {KEY_FLAT_TRAIN_STATE, "optimizer optimizer.* optimizer/* optimizer_states* rng_state*"},
    /* transformers */
    {KEY_HEAD, "lm_head.weight *.lm_head.weight embed_out.weight proj_out.weight"},
    {KEY_EMBEDDING, "*embed_tokens.weight *wte.weight *word_embeddings.weight *shared.weight *embed_in.weight"},
    {KEY_EMBEDDING, "*tok_embeddings.weight *word_embedding.weight embed.weight embeddings.weight token_embd.weight"},
    {KEY_HEAD, "*predictions.decoder.weight *lm_head.decoder.weight vocab_projector.weight lm_loss.weight"},
    {KEY_OF_DECODER, "decoder.* *.decoder.*"},
    {KEY_CLASSIFIER, "classifier.* *.classifier.* score.* qa_outputs.*"},
    {KEY_STALE_BUFFER, "*position_ids *rotary_emb.inv_freq *attn.masked_bias *attention.masked_bias"},
    {KEY_CAUSAL_MASK, "*attn.bias *attention.bias"},
    /* torchvision */
    {KEY_CLASSIFIER, "fc.weight fc.bias"},
    /* PyTorch */
    {KEY_EXTRA_STATE, "*_extra_state*"},
    /* Anyone */
    {KEY_RECORDS,
     "metrics history losses scores results predictions logs args config cfg hparams dataloader* sampler*"},
    {KEY_SCORE, "best* loss_scale"},
};

static const char *const root_keys[] = {"state_dict", "model", "module", "model_state_dict"};

/* In the names of scores, counters and settings. */
static const char *const record_words[] = {
    "loss",       "losses",    "acc",        "accuracy",    "score", "scores",     "metric", "metrics",    "best",
    "error",      "err",       "top",        "wer",         "cer",   "bleu",       "ppl",    "perplexity", "psnr",
    "ssim",       "fid",       "iou",        "miou",        "map",   "auc",        "dice",   "mse",        "mae",
    "rmse",       "reward",    "rewards",    "val",         "valid", "validation", "eval",   "test",       "history",
    "log",        "logs",      "results",    "predictions", "preds", "epoch",      "epochs", "step",       "steps",
    "iter",       "iteration", "iterations", "updates",     "count", "counter",    "seen",   "time",       "lr",
    "rate",       "decay",     "momentum",   "seed",        "rng",   "args",       "config", "hparams",    "hyper",
    "dataloader", "sampler",
};
/* Each of these marks a name as that of weights, whatever other words it has. */
static const char *const weight_words[] = {
    "weight", "weights", "bias", "gamma", "beta",  "running", "scale",      "temperature", "temp",      "alpha",
    "std",    "var",     "vars", "sigma", "model", "head",    "classifier", "embedding",   "embeddings"};

/* A name's last word, as in "u", "weight_u" or "_u". */
static const struct {
    StateKind kind;
    const char *word;
} state_words[] = {
    {STATE_POWER_VECTOR, "u"}, {STATE_POWER_VECTOR, "v"},    {STATE_POWER_VECTOR, "u0"}, {STATE_MASK, "mask"},
    {STATE_VARIANCE, "var"},   {STATE_VARIANCE, "variance"}, {STATE_VARIANCE, "std"},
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

static bool has_any_word(const char *name, const char *const *words, size_t count) {
    for (size_t i = 0; name && i < count; i++) {
        if (name_has_word(name, words[i]))
            return true;
    }
    return false;
}

static bool has_record_word(const char *name) {
    return has_any_word(name, record_words, COUNT_OF(record_words));
}

bool key_sounds_like_weight(const char *name) {
    return has_any_word(key_last_part(name), weight_words, COUNT_OF(weight_words));
}

bool key_names_records(const char *name) {
    return has_record_word(name) && !has_any_word(name, weight_words, COUNT_OF(weight_words));
}

bool key_is_record(const char *name, const char *top, unsigned rank, uint64_t count) {
    const char *last = key_last_part(name);
    if (key_is(top ? top : name, KEY_RECORDS) ||
        (count == 1 && (key_is(top, KEY_CALLBACKS) || key_is(last, KEY_SCORE))))
        return true;
    return rank <= 1 && !key_sounds_like_weight(name) && (has_record_word(last) || (top && key_names_records(top)));
}

bool key_is_stale_buffer(const char *name, unsigned rank) {
    return key_is(name, KEY_STALE_BUFFER) || (rank == 4 && key_is(name, KEY_CAUSAL_MASK));
}

StateKind key_state_kind(const char *name) {
    const char *last = key_last_part(name), *underscore = strrchr(last, '_');
    for (size_t i = 0; i < COUNT_OF(state_words); i++) {
        if (string_equal(underscore ? underscore + 1 : last, state_words[i].word))
            return state_words[i].kind;
    }
    return STATE_NONE;
}
