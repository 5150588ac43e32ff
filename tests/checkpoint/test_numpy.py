"""npy and npz files, as NumPy, MLX and Marian write and read them."""

import io
import os
import struct
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import avgfs
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from compare import assert_same, list_tree
from driver import run, wait_until
from merge_oracle import merge
from oracle import BFLOAT16, average, average_states, round_once


def arrays(seed):
    random = np.random.default_rng(seed)
    return {
        "params/Dense_0/kernel:0": random.normal(size=(5, 3, 2)).astype("f4"),
        "größe.weight": random.normal(size=7).astype("f2"),
        "scale": np.float64(random.normal()),
        "empty": np.zeros((0, 3), "f4"),
        "phase": (random.normal(size=3) + 1j * random.normal(size=3)).astype("c8"),
        "mask": np.arange(4) > 1,
        "order": np.arange(6, dtype="i2").reshape(2, 3),
    }


STATES = [arrays(seed) for seed in range(3)]


def write_run(folder, states=STATES, save=np.savez):
    folder.mkdir(exist_ok=True)
    for step, state in enumerate(states, 1):
        save(folder / f"step-{step}.npz", **state)
    return folder


def load(path):
    with np.load(path) as file:
        return {name: array.view(BFLOAT16) if array.dtype == "V2" else array for name, array in file.items()}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def with_header(header, data=bytes(8), version=1):
    return b"\x93NUMPY" + struct.pack("<BB" + "HII"[version - 1], version, 0, len(header)) + header.encode() + data


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_sources_may_differ_in_order_endianness_and_compression(tmp_path, mount):
    swapped = {name: array.astype(array.dtype.newbyteorder(">")) for name, array in STATES[1].items()}
    turned = {name: np.array(array, order="F") for name, array in STATES[2].items()}
    np.savez_compressed(tmp_path / "step-1.npz", **STATES[0])
    np.savez(tmp_path / "step-2.npz", **swapped)
    np.savez_compressed(tmp_path / "step-3.npz", **turned)
    view = mount("--weights=1,2,4", tmp_path)
    loaded = load(view / "averaged.npz")
    assert_same(loaded, average_states(STATES, [1, 2, 4]))
    assert list(loaded) == list(STATES[0])
    assert_same(load(view / "@steps:2@weights:1/averaged.npz"), STATES[1])


def test_a_mount_has_the_checksums_of_an_export(tmp_path, mount):
    """One array spans several of the stretches that are summed in parallel, and views of other weights share files."""
    states = [state | {"large": np.random.default_rng(n).random(2_300_000, "f4")} for n, state in enumerate(STATES[:2])]
    view = mount(write_run(tmp_path / "run", states))
    assert (view / "averaged.npz").stat().st_size > 9_000_000 and view.stats()["computed_bytes"] == 0
    schedules = [[1, 3], [3, 1], [1, 3], [1, 7]]
    with ThreadPoolExecutor(4) as pool:
        loaded = pool.map(lambda weights: load(view / "@weights:{}_{}/averaged.npz".format(*weights)), schedules)
        for weights, state in zip(schedules, loaded, strict=True):
            assert_same(state, average_states(states, weights))
    run("export", tmp_path / "run", tmp_path / "out.npz")
    assert (view / "averaged.npz").read_bytes() == (tmp_path / "out.npz").read_bytes()
    assert zipfile.ZipFile(tmp_path / "out.npz").testzip() is None
    run("export", "--force", "--last=1", tmp_path / "run", tmp_path / "out.npz")
    assert_same(load(tmp_path / "out.npz"), states[1])


def test_checksums_need_no_spare_thread_or_cache_and_fail_with_their_data(tmp_path, mount):
    states = [{"a": np.full(1_500_000, n, "f4"), "b": np.full(2, np.inf if n == 3 else n, "f4")} for n in (1, 2, 3)]
    view = mount("--threads=1", "--cache=0", "--max-step=2", write_run(tmp_path, states))
    assert_same(load(view / "averaged.npz"), average_states(states[:2]))
    view = mount(tmp_path)
    with pytest.raises((OSError, zipfile.BadZipFile)):
        load(view / "averaged.npz")
    assert "step-3.npz" in view.errors()


def test_sources_on_network_storage(tmp_path, mount, slow_storage):
    states = [state | {"large": np.full(1_500_000, n, "f4")} for n, state in enumerate(STATES)]
    storage = slow_storage(write_run(tmp_path / "run", states, np.savez_compressed))
    assert_same(load(mount(storage.path) / "averaged.npz"), average_states(states))


def test_npy_files_are_averaged(tmp_path, mount, refused):
    values = [state["params/Dense_0/kernel:0"] for state in STATES]
    for step, array in enumerate(values, 1):
        np.save(tmp_path / f"step-{step}.npy", np.asfortranarray(array) if step == 3 else array)
    view = mount(tmp_path)
    assert (view / "averaged.npy").read_bytes() == npy(average(values))
    assert_same(load_file(view / "@format:safetensors/averaged.safetensors"), {"tensor": average(values)})
    refused("--format=npy", write_run(tmp_path / "many"), says="Use npz")


def test_conversions_in_both_directions(tmp_path, refused):
    states = [{name: np.asarray(array) for name, array in state.items()} for state in STATES]
    np.savez(tmp_path / "a.npz", **states[0])
    save_file(states[1], tmp_path / "b.safetensors")
    sources = [tmp_path / "a.npz", tmp_path / "b.safetensors"]
    run("export", "--dtype=bf16", *sources, tmp_path / "out.npz")
    assert_same(load(tmp_path / "out.npz"), average_states(states[:2], dtype="bfloat16"))
    run("export", "--dtype=fp32", tmp_path / "out.npz", tmp_path / "back.safetensors")
    assert_same(load_file(tmp_path / "back.safetensors"), average_states([load(tmp_path / "out.npz")], dtype="f4"))
    refused("--shard-size=1K", sources[0], says="shard-size", status=2)


@pytest.mark.parametrize(
    ("header", "version"),
    [
        ("{'descr': '<V2', 'fortran_order': True, 'shape': (2, 3, )}      \n", 1),  # MLX
        ("{'descr': '|V2', 'fortran_order': True, 'shape': (2L, 3L), }\n", 2),
        ('{"shape":(2,3),"fortran_order":True,"descr":"<V2"}' + " " * 300 + "\n", 3),
    ],
)
def test_other_spellings_of_a_header(tmp_path, mount, header, version):
    array = np.arange(6).reshape(2, 3).astype(BFLOAT16)
    source = write_zip(tmp_path / "m.npz", {"w.npy": with_header(header, array.T.tobytes(), version)})
    assert_same(load(mount(source) / "averaged.npz"), {"w": array})


def read_as_marian(data):
    """It walks the local headers, and believes their sizes."""
    members, at = {}, 0
    while data[at : at + 4] == b"PK\3\4":
        flags, method, _, _, packed, size, name_length, extra_length = struct.unpack_from("<HHIIIIHH", data, at + 6)
        start = at + 30 + name_length + extra_length
        assert (flags & 8, method, packed, data[start + 6]) == (0, 0, size, 1)
        members[data[at + 30 : at + 30 + name_length].decode()[:-4]] = np.load(io.BytesIO(data[start : start + size]))
        at = start + size
    return members


def test_a_marian_run_keeps_the_templates_settings_and_text(tmp_path, mount):
    def others(step):
        return {"special:model.yml": np.frombuffer(b"type: s2s\n" * step, "i1"), "words": np.array(["é" * step] * step)}

    for step, state in enumerate(STATES, 1):
        np.savez_compressed(tmp_path / f"model.iter{step}000.npz", **others(step), **state, note=b"x" * step)
    for name in ("model.npz", "model.npz.orig.npz", "model.npz.best-bleu.npz"):
        np.savez(tmp_path / name, **others(3), **STATES[2])
    np.savez(tmp_path / "model.npz.optimizer.npz", adam_mt=np.ones(9))
    (tmp_path / "model.npz.yml").write_text("type: s2s")
    view = mount("--train-state=hide", tmp_path)
    assert view.steps() == [1000, 2000, 3000]
    expected = others(3) | average_states(STATES) | {"note": np.array(b"xxx")}
    for loaded in (load(view / "averaged.npz"), read_as_marian((view / "averaged.npz").read_bytes())):
        assert_same(loaded, expected)
        assert list(loaded) == list(expected)


def test_optimiser_state_is_never_averaged(tmp_path, mount):
    weights = ["params/w", "opt/target/w", "input_scaler/scale", "optical.weight"]
    state = ["opt/0/mu/w", "opt_state/0/nu/w", "optimizer.state.w.m", "dense/kernel/Adam_1", "updater/optimizer:main/m"]
    state += ["1/0/mu/w", "1/0/nu/w"]
    for name, step in (("a", 4), ("b", 2)):
        np.savez(tmp_path / name, step=step, **dict.fromkeys(weights + state, np.full(2, float(step))))
    view = mount(tmp_path / "a.npz", tmp_path / "b.npz")
    assert view.steps() == [2, 4]
    expected = dict.fromkeys(weights, np.full(2, 3.0)) | {"step": np.array(4)}
    assert_same(load(view / "averaged.npz"), expected | dict.fromkeys(state, np.full(2, 4.0)))
    assert_same(load_file(view / "@format:safetensors/averaged.safetensors"), expected)


def test_records_are_kept_only_on_request(tmp_path, mount, refused):
    states = [{"w": np.ones(2), "table": np.full(2, n, [("a]", "f4"), ("b", "i2", (2,))])} for n in (1, 2)]
    refused(write_run(tmp_path, states), says=["table", "--keep"])
    assert_same(load(mount("--keep=table", tmp_path) / "averaged.npz"), states[1])


def test_a_folder_with_nothing_else_has_its_npz_as_the_model(tmp_path, mount):
    for step, state in enumerate(STATES, 1):
        (folder := tmp_path / f"step-{step}").mkdir()
        np.savez(folder / "weights.npz", **state)
        np.savez(folder / "mel_filters.npz", np.ones(3))
        np.savez(folder / "optimizer.npz", np.full(3, step / 2))
        (folder / "config.json").write_text("{}")
    view = mount(tmp_path)
    assert_same(load(view / "weights.npz"), average_states(STATES))
    for name in ("mel_filters.npz", "optimizer.npz", "config.json"):
        assert (view / name).read_bytes() == (folder / name).read_bytes()
    assert_same(load(mount(folder) / "weights.npz"), STATES[2])


def test_arrays_beside_other_checkpoints_are_no_checkpoints(tmp_path, mount):
    for step in (1, 2):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save_file({"w": np.full(2, float(step))}, folder / "model.safetensors")
        (tmp_path / f"samples-{step}").mkdir()
        for place in (tmp_path, folder, tmp_path / f"samples-{step}"):
            np.save(place / f"predictions-step{step + 5}.npy", np.ones(2))
        np.savez(tmp_path / f"step-{step}.npz", w=np.ones(2))
        np.savez(folder / "model.npz", w=np.ones(2))
    for source in (tmp_path, tmp_path / "*"):
        assert load_file(mount(source) / "model.safetensors")["w"][0] == 1.5
    shown = [name for name in list_tree(mount(folder)) if not name.startswith(".avgfs")]
    assert shown == ["model.safetensors", "predictions-step7.npy"]


def test_a_folder_of_layers_is_no_run(tmp_path, refused):
    for layer in range(3):
        np.save(tmp_path / f"layer_{layer}.npy", np.ones(2))
    refused(tmp_path)


@pytest.mark.unsanitized
def test_the_library_a_sweep_and_check(tmp_path):
    wanted = average_states(STATES[1:])
    with avgfs.open(write_run(tmp_path), framework="np") as view:
        assert_same({name: view.get_tensor(name) for name in view.keys()}, average_states(STATES))

        def distance(candidate):
            return abs(float(candidate.get_tensor("scale")) - float(wanted["scale"]))

        avgfs.sweep(view, ["@last:1", "@last:2", "@last:3"], distance, export=tmp_path / "best", progress=False)
    assert_same(load(tmp_path / "best/averaged.npz"), wanted)
    assert "step-3.npz" in run("check", tmp_path, status=None).stdout


def test_a_merge_has_true_checksums(tmp_path, mount):
    name = "params/Dense_0/kernel:0"
    base, *tuned = (state[name] for state in STATES)
    write_run(tmp_path, [{"w": np.asfortranarray(array)} for array in (base, *tuned)])
    view = mount("--method=ties", "--density=0.5", "--base", *sorted(tmp_path.iterdir()))
    assert_same(load(view / "averaged.npz"), {"w": round_once(merge("ties", tuned, base, density=0.5), "f4")})


def test_follow_sees_new_files(tmp_path, mount):
    view = mount("--follow", "--last=2", write_run(tmp_path, STATES[:2]))
    np.savez(tmp_path / "step-3.npz", **STATES[2])
    assert wait_until(lambda: view.steps((view / "latest").read_text().strip()) == [2, 3], 20)
    assert_same(load(view / (view / "latest").read_text().strip() / "averaged.npz"), average_states(STATES[1:]))


GOOD = "{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }"


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (npy(np.array([{}])), "Python objects"),
        (npy(np.ones(4))[:-1], "truncated"),
        (npy(np.ones(4))[:40], "truncated"),
        (npy(np.ones(4))[:7], "truncated"),
        (npy(np.ones(4)) * 2, "follow its array"),
        (b"\x93NUMPY\x09" + bytes(99), "version 9"),
        (with_header(GOOD + " " * 70000, version=2), "limit of 64 KiB"),
        (with_header(GOOD.replace("2,", "1," * 33)), "limit of 32"),
        (with_header(GOOD.replace("2,", "4294967296," * 3)), "too large"),
        (with_header(GOOD.replace("2,", "-2,")), "damaged"),
        (with_header(GOOD.replace("2,", "2 1")), "damaged"),
        (with_header(GOOD.replace("'fortran_order': False", "'shape': (1,)")), "damaged"),
        (with_header(GOOD.replace("'<f4'", "[('a', '<f4")), "damaged"),
        (with_header(GOOD + "\0}"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_array_is_refused_by_name(tmp_path, refused, data, says):
    (tmp_path / "bad.npy").write_bytes(data)
    refused(tmp_path / "bad.npy", says=[says, "bad.npy"])
    refused(write_zip(tmp_path / "m.npz", {"w.npy": npy(np.ones(2)), "bad.npy": data}), says=[says, "m.npz:bad.npy"])


def test_a_damaged_archive_is_refused_by_name(tmp_path, refused):
    write_run(tmp_path)
    os.truncate(tmp_path / "step-2.npz", 300)
    refused(tmp_path, says=["step-2.npz", "truncated"])
    with zipfile.ZipFile(tmp_path / "step-1.npz", "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("scale.npy", npy(np.ones(2)))
    refused(tmp_path / "step-1.npz", says=["step-1.npz", "two of its members"])


MLX = """
import sys
import mlx.core as mx
import numpy as np

if sys.argv[1] == "save":
    for step in (1, 2):
        turned = (mx.arange(6).reshape(2, 3) * step).astype(mx.bfloat16).T
        save = mx.savez if step == 1 else mx.savez_compressed
        save(f"step-{step}.npz", turned=turned, gain=mx.ones(3) * step, s=mx.array(1.0))
else:
    loaded = mx.load(sys.argv[2])
    np.savez("loaded.npz", **{name: np.array(array.astype(mx.float32)) for name, array in loaded.items()})
"""


@pytest.mark.opt_in
def test_mlx_loads_the_average_of_its_own_files(tmp_path, tmp_path_factory, mount):
    """Installs MLX."""
    site = tmp_path_factory.mktemp("site")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site]
    subprocess.run([*install, "mlx==0.32.5", "mlx-cpu==0.32.5"], check=True)
    options = {"env": {**os.environ, "PYTHONPATH": str(site)}, "cwd": tmp_path, "check": True}
    subprocess.run([sys.executable, "-c", MLX, "save"], **options)
    subprocess.run([sys.executable, "-c", MLX, "load", mount(tmp_path) / "averaged.npz"], **options)
    expected = {"turned": np.arange(6).reshape(2, 3).T * 1.5, "gain": np.full(3, 1.5), "s": np.array(1.0)}
    assert_same(load(tmp_path / "loaded.npz"), {name: array.astype("f4") for name, array in expected.items()})
