"""What the view of a Hugging Face folder shows and hides."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import (
    CONFIG,
    INDEX,
    load,
    random_state,
    random_states,
    write_file,
    write_folder,
    write_json,
    write_run,
)
from compare import assert_same, list_tree, read_tree
from oracle import average_states


def write_tokenizer(folder, words):
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(words)}, "unk_token": words[0]}
    return write_json(folder / "tokenizer.json", {"version": "1.0", "added_tokens": [], "model": model})


@pytest.mark.parametrize("template", [0, 1, 2])
def test_sharding_follows_the_template(tmp_path, mount, template):
    states = random_states(3)
    folders = [write_folder(tmp_path / f"checkpoint-{n}", states[n - 1], shards=n) for n in (1, 2, 3)]
    view = mount("--template", template, *folders)
    assert list_tree(view) == list_tree(folders[template])
    for path in folders[template].glob("*.safetensors"):
        assert load_file(view / path.name).keys() == load_file(path).keys()
    assert_same(load(view), average_states(states))


def test_side_files_come_from_the_template(tmp_path, mount):
    folders = write_run(tmp_path, random_states(2))
    for folder in folders:
        (folder / "README.md").write_text(folder.name)
        (folder / "empty.txt").touch()
        (folder / "figure.png").write_bytes(os.urandom(1_500_001))
        write_json(folder / "1_Pooling/config.json", {"from": folder.name})
    for template, folder in enumerate(folders):
        shown, stored = read_tree(mount("--template", template, *folders)), read_tree(folder)
        assert shown.pop("model.safetensors") != stored.pop("model.safetensors")
        assert shown == stored


def test_no_unaveraged_weights_are_visible(tmp_path, mount):
    states = random_states(2)
    folders = write_run(tmp_path, states)
    others = [
        "model.onnx",
        "onnx/model.onnx",
        "model.gguf",
        "tf_model.h5",
        "flax_model.msgpack",
        ".git/HEAD",
        ".cache/x",
    ]
    for folder, state in zip(folders, states):
        for name in [*others, "original/consolidated.00.pth"]:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(b"weights")
        torch.save(state, folder / "pytorch_model.bin")
        torch.save(state, folder / "original/consolidated.00.pth")
        write_file(folder / "model.fp16.safetensors", {name: tensor.half() for name, tensor in state.items()})
        write_folder(folder / "checkpoint-1", state)
    view = mount(*folders)
    assert list_tree(view) == ["config.json", "model.safetensors"]
    assert not (view / "pytorch_model.bin").exists()
    assert "pytorch_model.bin" in view.stderr
    assert_same(load(view), average_states(states))


def test_a_stale_shard_is_ignored(tmp_path, mount):
    states = random_states(2)
    folders = write_run(tmp_path, states, shards=2)
    expected = list_tree(folders[1])
    write_file(folders[1] / "model-00003-of-00003.safetensors", random_state(9))
    view = mount(*folders)
    assert list_tree(view) == expected
    assert_same(load(view), average_states(states))


def test_models_in_subfolders_pair_by_path(tmp_path, mount):
    unets, encoders = random_states(2), random_states(2, torch.float16, {"embed.weight": (9,), "norm.bias": (2,)})
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder, unet, encoder in zip(folders, unets, encoders):
        write_json(folder / "model_index.json", {"_class_name": "Pipeline"})
        write_json(folder / "scheduler/scheduler_config.json", {"steps": 10})
        write_json(folder / "unet/config.json", CONFIG)
        write_file(folder / "unet/diffusion_pytorch_model.safetensors", unet)
        write_folder(folder / "text_encoder", encoder, shards=2)
    view = mount(*folders)
    assert list_tree(view) == list_tree(folders[1])
    assert_same(load(view / "unet"), average_states(unets))
    assert_same(load(view / "text_encoder"), average_states(encoders))

    view = mount("--keep", "text_encoder/*", *folders)
    assert_same(load(view / "unet"), average_states(unets))
    assert_same(load(view / "text_encoder"), encoders[1])
    assert "averaged" in view.fates()["unet/norm.bias"][3]


def test_a_model_at_the_top_and_one_beneath_are_both_averaged(tmp_path, mount):
    bodies, heads = random_states(2), random_states(2, shapes={"linear.weight": (3, 3)})
    folders = write_run(tmp_path, bodies)
    for folder, head in zip(folders, heads):
        write_folder(folder / "2_Dense", head)
    view = mount(*folders)
    assert_same(load(view), average_states(bodies))
    assert_same(load(view / "2_Dense"), average_states(heads))


def test_links_are_followed_as_in_the_hub_cache(tmp_path, mount):
    states = random_states(2)
    (tmp_path / "blobs").mkdir()
    snapshots = [write_folder(tmp_path / "snapshots" / name, state, shards=2) for name, state in zip("ab", states)]
    for number, path in enumerate(sorted(tmp_path.glob("snapshots/*/*"))):
        path.rename(tmp_path / f"blobs/{number:040x}")
        path.symlink_to(f"../../blobs/{number:040x}")
    (tmp_path / "main").symlink_to(snapshots[1])
    view = mount(snapshots[0], tmp_path / "main")
    assert list_tree(view) == list_tree(snapshots[1])
    assert not any(path.is_symlink() for path in view.path.iterdir())
    assert_same(load(view), average_states(states))


def test_a_link_that_loops_is_not_followed_for_ever(tmp_path, mount):
    states = random_states(2)
    folders = write_run(tmp_path, states)
    (folders[1] / "again").symlink_to(".")
    view = mount(*folders)
    assert list_tree(view) == ["config.json", "model.safetensors"]
    assert_same(load(view), average_states(states))


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_dtype_edits_the_config_and_nothing_else_in_it(tmp_path, mount, key):
    config = CONFIG | {key: "bfloat16", "scale": 1.0, "eps": 0.30000000000000004, "big": 10**15, "note": "bfloat16"}
    folders = write_run(tmp_path, random_states(2, torch.bfloat16), config=config, shards=2)
    view = mount("--dtype", "float32", *folders)
    assert (view / "config.json").read_text() == json.dumps(config | {key: "float32"}, indent=2)
    assert json.loads((view / INDEX).read_text())["metadata"]["total_size"] == sum(
        t.nbytes for t in load(view).values()
    )


def test_a_config_may_hold_infinity_and_nan(tmp_path, mount):
    config = CONFIG | {"limit": [0.0, float("inf"), float("-inf")], "unset": float("nan"), "dtype": "float32"}
    folders = write_run(tmp_path, random_states(2), config=config)
    assert (mount(*folders) / "config.json").read_bytes() == (folders[1] / "config.json").read_bytes()
    edited = (mount("--dtype", "float16", *folders) / "config.json").read_text()
    assert edited == json.dumps(config | {"dtype": "float16"}, indent=2)


def test_differing_vocabularies_are_refused_unless_assets_supplies_one(tmp_path, mount, refused):
    folders = write_run(tmp_path / "run", random_states(2))
    write_tokenizer(folders[0], "abcd")
    write_tokenizer(folders[1], "abdc")
    refused(*folders, says=[folders[0].name, folders[1].name, "tokenizer.json", "--assets"])
    chosen = write_tokenizer(tmp_path / "assets", "wxyz")
    assert (mount("--assets", chosen.parent, *folders) / "tokenizer.json").read_bytes() == chosen.read_bytes()


@pytest.mark.parametrize("name", ["vocab.json", "vocab.txt", "tokenizer.model"])
def test_other_vocabulary_files_are_compared_too(tmp_path, refused, name):
    folders = write_run(tmp_path, random_states(2))
    write_json(folders[0] / name, {"a": 0, "b": 1})
    write_json(folders[1] / name, {"a": 1, "b": 0})
    refused(*folders, says=name)


def test_one_vocabulary_saved_with_other_settings_is_accepted(tmp_path, mount):
    folders = write_run(tmp_path, random_states(2))
    tokenizer = json.loads(write_tokenizer(folders[0], "abcd").read_text())
    (folders[1] / "tokenizer.json").write_text(json.dumps(tokenizer | {"truncation": {"max_length": 8}}))
    assert (mount(*folders) / "tokenizer.json").read_bytes() == (folders[1] / "tokenizer.json").read_bytes()


def test_assets_add_their_files_but_not_their_weights(tmp_path, mount):
    states = random_states(2)
    folders = write_run(tmp_path / "run", states)
    base = write_folder(tmp_path / "base", random_state(9), shards=2)
    (base / "merges.txt").write_text("a b\n")
    generation = write_json(tmp_path / "generation_config.json", {"top_k": 3})
    view = mount("--assets", base, "--assets", generation, *folders)
    assert list_tree(view) == ["config.json", "generation_config.json", "merges.txt", "model.safetensors"]
    assert (view / "merges.txt").read_text() == "a b\n"
    assert_same(load(view), average_states(states))


def test_missing_assets_are_refused(tmp_path, refused):
    refused("--assets", tmp_path / "absent", *write_run(tmp_path, random_states(2)), says="absent")
