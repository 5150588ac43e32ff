from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from checkpoints import load
from compare import assert_same
from lightning_runs import Regressor, fit
from manual_inputs import run_average
from nemo_archives import WEIGHTS, read_nemo, write_nemo
from oracle import average_states

LIGHTNING = Path("lightning_logs/version_0/checkpoints")


def lightning_states():
    return [torch.load(path, weights_only=False)["state_dict"] for path in sorted(LIGHTNING.glob("epoch*"))]


def prepare(names):
    fit(3, [ModelCheckpoint(LIGHTNING, save_top_k=-1, save_last=True)])
    for name, state in zip(["first.nemo", "second.nemo"], lightning_states()):
        write_nemo(Path(name), {WEIGHTS: state})
    names["MyModule"] = Regressor


def check(names):
    states = lightning_states()
    assert_same(names["wide"].state_dict(), run_average(last=2))
    assert_same(load("final"), run_average(last=3))
    assert_same(dict(names["model"].state_dict()), average_states(states[-2:]))
    assert_same(names["weights"], average_states(states[-2:]))
    assert_same(dict(read_nemo(Path("model-averaged.nemo"))[WEIGHTS]), average_states(states))
