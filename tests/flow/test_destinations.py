"""What DEST's name implies, who may read the result, and what races and failures leave there."""

import fcntl
import json
import os
import subprocess

import pytest
import torch

from checkpoints import load, random_states, write_files, write_run, write_sparse
from compare import assert_same
from driver import AVGFS, run, wait_until
from isolation import needs_root, private_namespace
from oracle import average_states
from zarr_stores import read_group, write_groups

STATES = random_states(2)


@pytest.fixture
def files(tmp_path):
    return write_files(tmp_path / "run", STATES)


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("name", ["x.ggml", "X.ONNX", "x.h5", "x.tar.gz", "x.zarr.zip", "x.pkl"])
def test_the_name_of_a_file_that_avgfs_cannot_write_is_refused(files, tmp_path, name):
    assert name in run("export", *files, tmp_path / name, status=2).stderr
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("name", ["x.PT", "x.pth.tar"])
def test_other_spellings_of_a_torch_file(files, tmp_path, name):
    run("export", *files, tmp_path / name)
    assert_same(torch.load(tmp_path / name), average_states(STATES))


def test_zarr_is_implied_and_a_store_keeps_its_version(files, tmp_path):
    run("export", *files, tmp_path / "a.zarr")
    assert len(read_group(tmp_path / "a.zarr")) == len(STATES[0]) and (tmp_path / "a.zarr/zarr.json").exists()
    run("export", *write_groups(tmp_path / "stores", [{"w": torch.ones(3).numpy()}], 2), tmp_path / "b.zarr")
    assert (tmp_path / "b.zarr/.zgroup").exists()
    run("export", "--format=torch", *files, tmp_path / "c.zarr", status=2)


@pytest.mark.parametrize("closed, expected", [(0o644, 0o644), (0o640, 0o640), (0o600, 0o600), (0o604, 0o600)])
def test_a_result_is_no_more_readable_than_any_source(tmp_path, mount, closed, expected):
    first, second = write_run(tmp_path / "run", STATES)
    for path in [first, second, *tmp_path.glob("run/*/*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    (first / "model.safetensors").chmod(closed)
    run("export", first, second, tmp_path / "avg", umask=0o022)
    for result in (tmp_path / "avg", mount(first, second).path):
        assert [mode(result / name) for name in (".", "config.json", "model.safetensors")] == [0o755, 0o644, expected]


@needs_root
@pytest.mark.parametrize("how", ["another group", "closed folder"])
def test_sources_that_are_closed_in_other_ways(tmp_path, how):
    (folder,) = write_run(tmp_path / "run", STATES[:1])
    (folder / "model.safetensors").chmod(0o640)
    if how == "another group":
        os.chown(folder / "model.safetensors", -1, os.getegid() + 1)
    else:
        folder.chmod(0o700)
    run("export", folder, tmp_path / "avg.pt", umask=0o022)
    assert mode(tmp_path / "avg.pt") == 0o600


def test_a_private_destination_stays_private(files, tmp_path):
    (tmp_path / "avg").mkdir(mode=0o700)
    for _ in range(2):
        run("export", "--force", *files, tmp_path / "avg", umask=0o022)
        assert mode(tmp_path / "avg") == 0o700


@pytest.mark.parametrize("name", ["avg", "avg.safetensors"])
@pytest.mark.parametrize("force", [[], ["--force"]], ids=["new", "force"])
def test_racing_exports_publish_in_turn_even_after_one_was_killed_at_it(files, tmp_path, name, force):
    turn = tmp_path / f".{name}.avgfs-tmp-turn"
    turn.mkdir()
    with open(turn / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        racers = [subprocess.Popen([AVGFS, "export", "-q", *force, file, tmp_path / name]) for file in files]
        is_waiting = wait_until(lambda: len(list(tmp_path.glob(".*-tmp-*/*/lock"))) == 2)
        assert is_waiting and not (tmp_path / name).exists()
    statuses = [racer.wait(30) for racer in racers]
    (source,) = json.loads((tmp_path / f"{name}.recipe.json").read_text())["sources"]
    winner = list(map(str, files)).index(source["path"])
    assert statuses == [int(not force and racer != winner) for racer in range(2)]
    assert_same(load(tmp_path / "avg" if name == "avg" else tmp_path), STATES[winner])
    assert sorted(os.listdir(tmp_path)) == [name, f"{name}.recipe.json", "run"]


@pytest.mark.parametrize("part", [[], ["--part=0/2"]])
def test_a_failure_leaves_neither_shares_nor_the_folders_on_the_way(files, tmp_path, part):
    run("export", *part, *files, tmp_path / "a/b/avg", wrapper=["prlimit", "--fsize=100"], status=1)
    assert os.listdir(tmp_path) == ["run"]


@needs_root
def test_room_is_checked_first_and_counts_what_is_already_written():
    with private_namespace() as system:
        for name, count in (("fits", 5 << 20), ("large", 7 << 20)):
            write_sparse(system.folder / f"{name}.safetensors", {"w": count})
        disk = system.make_tmpfs("disk", size="12m")
        for part in ([], ["--part=0/4"]):
            message = system.run("avgfs", "export", *part, "large.safetensors", disk / "new/avg", status=1).stderr
            assert "needs 14.0 MiB" in message and "12.0 MiB free" in message
            assert system.run("ls", "-A", disk).stdout == ""
        for part in ("0/2", "1/2"):
            system.run("avgfs", "export", "--part", part, "fits.safetensors", disk / "avg")
        assert system.run("ls", "-A", disk).stdout.split() == ["avg", "avg.recipe.json"]
