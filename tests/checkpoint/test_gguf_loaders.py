"""GGUF views in the programs that run them. The opt-in tests need micromamba, and download two small models."""

import json
import math
import os
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import driver
from compare import assert_same
from gguf_files import read, write
from oracle import average_states

pytestmark = pytest.mark.unsanitized
MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "vocab_size": "vocab_size",
}


def convert(path, state, config, keys, dtype, **options):
    """Writes a transformers Llama as llama.cpp wants it, with the two halves of each head's rows interleaved."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    tensors = {}
    for name, tensor in state.items():
        if re.search("[qk]_proj", name):
            tensor = tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        tensors[names.get_name(name, [".weight"])] = tensor.astype(dtype if tensor.ndim > 1 else np.float32)
    return write(path, tensors, {f"llama.{key}": config[own] for key, own in SETTINGS.items()} | keys, **options)


def test_transformers_loads_a_view(tmp_path, mount):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config, states = LlamaConfig(vocab_size=16, **sizes), []
    for step in range(2):
        torch.manual_seed(step)
        states.append(LlamaForCausalLM(config).state_dict())
        arrays = {name: tensor.numpy() for name, tensor in states[-1].items()}
        convert(tmp_path / f"step-{step}.gguf", arrays, config.to_dict(), {}, np.float32)
    model = LlamaForCausalLM.from_pretrained(mount(tmp_path).path, gguf_file="averaged.gguf", dtype=torch.float32)
    assert_same(model.state_dict(), average_states(states))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Runs a program of llama.cpp. $LLAMA_CPP may name the prefix of an installed one."""
    prefix = Path(os.environ.get("LLAMA_CPP") or tmp_path_factory.mktemp("llama") / "prefix")
    if not prefix.exists():
        subprocess.run(
            ["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge", "llama.cpp=*=cpu*"], check=True
        )

    def call(program, *args):
        command = [prefix / f"bin/llama-{program}", *map(str, args)]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        assert result.returncode == 0, result.stdout
        return result.stdout

    return call


def convert_download(model, path):
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors", "merges.txt"]))
    config, vocabulary = (json.loads((folder / name).read_text()) for name in ("config.json", "vocab.json"))
    keys = {
        "general.file_type": 1,
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.merges": (folder / "merges.txt").read_text().splitlines()[1:],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }
    return convert(path, load_file(folder / "model.safetensors"), config, keys, np.float16)


@pytest.mark.opt_in
@pytest.mark.timeout(1200)
def test_llama_cpp_runs_the_average_of_two_real_models(llama, tmp_path, mount, refused):
    def perplexity(path):
        text = driver.REPOSITORY / "docs/architecture.md"
        output = llama("perplexity", "-m", path, "-f", text, "-c", 128, "-b", 128, "--chunks", 2, "-t", 1)
        return float(re.search(r"PPL = ([\d.]+)", output)[1])

    base, chat = (convert_download(model, tmp_path / f"{name}.gguf") for model, name in zip(MODELS, ("base", "chat")))
    refused(base, chat, says=["tokenizer.ggml.eos_token_id", "--template"])
    view = mount("--template", "1", base, chat, lifetime=1200)
    driver.run("export", "--template", "1", base, chat, exported := tmp_path / "exported.gguf")
    mounted, sources = perplexity(view / "averaged.gguf"), [perplexity(base), perplexity(chat)]
    print(f"perplexity: sources {sources}, average {mounted}")
    assert mounted == perplexity(exported) and mounted not in sources and mounted < max(sources) < 1000
    assert mounted == perplexity(view / "@shard-size:100M/model-00001-of-00003.gguf")
    assert math.isclose(mounted, perplexity(view / "@dtype:q8_0/averaged.gguf"), rel_tol=0.05)

    llama("quantize", base, tmp_path / "theirs.gguf", "Q8_0", 1)
    assert_same(read(view / "@pick:0@template:0@dtype:q8_0/averaged.gguf"), read(tmp_path / "theirs.gguf"))

    llama("quantize", chat, tmp_path / "small.gguf", "Q4_K_M", 1)
    llama("gguf-split", "--split-max-tensors", 150, tmp_path / "small.gguf", tmp_path / "small")
    mixed = mount("--dequantize", "--template", "1", base, tmp_path / "small-00001-of-00002.gguf", lifetime=1200)
    assert math.isclose(mounted, perplexity(mixed / "averaged-00001-of-00002.gguf"), rel_tol=0.1)
