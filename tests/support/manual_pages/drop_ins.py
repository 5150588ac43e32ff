from pathlib import Path

import torch

import zarr_stores
from checkpoints import load, random_states
from compare import assert_same
from nemo_archives import WEIGHTS, write_nemo
from oracle import average_states
from parallel_runs import random_model, save_pipeline

STATES = random_states(3)


def prepare(names):
    for step, state in zip((100, 200), zarr_stores.random_states(2, {"model.weight": (4, 6)})):
        zarr_stores.write_megatron(Path(f"run/gpt--val_loss=0.5-step={step}-samples=8.0"), state, step)
    for name, state in zip("ab", STATES):
        torch.save({"state_dict": state}, f"run/{name}.ckpt")
    write_nemo(Path("run/asr.nemo"), {WEIGHTS: STATES[0]})
    for step, state in zip((400, 500, 600), STATES):
        torch.save(state, f"run/model-{step}.pt")
        save_pipeline(Path("deepspeed-run"), random_model(step), step=step)


def check(names):
    assert_same(load("."), average_states(STATES[1:]))
