"""The same weights saved in each format, and loaded back by that format's library."""

import io
import os
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import checkpoints
import dcp_checkpoints
import parallel_runs
import zarr_stores
from compare import assert_same, read_tree
from oracle import average_states

WORDS = "word_embeddings.weight"
# The daemon maps files of 256 KiB and more, and reads smaller ones with pread.
STATES = {
    size: checkpoints.random_states(3, shapes={WORDS: (rows, 256), "bias": (7,)})
    for size, rows in (("small", 24), ("large", 640))
}


def save_torch(run, state, step):
    torch.save(state, run / f"step-{step}.pt")


def save_deflated(run, state, step):
    torch.save(state, stored := io.BytesIO())
    with zipfile.ZipFile(stored) as source, zipfile.ZipFile(run / f"step-{step}.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name), zipfile.ZIP_DEFLATED, 1)


def save_nemo(run, state, step):
    torch.save(state, weights := io.BytesIO())
    with tarfile.open(run / f"step-{step}.nemo", "w") as archive:
        for name, data in (("model_config.yaml", b"target: toy\n"), ("model_weights.ckpt", weights.getvalue())):
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def load_nemo(view):
    with tarfile.open(view / "averaged.nemo") as archive:
        return torch.load(io.BytesIO(archive.extractfile("./model_weights.ckpt").read()))


def save_zarr(run, state, step, version, **options):
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    zarr_stores.write_group(run / f"step-{step}", arrays, version, chunk=128, **options)


def save_pipeline(run, state, step):
    model = parallel_runs.random_model(step, layers=1) | {"embedding": state}
    parallel_runs.save_pipeline(run, model, step=step, tp=1)


@dataclass
class Format:
    save: Callable
    load: Callable
    holds_files: bool = True


FORMATS = {
    "safetensors": Format(
        lambda run, state, step: checkpoints.write_folder(run / f"checkpoint-{step}", state, shards=2), checkpoints.load
    ),
    "torch": Format(save_torch, lambda view: torch.load(view / "averaged.pt")),
    "deflated": Format(save_deflated, lambda view: torch.load(view / "averaged.pt")),
    "nemo": Format(save_nemo, load_nemo),
    "zarr2": Format(lambda *where: save_zarr(*where, 2, compressors=None), zarr_stores.read_group, holds_files=False),
    "zarr3": Format(lambda *where: save_zarr(*where, 3), zarr_stores.read_group, holds_files=False),
    "dcp": Format(lambda run, state, step: dcp_checkpoints.save(state, run / f"step-{step}"), dcp_checkpoints.load),
    "pipeline": Format(save_pipeline, lambda view: torch.load(next(view.rglob("layer_01-*")))),
    "zero": Format(
        lambda run, state, step: parallel_runs.save_zero(run, [state], stage=2, step=step), checkpoints.load
    ),
}


def write_run(run, name, size):
    """Steps 1, 2 and 3."""
    run.mkdir(parents=True)
    for step, state in enumerate(STATES[size], 1):
        FORMATS[name].save(run, state, step)
    return run


def checked_tree(view, name, states, weights=None, **options):
    """The files of a view, once the format's library has loaded from them what the oracle expects."""
    view = Path(view)
    assert_same(FORMATS[name].load(view), average_states(states, weights, **options))
    return read_tree(view)


def drop_pages(file):
    """So that the next read reaches the daemon."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
