"""--weights power-ema, against NumPy's roots and solver, and against an EMA that was really tracked."""

import json

import numpy as np
import pytest
import torch

from checkpoints import load, random_states, write_file, write_run
from compare import assert_same
from driver import run
from oracle import average_states

STEPS = [100, 250, 300, 700, 900, 1000]


def exponent(width):
    return np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max()


def of_checkpoints(steps, width):
    return np.diff((np.array([0, *steps]) / steps[-1]) ** (exponent(width) + 1))


def overlap(a, b):
    (early, early_g), (late, late_g) = sorted([a, b])
    return (early_g + 1) * (late_g + 1) * (early / late) ** late_g / ((early_g + late_g + 1) * late)


def of_snapshots(steps, widths, width):
    profiles = [(step, exponent(own)) for step, own in zip(steps, widths, strict=True)]
    target = (max(steps), exponent(width))
    return np.linalg.solve(
        [[overlap(a, b) for b in profiles] for a in profiles], [overlap(a, target) for a in profiles]
    )


def weights_of(recipe):
    return [source["weight"] for source in recipe["sources"]]


def planned(*args):
    return weights_of(json.loads(run("plan", "--json", *args).stdout))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("run"), random_states(len(STEPS)), STEPS)


@pytest.mark.parametrize("width", [0.001, 0.05, 0.1, 0.2886])
def test_plain_checkpoints(checkpoints, width):
    found = planned("--weights", f"power-ema:{width}", *checkpoints)
    np.testing.assert_allclose(found, of_checkpoints(STEPS, width), rtol=1e-9, atol=1e-300)


def test_a_path_and_its_saved_recipe(tmp_path, checkpoints, mount):
    view, name = mount(*checkpoints), "@max-step:900@last:3@weights:power-ema:0.15"
    weights = weights_of(view.recipe(name))
    np.testing.assert_allclose(weights, of_checkpoints(STEPS[2:5], 0.15), rtol=1e-12)
    expected = average_states([load(path) for path in checkpoints[2:5]], weights)
    assert_same(load(view / name), expected)
    run("export", view / name / ".avgfs/recipe.json", tmp_path / "out")
    assert_same(load(tmp_path / "out"), expected)


def test_each_snapshot_keeps_its_width_in_any_selection(checkpoints, mount):
    widths = [0.05, 0.1, 0.2, 0.05, 0.1, 0.2]
    view = mount("--weights", "power-ema:0.15", "--source-ema", ",".join(map(str, widths)), *checkpoints)
    for name, expected in {
        "": of_snapshots(STEPS, widths, 0.15),
        "@pick:1_2_4": of_snapshots([250, 300, 900], [0.1, 0.2, 0.1], 0.15),
        "@source-ema:0.1@weights:power-ema:0.2": of_snapshots(STEPS, [0.1] * 6, 0.2),
        "@source-ema:0.15": [0, 0, 0, 0, 0, 1],
        "@weights:uniform": [1] * 6,
    }.items():
        np.testing.assert_allclose(weights_of(view.recipe(name)), expected, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("by_glob", [False, True])
def test_two_tracked_averages_give_a_third(tmp_path, by_glob):
    walk = np.random.default_rng(0).normal(size=(2000, 500)).cumsum(0)

    def tracked(width, step):
        shares = np.arange(1, step + 1) ** exponent(width)
        return shares @ walk[:step] / shares.sum()

    steps, widths = range(100, 2001, 100), {"narrow": 0.05, "wide": 0.1}
    paths = [
        write_file(tmp_path / f"{name}-step{step}.safetensors", {"w": torch.from_numpy(tracked(width, step))})
        for name, width in widths.items()
        for step in steps
    ]
    sources = [tmp_path / f"{name}-*" for name in widths] if by_glob else paths
    listed = ",".join(str(width) for width in widths.values() for _ in ([0] if by_glob else steps))
    run("export", "--weights", "power-ema:0.15", "--source-ema", listed, *sources, tmp_path / "out")
    expected = tracked(0.15, 2000)
    error = np.linalg.norm(load(tmp_path / "out")["w"].numpy() - expected)
    assert error < 0.01 * np.linalg.norm(tracked(0.1, 2000) - expected)


@pytest.mark.parametrize(
    "options, status, says",
    [
        (["--weights=power-ema:0.29"], 2, "0.2886"),
        (["--weights=power-ema:0"], 2, "0.2886"),
        (["--weights=power-ema:0.1", "--source-ema=0.1,7"], 2, "0.2886"),
        (["--weights=power-ema:0.1", "--source-ema=0.1,0.2"], 2, "2 values for 6 sources"),
        (["--source-ema=0.1"], 2, "power-ema"),
        (["--weights=power-ema:0.1", "--pick=1,1"], 1, "same step"),
        (["--weights=power-ema:0.1", "--pick=1,1", "--source-ema=0.1"], 1, "adds nothing"),
    ],
)
def test_bad_widths_and_repeated_sources_are_refused(checkpoints, options, status, says):
    assert says in run("plan", *options, *checkpoints, status=status).stderr


def test_sources_need_steps_and_widths_follow_them_as_typed(tmp_path, checkpoints):
    ema = ["plan", "--weights", "power-ema:0.1"]
    unnumbered = [write_file(tmp_path / f"{name}.safetensors", {"w": torch.ones(2)}) for name in "ab"]
    assert "no step" in run(*ema, *unnumbered, status=1).stderr
    assert "--min-step 1" in run(*ema, *write_run(tmp_path / "run", random_states(2), [0, 5]), status=1).stderr
    swapped = planned(*ema[1:], "--source-ema", "0.2,0.05", checkpoints[5], checkpoints[4])
    np.testing.assert_allclose(swapped, of_snapshots(STEPS[4:], [0.05, 0.2], 0.1), atol=1e-12)
