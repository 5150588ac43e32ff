"""The bits of an average, through a mount."""

import platform

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from checkpoints import load, random_state, random_states, write_files
from compare import assert_same
from driver import run
from oracle import average_states, to_torch

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
# Hard states hold NaN and infinity.
IEEE = ("--non-finite", "allow")
WEIGHTINGS = {
    "uniform": ([], None, True),
    "list": (["--weights", "0.1,0.7,0.3"], [0.1, 0.7, 0.3], True),
    "negative": (["--weights", "-1.5_2_1e-3"], [-1.5, 2, 1e-3], True),
    "sum": (["--no-normalize"], None, False),
    "difference": (["--weights", "1,1,-2", "--no-normalize"], [1, 1, -2], False),
}


def hard_state(seed):
    """For each dtype: ordinary values, arbitrary bits, subnormals, and all triples of special values over 3 seeds."""
    random = np.random.default_rng(seed)
    state = {}
    for dtype in FLOATS:
        info, bits = torch.finfo(dtype), np.dtype(f"u{dtype.itemsize}")
        special = [0.0, -0.0, 1.0, 1 + info.eps, -1.0, info.max, info.min, info.tiny, np.inf, -np.inf, np.nan, -np.nan]
        choice = torch.arange(len(special) ** 3) // len(special) ** seed % len(special)
        state |= random_state(seed, dtype, {f"{dtype}.normal": (101, 67), f"{dtype}.scalar": (), f"{dtype}.no": (0, 3)})
        state[f"{dtype}.bits"] = to_torch(np.frombuffer(random.bytes(20_011 * bits.itemsize), bits)).view(dtype)
        state[f"{dtype}.subnormal"] = to_torch(random.integers(0, 128, 1001).astype(bits)).view(dtype)
        state[f"{dtype}.special"] = torch.tensor(special, dtype=dtype)[choice]
    return state | random_state(seed, torch.complex64, {"complex": (9, 11)})


@pytest.mark.parametrize("cpu", ["auto", "portable"])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_every_float_dtype_equals_the_oracle(tmp_path, mount, weighting, cpu):
    options, weights, normalize = WEIGHTINGS[weighting]
    states = [hard_state(seed) for seed in range(3)]
    view = mount(*IEEE, "--cpu", cpu, *options, *write_files(tmp_path, states))
    assert_same(load(view), average_states(states, weights, normalize=normalize))


@pytest.mark.parametrize("count", [2, 4, 5, 8])
def test_uniform_means_with_ties_equal_the_oracle(tmp_path, mount, count):
    states = [hard_state(seed % 3) | random_state(seed, torch.bfloat16, {"big": (300_001,)}) for seed in range(count)]
    assert_same(load(mount(*IEEE, *write_files(tmp_path, states))), average_states(states))


@pytest.mark.parametrize("spelling", ["float64", "float32", "float16", "bfloat16", "fp32", "fp16", "bf16"])
def test_dtype_converts_floats_only(tmp_path, mount, spelling):
    states = [hard_state(seed) | {"ids": torch.arange(5)} for seed in range(3)]
    dtype = spelling.replace("fp", "float").replace("bf16", "bfloat16")
    view = mount(*IEEE, "--dtype", spelling, *write_files(tmp_path, states))
    assert_same(load(view), average_states(states, dtype=dtype))


def test_rounds_once(tmp_path, mount):
    # In float32 this is exactly halfway between two bfloat16 values, and would then round down.
    states = [{"w": torch.full((40,), 1 + 2**-8 + 2**-40, dtype=torch.float64)}] * 2
    view = mount("--dtype", "bfloat16", *write_files(tmp_path, states))
    assert load(view)["w"].tolist() == [1 + 2**-7] * 40


def test_adds_from_left_to_right(tmp_path, mount):
    states = [{"w": torch.full((40,), value, dtype=torch.bfloat16)} for value in (2.0**60, 1, -(2.0**60), 4)]
    assert load(mount(*write_files(tmp_path, states)))["w"].tolist() == [1] * 40


@pytest.mark.parametrize("template", [0, 1, 2, 3])
def test_sources_may_differ_in_dtype(tmp_path, mount, template):
    states = [random_state(seed, dtype) for seed, dtype in enumerate(FLOATS)]
    view = mount("--template", template, *write_files(tmp_path, states))
    assert_same(load(view), average_states(states, template=template))


def test_float16_does_not_overflow(tmp_path, mount):
    state = {"w": torch.full((33,), 40000, dtype=torch.float16)}
    assert_same(load(mount(*write_files(tmp_path, [state] * 3))), state)


@pytest.mark.parametrize("copies", [0, 2, 4, 7])
def test_copies_of_a_model_average_to_itself(tmp_path, mount, copies):
    codes = torch.arange(-(2**15), 2**15).to(torch.int16)
    state = {str(dtype): codes.view(dtype)[~codes.view(dtype).isnan()] for dtype in (torch.bfloat16, torch.float16)}
    state |= random_state(0)
    assert_same(load(mount(*write_files(tmp_path, [state] * (copies + 1)))), state)


def test_a_source_of_weight_zero_is_not_read(tmp_path, mount):
    states = random_states(3, shapes={"w": (1 << 19,)})
    states[1]["w"][:] = torch.nan
    view = mount("--weights", "1,0,3", *write_files(tmp_path, states))
    assert_same(load(view), average_states([states[0], states[2]], [1, 3]))
    assert 2 <= view.stats()["source_bytes_read"] / states[0]["w"].nbytes < 2.9


@pytest.mark.unsanitized
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the program must be built for x86-64")
def test_the_same_program_runs_on_a_cpu_without_avx(tmp_path):
    states = [hard_state(seed) for seed in range(3)]
    files, old_cpu = write_files(tmp_path, states), ["qemu-x86_64", "-cpu", "qemu64"]
    run("export", *IEEE, *files, tmp_path / "out/avg.safetensors", wrapper=old_cpu)
    assert_same(load_file(tmp_path / "out/avg.safetensors"), average_states(states))
    assert "avx2" in run("plan", "--cpu", "avx2", *files, wrapper=old_cpu, status=2).stderr
