import json

import torch
from safetensors.torch import load_file, save_file

import dense

RANK, BLOCK = 16, 128


def row_fp8(bench):
    """two block-FP8 sources, shown in bfloat16"""

    def write(folder):
        for number, state in enumerate(dense.generate(bench.size, torch.bfloat16, 2)):
            quantised = {name: (tensor * 1024).to(torch.float8_e4m3fn) for name, tensor in state.items()}
            quantised |= {f"{name}_scale_inv": torch.full([dense.SIDE // BLOCK] * 2, 1 / 1024) for name in state}
            model = folder / f"checkpoint-{number}"
            model.mkdir()
            save_file(quantised, model / "model.safetensors")
            settings = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
            (model / "config.json").write_text(json.dumps({"quantization_config": settings}))

    def dequantized(turn):
        return dense.load(turn, turn.mount("--dequantize", *folders) / "model.safetensors")

    folders, plain = sorted(bench.dataset("fp8", write).iterdir()), dense.sources(bench, count=2)
    times = bench.race({"bfloat16 sources": dense.avgfs(plain), "FP8 sources": dequantized}, [*folders, *plain])
    bench.report("time against bfloat16 sources", times["FP8 sources"] / times["bfloat16 sources"])


def row_lora(bench):
    """a base with an adapter of rank 16 on every weight"""

    def write(folder):
        torch.manual_seed(0)
        shapes = {"lora_down": (RANK, dense.SIDE), "lora_up": (dense.SIDE, RANK)}
        modules = [name.removesuffix(".weight").replace(".", "_") for name in dense.mapped(base)]
        state = {
            f"lora_unet_{module}.{factor}.weight": (0.02 * torch.randn(shape)).bfloat16()
            for module in modules
            for factor, shape in shapes.items()
        }
        save_file(state, folder / "adapter.safetensors")

    def in_pytorch(turn):
        factors = load_file(adapter)
        state = {}
        for name, weight in turn.keep(dense.mapped(base)).items():
            module = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            up, down = (factors[f"{module}.lora_{factor}.weight"].float() for factor in ("up", "down"))
            state[name] = torch.addmm(weight.float(), up, down).bfloat16()
        return state

    (base,) = dense.sources(bench, count=1)
    adapter = bench.dataset("lora", write) / "adapter.safetensors"
    times = bench.race({"PyTorch": in_pytorch, "avgfs": dense.avgfs([adapter], "--base", base)}, [base, adapter])
    bench.report("time against PyTorch in float32", times["avgfs"] / times["PyTorch"])
