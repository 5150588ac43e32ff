"""A stand-in for network storage, which delays, counts and can hang. slow_storage.c is its filesystem."""

import contextlib
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import driver

SWITCH_BYTES = 4096


class Operation(NamedTuple):
    name: str  # stat, open, read, list or xattr
    size: int
    under_way: int  # when it began, itself included
    path: str  # from the top, without a leading slash


@functools.cache
def build_folder():
    """Holds the program, and is removed when Python exits."""
    folder = tempfile.TemporaryDirectory(prefix="slow-storage-")
    source = driver.REPOSITORY / "src"
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True).split()
    files = [Path(__file__).with_suffix(".c"), source / "front/fuse/channel.c"]
    command = ["cc", "-D_GNU_SOURCE", f"-I{source}", "-pthread", "-o", f"{folder.name}/slow_storage", *files, *flags]
    subprocess.run(command, check=True)
    return folder


class SlowStorage(contextlib.ExitStack):
    """Shows `folder` at `path`, with each operation taking `ms`. Changes to `folder` come as from another machine.

    With `cache_seconds` the kernel trusts attributes and absent names for that long, as an NFS client does.
    """

    def __init__(self, folder, ms=0, cache_seconds=0, allow_other=False):
        super().__init__()
        home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="slow-storage-", dir="/tmp")))
        home.chmod(0o755)
        self.path, self._switch = home / "far", home / "switch"
        self.path.mkdir()
        self._switch.write_bytes(bytes(SWITCH_BYTES))
        words = [Path(folder).absolute(), self.path, round(ms * 1000), cache_seconds, self._switch]
        command = [f"{build_folder().name}/slow_storage", *map(str, words), *["allow_other"] * allow_other]
        with open(home / "log", "ab") as log:
            self._server = subprocess.Popen(command, stdout=log)
        self._log = self.enter_context(open(home / "log", "rb"))
        self._unread = b""
        self.callback(self._stop)
        assert driver.wait_until(lambda: driver.is_mounted(self.path)), "the slow storage did not start"

    def _stop(self):
        driver.detach(self.path)
        self._server.kill()
        self._server.wait()

    def operations(self):
        """Those that began since the last call."""
        *lines, self._unread = (self._unread + self._log.read()).split(b"\n")
        rows = (os.fsdecode(line).split("\t", 3) for line in lines)
        return [Operation(name, int(size), int(under_way), path[1:]) for name, size, under_way, path in rows]

    @contextlib.contextmanager
    def hanging(self, path):
        """Operations on that file or folder, named from the top, do not return until the block ends."""
        with open(self._switch, "r+b", buffering=0) as switch:
            os.pwrite(switch.fileno(), os.fsencode(path) + b"\0", 1)
            os.pwrite(switch.fileno(), b"/", 0)
            try:
                yield
            finally:
                os.pwrite(switch.fileno(), b"\0", 0)
