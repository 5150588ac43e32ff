"""Pipeline folders as they are and as Megatron trees, and legacy Megatron runs."""

import argparse
import shutil

import pytest
import torch

import oracle
from compare import assert_same, list_tree
from parallel_runs import (
    PositionEmbeddingType,
    average_models,
    axis_of,
    cut,
    edit_file,
    layer_path,
    load_megatron,
    random_model,
    reassemble,
    save_pipeline,
)

MEGATRON = ("--layout", "megatron")
TRACKER = "latest_checkpointed_iteration.txt"


def degrees(tp, pp):
    return f"@tp:{tp}@pp:{pp}"


def test_without_a_layout_each_layer_file_is_averaged(tmp_path, mount):
    models = [random_model(seed) for seed in range(3)]
    state = {"optimizer": {"fp32_groups_flat": [torch.ones(4)]}}
    tags = [save_pipeline(tmp_path, model, step=step, pp=2, state=state) for model, step in zip(models, (80, 90, 100))]
    view = mount("--weights", "1,2,5", tmp_path)

    names = [name for name in list_tree(tags[-1]) if "optim" not in name]
    assert list_tree(view) == names
    for name in names:
        shown = torch.load(view / name, weights_only=False)
        if name.startswith("layer_"):
            assert_same(shown, oracle.average_states([torch.load(tag / name) for tag in tags], [1, 2, 5]))
        else:
            assert (shown["iteration"], shown["args"].num_layers) == (100, 2)
            assert "optimizer" not in shown
    assert list_tree(view / "@train-state:keep") == list_tree(tags[-1])


def test_any_pipeline_module_is_averaged_but_has_no_layout(tmp_path, mount, refused):
    for step in (1, 3):
        tag = tmp_path / f"global_step{step}"
        tag.mkdir()
        torch.save({"module": None, "global_steps": step}, tag / "mp_rank_00_model_states.pt")
        torch.save({"conv.weight": torch.full((2,), float(step))}, tag / "layer_00-model_states.pt")
    assert torch.load(mount(tmp_path) / "layer_00-model_states.pt")["conv.weight"].tolist() == [2, 2]
    refused(*MEGATRON, tmp_path, says=["layer_00-model_states.pt", "conv.weight"])


@pytest.mark.parametrize(("fork", "gated"), [("bigscience", False), ("microsoft", True)])
def test_every_pair_of_degrees_reassembles(tmp_path, mount, fork, gated):
    model = random_model(hidden=12, layers=4, vocabulary=24, gated=gated)
    tag = save_pipeline(tmp_path, model, tp=4, pp=2, fork=fork, swiglu=gated, num_attention_heads=12)
    view = mount(*MEGATRON, tag)
    assert_same(reassemble(load_megatron(view), gated), model)
    for tp in (1, 2, 3, 4, 6, 12):
        for pp in (1, 2, 4):
            assert_same(reassemble(load_megatron(view / degrees(tp, pp), tp, pp), gated), model)


def test_steps_are_weighted(tmp_path, mount):
    models = [random_model(seed) for seed in range(3)]
    for step, model in enumerate(models, 9):
        save_pipeline(tmp_path, model, step=step, tp=4)
    view = mount(*MEGATRON, "--tp", 2, "--pp", 2, "--weights", "0.1,0.3,0.6", tmp_path)
    assert (view / TRACKER).read_text() == "11"
    assert_same(reassemble(load_megatron(view, 2, 2)), average_models(models, [0.1, 0.3, 0.6]))


def test_steps_may_have_different_degrees(tmp_path, mount):
    models = [random_model(1), random_model(2)]
    save_pipeline(tmp_path, models[0], step=1, tp=4, fork="microsoft")
    save_pipeline(tmp_path, models[1], step=2, tp=2, pp=2)
    assert_same(reassemble(load_megatron(mount(*MEGATRON, tmp_path))), average_models(models))


def test_file_contents(tmp_path, mount):
    model = random_model(hidden=16, layers=4, vocabulary=64)
    tag = save_pipeline(tmp_path, model, step=1000, tp=4, pp=1)
    view = mount(*MEGATRON, "--tp", 2, "--pp", 2, tag)
    ranks = [f"iter_0001000/mp_rank_{t:02d}_{p:03d}/model_optim_rng.pt" for t in range(2) for p in range(2)]
    assert list_tree(view) == [*ranks, TRACKER]
    assert (view / TRACKER).read_text() == "1000"

    (_, first), (_, last) = load_megatron(view, 2, 2)
    assert list(last) == ["model", "checkpoint_version", "iteration", "args"]
    assert (repr(last["checkpoint_version"]), repr(last["iteration"])) == ("3.0", "1000")
    assert list(first["model"]) == ["language_model"]
    assert list(last["model"]) == ["language_model", "word_embeddings_for_head"]
    assert list(first["model"]["language_model"]["embedding"]) == list(model["embedding"])
    assert last["model"]["language_model"]["embedding"] == {}
    blocks = [f"layers.{block}.{key}" for block in range(2) for key in model[0]]
    assert list(last["model"]["language_model"]["encoder"]) == [
        *blocks,
        "final_layernorm.weight",
        "final_layernorm.bias",
    ]

    original = vars(torch.load(tag / "mp_rank_00_model_states.pt", weights_only=False)["args"])
    edited = original | {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    assert last["args"] == argparse.Namespace(**edited)
    assert last["args"].position_embedding_type is PositionEmbeddingType.alibi

    released = load_megatron(view / "@release", 2, 2)[0][0]
    assert vars(released["args"]) == edited | {"consumed_train_samples": 0, "consumed_valid_samples": 0}
    assert (view / "@release" / TRACKER).read_text() == "1000"


def test_one_stage_ties_the_head_to_the_embedding(tmp_path, mount):
    for step in (1, 2):
        save_pipeline(tmp_path, random_model(step), step=step)
    shown = load_megatron(mount(*MEGATRON, tmp_path))[0][0]["model"]
    words = shown["language_model"]["embedding"]["word_embeddings.weight"]
    assert shown["word_embeddings_for_head"]["weight"].data_ptr() == words.data_ptr()


def test_drifted_replicas_come_from_one_rank(tmp_path, mount):
    def drift(layer, key, rank, tensor):
        return torch.full_like(tensor, rank) if axis_of(key) is None else tensor

    model = random_model(hidden=12, vocabulary=24)
    view = mount(*MEGATRON, save_pipeline(tmp_path, model, tp=4, drift=drift, num_attention_heads=12))
    for tp, expected in {1: [0], 2: [0, 2], 3: [0, 1, 2], 6: [0, 0, 1, 2, 2, 3]}.items():
        encoders = [file["model"]["language_model"]["encoder"] for file in load_megatron(view / degrees(tp, 1), tp)[0]]
        assert [encoder["layers.1.mlp.dense_4h_to_h.bias"][0].item() for encoder in encoders] == expected


def test_twelve_ranks(tmp_path, mount):
    model = random_model(hidden=12, layers=1, vocabulary=24)
    view = mount(*MEGATRON, "--tp", 3, save_pipeline(tmp_path, model, tp=12, num_attention_heads=12))
    assert_same(reassemble(load_megatron(view, 3)), model)


def test_unlisted_keys_need_a_rule_when_the_degree_changes(tmp_path, mount, refused):
    tag = save_pipeline(tmp_path, random_model(layers=1))
    parts = [torch.arange(4.0).reshape(2, 2) + 10 * rank for rank in range(2)]
    for rank, part in enumerate(parts):
        edit_file(layer_path(tag, 3, rank), lambda layer, part=part: layer.update({"adapter.weight": part}))

    def shown(view, tp=1):
        return load_megatron(view, tp)[0][-1]["model"]["language_model"]["encoder"]["layers.0.adapter.weight"]

    refused(*MEGATRON, tag, says=["adapter.weight", "layer_03-model_00", "--tp-rule"])
    refused(*MEGATRON, "--tp-rule", "adapter.*:rows", tag, says="dim0", status=2)
    view = mount(*MEGATRON, "--tp", 2, tag)
    assert_same(shown(view, 2), parts[1])
    for rule, expected in {"replica": parts[0], "dim0": torch.cat(parts), "dim1": torch.cat(parts, 1)}.items():
        assert_same(shown(view / f"@tp:1@tp-rule:adapter.*:{rule}"), expected)
    broad = reassemble(load_megatron(view / "@tp:1@tp-rule:*:replica"))
    assert_same(broad["embedding"], random_model(layers=1)["embedding"])
    assert_same(broad[0], random_model(layers=1)[0] | {"adapter.weight": parts[0]})


def test_gate_must_match_the_shapes(tmp_path, refused):
    refused(*MEGATRON, save_pipeline(tmp_path, random_model(gated=True), step=1), says=["swiglu", "not gated"])
    refused(*MEGATRON, save_pipeline(tmp_path, random_model(), step=2, swiglu=True), says="swiglu")


def test_options_that_do_not_fit_are_refused(tmp_path, refused):
    tag = save_pipeline(tmp_path, random_model())
    for option in (["--tp", 2], ["--pp", 2], ["--release"], ["--tp-rule", "a:dim0"]):
        refused(*option, tag, says=[option[0], "--layout"], status=2)
    refused("--layout", "bloom", "--pp", 2, tag, says="--pp", status=2)
    refused(*MEGATRON, "--format", "safetensors", tag, says="--format", status=2)
    torch.save({"weight": torch.ones(2)}, tmp_path / "plain.pt")
    refused(*MEGATRON, tmp_path / "plain.pt", says=["plain.pt", "Megatron-DeepSpeed"])


def test_old_query_key_value_orders_are_not_relabelled(tmp_path, mount, refused):
    tag = save_pipeline(tmp_path, random_model(), state={"checkpoint_version": 1.0})
    refused(*MEGATRON, tag, says="checkpoint_version")
    refused("--layout", "bloom", tag, says="checkpoint_version")


def test_ranks_that_disagree_are_refused(tmp_path, refused):
    key = "self_attention.dense.weight"
    changes = [
        lambda layer: layer.pop(key),
        lambda layer: layer.update({key: layer[key][:, :2]}),
        lambda layer: layer.update({key: layer[key].float()}),
    ]
    for step, change in enumerate(changes):
        tag = save_pipeline(tmp_path, random_model(), step=step)
        edit_file(layer_path(tag, 4, 1), change)
        refused(*MEGATRON, tag, says=[key, "layer_04-model_01"])


# One test for each way in which the upstream converter goes wrong.


def test_embedding_norm_is_a_replica(tmp_path, mount):
    model = random_model()
    shown = load_megatron(mount(*MEGATRON, save_pipeline(tmp_path, model, tp=4)))[0][0]
    assert_same(shown["model"]["language_model"]["embedding"], model["embedding"])


def test_head_holds_only_its_weight(tmp_path, mount):
    model = random_model()
    last = load_megatron(mount(*MEGATRON, "--tp", 2, "--pp", 2, save_pipeline(tmp_path, model)), 2, 2)[1][1]
    rows = cut("word_embeddings.weight", model["embedding"]["word_embeddings.weight"], 1, 2)
    assert_same(last["model"]["word_embeddings_for_head"], {"weight": rows})


def test_frequencies_and_token_types_are_replicas_and_gates_stay_apart(tmp_path, mount):
    model = random_model(layers=1, gated=True)
    model["embedding"] |= {
        "tokentype_embeddings.weight": torch.rand(2, 8),
        "position_embeddings.weight": torch.rand(6, 8),
    }
    model[0]["self_attention.rotary_emb.inv_freq"] = torch.rand(2)
    view = mount(*MEGATRON, save_pipeline(tmp_path, model, tp=4, glu_activation="geglu"))
    # Whole tensors, so that the comparison does not rest on the test's own gated join.
    assert_same(reassemble(load_megatron(view)), model)


@pytest.mark.parametrize(("layers", "pp"), [(5, 2), (2, 4)])
def test_stages_must_divide_the_blocks(tmp_path, refused, layers, pp):
    tag = save_pipeline(tmp_path, random_model(layers=layers), tp=1)
    refused(*MEGATRON, "--pp", pp, tag, says=[f"--pp {pp}", f"{layers} blocks"])


@pytest.mark.parametrize(
    ("sizes", "arguments", "says"),
    [
        ({}, {"num_attention_heads": 2}, "num_attention_heads"),
        ({}, {"num_key_value_heads": 2}, "num_key_value_heads"),
        ({}, {"group_query_attention": True, "num_query_groups": 2}, "num_query_groups"),
        ({"vocabulary": 18}, {}, "word_embeddings.weight"),
        ({"width": 6}, {}, "mlp.dense_h_to_4h.weight"),
        ({"width": 6, "gated": True}, {"swiglu": True}, "mlp.dense_h_to_4h.weight"),
    ],
)
def test_degrees_go_up_only_where_they_divide(tmp_path, refused, sizes, arguments, says):
    refused(*MEGATRON, "--tp", 4, save_pipeline(tmp_path, random_model(**sizes), **arguments), says=["--tp 4", says])


def test_untied_head_becomes_the_output_layer(tmp_path, mount):
    model = random_model()
    del model["norm"]["bias"]
    model["head"] = {"lm_head.weight": torch.randn(16, 8).bfloat16()}
    view = mount(*MEGATRON, "--tp", 4, "--pp", 2, save_pipeline(tmp_path, model, fork="microsoft"))
    stages = load_megatron(view, 4, 2)
    assert_same(reassemble(stages), model)
    assert list(stages[1][0]["model"]) == ["language_model"]
    assert "output_layer" not in stages[0][0]["model"]["language_model"]


@pytest.mark.parametrize(
    ("pattern", "says"),
    [
        ("layer_04-model_01*", "layer_04-model_01-model_states.pt"),
        ("layer_01-model_00*", "layer_01-model_00-model_states.pt"),
        ("layer_*-model_01*", "tensor_model_parallel_size"),
        ("layer_04*", "layer_04"),
        ("layer_05*", "num_layers"),
        ("layer_03*", "num_layers"),
        ("layer_01*", "word_embeddings.weight"),
        ("layer_07*", "final norm"),
    ],
)
def test_missing_ranks_and_layers_are_refused(tmp_path, refused, pattern, says):
    tag = save_pipeline(tmp_path, random_model(layers=3))
    for path in tag.glob(pattern):
        path.unlink()
    refused(*MEGATRON, tag, says=says)
    refused(tag, says=says)


def test_tags_of_a_run_stay_apart(tmp_path, mount):
    models = [random_model(seed) for seed in range(3)]
    for step, model in enumerate(models, 1):
        save_pipeline(tmp_path, model, step=step)
    (tmp_path / "latest").write_text("global_step2")
    view = mount(*MEGATRON, tmp_path)
    assert view.steps() == [1, 2]
    assert_same(reassemble(load_megatron(view)), average_models(models[:2]))
    assert_same(reassemble(load_megatron(view / "@last:1")), models[1])


def test_optimizer_files_are_not_needed(tmp_path, mount):
    model = random_model()
    tag = save_pipeline(tmp_path, model)
    for path in tag.glob("*_optim_states.pt"):
        path.unlink()
    assert_same(reassemble(load_megatron(mount(*MEGATRON, tag))), model)


def test_a_hundred_layers(tmp_path, mount):
    model = random_model(hidden=4, layers=100)
    view = mount(*MEGATRON, "--pp", 4, save_pipeline(tmp_path, model, tp=1))
    assert_same(reassemble(load_megatron(view, 1, 4)), model)


@pytest.mark.parametrize(
    ("step", "state", "tracker", "folder"),
    [
        (7, {"iteration": 5, "global_steps": 6}, "5", "iter_0000005"),
        (7, {"iteration": ..., "global_steps": 6}, "6", "iter_0000006"),
        (7, {"iteration": ..., "global_steps": ...}, "7", "iter_0000007"),
        (0, {"iteration": ...}, "release", "release"),
    ],
)
def test_iteration_has_fallbacks(tmp_path, mount, step, state, tracker, folder):
    view = mount(*MEGATRON, save_pipeline(tmp_path, random_model(layers=1), step=step, state=state))
    assert list_tree(view) == sorted([f"{folder}/mp_rank_00/model_optim_rng.pt", TRACKER])
    assert (view / TRACKER).read_text() == tracker
    assert load_megatron(view)[0][0]["iteration"] == (0 if tracker == "release" else int(tracker))


def test_vocabulary_padding_is_kept_with_a_warning(tmp_path, mount):
    state = {"checkpoint_info": {"padded_vocab_size": 16, "original_vocab_size": 10}}
    model = random_model()
    tag = save_pipeline(tmp_path, model, state=state, make_vocab_size_divisible_by=4)
    view = mount(*MEGATRON, tag)
    assert "pads the vocabulary to 12" in view.stderr
    assert_same(reassemble(load_megatron(view)), model)
    assert "pads the vocabulary" not in mount(*MEGATRON, "--tp", 4, tag).stderr


# Legacy runs.


def legacy_rank(iteration, rank, roots=("model",), version=3.0):
    torch.manual_seed(100 * iteration + rank)
    weights = {
        root: {
            "language_model": {
                "embedding": {"word_embeddings": {"weight": torch.randn(4, 2).half()}},
                "encoder": {"layers.0.weight": torch.randn(3).half(), "layers.0.count": torch.tensor(iteration)},
            }
        }
        for root in roots
    }
    state = {
        "optimizer": {"fp32_from_fp16_params": [[torch.randn(3)]]},
        "opt_param_scheduler": {"num_steps": iteration},
        "rng_state": [{"torch_rng_state": torch.full((2000,), iteration, dtype=torch.uint8)}],
        "torch_rng_state": torch.full((2000,), iteration, dtype=torch.uint8),
    }
    args = argparse.Namespace(consumed_train_samples=iteration)
    return {"args": args, "checkpoint_version": version, "iteration": iteration, **weights, **state}


def save_legacy(run, iteration, ranks=("mp_rank_00", "mp_rank_01"), name=None, **options):
    folder = run / (name or f"iter_{iteration:07d}")
    for rank, rank_folder in enumerate(ranks):
        (folder / rank_folder).mkdir(parents=True)
        torch.save(legacy_rank(iteration, rank, **options), folder / rank_folder / "model_optim_rng.pt")
        torch.save({"param": torch.ones(2)}, folder / rank_folder / "distrib_optim.pt")
    (run / TRACKER).write_text(name or str(iteration))
    return folder


def average_nested(values, weights):
    if isinstance(values[-1], dict):
        return {key: average_nested([value[key] for value in values], weights) for key in values[-1]}
    return oracle.average(values, weights) if values[-1].is_floating_point() else values[-1]


@pytest.mark.parametrize(
    ("ranks", "roots"),
    [(("mp_rank_00", "mp_rank_01"), ("model",)), (("mp_rank_00_000_000", "mp_rank_00_001_000"), ("model0", "model1"))],
)
def test_legacy_run_is_averaged_rank_by_rank(tmp_path, mount, ranks, roots):
    for iteration in (10, 20, 30):
        save_legacy(tmp_path, iteration, ranks, roots=roots)
    (tmp_path / TRACKER).write_text("20")
    view = mount("--weights", "1,3", tmp_path)

    assert list_tree(view) == [*(f"iter_0000020/{rank}/model_optim_rng.pt" for rank in ranks), TRACKER]
    assert (view / TRACKER).read_text() == "20"
    for rank, name in enumerate(ranks):
        older, newest = (legacy_rank(iteration, rank, roots) for iteration in (10, 20))
        expected = {key: newest[key] for key in ("args", "checkpoint_version", "iteration")}
        expected |= {root: average_nested([older[root], newest[root]], [1, 3]) for root in roots}
        assert_same(torch.load(view / "iter_0000020" / name / "model_optim_rng.pt", weights_only=False), expected)
    assert (view / "@pick:0" / TRACKER).read_text() == "10"
    assert f"iter_0000020/{ranks[0]}/distrib_optim.pt" in list_tree(view / "@train-state:keep")


def test_legacy_release_folder(tmp_path, mount):
    save_legacy(tmp_path, 0, ["mp_rank_00"], name="release")
    view = mount(tmp_path)
    assert list_tree(view) == [TRACKER, "release/mp_rank_00/model_optim_rng.pt"]
    assert (view / TRACKER).read_text() == "release"


def test_legacy_iterations_must_agree(tmp_path, refused):
    first = save_legacy(tmp_path, 1)
    refused(first, save_legacy(tmp_path, 2, ["mp_rank_00"]), says="mp_rank_01")
    refused(first, save_legacy(tmp_path, 3, version=1.0), says="checkpoint_version")
    refused(save_legacy(tmp_path, 4, ["mp_rank_00", "mp_rank_02"]), says="mp_rank_01")
    (first / "mp_rank_01/model_optim_rng.pt").unlink()
    refused(first, says="mp_rank_01")


def test_megatron_view_is_a_legacy_source(tmp_path, mount, refused):
    model = random_model()
    view = mount(*MEGATRON, "--tp", 2, "--pp", 2, save_pipeline(tmp_path / "run", model))
    copy = shutil.copytree(view, tmp_path / "copy")
    assert_same(reassemble(load_megatron(mount(copy), 2, 2)), model)
    for rank in copy.glob("iter_*/mp_rank_01_*"):
        shutil.rmtree(rank)
    refused(copy / "iter_0000100", says="mp_rank_01_000")


def test_values_that_are_no_tensors_reach_each_rank(tmp_path, mount, refused):
    tag = save_pipeline(tmp_path, random_model())
    for rank in range(2):
        edit_file(layer_path(tag, 4, rank), lambda layer: layer.update({"self_attention.scale": 0.125}))
    for file in load_megatron(mount(*MEGATRON, "--tp", 4, tag), tp=4)[0]:
        assert file["model"]["language_model"]["encoder"]["layers.1.self_attention.scale"] == 0.125
    refused("--layout", "bloom", tag, says="self_attention.scale")

    edit_file(layer_path(tag, 4, 1), lambda layer: layer.update({"self_attention.scale": 0.5}))
    refused(*MEGATRON, tag, says=["self_attention.scale", "--tp 2"])
    files = load_megatron(mount(*MEGATRON, "--tp", 2, tag), tp=2)[0]
    shown = [file["model"]["language_model"]["encoder"]["layers.1.self_attention.scale"] for file in files]
    assert shown == [0.125, 0.5]
