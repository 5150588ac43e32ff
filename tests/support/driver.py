"""Runs the avgfs under test: $AVGFS, or build/avgfs."""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

SUPPORT = Path(__file__).resolve().parent
REPOSITORY = SUPPORT.parents[1]
AVGFS = Path(os.environ.get("AVGFS", REPOSITORY / "build/avgfs")).absolute()
SANITIZED = bool(os.environ.get("AVGFS_SANITIZED"))

# A reader stuck in a hung mount cannot be interrupted, and one that dies of SIGBUS cleans up nothing.
# So a separate process unmounts: when told to, when its parent is gone, or after killing an overdue daemon.
WATCHDOG = 'timeout "$1" head -n 1 >/dev/null || kill -KILL "$2"; fusermount3 -uzq "$3"'


def run(*args, status=0, wrapper=(), timeout=60, **options):
    """Runs avgfs and checks its exit status, unless status is None. Other options go to subprocess.run."""
    __tracebackhide__ = True
    command = [str(word) for word in (*wrapper, AVGFS, *args)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout, **options)
    assert status in (None, result.returncode), f"{command} exited {result.returncode}:\n{result.stderr}"
    return result


def is_mounted(path):
    """Asks the mount table, so that it also answers for a dead mount."""
    escaped = os.path.abspath(path).replace("\\", r"\134").replace(" ", r"\040")
    return any(line.split(" ")[1] == escaped for line in Path("/proc/self/mounts").read_text().splitlines())


def detach(path):
    subprocess.run(["fusermount3", "-uzq", path], check=False)


def wait_until(condition, seconds=10):
    """Polls until condition() holds, and says whether it did."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def has_exited(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True


def run_zarr2(code, *args):
    """Runs Python code in a process where `import zarr` gives zarr-python 2, and returns its output."""
    environment = {**os.environ, "PYTHONPATH": f"{sys.prefix}/zarr2:{SUPPORT}"}
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


class Mount:
    """A live mount, usable as a path and as a context manager. `stderr` holds the table that avgfs printed."""

    def __init__(self, *args, at, lifetime=180, **options):
        self.path = Path(at).absolute()
        try:
            self.stderr = run(*args, self.path, **options).stderr
            self.pid = self.stats()["pid"]
        except BaseException:
            detach(self.path)
            raise
        command = ["sh", "-c", WATCHDOG, "watchdog", str(lifetime), str(self.pid), self.path]
        self._watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def __truediv__(self, name):
        return self.path / name

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.unmount()

    def _inspect(self, name, view=""):
        return (self.path / view / ".avgfs" / name).read_text()

    def stats(self):
        return json.loads(self._inspect("stats.json"))

    def errors(self):
        return self._inspect("errors.log")

    def recipe(self, view=""):
        return json.loads(self._inspect("recipe.json", view))

    def steps(self, view=""):
        return [source["step"] for source in self.recipe(view)["sources"]]

    def fates(self, view=""):
        """Maps the first field of each line of tensors.tsv to the others: dtype, shape, file, fate and so on."""
        rows = (line.split("\t") for line in self._inspect("tensors.tsv", view).splitlines())
        return {name: rest for name, *rest in rows}

    def memory(self, field="RssAnon"):
        """A field of the daemon's /proc status, in bytes."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field + ":"))

    def open_files(self):
        """What the daemon's descriptors lead to."""
        links = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            try:
                links.append(os.readlink(link))
            except FileNotFoundError:
                continue
        return links

    def unmount(self):
        """Detaches lazily, so tensors that still map the view stay readable."""
        if self._watchdog.returncode is not None:
            return
        self._watchdog.communicate(b"\n")
        # Leaks are reported only as the daemon exits, and a mapping in a reference cycle would put that off.
        if SANITIZED and not wait_until(lambda: has_exited(self.pid), 0.3):
            gc.collect()
            wait_until(lambda: has_exited(self.pid), 2)
