#include "../support/unit.h"
#include "checkpoint/naming/settings.h"

enum { VERDICT = SETTING_HARMLESS | SETTING_MATTERS | SETTING_LABELS };

START_TEST(keys_are_harmless_or_matter_or_are_unknown) {
    static const struct {
        unsigned verdict;
        const char *keys[16];
    } rows[] = {
        {SETTING_HARMLESS,
         {"attn_pdrop", "Learning-Rate", "_name_or_path", "torch_dtype", "drop_path_rate", "data_seed", "top_p"}},
        {SETTING_MATTERS,
         {"rotary_base", "SR", "modelspec.prediction_type", "num_train_timesteps", "hidden_act", "eos_token_id",
          "encoder_attention_heads", "target_sample_rate"}},
        {SETTING_LABELS, {"id2label", "CLASSES"}},
        {0, {"max_position_embeddings", "num_experts_per_tok", "model_type", "logit_scale", "n_action_steps"}},
        {0, {"bias_symmetric", "bidir", "projector_hidden_act", "parallel_attn", "batch_norm_eps", "spatial_ds"}},
    };
    AUTO(arena) Arena *arena = arena_new();
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        for (const char *const *key = rows[i].keys; *key; key++)
            ck_assert_msg((setting_traits(setting_name(arena, NULL, *key)) & VERDICT) == rows[i].verdict, "%s", *key);
    }
    ck_assert_str_eq(setting_name(arena, setting_name(arena, NULL, "rope_parameters"), "rope_theta"), "rope_theta");
}
END_TEST

START_TEST(files_are_known_by_name) {
    ck_assert_int_eq(settings_file_kind("preprocessor_config.json"), SETTINGS_OF_MODEL);
    ck_assert_int_eq(settings_file_kind("hparams.yaml"), SETTINGS_OF_TRAINER);
    ck_assert_int_eq(settings_file_kind("asr.yml"), SETTINGS_UNNAMED);
    ck_assert_int_eq(settings_file_kind("eval_results.json"), SETTINGS_NONE);
    ck_assert_int_eq(tokens_file_kind("dict.en.txt"), TOKENS_BY_FIRST_WORD);
    ck_assert_int_eq(tokens_file_kind("notes.txt"), TOKENS_NONE);
    ck_assert(token_is_placeholder("[unused7]") && token_is_placeholder("<|reserved_special_token_2|>"));
    ck_assert(!token_is_placeholder("unused"));
}
END_TEST

UNIT_MAIN(keys_are_harmless_or_matter_or_are_unknown, files_are_known_by_name)
