import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dense
import driver
import many
from measure import MIB

# The newest step and the length of each window.
WINDOWS = [(8, length) for length in range(2, 9)] + [(7, 4), (6, 4), (5, 4)]


def row_ten_windows(bench):
    """ten windows over eight bfloat16 sources, each loaded once"""
    paths, written = dense.sources(bench, count=8), []

    def avgfs(turn):
        view = turn.mount(*paths)
        for newest, length in WINDOWS:
            with bench.turn() as window:
                dense.load(window, view / f"@max-step:{newest}@last:{length}/averaged.safetensors")
        counters = dict(line.split(": ") for line in Path(f"/proc/{view.pid}/io").read_text().splitlines())
        written.append(int(counters["write_bytes"]))

    def script(turn):
        for newest, length in WINDOWS:
            with bench.turn() as window:
                dense.script(paths[newest - length : newest])(window)

    def ceiling(turn):
        for _ in WINDOWS:
            with bench.turn() as window:
                dense.ceiling(bench.ceiling, paths[0])(window)

    times = bench.race({"ceiling, ten times": ceiling, "avgfs": avgfs, "script, ten times": script}, paths, runs=3)
    bench.report("the ceiling's speed against the script", times["script, ten times"] / times["ceiling, ten times"])
    bench.target("speed against the script", times["script, ten times"] / times["avgfs"], "at least", 2.5)
    bench.target("written to disk by the daemon", max(written), "at most", 0, "B")


def row_new_views(bench):
    """a thousand views over eight sources of 1,000 tensors"""
    paths = many.sources(bench, 8, 1000)
    with bench.turn() as turn:
        view = turn.mount(*paths)
        descriptors, times = len(os.listdir(f"/proc/{view.pid}/fd")), []
        for number in range(1000):
            start = time.perf_counter()
            os.stat(view / f"@weights:ema:0.9{number:03}1/averaged.safetensors")
            times.append(time.perf_counter() - start)
        bench.target("median time for a new view to appear", statistics.median(times) * 1000, "under", 50, "ms")
        bench.report("longest", max(times) * 1000, "ms")
        # What avgfs(1) states for each view: 32 KiB, and for each tensor 400 bytes and 8 for each source.
        bound = 1000 * (32768 + 1000 * (400 + 8 * len(paths)))
        bench.target("daemon's anonymous memory", view.memory() / MIB, "under", round(bound / MIB), "MiB")
        bench.report("descriptors gained", len(os.listdir(f"/proc/{view.pid}/fd")) - descriptors, "")


def row_own_cost(bench):
    """avgfs-sweep over eight sources of 1,000 tensors, beside a command that reports 1,000 examples"""
    paths, count = many.sources(bench, 8, 1000), 100
    command = ["echo", str([number / 7 for number in range(1000)])]
    grid = "weights=" + ",".join(f"ema:0.9{number:02}" for number in range(count))

    def sweep(*options):
        def job(turn):
            program = [sys.executable, driver.REPOSITORY / "mount-scripts/avgfs-sweep", "--min", *paths, *options]
            with tempfile.TemporaryDirectory() as folder:
                words = [*program, f"--results={folder}/r.tsv", f"--html={folder}/r.html", "--", *command]
                subprocess.run(words, env={**os.environ, "AVGFS": str(driver.AVGFS)}, capture_output=True, check=True)

        return job

    def alone(turn):
        for _ in range(count):
            subprocess.run(command, capture_output=True, check=True)

    jobs = {"a grid": sweep("--vary", grid), "trials": sweep("--vary=weights=0.1..1", f"--trials={count}")}
    times = bench.race({"the command alone": alone, **jobs}, paths, runs=3)
    for name in jobs:
        cost = (times[name] - times["the command alone"]) / count * 1000
        bench.target(f"own cost a candidate, with start-up: {name}", cost, "at most", 50, "ms")
