"""Distributed checkpoints, saved and loaded by torch.distributed.checkpoint."""

import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from io import BytesIO

import pytest
import torch
import torch.distributed as dist
import zarr
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

from compare import assert_same, list_tree, read_tree
from dcp_checkpoints import edited_metadata, load, read_metadata, run_job, save
from driver import SUPPORT, run
from oracle import average, average_states

DATA = "__0_0.distcp"


def random_model(seed):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator, dtype=dtype)

    return {
        "embed.weight": normal(301, 257).bfloat16(),
        "layer.weight": normal(9, 7).T,
        "layer.bias": normal(1).half(),
        "conv.weight": normal(3, 5, 2, dtype=torch.float64),
        "rotation": normal(4, 3, dtype=torch.complex64),
        "temperature": normal(),
        "nothing": normal(0, 3),
        "count": torch.tensor(seed),
    }


def training_state(step):
    moments = {"layer.bias": {"exp_avg": torch.full([1], float(step))}}
    return {
        "model": random_model(step),
        "optimizer": {"state": moments, "param_groups": [{"lr": 1 / step}]},
        "step": step,
        "note": f"saved at {step}",
    }


def averaged(steps, weights=None, **options):
    return training_state(steps[-1]) | {"model": average_states(models_at(steps), weights, **options)}


def models_at(steps):
    return [random_model(step) for step in steps]


def chunks_of(folder):
    items = read_metadata(folder).state_dict_metadata.items()
    return {name: item.chunks for name, item in items if hasattr(item, "chunks")}


@pytest.fixture
def pair(tmp_path):
    return [save(training_state(step), tmp_path / f"step-{step}") for step in (1, 2)]


def shard(state, axis):
    """Shards the model over the job's ranks. Some tensors are too small for every rank to get any."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = dict(state["model"])
    for name, tensor in model.items():
        if tensor.dim() and tensor.numel():
            placement = Shard(min(axis, tensor.dim() - 1))
            model[name] = distribute_tensor(tensor, mesh, [placement], src_data_rank=None)
    return state | {"model": model}


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    """Steps 1 to 4: by one process, then by two on rows, on columns and compressed, and on columns."""
    folder = tmp_path_factory.mktemp("run")
    stores = tmp_path_factory.mktemp("stores")

    def two_ranks():
        save(shard(training_state(2), 0), folder / "step-2")
        save(shard(training_state(3), 1), folder / "step-3", compressed=True)
        save(shard(training_state(4), 1), folder / "step-4")

    run_job(lambda: save(shard(training_state(1), 0), folder / "step-1"), 1, stores / "one")
    run_job(two_ranks, 2, stores / "two")
    return folder


@pytest.mark.parametrize("template", range(4))
def test_world_sizes_may_differ_and_the_template_gives_the_sharding(run_folder, mount, template):
    view = mount("--template", template, "--weights", "1,2,3,0.5", run_folder).path
    source = run_folder / f"step-{template + 1}"
    model = average_states(models_at([1, 2, 3, 4]), [1, 2, 3, 0.5], template=template)
    assert_same(load(view), training_state(template + 1) | {"model": model})
    assert list_tree(view) == list_tree(source)
    assert chunks_of(view) == chunks_of(source)
    assert len(chunks_of(view)["model.embed.weight"]) == (2 if template else 1)


def test_two_processes_load_the_view_in_another_sharding(run_folder, mount, tmp_path):
    view = mount("--cache", "1M", run_folder).path

    def load_rows():
        state = shard(training_state(9), 0)
        torch.distributed.checkpoint.load(state, checkpoint_id=view)
        expected = shard(averaged([1, 2, 3, 4]), 0)["model"]
        for name, tensor in state["model"].items():
            pair = [t.to_local() if isinstance(t, DTensor) else t for t in (tensor, expected[name])]
            assert_same(*pair, name)
        assert state["step"] == 4

    run_job(load_rows, 2, tmp_path / "store")


def test_conversions_consolidate_the_model(run_folder, mount):
    view = mount("--drop", "rotation", run_folder)
    expected = averaged([1, 2, 3, 4])["model"]
    del expected["rotation"]
    assert_same(load_file(view / "@format:safetensors/model.safetensors"), expected)
    assert_same(torch.load(view / "@format:torch/pytorch_model.bin", weights_only=True), expected)
    assert_same(load(view / "@bare"), expected)
    wide = averaged([1, 2, 3, 4], dtype=torch.float32)["model"]
    for version in (2, 3):
        group = zarr.open_group(view / f"@format:zarr{version}@dtype:float32", mode="r")
        for name in expected:
            assert_same(group[name][...], wide[name], name)


def test_it_averages_with_other_formats(pair, mount, tmp_path):
    model = {name: tensor.contiguous() for name, tensor in random_model(5).items()}
    save_file(model, tmp_path / "step-0.safetensors")
    assert_same(load(mount(tmp_path / "step-0.safetensors", *pair).path), averaged([5, 1, 2]))


def test_dtype_drop_keep_and_hidden_training_state(pair, mount):
    options = ["--dtype", "bfloat16", "--drop", "conv.*", "--keep", "embed.*", "--train-state", "hide"]
    view = mount(*options, *pair).path
    expected = averaged([1, 2], dtype=torch.bfloat16)
    expected["model"]["embed.weight"] = random_model(2)["embed.weight"]
    del expected["model"]["conv.weight"], expected["optimizer"]
    assert_same(load(view), expected)
    metadata = read_metadata(view)
    names = set(metadata.state_dict_metadata)
    assert set(metadata.planner_data) == {index.fqn for index in metadata.storage_data} == names


def test_a_tensor_that_the_template_lacks_is_added(tmp_path, mount, refused):
    older = training_state(1)
    older["model"]["head.weight"] = torch.arange(6.0).reshape(2, 3)
    sources = [save(older, tmp_path / "step-1"), save(training_state(2), tmp_path / "step-2")]
    refused(*sources, says=["head.weight"])
    expected = averaged([1, 2])
    expected["model"]["head.weight"] = older["model"]["head.weight"]
    assert_same(load(mount("--missing", "present", *sources).path), expected)


def test_an_optimiser_nested_in_an_application_state_is_not_averaged(tmp_path, mount):
    sources = [save({"app": training_state(step)}, tmp_path / f"step-{step}") for step in (1, 2)]
    view = mount(*sources)
    assert_same(load(view.path), {"app": averaged([1, 2])})
    assert set(load(view / "@train-state:hide")["app"]) == {"model", "step", "note"}
    flat = torch.load(view / "@root:app.model@format:torch/pytorch_model.bin", weights_only=True)
    assert_same(flat, averaged([1, 2])["model"])


def test_the_step_comes_from_the_state_where_names_have_none(tmp_path, mount):
    view = mount(save(training_state(7), tmp_path / "a"), save(training_state(3), tmp_path / "b"))
    assert view.steps() == [3, 7]


def test_an_export_loads_and_has_true_checksums(run_folder, tmp_path):
    run("export", run_folder, tmp_path / "out")
    assert_same(load(tmp_path / "out"), averaged([1, 2, 3, 4]))
    files = read_tree(tmp_path / "out")
    for info in read_metadata(tmp_path / "out").storage_data.values():
        record = files[info.relative_path][info.offset : info.offset + info.length]
        assert zipfile.ZipFile(BytesIO(record)).testzip() is None


def test_unlisted_data_files_are_hidden_and_others_pass(pair, mount):
    shutil.copy(pair[1] / DATA, pair[1] / "__7_0.distcp")
    (pair[1] / "notes.txt").write_text("notes")
    assert list_tree(mount(*pair).path) == [".metadata", DATA, "notes.txt"]


def test_tensors_inside_pickled_objects_are_not_passed_over_in_silence(tmp_path, refused):
    nested = {"model": {"weight": torch.ones(100_000)}}
    planner = {"planner": DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)}
    refused(save(nested, tmp_path / "none", **planner), says=["no tensors", "flatten_state_dict"])
    states = [{"model": {"weight": torch.full((3,), value)}, "bias": torch.ones(2)} for value in (1.0, 3.0)]
    refused(*(save(state, tmp_path / name, **planner) for name, state in zip("ab", states)), says='"model"')


def save_like_megatron(folder, step, buffer_length):
    """The names and files of torch_dist. The optimiser's flat buffer changes length with the world size."""
    state = {
        "decoder.layers.mlp.weight": torch.full([2, 3, 4], float(step)),
        "model.bias": torch.full([3], float(step)),
        "decoder.layers.mlp._extra_state/shard_0_2": [{"amax": step}],
        "optimizer.state.fp32_param.decoder.layers.mlp.weight": torch.full([buffer_length], float(step)),
        f"rng_state/shard_0.0_1.{buffer_length}": [step],
    }
    save(state, folder, planner=DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "common_backend": "torch"}))
    torch.save({"iteration": step}, folder / "common.pt")
    return state


def test_megatron_folders_average_the_model_alone(tmp_path, mount):
    older, newer = (save_like_megatron(tmp_path / name, step, 24 + step) for name, step in (("b", 1), ("a", 2)))
    view = mount("--train-state", "keep", tmp_path / "a", tmp_path / "b")
    model = {name: average([older[name], newer[name]]) for name in ("decoder.layers.mlp.weight", "model.bias")}
    assert_same(load(view.path), newer | model)
    assert view.steps() == [1, 2]
    for name in ("common.pt", "metadata.json"):
        assert (view / name).read_bytes() == (tmp_path / "a" / name).read_bytes()
    assert list_tree(view / "@format:safetensors") == ["model.safetensors"]

    hidden = mount(tmp_path / "a", tmp_path / "b")
    assert set(load(hidden.path)) == {*model, "decoder.layers.mlp._extra_state/shard_0_2"}


def test_an_optimiser_buffer_with_unsaved_padding_is_kept(pair, mount):
    name = "optimizer.state.layer.bias.exp_avg"
    with edited_metadata(pair[1]) as metadata:
        metadata.state_dict_metadata[name].size = torch.Size([4])
    state = load(mount(*pair).path)
    assert_same(state["model"], averaged([1, 2])["model"])
    assert state["optimizer"]["state"]["layer.bias"]["exp_avg"][0] == 2


def storage_of(metadata, name):
    return next(info for index, info in metadata.storage_data.items() if index.fqn == name)


WEIGHT = "model.conv.weight"


@pytest.mark.parametrize(
    ("owner", "field", "value", "words"),
    [
        ("storage", "relative_path", "../step-1/" + DATA, "../step-1"),
        ("storage", "relative_path", "__5_0.distcp", "__5_0.distcp"),
        ("storage", "offset", 2**62, "truncated"),
        ("storage", "offset", -1, "offset"),
        ("storage", "length", 200, DATA),
        ("storage", "transform_descriptors", ["stream.rot13/1"], "stream.rot13/1"),
        ("tensor", "size", torch.Size([4, 5, 2]), "gap"),
        ("tensor", "size", torch.Size([2, 5, 2]), "outside"),
        ("tensor", "size", torch.Size([2**40] * 3), "too large"),
        ("tensor", "chunks", [], "gap"),
        ("properties", "dtype", torch.float32, "float64"),
        ("chunk", "sizes", torch.Size([5, 3, 2]), "[5, 3, 2]"),
        ("chunk", "sizes", torch.Size([30]), "dimensions"),
        ("chunk", "offsets", torch.Size([1, 0, 0]), "stored nowhere"),
    ],
)
def test_inconsistent_metadata_is_refused(pair, refused, owner, field, value, words):
    with edited_metadata(pair[1]) as metadata:
        tensor = metadata.state_dict_metadata[WEIGHT]
        owners = {"tensor": tensor, "properties": tensor.properties, "chunk": tensor.chunks[0]}
        setattr(owners.get(owner) or storage_of(metadata, WEIGHT), field, value)
    refused(*pair, says=["step-2", WEIGHT, words])


def test_unfinished_and_damaged_saves_are_refused(pair, refused):
    metadata = pair[1] / ".metadata"
    os.truncate(pair[1] / DATA, 1000)
    refused(*pair, says=[DATA, "truncated"])
    os.truncate(metadata, 300)
    refused(*pair, says=[metadata])
    metadata.write_bytes(pickle.dumps({"a": 1}))
    refused(*pair, says=[metadata, "not the metadata"])
    metadata.unlink()
    refused(*pair, says=["step-2", "did not finish"])
    (pair[1] / "__0.metadata").touch()
    refused(*pair, says=["use_collectives"])


def test_discovery_skips_a_save_without_metadata(pair, mount, tmp_path):
    (save(training_state(3), tmp_path / "step-3") / ".metadata").unlink()
    assert mount(tmp_path / "step-*").steps() == [1, 2]


@pytest.mark.parametrize("damage", ["corrupt", "bomb"])
def test_a_bad_compressed_chunk_is_an_error_when_read(tmp_path, mount, damage):
    source = save({"weight": torch.zeros(1_000_000 if damage == "bomb" else 8)}, tmp_path / "a", compressed=True)
    with edited_metadata(source) as metadata:
        tensor = metadata.state_dict_metadata["weight"]
        tensor.size = tensor.chunks[0].sizes = torch.Size([8])
        storage_of(metadata, "weight").length -= 20 * (damage == "corrupt")
    view = mount(source)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (view / DATA).read_bytes()
    assert DATA in view.errors()


@pytest.mark.opt_in
def test_megatron_core_loads_the_view(tmp_path, mount):
    """Needs megatron-core on PYTHONPATH."""

    def megatron(*arguments):
        script = SUPPORT / "dcp_megatron.py"
        subprocess.run([sys.executable, script, *map(os.fspath, arguments)], check=True)

    weights = [torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(step)).bfloat16() for step in range(3)]
    torch.save(weights, tmp_path / "weights.pt")
    megatron("save", tmp_path / "weights.pt", tmp_path / "run")
    view = mount("--train-state", "keep", *(tmp_path / "run").iterdir())
    megatron("load", view.path, tmp_path / "loaded.pt")
    expected = {"weight": average(weights), "master": weights[-1].float(), "extra": {"step": 2}, "iteration": 2}
    assert_same(torch.load(tmp_path / "loaded.pt"), expected)
    assert view.steps() == [0, 1, 2]
