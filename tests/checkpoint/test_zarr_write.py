"""What a zarr view holds, and conversions to and from it."""

import json
import os
from urllib.parse import unquote

import numpy as np
import pytest
import torch
import zarr
from safetensors.numpy import load_file, save_file

import zarr_stores as stores
from compare import assert_same, list_tree, read_tree
from driver import run
from oracle import BFLOAT16, average, average_states

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning")]
each_version = pytest.mark.parametrize("version", [2, 3])

ATTRIBUTES = {"rate": 0.30000000000000004, "one": 1.0, "seed": 2**63 + 1, "note": "naïve"}


def write_run(folder, states, version):
    """Groups with attributes at each level and consolidated metadata. The last has a grid of its own."""
    paths = []
    for n, state in enumerate(states, 1):
        path = stores.write_group(folder / f"step-{n}", state, version, chunk=3 + n, attributes=ATTRIBUTES | {"n": n})
        group = zarr.open_group(path)
        group["layers"].attrs["kind"] = "stack"
        group["layers/0/weight"].attrs["unit"] = n
        group.create_group("notes", attributes={"empty": True})
        zarr.consolidate_metadata(path)
        (path / "README.md").write_text(f"step {n}")
        paths.append(path)
    return paths


def outline(path, consolidated):
    group = zarr.open_group(os.fspath(path), mode="r", use_consolidated=consolidated)
    nodes = {"": group, **dict(group.members(max_depth=None))}
    return {name: (repr(sorted(node.attrs.items())), getattr(node, "chunks", None)) for name, node in nodes.items()}


@each_version
@pytest.mark.parametrize("shown", [2, 3])
def test_a_view_has_the_templates_grid_attributes_and_groups(tmp_path, mount, version, shown):
    states = stores.random_states(2)
    paths = write_run(tmp_path, states, version)
    view = mount(tmp_path, *(["--format", f"zarr{shown}"] if shown != version else []))
    assert zarr.open_group(view.path, mode="r").metadata.zarr_format == shown
    for consolidated in False, True:
        assert_same(stores.read_group(view, use_consolidated=consolidated), average_states(states))
        assert outline(view, consolidated) == outline(paths[-1], False)
    assert (view / "README.md").read_text() == "step 2"


@each_version
def test_dtype_and_drop_reach_the_consolidated_metadata(tmp_path, mount, version):
    states = stores.random_states(2)
    view = mount("--dtype", "float16", "--drop", "layers.1.*", *write_run(tmp_path, states, version))
    expected = average_states(states, dtype="float16")
    del expected["layers/1/weight"]
    assert_same(stores.read_group(view, use_consolidated=True), expected)
    assert not (view / "layers/1/weight").exists()


@each_version
def test_roots_training_state_and_added_arrays(tmp_path, mount, version):
    states = stores.random_states(2, {"model/fc/weight": (5, 3), "optimizer/moment": (5, 3)})
    extra = states[0]["model/head/bias"] = stores.random_array(9, (6,))
    view = mount("--missing", "present", *stores.write_groups(tmp_path, states, version))
    weights = {"fc/weight": average([state["model/fc/weight"] for state in states]), "head/bias": extra}
    model = {f"model/{name}": array for name, array in weights.items()}
    assert_same(stores.read_group(view), model | {"optimizer/moment": states[1]["optimizer/moment"]})
    assert_same(stores.read_group(view / "@train-state:hide"), model)
    assert not (view / "@train-state:hide/optimizer").exists()
    assert_same(stores.read_group(view / "@bare"), weights)


def test_sources_of_both_versions_and_other_formats_mix(tmp_path, mount):
    states = stores.random_states(3)
    save_file(stores.dotted(states[0]), tmp_path / "step-1.safetensors")
    stores.write_group(tmp_path / "step-2", states[1], 3, chunk=5)
    stores.write_group(tmp_path / "step-3", states[2], 2, chunk=2, order="F")
    view = mount(*sorted(tmp_path.iterdir()))
    assert_same(stores.read_group(view, zarr_format=2), average_states(states))
    assert_same(stores.read_group(view / "@template:1", zarr_format=3), average_states(states))


@each_version
def test_a_store_as_one_file(tmp_path, mount, version):
    states = stores.random_states(2)
    view = mount(*write_run(tmp_path, states, version))
    expected = stores.dotted(average_states(states))
    assert_same(load_file(view / "@format:safetensors/model.safetensors"), expected)
    assert_same(torch.load(view / "@format:torch/pytorch_model.bin"), expected)
    assert list_tree(view / "@format:torch") == ["README.md", "pytorch_model.bin"]


@each_version
@pytest.mark.parametrize("kind", ["safetensors", "pt"])
def test_a_file_as_a_store(tmp_path, mount, version, kind):
    states = [stores.dotted(state) | {"steps": np.arange(3)} for state in stores.random_states(2)]
    for n, state in enumerate(states):
        if kind == "pt":
            torch.save({"state_dict": {k: torch.from_numpy(v) for k, v in state.items()}}, tmp_path / f"step-{n}.pt")
        else:
            save_file(state, tmp_path / f"step-{n}.safetensors")
    view = mount("--format", f"zarr{version}", tmp_path)
    assert_same(stores.read_group(view, zarr_format=version), average_states(states))
    assert_same(stores.read_array(view / "scale"), average_states(states)["scale"])
    assert "zarr-python 3" not in view.stderr


def test_a_new_grid_splits_leading_axes(tmp_path, mount):
    shapes = {"rows": (4100, 1024), "wide": (2, 2**22 + 2), "whole": (4096, 1024)}
    state = {name: np.arange(np.prod(shape), dtype="f4").reshape(shape) for name, shape in shapes.items()}
    save_file(state, tmp_path / "model.safetensors")
    view = mount("--format", "zarr2", tmp_path / "model.safetensors")
    chunks = {name: stores.metadata_of(view / name)["chunks"] for name in shapes}
    assert chunks == {"rows": [2050, 1024], "wide": [1, 2**21 + 1], "whole": [4096, 1024]}
    assert_same(stores.read_array(view / "wide"), state["wide"])


@each_version
def test_bfloat16_is_read_by_tensorstore_and_warned_of(tmp_path, mount, version):
    arrays = [stores.random_array(n, (9, 5), BFLOAT16) for n in range(2)]
    write = stores.write_v2 if version == 2 else stores.write_v3
    view = mount(*[write(tmp_path / name, array, (4, 4)) for name, array in zip("ab", arrays)])
    assert_same(stores.read_array(view), average(arrays))
    assert "--dtype float32" in view.stderr
    assert_same(zarr.open_array(view / "@dtype:float32", mode="r")[...], average(arrays, dtype="float32"))


@each_version
def test_hostile_names_stay_inside_the_store(tmp_path, mount, version):
    names = ["../up", "a/b", "a%2Fb", ".", "..", ".zarray", "zarr.json", "back\\slash", "bell\a\n", "größe"]
    state = {name: np.full(2, n, "f4") for n, name in enumerate(names)}
    save_file(state, tmp_path / "model.safetensors")
    view = mount("--format", f"zarr{version}", tmp_path / "model.safetensors")
    assert_same({unquote(name): array for name, array in stores.read_group(view).items()}, state)
    assert all(name.isprintable() for name in list_tree(view))


@pytest.mark.parametrize("separator", [".", "/"])
def test_only_real_chunks_are_found(tmp_path, mount, separator):
    view = mount(stores.write_v2(tmp_path / "a", np.ones((4, 6), "f4"), (2, 2), dimension_separator=separator))
    assert list_tree(view) == [".zarray"] + [f"{row}{separator}{column}" for row in range(2) for column in range(3)]
    for name in "2.0", "0.3", "00.1", "0.1.0", "0.+1", "0.1x", f"0.{2**64 + 1}", "c.0.0":
        assert not (view / name.replace(".", separator)).exists()


def test_version_3_keeps_its_keys_and_dimension_names(tmp_path, mount):
    keys = {"name": "default", "configuration": {"separator": "."}}
    array = np.ones((4, 2), "f4")
    view = mount(stores.write_v3(tmp_path / "a", array, (2, 2), chunk_key_encoding=keys, dimension_names=["x", None]))
    assert list_tree(view) == ["c.0.0", "c.1.0", "zarr.json"]
    assert json.loads((view / "zarr.json").read_text())["dimension_names"] == ["x", None]


@each_version
def test_an_export_is_the_mounts_tree(tmp_path, mount, version):
    paths = write_run(tmp_path / "run", stores.random_states(2), version)
    run("export", *paths, tmp_path / "out")
    assert read_tree(tmp_path / "out") == read_tree(mount(*paths))
