"""Roots, training state and the other options on pickles; mixed formats and conversions."""

import argparse
import json

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import load, random_state, random_states, write_file, write_run
from compare import assert_same, list_tree
from oracle import average_states
from torch_files import is_tied, load_any, load_safely, save_all

RAW, EMA, MOMENTS = random_states(3), random_states(6)[3:], random_states(9)[6:]


def training_file(number, root="model", ema="model_ema"):
    optimizer = {"state": {0: {"exp_avg": MOMENTS[number]["norm.bias"]}}, "param_groups": [{"lr": number}]}
    return {"epoch": number, root: RAW[number], ema: EMA[number], "optimizer": optimizer, "lr_scheduler": {"n": number}}


@pytest.fixture
def paths(tmp_path):
    return save_all(tmp_path, [training_file(number) for number in range(3)])


@pytest.mark.parametrize(
    ("root", "ema"),
    [
        ("model", "model_ema"),
        ("state_dict", "state_dict_ema"),
        ("module", "ema"),
        ("model_state_dict", "ema_state_dict"),
    ],
)
def test_weights_and_their_ema_are_averaged_and_the_rest_is_the_newest(mount, tmp_path, root, ema):
    view = mount(*save_all(tmp_path, [training_file(number, root, ema) for number in range(3)]))
    expected = training_file(2, root, ema) | {root: average_states(RAW), ema: average_states(EMA)}
    assert_same(load_safely(view), expected)
    assert list(load_safely(view)) == list(expected)
    assert ema in view.stderr


def test_root_picks_the_raw_or_the_ema_weights(mount, paths):
    view = mount("--root", "model_ema", *paths)
    assert_same(load_safely(view), training_file(2) | {"model_ema": average_states(EMA)})
    assert "model_ema" in view.stderr
    assert_same(load_safely(view, "@bare/averaged.pt"), average_states(EMA))
    assert_same(load_safely(mount("--bare", *paths)), average_states(RAW))


def test_a_root_that_holds_nothing_is_refused(refused, paths):
    refused("--root", "generator", *paths, says="generator")


def test_a_nested_root(mount, tmp_path):
    paths = save_all(tmp_path, [{"nets": {"g": RAW[number], "d": EMA[number]}} for number in range(3)])
    view = mount("--root", "nets.g", *paths)
    assert_same(load_safely(view), {"nets": {"g": average_states(RAW), "d": EMA[2]}})
    assert_same(load_safely(view, "@bare/averaged.pt"), average_states(RAW))


def test_without_a_known_root_all_but_training_state_is_averaged(mount, tmp_path):
    view = mount(*save_all(tmp_path, [training_file(number, "generator", "critic") for number in range(3)]))
    averages = {"generator": average_states(RAW), "critic": average_states(EMA)}
    assert_same(load_safely(view), training_file(2, "generator", "critic") | averages)


def test_floats_outside_the_roots_are_averaged_too(mount, tmp_path):
    view = mount(*save_all(tmp_path, [training_file(number, ema="teacher") for number in range(3)]))
    assert_same(load_safely(view)["teacher"], average_states(EMA))
    assert "warning" not in view.stderr


def test_hiding_training_state_removes_its_keys_and_its_data(mount, paths):
    view = mount("--train-state", "hide", *paths)
    assert_same(load_safely(view), {"epoch": 2, "model": average_states(RAW), "model_ema": average_states(EMA)})
    assert MOMENTS[2]["norm.bias"].numpy().tobytes() not in (view / "averaged.pt").read_bytes()


def test_drop_and_keep(mount, tmp_path):
    paths = save_all(tmp_path, [{"model": state, "epoch": 1} for state in RAW])
    loaded = load_safely(mount("--drop", "layers.*", "--keep", "norm.bias", *paths))
    expected = {"embed.weight": average_states(RAW)["embed.weight"], "norm.bias": RAW[2]["norm.bias"]}
    assert_same(loaded, {"model": expected, "epoch": 1})


def test_dropping_from_a_list_keeps_the_positions(mount, tmp_path):
    paths = save_all(tmp_path, [[torch.tensor(value), torch.tensor(2 * value)] for value in (1.0, 3.0)])
    assert_same(load_safely(mount("--drop", "0", *paths)), [None, torch.tensor(4.0)])


def test_one_of_two_tied_keys_can_be_kept_or_dropped(mount, tmp_path):
    paths = save_all(tmp_path, [dict.fromkeys("abc", torch.tensor(value)) for value in (1.0, 3.0)])
    loaded = load_safely(mount("--drop", "a", "--keep", "b", *paths))
    assert_same(loaded, {"b": torch.tensor(3.0), "c": torch.tensor(2.0)})


def test_dtype_changes_the_weights_and_not_the_optimiser(mount, paths):
    loaded = load_safely(mount("--dtype", "bf16", "--weights", "1,2,5", *paths))
    assert_same(loaded["model"], average_states(RAW, [1, 2, 5], dtype=torch.bfloat16))
    assert_same(loaded["optimizer"], training_file(2)["optimizer"])


def test_names_match_through_wrappers_and_roots(mount, tmp_path):
    def prefixed(prefix, state):
        return {prefix + name: tensor for name, tensor in state.items()}

    objects = [RAW[0], {"state_dict": prefixed("_orig_mod.module.", RAW[1])}, {"model": prefixed("module.", RAW[2])}]
    assert_same(load_safely(mount(*save_all(tmp_path, objects))), {"model": prefixed("module.", average_states(RAW))})


def test_missing_present_adds_tensors_under_the_root(mount, refused, tmp_path):
    one, three = torch.tensor(1.0), torch.tensor(3.0)
    paths = save_all(tmp_path, [{"model": {"w": one, "old": one}}, {"model": {"w": three}, "epoch": 2}])
    refused(*paths, says="old")
    expected = {"model": {"w": torch.tensor(2.0), "old": one}, "epoch": 2}
    assert_same(load_safely(mount("--missing", "present", *paths)), expected)


@pytest.mark.parametrize(
    "state_at",
    [
        lambda step: {"global_step": step, "epoch": 0},
        lambda step: {"iteration": step},
        lambda step: {"epoch": step},
        lambda step: {"optimizer_history": [{"num_updates": 1}, {"num_updates": step}], "args": argparse.Namespace()},
    ],
    ids=["lightning", "megatron", "timm", "fairseq"],
)
def test_the_step_comes_from_the_file_where_the_name_has_none(mount, tmp_path, state_at):
    paths = [tmp_path / f"{name}.pt" for name in "abc"]
    for path, step, state in zip(paths, (30, 10, 20), RAW):
        torch.save({"model": state, **state_at(step)}, path)
    view = mount("--last", 2, *paths)
    assert view.steps() == [20, 30]
    assert_same(load_any(view)["model"], average_states([RAW[2], RAW[0]]))


def test_sources_of_mixed_formats(mount, tmp_path):
    states = [random_state(0, torch.float16), RAW[1], RAW[2]]
    paths = [tmp_path / "step-1.pt", write_file(tmp_path / "step-2.safetensors", states[1]), tmp_path / "step-3.ckpt"]
    torch.save(states[0], paths[0], _use_new_zipfile_serialization=False)
    torch.save({"state_dict": states[2], "epoch": 3}, paths[2])
    view = mount(*paths)
    assert_same(load_safely(view, "averaged.ckpt"), {"state_dict": average_states(states), "epoch": 3})
    assert_same(load(view / "@template:1"), average_states(states))


def test_pytorch_shown_as_safetensors(mount, paths):
    view = mount("--format", "safetensors", *paths)
    assert list_tree(view) == ["averaged.safetensors"]
    assert_same(load(view), average_states(RAW))


def test_safetensors_repeats_a_tied_tensor(mount, tmp_path):
    paths = save_all(tmp_path, [dict.fromkeys("ab", torch.tensor([value])) for value in (1.0, 3.0)])
    view = mount("--format", "safetensors", *paths)
    assert_same(load(view), dict.fromkeys("ab", torch.tensor([2.0])))
    assert is_tied(*load_safely(mount("--bare", *paths)).values())


def test_one_source_is_a_converter_that_keeps_every_bit(mount, tmp_path):
    codes = torch.arange(8, dtype=torch.uint8)
    narrow = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2]
    state = RAW[0] | {str(dtype): codes.clone().view(dtype) for dtype in narrow} | {"flags": codes > 3}

    def bits(tensors):
        return {name: (t.dtype, t.shape, t.view(torch.uint8).tolist()) for name, t in tensors.items()}

    as_torch = mount("--format", "torch", write_file(tmp_path / "one.safetensors", state))
    assert bits(load_safely(as_torch)) == bits(state)
    as_safetensors = mount("--format", "safetensors", *save_all(tmp_path, [state]))
    assert bits(load_file(as_safetensors / "averaged.safetensors")) == bits(state)


def test_a_safetensors_folder_shown_as_bin_shards(mount, tmp_path):
    view = mount("--format", "torch", *write_run(tmp_path, RAW, shards=2))
    assert list_tree(view) == ["config.json", "pytorch_model.bin"]
    assert_same(load_safely(view, "pytorch_model.bin"), average_states(RAW))
    sharded = view / "@shard-size:1K"
    weight_map = json.loads((sharded / "pytorch_model.bin.index.json").read_text())["weight_map"]
    assert len(set(weight_map.values())) > 1
    assert_same({name: load_safely(sharded, file)[name] for name, file in weight_map.items()}, average_states(RAW))
