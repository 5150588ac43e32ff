"""What an administrator meets: other users, fstab, a missing device, a full disk."""

import json
import os
import signal

import pytest
import safetensors.torch

from checkpoints import random_states, write_run
from compare import assert_same
from driver import has_exited, run, wait_until
from isolation import needs_root, private_namespace
from oracle import average_states

pytestmark = needs_root
STATES = random_states(3, shapes={"w": (100, 1000)})


@pytest.fixture
def system():
    with private_namespace() as namespace:
        write_run(namespace.folder / "run", STATES)
        namespace.run("chmod", "-R", "a+rX", "run")
        yield namespace


def load(system, folder, **options):
    return safetensors.torch.load(system.run("cat", f"{folder}/model.safetensors", text=False, **options).stdout)


def is_denied(system, path):
    return "Permission denied" in system.run("cat", path, nobody=True, status=1).stderr


def test_an_ordinary_user_mounts_and_unmounts(system):
    system.set_fuse_device("666")
    system.run("avgfs", "run", "mnt", nobody=True)
    assert_same(load(system, "mnt", nobody=True), average_states(STATES))
    script = 'exec 3<mnt/config.json; avgfs unmount "$PWD/mnt" 3<&-; exit $?'
    assert "(sh) has a file open" in system.run("sh", "-c", script, nobody=True, status=1).stderr
    system.run("avgfs", "unmount", "mnt", nobody=True)
    assert not system.mounts()
    system.run("avgfs", "exec", "run", "--", "cp", "-r", "{}", "copy", nobody=True)
    assert_same(load(system, "copy"), average_states(STATES))
    assert not system.mounts() and not list((system.folder / "tmp").iterdir())


@pytest.mark.parametrize("name", ["TERM", "KILL"])
def test_an_ordinary_users_daemon_is_signalled(system, name):
    system.set_fuse_device("666")
    system.run("avgfs", "run", "mnt", nobody=True)
    pid = json.loads(system.run("cat", "mnt/.avgfs/stats.json", nobody=True).stdout)["pid"]
    os.kill(pid, signal.Signals["SIG" + name])
    assert wait_until(lambda: has_exited(pid))
    if name == "KILL":
        assert "dead mount" in system.run("avgfs", "run", "mnt", nobody=True, status=3).stderr
        system.run("avgfs", "unmount", "mnt", nobody=True)
    assert not system.mounts()


def test_a_user_cannot_unmount_anothers_mount(system):
    system.run("avgfs", "run", "mnt")
    assert "cannot unmount" in system.run("avgfs", "unmount", "mnt", nobody=True, status=1).stderr
    assert len(system.mounts()) == 1


def test_a_fuse_device_that_the_user_may_not_open(system):
    system.set_fuse_device("600")
    assert "chmod 666 /dev/fuse" in system.run("avgfs", "run", "mnt", nobody=True, status=3).stderr


def test_without_a_fuse_device_mount_gives_the_remedy_and_export_works(system):
    system.run("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", "/dev")
    system.run("mknod", "-m", "666", "/dev/null", "c", 1, 3)
    for command in (["run", "mnt"], ["-f", "run", "mnt"], ["exec", "--via=fuse", "run", "--", "true"]):
        message = system.run("avgfs", *command, status=3).stderr
        assert "--device /dev/fuse" in message and "avgfs export" in message
    assert not (system.folder / "mnt").exists() and not list((system.folder / "tmp").iterdir())
    system.run("avgfs", "export", "run", "avg")
    assert_same(load(system, "avg"), average_states(STATES))


def test_other_users_are_kept_out_by_default(system):
    system.run("avgfs", "run", "mnt")
    assert is_denied(system, "mnt/config.json")


def test_allow_other_shares_what_the_sources_share(system):
    assert "warning" not in system.run("avgfs", "-o", "allow_other", "run", "mnt").stderr
    assert_same(load(system, "mnt", nobody=True), average_states(STATES))
    assert_same(load(system, "mnt/@last:2", nobody=True), average_states(STATES[1:]))


@pytest.mark.parametrize("closed", ["run/checkpoint-200/model.safetensors", "run/checkpoint-200", "run"])
def test_allow_other_shares_nothing_that_the_sources_deny(system, closed):
    system.run("chmod", "go=", closed)
    assert "other users cannot read" in system.run("avgfs", "-o", "allow_other", "run", "mnt").stderr
    for view in ("mnt", "mnt/@last:2"):
        for name in ("model.safetensors", ".avgfs/tensors/w.npy", ".avgfs/tensors/w.txt", ".avgfs/tensors.tsv"):
            system.run("cat", f"{view}/{name}", text=False)
            assert is_denied(system, f"{view}/{name}")


def test_allow_other_keeps_a_private_side_file_private(system):
    system.run("sh", "-c", "umask 077; echo secret >run/checkpoint-300/notes.txt")
    system.run("avgfs", "-o", "allow_other", "run", "mnt")
    assert system.run("cat", "mnt/notes.txt").stdout == "secret\n" and is_denied(system, "mnt/notes.txt")


def test_mount_with_a_type(system):
    system.install()
    (system.folder / "mnt").mkdir()
    system.run("mount", "--no-mtab", "-t", "fuse.avgfs", "-o", "last=2,weights=1,3", system.folder / "run", "mnt")
    assert_same(load(system, "mnt"), average_states(STATES[1:], [1, 3]))
    assert "unmount it" in system.run("avgfs", "run", "mnt", "-o", "ro,remount", status=2).stderr
    system.run("umount", "--no-mtab", "mnt")
    assert not system.mounts()


def test_fstab_lines_for_a_run_and_a_recipe(system):
    system.install()
    top = system.folder
    (top / "recipe.json").write_text(run("plan", "--json", "--weights", "ramp", top / "run").stdout)
    (top / "fstab").write_text(
        f"{top}/run {top}/a fuse.avgfs defaults,last=2,allow_other,nofail,_netdev,relatime,x-systemd.automount 0 0\n"
        f"{top}/recipe.json {top}/b fuse.avgfs ro,user,comment=average 0 0\n"
    )
    system.run("mkdir", "a", "b")
    for _ in range(2):
        system.run("mount", "--no-mtab", "--all", "--fstab", top / "fstab")
    assert [(source, point) for source, point, _ in system.mounts()] == [
        (f"{top}/run", f"{top}/a"),
        (f"{top}/recipe.json", f"{top}/b"),
    ]
    assert_same(load(system, "a", nobody=True), average_states(STATES[1:]))
    assert_same(load(system, "b"), average_states(STATES, [1, 2, 3]))


def test_unmount_refuses_another_filesystem(system):
    disk = system.make_tmpfs("disk")
    assert "tmpfs" in system.run("avgfs", "unmount", "--lazy", disk, status=1).stderr
    system.run("mountpoint", disk)


def test_a_full_disk_leaves_nothing(system):
    disk = system.make_tmpfs("disk", size="64k")
    for name in ("avg", "avg.pt"):
        assert "No space left" in system.run("avgfs", "export", "run", disk / name, status=1).stderr
        assert system.run("ls", "-A", disk).stdout == ""
    assert "mount point" in system.run("avgfs", "export", "run", disk, status=1).stderr
