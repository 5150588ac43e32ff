"""Usage: quantise_worker.py FOLDER

Saves a tiny model as bitsandbytes and compressed-tensors quantise it, each beside the state that its library decodes.
"""

import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize

from hf_models import tiny_model


def save_nf4(plain, folder, nested):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    torch.save(model.dequantize(torch.float32).state_dict(), folder.with_suffix(".pt"))


def save_compressed(folder, **weights):
    model = tiny_model(0)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    group = {"targets": ["Linear"], "weights": {"num_bits": 8} | weights}
    group["input_activations"] = {"num_bits": 8, "type": weights["type"], "strategy": "tensor"}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.uniform_(0.001, 0.002)
            module.input_scale.data.fill_(1)
            zeros = module.weight_zero_point
            zeros.data = torch.randint(-5, 5, zeros.shape).mul(not weights.get("symmetric", True)).to(zeros.dtype)
            arguments = module.quantization_scheme.weights
            values = fake_quantize(module.weight.data, module.weight_scale.data, zeros, arguments)
            # It rounds in floats, which have a -0 that integer codes lack.
            expected[f"{name}.weight"] = values + 0.0 if weights["type"] == "int" else values
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    torch.save(expected, folder.with_suffix(".pt"))


def main(folder):
    tiny_model(0).save_pretrained(folder / "plain")
    save_nf4(folder / "plain", folder / "nf4", nested=False)
    save_nf4(folder / "plain", folder / "nested-nf4", nested=True)
    save_compressed(folder / "fp8-tensor", type="float", strategy="tensor")
    save_compressed(folder / "fp8-channel", type="float", strategy="channel")
    save_compressed(folder / "fp8-block", type="float", strategy="block", block_structure=[32, 16])
    save_compressed(folder / "int8-channel", type="int", strategy="channel", symmetric=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
