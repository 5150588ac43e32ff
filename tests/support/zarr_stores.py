"""Writes and reads zarr stores with zarr-python 3 and tensorstore."""

import json
import os
from pathlib import Path

import numpy as np
import tensorstore as ts
import torch
import zarr

from oracle import BFLOAT16

LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
BIG = {"name": "bytes", "configuration": {"endian": "big"}}
CRC32C = {"name": "crc32c"}
GZIP = {"name": "gzip", "configuration": {"level": 1}}
ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": True}}
BLOSC = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 4}}
SHAPES = {"bias": (5,), "layers/0/weight": (13, 7), "layers/1/weight": (3, 9, 4), "scale": ()}


def transpose(order):
    return {"name": "transpose", "configuration": {"order": [int(axis) for axis in order]}}


def sharding(inner, codecs, location="end", index=(LITTLE, CRC32C)):
    settings = {"chunk_shape": list(inner), "codecs": codecs, "index_codecs": list(index), "index_location": location}
    return {"name": "sharding_indexed", "configuration": settings}


def random_array(seed, shape, dtype="float32"):
    values = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.asarray(values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def random_states(count, shapes=SHAPES, dtype="float32"):
    return [
        {name: random_array([seed, index], shape, dtype) for index, (name, shape) in enumerate(shapes.items())}
        for seed in range(count)
    ]


def dotted(state):
    return {name.replace("/", "."): array for name, array in state.items()}


def write_group(path, state, version, chunk=4, attributes=None, **options):
    """With zarr-python 3. Options go to create_array."""
    group = zarr.open_group(path, mode="w", zarr_format=version, attributes=attributes)
    for name, array in state.items():
        chunks = (chunk,) * array.ndim
        group.create_array(name, shape=array.shape, dtype=array.dtype, chunks=chunks, **options)[...] = array
    return path


def write_groups(folder, states, version, **options):
    return [write_group(folder / f"step-{100 * n}", state, version, **options) for n, state in enumerate(states, 1)]


def read_group(path, **options):
    members = zarr.open_group(Path(path), mode="r", **options).members(max_depth=None)
    return {name: np.asarray(node[...]) for name, node in members if isinstance(node, zarr.Array)}


def _tensorstore(path, version, **spec):
    driver = {2: "zarr", 3: "zarr3"}[version]
    kvstore = {"driver": "file", "path": os.fspath(path)}
    return ts.open({"driver": driver, "kvstore": kvstore, "context": {"file_io_sync": False}, **spec}).result()


def _create(path, version, array, metadata, **spec):
    store = _tensorstore(path, version, create=True, metadata={"shape": list(array.shape), **metadata}, **spec)
    store.write(array).result()
    return path


def write_v2(path, array, chunks, every_chunk=False, **metadata):
    """With tensorstore, which leaves out chunks that hold only the fill value."""
    dtype = "bfloat16" if array.dtype == BFLOAT16 else array.dtype.str
    metadata = {"chunks": list(chunks), "dtype": dtype, "compressor": None, **metadata}
    return _create(path, 2, array, metadata, store_data_equal_to_fill_value=every_chunk)


def write_v3(path, array, chunks, codecs=(LITTLE,), **metadata):
    grid = {"name": "regular", "configuration": {"chunk_shape": list(chunks)}}
    return _create(path, 3, array, {"chunk_grid": grid, "data_type": array.dtype.name, "codecs": codecs, **metadata})


def read_array(path):
    """With tensorstore."""
    return _tensorstore(path, 3 if Path(path, "zarr.json").exists() else 2).read().result()


def metadata_of(path):
    file = Path(path, "zarr.json")
    return json.loads((file if file.exists() else Path(path, ".zarray")).read_text())


def write_megatron(path, state, step):
    """A flat folder as megatron-core 0.15 lays it out, with each array in two shards."""
    path.mkdir(parents=True)
    backends = {"sharded_backend": "zarr", "common_backend": "torch"}
    (path / "metadata.json").write_text(json.dumps(backends | {f"{name}_version": 1 for name in backends}))
    torch.save({"iteration": step}, path / "common.pt")
    for name, array in state.items():
        write_v2(path / name, array, (array.shape[0] // 2, *array.shape[1:]), every_chunk=True)
    for name in ("model.linear._extra_state", "optimizer.distributed.param_groups"):
        (path / name).mkdir()
        torch.save({"scale": torch.full((2,), float(step))}, path / name / "shard_0_1.pt")
    return path
