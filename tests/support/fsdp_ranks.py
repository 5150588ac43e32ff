"""Rank files made by one process, which poses as each rank in turn. For when no gloo launch can be afforded."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore


def rank_path(folder, world, rank):
    return folder / f"model_world_size_{world}_rank_{rank}.pt"


def as_dtensor(tensor, world):
    mesh, local = init_device_mesh("cpu", (world,)), tensor.chunk(world)[dist.get_rank()].clone()
    return DTensor.from_local(local, mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride())


def as_sharded_tensor(tensor, world):
    return _create_chunk_sharded_tensor(tensor, dist.get_rank(), world, 1, dist.group.WORLD, torch.device("cpu"))


def save_ranks(folder, state, world, shard=as_dtensor):
    folder.mkdir(parents=True)
    excepthook = sys.excepthook
    for rank in range(world):
        dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
        try:
            torch.save({name: shard(tensor, world) for name, tensor in state.items()}, rank_path(folder, world, rank))
        finally:
            dist.destroy_process_group()
            sys.excepthook = excepthook
    return folder
