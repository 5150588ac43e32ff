"""One YAML file through mergekit, which is already running, and through avgfs export, which also waits for the disk."""

import subprocess
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import driver
import oracle
import real_mergekit
from compare import assert_same
from measure import MIB
from merge_oracle import merge

HIDDEN, INNER, TOKENS = 1024, 4096, 4096
LAYER_BYTES = 2 * HIDDEN * (4 * HIDDEN + 3 * INNER)
# mergekit holds the whole result, and sorts for a minute at this size.
LARGEST = 512 * MIB
MEMORY_BOUND = (256 + 128) * MIB  # The default cache, and the allowance on top of it.
AUDITED = "model.layers.0.self_attn.o_proj.weight"


def models(bench):
    """A Llama in bfloat16 as the base, and three others near it."""

    def write(folder):
        layers = max(1, min(bench.size, LARGEST) // LAYER_BYTES)
        sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 8, "vocab_size": TOKENS}
        config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=layers, **sizes)
        with torch.device("meta"):
            shapes = transformers.LlamaForCausalLM(config).state_dict()
        torch.manual_seed(0)
        base = {name: 0.02 * torch.randn(tensor.shape) for name, tensor in shapes.items()}
        for name in ("base", "a", "b", "c"):
            config.save_pretrained(folder / name)
            state = {key: (tensor + 0.002 * torch.randn(tensor.shape)).bfloat16() for key, tensor in base.items()}
            save_file(state, folder / name / "model.safetensors", metadata={"format": "pt"})

    return bench.dataset("llamas", write)


def export_watching_memory(recipe, output):
    peak = 0
    with subprocess.Popen([driver.AVGFS, "export", "-q", recipe, output]) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon:"))])
            time.sleep(0.002)
    assert process.returncode == 0 and peak
    return peak


def compare(bench, text, expected, target):
    """expected gives the oracle's value of one tensor from those of base, a, b and c."""
    folder = models(bench)
    recipe = folder / "merge.yml"
    recipe.write_text(text + "dtype: bfloat16\n")
    with real_mergekit.started(folder) as mergekit:
        # It imports more during its first merge.
        with bench.turn() as turn:
            warm_up = turn.scratch / "warm-up.yml"
            warm_up.write_text("merge_method: passthrough\nslices: [{sources: [{model: a, layer_range: [0, 1]}]}]")
            mergekit(warm_up, turn.scratch / "out")
        jobs = {
            "mergekit": lambda turn: mergekit(recipe, turn.scratch / "out"),
            "avgfs export": lambda turn: driver.run("export", "-q", recipe, turn.scratch / "out", timeout=600),
        }
        times = bench.race(jobs, [folder], runs=3)
    bench.target("speed against mergekit", times["mergekit"] / times["avgfs export"], "at least", target)
    with bench.turn() as turn:
        peak = export_watching_memory(recipe, turn.scratch / "out")
        paths = [turn.scratch / "out", *(folder / name for name in ("base", "a", "b", "c"))]
        got, *tensors = (load_file(path / "model.safetensors")[AUDITED].double().numpy() for path in paths)
        assert_same(got, oracle.round_once(expected(*tensors), "bfloat16").astype("float64"))
    bench.target("peak anonymous memory", peak / MIB, "under", MEMORY_BOUND / MIB, "MiB")


THREE = "models: [{model: a}, {model: b}, {model: c}]\n"
SPARSE = THREE + "base_model: base\nparameters: {weight: 0.5, density: 0.5}\n"


def sparse(method):
    return lambda base, *sources: merge(method, sources, base, name=AUDITED, weights=[0.5] * 3, density=0.5)


def row_linear(bench):
    """the mean of three Llamas"""
    text = THREE + "merge_method: linear\nparameters: {weight: 1}\n"
    compare(bench, text, lambda base, *sources: oracle.average(sources), 8)


def row_slerp(bench):
    """SLERP of two Llamas"""
    text = "merge_method: slerp\nbase_model: a\nmodels: [{model: b}]\nparameters: {t: 0.4}\n"
    compare(bench, text, lambda base, a, b, c: merge("slerp", [a, b], weights=[0.6, 0.4]), 6)


def row_dare_ties(bench):
    """DARE-TIES of three Llamas at density 0.5"""
    compare(bench, SPARSE + "merge_method: dare_ties\n", sparse("dare-ties"), 10)


def row_ties(bench):
    """TIES of three Llamas at density 0.5"""
    compare(bench, SPARSE + "merge_method: ties\n", sparse("ties"), 20)
