"""Where trainers keep the weights when there is no model file, and the copies of them in their training state."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import dcp_checkpoints
from checkpoints import load, random_state, random_states, write_folder, write_json, write_run
from compare import assert_same, list_tree, read_tree
from driver import run
from hf_models import from_pretrained, tiny_model
from oracle import average_states
from parallel_runs import edit_file, save_zero

TRACKER = "latest_checkpointed_iteration.txt"


def save_tag(folder, tag, state, stage, step):
    save_zero(folder, [state], stage=stage, step=step).rename(folder / tag)
    (folder / "latest").write_text(tag)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("name", "tag"), [("step={}.ckpt", "checkpoint"), ("checkpoint_{}", "pytorch_model")])
def test_zero_partitions_under_any_tag_are_the_weights(tmp_path, mount, name, tag, stage):
    states = random_states(2)
    for step, state in enumerate(states, 1):
        save_tag(tmp_path / name.format(step), tag, state, stage, step)
    view = mount(tmp_path)
    assert list_tree(view) == ["model.safetensors"]
    assert_same(load(view), average_states(states))


def test_each_model_of_accelerate_has_a_tag(tmp_path, mount):
    firsts, seconds = random_states(2), [random_state(seed) for seed in (5, 6)]
    for n in range(2):
        save_tag(tmp_path / f"checkpoint_{n}", "pytorch_model", firsts[n], 3, n + 1)
        save_tag(tmp_path / f"checkpoint_{n}", "pytorch_model_1", seconds[n], 3, n + 1)
    view = mount(tmp_path)
    assert_same(load_file(view / "model.safetensors"), average_states(firsts))
    assert_same(load_file(view / "pytorch_model_1/model.safetensors"), average_states(seconds))


@pytest.mark.parametrize("has_tracker", [True, False])
def test_a_trainer_checkpoint_without_gathered_weights_loads(tmp_path, mount, has_tracker):
    models = [tiny_model(seed) for seed in range(2)]
    for step, model in zip((100, 200), models):
        folder = tmp_path / f"checkpoint-{step}"
        save_zero(folder, [model.state_dict()], stage=3, step=step - 1)
        model.config.save_pretrained(folder)
        write_json(folder / "trainer_state.json", {"global_step": step})
        if not has_tracker:
            (folder / "latest").unlink()
    expected = average_states([model.state_dict() for model in models])
    assert_same(from_pretrained(mount(tmp_path).path).state_dict(), expected)
    assert_same(load(mount(*tmp_path.iterdir())), expected)


def test_gathered_weights_win_and_the_tag_is_hidden(tmp_path, mount):
    states = random_states(2)
    for folder in write_run(tmp_path, states):
        save_tag(folder, "pytorch_model", random_state(9), 2, 1)
    view = mount(tmp_path)
    assert list_tree(view) == ["config.json", "model.safetensors"]
    assert_same(load(view), average_states(states))


def test_a_weight_in_no_partition_is_refused(tmp_path, mount, refused):
    state = random_state(0)
    tag = save_zero(tmp_path, [state], stage=3)
    for file in tag.glob("*_model_states.pt"):
        edit_file(file, lambda saved: saved["module"].update(cls_token=torch.empty(0)))
    refused(tag, says=["cls_token", "no ZeRO partition", "--drop"])
    assert_same(load(mount("--drop", "cls_token", tag)), state)


@pytest.mark.parametrize("ungathered", [[0], [1], [0, 1]])
def test_a_weight_that_was_not_gathered_is_refused(tmp_path, refused, ungathered):
    states = random_states(2)
    for n in ungathered:
        states[n]["embed.weight"] = torch.empty(0)
    assert "--keep" not in refused(*write_run(tmp_path, states), says=["embed.weight", "never saved"])


def test_a_tensor_that_is_empty_on_purpose_passes(tmp_path, mount):
    states = [state | {"dummy_param": torch.empty(0)} for state in random_states(2)]
    assert_same(load(mount(*write_run(tmp_path, states))), average_states(states))


def adam_state(state):
    moments = {n: {"exp_avg": tensor.float()} for n, tensor in enumerate(state.values())}
    return {"state": moments, "param_groups": [{"lr": 0.1}]}


MASTERS = {
    "DeepSpeed": lambda wide: {"fp32_groups_flat": [torch.cat([tensor.flatten() for tensor in wide])]},
    "Megatron": lambda wide: {"fp32_from_fp16_params": [wide]},
    "any name": lambda wide: {"precise": wide},
    "none": lambda wide: {},
}


@pytest.mark.parametrize("apart", [False, True], ids=["one file", "optimizer.pt"])
@pytest.mark.parametrize("kind", MASTERS)
def test_an_optimiser_is_hidden_if_it_holds_master_weights(tmp_path, mount, kind, apart):
    for step, state in enumerate(random_states(2, torch.bfloat16)):
        optimizer = {"inner": adam_state(state)} | MASTERS[kind]([tensor.float() for tensor in state.values()])
        if apart:
            torch.save(optimizer, write_folder(tmp_path / f"step-{step}", state) / "optimizer.pt")
        else:
            torch.save({"model": state, "optimizer": optimizer}, tmp_path / f"step-{step}.pt")

    def shows_optimiser(view):
        return (view / "optimizer.pt").exists() if apart else "optimizer" in torch.load(view / "averaged.pt")

    view = mount(tmp_path)
    assert shows_optimiser(view) == (kind == "none")
    assert shows_optimiser(view / "@train-state:keep")


def test_the_moments_of_a_universal_checkpoint_are_training_state(tmp_path, mount):
    states = random_states(2)
    folders = [tmp_path / f"global_step{n}_universal" for n in (1, 2)]
    for folder, state in zip(folders, states):
        for name, tensor in state.items():
            (folder / "zero" / name).mkdir(parents=True)
            for part in ("fp32", "exp_avg", "exp_avg_sq"):
                torch.save({"param": tensor}, folder / "zero" / name / f"{part}.pt")
        torch.save({"module": state}, folder / "mp_rank_00_model_states.pt")
    view = mount(*folders)
    assert os.listdir(view / "zero/norm.bias") == ["fp32.pt"]
    assert_same(torch.load(view / "zero/norm.bias/fp32.pt")["param"], average_states(states)["norm.bias"])
    assert_same(torch.load(view / "@train-state:keep/zero/norm.bias/exp_avg.pt")["param"], states[1]["norm.bias"])


@pytest.mark.parametrize("flat", [False, True])
def test_a_dcp_optimiser_is_known_by_its_form(tmp_path, mount, flat):
    states = random_states(2)
    for step, state in enumerate(states):
        flattened = {"state.norm.bias.exp_avg": state["norm.bias"], "param_groups.norm.bias.lr": 0.1}
        saved = {"app": {"state": state, "muon": flattened if flat else adam_state(state)}}
        dcp_checkpoints.save(saved, tmp_path / f"step-{step}")
    view = mount(tmp_path)
    assert_same(dcp_checkpoints.load(view / "@train-state:hide"), {"app": {"state": average_states(states)}})
    assert_same(*(dcp_checkpoints.load(path)["app"]["muon"] for path in (view.path, tmp_path / "step-1")))


def test_dcp_consolidated_into_safetensors(tmp_path, mount):
    states = random_states(2)
    for step, state in enumerate(states):
        folder = str(tmp_path / f"step-{step}")
        with dcp_checkpoints.quietly():
            writer = dcp.HuggingFaceStorageWriter(folder, save_distributed=True, enable_consolidation=True)
            dcp.save(state, storage_writer=writer)
    view = mount(tmp_path)
    (file,) = view.path.rglob("*.safetensors")
    assert_same(load_file(file), average_states(states))


def save_torch_dist(folder, state, iteration):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp_checkpoints.save(state | {"common_state/shard_0_1": [{"iteration": iteration}]}, folder, planner=planner)
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))


def load_as_megatron(folder):
    """From the tracker file to the folder that it names, as Megatron-LM's --load does."""
    tracker = (folder / TRACKER).read_text()
    inner = folder / (tracker if tracker == "release" else f"iter_{int(tracker):07}")
    assert (inner / "metadata.json").is_file() and (inner / "modelopt_state/.metadata").is_file()
    state = dcp_checkpoints.load(inner)
    del state["common_state/shard_0_1"]
    return tracker, state


@pytest.fixture
def megatron_run(tmp_path):
    states = random_states(2)
    for iteration, state in zip((100, 200), states):
        save_torch_dist(tmp_path / f"run/iter_{iteration:07}", state, iteration)
        save_torch_dist(tmp_path / f"run/iter_{iteration:07}/modelopt_state", {}, iteration)
    (tmp_path / "run" / TRACKER).write_text("200")
    return states


def test_megatron_lm_finds_a_view_and_its_modelopt_state(tmp_path, mount, megatron_run):
    view = mount(tmp_path / "run")
    assert_same(load_as_megatron(view.path), ("200", average_states(megatron_run)))
    assert_same(load_as_megatron(view / "@pick:0"), ("100", megatron_run[0]))
    assert read_tree(view / "modelopt_state") == read_tree(tmp_path / "run/iter_0000200/modelopt_state")
    assert list_tree(view / "@format:safetensors") == ["model.safetensors"]


@pytest.mark.parametrize(("name", "tracker"), [("iter_0000200", "200"), ("release", "release")])
def test_megatron_lm_finds_an_export_which_holds_the_weights_once(tmp_path, megatron_run, name, tracker):
    source, out = (tmp_path / "run/iter_0000200").rename(tmp_path / name), tmp_path / "out"
    run("export", source, out)
    run("export", "--force", source, out)
    assert all(path.is_symlink() for path in (out / name).iterdir())
    shutil.move(out, tmp_path / "moved")
    assert_same(load_as_megatron(tmp_path / "moved"), (tracker, megatron_run[1]))
    run("export", tmp_path / "moved", tmp_path / "again")
    assert_same(load_as_megatron(tmp_path / "again")[1], megatron_run[1])
