"""Sources with more files than the process may hold open, and sources that others hold."""

import errno
import fcntl
import os
import shutil
import signal
from pathlib import Path

import pytest

import driver
from checkpoints import load, random_states, write_files, write_run
from compare import assert_same, read_tree
from every_format import FORMATS, STATES, checked_tree
from every_format import write_run as write_format
from isolation import with_descriptors_in_use
from oracle import average_states

LIMIT = 64
CAPPED = {"wrapper": ["prlimit", f"--nofile={LIMIT}"]}
MANY = random_states(3, shapes={f"w{n}": (5,) for n in range(40)})


@pytest.fixture
def folders(tmp_path):
    return write_run(tmp_path / "run", MANY, shards=40)


def open_files(view):
    return [os.readlink(link) for link in Path(f"/proc/{view.pid}/fd").iterdir()]


def a_shard_that_is_not_held(view, folders):
    return next(path for folder in folders for path in folder.glob("*-of-*") if str(path) not in open_files(view))


def test_more_files_than_descriptors_leave_half_of_them_free(folders, mount):
    view = mount(*folders, **CAPPED)
    assert_same(load(view), average_states(MANY))
    assert LIMIT // 4 < len(open_files(view)) <= LIMIT // 2 + 4


def test_more_sources_than_descriptors(tmp_path, slow_storage):
    states = random_states(LIMIT + 10)
    write_files(tmp_path / "run", states)
    driver.run("export", slow_storage(tmp_path / "run").path, tmp_path / "out", **CAPPED)
    assert_same(load(tmp_path / "out"), average_states(states))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_read_with_nothing_held(tmp_path, name):
    run = write_format(tmp_path / "run", name, "small")
    driver.run("export", run, tmp_path / "out", wrapper=with_descriptors_in_use(LIMIT // 2, LIMIT))
    checked_tree(tmp_path / "out", name, STATES["small"])


def replace_with_a_twin(path):
    """The same size and time, and other bytes."""
    twin = path.with_name("twin")
    twin.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    shutil.copystat(path, twin)
    twin.replace(path)


def touch(path):
    os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize("change", [os.unlink, replace_with_a_twin, touch])
def test_a_file_that_is_not_held_must_prove_to_be_the_same(folders, mount, change):
    view = mount(*folders, **CAPPED)
    victim = a_shard_that_is_not_held(view, folders)
    change(victim)
    with pytest.raises(OSError) as raised:
        (view / victim.name).read_bytes()
    assert raised.value.errno == errno.EIO and str(victim) in view.errors()


@pytest.mark.parametrize("link", ["file", "folder"])
def test_force_spares_a_linked_source_that_is_not_held(tmp_path, folders, link):
    out, linked = tmp_path / "out", tmp_path / "linked"
    driver.run("export", *folders, out)
    before = read_tree(out)
    if link == "file":
        shutil.copytree(out, linked)
        last = max(linked.glob("*-of-*"))
        last.unlink()
        last.symlink_to(out / last.name)
    else:
        shutil.copytree(folders[0], linked)
        (tmp_path / "between").mkdir()
        (linked / "extra").symlink_to(tmp_path / "between")
        (tmp_path / "between/notes.json").symlink_to(out / "config.json")
    result = driver.run("export", "--force", *folders, linked, out, status=1, **CAPPED)
    assert "is a source, or holds one" in result.stderr and read_tree(out) == before


def test_a_source_under_a_lease_is_waited_for(tmp_path):
    states = random_states(2)
    files = write_files(tmp_path, states)
    with open(files[0], "r+b") as held:
        before = signal.signal(signal.SIGIO, lambda *_: fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_UNLCK))
        try:
            fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            driver.run("export", *files, tmp_path / "out")
        finally:
            signal.signal(signal.SIGIO, before)
    assert_same(load(tmp_path / "out"), average_states(states))
