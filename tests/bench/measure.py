"""Turns, medians and targets.

A job is a function of a Turn that returns what it loaded. Its time runs from the call to the return; the turn's
mounts, mappings and scratch files go away after the clock has stopped.
"""

import contextlib
import gc
import operator
import os
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import driver
from compare import assert_same

MIB, GIB = 1 << 20, 1 << 30
MEMORY_BOUND = (256 + 64) * MIB  # The default cache, and the allowance on top of it.
COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


def files_under(paths):
    return [file for path in paths for file in ([path] if path.is_file() else path.rglob("*")) if file.is_file()]


def read_through(path):
    buffer = bytearray(MIB)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def warm(paths):
    for path in files_under(paths):
        read_through(path)


def evict(paths):
    for path in files_under(paths):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Turn(contextlib.ExitStack):
    """One run of one job. `scratch` is an empty folder on the sources' disk."""

    def __init__(self, data):
        super().__init__()
        data.mkdir(parents=True, exist_ok=True)
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="scratch-", dir=data)))
        self.view = None

    def mount(self, *args):
        view = self.view = driver.Mount("-q", *args, at=self.scratch / "mnt", lifetime=3600)
        # The next rival should not compete with a daemon that is still shutting down.
        self.callback(driver.wait_until, lambda: driver.has_exited(view.pid))
        return self.enter_context(view)

    def keep(self, value):
        """Puts off freeing or unmapping value until the clock has stopped."""
        self.callback([value].clear)
        return value


class Bench:
    def __init__(self, data, size, runs, ceiling):
        self.data, self.size, self.runs, self.ceiling = data, size, runs, ceiling
        self.row, self.met, self.missed = "", [], []

    def turn(self):
        return Turn(self.data)

    def dataset(self, name, write):
        """The folder that write(folder) fills, which is called only if an earlier run has not left one."""
        folder = self.data / f"{self.size // MIB}M" / name
        if not folder.exists():
            print(f"  writing {folder}", flush=True)
            partial = folder.with_name(name + ".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            write(partial)
            os.sync()
            partial.rename(folder)
        return folder

    def race(self, jobs, sources, prepare=warm, runs=5):
        """Runs the jobs {name: job} in turns, and returns {name: median seconds}.

        `sources` lists the files and folders to prepare before each turn, or maps each name to its own list.
        """
        times = {name: [] for name in jobs}
        for _ in range(self.runs or runs):
            for name, job in jobs.items():
                gc.collect()
                prepare(sources[name] if isinstance(sources, dict) else sources)
                with self.turn() as turn:
                    start = time.perf_counter()
                    turn.keep(job(turn))
                    times[name].append(time.perf_counter() - start)
        medians = {name: statistics.median(values) for name, values in times.items()}
        for name, values in times.items():
            spread = f"median of {len(values)}, {min(values):.3f} to {max(values):.3f}"
            print(f"  {name:<52}{medians[name]:9.3f} s    {spread}", flush=True)
        return medians

    def audit(self, job, expected, bound=MEMORY_BOUND):
        """Runs an avgfs job off the clock, to compare the tensors named in `expected` and to watch its memory."""
        samples, done = [], threading.Event()

        def watch():
            while not done.wait(0.005):
                if turn.view:
                    samples.append(turn.view.memory())

        with self.turn() as turn:
            watcher = threading.Thread(target=watch)
            watcher.start()
            try:
                loaded = job(turn)
            finally:
                done.set()
                watcher.join()
            samples.append(turn.view.memory())
            assert_same({name: loaded[name] for name in expected}, expected)
        self.target("daemon's peak anonymous memory", max(samples) / MIB, "under", bound / MIB, "MiB")

    def report(self, text, value, unit="x", verdict=""):
        print(f"  {text:<52}{value:9.2f} {unit:<4} {verdict}".rstrip(), flush=True)

    def target(self, text, value, comparison, limit, unit="x"):
        met = COMPARISONS[comparison](value, limit)
        self.report(text, value, unit, f"{comparison} {limit:g}: {'met' if met else 'MISSED'}")
        (self.met if met else self.missed).append(f"{self.row}: {text}: {value:.2f} {unit}, {comparison} {limit:g}")
