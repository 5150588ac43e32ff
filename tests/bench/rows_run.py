import os

from checkpoints import random_states, write_json, write_run
from slow_storage import SlowStorage


def trainer_run(bench, length):
    def write(folder):
        states = random_states(1, shapes={f"layers.{n}.weight": (4, 4) for n in range(64)}) * length
        for step, checkpoint in enumerate(write_run(folder, states, shards=8), 1):
            write_json(checkpoint / "trainer_state.json", {"global_step": 100 * step})

    return bench.dataset(f"run-{length}", write)


def row_length(bench):
    """--last 5 of a run ten times as long, on a local disk and at 5 ms an operation"""
    runs = {length: trainer_run(bench, length) for length in (50, 500)}
    with SlowStorage(runs[50].parent, ms=5) as far:
        for place, folder in (("local", runs[50].parent), ("5 ms", far.path)):
            jobs = {
                f"{place}: mounting 5 of {length}": lambda turn, run=folder / run.name: turn.mount("--last", 5, run)
                for length, run in runs.items()
            }
            short, long = bench.race(jobs, []).values()
            bench.target(f"{place}: growth of the time to mount", long / short, "at most", 2)
    for length, run in runs.items():
        with bench.turn() as turn:
            view = turn.mount("--last", 5, run)
            bench.report(f"descriptors with 5 of {length}", len(os.listdir(f"/proc/{view.pid}/fd")), "")
