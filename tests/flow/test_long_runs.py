"""A window costs what is in it, however long the run is."""

import shutil
import subprocess

import pytest

from checkpoints import load
from driver import wait_until
from run_folders import OPTIMISER, marked, put


def trainer_run(folder, count, pattern="checkpoint-{}"):
    paths = [folder / pattern.format(step) for step in range(1, count + 1)]
    for step, path in enumerate(paths, 1):
        put(path / "model.safetensors", marked(step))
        put(path / "config.json", {"model_type": "toy"})
        put(path / "optimizer.pt", OPTIMISER)
        put(path / "trainer_state.json", {"global_step": step, "log_history": [{"step": step, "loss": 1 / step}]})
    return paths


def held(view, folder):
    return {link.removeprefix(f"{folder}/") for link in view.open_files() if link.startswith(f"{folder}/")}


def mark(view):
    return load(view)["w"][0]


@pytest.mark.parametrize(("pattern", "glob"), [("checkpoint-{}", ""), ("checkpoint-{}", "*"), ("{:06}", "")])
def test_only_the_window_is_looked_into(tmp_path, mount, slow_storage, pattern, glob):
    paths = trainer_run(tmp_path, 12, pattern)
    far = slow_storage(tmp_path)
    assert mark(mount("--last=2", far.path / glob)) == 11.5
    touched = {operation.path.split("/")[0] for operation in far.operations()}
    assert touched & {path.name for path in paths} == {path.name for path in paths[-2:]}


def test_the_window_is_opened_in_parallel(tmp_path, mount, slow_storage):
    for step in range(8):
        put(tmp_path / f"step-{step}.safetensors", marked(step))
    far = slow_storage(tmp_path, ms=20)
    mount(far.path)
    assert max(operation.under_way for operation in far.operations()) >= 4


def test_only_what_a_view_shows_or_averages_is_held(tmp_path, mount):
    for path in trainer_run(tmp_path, 5):
        put(path / "pytorch_model.bin", marked(0))
        put(path / "adam.pt", OPTIMISER)
    view = mount("--last=2", "--view-idle=1", tmp_path)
    window = held(view, tmp_path)
    assert {name.split("/")[0] for name in window} == {"checkpoint-4", "checkpoint-5"}
    assert not any(name.endswith((".pt", ".bin")) for name in window)
    assert (view / "@steps:1").exists() and "checkpoint-1/model.safetensors" in held(view, tmp_path)
    assert wait_until(lambda: held(view, tmp_path) == window)


def test_training_state_that_is_shown_outlives_its_deletion(tmp_path, mount):
    paths = trainer_run(tmp_path, 2)
    state = (paths[1] / "optimizer.pt").read_bytes()
    view = mount("--train-state=keep", tmp_path)
    shutil.rmtree(paths[1])
    assert (view / "optimizer.pt").read_bytes() == state


def test_a_deletion_never_shifts_a_window(tmp_path, mount):
    paths = trainer_run(tmp_path, 6)
    view = mount("--steps=3,4", tmp_path)
    for path in paths[3], paths[5]:
        shutil.rmtree(path)
    assert mark(view / "@max-step:5@last:2") == 4.5
    assert mark(view / "@max-step:5@best:2@metric:loss:min") == 4.5
    for name in ("@last:1", "@best:1@metric:loss:min", "@every:2@pick:0"):
        assert not (view / name).exists() and "checkpoint-6" in view.errors().split(name)[1]


def test_a_checkpoint_that_hangs_as_it_is_opened_holds_up_no_other_view(tmp_path, mount, slow_storage):
    trainer_run(tmp_path, 3)
    far = slow_storage(tmp_path)
    view = mount("--last=1", far.path)
    with far.hanging("checkpoint-1/model.safetensors"):
        stuck = subprocess.Popen(["test", "-d", view / "@steps:1"])
        assert wait_until(lambda: any(each.path == "checkpoint-1/model.safetensors" for each in far.operations()))
        subprocess.run(["test", "-d", view / "@steps:2"], check=True, timeout=10)
        assert stuck.poll() is None
    assert stuck.wait(10) == 0
