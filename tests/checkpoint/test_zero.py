"""ZeRO folders, which yield their float32 master weights."""

import pytest
import torch
from safetensors.torch import load_file

import oracle
from compare import assert_same, list_tree
from parallel_runs import ENUM_FORMS, ZeroStageEnum, edit_file, save_zero

STATE = "mp_rank_00_model_states.pt"


def parameters(seed):
    torch.manual_seed(seed)
    first = {"embed.weight": torch.randn(7, 3), "scale": torch.randn(()), "fc.weight": torch.randn(5, 5)}
    return [first, {"fc.bias": torch.randn(5), "empty": torch.randn(0, 2)}]


def shard(tag, rank):
    return tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def edit_optimizer(tag, rank, change):
    edit_file(shard(tag, rank), lambda state: change(state["optimizer_state_dict"]))


@pytest.mark.parametrize(("stage", "world"), [(1, 2), (2, 3), (3, 2), (2, 11), (3, 11)])
def test_master_weights_are_averaged(tmp_path, mount, stage, world):
    states = []
    for step in (10, 20):
        groups = parameters(step)
        buffers = {"norm.mean": torch.randn(3).half(), "norm.count": torch.tensor(step)}
        frozen = {"frozen.weight": torch.randn(3, 3).half()}
        shared = {"head.weight": "embed.weight"}
        save_zero(tmp_path, groups, stage=stage, world=world, step=step, buffers=buffers, frozen=frozen, shared=shared)
        states.append(buffers | frozen | groups[0] | groups[1] | {"head.weight": groups[0]["embed.weight"]})
    expected = oracle.average_states(states, [1, 3], dtype="float32")

    view = mount("--weights", "1,3", tmp_path)
    assert list_tree(view) == ["model.safetensors"]
    assert_same(load_file(view / "model.safetensors"), expected)
    assert_same(load_file(view / "@last:1/model.safetensors"), oracle.average_states(states[1:], dtype="float32"))
    shown = torch.load(view / "@format:torch/pytorch_model.bin")
    assert_same(shown, expected)
    assert list(shown) == list(expected)
    assert shown["head.weight"].data_ptr() == shown["embed.weight"].data_ptr()


@pytest.mark.parametrize("form", ENUM_FORMS)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_stage_is_read_however_python_pickles_enums(tmp_path, mount, monkeypatch, stage, form):
    monkeypatch.setattr(ZeroStageEnum, "__reduce_ex__", ENUM_FORMS[form])
    groups = parameters(0)
    view = mount(save_zero(tmp_path, groups, stage=stage))
    assert_same(load_file(view / "model.safetensors"), groups[0] | groups[1])


def test_stages_and_world_sizes_may_differ(tmp_path, mount):
    runs = [parameters(1), parameters(2)]
    save_zero(tmp_path, runs[0], stage=2, world=3, step=1)
    save_zero(tmp_path, runs[1], stage=3, world=2, step=2)
    expected = oracle.average_states([first | second for first, second in runs])
    assert_same(load_file(mount(tmp_path) / "model.safetensors"), expected)


def test_padding_between_parameters_is_skipped(tmp_path, mount):
    first, second = torch.randn(3), torch.randn(2, 4)
    tag = save_zero(tmp_path, [{"first": first, "padding": torch.zeros(5), "second": second}], stage=2)
    edit_file(tag / STATE, lambda state: (state["param_shapes"][0].pop("padding"), state["module"].pop("padding")))
    for rank in range(2):
        edit_optimizer(tag, rank, lambda state: state.update(param_alignment_paddings=[[5, 0]]))
    assert_same(load_file(mount(tag) / "model.safetensors"), {"first": first, "second": second})


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rank", [0, 2])
def test_missing_rank_is_refused(tmp_path, refused, stage, rank):
    tag = save_zero(tmp_path, parameters(0), stage=stage, world=3)
    shard(tag, rank).unlink()
    refused(tag, says=shard(tag, rank).name)


def test_stage_3_placeholders_are_never_averaged(tmp_path, refused):
    tag = save_zero(tmp_path, parameters(0), stage=3)
    for rank in range(2):
        shard(tag, rank).unlink()
    refused(tag, says="optim_states.pt")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("shape", [(50, 5), (1, 5), (1 << 40, 1 << 40), (-1,)])
def test_shapes_must_use_up_the_partitions(tmp_path, refused, stage, shape):
    tag = save_zero(tmp_path, parameters(0), stage=stage)
    for path in tag.glob("*_model_states.pt"):
        edit_file(path, lambda state: state["param_shapes"][0].update({"fc.weight": torch.Size(shape)}))
    refused(tag, says="param_shapes")


def test_model_and_expert_parallel_saves_are_refused(tmp_path, refused):
    tags = [save_zero(tmp_path, parameters(0), stage=2, step=step) for step in range(4)]
    (tags[0] / "mp_rank_01_model_states.pt").write_bytes((tags[0] / STATE).read_bytes())
    refused(tags[0], says=["mp_rank_01_model_states.pt", "model-parallel"])
    edit_file(tags[1] / STATE, lambda state: state.update(mp_world_size=2))
    refused(tags[1], says="model-parallel")
    torch.save({"weight": torch.ones(1)}, tags[2] / "layer_0_expert_0_mp_rank_00_model_states.pt")
    refused(tags[2], says="expert-parallel")
    for rank in range(2):
        edit_optimizer(tags[3], rank, lambda state: state.update(partition_count=[2, 1]))
    refused(tags[3], says="expert-parallel")
