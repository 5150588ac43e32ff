import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import avgfs

import dense
from compare import assert_same
from measure import Bench
from rows_sweep import WINDOWS

HUGE_PAGES = "tuned PyTorch with huge pages"


def live_model(path):
    return {name: tensor.clone() for name, tensor in dense.mapped(path).items()}


def state_dict(paths):
    return lambda turn: turn.enter_context(avgfs.open(*paths)).state_dict()


def load_into(paths, model):
    def job(turn):
        turn.enter_context(avgfs.open(*paths)).load_into(model)
        return model

    return job


def stream(bench, paths, model):
    """Maps the sources, and on every CPU writes their exclusive or into the model."""
    function = ctypes.CDLL(bench.ceiling.with_name("stream.so")).stream
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)

    def job(turn):
        states = turn.keep([dense.mapped(path) for path in paths])

        def fill(name):
            sources = (ctypes.c_void_p * len(states))(*(state[name].data_ptr() for state in states))
            function(model[name].data_ptr(), sources, len(states), model[name].nbytes)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(fill, model))

    return job


def time_with_huge_pages(bench, paths):
    """PyTorch reads the variable only once, so this rival has a process of its own."""
    command = [sys.executable, __file__, bench.data, str(bench.runs or 0), *paths]
    environment = os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}
    *table, seconds = subprocess.check_output(command, env=environment, text=True).splitlines()
    print(*table, sep="\n")
    return float(seconds)


def audit(bench, job, paths):
    expected = dense.expected(paths)
    with bench.turn() as turn:
        loaded = job(turn)
        assert_same({name: loaded[name] for name in expected}, expected)


def race_state_dict(bench, count):
    paths = dense.sources(bench, count=count)
    jobs = {"state_dict": state_dict(paths), "tuned PyTorch": dense.tuned_pytorch(paths), "script": dense.script(paths)}
    audit(bench, jobs["state_dict"], paths)
    times = bench.race(jobs, paths)
    huge = time_with_huge_pages(bench, paths)
    bench.target("speed against tuned PyTorch", times["tuned PyTorch"] / times["state_dict"], "at least", 2.5)
    bench.report(f"speed against {HUGE_PAGES}", huge / times["state_dict"])
    return times["script"] / times["state_dict"]


def row_state_dict_4(bench):
    """fresh tensors from four bfloat16 sources, opening included"""
    bench.target("speed against the script", race_state_dict(bench, 4), "at least", 8)


def row_state_dict_8(bench):
    """fresh tensors from eight bfloat16 sources, opening included"""
    bench.report("speed against the script", race_state_dict(bench, 8))


def race_load_into(bench, count):
    paths = dense.sources(bench, count=count)
    model, pytorch, loop = live_model(paths[0]), "tuned PyTorch, in place", "only reading and writing"
    jobs = {
        "load_into": load_into(paths, model),
        pytorch: dense.tuned_pytorch(paths, model),
        loop: stream(bench, paths, model),
    }
    audit(bench, jobs["load_into"], paths)
    times = bench.race(jobs, paths)
    bench.target(f"speed against {pytorch}", times[pytorch] / times["load_into"], "at least", 2)
    bench.target(f"time against {loop}", times["load_into"] / times[loop], "at most", 1.25)


def row_load_into_4(bench):
    """four bfloat16 sources into a live model, opening included"""
    race_load_into(bench, 4)


def row_load_into_8(bench):
    """eight bfloat16 sources into a live model, opening included"""
    race_load_into(bench, 8)


def row_ten_windows(bench):
    """ten windows over eight bfloat16 sources, each into one live model"""
    paths = dense.sources(bench, count=8)
    model = live_model(paths[0])

    def sweep(turn):
        view = turn.enter_context(avgfs.open(*paths))
        for newest, length in WINDOWS:
            view.at(max_step=newest, last=length).load_into(model)
        return model

    def script(turn):
        for newest, length in WINDOWS:
            with bench.turn() as window:
                dense.script(paths[newest - length : newest])(window)

    newest, length = WINDOWS[-1]
    audit(bench, sweep, paths[newest - length : newest])
    times = bench.race({"load_into": sweep, "script, ten times": script}, paths, runs=3)
    bench.target("speed against the script", times["script, ten times"] / times["load_into"], "at least", 6)


if __name__ == "__main__":
    data, runs, *sources = sys.argv[1:]
    sources = list(map(Path, sources))
    print(Bench(Path(data), 0, int(runs), None).race({HUGE_PAGES: dense.tuned_pytorch(sources)}, sources)[HUGE_PAGES])
