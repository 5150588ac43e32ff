"""Whatever makes a tensor, the library gives the bits that an export holds."""

import avgfs
import flax.serialization
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

import driver
import fsdp_ranks
import gguf_files
from checkpoints import CONFIG, random_states, write_files, write_folder
from compare import assert_same
from hf_models import tiny_model

pytestmark = pytest.mark.unsanitized
# More than one stretch, so that two threads share it.
STATES = random_states(3, shapes={"layers.0.weight": (600, 1024), "bias": (7,)})


def merge(method, **options):
    def write(folder):
        base, *tuned = write_files(folder, STATES)
        return tuned, {"method": method, **options} | ({} if method == "slerp" else {"base": base})

    return write


def each_file(suffix, save, **options):
    def write(folder):
        paths = [folder / f"step-{step}{suffix}" for step in range(3)]
        for path, state in zip(paths, STATES):
            save(path, {name: tensor.numpy() for name, tensor in state.items()})
        return paths, options

    return write


def quantised_gguf(folder):
    for step in range(2):
        gguf_files.write(folder / f"step-{step}.gguf", {"blk.0.weight": gguf_files.random_blocks(step, "Q8_0")})
    return [folder], {"dequantize": True}


def fp8(folder):
    config = CONFIG | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    for step, state in enumerate(STATES):
        codes = {"w.weight": state["layers.0.weight"].to(torch.float8_e4m3fn), "w.weight_scale_inv": torch.rand(5, 8)}
        write_folder(folder / f"checkpoint-{step}", codes, config)
    return [folder], {"dequantize": True}


def adapter_on_its_base(folder):
    tiny_model(0).save_pretrained(folder / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny_model(1), config).save_pretrained(folder / "adapter")
    return [folder / "adapter"], {"base": folder / "base"}


def rank_files(folder):
    for step, state in enumerate(STATES):
        fsdp_ranks.save_ranks(folder / f"global_step_{step}/actor", state, 2)
    return [folder], {}


CASES = {
    "slerp": merge("slerp"),
    "ties": merge("ties", density=0.4),
    "dare": merge("dare-ties", density=0.4),
    "npz": each_file(".npz", lambda path, arrays: np.savez_compressed(path, **arrays)),
    "flax": each_file(".msgpack", lambda path, arrays: path.write_bytes(flax.serialization.to_bytes(arrays))),
    "gguf": each_file(".gguf", gguf_files.write),
    "quantised-gguf": quantised_gguf,
    "fp8": fp8,
    "adapter-on-its-base": adapter_on_its_base,
    "rank-files": rank_files,
}


@pytest.mark.parametrize("case", CASES)
def test_tensors_slices_and_another_dtype(tmp_path, case):
    (tmp_path / "in").mkdir()
    sources, options = CASES[case](tmp_path / "in")
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    driver.run("export", *words, *sources, tmp_path / "own.safetensors")
    driver.run("export", *words, "--dtype=float16", *sources, tmp_path / "half.safetensors")
    own, half = load_file(tmp_path / "own.safetensors"), load_file(tmp_path / "half.safetensors")
    with avgfs.open(*sources, **options) as view:
        for name, tensor in own.items():
            assert_same(view.get_slice(name)[1:], tensor[1:], name)
            assert_same(view.get_slice(name)[..., 1:5], tensor[..., 1:5], name)
        assert_same(view.state_dict(), own)
        model = {name: torch.zeros_like(tensor) for name, tensor in half.items()}
        view.load_into(model)
        assert_same(model, half)
