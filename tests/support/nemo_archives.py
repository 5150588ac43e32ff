"""Writes and reads .nemo archives with tarfile, as NeMo does it."""

import io
import shutil
import tarfile

import torch

WEIGHTS = "model_weights.ckpt"
CONFIG = {"model_config.yaml": b"target: toy.Model\n"}
SIDE_FILES = CONFIG | {f"{'0' * 32}_tokenizer.model": b"\x00pieces", f"{'1' * 32}_{'long' * 30}é.txt": b"words"}


def write_unpacked(folder, weights, side_files=SIDE_FILES):
    for name, content in (side_files | weights).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in weights:
            torch.save(content, folder / name)
        else:
            (folder / name).write_bytes(content)
    return folder


def write_nemo(path, weights, mode="w", side_files=SIDE_FILES, **options):
    folder = write_unpacked(path.with_suffix(".contents"), weights, side_files)
    with tarfile.open(path, mode, **options) as archive:
        archive.add(folder, arcname=".")
    shutil.rmtree(folder)
    return path


def read_nemo(path):
    with tarfile.open(path, "r:") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    assert all(name.startswith("./") for name in files)
    return {
        name[2:]: torch.load(io.BytesIO(data), weights_only=True) if name.endswith(WEIGHTS) else data
        for name, data in files.items()
    }
