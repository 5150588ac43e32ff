"""Mounts that an automounter starts, and mounts whose daemon is killed."""

import json
import os
import signal
import subprocess

import pytest

from checkpoints import random_states, write_run
from driver import wait_until
from isolation import needs_root, private_namespace

pytestmark = needs_root
NOTE_GROUP = """
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
int mount(const char *source, const char *point, const char *type, unsigned long flags, const void *data) {
    FILE *note = fopen(getenv("NOTE"), "w");
    fprintf(note, "%d", getpgrp());
    fclose(note);
    return syscall(SYS_mount, source, point, type, flags, data);
}
"""


@pytest.mark.unsanitized
def test_the_daemon_mounts_in_its_callers_process_group_and_then_leaves_it(tmp_path, mount):
    """autofs makes any other group wait for the mount that it is trying to make."""
    shim, note = tmp_path / "shim.so", tmp_path / "group"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=NOTE_GROUP, text=True, check=True)
    view = mount(*write_run(tmp_path / "run", random_states(2)), wrapper=["env", f"LD_PRELOAD={shim}", f"NOTE={note}"])
    assert int(note.read_text()) == os.getpgrp()
    assert os.getsid(view.pid) == view.pid


@pytest.mark.parametrize("nobody", [True, False], ids=["user", "root"])
def test_auto_unmount_clears_up_after_sigkill_for_any_user(nobody):
    with private_namespace() as system:
        write_run(system.folder / "run", random_states(2))
        system.run("chmod", "-R", "a+rX", "run")
        system.set_fuse_device("666")
        system.run("avgfs", "-o", "auto_unmount", "run", "mnt", nobody=nobody)
        pid = json.loads(system.run("cat", "mnt/.avgfs/stats.json", nobody=nobody).stdout)["pid"]
        os.kill(pid, signal.SIGKILL)
        assert wait_until(lambda: not system.mounts())
