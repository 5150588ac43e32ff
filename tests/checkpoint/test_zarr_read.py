"""Stores of every kind as sources."""

import shutil
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from safetensors.numpy import load_file

import zarr_stores as stores
from compare import assert_same, list_tree
from driver import run_zarr2
from oracle import BFLOAT16, average, average_states
from zarr_stores import BIG, BLOSC, CRC32C, GZIP, LITTLE, ZSTD, sharding, transpose

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

V2_COMPRESSORS = {
    "raw": None,
    "lz4": {"id": "lz4"},
    "zstd": {"id": "zstd", "level": 1},
    "gzip": {"id": "gzip", "level": 1},
    "zlib": {"id": "zlib", "level": 1},
    "blosc": {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1},
    "blosc-zstd-bitshuffle": {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 2},
}
V3_CODECS = {
    "raw": [LITTLE],
    "big-endian": [BIG],
    "zstd": [LITTLE, ZSTD],
    "gzip": [BIG, GZIP],
    "blosc": [LITTLE, BLOSC],
    "crc32c": [LITTLE, CRC32C],
    "chain": [LITTLE, CRC32C, GZIP, ZSTD, CRC32C],
    "transpose": [transpose([1, 2, 0]), LITTLE],
    "two-transposes": [transpose([1, 2, 0]), transpose([0, 2, 1]), LITTLE, ZSTD],
    "shards": [sharding([2, 3, 4], [LITTLE])],
    "shards-index-first": [sharding([2, 3, 4], [transpose([2, 0, 1]), LITTLE, ZSTD], "start", [BIG])],
    "transposed-shards": [transpose([1, 2, 0]), sharding([3, 4, 2], [LITTLE, BLOSC])],
    "nested-shards": [sharding([4, 3, 8], [sharding([2, 3, 2], [BIG, GZIP], "start")])],
}


def assert_both_loaders_read(view, expected):
    assert_same(stores.read_group(view), expected)
    assert_same({name: stores.read_array(view / name) for name in expected}, expected)


@pytest.mark.parametrize(
    "version, compressor",
    [(2, name) for name in V2_COMPRESSORS] + [(3, name) for name in ("raw", "lz4", "zstd", "gzip", "zlib", "blosc")],
)
def test_groups_from_zarr_python_3(tmp_path, mount, version, compressor):
    codec = V2_COMPRESSORS[compressor]
    if codec and version == 2:
        codec = numcodecs.get_codec(codec)
    elif codec:
        codec = {"zstd": ZSTD, "gzip": GZIP, "blosc": zarr.codecs.BloscCodec()}.get(compressor)
        codec = codec or {"name": f"numcodecs.{compressor}", "configuration": {}}
    states = stores.random_states(2)
    view = mount(*stores.write_groups(tmp_path, states, version, chunk=6, compressors=codec))
    assert_both_loaders_read(view, average_states(states))


def test_zarr_python_2_writes_and_reads_each_codec(tmp_path, mount):
    shapes = dict.fromkeys(V2_COMPRESSORS, (40, 30))
    states = stores.random_states(2, shapes)
    for n, state in enumerate(states):
        np.savez(tmp_path / f"{n}.npz", **state)
    run_zarr2(
        f"""
import sys, numcodecs, numpy, zarr
for n in range(2):
    group = zarr.open_group(f"{{sys.argv[1]}}/step-{{n}}", "w")
    for name, codec in {V2_COMPRESSORS}.items():
        values = numpy.load(f"{{sys.argv[1]}}/{{n}}.npz")[name]
        codec = codec and numcodecs.get_codec(codec)
        group.array(name, values, chunks=(16, 20), compressor=codec, order="CF"[n], dimension_separator="./"[n])
    zarr.consolidate_metadata(group.store)
""",
        tmp_path,
    )
    view = mount(tmp_path / "step-0", tmp_path / "step-1")
    run_zarr2(
        """
import sys, ml_dtypes, numpy, zarr
view, out = sys.argv[1:]
groups = {"plain": zarr.open_group(view, "r"), "consolidated": zarr.open_consolidated(view, mode="r"),
          "narrow": zarr.open_group(view + "/@dtype:bf16", "r")}
for kind, group in groups.items():
    numpy.savez(f"{out}/{kind}.npz", **{name: array[...].astype("f4") for name, array in group.arrays()})
""",
        view,
        tmp_path,
    )
    for kind, dtype in ("plain", None), ("consolidated", None), ("narrow", BFLOAT16):
        expected = {name: array.astype("f4") for name, array in average_states(states, dtype=dtype).items()}
        assert_same(dict(np.load(tmp_path / f"{kind}.npz")), expected, kind)


@pytest.mark.parametrize("compressor", [name for name in V2_COMPRESSORS if name != "lz4"])
def test_version_2_arrays_from_tensorstore(tmp_path, mount, compressor):
    arrays = [stores.random_array(n, (9, 11, 10)) for n in range(2)]
    codec = V2_COMPRESSORS[compressor]
    first = stores.write_v2(tmp_path / "a", arrays[0], (4, 6, 8), compressor=codec, dimension_separator="/")
    view = mount(
        first, stores.write_v2(tmp_path / "b", arrays[1], (5, 3, 10), compressor=codec, order="F", dtype=">f4")
    )
    assert_same(stores.read_array(view), average(arrays))
    expected = {"chunks": [5, 3, 10], "compressor": None, "filters": None, "order": "C", "dtype": "<f4"}
    assert expected.items() <= stores.metadata_of(view).items()


@pytest.mark.parametrize("codecs", V3_CODECS)
def test_version_3_arrays_from_tensorstore(tmp_path, mount, codecs):
    arrays = [stores.random_array(n, (9, 11, 10)) for n in range(2)]
    arrays[0][:4] = arrays[1][:2, :3] = 1.5
    paths = [
        stores.write_v3(tmp_path / n, a, (4, 6, 8), V3_CODECS[codecs], fill_value=1.5) for n, a in zip("ab", arrays)
    ]
    view = mount(*paths)
    assert_same(stores.read_array(view), average(arrays))
    assert_same(zarr.open_array(view.path, mode="r")[...], average(arrays))
    assert stores.metadata_of(view)["codecs"] == [LITTLE]


def test_shards_from_zarr_python_3_are_shown_as_their_inner_chunks(tmp_path, mount):
    states = stores.random_states(2, {"w": (13, 7)})
    view = mount(*stores.write_groups(tmp_path, states, 3, chunk=3, shards=(6, 6)))
    assert_both_loaders_read(view, average_states(states))
    assert list_tree(view / "w/c") == [f"{row}/{column}" for row in range(5) for column in range(3)]


def write_at_random(random, path, array, fill):
    chunks = [int(random.integers(1, extent + 3)) for extent in array.shape]
    separator = str(random.choice([".", "/"]))
    if random.random() < 0.5:
        dtype = "bfloat16" if array.dtype == BFLOAT16 else random.choice(["<", ">"]) + array.dtype.str[1:]
        order = str(random.choice(["C", "F"])) if array.ndim > 1 else "C"
        compressor = V2_COMPRESSORS[random.choice(["raw", "raw", "zstd", "blosc", "zlib"])]
        options = {"order": order, "dimension_separator": separator, "dtype": str(dtype)}
        return stores.write_v2(path, array, chunks, compressor=compressor, fill_value=fill, **options)
    codecs = [transpose(random.permutation(array.ndim)), *V3_CODECS[random.choice(["raw", "big-endian", "gzip"])]]
    if random.random() < 0.5:
        codecs = [sharding(chunks, codecs, str(random.choice(["start", "end"])))]
        chunks = [extent * int(random.integers(1, 4)) for extent in chunks]
    keys = {"name": str(random.choice(["default", "v2"])), "configuration": {"separator": separator}}
    return stores.write_v3(path, array, chunks, codecs, fill_value=fill, chunk_key_encoding=keys)


@pytest.mark.parametrize("seed", range(32))
def test_any_shapes_grids_orders_and_versions(tmp_path, mount, seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 9, seed % 5)) if seed % 8 else tuple(random.integers(300, 600, 2))
    dtype = [np.float32, np.float16, np.float64, BFLOAT16, np.complex64][random.integers(5)]
    arrays = [stores.random_array([seed, n], shape, dtype) for n in range(3)]
    paths = []
    for n, array in enumerate(arrays):
        array[tuple(slice(random.integers(extent + 1)) for extent in shape)] = n - 0.5
        paths.append(
            write_at_random(random, tmp_path / "abc"[n], array, [n - 0.5, 0] if array.dtype.kind == "c" else n - 0.5)
        )
    view = mount("--weights", "1,2,4", *paths)
    assert_same(stores.read_array(view), average(arrays, [1, 2, 4]))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("compressors", [None, "auto"])
def test_missing_chunks_are_the_fill_value_and_the_view_lists_them(tmp_path, mount, version, compressors):
    fills = {"nan": np.float32("nan"), "low": np.float16("-inf"), "tenth": np.float32(0.1), "id": np.int64(2**62 + 1)}
    states = [{name: np.full(10, fill) for name, fill in fills.items()} for _ in range(2)]
    for n, state in enumerate(states):
        group = zarr.open_group(tmp_path / f"step-{n}", mode="w", zarr_format=version)
        for name, fill in fills.items():
            array = group.create_array(
                name, shape=10, chunks=(4,), dtype=fill.dtype, fill_value=fill, compressors=compressors
            )
            array[0] = state[name][0] = 3
    view = mount(tmp_path)
    assert_both_loaders_read(view, average_states(states))
    for path, count in (tmp_path / "step-1/tenth", 1), (view / "tenth", 3):
        assert sum(name[-1].isdigit() for name in list_tree(path)) == count
    last = view / ("tenth/2" if version == 2 else "tenth/c/2")
    assert_same(np.fromfile(last, "<f4"), np.float32([0.1, 0.1, 0, 0]))
    other = view / f"@format:zarr{5 - version}"
    assert_same({name: zarr.open_array(other / name, mode="r").fill_value for name in fills}, fills)


@pytest.mark.parametrize("version", [2, 3])
def test_empty_arrays_integers_and_booleans(tmp_path, mount, version):
    states = [
        {"empty": np.zeros((0, 3), "f4"), "count": np.array(n), "mask": np.arange(6) > 2, "w": np.full(3, n, "f2")}
        for n in (4, 8)
    ]
    assert_both_loaders_read(mount(*stores.write_groups(tmp_path, states, version)), average_states(states))


@pytest.mark.parametrize("version", [2, 3])
def test_zip_stores(tmp_path, mount, version):
    states = stores.random_states(3)
    paths = [tmp_path / f"step-{n}.zip" for n in range(3)]
    for path, state, compression in zip(paths, states, [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]):
        with zarr.storage.ZipStore(path, mode="w", compression=compression) as store:
            stores.write_group(store, state | {"bias": np.ones(5, "f4")}, version)
            zarr.open_array(store, path="bias", mode="r+")[...] = state["bias"]
    stores.write_group(tmp_path / "loose/model.zarr", states[2], version)
    shutil.make_archive(paths[2].with_suffix(""), "zip", tmp_path / "loose", "model.zarr")
    assert_both_loaders_read(mount(*paths), average_states(states))


def test_arrays_without_a_group_around_them(tmp_path, mount):
    states = stores.random_states(2, {"encoder/weight": (5, 4), "head": (3,)})
    for n, state in enumerate(states):
        for name, array in state.items():
            stores.write_v3(tmp_path / f"step-{n}" / name, array, array.shape)
    view = mount(tmp_path / "step-0", tmp_path / "step-1")
    assert_same({name: stores.read_array(view / name) for name in states[0]}, average_states(states))
    assert_same(load_file(view / "@format:safetensors/model.safetensors"), stores.dotted(average_states(states)))


def test_a_folder_of_arrays_is_not_taken_for_a_run(tmp_path, mount):
    state = stores.random_states(1, {"key": (4,), "query": (4,)})[0]
    for name, array in state.items():
        stores.write_v2(tmp_path / name, array, (2,))
    assert_same(stores.read_group(mount(tmp_path)), state)
