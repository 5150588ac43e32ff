import json

import torch
from safetensors.torch import save_file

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
