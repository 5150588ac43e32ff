"""Saved recipes, and the shares of an export, belong to the bytes that they were made from."""

import json
import os
import shutil

import pytest
import torch

import every_format
from checkpoints import load, random_states, write_file, write_files, write_json, write_run
from compare import assert_same
from driver import run
from oracle import average_states
from zarr_stores import write_group

STATES = random_states(3)
LONG_AGO = (1_700_000_000, 1_700_000_000)


def save_recipe(path, *args):
    path.write_text(run("plan", "--json", *args).stdout)
    return path


def swap(path, content):
    """As rsync -a leaves it: another file, with the same time."""
    status, new = path.stat(), path.with_name("new")
    new.write_bytes(content)
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    new.rename(path)


@pytest.mark.parametrize("name", ["safetensors", "torch", "nemo", "zarr2", "dcp", "pipeline", "zero"])
def test_a_copy_passes_in_silence_and_other_weights_are_refused(tmp_path, name):
    folder = every_format.write_run(tmp_path / "run", name, "small")
    recipe = save_recipe(tmp_path / "recipe.json", folder)
    shutil.copytree(folder.rename(tmp_path / "old"), folder, copy_function=shutil.copyfile)
    assert "warning" not in run("plan", recipe).stderr

    shutil.rmtree(folder)
    folder.mkdir()
    for step, position in enumerate([0, 2, 2], 1):
        every_format.FORMATS[name].save(folder, every_format.STATES["small"][position], step)
    second = json.loads(recipe.read_text())["sources"][1]["path"]
    message = run("plan", recipe, status=1).stderr
    assert second in message and "have changed" in message and '"fingerprint"' in message


def test_every_shard_of_a_large_source_is_sampled(tmp_path):
    states = random_states(2, shapes={f"w{n}": (20_000,) for n in range(40)})
    first, second = write_run(tmp_path / "run", states, shards=40)
    recipe = save_recipe(tmp_path / "recipe.json", first)
    for name in ("model-00001-of-00040.safetensors", "model-00023-of-00040.safetensors"):
        original = (first / name).read_bytes()
        swap(first / name, (second / name).read_bytes())
        run("plan", recipe, status=1)
        swap(first / name, original)
    run("plan", recipe)


def test_a_config_counts_but_notes_and_optimiser_state_do_not(tmp_path):
    (folder,) = write_run(tmp_path / "run", STATES[:1])
    torch.save({"state": {}}, folder / "optimizer.pt")
    recipe = save_recipe(tmp_path / "recipe.json", folder)
    (folder / "optimizer.pt").unlink()
    write_json(folder / "scores.json", {"loss": 1})
    run("plan", recipe)
    swap(folder / "config.json", (folder / "config.json").read_bytes().replace(b"toy", b"boy"))
    run("plan", recipe, status=1)


def test_edited_assets_refuse_a_recipe_and_a_finished_export(tmp_path):
    files, notes = write_files(tmp_path / "run", STATES), write_json(tmp_path / "notes.json", [1])
    run("export", "--part=0/1", "--assets", notes, *files, tmp_path / "avg")
    swap(notes, notes.read_bytes().replace(b"1", b"2"))
    assert "assets have changed" in run("plan", tmp_path / "avg.recipe.json", status=1).stderr
    run("plan", "--assets", notes, tmp_path / "avg.recipe.json")
    assert "--force" in run("export", "--part=0/1", "--assets", notes, *files, tmp_path / "avg", status=1).stderr


def test_shares_notice_an_edit_that_the_samples_miss(tmp_path):
    weights = torch.zeros(2 << 20)
    source = write_file(tmp_path / "a.safetensors", {"w": weights})
    recipe = save_recipe(tmp_path / "recipe.json", source)
    run("export", "--part=0/2", source, tmp_path / "avg")
    weights[30_000] = 1
    os.utime(write_file(source, {"w": weights}), LONG_AGO)
    run("plan", recipe)
    assert "since changed" in run("export", "--part=1/2", source, tmp_path / "avg").stderr
    run("export", "--part=0/2", source, tmp_path / "avg")
    assert_same(load(tmp_path / "avg"), {"w": weights})


@pytest.mark.parametrize("version, chunk", [(2, "w/30"), (3, "w/c/30")])
@pytest.mark.parametrize("change", [os.unlink, lambda path: os.utime(path, LONG_AGO)], ids=["deleted", "swapped"])
def test_a_finished_export_notices_any_chunk(tmp_path, version, chunk, change):
    store = write_group(tmp_path / "store", {"w": torch.ones(32).numpy()}, version, chunk=1)
    command = ["export", "--part=0/1", store, tmp_path / "avg"]
    run(*command)
    assert "Already complete" in run(*command).stderr
    change(store / chunk)
    assert "--force" in run(*command, status=1).stderr


def test_the_recipe_of_a_mount_never_vouches_for_bytes_written_since(tmp_path, mount):
    files = write_files(tmp_path / "run", STATES)
    view = mount(*files)
    files[0].write_bytes(files[1].read_bytes())
    assert files[0].name in run("plan", view / ".avgfs/recipe.json", status=1).stderr


def test_an_export_is_made_again_from_its_own_recipe_after_its_sources_were_copied(tmp_path):
    files = write_files(tmp_path / "run", STATES)
    run("export", *files, tmp_path / "avg")
    shutil.rmtree(tmp_path / "avg")
    os.utime(files[0], LONG_AGO)
    run("export", tmp_path / "avg.recipe.json", tmp_path / "avg")
    assert_same(load(tmp_path / "avg"), average_states(STATES))
