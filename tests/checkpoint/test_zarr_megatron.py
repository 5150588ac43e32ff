"""Megatron-core and NeMo 2 checkpoints with the zarr backend."""

import errno
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from safetensors.torch import load_file

import zarr_stores as stores
from compare import assert_same, list_tree, read_tree
from oracle import BFLOAT16, average, average_states

MODEL = {"model.embedding.weight": (6, 4), "model.layers.mlp.weight": (2, 4, 3)}
MASTERS = ["optimizer.state.fp32_param.model.embedding.weight", "chained_1.optimizer.state.exp_avg.model.head"]


def write_run(folder, inside=""):
    models = stores.random_states(3, MODEL, BFLOAT16)
    for n, model in enumerate(models, 1):
        masters = {name: np.full((6, 4), n, "f4") for name in MASTERS}
        stores.write_megatron(folder / f"gpt-step={n}00" / inside, model | masters, 100 * n)
    return models, sorted(folder.iterdir())


def read_model(view):
    return {name: stores.read_array(view / name) for name in MODEL}


def test_the_model_is_averaged_and_the_rest_is_the_templates(tmp_path, mount):
    models, paths = write_run(tmp_path)
    view = mount("--train-state", "keep", tmp_path)
    assert_same(read_model(view), average_states(models))
    assert list_tree(view) == list_tree(paths[-1])
    shown = read_tree(view)
    for name, content in read_tree(paths[-1]).items():
        if name.endswith(".zarray"):
            expected = stores.metadata_of((paths[-1] / name).parent)
            expected.pop("dimension_separator", None)
            assert stores.metadata_of((view / name).parent) == expected
        elif name.split("/")[0] not in MODEL:
            assert shown[name] == content, name


def test_the_optimiser_is_hidden_for_its_master_weights(tmp_path, mount):
    write_run(tmp_path)
    view = mount(tmp_path)
    assert set(os.listdir(view)) == {*MODEL, "metadata.json", "common.pt", "model.linear._extra_state"}


def test_other_formats_hold_the_model_alone(tmp_path, mount):
    models, _ = write_run(tmp_path)
    view = mount("--format", "safetensors", tmp_path)
    assert list_tree(view) == ["model.safetensors"]
    assert_same(load_file(view / "model.safetensors"), average_states(models))
    assert_same(stores.read_group(view / "@format:zarr3@dtype:fp32"), average_states(models, dtype="float32"))


def test_a_nemo_2_folder_keeps_its_context(tmp_path, mount):
    models, paths = write_run(tmp_path, "weights")
    for path in paths:
        (path / "context").mkdir()
        (path / "context/model.yaml").write_text(f"name: {path.name}\n")
    view = mount("--train-state", "keep", tmp_path)
    assert_same(read_model(view / "weights"), average_states(models))
    assert list_tree(view) == list_tree(paths[-1])
    assert read_tree(view / "context") == read_tree(paths[-1] / "context")


def test_a_nemo_archive_with_zarr_weights(tmp_path, mount):
    models, paths = write_run(tmp_path / "loose", "model_weights")
    for path in paths:
        (path / "model_config.yaml").write_text("name: gpt\n")
        with tarfile.open(tmp_path / f"{path.name}.nemo", "w") as archive:
            archive.add(path, ".")
    with tarfile.open(mount("--train-state", "keep", *tmp_path.glob("*.nemo")) / "averaged.nemo") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12 has none.
        archive.extractall(tmp_path / "out")
    assert_same(read_model(tmp_path / "out/model_weights"), average_states(models))
    assert list_tree(tmp_path / "out") == list_tree(paths[-1])


def test_extra_state_arrays_are_not_averaged(tmp_path, mount):
    name = "model.attention._extra_state"
    states = stores.random_states(2, {"model.weight": (2,), name: (2,)})
    view = mount(*[stores.write_megatron(tmp_path / f"step-{n}", state, n) for n, state in enumerate(states)])
    assert_same(stores.read_array(view / name), states[1][name])


def test_two_opaque_bytes_are_bfloat16(tmp_path, mount):
    models, paths = write_run(tmp_path)
    for file in paths[0].glob("model.*/.zarray"):
        file.write_text(file.read_text().replace("bfloat16", "<V2"))
    view = mount(tmp_path)
    assert_same(read_model(view), average_states(models))
    assert stores.metadata_of(view / "@template:0/model.embedding.weight")["dtype"] == "<V2"


def test_a_missing_chunk_is_an_error(tmp_path, mount):
    _, paths = write_run(tmp_path)
    (paths[0] / "model.embedding.weight/1.0").unlink()
    view = mount(tmp_path)
    with pytest.raises(OSError) as failure:
        (view / "model.embedding.weight/1.0").read_bytes()
    assert failure.value.errno == errno.EIO
    assert "model.embedding.weight/1.0: it is missing" in view.errors()


MEGATRON = """
import sys, numpy, torch
from megatron.core import dist_checkpointing as checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

action, folder, *paths = sys.argv[1:]
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.cuda.synchronize = lambda: None  # The zarr strategy calls it even for CPU tensors.

def sharded(weight, step):
    halves = [ShardedTensor.from_rank_offsets("model.weight", w, (0, n, 2)) for n, w in enumerate(weight.chunk(2))]
    master = ShardedTensor.from_rank_offsets("optimizer.state.fp32_param.model.weight", weight.float())
    extra = ShardedObject("model.linear._extra_state", {"step": step}, (1,), (0,))
    return {"halves": halves, "master": master, "extra": extra, "iteration": step}

if action == "save":
    for step, (path, weight) in enumerate(zip(paths, numpy.load(folder + "/weights.npy"))):
        checkpointing.save(sharded(torch.from_numpy(weight).bfloat16(), step), path, sharded_strategy=("zarr", 1))
else:
    wanted = sharded(torch.zeros(6, 4, dtype=torch.bfloat16), None)
    del wanted["iteration"]
    state = checkpointing.load(wanted, paths[0])
    numpy.savez(folder + "/loaded.npz", weight=torch.cat(state["halves"]).float(), master=state["master"],
                steps=[state["extra"]["step"], state["iteration"]])
"""


@pytest.mark.opt_in
@pytest.mark.timeout(600)
def test_megatron_core_saves_the_sources_and_loads_the_view(tmp_path, mount):
    """Version 0.15 is the last with the zarr backend."""
    packages = tmp_path / "packages"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", packages, "megatron-core==0.15.3"]
    subprocess.run(pip, check=True)
    environment = {**os.environ, "PYTHONPATH": f"{packages}:{sys.prefix}/zarr2", "GLOO_SOCKET_IFNAME": "lo"}

    def megatron(action, *paths):
        subprocess.run([sys.executable, "-c", MEGATRON, action, tmp_path, *paths], env=environment, check=True)

    weights = stores.random_array(0, (3, 6, 4), BFLOAT16)
    np.save(tmp_path / "weights.npy", weights.astype("f4"))
    paths = [tmp_path / f"iter_{n:07}" for n in range(3)]
    for path in paths:
        path.mkdir()
    megatron("save", *paths)
    megatron("load", mount("--train-state", "keep", *paths))
    expected = {"weight": average(weights).astype("f4"), "master": weights[2].astype("f4"), "steps": np.array([2, 2])}
    assert_same(dict(np.load(tmp_path / "loaded.npz")), expected)
