from concurrent.futures import ThreadPoolExecutor

import torch

import dense
from checkpoints import read_header, write_sparse
from measure import GIB, MIB, evict, read_through


def race_all_rivals(bench, count):
    paths = dense.sources(bench, count=count)
    jobs = {
        "plain file": dense.plain_file(paths[0]),
        "ceiling": dense.ceiling(bench.ceiling, paths[0]),
        "avgfs": dense.avgfs(paths),
        "tuned PyTorch": dense.tuned_pytorch(paths),
        "script": dense.script(paths),
    }
    bench.audit(jobs["avgfs"], dense.expected(paths))
    times = bench.race(jobs, paths)
    bench.report("time against the plain file's", times["avgfs"] / times["plain file"])
    return times


def row_warm_4(bench):
    """four bfloat16 sources in the page cache"""
    times = race_all_rivals(bench, 4)
    bench.target("time against the ceiling's", times["avgfs"] / times["ceiling"], "at most", 1.3)
    bench.target("speed against tuned PyTorch", times["tuned PyTorch"] / times["avgfs"], "at least", 1)
    bench.target("speed against the script", times["script"] / times["avgfs"], "at least", 2.5)


def row_warm_8(bench):
    """eight bfloat16 sources in the page cache"""
    times = race_all_rivals(bench, 8)
    bench.report("time against the ceiling's", times["avgfs"] / times["ceiling"])
    bench.target("speed against tuned PyTorch", times["tuned PyTorch"] / times["avgfs"], "at least", 1.25)
    bench.report("speed against the script", times["script"] / times["avgfs"])


def row_evicted(bench):
    """four bfloat16 sources read from disk"""
    paths = dense.sources(bench)

    def read_in_parallel(turn):
        with ThreadPoolExecutor(len(paths)) as pool:
            list(pool.map(read_through, paths))

    times = bench.race({"reading in parallel": read_in_parallel, "avgfs": dense.avgfs(paths)}, paths, prepare=evict)
    bench.target("time against reading in parallel", times["avgfs"] / times["reading in parallel"], "at most", 1.3)


def row_variants(bench):
    """other weights and dtypes, on four sources of the same size"""
    baseline, ema = "uniform bfloat16", "EMA bfloat16"
    paths = {
        baseline: dense.sources(bench),
        ema: dense.sources(bench),
        "uniform float16": dense.sources(bench, torch.float16),
        "uniform float32": dense.sources(bench, torch.float32),
    }
    jobs = {name: dense.avgfs(paths[name], "--weights", "ema:0.9" if name == ema else "uniform") for name in paths}
    times = bench.race(jobs, paths)
    for name in list(paths)[1:]:
        weights = [0.9 * 0.9 * 0.9, 0.9 * 0.9, 0.9, 1] if name == ema else None
        bench.target(f"{name}: time against {baseline}", times[name] / times[baseline], "at most", 1.25)
        bench.audit(jobs[name], dense.expected(paths[name], weights))


def row_sparse(bench):
    """four sparse sources of 64 GiB"""
    with bench.turn() as turn:
        counts = {f"layers.{n}.weight": GIB for n in range(32)}
        paths = [write_sparse(turn.scratch / f"step-{n}.safetensors", counts) for n in range(4)]
        times = bench.race({"mounting": lambda turn: turn.mount(*paths)}, [])
        bench.target("time to mount", times["mounting"] * 1000, "under", 1000, "ms")
        view = turn.mount(*paths)
        with open(view / "averaged.safetensors", "rb") as file:
            file.seek(read_header(file.name)["layers.16.weight"][0] + GIB)
            assert file.read(MIB) == bytes(MIB)
        read = view.stats()["source_bytes_read"]
        bench.target("source bytes read for 1 MiB from the middle", read / MIB, "under", 64, "MiB")
