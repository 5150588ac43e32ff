"""Per-rank FSDP files, saved by real gloo processes as verl saves them."""

import os
import shutil
import subprocess
import sys

import avgfs
import pytest
import torch
import torch.distributed.tensor
from safetensors.torch import load_file, save_file

import oracle
from compare import assert_same, list_tree, read_tree
from driver import SUPPORT, run, wait_until
from merge_oracle import merge

KINDS = ["fsdp2", "two-ranks", "hybrid", "strided", "by-hand", "fsdp1", "fsdp1-mesh", "fsdp1-hybrid"]
FILES = ["config.json", "model.safetensors"]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    subprocess.run([sys.executable, "-W", "ignore", SUPPORT / "fsdp_worker.py", folder], check=True, timeout=300)
    return folder


@pytest.fixture(scope="module")
def wholes(saves):
    return [torch.load(saves / f"whole_{step}.pt") for step in (10, 20)]


@pytest.fixture
def verl(saves, tmp_path):
    """A run that the test may change."""
    return shutil.copytree(saves / "fsdp2", tmp_path / "run")


def rank_file(run, rank, step=20):
    return run / f"global_step_{step}/actor/model_world_size_4_rank_{rank}.pt"


def shown(view):
    return [name for name in list_tree(view) if not name.startswith(".avgfs")]


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_are_joined_and_averaged(saves, wholes, mount, kind):
    view = mount("--weights=1,3", saves / kind)
    assert view.steps() == [10, 20]
    assert shown(view) == FILES
    assert_same(load_file(view / "model.safetensors"), oracle.average_states(wholes, [1, 3]))
    assert_same(load_file(view / "@last:1/model.safetensors"), oracle.average_states(wholes[1:]))


@pytest.mark.unsanitized
def test_transformers_loads_one_save(saves, wholes, mount):
    from hf_models import from_pretrained

    assert_same(from_pretrained(mount(saves / "fsdp1/global_step_10")).state_dict(), wholes[0])


@pytest.mark.unsanitized
def test_the_library_and_a_sweep(saves, wholes, tmp_path):
    name, wanted = "model.layers.0.self_attn.q_proj.weight", oracle.average_states(wholes, [1, 3])
    with avgfs.open(saves / "strided") as view:
        assert_same(view.get_slice(name)[1:5, 2:], oracle.average_states(wholes)[name][1:5, 2:])

        def distance(candidate):
            return torch.dist(candidate.get_tensor(name), wanted[name]).item()

        avgfs.sweep(view, ["@last:1", "@weights:1_3", "@last:2"], distance, export=tmp_path / "best", progress=False)
    assert_same(load_file(tmp_path / "best/model.safetensors"), wanted)


def test_sources_may_differ_in_sharding_and_format(saves, wholes, tmp_path):
    save_file({name: tensor * 2 for name, tensor in wholes[0].items()}, tmp_path / "plain.safetensors")
    sources = [
        tmp_path / "plain.safetensors",
        saves / "two-ranks/global_step_10",
        saves / "strided/global_step_20/actor",
    ]
    run("export", "--weights=1,1,1", "--dtype=bf16", *sources, tmp_path / "out")
    expected = oracle.average_states([load_file(sources[0]), *wholes], dtype="bfloat16")
    assert_same(load_file(tmp_path / "out/model.safetensors"), expected)
    assert "model.layers.0" in run("check", "--json", saves / "hybrid", status=None).stdout


def test_a_merge_sees_whole_tensors(saves, wholes, tmp_path):
    sources = [saves / "fsdp1/global_step_10", saves / "by-hand/global_step_20"]
    run("export", "--method=ties", "--density=0.5", "--base", *sources, tmp_path / "out")
    for name, tensor in load_file(tmp_path / "out/model.safetensors").items():
        base, tuned = (state[name].numpy() for state in wholes)
        assert_same(tensor, oracle.round_once(merge("ties", [tuned], base, density=0.5), "f4"), name)


def test_a_step_means_its_actor_and_a_role_has_its_parents_step(verl, wholes, mount, refused):
    for step, other in ((10, 20), (20, 10)):
        shutil.copytree(verl / f"global_step_{other}/actor", verl / f"global_step_{step}/critic")
    assert shown(actors := mount("--weights=1,3", verl)) == FILES
    assert_same(load_file(actors / "model.safetensors"), oracle.average_states(wholes, [1, 3]))
    for sources in ([verl / "*/critic"], [verl / "global_step_20/critic", verl / "global_step_10/critic"]):
        critics = mount("--last=1", *sources)
        assert critics.steps() == [20]
        assert_same(load_file(critics / "model.safetensors"), wholes[0])
    shutil.rmtree(verl / "global_step_10/actor")
    refused(verl, says="global_step_10")


def test_what_lies_in_a_role_has_its_step_too(tmp_path, mount):
    """A shell sorts these as 10, 100, 9."""
    for step in (9, 10, 100):
        (folder := tmp_path / f"global_step_{step}/actor/huggingface").mkdir(parents=True)
        save_file({"w": torch.tensor([float(step)])}, folder / "model.safetensors")
    pattern = "global_step_*/actor/huggingface"
    for sources in ([tmp_path / pattern], sorted(map(str, tmp_path.glob(pattern)))):
        view = mount("--last=2", *sources)
        assert view.steps() == [10, 100]
        assert load_file(view / "model.safetensors")["w"] == 55


def test_assets_are_shown_at_the_top_and_whole_weights_are_not(verl, wholes, mount):
    actor = verl / "global_step_20/actor"
    (actor / "huggingface/templates").mkdir()
    for name in ("huggingface/templates/chat.jinja", "huggingface/model.safetensors.index.json", "notes.txt"):
        (actor / name).write_text(name)
    (actor / "config.json").write_text("stale")
    save_file({"stale": torch.ones(2)}, actor / "huggingface/model.safetensors")
    view = mount("--train-state=keep", verl)
    assert shown(view) == [*FILES, "notes.txt", "templates/chat.jinja"]
    assert (view / "config.json").read_bytes() == (actor / "huggingface/config.json").read_bytes()
    assert (view / "templates/chat.jinja").read_text() == "huggingface/templates/chat.jinja"
    assert_same(load_file(view / "model.safetensors"), oracle.average_states(wholes))


def test_follow_waits_for_the_last_rank(verl, wholes, mount, tmp_path):
    rank_file(verl, 3).rename(tmp_path / "late")
    view = mount("--follow", verl)

    def latest():
        return (view / "latest").read_text().strip()

    assert view.steps(latest()) == [10]
    (tmp_path / "late").rename(rank_file(verl, 3))
    assert wait_until(lambda: view.steps(latest()) == [10, 20], 20)
    assert_same(load_file(view / latest() / "model.safetensors"), oracle.average_states(wholes))


def test_a_save_past_the_tracker_is_left_out(verl, mount):
    (verl / "latest_checkpointed_iteration.txt").write_text("10")
    assert mount(verl).steps() == [10]


def test_files_are_placed_by_their_coordinates(verl, wholes, mount):
    files = read_tree(verl / "global_step_20/actor")
    for rank in range(4):
        rank_file(verl, rank).write_bytes(files[rank_file(verl, 3 - rank).name])
    assert_same(load_file(mount(verl / "global_step_20") / "model.safetensors"), wholes[1])


@pytest.mark.parametrize("rank", [0, 2, 3])
def test_a_missing_or_short_rank_is_named(verl, refused, rank):
    path = rank_file(verl, rank, 10)
    os.truncate(path, 2000)
    refused(verl, says=[path, "truncated"])
    path.unlink()
    refused(verl, says=f"{path} is missing")


@pytest.mark.parametrize(
    ("kind", "other", "rank", "says"),
    [
        ("fsdp2", "fsdp2", 2, "its place on the mesh gives it"),
        ("fsdp1", "fsdp1", 2, "leave a gap"),
        ("fsdp2", "hybrid", 3, "not of one save"),
        ("fsdp2", "fsdp1", 3, "not of one save"),
    ],
)
def test_a_rank_from_elsewhere_is_refused(saves, tmp_path, refused, kind, other, rank, says):
    copy = shutil.copytree(saves / kind, tmp_path / "run")
    shutil.copy(rank_file(saves / other, rank), rank_file(copy, 3))
    refused(copy / "global_step_20", says=[says, "global_step_20/actor", "model.embed_tokens.weight"])


def test_ranks_must_hold_the_same_names(verl, refused):
    edit(rank_file(verl, 1), lambda state: state.update(more=torch.ones(1)))
    refused(verl / "global_step_20", says=[rank_file(verl, 1), '"more"'])
    edit(rank_file(verl, 0), lambda state: state.update(more=torch.ones(1)))
    refused(verl / "global_step_20", says=[rank_file(verl, 2), '"more"'])


def test_a_plain_tensor_is_the_lowest_ranks(verl, mount):
    for rank in range(4):
        edit(rank_file(verl, rank), lambda state, rank=rank: state.update(mean=torch.tensor(rank + 1.0), extra=None))
    assert load_file(mount(verl / "global_step_20") / "model.safetensors")["mean"] == 1


def test_ranks_with_nothing_sharded_must_be_copies(tmp_path, mount, refused):
    def save(rank, weight):
        state = {"weight": torch.full((3, 2), weight), "running_mean": torch.full((3,), float(rank))}
        torch.save(state, tmp_path / f"model_world_size_3_rank_{rank}.pt")

    for rank in range(3):
        save(rank, 1.0)
    assert_same(
        load_file(mount(tmp_path) / "model.safetensors"), {"weight": torch.ones(3, 2), "running_mean": torch.zeros(3)}
    )
    save(2, 2.0)
    refused(tmp_path, says=["rank_0.pt", "rank_2.pt", '"weight"'])


def test_what_cannot_be_joined_is_refused(saves, verl, refused):
    refused(saves / "partial/global_step_10", says=["Partial", '"sum"', "rank_0.pt"])
    refused("--keep=*", rank_file(verl, 0), says=["one FSDP rank's part", "Name the folder"])
    (verl / "global_step_10/actor/lora_adapter").mkdir()
    refused(verl, says=["LoRA", "actor/lora_adapter"])
    shutil.copy(saves / "two-ranks/global_step_20/actor/model_world_size_2_rank_0.pt", verl / "global_step_20/actor")
    refused(verl / "global_step_20", says=["model_world_size_2_rank_0.pt", "not of one save"])
