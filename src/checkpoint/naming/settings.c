#include "checkpoint/naming/settings.h"
#include "checkpoint/naming/keys.h"
#include "core/base/text.h"

#include <ctype.h>
#include <string.h>

/* The first row that matches holds. */
static const struct {
    SettingsFile kind;
    const char *patterns;
} files[] = {
    /* transformers, diffusers, PEFT, sentence-transformers, OpenCLIP, Meta's Llama, NeMo, LitGPT */
    {SETTINGS_OF_MODEL, "config.json adapter_config.json *processor_config.json feature_extractor_config.json"},
    {SETTINGS_OF_MODEL, "modules.json sentence_*_config.json open_clip_config.json params.json"},
    {SETTINGS_OF_MODEL, "model_config.json model_config.yaml"},
    /* Megatron-core, Lightning */
    {SETTINGS_PICKLED, "common.pt meta.pt"},
    {SETTINGS_NONE, "*.index.json *.recipe.json zarr.json tokenizer.json vocab.json added_tokens.json"},
    {SETTINGS_NONE, "*result* *metrics* *scores* *predictions* *history* *_state.json ds_config* deepspeed*"},
    {SETTINGS_OF_TRAINER, "*config*.json *cfg*.json *args*.json *params*.json special_tokens_map.json"},
    {SETTINGS_OF_TRAINER, "*config*.y*ml *cfg*.y*ml *args*.y*ml *params*.y*ml"},
    {SETTINGS_UNNAMED, "*.json *.yaml *.yml"},
};

static const struct {
    const char *name, *other;
} stand_ins[] = {
    {"generation_config.json", "config.json"},
    {"tokenizer_config.json", "special_tokens_map.json"},
    {"special_tokens_map.json", "tokenizer_config.json"},
    {"preprocessor_config.json", "processor_config.json"},
};

static const struct {
    TokensFile kind;
    const char *patterns;
} token_files[] = {
    {TOKENS_OF_TOKENIZER, "tokenizer.json vocab.json vocab.txt added_tokens.json tokenizer_config.json"},
    /* fairseq, SentencePiece */
    {TOKENS_BY_FIRST_WORD, "dict.txt dict.*.txt *.vocab"},
    /* ESPnet, icefall, WeNet, SpeechBrain, OpenNMT */
    {TOKENS_BY_LINE, "merges.txt *.tiktoken *vocab*.txt *tokens.txt token_list* units.txt lang_char.txt phones.txt"},
    {TOKENS_BY_LINE, "label_encoder.txt labels.txt classes.txt"},
    {TOKENS_OPAQUE, "*.model *.spm"},
};

static const struct {
    unsigned traits;
    const char *patterns;
} keys[] = {
    /* Versions, paths, names and dtypes */
    {SETTING_VERSION, "transformers_version _diffusers_version peft_version nemo_version pytorch_lightning_version"},
    {SETTING_HARMLESS, "version *_version *_version__ *_versions *revision commit *_commit *commit_hash git git_*"},
    {SETTING_HARMLESS, "unsloth* created* date timestamp dir *_dir *_dirs logdir outdir savedir workdir"},
    {SETTING_HARMLESS, "*path *paths *_file *_files *filename* *_folder *_root *url *repo_id *manifest*"},
    {SETTING_HARMLESS,
     "name run_* exp_* experiment* project project_name job_* model_name comment notes tags license private"},
    {SETTING_HARMLESS, "*dtype* *precision *fp16* *bf16* *fp32* tf32 amp amp_* *_amp use_bfloat16 *upcast*"},
    /* Regularisation and initialisation */
    {SETTING_HARMLESS, "*dropout* *pdrop* *layerdrop* drop drop_* *_drop *_drop_* droppath* stochastic_depth*"},
    {SETTING_HARMLESS, "mask_time_* mask_feature_* mask_channel_* mask_prob *mask_ratio *augment* specaug* spec_aug*"},
    {SETTING_HARMLESS, "aug aug_* *jitter* dither mixup* cutmix* *smoothing lsm_weight *loss loss* *_loss_*"},
    {SETTING_HARMLESS, "init init_* *_init *_init_* initializer*"},
    /* Training */
    {SETTING_HARMLESS, "lr lr_* *_lr *_lr_* *learning_rate* *seed *seeds *batch_size* batch_bins *epoch *epochs"},
    {SETTING_HARMLESS,
     "step steps global_step* max_steps *train_steps total_steps num_steps iter iteration *max_iter* *warmup*"},
    {SETTING_HARMLESS, "*weight_decay* wd momentum betas adam* optim* *optimizer* sched* *scheduler* grad* *_grad_*"},
    {SETTING_HARMLESS,
     "accum* clip_grad* ema_* *_ema patience early_stop* best* metric* *_metric* monitor resume* freeze*"},
    {SETTING_HARMLESS, "train* valid* val_* eval* test* data dataset* *_dataset *loader* *workers shuffle"},
    {SETTING_HARMLESS, "save* log_every* log_interval log_freq log_level log_prediction logg*"},
    {SETTING_HARMLESS, "wandb* report_to *checkpoint* finetuning_task push_to_hub hub_*"},
    /* How it is run */
    {SETTING_HARMLESS, "use_cache cache_* *_implementation* *flash* *xformers* torchscript *compile* *device* *gpus"},
    {SETTING_HARMLESS, "output_attentions output_hidden_states output_scores output_router_logits output_past"},
    {SETTING_HARMLESS, "return_* chunk_size_feed_forward pretraining_tp slow_but_exact tf_legacy_loss *_plan"},
    {SETTING_HARMLESS, "auto_map custom_pipelines transformers_weights *_config_dict world_size"},
    {SETTING_HARMLESS, "rank local_rank global_rank node_rank *_parallel *_parallel_size"},
    {SETTING_HARMLESS, "*processor_class *processor_type feature_extractor_type tokenizer_class *padding_side"},
    {SETTING_HARMLESS, "_use_default_values _from_* sample_size model_max_length max_seq_length pad_token*"},
    /* Sampling */
    {SETTING_HARMLESS, "do_sample temperature top_k top_p typical_p num_beam* *_penalty *no_repeat* num_return_*"},
    {SETTING_HARMLESS, "m[ai][xn]_length m[ai][xn]_new_tokens bad_words_ids *suppress_tokens forced_* decoding"},
    {SETTING_HARMLESS, "remove_invalid_values prefix task_specific_params generation_config"},
    /* The tensors show these, and are compared themselves. */
    {SETTING_HARMLESS, "architectures *vocab_size *num_labels quantization_config " TIES_SETTING},
    /* PEFT: adapters of any rank and scaling are combined module by module. */
    {SETTING_HARMLESS, "r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules"},
    {SETTING_HARMLESS, "target_parameters layers_to_transform layers_pattern fan_in_fan_out inference_mode"},
    {SETTING_HARMLESS, "auto_mapping task_type eva_config corda_config loftq_config"},
    {SETTING_UNORDERED, "modules_to_save eos_token_id"},
    {SETTING_IGNORED, "added_tokens_decoder optimizer_states optimizer_history loops callbacks *rng_state* _metadata"},
    {SETTING_IGNORED, "freqs *2count word_counts validation_ds test_ds log_history lora_adapter_metadata"},

    /* Text */
    {SETTING_MATTERS, "rope_theta rope_scaling.* rope_local_base_freq partial_rotary_factor position_embedding_type"},
    {SETTING_MATTERS, "sliding_window *softcapping causal is_causal no_scale_embedding scale_embedding"},
    {SETTING_MATTERS, "eos_token eos_token_id bos_token bos_token_id decoder_start_token_id blank_id do_lower_case"},
    {SETTING_MATTERS, "source_lang target_lang pooling_mode similarity_fn_name alphabet charset characters"},
    /* Any network */
    {SETTING_MATTERS, "activation *_activation *_activation_fn *attention_heads layer_norm_eps *normalize_before"},
    {SETTING_MATTERS, "norm_first use_parallel_residual swiglu apply_layernorm_1p"},
    {SETTING_MATTERS, "apply_residual_connection_post_layernorm"},
    /* Audio */
    {SETTING_MATTERS | SETTING_RATE, "sample_rate *_sample_rate *_sampling_rate resample_rate"},
    {SETTING_MATTERS, "n_fft hop_length win_length window_stride frame_length frame_shift n_mels fmin fmax f0"},
    /* Images and diffusion */
    {SETTING_MATTERS, "prediction_type predict_epsilon v_parameterization beta_schedule beta_start beta_end"},
    {SETTING_MATTERS, "num_train_timesteps rescale_betas_zero_snr scaling_factor shift_factor bgr_to_rgb"},
    /* RVC saves its config as a list. */
    {SETTING_MATTERS_AS_LIST, "mean std image_mean image_std trained_betas prompts config"},
    {SETTING_MATTERS_AS_LIST | SETTING_LABELS, "labels id2label label2id classes class_names class_to_idx names"},
    {SETTING_MATTERS_AS_LIST | SETTING_LABELS, "label_list label_map idx_to_class speakers spk2id speaker_ids"},
    {SETTING_VOCABULARY, "*vocab *vocabs vocab_* *vocabulary *dictionary src_dict tgt_dict token_list tokens"},
    {SETTING_VOCABULARY, "itos stoi symbols chars alphabet charset characters phonemes phoneme_id_map"},
    {SETTING_VOCABULARY, "word2i* word_to_i* word_index token2i* token_to_i* char2i* char_to_i* w2i"},
    {SETTING_VOCABULARY, "i*2word i*_to_word i*2token i*_to_token i*2char i*_to_char i2w"},

    {SETTING_HOLDER, "hyper_parameters hyperparameters hparams hps args arguments cfg conf config opt opts options"},
    {SETTING_HOLDER, "params settings meta model_args model_kwargs model_params train_args init_args image_processor"},
    /* ESPnet, WeNet, FunASR */
    {SETTING_MODEL_SECTION, "*encoder_conf decoder_conf frontend_conf fbank_conf model_config model_cfg"},
    {SETTING_GROUP, "rope_scaling local_rope"},
    {SETTING_DERIVED, "head_dim n_inner num_key_value_heads layer_types problem_type similarity_fn_name"},
    {SETTING_DERIVED, "bos_token eos_token *_token_id"},
    {SETTING_CLASS, "type target _target_"},
    {SETTING_SIDES, "size crop_size"},
};

typedef struct {
    const char *usual, *others;
} Spelling;

static const Spelling key_spellings[] = {
    {"rope_scaling", "rope_parameters rope_scaling.full_attention"},
    {"local_rope", "rope_scaling.sliding_attention"},
    {"rope_scaling.rope_type", "rope_scaling.type"},
    {"rope_theta", "rope_scaling.rope_theta global_rope_theta rotary_emb_base rotary_base rope_base"},
    {"rope_local_base_freq", "local_rope.rope_theta local_rope_theta"},
    {"partial_rotary_factor", "rope_scaling.partial_rotary_factor rotary_pct rotary_percent rotary_percentage"},
    {"activation", "hidden_act hidden_activation activation_function activation_fn act_fn act_layer nonlinearity"},
    {"num_attention_heads", "n_head n_heads nhead num_heads attention_heads"},
    {"layer_norm_eps", "layer_norm_epsilon layernorm_epsilon rms_norm_eps norm_eps norm_epsilon"},
    {"eos_token_id", "eos_id eos_idx eos_token_ids"},
    {"sample_rate", "sampling_rate samplerate sample_freq sample_frequency sr fs"},
    {"hop_length", "hop_size"},
    {"win_length", "win_size"},
    {"n_fft", "fft_size filter_length"},
    {"n_mels", "num_mels num_mel_bins n_mel_channels"},
    {"fmin", "f_min mel_fmin"},
    {"fmax", "f_max mel_fmax"},
    {"f0", "if_f0"},
    {"prediction_type", "parameterization pred_type model_mean_type"},
    {"v_parameterization", "ss_v_parameterization"},
    {"beta_start", "linear_start"},
    {"beta_end", "linear_end"},
};

static const Spelling value_spellings[] = {
    {"silu", "swish"},       {"gelu_new", "gelu_pytorch_tanh"},
    {"epsilon", "eps"},      {"v_prediction", "v v-prediction"},
    {"default", "mrope"},    {"cls", "cls_token"},
    {"mean", "mean_tokens"}, {"max", "max_tokens"},
};

/* A newer library writes these out where an older one left them unsaid. */
static const Spelling defaults[] = {
    {"rope_theta", "10000"},
    {"rope_scaling.rope_type", "default"},
    {"rope_scaling.factor", "1"},
    {"prediction_type", "epsilon"},
    {"eos_token", "</s> <|endoftext|> <eos> [SEP]"},
    {"bos_token", "<s> <|endoftext|> <|startoftext|> <bos> [CLS]"},
    {"eos_token_id", "0 1 2 50256 49407"},
    {"do_lower_case", "true"},
};

static const SizeSetting sizes[] = {
    {"vocab_size", "*embed_tokens.weight *wte.weight *word_embeddings.weight *shared.weight *embed_in.weight", 0},
    {"vocab_size", "*tok_embeddings.weight *token_embedding.weight *lm_head.weight", 0},
    {"hidden_size n_embd n_embed d_model", "*norm*.weight *Norm.weight *ln_f.weight", 0},
    {"hidden_size n_embd n_embed d_model", "*embed_tokens.weight *wte.weight *word_embeddings.weight", 1},
    {"intermediate_size", "*mlp.up_proj.weight *intermediate.dense.weight *dense_h_to_4h.weight", 0},
    {"intermediate_size", "*mlp.down_proj.weight", 1},
    {"n_positions", "*wpe.weight", 0},
    {"max_position_embeddings", "*embeddings.position_embeddings.weight", 0},
    {"id2label num_labels", "classifier.weight classifier.out_proj.weight score.weight", 0},
};

/* Unlike string_matches it takes no patterns, which makes it quick. */
static bool is_among(const char *word, const char *words) {
    size_t length = strlen(word);
    for (const char *at = length ? strstr(words, word) : NULL; at; at = strstr(at + 1, word)) {
        if ((at == words || at[-1] == ' ') && (at[length] == ' ' || !at[length]))
            return true;
    }
    return false;
}

static const char *usual_spelling(const char *word, const Spelling *spellings, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (is_among(word, spellings[i].others))
            return spellings[i].usual;
    }
    return word;
}

SettingsFile settings_file_kind(const char *name) {
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        if (string_matches(name, files[i].patterns))
            return files[i].kind;
    }
    return SETTINGS_NONE;
}

const char *settings_file_stand_in(const char *name) {
    for (size_t i = 0; i < COUNT_OF(stand_ins); i++) {
        if (string_equal(name, stand_ins[i].name))
            return stand_ins[i].other;
    }
    return NULL;
}

TokensFile tokens_file_kind(const char *name) {
    for (size_t i = 0; i < COUNT_OF(token_files); i++) {
        if (string_matches(name, token_files[i].patterns))
            return token_files[i].kind;
    }
    return TOKENS_NONE;
}

bool token_is_placeholder(const char *token) {
    return string_matches(
        token, "[[]PAD[0-9]*] <*reserved*[0-9]*> <unused[0-9]*> [[]unused[0-9]*] [[]control_[0-9]*] <SPECIAL_*>");
}

const char *setting_name(Arena *arena, const char *group, const char *key) {
    /* Flattened settings, such as "modelspec.prediction_type", go by their last part. */
    const char *dot = strrchr(key, '.'), *leaf = dot && dot[1] ? dot + 1 : key;
    char *name = group ? arena_format(arena, "%s.%s", group, leaf) : arena_string(arena, leaf);
    for (char *at = name; *at; at++)
        *at = (char)(*at == '-' || *at == ' ' ? '_' : tolower((unsigned char)*at));
    return usual_spelling(name, key_spellings, COUNT_OF(key_spellings));
}

unsigned setting_traits(const char *name) {
    unsigned traits = 0;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if ((keys[i].traits & ~traits) && string_matches(name, keys[i].patterns))
            traits |= keys[i].traits;
    }
    return traits & (SETTING_MATTERS | SETTING_MATTERS_AS_LIST) ? traits & ~(unsigned)SETTING_HARMLESS : traits;
}

const char *setting_value(const char *text) {
    return usual_spelling(text, value_spellings, COUNT_OF(value_spellings));
}

static const char *defaults_of(const char *name) {
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        if (string_equal(name, defaults[i].usual))
            return defaults[i].others;
    }
    return NULL;
}

bool setting_has_default(const char *name) {
    return defaults_of(name) != NULL;
}

bool setting_is_default(const char *name, const char *value) {
    const char *values = defaults_of(name);
    return values && is_among(value, values);
}

const char *setting_switch(const char *name) {
    return is_among(name, "sliding_window max_window_layers") ? "use_sliding_window" : NULL;
}

const char *setting_chosen_by(const char *flag, const char **choice) {
    if (!string_starts(flag, "pooling_mode_"))
        return NULL;
    *choice = flag + strlen("pooling_mode_");
    return "pooling_mode";
}

bool label_is_placeholder(const char *label) {
    return string_matches(label, "LABEL_[0-9]*");
}

bool tensor_may_hold_tokens(const char *name) {
    return string_matches(name, "*emb* *wte* *shared* *lm_head* *generator* *ctc* *output* *predictions* *logits*");
}

const SizeSetting *size_setting_at(size_t index) {
    return index < COUNT_OF(sizes) ? &sizes[index] : NULL;
}
