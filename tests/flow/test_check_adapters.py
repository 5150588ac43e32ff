"""avgfs check, and the refusal of NaN, on LoRA adapters."""

import json
import subprocess

import pytest
import torch

from checkpoints import load, random_state, write_files
from driver import AVGFS, run

DOWN, UP, ALPHA = (f"lora_unet_proj.{name}" for name in ("lora_down.weight", "lora_up.weight", "alpha"))


def adapters(*ranks):
    return [
        {**random_state(seed, shapes={DOWN: (rank, 6), UP: (5, rank)}), ALPHA: torch.tensor(float(rank))}
        for seed, rank in enumerate(ranks)
    ]


def update(state):
    return state[UP].double() @ state[DOWN].double()


def test_check_gives_the_error_of_averaging_factors(tmp_path):
    states = adapters(2, 2, 2)
    write_files(tmp_path, states)
    exact = sum(map(update, states)) / 3
    of_factors = update({name: sum(state[name].double() for state in states) / 3 for name in (DOWN, UP)})
    found = json.loads(run("check", "--json", tmp_path).stdout)
    assert found["lora_factors_error"] == pytest.approx(((of_factors - exact).norm() / exact.norm()).item(), rel=1e-5)
    verdict = run("check", tmp_path).stdout
    assert "--lora factors would be off by" in verdict and "little in common" not in verdict


def test_adapters_of_different_ranks_are_compared_by_their_updates(tmp_path):
    states = adapters(2, 3)
    found = json.loads(run("check", "--json", *write_files(tmp_path, states)).stdout)
    assert found["lora_factors_error"] is None
    assert found["distances"][0][1] == pytest.approx((update(states[0]) - update(states[1])).norm().item(), rel=1e-5)


@pytest.mark.parametrize("ranks", [(2, 2, 2), (2, 3, 4)])
@pytest.mark.parametrize("factor", [DOWN, UP])
def test_a_diverged_adapter_is_named_and_left_out(tmp_path, ranks, factor):
    states = adapters(*ranks)
    states[1][factor][1, 1] = torch.nan
    paths = write_files(tmp_path / "run", states)
    assert f"{paths[1]} diverged" in run("check", *paths, status=1).stdout
    assert paths[1].name in run("exec", "-q", *paths, "--", "sh", "-c", "cksum {}; true", status=1).stderr
    command = run("export", *paths, tmp_path / "out", status=1).stderr.splitlines()[-1]
    assert command.split()[0] == str(AVGFS)
    subprocess.run(command, shell=True, check=True, timeout=60)
    torch.testing.assert_close(update(load(tmp_path / "out")), sum(map(update, states[::2])) / 2, rtol=0, atol=1e-5)
