"""LoRA adapters as PEFT and kohya's scripts save them, and the updates that they stand for."""

import warnings

import numpy as np
import peft
import torch
from safetensors.torch import save_file

from oracle import to_numpy


class Network(torch.nn.Module):
    """Every kind of layer that PEFT's LoRA merges. "tail.q" ends as "q" does, which patterns must tell apart."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(11, 6)
        self.q = torch.nn.Linear(6, 6)
        self.v = torch.nn.Linear(6, 5)
        self.tail = torch.nn.ModuleDict({"q": torch.nn.Linear(5, 7)})
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(7, 7) for _ in range(3))
        self.conv = torch.nn.Conv2d(4, 6, 3)
        self.grouped = torch.nn.Conv2d(4, 4, 1, groups=2)
        self.attention = torch.nn.MultiheadAttention(8, 2)
        self.head = torch.nn.Linear(7, 3)


def save_peft(folder, seed, config=None, *, make=Network, shares_down=False, save=None, **settings):
    """Saves an adapter whose trained parameters are all random."""
    config = config or peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["q", "v"]} | settings)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(make(), config)
        for position, (name, parameter) in enumerate(model.named_parameters()):
            if parameter.requires_grad:
                torch.manual_seed(position + (0 if shares_down and "lora_A" in name else 1000 * seed))
                parameter.data.normal_(std=0.3)
        model.save_pretrained(folder, **save or {})
    return folder


def merged(folder, make=Network):
    """The model's tensors after PEFT has loaded the adapter into it and merged it, in float64."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = peft.PeftModel.from_pretrained(make().double(), str(folder))
    assert not [warning for warning in caught if "missing adapter keys" in str(warning.message)]
    with warnings.catch_warnings(action="ignore"):
        return model.merge_and_unload().state_dict()


def kohya_state(seed, rank, alpha, modules, dtype=torch.float32, spread=1.0):
    """modules maps a name to the shape of its weight. With an alpha of None the file has none."""
    torch.manual_seed(seed)
    state = {}
    for name, (outputs, *inputs) in modules.items():
        state[f"{name}.lora_down.weight"] = torch.randn(rank, *inputs).to(dtype)
        state[f"{name}.lora_up.weight"] = (spread * torch.randn(outputs, rank, *[1] * (len(inputs) - 1))).to(dtype)
        if alpha is not None:
            state[f"{name}.alpha"] = torch.tensor(alpha).to(dtype)
    return state


def save_states(folder, states, metadata=None):
    paths = [folder / f"lora-{name}.safetensors" for name in "abcdefgh"[: len(states)]]
    for position, (path, state) in enumerate(zip(paths, states)):
        save_file(state, path, metadata[position] if metadata else None)
    return paths


def product(down, up):
    """up times down in float64, summed in rank order."""
    down, up = (to_numpy(factor).astype(np.float64) for factor in (down, up))
    total = np.full((len(up), *down.shape[1:]), -0.0)
    for k, row in enumerate(down):
        total += np.multiply.outer(up[:, k].ravel(), row)
    return total


def kohya_update(state, module, factors=("lora_down", "lora_up")):
    if f"{module}.{factors[0]}.weight" not in state:
        return 0.0
    down, up = (state[f"{module}.{factor}.weight"] for factor in factors)
    return (float(state.get(f"{module}.alpha", 0)) or len(down)) / len(down) * product(down, up)
