"""Builds safetensors files and Hugging Face folders, and reads them back."""

import json
import struct
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
CONFIG = {"model_type": "toy", "vocab_size": 4}
SHAPES = {"embed.weight": (4, 6), "layers.0.weight": (33, 7), "layers.1.weight": (33, 7), "norm.bias": (5,)}


def random_state(seed, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return {name: torch.randn(shape, generator=generator, dtype=wide).to(dtype) for name, shape in shapes.items()}


def random_states(count, dtype=torch.float32, shapes=SHAPES):
    return [random_state(seed, dtype, shapes) for seed in range(count)]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))
    return path


def write_file(path, state):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(state, path, {"format": "pt"})
    return path


def write_files(folder, states):
    """One file for each state, at steps 100, 200 and so on."""
    return [write_file(folder / f"step-{100 * n}.safetensors", state) for n, state in enumerate(states, 1)]


def write_folder(folder, state, config=CONFIG, shards=1):
    write_json(folder / "config.json", config)
    if shards == 1:
        write_file(folder / "model.safetensors", state)
        return folder
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    weight_map = {name: files[position % shards] for position, name in enumerate(state)}
    for file in files:
        write_file(folder / file, {name: state[name] for name in state if weight_map[name] == file})
    size = sum(tensor.nbytes for tensor in state.values())
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return folder


def write_run(folder, states, steps=None, **options):
    """One checkpoint-STEP folder for each state, at steps 100, 200 and so on unless told."""
    steps = steps or range(100, 100 * len(states) + 1, 100)
    return [write_folder(folder / f"checkpoint-{step}", state, **options) for step, state in zip(steps, states)]


def write_raw(path, header, data=b""):
    """Writes what the library would not. The header is a dict, or its bytes."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def write_sparse(path, counts, patches=()):
    """Writes bfloat16 vectors {name: length} that are holes, but for patches of (name, first index, values)."""
    header, end = {}, 0
    for name, count in counts.items():
        header[name] = {"dtype": "BF16", "shape": [count], "data_offsets": [end, end + 2 * count]}
        end += 2 * count
    start = write_raw(path, header).stat().st_size
    with open(path, "r+b") as file:
        file.truncate(start + end)
        for name, index, values in patches:
            file.seek(start + header[name]["data_offsets"][0] + 2 * index)
            file.write(values.view(torch.uint8).numpy().tobytes())
    return path


def read_header(path):
    """Returns the file offset at which each tensor starts and ends, in file order."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    spans = {name: tuple(8 + length + offset for offset in entry["data_offsets"]) for name, entry in header.items()}
    return dict(sorted(spans.items(), key=lambda item: item[1]))


def load(view):
    """Loads the view of a file, or a folder, whose index must then tell the truth."""
    view = Path(view)
    indexes = list(view.glob("*.safetensors.index.json"))
    shards = {path.name: load_file(path) for path in view.glob("*.safetensors")}
    if indexes:
        weight_map = json.loads(indexes[0].read_text())["weight_map"]
        assert sorted(weight_map.items()) == sorted((name, file) for file in shards for name in shards[file])
    else:
        assert len(shards) == 1, f"expected one weight file, found {sorted(shards)}"
    return {name: tensor.clone() for shard in shards.values() for name, tensor in shard.items()}
