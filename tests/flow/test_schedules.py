"""Each selector and each weighting, as an option and as a path."""

import math

import numpy as np
import pytest
import torch

from checkpoints import load, random_states, write_file, write_json, write_run
from compare import assert_same
from driver import Mount, run
from oracle import average_states

STEPS = [100, 200, 250, 400, 500, 550]
LOSSES = [0.9, 0.3, 0.5, 0.2, 0.7, 0.4]
STATES = dict(zip(STEPS, random_states(len(STEPS), torch.bfloat16)))


def wsm(decay, n):
    return [float(np.float32(decay(i / n) - decay((i + 1) / n))) for i in range(n)]


CASES = [
    ({"min-step": 250}, [250, 400, 500, 550], None),
    ({"max-step": 250}, [100, 200, 250], None),
    ({"min-step": 101, "max-step": 549, "last": 2}, [400, 500], None),
    ({"every": 150}, [100, 250, 400, 550], None),
    ({"every": 150, "max-step": 500, "last": 2}, [250, 500], None),
    ({"pick": "5_0_2"}, [100, 250, 550], None),
    ({"min-step": 250, "pick": "0_1"}, [250, 400], None),
    ({"steps": "400_100"}, [100, 400], None),
    ({"best": 3, "metric": "eval_loss:min"}, [200, 400, 550], None),
    ({"best": 2, "metric": "eval_loss:max"}, [100, 500], None),
    ({"best": 1, "metric": "loss:min", "max-step": 250}, [200], None),
    ({"weights": "ramp"}, STEPS, [1, 2, 3, 4, 5, 6]),
    ({"last": 3, "weights": "ema:0.9"}, STEPS[3:], [0.9 * 0.9, 0.9, 1]),
    ({"last": 4, "weights": "wsm:linear"}, STEPS[2:], [0.25] * 4),
    ({"last": 5, "weights": "wsm:cosine"}, STEPS[1:], wsm(lambda x: (1 + math.cos(math.pi * x)) / 2, 5)),
    ({"last": 4, "weights": "wsm:sqrt"}, STEPS[2:], wsm(lambda x: 1 - math.sqrt(x), 4)),
    ({"last": 3, "weights": "1_-0.5_2.5e-1"}, STEPS[3:], [1, -0.5, 0.25]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    history = []
    for path, step, loss in zip(write_run(folder, STATES.values(), STEPS), STEPS, LOSSES):
        history.append({"step": step, "eval_loss": loss, "grad_norm": math.nan})
        write_json(path / "trainer_state.json", {"global_step": step, "log_history": history})
    return folder


@pytest.fixture(scope="module")
def everything(folder, tmp_path_factory):
    with Mount(folder, at=tmp_path_factory.mktemp("mnt")) as view:
        yield view


@pytest.mark.parametrize(("options", "steps", "weights"), CASES, ids=[str(case[0]) for case in CASES])
def test_option_and_path_equal_the_oracle(folder, everything, mount, options, steps, weights):
    expected = average_states([STATES[step] for step in steps], weights)
    name = "".join(f"@{key}:{value}" for key, value in options.items())
    assert everything.steps(name) == steps
    assert [source["weight"] for source in everything.recipe(name)["sources"]] == (weights or [1] * len(steps))
    assert_same(load(everything / name), expected)
    assert_same(load(mount(*(f"--{key}={value}" for key, value in options.items()), folder)), expected)


def test_task_arithmetic(everything):
    expected = average_states([STATES[step] for step in STEPS[:3]], [0.4, 0.3, 0.5], normalize=False)
    assert_same(load(everything / "@pick:0_1_2@weights:0.4_0.3_0.5@no-normalize"), expected)


def test_a_metric_is_read_from_file_names(tmp_path, mount):
    for step, loss in zip(STEPS, LOSSES):
        write_file(tmp_path / f"step={step}-val_loss={loss}-loss={1 - loss:.1f}.safetensors", STATES[step])
    view = mount(tmp_path)
    assert view.steps("@best:2@metric:val_loss:min") == [200, 400]
    assert view.steps("@best:2@metric:loss:min") == [100, 500]


@pytest.mark.parametrize(
    ("options", "status", "says"),
    [
        (["--best=2"], 2, "metric"),
        (["--best=2", "--metric=accuracy:max"], 1, "accuracy"),
        (["--best=2", "--metric=eval_loss"], 2, "NAME:min"),
        (["--last=2", "--pick=1"], 2, "exclude"),
        (["--pick=6"], 1, "position 6"),
        (["--min-step=600"], 1, "no source"),
        (["--weights=ema:1.5"], 2, "ema:D"),
        (["--weights=wsm:square"], 2, "wsm:linear"),
        (["--last=3", "--weights=0.1,0.2,-0.3"], 2, "no-normalize"),
        (["--last=2", "--weights=1,nan"], 2, "list of numbers"),
    ],
)
def test_what_cannot_be_selected_is_refused(folder, options, status, says):
    assert says in run("plan", *options, folder, status=status).stderr
