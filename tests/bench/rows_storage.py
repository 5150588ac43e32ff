"""Sources on storage where every operation is a round trip."""

from concurrent.futures import ThreadPoolExecutor

import dense
import driver
from measure import read_through
from slow_storage import SlowStorage, build_folder


def race_from_afar(bench, ms):
    near = dense.sources(bench)
    build_folder()

    def read_in_parallel(turn, paths):
        with ThreadPoolExecutor(len(paths)) as pool:
            list(pool.map(read_through, paths))

    def export(turn, paths):
        driver.run("export", *paths, turn.scratch / "averaged.safetensors", timeout=3600)

    def rival(make_job):
        """The script writes its result to the local disk, as the export does."""
        return lambda turn, paths: make_job(paths)(turn)

    def from_afar(job):
        """Each turn has a new mount of the storage, of which nothing is cached."""

        def run(turn):
            far = turn.enter_context(SlowStorage(near[0].parent, ms))
            return job(turn, [far.path / path.name for path in near])

        return run

    jobs = {
        "reading in parallel": read_in_parallel,
        "avgfs": rival(dense.avgfs),
        "avgfs export": export,
        "tuned PyTorch": rival(dense.tuned_pytorch),
        "script": rival(dense.script),
    }
    jobs = {name: from_afar(job) for name, job in jobs.items()}
    bench.audit(jobs["avgfs"], dense.expected(near))
    times = bench.race(jobs, near, runs=3)
    for name in ("avgfs", "avgfs export"):
        ratio = times[name] / times["reading in parallel"]
        bench.target(f"{name}: time against reading in parallel", ratio, "at most", 1.5)
    for name in ("tuned PyTorch", "script"):
        bench.report(f"speed against {name}", times[name] / times["avgfs"])


def row_1ms(bench):
    """four bfloat16 sources on storage that takes 1 ms an operation"""
    race_from_afar(bench, 1)


def row_5ms(bench):
    """four bfloat16 sources on storage that takes 5 ms an operation"""
    race_from_afar(bench, 5)
