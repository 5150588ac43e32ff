"""Each limit is a quick refusal that names it, within 1 GiB. test_torch_bad_input.py has those of pickles."""

import errno
import gzip
import json
import os
import struct
import zlib

import numpy as np
import pytest
import zstandard

import zarr_stores
from checkpoints import INDEX, random_state, write_folder, write_json, write_raw

pytestmark = pytest.mark.unsanitized
# Seconds of CPU, which a busy machine does not stretch.
CAPPED = ["prlimit", f"--as={2**30}", "--cpu=10"]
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
    message = refused(source, wrapper=CAPPED, status=None).replace(str(tmp_path), "")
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


@pytest.mark.parametrize("codec", BOMBS)
def test_a_small_chunk_that_inflates_to_gigabytes(tmp_path, mount, codec):
    values = np.ones(2**20, "f4")
    array = zarr_stores.write_v2(tmp_path / "array", values, values.shape, compressor={"id": codec, "level": 1})
    (array / "0").write_bytes(BOMBS[codec](bytes(2**20), 3000))
    view = mount(array, wrapper=CAPPED)
    with pytest.raises(OSError) as raised:
        (view / "0").read_bytes()
    assert raised.value.errno == errno.EIO
    assert str(array / "0") in view.errors() and "memory" not in view.errors()
    assert view.memory("VmHWM") < 100 * 2**20


def test_a_chunk_within_the_limit_but_not_within_memory(tmp_path, mount):
    array = zarr_array(shape=[2**29 - 1], chunks=[2**29 - 1], compressor={"id": "zstd"})(tmp_path)
    (array / "0").write_bytes(BOMBS["zstd"](bytes(2**20), 2048))
    view = mount(array, wrapper=CAPPED)
    with open(view / "0", "rb") as file, pytest.raises(OSError) as raised:
        file.read(1)
    assert raised.value.errno == errno.EIO and "memory" in view.errors()


def test_views(tmp_path, mount):
    view = mount(write_folder(tmp_path / "step-1", random_state(0)), wrapper=CAPPED)
    assert [(view / f"@max-step:{n}").exists() for n in range(1, 1026)] == [True] * 1024 + [False]
    assert "limit of 1,024 views" in view.errors()
