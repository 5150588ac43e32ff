"""Each limit is a quick refusal that names it, within 1 GiB. test_torch_bad_input.py has those of pickles."""

import errno
import gzip
import json
import os
import struct
import zlib

import numpy as np
import pytest
import torch
import zstandard

import dcp_checkpoints
import parallel_runs
import zarr_stores
from checkpoints import INDEX, random_state, write_folder, write_json, write_raw

pytestmark = pytest.mark.unsanitized
# Seconds of CPU, which a busy machine does not stretch.
CAPPED = ["prlimit", f"--as={2**30}", "--cpu=20"]
EMPTY = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
DEEP = b"[" * 1001 + b"]" * 1001


def safetensors(header):
    return lambda folder: write_raw(folder / "model.safetensors", header())


def sparse(path, start, size):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def many_sources(folder):
    return write_json(folder / "recipe.json", {"sources": [{"path": f"step-{n}.pt"} for n in range(4097)]})


def long_header(folder):
    return sparse(folder / "model.safetensors", struct.pack("<Q", 10**8 + 1) + b"{", 10**8 + 9)


def index(write):
    def make(folder):
        write(write_folder(folder / "model", random_state(0), shards=2) / INDEX)
        return folder / "model"

    return make


def zarr_array(**changes):
    def make(folder):
        array = zarr_stores.write_v2(folder / "array", np.ones(2, "f4"), [2])
        text = json.dumps(zarr_stores.metadata_of(array) | changes).encode()
        (array / ".zarray").write_bytes(text.replace(b'"DEEP"', DEEP))
        return array

    return make


def deep_recipe(folder):
    (folder / "recipe.json").write_bytes(b'{"sources":%s}' % DEEP)
    return folder / "recipe.json"


LIMITS = {
    "sources": (many_sources, "4,096 sources"),
    "tensors": (
        safetensors(lambda: b"{%s}" % b",".join(b'"%x":%s' % (n, EMPTY) for n in range(10**6 + 1))),
        "1,000,000 tensors",
    ),
    "rank": (safetensors(lambda: {"w": {"dtype": "U8", "shape": [0] * 33, "data_offsets": [0, 0]}}), "32"),
    "zarr rank": (zarr_array(shape=[1] * 33, chunks=[1] * 33), "32"),
    "header": (long_header, "100 MB"),
    "header of tiny values": (safetensors(lambda: b'{"w":{"shape":[%s0]}}' % (b"0," * 20_000_000)), "limit"),
    "index": (index(lambda path: sparse(path, b"{", 2**31)), "100"),
    "recipe": (lambda folder: sparse(folder / "recipe.json", b'{"sources":', 2**31), "100"),
    "header nesting": (safetensors(lambda: b'{"w":%s}' % DEEP), "1,000"),
    "zarr nesting": (zarr_array(filters="DEEP"), "1,000"),
    "recipe nesting": (deep_recipe, "1,000"),
    "chunk": (zarr_array(chunks=[2**29 + 1], compressor={"id": "zstd"}), "2 GiB"),
}


@pytest.mark.parametrize("case", LIMITS)
def test_a_limit_is_named(tmp_path, refused, case):
    make, words = LIMITS[case]
    source = make(tmp_path)
    message = refused(source, wrapper=CAPPED).replace(str(tmp_path), "")
    assert "limit" in message and words in message


def zlib_bomb(block, count):
    """A full flush ends a run of deflate blocks that stands alone, and so can be repeated."""
    packer = zlib.compressobj()
    first, again = (packer.compress(block) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + again * count


BOMBS = {
    "zstd": lambda block, count: zstandard.ZstdCompressor(write_content_size=False).compress(block) * count,
    "gzip": lambda block, count: gzip.compress(block) * count,
    "zlib": zlib_bomb,
}


def assert_unreadable(view, name, cause):
    with pytest.raises(OSError) as raised:
        (view / name).read_bytes()
    assert raised.value.errno == errno.EIO
    assert str(cause) in view.errors() and "memory" not in view.errors()
    assert view.memory("VmHWM") < 100 * 2**20


@pytest.mark.parametrize("codec", BOMBS)
def test_a_zarr_chunk_that_inflates_to_gigabytes(tmp_path, mount, codec):
    values = np.ones(2**20, "f4")
    array = zarr_stores.write_v2(tmp_path / "array", values, values.shape, compressor={"id": codec, "level": 1})
    (array / "0").write_bytes(BOMBS[codec](bytes(2**20), 3000))
    assert_unreadable(mount(array, wrapper=CAPPED), "0", array / "0")


def test_a_dcp_record_that_inflates_to_gigabytes(tmp_path, mount):
    dcp_checkpoints.save({"w": torch.ones(2)}, tmp_path, compressed=True)
    records = next(tmp_path.glob("*.distcp"))
    length = records.write_bytes(BOMBS["zstd"](bytes(2**20), 30_000))
    with dcp_checkpoints.edited_metadata(tmp_path) as metadata:
        for place in metadata.storage_data.values():
            place.length = length
    assert_unreadable(mount(tmp_path, wrapper=CAPPED), ".avgfs/tensors/w.npy", records)


def test_a_chunk_within_the_limit_but_not_within_memory(tmp_path, mount):
    array = zarr_array(shape=[2**29 - 1], chunks=[2**29 - 1], compressor={"id": "zstd"})(tmp_path)
    (array / "0").write_bytes(BOMBS["zstd"](bytes(2**20), 2048))
    view = mount(array, wrapper=CAPPED)
    with open(view / "0", "rb") as file, pytest.raises(OSError) as raised:
        file.read(1)
    assert raised.value.errno == errno.EIO and "memory" in view.errors()


def shared_chunks(folder):
    dcp_checkpoints.save({"w": torch.ones(1)}, folder)
    with dcp_checkpoints.edited_metadata(folder) as metadata:
        tensor = metadata.state_dict_metadata["w"]
        tensor.chunks *= 30_000
        metadata.state_dict_metadata |= {f"w{n}": tensor for n in range(30_000)}
    return folder


def shared_groups(folder):
    tag = parallel_runs.save_zero(folder, [{"w": torch.ones(4)}], stage=2, world=1)
    shapes = [{f"w{n}": torch.Size([0]) for n in range(30_000)}] * 30_000
    parallel_runs.edit_file(next(tag.glob("mp_rank*")), lambda state: state.update(param_shapes=shapes))
    flats = {"single_partition_of_fp32_groups": [torch.ones(0)] * 30_000, "partition_count": 1}
    parallel_runs.edit_file(next(tag.glob("zero*")), lambda state: state["optimizer_state_dict"].update(flats))
    return tag


def shared_shards(folder):
    """Every shard is a link to the same file."""
    folder.mkdir()
    write_raw(folder / "all", b"{%s}" % b",".join(b'"%x":%s' % (n, EMPTY) for n in range(30_000)))
    for n in range(3000):
        (folder / f"{n}.safetensors").symlink_to("all")
    write_json(folder / INDEX, {"weight_map": {f"{n:x}": f"{n}.safetensors" for n in range(3000)}})
    return folder


@pytest.mark.parametrize("make", [shared_chunks, shared_groups, shared_shards])
def test_a_small_checkpoint_that_stands_for_a_huge_one(tmp_path, refused, make):
    source = make(tmp_path / "source")
    assert "out of memory" not in refused(source, says=source, wrapper=CAPPED)


def test_views(tmp_path, mount):
    view = mount(write_folder(tmp_path / "step-1", random_state(0)), wrapper=CAPPED)
    assert [(view / f"@max-step:{n}").exists() for n in range(1, 1026)] == [True] * 1024 + [False]
    assert "limit of 1,024 views" in view.errors()
