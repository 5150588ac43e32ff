"""A mount beside a running job."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from checkpoints import load, random_states, write_file, write_folder, write_json, write_run
from compare import assert_same
from driver import wait_until
from hf_models import TOKENS, from_pretrained, tiny_model
from oracle import average_states

STATES = random_states(6)


def latest(view):
    return (view / "latest").read_text().strip()


def await_window(view, steps):
    assert wait_until(lambda: latest(view) and view.steps(latest(view)) == steps, 15), view.errors()
    return Path(latest(view))


def held_files(view):
    return "\n".join(view.open_files())


def test_latest_is_empty_until_the_window_fills_and_old_views_stand(tmp_path, mount):
    view = mount("--follow", "--last=2", "--weights=1,3", tmp_path)
    assert os.listdir(view) == ["latest"] and latest(view) == ""
    write_run(tmp_path, STATES[:1])
    assert wait_until((view / "@last:1").exists) and latest(view) == ""
    write_run(tmp_path, STATES[1:2], [200])
    first = await_window(view, [100, 200])
    assert first.parent == view.path
    write_run(tmp_path, STATES[2:3], [300])
    shutil.rmtree(tmp_path / "checkpoint-100")
    assert_same(load(await_window(view, [200, 300])), average_states(STATES[1:3], [1, 3]))
    assert_same(load(first), average_states(STATES[:2], [1, 3]))
    assert view.steps("@last:1") == [100]


def test_unfinished_saves_never_appear(tmp_path, mount):
    write_json(write_run(tmp_path, STATES[:1])[0] / "trainer_state.json", {"global_step": 100})
    view = mount("--follow", tmp_path)
    assert view.steps(latest(view)) == [100]
    stateless, short, renamed_later = (
        write_folder(tmp_path / name, state)
        for name, state in zip(["checkpoint-200", "checkpoint-300", "tmp-checkpoint-400"], STATES[1:])
    )
    whole = (short / "model.safetensors").read_bytes()
    (short / "model.safetensors").write_bytes(whole[:-4])
    for folder, step in [(short, 300), (renamed_later, 400), (write_run(tmp_path, STATES[4:5], [500])[0], 500)]:
        write_json(folder / "trainer_state.json", {"global_step": step})
    assert wait_until(lambda: "checkpoint-300" in view.errors()) and view.steps(latest(view)) == [100]
    write_json(stateless / "trainer_state.json", {"global_step": 200})
    (short / "model.safetensors").write_bytes(whole)
    renamed_later.rename(tmp_path / "checkpoint-400")
    assert_same(load(await_window(view, [100, 200, 300, 400, 500])), average_states(STATES[:5]))


def test_rotated_sources_are_let_go_once_no_view_needs_them(tmp_path, mount):
    old = [write_file(tmp_path / f"step-{n}.safetensors", STATES[n]) for n in (1, 2)]
    view = mount("--follow", "--last=2", "--view-idle=1", tmp_path / "step-*")
    with open(view / "@steps:1/averaged.safetensors", "rb"):
        for n in (3, 4):
            write_file(tmp_path / f"step-{n}.safetensors", STATES[n])
        for path in old:
            path.unlink()
        await_window(view, [3, 4])
        assert wait_until(lambda: str(old[1]) not in held_files(view))
        assert str(old[0]) in held_files(view)
    assert wait_until(lambda: str(old[0]) not in held_files(view))


def test_a_window_too_long_to_list_in_a_name(tmp_path, mount):
    steps = [1_000_000 + n for n in range(41)]
    write_run(tmp_path, STATES[:1] * 41, steps)
    view = mount("--follow", "--last=40", tmp_path)
    assert view.steps(latest(view)) == steps[1:]


def test_a_window_that_cannot_be_averaged_is_logged_and_the_last_good_one_stays(tmp_path, mount):
    write_run(tmp_path, STATES[:2])
    view = mount("--follow", "--last=2", tmp_path)
    write_run(tmp_path, [{name: tensor[:1] for name, tensor in STATES[2].items()}], [300])
    assert wait_until(lambda: "more rows in some sources" in view.errors())
    assert view.steps(latest(view)) == [100, 200]


@pytest.mark.unsanitized
def test_every_load_beside_a_real_trainer_is_the_average_of_its_recipe(tmp_path, mount):
    view = mount("--follow", "--last=2", tmp_path)
    saved, loads, failures, done = {}, [], [], threading.Event()

    def read():
        try:
            while not done.wait(0.05):
                if path := latest(view):
                    loads.append((tuple(view.steps(path)), load(path)))
        except Exception as failure:
            failures.append(failure)

    class Witness(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            step = state.global_step
            weights = load_file(tmp_path / f"checkpoint-{step}/model.safetensors")
            saved[step] = {name: tensor.clone() for name, tensor in weights.items()}
            time.sleep(1.2)

    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=6, save_steps=1, save_total_limit=4, use_cpu=True, report_to=[], disable_tqdm=True
    )
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        transformers.Trainer(tiny_model(0), arguments, train_dataset=dataset, callbacks=[Witness()]).train()
        final = await_window(view, [5, 6])
    finally:
        done.set()
        for reader in readers:
            reader.join()
    assert not failures and not (tmp_path / "checkpoint-1").exists()
    windows = {steps: average_states([saved[step] for step in steps]) for steps in dict(loads)}
    assert len(windows) >= 2
    for steps, state in loads:
        assert_same(state, windows[steps])
    assert_same(from_pretrained(final).state_dict(), average_states([saved[5], saved[6]]))


def aged(*paths):
    """Old enough to be trusted at the first look."""
    for path in paths:
        for each in (path, *path.rglob("*")):
            os.utime(each, (time.time() - 60,) * 2)


def test_a_step_that_is_saved_again_in_place_gets_a_new_path(tmp_path, mount):
    aged(*write_run(tmp_path, STATES[:3]))
    view = mount("--follow", "--last=2", tmp_path)
    first = latest(view)
    other = write_file(tmp_path / ".other", STATES[3])
    (tmp_path / "checkpoint-300/model.safetensors").write_bytes(other.read_bytes())
    assert wait_until(lambda: latest(view) != first), view.errors()
    assert_same(load(latest(view)), average_states([STATES[1], STATES[3]]))


def test_a_deletion_never_moves_latest_back(tmp_path, mount):
    paths = write_run(tmp_path, STATES[:3])
    aged(*paths)
    view = mount("--follow", "--last=2", tmp_path)
    shutil.rmtree(paths[2])
    probes = (f"@last:1@weights:{n}" for n in range(1, 100))
    assert wait_until(lambda: time.sleep(0.3) or view.steps(next(probes)) == [200])
    time.sleep(0.2)
    assert_same(load(latest(view)), average_states(STATES[1:3]))
    write_run(tmp_path, STATES[3:4], [250])
    await_window(view, [200, 250])


def test_latest_is_what_a_plain_mount_selects_where_steps_repeat(tmp_path, mount):
    aged(*write_run(tmp_path / "a", STATES[:2]), *write_run(tmp_path / "b", STATES[2:4]))
    view = mount("--follow", "--last=3", tmp_path / "a", tmp_path / "b")
    assert_same(load(latest(view)), average_states(STATES[1:4]))


def test_an_idle_run_costs_the_same_however_long_it_is(tmp_path, mount, slow_storage):
    aged(*write_run(tmp_path, STATES[:1] * 40, shards=2))
    far = slow_storage(tmp_path)
    assert mount("--follow", "--last=2", far.path).steps("@last:1") == [4000]
    far.operations()
    seen = []
    assert wait_until(lambda: seen.extend(far.operations()) or sum(each.name == "list" for each in seen) >= 3)
    inside = [each for each in seen if each.path.startswith("checkpoint-")]
    assert {each.path.split("/")[0] for each in inside} <= {"checkpoint-3900", "checkpoint-4000"}
    assert {each.name for each in inside} == {"stat"}


def test_a_run_may_start_later_and_one_that_keeps_too_few_is_reported(tmp_path, mount):
    view = mount("--follow", "--last=2", tmp_path / "run")
    assert "does not exist yet" in view.stderr
    (first,) = write_run(tmp_path / "run", STATES[:1])
    assert wait_until((view / "@last:1").exists) and "last 2" not in view.errors()
    write_run(tmp_path / "run", STATES[1:2], [200])
    shutil.rmtree(first)
    assert wait_until(lambda: "last 2 needs" in view.errors()) and latest(view) == ""
