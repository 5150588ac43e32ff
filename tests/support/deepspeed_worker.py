"""One of two CPU processes that save checkpoints with the real DeepSpeed. Arguments: a folder and this rank.

Rank 0 then stores what DeepSpeed's own readers make of each save in NAME.expected.pt.
"""

import argparse
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.checkpoint import DeepSpeedCheckpoint
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from parallel_runs import cut, random_model

ZERO_RUNS = {
    "stage1": {"stage": 1},
    "stage2": {"stage": 2},
    "stage2-aligned": {"stage": 2, "parameter_alignment": True, "round_robin_gradients": True},
    "stage3": {"stage": 3},
}


class Small(torch.nn.Module):
    """Odd sizes, a tied weight, a frozen layer, and buffers of both kinds."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(5, 7)
        self.frozen = torch.nn.Linear(7, 7).requires_grad_(False)
        self.hidden = torch.nn.Linear(7, 5)
        self.last = torch.nn.Linear(5, 7, bias=False)
        self.last.weight = self.first.weight
        self.register_buffer("scale", torch.rand(7))
        self.register_buffer("positions", torch.arange(3))

    def forward(self, inputs):
        return (self.last(self.hidden(self.frozen(self.first(inputs)))) * self.scale).square().mean()


def start(model, groups, zero, **settings):
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero, **settings}
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(groups, lr=0.1), config=config)[0]


def train(run, zero, rank, **settings):
    """Saves two steps, and returns the engine."""
    torch.manual_seed(0)
    model = Small()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine = start(model, [{"params": [p for p in trained if p.dim() == dim]} for dim in (2, 1)], zero, **settings)
    for _ in range(2):
        engine.backward(engine(torch.randn(1, 5).bfloat16() + rank))
        engine.step()
        engine.save_checkpoint(str(run))
    return engine


def save_zero(run, zero, rank):
    train(run, zero, rank)
    if rank == 0:
        states = [get_fp32_state_dict_from_zero_checkpoint(str(run), f"global_step{step}") for step in (1, 2)]
        torch.save(states, f"{run}.expected.pt")


def save_bf16_optimizer(run, rank):
    """zero_to_fp32 cannot read this optimiser's files, so the engine itself gives the master weights."""
    model = train(run, {"stage": 1}, rank, data_types={"grad_accum_dtype": "fp32"}).module
    trained = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    masters = {name: deepspeed.utils.safe_get_full_fp32_param(p).detach() for name, p in trained.items()}
    if rank == 0:
        torch.save(model.state_dict() | masters, f"{run}.expected.pt")


def module_of(tensors, rank, degree):
    """A module whose state dict is this rank's share of the tensors."""
    top = torch.nn.Module()
    for key, whole in tensors.items():
        *path, name = key.split(".")
        owner = top
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, torch.nn.Module())
            owner = getattr(owner, step)
        owner.register_parameter(name, torch.nn.Parameter(cut(key, whole, rank, degree)))
    return top


def save_pipeline(run, tp, pp, rank):
    embedding, *blocks, norm = (module_of(layer, rank % tp, tp) for layer in random_model(layers=4).values())
    # Functions take a position but have no file, as in BigScience's model.
    layers = [torch.clone, embedding, torch.clone, *blocks, torch.clone, norm]
    topology = PipeModelDataParallelTopology(num_pp=pp, num_mp=tp, num_dp=1)
    model = PipelineModule(layers, topology=topology, partition_method="uniform", loss_fn=torch.nn.MSELoss())
    engine = start(model, model.parameters(), {"stage": 0})
    args = argparse.Namespace(num_layers=4, hidden_size=8, num_attention_heads=4, tensor_model_parallel_size=tp)
    engine.save_checkpoint(str(run), "global_step5", {"args": args, "iteration": 5, "checkpoint_version": 3.0})
    if rank == 0:
        torch.save(read_pipeline(run / "global_step5", tp, pp), f"{run}.expected.pt")


def read_pipeline(tag, source_tp, source_pp):
    """What the reader gives for each pair of degrees that it supports, by stage and then rank."""
    expected = {}
    for tp, pp in {(1, 1), (source_tp, source_pp)}:
        reader = DeepSpeedCheckpoint(str(tag), tp, pp)
        expected[tp, pp] = [
            [
                {
                    "iteration": reader.get_iteration(),
                    "embedding": reader.get_embedding_state(rank),
                    "blocks": reader.get_transformer_state(rank, stage),
                    "norm": reader.get_final_norm_state(rank),
                }
                for rank in range(tp)
            ]
            for stage in range(pp)
        ]
    return expected


def main(folder, rank):
    # Without this, DeepSpeed would first compile its shared-memory collectives.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(
        "gloo", auto_mpi_discovery=False, init_method=f"file://{folder}/meet", rank=rank, world_size=2
    )
    for name, zero in ZERO_RUNS.items():
        save_zero(folder / name, zero, rank)
    save_bf16_optimizer(folder / "bf16", rank)
    save_pipeline(folder / "tp2", 2, 1, rank)
    save_pipeline(folder / "pp2", 1, 2, rank)
    torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
