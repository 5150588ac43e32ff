import many
from measure import GIB, MIB


def compare_with_ten_times(bench, count, tensors):
    scale = bench.size / GIB
    paths = {
        f"mounting {n} sources of {size:,} tensors": many.sources(bench, n, size)
        for n, size in [(8, int(10_000 * scale)), (count, int(tensors * scale))]
    }
    jobs = {name: lambda turn, files=files: turn.mount(*files) for name, files in paths.items()}
    small, large = bench.race(jobs, paths).values()
    bench.target("growth of the time to mount", large / small, "at most", 10)
    memory = []
    for name, job in jobs.items():
        with bench.turn() as turn:
            memory.append(job(turn).memory())
        bench.report(f"memory after {name}", memory[-1] / MIB, "MiB")
    bench.target("growth of anonymous memory", memory[1] / memory[0], "at most", 10)


def row_tensors(bench):
    """ten times the tensors"""
    compare_with_ten_times(bench, 8, 100_000)


def row_sources(bench):
    """ten times the sources"""
    compare_with_ten_times(bench, 80, 10_000)
