"""Each merge method against the oracle, however it is read."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from safetensors.numpy import load_file, save_file

from compare import assert_same
from driver import run
from merge_oracle import draws, merge
from oracle import BFLOAT16, round_once

# "large" and "long" have several blocks of sums and many equal keys. "still" is the same everywhere.
TENSORS = {
    "large": ((301, 1001), BFLOAT16),
    "conv": ((5, 37, 3, 2), np.float32),
    "wide": ((70, 1001), np.float64),
    "long": ((3, 23000), np.float16),
    "column": ((9, 1), np.float16),
    "vector": ((45,), BFLOAT16),
    "scalar": ((), np.float32),
    "empty": ((0, 3), np.float32),
    "still": ((40,), np.float32),
    "zeros": ((8,), np.float32),
}
WEIGHTS = [0.5, -0.25, 1.5]

EXACT = [
    ("linear", {"weights": WEIGHTS, "scale": 0.7}),
    ("task-arithmetic", {"weights": WEIGHTS}),
    ("task-arithmetic", {"weights": [1, -1, 0], "normalize": True}),
    ("ties", {"density": [0.3, 0.001, 1], "weights": WEIGHTS}),
    ("ties", {"density": [0.5, 0, 0.9], "normalize": False, "rescale": True, "scale": 2}),
    ("dare-linear", {"density": 0.4, "weights": [0, 1, 2], "normalize": True}),
    ("dare-ties", {"density": [0.1, 0.5, 1], "seed": 7, "weights": WEIGHTS}),
    ("dare-ties", {"density": 0.3, "rescale": False}),
    ("della-linear", {"density": [0.5, 0, 1]}),
    ("della", {"density": 0.4, "epsilon": 0.3, "seed": 2, "weights": WEIGHTS}),
    ("breadcrumbs", {"density": [0.5, 0.995, 0.01]}),
    ("breadcrumbs-ties", {"density": 0.6, "gamma": [0, 0.2, 0.1], "rescale": True}),
    ("sce", {}),
    ("sce", {"density": 0.3}),
]


def make_states():
    generator = np.random.default_rng(0)
    base = {name: generator.normal(size=shape) for name, (shape, _) in TENSORS.items()} | {"zeros": np.zeros(8)}
    trend = {name: generator.normal(size=np.shape(value)) for name, value in base.items()}

    def trained(name, size):
        change = trend[name] + generator.normal(size=np.shape(base[name]))
        return round_once(base[name] + (name not in ("still", "zeros")) * size * change, TENSORS[name][1])

    return [{name: trained(name, size) for name in TENSORS} for size in (0, 0.1, 0.2, 0.05)]


BASE, *STATES = make_states()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The base, and then the sources."""
    folder = tmp_path_factory.mktemp("models")
    paths = [folder / f"{name}.safetensors" for name in ("base", "math", "code", "chat")]
    for path, state in zip(paths, [BASE, *STATES]):
        save_file(state, path)
    return paths


def spell(method, parameters):
    yield "method", method
    for name, value in parameters.items():
        if isinstance(value, bool):
            yield name if value else f"no-{name}", None
        else:
            yield name, ",".join(map(str, np.atleast_1d(value)))


def options(method, parameters):
    return [f"--{name}" + (f"={value}" if value else "") for name, value in spell(method, parameters)]


def view_name(method, parameters):
    return "".join(f"@{name}" + (f":{value}" if value else "") for name, value in spell(method, parameters))


def expected(method, parameters, names=TENSORS):
    merged = {n: merge(method, [s[n] for s in STATES], BASE[n], name=n, **parameters) for n in names}
    return {name: round_once(values, BASE[name].dtype) for name, values in merged.items()}


def export(tmp_path, *args):
    run("export", "--force", *args, tmp_path / "out.safetensors")
    return load_file(tmp_path / "out.safetensors")


def test_the_oracles_draws_are_the_documented_ones():
    assert list(draws(0, "w", 0, 5)) == [21034, 60340, 37715, 27615, 41390]


@pytest.mark.parametrize("method, parameters", EXACT)
def test_a_method_on_differences_gives_the_oracles_bits(files, tmp_path, method, parameters):
    wanted = expected(method, parameters)
    assert_same(export(tmp_path, *options(method, parameters), "--threads=3", "--base", *files), wanted)
    recipe = shutil.copy(tmp_path / "out.safetensors.recipe.json", tmp_path / "saved.json")
    assert_same(export(tmp_path, "--cpu=portable", "--threads=1", recipe), wanted)
    assert (tmp_path / "out.safetensors.recipe.json").read_text() == recipe.read_text()


@pytest.mark.parametrize(
    "method, count, has_base, weights",
    [
        ("slerp", 2, False, [0.7, 0.3]),
        ("slerp", 2, False, [-1, 3]),
        ("nuslerp", 2, False, [1, 3]),
        ("nuslerp", 2, True, [2, 1]),
        ("multislerp", 3, False, [1, 2, 3]),
        ("multislerp", 3, True, WEIGHTS),
        ("karcher", 3, False, None),
        ("model-stock", 3, True, None),
    ],
)
def test_a_method_on_angles_agrees_with_the_oracle(files, tmp_path, method, count, has_base, weights):
    args = [*options(method, {"weights": weights} if weights else {}), *files[1 : 1 + count], "--dtype=float64"]
    args += ["--base", files[0]] if has_base else []
    merged = export(tmp_path, *args, "--threads=3")
    for name, base in BASE.items():
        wanted = merge(method, [state[name] for state in STATES[:count]], base if has_base else None, weights=weights)
        np.testing.assert_allclose(merged[name], wanted, rtol=0, atol=1e-11, err_msg=name)
    recipe = shutil.copy(tmp_path / "out.safetensors.recipe.json", tmp_path / "saved.json")
    assert_same(export(tmp_path, "--cpu=portable", "--threads=1", recipe), merged)


@pytest.mark.parametrize("method", ["slerp", "nuslerp", "multislerp", "karcher"])
def test_opposite_vanishing_and_square_sources(tmp_path, method):
    v = np.array([3.0, -4, 12])
    pairs = {"opposite": (v, -v), "half-zero": (v * 0, v), "tiny": (v * 1e-10, v[::-1] * 1e-10)}
    pairs["square"] = (np.array([2.0, 0]), np.array([0, 2.0]))
    for i in range(2):
        save_file({name: pair[i].copy() for name, pair in pairs.items()}, tmp_path / f"{'ab'[i]}.safetensors")
    merged = export(tmp_path, "--method", method, tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    np.testing.assert_allclose(merged["square"], [2**0.5] * 2, rtol=1e-14)
    for name, pair in pairs.items():
        np.testing.assert_allclose(merged[name], merge(method, pair), rtol=1e-9, atol=1e-14, err_msg=name)


@pytest.mark.parametrize("method, parameters", [EXACT[3], EXACT[6], EXACT[9], EXACT[11]])
def test_scattered_reads_of_a_view_path_give_the_same_bits(files, mount, tmp_path, method, parameters):
    view = mount("--cache=0", "--threads=3", *files) / f"@base:0{view_name(method, parameters)}"
    with open(view / "averaged.safetensors", "rb") as file, ThreadPoolExecutor(3) as pool:
        offsets = list(range(0, os.fstat(file.fileno()).st_size, 50_001))
        random.Random(0).shuffle(offsets)
        parts = dict(zip(offsets, pool.map(lambda offset: os.pread(file.fileno(), 50_001, offset), offsets)))
    (tmp_path / "read.safetensors").write_bytes(b"".join(parts[offset] for offset in sorted(parts)))
    assert_same(load_file(tmp_path / "read.safetensors"), expected(method, parameters))


@pytest.mark.parametrize("method, parameters", [EXACT[3], EXACT[6], EXACT[9]])
def test_chunks_keep_each_elements_place_in_the_whole_tensor(tmp_path, method, parameters):
    chunks = {"wide": (32, 333), "conv": (2, 10, 2, 2)}
    stores = [tmp_path / f"{name}.zarr" for name in "abcd"]
    for store, state in zip(stores, [BASE, *STATES]):
        group = zarr.open_group(store, mode="w")
        for name, chunk in chunks.items():
            group.create_array(name, data=state[name], chunks=chunk)
    run("export", *options(method, parameters), "--base", *stores, tmp_path / "out.zarr")
    merged = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert_same({name: merged[name][...] for name in chunks}, expected(method, parameters, chunks))


def test_statistics_are_taken_at_the_first_read_and_shared_by_views(files, mount):
    view = mount("--method=ties", "--density=0.5", "--cache=0", "--base", *files)
    once = 4 * BASE["wide"].nbytes

    def cost(name):
        before = view.stats()["source_bytes_read"]
        np.load(view / name / ".avgfs/tensors/wide.npy")
        return (view.stats()["source_bytes_read"] - before) / once

    assert view.stats()["source_bytes_read"] < once / 10
    first, *shared, other = map(cost, ["", "@scale:2", "@weights:1,2,3@no-normalize", "@density:0.4"])
    assert min(first, other) >= max(shared) + 2


def test_statistics_come_from_network_storage_too(files, slow_storage, tmp_path):
    remote = slow_storage(files[0].parent)
    method, parameters = EXACT[4]
    run(
        "export",
        *options(method, parameters),
        "--base",
        *(remote.path / f.name for f in files),
        tmp_path / "out.safetensors",
    )
    assert_same(load_file(tmp_path / "out.safetensors"), expected(method, parameters))


def write_vectors(folder, *vectors):
    paths = [folder / f"{name}.safetensors" for name in ("base", "math", "code")]
    for path, vector in zip(paths, vectors):
        save_file({"w": np.array(vector, np.float16)}, path)
    return paths


@pytest.mark.parametrize(
    "method, parameters", [("ties", {"density": 0.5}), ("dare-ties", {"density": 0.5}), ("nuslerp", {}), ("sce", {})]
)
def test_a_shared_infinity_stays_and_spoils_nothing_else(tmp_path, method, parameters):
    base, *sources = np.random.default_rng(1).normal(size=(3, 50)).astype(np.float16)
    for vector in (base, *sources):
        vector[[3, 40]] = 0
    wanted = round_once(merge(method, sources, base, name="w", **parameters), np.float16)
    for vector in (base, *sources, wanted):
        vector[[3, 40]] = -np.inf, np.nan
    paths = write_vectors(tmp_path, base, *sources)
    assert_same(export(tmp_path, *options(method, parameters), "--base", *paths)["w"], wanted)


@pytest.mark.parametrize("args", [["ties"], ["dare-linear", "--density=0", "--no-rescale"], ["model-stock"]])
@pytest.mark.parametrize("guilty", [0, 2])
def test_no_mask_or_vote_hides_a_nan(tmp_path, args, guilty):
    paths = write_vectors(tmp_path, *([i, np.nan if i == guilty else 1] for i in range(3)))
    command = ["export", "--method", *args, "--base", *paths, tmp_path / "out.safetensors"]
    message = run(*command, status=1).stderr
    assert '"w" holds a NaN' in message and f"{paths[guilty]}: " in message and f"{paths[1]}: " not in message
    assert ("The base is at fault" in message) == (guilty == 0)
    run(*command, "--non-finite=allow")


def test_a_nan_fails_every_part_of_a_tensor_whose_statistics_it_spoils(tmp_path, mount):
    vectors = np.random.default_rng(2).normal(size=(2, 600_000))
    vectors[1, -1] = np.nan
    view = mount("--method=slerp", *write_vectors(tmp_path, *vectors)[:2])
    with pytest.raises(OSError), open(view / "averaged.safetensors", "rb") as file:
        os.pread(file.fileno(), 10, 8192)
    assert "math.safetensors: NaN" in view.errors()


def test_overflow_is_refused(tmp_path):
    paths = write_vectors(tmp_path, [0, 0], [1, 6e4], [1, 6e4])
    message = run("export", "--method=task-arithmetic", "--base", *paths, tmp_path / "out", status=1).stderr
    assert '"w" overflows' in message and "--dtype float32" in message


def test_a_changed_base_fails_reads_and_saved_recipes(tmp_path, mount):
    paths = write_vectors(tmp_path, *np.random.default_rng(3).normal(size=(3, 100_000)))
    recipe = tmp_path / "recipe.json"
    recipe.write_text(run("plan", "--json", "--method=ties", "--density=0.5", "--base", *paths).stdout)
    assert json.loads(recipe.read_text())["options"]["base"] == str(paths[0])
    view = mount(recipe)
    with open(paths[0], "r+b") as file:
        file.seek(-200_000, os.SEEK_END)
        file.write(bytes(200_000))
    with pytest.raises(OSError):
        (view / "averaged.safetensors").read_bytes()
    assert "base.safetensors" in view.errors() and "changed" in view.errors()
    assert "base.safetensors" in run("plan", recipe, status=1).stderr
