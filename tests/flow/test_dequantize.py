"""--dequantize against NumPy. Every scheme gives (codes and scales, their config, the values in float64)."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
import zarr
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from checkpoints import write_file, write_folder
from compare import assert_same, list_tree
from driver import SUPPORT, run
from hf_models import from_pretrained, tiny_model
from oracle import average, to_numpy, to_torch

NAME = "layer.weight"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False, "bnb_4bit_quant_type": "nf4"}


def wide(tensor):
    return to_numpy(tensor).astype(np.float64)


def random_codes(shape, dtype):
    codes = torch.randint(0, 256, shape, dtype=torch.uint8).view(dtype)
    return torch.where(codes.float().isfinite(), codes.view(torch.uint8), 1).view(dtype)


def spread(scales, shape, block):
    return wide(scales).repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def block_fp8(shape=(300, 700), block=(128, 96), dtype=torch.float8_e4m3fn, scale_dtype=torch.float32):
    codes = random_codes(shape, dtype)
    scales = (torch.rand(*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])) + 0.01).to(scale_dtype)
    state = {NAME: codes, "layer.weight_scale_inv": scales}
    return state, FP8 | {"weight_block_size": block}, wide(codes) * spread(scales, shape, block)


def compressed(dtype, block, scale_shape=None, has_zeros=False, **weights):
    shape = (45, 64)
    codes, grid = random_codes(shape, dtype), (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    scales, zeros = torch.rand(grid).bfloat16(), torch.randint(-9, 9, grid, dtype=torch.int8) * has_zeros
    stored = grid if scale_shape is None else scale_shape
    state = {NAME: codes, "layer.weight_scale": scales.reshape(stored), "layer.input_scale": torch.rand(1)}
    state |= {"attention.k_scale": torch.rand(1)} | ({"layer.weight_zero_point": zeros} if has_zeros else {})
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "transform_config": {}}
    settings["config_groups"] = {"group_0": {"weights": weights}}
    return state, settings, (wide(codes) - spread(zeros, shape, block)) * spread(scales, shape, block)


def mxfp4(shape=(2, 37, 3)):
    blocks = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, shape, dtype=torch.uint8)
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nibbles = np.stack([blocks.numpy() & 15, blocks.numpy() >> 4], -1).reshape(*shape, 32)
    values = np.concatenate([magnitudes, -magnitudes])[nibbles] * np.exp2(wide(scales) - 127)[..., None]
    state = {f"{NAME}_blocks": blocks, f"{NAME}_scales": scales}
    return state, {"quant_method": "mxfp4"}, values.reshape(*shape[:-1], -1).swapaxes(-1, -2)


def nf4(shape=(33, 71), nested=False, storage=torch.uint8, **facts):
    count = int(np.prod(shape))
    codes = torch.randint(0, 256, ((count + 1) // 2,), dtype=torch.uint8)
    table, absmax = torch.randn(16), torch.rand(-(-count // 64))
    state = {NAME: codes.view(storage)[:, None], f"{NAME}.quant_map": table, f"{NAME}.absmax": absmax}
    facts = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape} | facts
    if nested:
        inner = torch.randint(0, 256, absmax.shape, dtype=torch.uint8)
        inner_table, outer = torch.randn(256), torch.rand(-(-len(inner) // 256))
        state |= {f"{NAME}.absmax": inner, f"{NAME}.nested_quant_map": inner_table, f"{NAME}.nested_absmax": outer}
        facts |= {"nested_blocksize": 256, "nested_offset": 0.0371}
        absmax = inner_table[inner.long()] * outer.repeat_interleave(256)[: len(inner)] + torch.tensor(0.0371)
    state[f"{NAME}.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(facts).encode()), dtype=torch.uint8)
    nibbles = np.stack([codes.numpy() >> 4, codes.numpy() & 15], -1).ravel()[:count]
    return state, NF4, (wide(table)[nibbles] * wide(absmax).repeat(64)[:count]).reshape(shape)


SCHEMES = {
    "block fp8": block_fp8,
    "e5m2": lambda: block_fp8((9, 40), (4, 16), torch.float8_e5m2, torch.bfloat16),
    "e4m3fnuz": lambda: block_fp8((30, 40), (4, 16), torch.float8_e4m3fnuz),
    "experts with e8m0 scales": lambda: block_fp8((3, 10, 21), (4, 8), scale_dtype=torch.float8_e8m0fnu),
    "rows longer than a block": lambda: block_fp8((2, 150001), (128, 128)),
    "fp8 with one scale": lambda: compressed(torch.float8_e4m3fn, (45, 64), ()),
    "fp8 by row": lambda: compressed(torch.float8_e4m3fn, (1, 64)),
    "fp8 by block": lambda: compressed(torch.float8_e4m3fn, (16, 24), block_structure=[16, 24]),
    "int8 with a vector of scales": lambda: compressed(torch.int8, (1, 64), (45,)),
    "int8 with zero points": lambda: compressed(torch.int8, (1, 64), has_zeros=True),
    "int8 by group": lambda: compressed(torch.int8, (1, 16), has_zeros=True, group_size=16),
    "mxfp4": mxfp4,
    "tall mxfp4": lambda: mxfp4((1, 8200, 2)),
    "nf4": nf4,
    "nested nf4": lambda: nf4((301, 703), nested=True),
    "nf4 stored as bfloat16": lambda: nf4((32, 70), storage=torch.bfloat16),
}


def save(folder, state, settings, **config):
    return write_folder(folder, state, {"model_type": "toy", "quantization_config": settings} | config)


def sources(tmp_path, make, count=2, **config):
    torch.manual_seed(0)
    made = [make() for _ in range(count)]
    folders = [
        save(tmp_path / f"m{'abc'[n]}", state, settings, **config) for n, (state, settings, _) in enumerate(made)
    ]
    return folders, [values for _, _, values in made]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_is_averaged_unrounded(tmp_path, mount, refused, scheme):
    folders, values = sources(tmp_path, SCHEMES[scheme])
    assert refused(*folders).splitlines()[-1].count("--dequantize") == 1
    view = mount("--dequantize", "--weights", "1,2", *folders)
    for path, dtype in (("", "bfloat16"), ("@dtype:float64", "float64")):
        expected = {NAME: to_torch(average(values, [1, 2], dtype=dtype))}
        assert_same(load_file(view / path / "model.safetensors"), expected)
    assert json.loads((view / "config.json").read_text()) == {"model_type": "toy"}
    assert_same(zarr.open(view / "@format:zarr3@dtype:float64@last:1")[NAME][:], values[1])


def test_a_quantised_model_is_averaged_with_a_plain_one_in_its_configs_dtype(tmp_path):
    state, settings, values = block_fp8()
    plain, norm = torch.randn(300, 700).bfloat16(), {"norm.weight": torch.randn(7)}
    first = write_folder(tmp_path / "a", {NAME: plain} | norm, {"text_config": {"dtype": "float16"}})
    config = {"text_config": {"quantization_config": settings, "dtype": "float16"}}
    second = write_folder(tmp_path / "b", state | norm, config, shards=3)
    (second / "hf_quant_config.json").write_text("{}")
    run("export", "--dequantize", first, second, tmp_path / "out")
    files = [name for name in list_tree(tmp_path / "out") if name.endswith(".safetensors")]
    shown = {name: tensor for file in files for name, tensor in load_file(tmp_path / "out" / file).items()}
    assert_same(shown, {NAME: to_torch(average([to_numpy(plain), values], dtype="float16"))} | norm)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"text_config": {"dtype": "float16"}}
    assert "hf_quant_config.json" not in list_tree(tmp_path / "out")


def test_pytorch_files_with_strided_codes(tmp_path):
    state, _, values = compressed(torch.int8, (1, 64), has_zeros=True)
    del state["attention.k_scale"]
    torch.save({"model": state | {NAME: state[NAME].T.contiguous().T}, "step": 5}, tmp_path / "in.pt")
    run("export", "--dequantize", "--dtype", "float64", tmp_path / "in.pt", tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt"), {"model": {NAME: to_torch(values)}, "step": 5})


@pytest.mark.parametrize(
    "settings, name",
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "pack-quantized"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, "fp4"),
        (NF4 | {"load_in_8bit": True}, "load_in_8bit"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, refused, settings, name):
    folder = save(tmp_path / "model", compressed(torch.int8, (1, 64))[0], settings)
    refused("--dequantize", folder, says=[name, folder])


@pytest.mark.parametrize(
    "make, change, words",
    [
        (block_fp8, {"layer.weight_scale_inv": None}, "lacks its scales"),
        (block_fp8, {"layer.weight_scale_inv": torch.ones(8, 3)}, "[8, 3]"),
        (block_fp8, {"layer.weight_scale_inv": torch.ones(3, 8, dtype=torch.uint8)}, "not floats"),
        (block_fp8, {NAME: torch.ones(300, 700)}, "weight_scale_inv"),
        (block_fp8, {"other.qweight": torch.ones(2, 2, dtype=torch.int32)}, "qweight"),
        (SCHEMES["fp8 by row"], {"layer.weight_scale": torch.ones(45, 4)}, "[45, 4]"),
        (SCHEMES["fp8 by row"], {"layer.weight_zero_point": torch.ones(3)}, "zero points"),
        (mxfp4, {f"{NAME}_scales": torch.ones(2, 37, 2, dtype=torch.uint8)}, "[2, 37, 2]"),
        (mxfp4, {f"{NAME}_scales": None}, "lacks its scales"),
        (nf4, {f"{NAME}.absmax": torch.ones(5)}, "absmax"),
        (nf4, {f"{NAME}.quant_map": None}, "quant_map"),
        (nf4, {NAME: torch.ones(9, 1, dtype=torch.uint8)}, "[33, 71]"),
        (lambda: nf4(blocksize=0), {}, "blocksize"),
        (lambda: nf4(nested=True), {f"{NAME}.nested_absmax": None}, "nested_absmax"),
    ],
)
def test_codes_that_do_not_fit_their_scales_are_refused(tmp_path, refused, make, change, words):
    state, settings, _ = make()
    state = {name: tensor for name, tensor in (state | change).items() if tensor is not None}
    refused("--dequantize", save(tmp_path / "model", state, settings), says=words)


def test_block_sizes_are_never_guessed_and_assets_may_not_bring_the_settings_back(tmp_path, refused):
    state, settings, _ = block_fp8()
    refused("--dequantize", write_file(tmp_path / "bare.safetensors", state), says="weight_block_size")
    folder = save(tmp_path / "model", state, settings)
    refused("--dequantize", "--assets", folder / "config.json", folder, says="quantization_config")


def test_mxfp4_agrees_with_transformers(tmp_path):
    state, settings, _ = mxfp4()
    run("export", "--dequantize", save(tmp_path / "model", state, settings), tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), {NAME: convert_moe_packed_tensors(*state.values())})


def test_transformers_loads_a_block_fp8_model_as_it_would_dequantize_it(tmp_path):
    model = tiny_model(0)
    state = dict(model.state_dict())
    for name in [name for name in state if name.endswith("proj.weight")]:
        codes, settings, _ = block_fp8(state[name].shape, (32, 32))
        state[name], state[f"{name}_scale_inv"] = codes.values()
    folder = save(tmp_path / "model", state, settings, **model.config.to_dict() | {"dtype": "float32"})
    run("export", "--dequantize", folder, tmp_path / "out")
    own = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(32, 32))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=own)
    assert_same(from_pretrained(tmp_path / "out").state_dict(), expected.state_dict())


@pytest.mark.opt_in
@pytest.mark.timeout(900)
def test_models_that_bitsandbytes_and_compressed_tensors_wrote(tmp_path):
    packages = ["bitsandbytes==0.51.0", "compressed-tensors==0.21.0", "loguru"]
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, *packages], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, SUPPORT / "quantise_worker.py", tmp_path / "models"], env=environment, check=True)
    expectations = sorted((tmp_path / "models").glob("*.pt"))
    assert len(expectations) == 6
    for path in expectations:
        run("export", "--dequantize", path.with_suffix(""), tmp_path / path.stem)
        assert_same(from_pretrained(tmp_path / path.stem).state_dict(), torch.load(path), path.stem)
