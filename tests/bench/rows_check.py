import torch

import dense
import driver


def row_eight(bench):
    """avgfs check on eight bfloat16 sources in the page cache"""
    paths = dense.sources(bench, count=8)
    jobs = {"loading the average": dense.avgfs(paths), "check": lambda turn: driver.run("check", *paths, timeout=600)}
    times = bench.race(jobs, paths)
    bench.target("time against loading the average", times["check"] / times["loading the average"], "at most", 3)


def row_non_finite(bench):
    """what looking for NaN and infinity adds to a load of four sources"""
    for name in ("bfloat16", "float32"):
        paths = dense.sources(bench, getattr(torch, name))
        jobs = {f"{name}, --non-finite {rule}": dense.avgfs(paths, "--non-finite", rule) for rule in ("error", "allow")}
        looking, not_looking = bench.race(jobs, paths, runs=15).values()
        bench.target(f"{name}: time against --non-finite allow", looking / not_looking, "at most", 1.03)
