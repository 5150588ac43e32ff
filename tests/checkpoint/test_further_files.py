"""Files beside a model's own: further weights are averaged, copies and stale hashes hidden, and the rest passes."""

import hashlib
import io
import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from checkpoints import CONFIG, load, random_state, random_states, write_file, write_json, write_run
from compare import assert_same, list_tree
from driver import run
from hf_models import from_pretrained, tiny_model
from nemo_archives import WEIGHTS, read_nemo, write_nemo
from oracle import average_states

PLAIN = ["config.json", "model.safetensors"]
HEAD = {"summary.weight": (1, 6), "summary.bias": (1,)}


def put(path, content):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)


def get(path):
    return (load_file if path.suffix == ".safetensors" else torch.load)(path)


def run_with_heads(folder, name):
    models, heads = random_states(2), [random_state(seed, shapes=HEAD) for seed in (5, 6)]
    folders = write_run(folder, models)
    for checkpoint, head in zip(folders, heads):
        put(checkpoint / name, head)
    return folders, average_states(models), average_states(heads)


@pytest.mark.parametrize(
    "name", ["value_head.safetensors", "mm_projector.bin", "heads/reward.pth", "model.pt", "pytorch_model.bin"]
)
def test_further_weights_are_averaged_under_their_own_name(tmp_path, mount, name):
    _, model, head = run_with_heads(tmp_path, name)
    view = mount("-q", tmp_path)
    assert (list_tree(view), view.stderr) == (sorted([*PLAIN, name]), "")
    assert_same(load_file(view / "model.safetensors"), model)
    assert_same(get(view / name), head)
    assert set(view.fates()) >= {*model, *(f"{name}/{key}" for key in head)}


def test_further_weights_keep_their_format_when_the_model_is_converted(tmp_path, mount):
    _, model, head = run_with_heads(tmp_path, "value_head.safetensors")
    view = mount(tmp_path)
    assert_same(torch.load(view / "@format:torch/pytorch_model.bin"), model)
    for options in ("@format:torch", "@shard-size:10", "@bare"):
        assert_same(load_file(view / options / "value_head.safetensors"), head)


def test_one_file_has_no_room_for_further_weights_unless_they_are_dropped(tmp_path):
    _, model, _ = run_with_heads(tmp_path / "run", "mm_projector.bin")
    out = tmp_path / "out.safetensors"
    assert "--drop 'mm_projector.bin/*'" in run("export", tmp_path / "run", out, status=1).stderr
    run("export", "--drop", "mm_projector.bin/*", tmp_path / "run", out)
    assert_same(load_file(out), model)


@pytest.mark.parametrize("lacking", [0, 1])
def test_further_weights_that_one_source_lacks_are_refused(tmp_path, mount, refused, lacking):
    folders, model, _ = run_with_heads(tmp_path, "mm_projector.bin")
    (folders[lacking] / "mm_projector.bin").unlink()
    refused(*folders, says="mm_projector.bin")
    view = mount("--drop", "mm_projector.bin/*", *folders)
    assert list_tree(view) == PLAIN
    assert_same(load(view), model)


def test_damaged_further_weights_are_refused(tmp_path, refused):
    folders, _, _ = run_with_heads(tmp_path, "mm_projector.bin")
    for folder in folders:
        os.truncate(folder / "mm_projector.bin", 300)
    refused(*folders, says="mm_projector.bin")


COPIES = {
    "renamed": lambda state: {f"tensor{n}": tensor for n, tensor in enumerate(state.values())},
    "cast": lambda state: {name: tensor.bfloat16() for name, tensor in state.items()},
    "wrapped": lambda state: {"state_dict": state, "ema": {name: tensor / 2 for name, tensor in state.items()}},
    "quantised": lambda state: {"norm.bias": state["norm.bias"], "qweight": torch.zeros(999, dtype=torch.int32)},
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_under_any_name_is_hidden(tmp_path, mount, kind):
    states = random_states(2)
    folders = write_run(tmp_path, states)
    torch.save(COPIES[kind](states[1]), folders[1] / "release-v2.ckpt")
    view = mount(*folders)
    assert list_tree(view) == PLAIN
    assert_same(load(view), average_states(states))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_what_loaders_pass_over_is_hidden_even_if_it_is_stale_or_unreadable(tmp_path, mount):
    folders = write_run(tmp_path, random_states(2))
    torch.save(random_state(9), folders[1] / "pytorch_model.bin")
    put(folders[1] / "original/consolidated.01.pth", random_state(9, shapes=HEAD))
    (folders[1] / "model.fp16.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), folders[1] / "traced.pt")
    assert list_tree(mount(*folders)) == PLAIN


@pytest.mark.parametrize(("name", "changed"), [("teacher.safetensors", ["norm.bias"]), ("model_1.safetensors", [])])
def test_a_second_model_of_the_same_architecture_is_no_copy(tmp_path, mount, name, changed):
    states = random_states(2)
    seconds = [state | {key: state[key] + 1 for key in changed} for state in states]
    for folder, second in zip(write_run(tmp_path, states), seconds):
        write_file(folder / name, second)
    assert_same(load_file(mount(tmp_path) / name), average_states(seconds))


def test_files_that_hold_no_weights_pass_through(tmp_path, mount):
    folders = write_run(tmp_path, random_states(2))
    for step, folder in enumerate(folders):
        torch.save({"labels": ["a", "b"], "step": step}, folder / "args.pt")
        (folder / "counter.ckpt").write_text(str(step))
    view = mount(*folders)
    for name in ("args.pt", "counter.ckpt"):
        assert (view / name).read_bytes() == (folders[1] / name).read_bytes()


def test_the_artifacts_of_a_nemo_pair_through_their_hashes(tmp_path, mount):
    models, heads = random_states(2), [random_state(seed, shapes=HEAD) for seed in (5, 6)]
    names = [f"{digit * 32}_speaker.pt" for digit in "ab"]
    paths = [write_nemo(tmp_path / f"{n}.nemo", {WEIGHTS: models[n], names[n]: heads[n]}) for n in range(2)]
    view = mount("-q", *paths)
    shown = read_nemo(view / "averaged.nemo")
    assert_same(dict(shown[WEIGHTS]), average_states(models))
    assert_same(torch.load(io.BytesIO(shown[names[1]])), average_states(heads))
    assert view.stderr == ""


@pytest.mark.parametrize("name", ["integrity.json", "SHA256SUMS", "model.safetensors.sha256", "files.json"])
def test_hashes_of_the_templates_weights_are_hidden(tmp_path, mount, name):
    folders = write_run(tmp_path, random_states(2))
    for folder in folders:
        digest = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
        write_json(folder / name, {"model.safetensors": digest})
        write_json(folder / "data.json", {"train.parquet": digest})
    assert list_tree(mount(*folders)) == sorted([*PLAIN, "data.json"])


def test_a_files_hash_of_itself_is_dropped_and_that_of_its_base_is_not(tmp_path, mount):
    true = {"format": "pt", "ss_sd_model_hash": "1a2b", "modelspec.title": 'The "toy"'}
    for n, state in enumerate(random_states(2)):
        stale = {"modelspec.hash_sha256": f"0x{n}", "sshs_model_hash": str(n), "sshs_legacy_hash": str(n)}
        save_file(state, tmp_path / f"step-{n}.safetensors", true | stale)
    with safe_open(mount(tmp_path) / "averaged.safetensors", "pt") as file:
        assert file.metadata() == true


def test_a_config_may_name_the_weight_file(tmp_path, mount):
    tuned = [tiny_model(seed).state_dict() for seed in range(2)]
    for n, state in enumerate(tuned):
        folder = tmp_path / f"checkpoint-{n}"
        tiny_model(9).save_pretrained(folder)
        save_file(state, folder / "tuned.safetensors")
        config = json.loads((folder / "config.json").read_text())
        write_json(folder / "config.json", config | {"transformers_weights": "tuned.safetensors"})
    view = mount(tmp_path)
    assert not (view / "model.safetensors").exists()
    for options in ("", "@shard-size:4K", "@format:torch"):
        assert_same(from_pretrained(view / options).state_dict(), average_states(tuned))


def test_a_config_that_names_an_absent_file_is_refused(tmp_path, refused):
    folders = write_run(tmp_path, random_states(2), config=CONFIG | {"transformers_weights": "gone.safetensors"})
    write_file(folders[1] / "other.safetensors", random_state(9))
    refused(*folders, says="gone.safetensors")
