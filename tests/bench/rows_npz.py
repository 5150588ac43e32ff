import numpy as np
import torch

import dense
import oracle


def sources(bench):
    def write(folder):
        for step, state in enumerate(dense.generate(bench.size, torch.float32, 4), 1):
            np.savez(folder / f"step-{step}.npz", **{name: tensor.numpy() for name, tensor in state.items()})

    return sorted(bench.dataset("npz-float32", write).iterdir())


def load(path):
    with np.load(path) as file:
        return dict(file)


def script(paths):
    """Adds in place, divides, saves and loads the result."""

    def job(turn):
        total = load(paths[0])
        for path in paths[1:]:
            with np.load(path) as file:
                for name, array in file.items():
                    total[name] += array
        for array in total.values():
            array /= len(paths)
        np.savez(turn.scratch / "averaged.npz", **turn.keep(total))
        return load(turn.scratch / "averaged.npz")

    return job


def row_warm_4(bench):
    """four float32 npz files in the page cache; the checksums cost a mount a second pass"""
    paths = sources(bench)
    jobs = {
        "plain file": lambda turn: load(paths[0]),
        "avgfs": lambda turn: load(turn.mount(*paths) / "averaged.npz"),
        "avgfs, shown as safetensors": lambda turn: dense.load(
            turn, turn.mount("--format=safetensors", *paths) / "averaged.safetensors"
        ),
        "script": script(paths),
    }
    name = "layers.0.weight"
    bench.audit(jobs["avgfs"], {name: oracle.average([np.load(path)[name] for path in paths])})
    times = bench.race(jobs, paths)
    bench.report("time against the same as safetensors", times["avgfs"] / times["avgfs, shown as safetensors"])
    bench.report("speed against the script", times["script"] / times["avgfs"])
