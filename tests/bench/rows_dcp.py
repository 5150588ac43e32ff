import os
import time

from dcp_checkpoints import write_ranks
from measure import MIB


def row_many_ranks(bench):
    """three distributed checkpoints of 512 ranks and 64 tensors"""
    ranks, tensors, steps = bench.size // MIB // 2, 64, (1, 2, 3)

    def write(folder):
        for step in steps:
            write_ranks(folder / f"step-{step}", step, ranks, tensors)

    run = bench.dataset("dcp-ranks", write)
    bench.race({"mounting": lambda turn: turn.mount(run)}, [run], runs=3)
    with bench.turn() as turn:
        view = turn.mount(run)
        bound = 16 + len(steps) * ranks * tensors * 600 / MIB
        bench.target("daemon's peak memory", view.memory("VmHWM") / MIB, "under", round(bound), "MiB")
        before, start = view.memory(), time.perf_counter()
        for number in range(10):
            os.stat(view / f"@weights:1_1_{number + 2}/.metadata")
        bench.report("time for a new view", (time.perf_counter() - start) * 100, "ms")
        bench.target("memory of a new view", (view.memory() - before) / 10 / MIB, "at most", 1, "MiB")
