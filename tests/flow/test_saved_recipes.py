"""The .avgfs folder, saved recipes, and the agreement of mount, plan and export."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import driver
from checkpoints import load, random_states, write_files, write_json, write_run
from compare import assert_same, list_tree, read_tree
from oracle import average_states

OPTION_SETS = [
    [],
    ["--last", "2", "--weights", "0.1,0.30000000000000004"],
    ["--weights", "1e-300,0,-7", "--no-normalize", "--dtype", "float64", "--template", "0"],
    ["--keep", "embed.*", "--keep", "norm.*", "--drop", "*.1.*", "--ints", "sum", "--dtype", "bf16"],
    ["--steps", "100,300", "--shard-size", "1K", "--missing", "present", "--cache", "1M", "--threads", "3"],
]
STATES = [state | {"count": torch.tensor(position)} for position, state in enumerate(random_states(3))]


@pytest.fixture
def run(tmp_path):
    write_run(tmp_path / "run", STATES, shards=2)
    return tmp_path / "run"


@pytest.fixture
def saved(run, tmp_path):
    return write_json(
        tmp_path / "saved.json", json.loads(driver.run("plan", "--json", "--weights", "1,2,4", run).stdout)
    )


def test_the_inspection_folder_is_reached_but_not_listed(run, mount):
    view = mount(run)
    assert ".avgfs" not in os.listdir(view)
    assert {"recipe.json", "tensors.tsv", "stats.json", "errors.log"} <= set(os.listdir(view / ".avgfs"))
    assert view.errors() == ""


def test_recipe_lists_final_sources_and_leaves_out_selection(run, mount):
    options = ["--last", 2, "--weights", "0.1,0.2", "--dtype", "float16", "--cache", "8M", "--threads", 2]
    recipe = mount(*options, "run", cwd=run.parent).recipe()
    assert recipe["avgfs"] == 2
    assert [(source["path"], source["step"], source["weight"]) for source in recipe["sources"]] == [
        (str(run / "checkpoint-200"), 200, 0.1),
        (str(run / "checkpoint-300"), 300, 0.2),
    ]
    assert all(source["fingerprint"] for source in recipe["sources"])
    assert recipe["divisor"] == 0.1 + 0.2
    assert recipe["options"]["dtype"] == "float16"
    assert not recipe["options"].keys() & {"last", "weights", "cache", "threads"}


def test_tensors_tsv_and_plan_give_each_fate(run, mount):
    options = ["--keep", "embed.*", "--drop", "norm.*", run]
    view = mount(*options)
    fates, plan = view.fates(), driver.run("plan", *options).stdout.splitlines()
    expected = {"layers.0.weight": "averaged", "embed.weight": "copied", "count": "copied", "norm.bias": "dropped"}
    for name, fate in expected.items():
        assert fates[name][3].startswith(fate)
        assert any(name in line and fate in line for line in plan)
    dtype, shape, file = fates["layers.0.weight"][:3]
    assert (dtype, json.loads(shape), file) == ("float32", [33, 7], "model-00002-of-00002.safetensors")


def test_stats_are_live_and_can_be_copied(run, mount, tmp_path):
    view = mount(run)
    before = view.stats()
    counters = {"source_bytes_read", "computed_bytes", "cache_hits", "cache_misses", "cache_evictions", "cache_bytes"}
    assert counters <= before.keys()
    assert Path(f"/proc/{before['pid']}/exe").resolve() == driver.AVGFS.resolve()
    assert before["computed_bytes"] == 0
    floats = sum(tensor.nbytes for tensor in load(view).values() if tensor.is_floating_point())
    after = json.loads(Path(shutil.copyfile(view / ".avgfs/stats.json", tmp_path / "stats.json")).read_text())
    assert after["computed_bytes"] >= floats
    assert after["source_bytes_read"] - before["source_bytes_read"] >= 3 * floats


def test_the_table_shows_sources_weights_and_the_path_to_load(run, mount):
    view = mount("--weights", "1,2,5", run)
    lines = view.stderr.splitlines()
    for step, weight in [(100, "0.125"), (200, "0.25"), (300, "0.625")]:
        assert any(f"checkpoint-{step}" in line and weight in line for line in lines)
    assert str(view) in view.stderr
    assert mount("-q", run).stderr == ""


@pytest.mark.parametrize("options", OPTION_SETS)
def test_a_saved_recipe_reproduces_the_view(run, tmp_path, mount, options):
    view = mount(*options, run)
    saved = shutil.copyfile(view / ".avgfs/recipe.json", tmp_path / "recipe.json")
    assert json.loads(driver.run("plan", "--json", *options, run).stdout) == view.recipe()
    write_run(run, random_states(1), [400])
    again = mount(saved)
    assert read_tree(again) == read_tree(view)
    assert again.recipe() == view.recipe()


@pytest.mark.parametrize("options", OPTION_SETS)
def test_export_equals_the_mount(run, tmp_path, mount, options):
    view = mount(*options, run)
    driver.run("export", *options, run, tmp_path / "out")
    assert read_tree(tmp_path / "out") == read_tree(view)
    assert read_tree(mount(tmp_path / "out.recipe.json")) == read_tree(view)


def test_export_to_a_file_equals_the_mount(tmp_path, mount):
    files = write_files(tmp_path / "run", random_states(3, torch.bfloat16, {"a": (3_000_001,), "b": (7,)}))
    driver.run("export", *files, tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == (mount(*files) / "averaged.safetensors").read_bytes()


def test_command_line_options_override_a_recipe(saved, mount):
    assert_same(load(mount("--dtype", "float16", saved)), average_states(STATES, [1, 2, 4], dtype="float16"))
    assert_same(load(mount("--weights", "3,2,1", saved)), average_states(STATES, [3, 2, 1]))
    assert_same(load(mount("--last", 2, saved)), average_states(STATES[1:]))


def test_the_listed_order_is_final(saved, mount):
    recipe = json.loads(saved.read_text())
    recipe["sources"].reverse()
    assert_same(load(mount(write_json(saved, recipe))), average_states(STATES[::-1], [4, 2, 1]))


def test_a_changed_time_warns_where_a_recipe_has_no_samples(run, saved, mount):
    recipe = json.loads(saved.read_text()) | {"avgfs": 1}
    for path in run.glob("*/*"):
        os.utime(path, (5, 5))
    for source in recipe["sources"]:
        source["fingerprint"] = source["fingerprint"].split(":")[0] + "@5.000000000"
    quiet = mount(write_json(saved, recipe)).stderr
    os.utime(run / "checkpoint-200/model-00001-of-00002.safetensors", (4e9, 4e9))
    view = mount(saved)
    assert "warning" not in quiet.lower()
    assert any("warning" in line.lower() and "checkpoint-200" in line for line in view.stderr.splitlines())
    assert_same(load(view), average_states(STATES, [1, 2, 4]))


def test_a_changed_size_refuses(run, saved, refused):
    write_run(
        run,
        [{name: tensor.double() if tensor.dim() else tensor for name, tensor in STATES[1].items()}],
        [200],
        shards=2,
    )
    refused(saved, says="checkpoint-200")


def test_a_source_that_is_gone_refuses(run, saved, refused):
    shutil.rmtree(run / "checkpoint-100")
    refused(saved, says="checkpoint-100")


def test_a_later_recipe_version_refuses(saved, refused):
    refused(write_json(saved, json.loads(saved.read_text()) | {"avgfs": 3}), says=[saved.name, "version"])


def test_a_recipe_of_version_1_still_opens(tmp_path, mount):
    """The sample was written by avgfs 0.1.0, and must never be edited."""
    states = [
        {
            "w": torch.tensor([1.0, 2]) * n,
            "kept": torch.tensor([n / 2]),
            "gone": torch.ones(1),
            "count": torch.tensor(n),
        }
        for n in (1, 2, 4)
    ]
    for path in write_files(tmp_path, states):
        os.utime(path, (1_700_000_000, 1_700_000_000))
    sample = (Path(__file__).parent / "samples/recipe-v1.json").read_text()
    (tmp_path / "recipe.json").write_text(sample.replace("/data/run", str(tmp_path)))
    view = mount(tmp_path / "recipe.json")
    assert "warning" not in view.stderr.lower()
    assert list_tree(view) == ["soup.safetensors"]
    expected = {"w": torch.tensor([2.75, 5.5]).half(), "kept": torch.tensor([0.5]).half(), "count": torch.tensor(7)}
    assert_same(load(view), expected)


def test_a_pattern_that_matched_nothing_in_version_1_still_opens_and_can_be_saved_again(run, tmp_path, mount, refused):
    recipe = {"sources": [{"path": str(run)}], "options": {"keep": ["absent"], "drop": ["*.inv_freq"]}}
    refused(write_json(tmp_path / "new.json", recipe), says="match nothing")
    view = mount(write_json(tmp_path / "old.json", recipe | {"avgfs": 1}))
    for shown in (view, mount(view / ".avgfs/recipe.json")):
        assert_same(load(shown), average_states(STATES))


def test_a_source_given_twice_is_reproduced_with_integers_too(tmp_path, mount):
    first, second = write_files(tmp_path, [{"w": torch.tensor([1.0 * n]), "n": torch.tensor(n)} for n in (1, 4)])
    view = mount("--ints=sum", first, first, second)
    for shown in (view, mount(view / ".avgfs/recipe.json")):
        assert_same(load(shown), {"w": torch.tensor([2.0]), "n": torch.tensor(5)})
