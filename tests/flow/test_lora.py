"""Adapters shown as an adapter."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from adapters import kohya_state, kohya_update, merged, product, save_peft, save_states
from compare import assert_same, list_tree, read_tree
from driver import run
from oracle import average, average_states, round_once, to_numpy

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
MODULES = {"lora_unet_proj_in": (9, 7), "lora_unet_conv": (5, 3, 3, 3), "lora_te_fc": (4, 6)}
EVERY_LAYER = ["table", "q", "v", "conv", "attention"]


@pytest.fixture
def export(tmp_path):
    def make(*args, name="out"):
        assert run("export", "-q", *args, tmp_path / name).stderr == ""
        return tmp_path / name

    return make


def save_all(tmp_path, *settings, **common):
    return [save_peft(tmp_path / f"checkpoint-{n}", n, **common | own) for n, own in enumerate(settings, 1)]


def assert_mean_of_models(view, folders, weights=None):
    expected = average_states([merged(folder) for folder in folders], weights)
    torch.testing.assert_close(merged(view), expected, rtol=0, atol=2e-6)


SOUPS = {
    "one run": [{}, {}, {}],
    "ranks and alphas": [{"r": 1}, {"r": 5, "lora_alpha": 1.5}, {"r": 3, "use_rslora": True}],
    "patterns": [
        {"target_modules": ["q", "v", "blocks.1"], "rank_pattern": {"^q": 4, r"blocks\.\d+": 1}},
        {"target_modules": ["q", "v", "blocks.1"], "alpha_pattern": {"tail.q": 1, "q": 20, "(?:v|x)": 3}},
    ],
    "more targets in the template": [{"target_modules": ["v"]}, {}],
    "fewer targets in the template": [{"target_modules": r"q|blocks\.[02]|v"}, {"exclude_modules": ["v"]}],
    "no target in common": [{"target_modules": ["v"]}, {"target_modules": ["conv"], "init_lora_weights": False}],
    "every kind of layer": [{"target_modules": EVERY_LAYER}, {"target_modules": EVERY_LAYER, "r": 3}],
    "settings of attention": [{"target_modules": ["attention", "v"], "rank_pattern": {"attention": 3}}] * 2,
    "whole tensors": [{"modules_to_save": ["head"], "bias": "lora_only", "r": rank} for rank in (2, 3)],
    "a start that needs an even rank": [{"r": 3}, {"r": 2, "init_lora_weights": "orthogonal"}],
    "shared down factors": [{"shares_down": True, "lora_alpha": alpha} for alpha in (1, 7)],
    "pickles": [{"save": {"safe_serialization": False}, "target_modules": targets} for targets in (["q", "v"], ["v"])],
}


@pytest.mark.parametrize("soup", SOUPS)
def test_peft_loads_the_mean_of_the_sources_updates(tmp_path, export, soup):
    folders = save_all(tmp_path, *SOUPS[soup])
    weights = [3, -1, 2][: len(folders)]
    assert_mean_of_models(export("--weights", ",".join(map(str, weights)), *folders), folders, weights)


def test_the_bits_and_the_table_of_a_mount_and_its_views(tmp_path, mount):
    folders = save_all(tmp_path, {"r": 1, "lora_alpha": 5}, {"r": 3, "lora_alpha": 1})
    view = mount("--weights", "1,2", *folders)
    assert "(LoRA rank 1, alpha 5)" in view.stderr and "(LoRA rank 3, alpha 1)" in view.stderr
    assert "warning" not in view.stderr
    first, second = (load_file(folder / WEIGHTS) for folder in folders)
    for name, tensor in load_file(view / WEIGHTS).items():
        a, b = (to_numpy(state[name]).astype(np.float64) for state in (first, second))
        joined = np.vstack([a, b]) if "lora_A" in name else np.hstack([1 * 5.0 / 3 * a, 2 * (1 / 3) / 3 * b])
        assert_same(to_numpy(tensor), round_once(joined, "float32"), name)
        assert view.fates()[name][1] == json.dumps(list(joined.shape), separators=(",", ":"))
    before, after = (json.loads((folder / CONFIG).read_text()) for folder in (folders[1], view))
    assert after == before | {"r": 4, "lora_alpha": 4}
    assert_mean_of_models(view / "@weights:1_0", folders, [1, 0])
    assert json.loads((view / "@weights:1_0" / CONFIG).read_text())["r"] == 1
    assert read_tree(view / "@last:1").keys() == read_tree(folders[1]).keys()
    assert_same(load_file(view / "@last:1" / WEIGHTS), second)
    assert (view / "@last:1" / CONFIG).read_text() == (folders[1] / CONFIG).read_text()


def test_a_module_that_only_a_source_of_weight_0_has_adds_nothing(tmp_path, export):
    folders = save_all(tmp_path, {"target_modules": ["v"]}, {})
    assert_mean_of_models(export("--weights", "1,0", *folders), folders, [1, 0])


@pytest.mark.parametrize("shares_down", [False, True])
def test_weights_that_are_not_normalised_add_the_updates(tmp_path, export, shares_down):
    folders = save_all(tmp_path, {}, {}, shares_down=shares_down)
    view = export("--no-normalize", *folders)
    nothing = merged(export("--no-normalize", "--weights", "1e-30", folders[0], name="nothing"))
    expected = average_states([*map(merged, folders), nothing], [1, 1, -1])
    torch.testing.assert_close(merged(view), expected, rtol=0, atol=2e-6)
    torch.testing.assert_close(nothing["v.weight"], merged(save_peft(tmp_path / "zero", 1, lora_alpha=0))["v.weight"])


def test_whole_tensors_cannot_be_added_up(tmp_path, refused):
    folders = save_all(tmp_path, {}, {}, modules_to_save=["head"])
    refused("--no-normalize", *folders, says=["head.weight", "--base"])


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}])
def test_sources_that_share_their_down_factors_are_averaged_as_they_are(tmp_path, export, settings):
    folders = save_all(tmp_path, {}, {}, shares_down=True, **settings)
    view = export(*folders)
    assert_same(load_file(view / WEIGHTS), average_states([load_file(folder / WEIGHTS) for folder in folders]))
    assert (view / CONFIG).read_text() == (folders[1] / CONFIG).read_text()


def test_keep_takes_a_module_from_the_template(tmp_path, export, refused):
    folders = save_all(tmp_path, {}, {"r": 3})
    models = [merged(folder) for folder in folders]
    expected = average_states(models) | {"v.weight": models[1]["v.weight"]}
    torch.testing.assert_close(merged(export("--keep", "*.v.*", *folders)), expected, rtol=0, atol=2e-6)
    refused("--keep", "*.v.lora_A*", *folders, says="one factor")


def test_lora_factors_averages_each_factor(tmp_path, export):
    folders = save_all(tmp_path, {}, {})
    view = export("--lora", "factors", *folders)
    assert_same(load_file(view / WEIGHTS), average_states([load_file(folder / WEIGHTS) for folder in folders]))
    assert (view / CONFIG).read_text() == (folders[1] / CONFIG).read_text()


@pytest.mark.parametrize("other", [{"r": 3}, {"lora_alpha": 7}, {"use_rslora": True}, {"alpha_pattern": {"v": 1}}])
def test_lora_factors_refuses_other_ranks_and_scales(tmp_path, refused, other):
    refused("--lora", "factors", *save_all(tmp_path, {}, other), says=["rank 2, lora_alpha 6", "Without --lora"])


def edit_config(folder, **settings):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"target_parameters": ["experts.up"]},
        {"trainable_token_indices": [0]},
        {"layer_replication": [[0, 2], [1, 3]]},
        {"alora_invocation_tokens": [5]},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"use_a_future_variant": True},
        {"future_config": {"size": 2}},
        {"peft_type": "ADALORA"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_variants_are_refused_by_name(tmp_path, refused, settings):
    folders = save_all(tmp_path, {}, {})
    for folder in folders:
        edit_config(folder, **settings)
    assert "--lora factors" in refused(*folders, says=list(settings)).splitlines()[-1]
    run("plan", "--lora", "factors", *folders)


def test_other_kinds_of_adapter_are_averaged_only_if_linear(tmp_path, export, refused):
    def pair(name, config):
        return [save_peft(tmp_path / name / f"checkpoint-{seed}", seed, config) for seed in (1, 2)]

    folders = pair("ia3", peft.IA3Config(target_modules=["q", "v"], feedforward_modules=["v"]))
    assert_mean_of_models(export(*folders), folders)
    refused(*pair("loha", peft.LoHaConfig(r=2, target_modules=["v"])), says=["LOHA", "--lora factors"])
    refused(*pair("grouped", peft.LoraConfig(r=2, target_modules=["grouped"])), says="grouped convolution")


def test_adapters_that_cannot_be_understood_or_described_are_refused(tmp_path, refused):
    folders = save_all(tmp_path, {}, {})
    refused(*(folder / WEIGHTS for folder in folders), says=["give the folder", "--lora factors"])
    refused("--assets", folders[0] / CONFIG, *folders, says=[CONFIG, "--assets"])
    assert "folder" in run("export", *folders, tmp_path / "one.safetensors", status=1).stderr
    refused(*save_states(tmp_path, [{"v.weight": torch.ones(5, 6)}]), folders[0], says="--base")
    refused(*save_states(tmp_path, [kohya_state(0, 2, 1, MODULES)]), folders[0], says="one model and loader")
    for settings, words in [
        ({"r": 4}, "rank 4"),
        ({"lora_alpha": "six"}, "lora_alpha is not a number"),
        ({"alpha_pattern": {"(": 1}}, "regular expression"),
    ]:
        broken = shutil.copytree(folders[0], tmp_path / "broken", dirs_exist_ok=True)
        edit_config(broken, **settings)
        refused(broken, folders[1], says=words)


def test_adapters_with_no_module_in_common_must_name_one_base(tmp_path, refused):
    folders = save_all(tmp_path, {"target_modules": ["v"]}, {"target_modules": ["conv"]})
    edit_config(folders[0], base_model_name_or_path="some/other")
    refused(*folders, says="some/other")


def test_an_adapter_is_read_from_shards_and_shown_in_one_file(tmp_path, export):
    folders = save_all(tmp_path, {}, {})
    expected = load_file(export(*folders, name="whole") / WEIGHTS)
    for folder in folders:
        state = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
        (folder / WEIGHTS).unlink()
        save_torch_state_dict(state, folder, filename_pattern="adapter_model{suffix}.safetensors", max_shard_size=100)
    for name, options in {"joined": [], "limited": ["--shard-size", "100"]}.items():
        view = export(*options, *folders, name=name)
        assert [file for file in list_tree(view) if "adapter_model" in file] == [WEIGHTS]
        assert_same(load_file(view / WEIGHTS), expected)


def assert_mean_update(state, sources, modules, tolerance, **names):
    for module in modules:
        expected = sum(kohya_update(source, module, **names) for source in sources) / len(sources)
        error = np.linalg.norm(kohya_update(state, module, **names) - expected) / np.linalg.norm(expected)
        assert error < tolerance, module


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-7), (torch.float16, 5e-4), (torch.bfloat16, 4e-3)])
def test_kohya_files_of_any_ranks_alphas_and_modules(tmp_path, export, dtype, tolerance):
    unet = {name: shape for name, shape in MODULES.items() if "unet" in name}
    states = [kohya_state(*source, dtype) for source in [(1, 4, 1, MODULES), (2, 2, None, MODULES), (3, 3, 0, unet)]]
    states[0]["lora_unet_norm.diff"] = torch.full((4,), 3.0, dtype=dtype)
    metadata = [{"ss_network_dim": "3", "ss_network_alpha": "0", "ss_output_name": "cat"}] * 3
    view = export(*save_states(tmp_path, states, metadata), name="out.safetensors")
    state = load_file(view)
    assert {tensor.dtype for tensor in state.values()} == {dtype}
    assert [state[f"{module}.alpha"].item() for module in MODULES] == [9, 9, 6]
    assert state["lora_unet_norm.diff"].tolist() == [1] * 4
    assert_mean_update(state, states, MODULES, tolerance)
    with safe_open(view, "pt") as file:
        assert (file.metadata()["ss_network_dim"], file.metadata()["ss_output_name"]) == ("Dynamic", "cat")


def test_small_scales_and_large_ranks_get_a_wider_dtype(tmp_path, export):
    """In float16 these up factors would be subnormal, and bfloat16 has no 257."""
    states = [kohya_state(seed, rank, 0.25, MODULES, torch.float16, 1e-3) for seed, rank in enumerate((128, 129))]
    paths = save_states(tmp_path, states)
    assert_mean_update(load_file(export(*paths, name="wide.safetensors")), states, MODULES, 1e-7)
    state = load_file(export("--dtype", "bf16", *paths, name="narrow.safetensors"))
    assert state["lora_te_fc.alpha"].item() == 257 and state["lora_te_fc.lora_up.weight"].dtype == torch.bfloat16


def test_factors_larger_than_a_block(tmp_path, export):
    states = [kohya_state(rank, rank, rank, {"lora_unet_x": (30011, 20011)}) for rank in (3, 7)]
    state = load_file(export(*save_states(tmp_path, states), name="out.safetensors"))
    for name, axis, scale in (("lora_unet_x.lora_down.weight", 0, 1), ("lora_unet_x.lora_up.weight", 1, 0.5)):
        assert_same(state[name], scale * torch.cat([source[name] for source in states], axis))


def diffusers_state(seed, ranks):
    state = {}
    for module, rank in ranks.items():
        for name, tensor in kohya_state(seed, rank, None, {module: (5, 6)}).items():
            state[name.replace("lora_down", "lora_A").replace("lora_up", "lora_B")] = tensor
    return state


def test_diffusers_files_have_their_scale_in_their_metadata(tmp_path, export, refused):
    ranks = {"transformer.to_q": 2, "text_encoder.q_proj": 4}
    states, factors = [diffusers_state(seed, ranks) for seed in (1, 2)], ("lora_A", "lora_B")
    bare = load_file(export(*save_states(tmp_path, states), name="bare.safetensors"))
    assert_mean_update(bare, states, ranks, 1e-7, factors=factors)
    settings = {"transformer.r": 2, "transformer.lora_alpha": 6, "text_encoder.r": 4, "text_encoder.lora_alpha": 2}
    paths = save_states(tmp_path, states, [{"lora_adapter_metadata": json.dumps(settings)}] * 2)
    view = export(*paths, name="scaled.safetensors")
    alphas = {"transformer.to_q.alpha": 6, "text_encoder.q_proj.alpha": 2}
    assert_mean_update(load_file(view), [state | alphas for state in states], ranks, 1e-7, factors=factors)
    with safe_open(view, "pt") as file:
        assert json.loads(file.metadata()["lora_adapter_metadata"]) == dict(zip(settings, (4, 4, 8, 8)))
    uneven = [diffusers_state(1, {"unet.a": 2, "unet.b": 2}), diffusers_state(2, {"unet.a": 2})]
    refused(*save_states(tmp_path, uneven), says="loaders disagree")


@pytest.mark.parametrize("extra", ["dora_scale", "lora_mid.weight", "hada_w1_a", "lokr_w2", "strange"])
def test_unknown_tensors_of_a_kohya_file_are_refused_by_name(tmp_path, refused, extra):
    states = [kohya_state(seed, 2, 1, MODULES) | {f"lora_te_fc.{extra}": torch.randn(2, 2)} for seed in (1, 2)]
    refused(*save_states(tmp_path, states), says=[extra, "--lora factors"])


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("lost, left", [("lora_A", "lora_B"), ("lora_B", "lora_A")])
def test_a_factor_without_its_partner_is_refused(tmp_path, refused, position, lost, left):
    folders = save_all(tmp_path, {}, {})
    state = load_file(folders[position] / WEIGHTS)
    save_file({name: state[name].clone() for name in state if f".v.{lost}" not in name}, folders[position] / WEIGHTS)
    refused(*folders, says=f"v.{left}")


def test_kohya_files_of_other_models_are_refused(tmp_path, refused):
    states = [kohya_state(1, 2, 1, {"lora_unet_x": (4, inputs)}) for inputs in (4, 5)]
    refused(*save_states(tmp_path, states), says=["lora_unet_x", "[2, 4]", "[2, 5]"])


@pytest.mark.parametrize(
    "down, up",
    [
        ("q.lora_A.default.weight", "q.lora_B.default.weight"),
        ("q.lora_A", "q.lora_B"),
        ("q.lora_a.weight", "q.lora_b.weight"),
        ("q.w_lora_A", "q.w_lora_B"),
        ("q.lora_down.weight", "q.lora_up.weight"),
        ("lora_kqv_adapter.linear_in.weight", "lora_kqv_adapter.linear_out.weight"),
    ],
)
def test_factors_inside_a_checkpoint_are_averaged_only_if_that_is_exact(tmp_path, export, refused, down, up):
    def save(downs):
        states = [{"q.weight": torch.randn(3, 3), down: tensor, up: torch.randn(3, 2)} for tensor in downs]
        for step, state in enumerate(states):
            torch.save({"state_dict": state}, tmp_path / f"step-{step}.ckpt")
        return average_states(states), sorted(tmp_path.glob("step-*"))

    expected, paths = save(torch.randn(2, 2, 3))
    refused(*paths, says=[down, "--lora factors"])
    assert_same(torch.load(export("--lora", "factors", *paths, name="a.ckpt"))["state_dict"], expected)
    run("plan", "--keep", down, "--keep", up, *paths)
    expected, paths = save([torch.randn(2, 3)] * 2)
    assert_same(torch.load(export(*paths, name="b.ckpt"))["state_dict"], expected)


def test_a_nan_in_one_adapter_names_it(tmp_path):
    states = [kohya_state(seed, 2, 1, MODULES) for seed in (1, 2, 3)]
    states[1]["lora_te_fc.lora_up.weight"][1, 1] = torch.nan
    paths = save_states(tmp_path, states)
    message = run("export", "-q", *paths, tmp_path / "out", status=1).stderr
    assert "lora_te_fc.lora_up.weight" in message and paths[1].name in message.splitlines()[1]
    run("export", "--non-finite", "allow", *paths, tmp_path / "out")


@pytest.mark.parametrize("shape, tolerance", [((9, 7), 1e-4), ((700, 900), 0.15)])
def test_check_gives_the_error_of_averaging_factors(tmp_path, shape, tolerance):
    start = kohya_state(0, 4, 2, {"lora_unet_a": shape, "lora_unet_b": shape}, torch.float64)
    states = [{name: t + 0.4 * torch.randn_like(t) * bool(t.ndim) for name, t in start.items()} for _ in range(3)]
    errors, updates = [], []
    for module in ("lora_unet_a", "lora_unet_b"):
        factors = [[state[f"{module}.{factor}.weight"] for state in states] for factor in ("lora_down", "lora_up")]
        updates.append(sum(map(product, *factors)) / 3)
        errors.append(product(*map(average, factors)) - updates[-1])
    report = json.loads(run("check", "--json", *save_states(tmp_path, states)).stdout)
    assert report["lora_factors_error"] == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(updates), tolerance)
