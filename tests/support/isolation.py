"""A private mount namespace, for tests that need their own /dev/fuse, a small disk or another user."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import driver

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="a private mount namespace needs root")
NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


def with_descriptors_in_use(count, limit):
    """A wrapper for a command that is to start with that many descriptors open."""
    script = f'for n in {{3..{count - 1}}}; do eval "exec $n</dev/null"; done; exec "$@"'
    return ["prlimit", f"--nofile={limit}", "bash", "-c", script, "bash"]


class Namespace:
    """`folder` is open to every user, and holds a copy of avgfs that comes first in PATH."""

    def __init__(self, pid, folder):
        self.folder = folder
        self.enter = ["nsenter", "--mount", "--root", f"--target={pid}", "env", f"--chdir={folder}"]

    def run(self, *command, status=0, nobody=False, text=True):
        __tracebackhide__ = True
        words = [*self.enter, *(AS_NOBODY if nobody else []), *map(str, command)]
        environment = {**os.environ, "PATH": f"{self.folder}/bin:{os.environ['PATH']}", "LC_ALL": "C"}
        environment["TMPDIR"] = str(self.folder / "tmp")
        result = subprocess.run(words, capture_output=True, text=text, env=environment, timeout=30)
        assert status in (None, result.returncode), f"{command} exited {result.returncode}:\n{result.stderr}"
        return result

    def mounts(self):
        """The source, mount point and options of each avgfs mount."""
        rows = (line.split() for line in self.run("cat", "/proc/self/mounts").stdout.splitlines())
        return [(row[0], row[1], row[3].split(",")) for row in rows if row[2] == "fuse.avgfs"]

    def detach_all(self):
        for _, point, _ in self.mounts():
            self.run("umount", "--lazy", "--no-canonicalize", "--no-mtab", point, status=None)

    def make_tmpfs(self, name, size="1m"):
        (self.folder / name).mkdir()
        self.run("mount", "--no-mtab", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", self.folder / name)
        return self.folder / name

    def install(self):
        """mount(8) looks for avgfs in the system's folders alone."""
        self.run("mount", "--no-mtab", "--bind", self.folder / "bin", "/usr/local/sbin")

    def set_fuse_device(self, mode):
        node = self.make_tmpfs("devices") / "fuse"
        self.run("mknod", "-m", mode, node, "c", 10, 229)
        self.run("mount", "--no-mtab", "--bind", node, "/dev/fuse")


@contextlib.contextmanager
def private_namespace():
    command = ["unshare", "--mount", "--propagation=private", "sh", "-c", "echo; exec cat"]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as name,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        assert holder.stdout.readline(), "cannot make a mount namespace"
        folder = Path(name).resolve()
        for path in (folder, folder / "tmp", folder / "bin"):
            path.mkdir(exist_ok=True)
            path.chmod(0o755 if path.name == "bin" else 0o1777)
        shutil.copy(driver.AVGFS, folder / "bin/avgfs")
        namespace = Namespace(holder.pid, folder)
        # Inherited copies would keep the daemons of other tests alive.
        namespace.detach_all()
        try:
            yield namespace
        finally:
            namespace.detach_all()
