"""Usage: fsdp_worker.py FOLDER. Four gloo processes save a tiny Llama as verl does, in each way of sharding it.

FOLDER/KIND/global_step_N/actor gets the rank files, and FOLDER/whole_N.pt the weights from before they were sharded.
"""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WORLD = 4
STEPS = (10, 20)


def tiny_model(seed):
    """Few sizes divide by the world size, and the gains are too short to give each rank a row."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 6, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=25, tie_word_embeddings=True, **sizes))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def fsdp2(model, mesh):
    return fsdp.fully_shard(model, mesh=mesh).state_dict()


def fsdp1(model, **options):
    model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
    with fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        return model.state_dict()


def over_tensor_parallel(model, mesh):
    """Column-wise weights get a _StridedShard. Those of the attention do not divide evenly."""
    plan = {"mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel(), "self_attn.q_proj": ColwiseParallel()}
    parallelize_module(model.model.layers[0], mesh["inner"], plan)
    return fsdp2(model, mesh["outer"])


def by_hand(model, mesh):
    """Each other way to lay a matrix on a square mesh, beside plain tensors."""
    ways = [[Shard(0), Shard(0)], [Shard(1), Shard(0)], [Shard(1), Replicate()], [Replicate(), Replicate()]]
    return {
        name: distribute_tensor(tensor, mesh, ways[index % len(ways)]) if tensor.dim() == 2 else tensor
        for index, (name, tensor) in enumerate(model.state_dict().items())
    }


def save(folder, state, model, rank, world):
    folder.mkdir(parents=True, exist_ok=True)
    ending = f"world_size_{world}_rank_{rank}.pt"
    torch.save(state, folder / f"model_{ending}")
    torch.save({"state": {0: {"exp_avg": torch.randn(6, 6)}}, "param_groups": []}, folder / f"optim_{ending}")
    torch.save({"rng": torch.get_rng_state()}, folder / f"extra_state_{ending}")
    if rank == 0:
        model.config.save_pretrained(folder / "huggingface")
        (folder / "fsdp_config.json").write_text(f'{{"world_size": {world}}}')
        torch.save({"position": torch.rand(3, 3)}, folder.parent / "data.pt")


def work(top, rank):
    dist.init_process_group("gloo", init_method=f"file://{top}/rendezvous", rank=rank, world_size=WORLD)
    line = init_device_mesh("cpu", (WORLD,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    kinds = {
        "fsdp2": lambda model: fsdp2(model, line),
        "two-ranks": lambda model: fsdp2(model, square["inner"]),
        "hybrid": lambda model: fsdp2(model, square),
        "strided": lambda model: over_tensor_parallel(model, square),
        "by-hand": lambda model: by_hand(model, square),
        "fsdp1": fsdp1,
        "fsdp1-mesh": lambda model: fsdp1(model, device_mesh=line),
        "fsdp1-hybrid": lambda model: fsdp1(
            model, device_mesh=square, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD
        ),
        "partial": lambda model: {"sum": DTensor.from_local(torch.ones(2), line, [Partial()])},
    }
    for step in STEPS:
        model = tiny_model(step)
        if rank == 0:
            torch.save(model.state_dict(), top / f"whole_{step}.pt")
        for kind, shard in kinds.items():
            state, world = shard(copy.deepcopy(model)), 2 if kind == "two-ranks" else WORLD
            if rank < world:
                save(top / kind / f"global_step_{step}" / "actor", state, model, rank, world)
    dist.barrier()


def main(top):
    """Forks once the libraries are loaded, since loading them is most of the work."""
    tiny_model(0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(lambda rank: work(top, rank), nprocs=WORLD, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
