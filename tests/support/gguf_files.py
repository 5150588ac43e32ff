"""GGUF files, written and read by the gguf package."""

from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

import oracle

TOKENS = ["<s>", "</s>", "a", "b", "é", "▁c"]
SHAPES = {
    "token_embd.weight": (6, 64),
    "position_embd.weight": (4, 64),
    "blk.0.attn_norm.weight": (64,),
    "blk.0.attn_q.weight": (64, 64),
    "blk.0.attn_q.bias": (64,),
    "blk.0.ffn_gate_inp.weight": (2, 64),
    "blk.0.ffn_down.weight": (5, 7),
    "blk.1.ffn_up_exps.weight": (2, 3, 32),
    "cls.weight": (1, 64),
}
# What llama.cpp accepts in a type narrower than float32.
MATRICES = ["token_embd.weight", "blk.0.attn_q.weight", "blk.0.ffn_down.weight", "blk.1.ffn_up_exps.weight"]
KEYS = {
    "general.name": "tiny",
    "general.file_type": 1,
    "llama.block_count": 2,
    "llama.rope.freq_base": 10000.0,
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.eos_token_id": 1,
}
# Where a block holds its float16 factors.
FACTORS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)} | dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


class Blocks(NamedTuple):
    type: Type
    data: np.ndarray

    def values(self):
        return gguf.dequantize(self.data, self.type)


def random_blocks(seed, name, rows=3, columns=512):
    """Random codes, with factors of either sign that are finite."""
    random = np.random.default_rng(seed)
    elements, size = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = random.integers(0, 256, (rows * columns // elements, size), np.uint8)
    for at in FACTORS.get(name, (0,)):
        blocks[:, at : at + 2] = random.normal(0, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return Blocks(Type[name], blocks.reshape(rows, -1))


def random_tensors(seed, dtype=np.float16, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {
        name: random.normal(size=shape).astype(dtype if name in MATRICES else np.float32)
        for name, shape in shapes.items()
    }


def write(path, tensors, keys=KEYS, architecture="llama", alignment=None, **options):
    """Keys whose value is None are left out. Returns the path of the file, or of its first part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, Blocks):
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
        elif tensor.dtype == oracle.BFLOAT16:
            writer.add_tensor(name, tensor.view(np.uint8), raw_dtype=Type.BF16)
        else:
            writer.add_tensor(name, tensor)
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def read(*paths):
    """The tensors of a file, or of all parts."""
    tensors = {}
    for tensor in (tensor for path in paths for tensor in gguf.GGUFReader(path).tensors):
        data = np.array(tensor.data)
        if tensor.tensor_type == Type.BF16:
            data = data.view(oracle.BFLOAT16)
        tensors[tensor.name] = Blocks(tensor.tensor_type, data) if data.dtype == np.uint8 else data
    return tensors


def read_keys(path):
    fields = gguf.GGUFReader(path).fields
    return {name: field.contents() for name, field in fields.items() if not name.startswith("GGUF.")}


def as_q8_0(values):
    return Blocks(Type.Q8_0, gguf.quantize(values, Type.Q8_0))
