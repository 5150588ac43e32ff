"""Finding, ordering and selecting the checkpoints of a run."""

import os
import shutil

import pytest

import driver
from checkpoints import load, random_state, random_states, write_file, write_folder, write_json, write_run
from compare import assert_same, list_tree
from oracle import average_states

STEPS = [3, 6, 9, 12]
STATES = random_states(4)


@pytest.fixture
def run(tmp_path):
    write_run(tmp_path / "run", STATES, STEPS, shards=2)
    return tmp_path / "run"


def assert_averages(view, steps, weights=None):
    assert view.steps() == steps
    assert_same(load(view), average_states([STATES[STEPS.index(step)] for step in steps], weights))


def test_a_run_folder_a_glob_and_a_shell_expansion_agree(run, mount):
    for sources in ([run], [f"{run}/"], [run / "checkpoint-*"], sorted(run.iterdir())):
        assert_averages(mount(*sources), STEPS)


def test_relative_paths_outlive_the_working_folder(run, mount):
    assert_averages(mount("checkpoint-3", "./checkpoint-9/", cwd=run), [3, 9])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (["--last", "2"], [9, 12]),
        (["--last=2"], [9, 12]),
        (["-o", "last=2"], [9, 12]),
        (["--last", "1"], [12]),
        (["--last", "4"], STEPS),
        (["--steps", "3,12"], [3, 12]),
        (["--steps", "9_3_6"], [3, 6, 9]),
        (["--weights", "uniform"], STEPS),
    ],
)
def test_selection(run, mount, options, steps):
    assert_averages(mount(*options, run), steps)


def test_weights_go_with_the_selection_in_recipe_order(run, mount):
    assert_averages(mount("--last", 3, "--weights", "1,2,5", run), [6, 9, 12], [1, 2, 5])
    assert_averages(mount("-o", "last=2,weights=1_3", run), [9, 12], [1, 3])


def test_weights_with_sources_typed_out_of_order_print_the_right_command(run, refused):
    message = refused("--weights", "1,3", run / "checkpoint-12", run / "checkpoint-9", status=2)
    assert f"{run}/checkpoint-9 {run}/checkpoint-12" in message


def test_a_selection_that_cannot_be_met_is_refused(run, refused):
    refused("--last", 5, run, says=["5", "4"])
    refused("--steps", "3,77", run, says="77")


def test_sources_without_steps_stay_as_typed(tmp_path, mount):
    folders = [write_folder(tmp_path / name, state) for name, state in zip(["zebra-9", "apple-2", "mango-5"], STATES)]
    view = mount("--weights", "1,2,4", *folders)
    assert [source["path"] for source in view.recipe()["sources"]] == list(map(str, folders))
    assert_same(load(view), average_states(STATES[:3], [1, 2, 4]))


def test_discovered_names_come_in_natural_order(tmp_path, mount):
    for name, state in zip(["v2-a", "v10-a", "v10-b"], STATES):
        write_folder(tmp_path / name, state)
    assert_same(load(mount("--weights", "1,2,4", tmp_path / "v*")), average_states(STATES[:3], [1, 2, 4]))


@pytest.mark.parametrize(
    "pattern",
    ["checkpoint-{}", "epoch=1-step={}", "step-{}", "global_step{}", "iter_{:07}", "gs-{}", "epoch-{}", "model_{}"],
)
def test_steps_are_read_from_names(tmp_path, mount, pattern):
    for step, state in zip(STEPS, STATES):
        write_file(tmp_path / f"{pattern.format(step)}.safetensors", state)
    assert_averages(mount("--last", 3, tmp_path), [6, 9, 12])


def test_steps_are_read_from_trainer_state(tmp_path, mount):
    for name, step, state in zip("cab", STEPS, STATES):
        write_json(write_folder(tmp_path / name, state) / "trainer_state.json", {"global_step": step})
    assert_averages(mount(*sorted(tmp_path.iterdir())), [3, 6, 9])


def test_a_run_with_a_final_model_is_a_run_alone_and_a_model_among_others(run, tmp_path, mount):
    final, other = random_state(20), random_state(21)
    write_folder(run, final)
    assert_averages(mount(run), STEPS)
    view = mount(run, write_folder(tmp_path / "other", other))
    assert_same(load(view), average_states([final, other]))
    view = mount(tmp_path / "other", run)
    assert list_tree(view) == ["config.json", "model.safetensors"]


def test_the_same_path_twice_adds_its_weights(tmp_path, mount):
    first, second = (write_folder(tmp_path / name, state) for name, state in zip("ab", STATES))
    view = mount(first, first, second, second, second)
    assert_same(load(view), average_states(STATES[:2], [2, 3]))
    assert [source["weight"] for source in view.recipe()["sources"]] == [2, 3]
    assert view.stderr.count(str(first)) == 1


def test_a_short_shard_is_skipped_when_discovered_and_an_error_when_named(run, mount, refused):
    shard = run / "checkpoint-12/model-00002-of-00002.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    for source in (run, run / "checkpoint-*"):
        view = mount(source)
        assert_averages(view, [3, 6, 9])
        assert "checkpoint-12" in view.stderr
    refused(*run.iterdir(), says=shard.name)


def test_a_folder_without_the_trainer_state_of_its_siblings_is_unfinished(run, mount):
    for step in STEPS[:3]:
        write_json(run / f"checkpoint-{step}/trainer_state.json", {"global_step": step})
    (run / "checkpoint-15").mkdir()
    view = mount("--last", 2, run)
    assert_averages(view, [6, 9])
    assert "checkpoint-12" in view.stderr


def test_discovery_skips_what_is_not_a_step_of_the_run(run, mount):
    for step in STEPS:
        write_json(run / f"checkpoint-{step}/trainer_state.json", {"global_step": step})
    driver.run("export", "--train-state", "keep", "--last", 2, run, run / "checkpoint-99")
    copies = ["checkpoint-12-EMA", "checkpoint-12-averaged", "last", "best"]
    for name in copies:
        shutil.copytree(run / "checkpoint-12", run / name)
    write_json(run / "runs/events.json", {})
    view = mount(run / "*")
    assert_averages(view, STEPS)
    assert all(name in view.stderr for name in [*copies, "checkpoint-99"])
    assert_averages(mount(run), STEPS)


def test_sources_outside_the_selection_are_not_compared(run, mount, refused):
    write_folder(run / "checkpoint-1", random_state(0, shapes={"other": (2,)}))
    assert_averages(mount("--last", 2, run), [9, 12])
    refused(run, says="checkpoint-1")


def test_the_mount_point_may_lie_inside_the_run(run, mount):
    assert_averages(mount(run, at=run / "mnt"), STEPS)


def test_sources_that_match_nothing_are_an_error(tmp_path, refused):
    refused(tmp_path / "checkpoint-*", says="checkpoint-*")
    refused(tmp_path / "absent", says="absent")
    refused(tmp_path, says=tmp_path)


def test_a_shell_order_is_mended_where_the_sources_cannot_all_be_sorted(tmp_path, mount, refused):
    states = random_states(3)
    base, paths = write_folder(tmp_path / "base", states[0]), write_run(tmp_path / "run", states[1:], [5, 10])
    view = mount("-q", "--weights=ramp", base, *paths[::-1])
    assert (view.steps(), view.stderr) == ([None, 5, 10], "")
    assert_same(load(view), average_states(states, [1, 2, 3]))
    refused("--weights=1,2,4", base, *paths[::-1], status=2, says=f"{base} {paths[0]} {paths[1]}")


def test_misordered_weights_are_shown_in_recipe_order_too(tmp_path, refused):
    first, second, third = write_run(tmp_path, random_states(3))
    refused("--weights=3,1,2", third, first, second, status=2, says="they become: 1,2,3")


def test_a_model_in_the_hub_cache_is_its_main_revision(tmp_path, mount):
    states, models = random_states(3), [tmp_path / "models--org--a", tmp_path / "models--org--b"]
    for model, state, revision in zip(models, states, ["a" * 38 + "99", "b" * 38 + "11"]):
        write_folder(model / "snapshots" / revision, state)
        write_folder(model / "snapshots" / ("c" * 40), states[2])
        (model / "refs").mkdir()
        (model / "refs/main").write_text(revision)
    view = mount("--weights=1,3", *models)
    assert view.steps() == [None, None]
    assert_same(load(view), average_states(states[:2], [1, 3]))
