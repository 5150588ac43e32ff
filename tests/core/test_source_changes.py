"""A safetensors source that changes under the mount gives EIO; one that goes away keeps working."""

import errno
import os
import shutil

import pytest
import torch

from checkpoints import load, random_state, random_states, write_file, write_run
from compare import assert_same, read_tree
from oracle import average_states

SHAPES = {"a": (500_000,), "b": (500_000,)}
STATES = random_states(3, torch.bfloat16, SHAPES)


@pytest.fixture
def folders(tmp_path):
    folders = write_run(tmp_path / "run", STATES)
    # Timestamps are coarse, so a change right after the save might not move them.
    for path in tmp_path.glob("run/*/*"):
        os.utime(path, (1e9, 1e9))
    return folders


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def grow_and_restore_the_time(path):
    os.truncate(path, path.stat().st_size + 1)
    os.utime(path, (1e9, 1e9))


def assert_eio(path):
    with pytest.raises(OSError) as raised:
        path.read_bytes()
    assert raised.value.errno == errno.EIO


@pytest.mark.parametrize("change", [overwrite, truncate, grow_and_restore_the_time])
def test_a_source_changed_in_place_gives_eio_and_a_log_line(folders, mount, change):
    view = mount(*folders)
    change(folders[1] / "model.safetensors")
    assert_eio(view / "model.safetensors")
    assert "checkpoint-200/model.safetensors" in view.errors()
    assert (view / "config.json").read_bytes() == (folders[2] / "config.json").read_bytes()


def test_a_copied_tensor_is_guarded_too(folders, mount):
    view = mount("--keep", "*", *folders)
    overwrite(folders[2] / "model.safetensors")
    assert_eio(view / "model.safetensors")


def test_a_rewrite_halfway_through_a_read_never_blends(folders, mount, tmp_path):
    before = (mount(*folders) / "model.safetensors").read_bytes()
    view = mount("--cache", "256K", *folders)
    with open(view / "model.safetensors", "rb", buffering=0) as file:
        assert file.read(4096) == before[:4096]
        other = write_file(tmp_path / "other.safetensors", random_state(9, torch.bfloat16, SHAPES))
        (folders[0] / "model.safetensors").write_bytes(other.read_bytes())
        failures = set()
        for offset in range(0, len(before), 65536):
            try:
                data = os.pread(file.fileno(), 65536, offset)
            except OSError as error:
                failures.add(error.errno)
            else:
                assert data and before.startswith(data, offset)
    assert failures == {errno.EIO}


def test_deleted_sources_go_on_working(folders, mount):
    (folders[2] / "README.md").write_text("side file")
    expected = read_tree(mount(*folders))
    view = mount(*folders)
    shutil.rmtree(folders[0].parent)
    assert_same(load(view), average_states(STATES))
    assert read_tree(view) == expected
    assert view.errors() == ""


def test_a_source_renamed_or_replaced_keeps_its_first_contents(folders, mount, tmp_path):
    view = mount(*folders)
    folders[0].rename(tmp_path / "moved")
    other = write_file(tmp_path / "other.safetensors", random_state(9, torch.bfloat16, SHAPES))
    other.replace(folders[1] / "model.safetensors")
    assert_same(load(view), average_states(STATES))


def test_sources_are_left_untouched(folders, mount):
    run = folders[0].parent
    before = read_tree(run)
    load(mount(run))
    assert read_tree(run) == before
    assert {path.stat().st_mtime for path in run.glob("*/*")} == {1e9}
