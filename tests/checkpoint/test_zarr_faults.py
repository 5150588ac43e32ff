"""Damaged and changing stores, and what a large one may cost."""

import errno
import json
import os
import shutil

import numcodecs
import numpy as np
import pytest
import zarr

import zarr_stores as stores
from compare import assert_same
from oracle import average
from zarr_stores import BLOSC, CRC32C, GZIP, LITTLE, ZSTD, sharding

MIB = 2**20


def assert_unreadable(view, name, says):
    with pytest.raises(OSError) as failure:
        (view / name).read_bytes()
    assert failure.value.errno == errno.EIO
    assert str(says) in view.errors()


def write_pair(folder, codecs):
    arrays = [stores.random_array(n, (128, 16)) for n in range(2)]
    return arrays, [stores.write_v3(folder / name, array, (64, 16), codecs) for name, array in zip("ab", arrays)]


def flip(data, position):
    data = bytearray(data)
    data[position] ^= 1
    return data


DAMAGE = {
    "raw-short": ([LITTLE], lambda data: data[:-4]),
    "raw-long": ([LITTLE], lambda data: data + bytes(4)),
    "raw-empty": ([LITTLE], lambda data: b""),
    "zstd-flipped": ([LITTLE, ZSTD], lambda data: flip(data, 100)),
    "zstd-empty": ([LITTLE, ZSTD], lambda data: b""),
    "zstd-too-little": ([LITTLE, ZSTD], lambda data: numcodecs.Zstd().encode(bytes(4092))),
    "zstd-bomb": ([LITTLE, ZSTD], lambda data: numcodecs.Zstd().encode(bytes(16 * MIB)) * 100),
    "gzip-flipped": ([LITTLE, GZIP], lambda data: flip(data, 100)),
    "gzip-bomb": ([LITTLE, GZIP], lambda data: numcodecs.GZip().encode(bytes(16 * MIB))),
    "blosc-short": ([LITTLE, BLOSC], lambda data: data[:-1]),
    "crc32c-flipped": ([LITTLE, CRC32C], lambda data: flip(data, 100)),
    "shard-index-flipped": ([sharding([64, 16], [LITTLE])], lambda data: flip(data, -19)),
    "shard-index-wild": ([sharding([64, 16], [LITTLE], index=[LITTLE])], lambda data: flip(data, -9)),
    "shard-short": ([sharding([64, 16], [LITTLE, ZSTD])], lambda data: data[:10]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_chunk_is_an_error(tmp_path, mount, damage):
    codecs, spoil = DAMAGE[damage]
    arrays, paths = write_pair(tmp_path, codecs)
    chunk = paths[0] / "c/1/0"
    chunk.write_bytes(spoil(chunk.read_bytes()))
    view = mount(*paths)
    assert_unreadable(view, "c/1/0", chunk)
    assert (view / "c/0/0").read_bytes() == average(arrays)[:64].tobytes()


def replace_with_old_file(chunk):
    other = chunk.parents[3] / "b/c/1/0"
    shutil.copy2(other, chunk.with_name("new"))
    chunk.with_name("new").replace(chunk)


CHANGES = {
    "deleted": lambda chunk: chunk.unlink(),
    "folder-deleted": lambda chunk: shutil.rmtree(chunk.parent),
    "store-deleted": lambda chunk: shutil.rmtree(chunk.parents[2]),
    "rewritten": lambda chunk: chunk.write_bytes((chunk.parents[1] / "0/0").read_bytes()),
    "replaced": replace_with_old_file,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("codecs", [[LITTLE], [sharding([64, 16], [LITTLE, ZSTD])]], ids=["raw", "sharded"])
def test_a_chunk_that_changes_after_mounting_is_an_error(tmp_path, mount, change, codecs):
    _, paths = write_pair(tmp_path, codecs)
    view = mount(*paths)
    CHANGES[change](paths[0] / "c/1/0")
    assert_unreadable(view, "c/1/0", "after mounting")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "version, options, name",
    [
        (2, {"compressors": numcodecs.Base64()}, "base64"),
        (2, {"filters": [numcodecs.Delta("f4")]}, "delta"),
        (3, {"compressors": {"name": "numcodecs.shuffle", "configuration": {}}}, "numcodecs.shuffle"),
    ],
)
def test_an_unknown_codec_is_refused_by_name(tmp_path, refused, version, options, name):
    paths = stores.write_groups(tmp_path, stores.random_states(2, {"w": (4,)}), version, **options)
    refused(*paths, says=[f'"{name}"', "/w/"])


def test_bad_metadata_and_clashing_names_are_refused(tmp_path, refused):
    path = stores.write_group(tmp_path / "store", {"a.b": np.ones(2), "a/b": np.ones(2)}, 2)
    refused(path, says=['"a.b"', '"a/b"'])
    for file in "a/b/.zattrs", "a/b/.zarray":
        (path / file).write_text("{")
        refused(path, says=[path / file])


@pytest.mark.parametrize("version", [2, 3])
def test_a_million_chunks_mount_from_metadata_alone(tmp_path, mount, version):
    for n in 1, 2:
        array = zarr.create_array(
            tmp_path / f"step-{n}", shape=(1000, 2000), chunks=(1, 2), dtype="f4", fill_value=n, zarr_format=version
        )
        array[999, -1] = 4 * n
    view = mount(tmp_path)
    assert view.stats()["source_bytes_read"] < 10_000
    assert_same(zarr.open_array(view.path, mode="r")[999, -4:], np.float32([1.5, 1.5, 1.5, 6]))
    assert len(os.listdir(view / "c/999")) == 1000 if version == 3 else (view / "999.999").stat().st_size == 8


@pytest.mark.unsanitized
def test_a_million_chunks_are_not_in_the_daemons_memory(tmp_path, mount):
    view = mount(stores.write_v2(tmp_path / "a", np.zeros(10**6, "f4"), (10**6,), fill_value=0))
    small = view.memory()
    metadata = stores.metadata_of(tmp_path / "a") | {"chunks": [1]}
    (tmp_path / "a/.zarray").write_text(json.dumps(metadata))
    view = mount(tmp_path / "a")
    assert (view / "999999").read_bytes() == bytes(4)
    assert view.memory() < small + 4 * MIB


@pytest.mark.parametrize("in_group", [False, True])
def test_mounting_lists_no_chunk_folder(tmp_path, mount, in_group):
    paths = stores.write_groups(tmp_path / "run", stores.random_states(2, {"w": (9,)}), 2)
    folders = [path / "w" for path in paths]

    def age_folders():
        for folder in folders:
            os.utime(folder, (1, folder.stat().st_mtime))

    age_folders()
    os.listdir(folders[0])
    if folders[0].stat().st_atime == 1:
        pytest.skip("this filesystem does not record when a folder is listed")
    age_folders()
    mount(*(paths if in_group else folders))
    assert [folder.stat().st_atime for folder in folders] == [1, 1]


def test_a_raw_chunk_is_read_by_range(tmp_path, mount):
    arrays = [stores.random_array(n, (2 * MIB,)) for n in range(2)]
    view = mount(*[stores.write_v2(tmp_path / name, array, array.shape) for name, array in zip("ab", arrays)])
    assert_same(np.fromfile(view / "0", "<f4", count=8, offset=4 * MIB), average([a[MIB : MIB + 8] for a in arrays]))
    assert view.stats()["source_bytes_read"] < MIB


@pytest.mark.unsanitized
@pytest.mark.parametrize("cache", [1, 10])
def test_a_pass_decodes_each_chunk_about_once_in_a_small_cache(tmp_path, mount, cache):
    chunk, count, threads = 4 * MIB, 4, 2
    pattern = stores.random_array(0, (chunk // 4 + count,))
    arrays = [np.resize(pattern[n:], 3 * chunk // 4) for n in range(count)]
    for n, array in enumerate(arrays):
        stores.write_v3(tmp_path / f"step-{n}", array, (chunk // 4,), [LITTLE, BLOSC])
    stored = sum(path.stat().st_size for path in tmp_path.glob("*/c/*"))
    view = mount("--cache", f"{cache}M", "--threads", threads, tmp_path)
    got = b"".join((view / f"c/{n}").read_bytes() for n in range(3))
    assert_same(np.frombuffer(got, "<f4"), average(arrays))
    assert stored <= view.stats()["source_bytes_read"] < 1.25 * stored
    assert view.memory("VmHWM") < (cache + 64) * MIB + chunk * count * threads
