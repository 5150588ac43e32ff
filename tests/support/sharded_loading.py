"""Usage: sharded_loading.py FOLDER. Loads averages into models that FSDP2 and tensor parallelism have sharded."""

import multiprocessing
import sys
from pathlib import Path

import avgfs
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from checkpoints import write_files
from compare import assert_same
from oracle import average_states

PLAN = {"0": ColwiseParallel(), "1": RowwiseParallel()}


def network(seed):
    """Two ranks share the later layers unevenly, and one of them gets nothing of the last."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4), nn.Linear(4, 7), nn.Linear(7, 1))


STATES = [dict(network(seed).state_dict()) for seed in range(3)]


def check_whole(view, model, states):
    view.load_into(model)
    whole = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}
    assert_same(whole, average_states(states))
    plain, batch = network(9), torch.ones(2, 6)
    plain.load_state_dict(whole)
    with torch.no_grad():
        torch.testing.assert_close(model(batch), plain(batch))


def run_rank(rank, folder, sources, spoilt):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh, view = init_device_mesh("cpu", (2,)), avgfs.open(*sources)
    sharded = network(9)
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=mesh)
    for model in (sharded, parallelize_module(network(9), mesh, PLAN)):
        # After the first forward pass, FSDP2 holds the root's parameters gathered.
        check_whole(view, model, STATES)
        check_whole(view.at(last=2), model, STATES[1:])
    # The NaN lies in the second rank's share, which the first must not read.
    if rank == 0:
        avgfs.open(*spoilt).load_into(sharded)
    else:
        with pytest.raises(avgfs.Refused, match="NaN"):
            avgfs.open(*spoilt).load_into(sharded)
    with pytest.raises(avgfs.Refused, match="no one box"):
        view.load_into({"3.bias": DTensor.from_local(torch.zeros(1), mesh, [Partial()])}, strict=False)
    dist.barrier()
    dist.destroy_process_group()


def run_alone(rank, sources):
    """FSDP2 over tensor parallelism needs four ranks. Loading sends nothing, so each can run by itself."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = fully_shard(parallelize_module(network(9), mesh["tensor"], PLAN), mesh=mesh["data"])
    avgfs.open(*sources).load_into(model)
    for name, whole in average_states(STATES).items():
        own = model.get_parameter(name)
        expected = distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None)
        assert_same(own.to_local(), expected.to_local(), name)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sources = write_files(folder / "sound", STATES)
    spoilt = write_files(folder / "spoilt", [STATES[0] | {"0.bias": torch.tensor([0] * 7 + [torch.nan])}, STATES[1]])
    # Forking spares each rank the imports.
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=run_rank, args=(rank, folder, sources, spoilt), daemon=True) for rank in range(2)]
    ranks += [start(target=run_alone, args=(rank, sources), daemon=True) for rank in (1, 2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
    sys.exit(any(process.exitcode != 0 for process in ranks))
