"""The benchmark's sources of 4096 x 4096 tensors, and the ways to get their average into memory."""

import subprocess

import torch
from safetensors.torch import load_file, save_file

import driver
import oracle

SIDE = 4096
TILE = 256 * 1024
LOADERS = {".safetensors": load_file, ".pt": lambda path: torch.load(path, mmap=True, weights_only=True)}
SAVERS = {".safetensors": save_file, ".pt": torch.save}


def generate(size, dtype, count):
    """Yields states of `size` bytes: one normal base of deviation 0.02, plus noise of 0.002 for each."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.empty(SIDE, SIDE)
    names = [f"layers.{n}.weight" for n in range(size // (SIDE * SIDE * dtype.itemsize))]
    base = {name: noise.normal_(0, 0.02, generator=generator).clone() for name in names}
    for _ in range(count):
        yield {name: (base[name] + noise.normal_(0, 0.002, generator=generator)).to(dtype) for name in names}


def sources(bench, dtype=torch.bfloat16, count=4, suffix=".safetensors"):
    """The paths of `count` files, in recipe order. Their steps are 1, 2 and so on."""
    stored = 8 if (dtype, suffix) == (torch.bfloat16, ".safetensors") else 4
    names = [f"step-{n + 1}{suffix}" for n in range(stored)]

    def write(folder):
        for name, state in zip(names, generate(bench.size, dtype, stored)):
            SAVERS[suffix](state, folder / name)

    folder = bench.dataset(f"{suffix[1:]}-{str(dtype).removeprefix('torch.')}", write)
    return [folder / name for name in names[:count]]


def mapped(path):
    return LOADERS[path.suffix](path)


def load(turn, path):
    """Ends, as every job must, with all tensors in this process's own memory."""
    return {name: tensor.clone() for name, tensor in turn.keep(mapped(path)).items()}


def expected(paths, weights=None):
    """The oracle's value of the last tensor."""
    states = [mapped(path) for path in paths]
    name = list(states[0])[-1]
    return {name: oracle.average([state[name] for state in states], weights)}


def avgfs(paths, *options):
    return lambda turn: load(turn, turn.mount(*options, *paths) / f"averaged{paths[0].suffix}")


def plain_file(path):
    return lambda turn: load(turn, path)


def ceiling(program, template):
    def job(turn):
        point = turn.scratch / "mnt"
        point.mkdir()
        subprocess.run([program, template, point], check=True)
        turn.callback(driver.detach, point)
        return load(turn, point / "averaged.safetensors")

    return job


def script(paths):
    """Loads each file, adds in place, divides, saves and loads the result.

    It adds in the sources' own dtype: inexact, but faster than the same script with float32 sums.
    """

    def job(turn):
        total = {name: tensor.clone() for name, tensor in mapped(paths[0]).items()}
        for path in paths[1:]:
            for name, tensor in mapped(path).items():
                total[name].add_(tensor)
        for tensor in total.values():
            tensor.div_(len(paths))
        output = turn.scratch / f"averaged{paths[0].suffix}"
        SAVERS[output.suffix](turn.keep(total), output)
        return load(turn, output)

    return job


def tuned_pytorch(paths, model=None):
    """Averages inside this process, from mapped inputs through reused float32 tiles, into the model or new tensors."""

    def job(turn):
        states = turn.keep([mapped(path) for path in paths])
        total, term = torch.empty(TILE), torch.empty(TILE)
        result = model or {name: torch.empty_like(tensor) for name, tensor in states[0].items()}
        for name, output in result.items():
            tiles = [tensor.view(-1).split(TILE) for tensor in (output, *(state[name] for state in states))]
            for out, first, *others in zip(*tiles):
                total.copy_(first)
                for other in others:
                    total.add_(term.copy_(other))
                out.copy_(total.div_(len(paths)))
        return result

    return job
