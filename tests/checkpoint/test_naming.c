// The tables of what trainers call things, against names as those trainers write them.
#include "../support/unit.h"
#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/keys.h"
#include "checkpoint/naming/steps.h"
#include "core/base/text.h"

#include <math.h>
#include <string.h>

#define FOR_ROWS(row, table) for (__typeof__(&(table)[0]) row = (table); row != (table) + COUNT_OF(table); row++)

START_TEST(files_have_their_kinds) {
    static const struct {
        NameKind kind;
        const char *yes, *no;
    } rows[] = {
        {NAME_TRAIN_STATE, "optimizer.pt", "optimized.pt"},
        {NAME_TRAIN_STATE, "scheduler.pt", "scheduler_config.json"},
        {NAME_TRAIN_STATE, "rng_state_3.pth", "model.pth"},
        {NAME_TRAIN_STATE, "zero_pp_rank_0_mp_rank_00_optim_states.pt", "mp_rank_00_model_states.pt"},
        {NAME_TRAIN_STATE, "distrib_optim_000.pt", "model_optim_rng.pt"},
        {NAME_TRAINER_MARK, "trainer_state.json", "optimizer.pt"},
        {NAME_MODEL_MARK, "model_index.json", "config.json"},
        {NAME_ONE_MODEL_MARK, "params.json", "hparams.json"},
        {NAME_INDEX, "model.safetensors.index.fp16.json", "model_index.json"},
        {NAME_SHARD, "pytorch_model-00001-of-00002.bin", "model-1.safetensors"},
        {NAME_FOREIGN_WEIGHTS, "flax_model.msgpack", "stats.npz"},
        {NAME_FOREIGN_FOLDER, "onnx", "unet"},
        {NAME_TOKENIZER, "tokenizer_config.json", "config.json"},
        {NAME_VOCABULARY, "spiece.model", "tokenizer_config.json"},
        {NAME_ZERO_STATE, "global_step10", "step10"},
        {NAME_TOOL_FOLDER, ".git", ".zarray"},
        {NAME_TRACKER, "latest_checkpointed_iteration.txt", "latest.pt"},
        {NAME_UNFINISHED, "tmp-checkpoint-5", "tmpl-5"},
        {NAME_UNFINISHED, "step_5.partial", "step_5.part1"},
        {NAME_TRAINER_CHECKPOINT, "checkpoint-5", "checkpoint_5"},
        {NAME_WHOLE_STORE, "final", "final_norm"},
        {NAME_EMA_SIBLING, "step=5-EMA", "EMA-step=5"},
        {NAME_AVERAGE, "model-averaged", "unaveraged"},
    };
    FOR_ROWS(row, rows) {
        ck_assert_msg(name_is(row->yes, row->kind), "%s", row->yes);
        ck_assert_msg(!name_is(row->no, row->kind), "%s", row->no);
    }
    ck_assert(name_is_alias("model_BEST.pt") && name_is_alias("last.ckpt") && !name_is_alias("elastic-5.pt"));
}
END_TEST

START_TEST(extensions_name_formats) {
    static const struct {
        const char *name, *extension, *format;
    } rows[] = {
        {"a.fp16.safetensors", ".safetensors", "safetensors"},
        {"model_best.pth.tar", ".pth.tar", "torch"},
        {"a.ckpt", ".ckpt", "torch"},
        {"a.nemo", ".nemo", "nemo"},
        {"a.zarr.zip", ".zarr.zip", "zarr-zip"},
        {"a.zarr", ".zarr", "zarr3"},
    };
    FOR_ROWS(row, rows) {
        ck_assert_str_eq(name_checkpoint_extension(row->name), row->extension);
        ck_assert(format_named(row->format) && string_matches(row->format, name_extension(row->name)->formats));
    }
    ck_assert(!name_extension("a.tar") && !name_extension("a.pt.txt") && !name_extension("pt"));
    const Format *format;
    for (size_t i = 0; (format = format_at(i)); i++)
        ck_assert_msg(!(format->write_file || format->pack) || *extension_of_format(format->name), "%s", format->name);
    ck_assert_str_eq(extension_of_format("torch"), ".pt");
}
END_TEST

START_TEST(names_have_their_steps) {
    static const struct {
        const char *name;
        int64_t step, trailing;
    } rows[] = {
        {"checkpoint-500", 500, 500},
        {"epoch=3-step=500.ckpt", 500, 500},
        {"iter_0000500", 500, 500},
        {"global_step500", 500, 500},
        {"checkpoint_3_500.pt", 500, 500},
        {"Epoch-5.pth.tar", 5, 5},
        {"model_7.pt", NO_STEP, 7},
        {"footstep5", NO_STEP, 5},
        {"step=5-loss=0.25.ckpt", 5, NO_STEP},
        {"step=5-v1.ckpt", 5, NO_STEP},
        {"step_2k.pt", 2000, NO_STEP},
        {"checkpoint-1.5M", 1500000, NO_STEP},
        {"step_10_000.pt", 10000, 0},
        {"checkpoint_10_000.pt", NO_STEP, 0},
        {"10epoch.pth", 10, NO_STEP},
        {"bert_3epochs", NO_STEP, NO_STEP},
        {"ep0-ba1000-rank0.pt", 1000, 0},
        {"epoch_12-5f3ba12c.pth", 12, NO_STEP},
        {"policy_preprocessor_step_3_normalizer.safetensors", NO_STEP, NO_STEP},
        {"step-1234567890123456789", NO_STEP, NO_STEP},
    };
    FOR_ROWS(row, rows) {
        ck_assert_msg(name_step(row->name) == row->step, "%s", row->name);
        ck_assert_msg(name_trailing_number(row->name) == row->trailing, "%s", row->name);
    }
    uint64_t numbers[2];
    ck_assert(name_has_numbers("mp_rank_01_002", "mp_rank_#_#", numbers) && numbers[0] == 1 && numbers[1] == 2);
    ck_assert(!name_has_numbers("mp_rank_01_", "mp_rank_#_#", NULL) && !name_has_numbers("1234567890", "#", NULL));
    ck_assert(key_is_step("num_updates") && !key_is_step("max_steps"));
}
END_TEST

START_TEST(names_have_their_metrics) {
    static const struct {
        const char *name, *metric;
        double value;
    } rows[] = {
        {"step=5-val_loss=0.25.ckpt", "val_loss", 0.25},
        {"val_loss_0.5.pt", "val_loss", 0.5},
        {"score=-1.5.pt", "score", -1.5},
        {"step=5-val_loss=0.25.ckpt", "loss", NAN},
        {"val_loss_0.1-loss_0.5.pt", "loss", 0.5},
        {"top5_loss=0.1-loss=0.5.pt", "loss", 0.5},
        {"val-loss=0.1-loss=0.5.pt", "loss", 0.5},
        {"step100_loss=0.5.pt", "loss", 0.5},
        {"model_loss0.5.pt", "loss", 0.5},
        {"train_loss_0.1_val_loss_0.5.pt", "loss", NAN},
        {"psnr=inf.ckpt", "psnr", NAN},
        {"loss=nan.ckpt", "loss", NAN},
    };
    FOR_ROWS(row, rows) {
        double value = name_metric(row->name, row->metric);
        ck_assert_msg(isnan(row->value) ? isnan(value) : value == row->value, "%s", row->name);
    }
}
END_TEST

START_TEST(keys_have_their_kinds) {
    static const struct {
        KeyKind kind;
        const char *yes, *no;
    } rows[] = {
        {KEY_TRAIN_STATE, "optimizer_states", "state_dict"},
        {KEY_TRAIN_STATE, "optimG", "optimum"},
        {KEY_TRAIN_STATE, "opt_param_scheduler", "options"},
        {KEY_TRAIN_STATE, "cuda_rng_state", NULL},
        {KEY_TRAIN_STATE, "chained_0.optimizer.state", "chained_0.weight"},
        {KEY_FLAT_TRAIN_STATE, "optimizer.state.exp_avg.fc.weight", "opt.fc.weight"},
        {KEY_HEAD, "decoder.lm_head.weight", "mlm_head.weight"},
        {KEY_EMBEDDING, "transformer.wte.weight", "transformer.wpe.weight"},
    };
    FOR_ROWS(row, rows) {
        ck_assert_msg(key_is(row->yes, row->kind), "%s", row->yes);
        ck_assert_msg(!key_is(row->no, row->kind), "beside %s", row->yes);
    }
    ck_assert(key_is_stage("model1") && !key_is_stage("model") && !key_is_stage("model_1"));
    ck_assert(key_is_ema("state_dict_ema") && !key_is_ema("schema") && !key_is_ema("ema_optimizer"));
}
END_TEST

START_TEST(spellings_become_one) {
    static const char *const rows[][2] = {
        {"module._orig_mod.module.fc.weight", "fc.weight"},
        {"encoder._orig_mod.fc.weight", "encoder.fc.weight"},
        {"encoder.module.fc.weight", "encoder.module.fc.weight"},
        {"layers.0._checkpoint_wrapped_module.fc.weight", "layers.0.fc.weight"},
        {"module.LayerNorm.gamma", "LayerNorm.weight"},
        {"gamma", "gamma"},
        {"conv.parametrizations.weight.original0", "conv.weight_g"},
        {"parametrizations.weight_hh_l0.original1", "weight_hh_l0_v"},
        {"parametrizations.original0", "parametrizations.original0"},
        {"submodule.weight", "submodule.weight"},
    };
    AUTO(arena) Arena *arena = arena_new();
    FOR_ROWS(row, rows)
    ck_assert_str_eq(key_plain(arena, (*row)[0]), (*row)[1]);
}
END_TEST

START_TEST(renames_look_alike_and_heads_do_not) {
    static const struct {
        const char *a, *b;
        bool are_alike;
    } rows[] = {
        {"q.weight", "q.base_layer.weight", true},
        {"fc.kernel", "fc.weight", true},
        {"layers.0.attn.weight", "layers.0.self_attn.weight", true},
        {"Layer_Norm.weight", "layernorm.weight", true},
        {"pooler.dense.weight", "classifier.dense.weight", false},
        {"layers.1.fc.weight", "layers.2.fc.weight", false},
        {"norm.weight", "norm.bias", false},
        {"first", "second", false},
    };
    FOR_ROWS(row, rows)
    ck_assert_msg(keys_look_alike(row->a, row->b) == row->are_alike, "%s", row->a);
}
END_TEST

START_TEST(records_are_told_from_weights) {
    static const struct {
        const char *name, *top;
        unsigned rank;
        bool is_record;
    } rows[] = {
        {"best_acc1", NULL, 0, true},
        {"val_loss", NULL, 0, true},
        {"train_losses", NULL, 1, true},
        {"callbacks.ModelCheckpoint.kth_value", "callbacks", 0, true},
        {"metrics.confusion", "metrics", 2, true},
        {"logit_scale", NULL, 0, false},
        {"log_alpha", NULL, 0, false},
        {"loss.bias", "loss", 1, false},
        {"loss.W", "loss", 2, false},
        {"callbacks.EMA.shadow_params.1", "callbacks", 1, false},
    };
    FOR_ROWS(row, rows)
    ck_assert_msg(key_is_record(row->name, row->top, row->rank, row->rank ? 8 : 1) == row->is_record, "%s", row->name);
}
END_TEST

UNIT_MAIN(renames_look_alike_and_heads_do_not, records_are_told_from_weights, files_have_their_kinds,
          extensions_name_formats, names_have_their_steps, names_have_their_metrics, keys_have_their_kinds,
          spellings_become_one)
