import logging

import torch
from safetensors.torch import save_file

import dense
import oracle
from fsdp_ranks import rank_path, save_ranks

WORLD = 4
# It warns of each mesh that is loaded outside a process group.
logging.getLogger("torch.distributed.device_mesh").addFilter(lambda record: False)


def sources(bench, count):
    def write(folder):
        for step, state in enumerate(dense.generate(bench.size, torch.bfloat16, 4), 1):
            save_ranks(folder / f"global_step_{step}/actor", state, WORLD)

    folder = bench.dataset("fsdp-bfloat16", write)
    return [folder / f"global_step_{step}" for step in range(1, count + 1)]


def joined(save):
    """Yields each name and tensor, as verl's merger joins them but from mapped files."""
    ranks = [torch.load(rank_path(save / "actor", WORLD, rank), mmap=True, weights_only=False) for rank in range(WORLD)]
    for name in ranks[0]:
        yield name, torch.cat([state[name]._local_tensor for state in ranks])


def script(saves):
    """Joins each save, adds in place in bfloat16, divides, saves and loads the result."""

    def job(turn):
        total = dict(joined(saves[0]))
        for save in saves[1:]:
            for name, tensor in joined(save):
                total[name].add_(tensor)
        for tensor in total.values() if len(saves) > 1 else ():
            tensor.div_(len(saves))
        save_file(turn.keep(total), turn.scratch / "model.safetensors")
        return dense.load(turn, turn.scratch / "model.safetensors")

    return job


def speed(bench, count):
    saves = sources(bench, count)
    jobs = {"avgfs": lambda turn: dense.load(turn, turn.mount(*saves) / "model.safetensors"), "script": script(saves)}
    names, tensors = zip(*(next(joined(save)) for save in saves), strict=True)
    bench.audit(jobs["avgfs"], {names[0]: oracle.average(tensors)})
    times = bench.race(jobs, saves)
    return times["script"] / times["avgfs"]


def row_warm_4(bench):
    """four bfloat16 saves of four ranks each, in the page cache"""
    bench.target("speed against the script", speed(bench, 4), "at least", 2)


def row_warm_1(bench):
    """one such save, which is only joined"""
    bench.report("speed against the script", speed(bench, 1))
