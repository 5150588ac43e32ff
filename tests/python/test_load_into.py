"""Averages computed into a live model."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import avgfs
import numpy as np
import pytest
import torch
from avgfs import _staging
from torch import nn

import driver
from checkpoints import random_states, write_files
from compare import assert_same
from hf_models import save_all, tiny_model
from oracle import average_states

pytestmark = pytest.mark.unsanitized


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(6, 5))


STATES = [dict(network(seed).state_dict()) for seed in range(3)]
AVERAGE = average_states(STATES)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.fixture
def opened(tmp_path):
    return lambda states=STATES, **options: avgfs.open(*write_files(tmp_path, states), **options)


def test_in_place_and_autograd_is_told(opened):
    model = network(9)
    addresses = [tensor.data_ptr() for tensor in model.parameters()]
    loss = model(torch.ones(2, 3, 8, 8)).sum()
    assert opened().load_into(model) == ([], [])
    assert_same(model.state_dict(), AVERAGE)
    assert addresses == [tensor.data_ptr() for tensor in model.parameters()]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_one_rounding_to_the_models_dtype(opened, dtype):
    states = random_states(3, torch.bfloat16, {"w": (40, 40), "kept": (9,)})
    states[2]["w"] = torch.cat([states[2]["w"], states[0]["w"][:2]])
    model = {name: torch.zeros_like(tensor, dtype=dtype) for name, tensor in states[2].items()}
    opened(states, keep="kept", resized="present").load_into(model)
    common = average_states([{"w": state["w"][:40]} for state in states], dtype=dtype)["w"]
    assert_same(model, {"w": torch.cat([common, states[2]["w"][40:].to(dtype)]), "kept": states[2]["kept"].to(dtype)})


@pytest.mark.parametrize("for_inference", [False, True])
def test_strided_targets_go_through_a_bounded_buffer(opened, monkeypatch, for_inference):
    monkeypatch.setattr(_staging, "BUFFER_BYTES", 64)
    with torch.inference_mode(for_inference):
        model = network(9).to(memory_format=torch.channels_last)
    arrays = {name: np.zeros(tensor.shape[::-1], tensor.numpy().dtype).T for name, tensor in AVERAGE.items()}
    view = opened()
    view.load_into(model)
    view.load_into(arrays)
    assert not model[0].weight.is_contiguous()
    assert_same(model.state_dict(), AVERAGE)
    assert_same(arrays, AVERAGE)


@pytest.mark.parametrize(
    "change, says",
    [
        ({"2.bias": torch.zeros(6)}, r"2.bias: float32 \[6\] in the model, float32 \[5\] in the view"),
        ({"2.bias": torch.zeros(5, dtype=torch.int32)}, "int32"),
        ({"2.bias": torch.zeros(1).expand(5)}, "expanded"),
        ({"2.bias": torch.zeros(5, device="meta")}, "meta"),
        ({"2.bias": np.frombuffer(bytes(20), np.float32)}, "read-only"),
        ({"2.bias": None}, "model lacks these:\n  2.bias"),
        ({"3.bias": torch.zeros(5)}, "view lacks these:\n  3.bias"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(opened, change, says):
    model = {name: value for name, value in (copy.deepcopy(STATES[0]) | change).items() if value is not None}
    with pytest.raises(avgfs.Refused, match=says):
        opened().load_into(model)
    assert_same(model["0.weight"], STATES[0]["0.weight"])


def test_without_strict_it_reports_but_never_loads_nothing(opened):
    view, model = opened(), {"2.bias": torch.zeros(5), "new": torch.zeros(1)}
    result = view.load_into(model, strict=False)
    assert result.missing_keys == ["new"] and set(result.unexpected_keys) == set(AVERAGE) - {"2.bias"}
    assert_same(model["2.bias"], AVERAGE["2.bias"])
    with pytest.raises(avgfs.Refused, match="no name in common"):
        view.load_into({"other": torch.zeros(5)}, strict=False)


@pytest.mark.parametrize(
    "saved, live",
    [("module.", ""), ("", "_orig_mod."), ("_orig_mod.", "module."), ("model.net.", ""), ("", "backbone.")],
)
def test_wrapper_prefixes(opened, saved, live):
    model = copy.deepcopy(STATES[0])
    opened([prefixed(saved, state) for state in STATES]).load_into(prefixed(live, model))
    assert_same(model, AVERAGE)


def test_one_of_two_models_must_be_named(opened):
    view, model = opened([prefixed("a.", STATES[0]) | prefixed("b.", copy.deepcopy(s)) for s in STATES]), network(9)
    with pytest.raises(avgfs.Refused, match="prefix="):
        view.load_into(model, strict=False)
    view.load_into(model, prefix="b.")
    assert_same(model.state_dict(), AVERAGE)


def test_a_state_dict_of_copies_is_refused(opened):
    model = network(9)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update({"2.bias": state["2.bias"].clone()}))
    with pytest.raises(avgfs.Refused, match='only a copy of "2.bias"'):
        opened().load_into(model)


def test_a_tied_head_that_was_not_saved(tmp_path):
    models = [tiny_model(seed, tied=True) for seed in range(3)]
    view = avgfs.open(*save_all(tmp_path, models[:2]))
    view.load_into(models[2])
    assert_same(models[2].state_dict(), average_states([model.state_dict() for model in models[:2]]))
    with pytest.raises(avgfs.Refused, match="view lacks these:\n  lm_head.weight"):
        view.load_into(tiny_model(0))


def test_a_tied_model_takes_two_tensors_only_if_they_are_equal(opened):
    states = [{"a": state["2.bias"], "b": state["2.bias"].clone(), "c": -state["2.bias"]} for state in STATES]
    view, shared = opened(states), torch.zeros(5)
    with pytest.raises(avgfs.Refused, match='ties "c" to "a"'):
        view.load_into({"a": shared, "b": torch.zeros(5), "c": shared})
    assert not shared.any()
    view.load_into({"a": shared, "b": shared, "c": torch.zeros(5)})
    assert_same(shared, AVERAGE["2.bias"])


def test_a_failure_on_the_way_says_that_the_model_is_spoilt(opened):
    states = [STATES[0] | {"2.bias": torch.full((5,), torch.inf)}, STATES[1]]
    with pytest.raises(avgfs.Refused, match="partly overwritten"):
        opened(states).load_into(network(9))


def test_two_processes_each_fill_their_shards(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(avgfs.__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, driver.SUPPORT / "sharded_loading.py", tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=110)
