"""The compressors and checksums of numcodecs, in stores that zarr-python wrote."""

import lzma

import numcodecs
import numpy as np
import pytest
from safetensors.numpy import load_file

import zarr_stores as stores
from compare import assert_same
from driver import run
from oracle import average_states

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def v3(*codecs, **options):
    return 3, {"compressors": [{"name": f"numcodecs.{name}", "configuration": options} for name in codecs]}


CHECKED = {
    "v2-bz2": (2, {"compressors": numcodecs.BZ2()}),
    "v2-xz": (2, {"compressors": numcodecs.LZMA(preset=0)}),
    "v2-adler32": (2, {"compressors": numcodecs.Adler32()}),
    "v2-crc32-at-the-end": (2, {"compressors": numcodecs.CRC32(location="end")}),
    "v2-fletcher32": (2, {"compressors": numcodecs.Fletcher32()}),
    "v2-filters": (2, {"filters": [numcodecs.Fletcher32(), numcodecs.Adler32()], "compressors": numcodecs.BZ2()}),
    "v2-filter-alone": (2, {"filters": [numcodecs.Adler32(location="end")], "compressors": None}),
    "v3-bz2": v3("bz2"),
    "v3-xz": v3("lzma", preset=0),
    "v3-adler32": v3("adler32"),
    "v3-adler32-at-the-end": v3("adler32", location="end"),
    "v3-crc32c-at-the-start": v3("crc32c", location="start"),
    "v3-fletcher32": v3("fletcher32"),
    "v3-chain": v3("adler32", "bz2", "crc32", "zlib", "fletcher32"),
}
CODECS = CHECKED | {"v3-lzma-alone": v3("lzma", format=lzma.FORMAT_ALONE, preset=0)}


def state(seed):
    """Fletcher's sums have edges at an odd length, at zero and at multiples of 65535."""
    edges = {"zeros": np.zeros(3, "u1"), "ones": np.full(999, 255, "u1"), "full": np.full(4000, 65535, "u2")}
    return edges | {"w": stores.random_array(seed, (3000,))}


def write(path, seed, name):
    version, options = CODECS[name]
    return stores.write_group(path, state(seed), version, chunk=2001, config={"write_empty_chunks": True}, **options)


@pytest.mark.parametrize("name", CODECS)
def test_chunks_are_decoded(tmp_path, name):
    sources = [write(tmp_path / f"step-{seed}", seed, name) for seed in (1, 2)]
    run("export", *sources, tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), average_states([state(1), state(2)]))


@pytest.mark.parametrize("name", CHECKED)
def test_a_damaged_chunk_is_named(tmp_path, name):
    source = write(tmp_path / "store", 1, name)
    chunk = source / ("w/0" if CODECS[name][0] == 2 else "w/c/0")
    data = chunk.read_bytes()
    for damaged in (data[:500] + bytes([data[500] ^ 4]) + data[501:], data[:-9], data + data[-9:], data[:3]):
        chunk.write_bytes(damaged)
        assert str(chunk) in run("export", source, tmp_path / "out.safetensors", status=1).stderr
        assert not (tmp_path / "out.safetensors").exists()


def test_raw_lzma_is_refused(tmp_path, refused):
    raw = numcodecs.LZMA(format=lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "preset": 0}])
    refused(stores.write_group(tmp_path / "store", {"w": np.ones(4)}, 2, compressors=raw), says=["lzma", "format"])
