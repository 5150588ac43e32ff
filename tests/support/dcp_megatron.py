"""Runs megatron-core's torch_dist backend on a CPU: save WEIGHTS_FILE RUN_FOLDER, or load CHECKPOINT OUT_FILE."""

import os
import sys
from pathlib import Path

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor


def sharded(weight, step):
    """Layers are stacked on a new first axis, as in a real model."""
    layers = [
        ShardedTensor.from_rank_offsets("decoder.layers.weight", layer, (0, index, len(weight)), prepend_axis_num=1)
        for index, layer in enumerate(weight)
    ]
    master = ShardedTensor.from_rank_offsets("optimizer.state.fp32_param.decoder.layers.weight", weight.float())
    extra = ShardedObject("decoder.layers._extra_state", {"step": step}, (1,), (0,))
    return {"layers": layers, "master": master, "extra": extra}


def main(action, source, target):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    # It calls these even for tensors on the CPU.
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: "cpu"
    if action == "save":
        for step, weight in enumerate(torch.load(source)):
            folder = Path(target, "abc"[step])
            folder.mkdir(parents=True)
            dist_checkpointing.save(sharded(weight, step) | {"iteration": step}, str(folder))
    else:
        state = dist_checkpointing.load(sharded(torch.zeros(2, 6, 4, dtype=torch.bfloat16), None), source)
        loaded = {name: state[name] for name in ("master", "extra", "iteration")}
        torch.save(loaded | {"weight": torch.stack(state["layers"])}, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
