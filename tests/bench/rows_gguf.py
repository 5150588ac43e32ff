import gguf
import torch

import dense
import gguf_files
import oracle

# The size of Llama 3's vocabulary, which every source's header holds.
KEYS = {"tokenizer.ggml.tokens": [f"token{n}" for n in range(128256)]}


def sources(bench, plain):
    """The same tensors as GGUF."""

    def write(folder):
        for path in plain:
            arrays = {name: oracle.to_numpy(tensor) for name, tensor in dense.mapped(path).items()}
            gguf_files.write(folder / f"{path.stem}.gguf", arrays, KEYS)

    return sorted(bench.dataset("gguf-bfloat16", write).iterdir())


def load(turn, path, places):
    """Maps the file, as llama.cpp does. The places are known, since gguf's reader takes seconds over a vocabulary."""
    data = turn.keep(torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8))
    return {name: data[start:end].view(torch.bfloat16).view(shape).clone() for name, start, end, shape in places}


def row_warm_4(bench):
    """four bfloat16 sources in the page cache"""
    plain = dense.sources(bench)
    paths = {"safetensors": plain, "GGUF": sources(bench, plain)}
    tensors = gguf.GGUFReader(paths["GGUF"][-1]).tensors
    places = [(t.name, t.data_offset, t.data_offset + t.n_bytes, t.shape[::-1].tolist()) for t in tensors]
    jobs = {
        "safetensors": dense.avgfs(plain),
        "GGUF": lambda turn: load(turn, turn.mount(*paths["GGUF"]) / "averaged.gguf", places),
    }
    bench.audit(jobs["GGUF"], dense.expected(plain))
    times = bench.race(jobs, paths)
    bench.target("time against safetensors", times["GGUF"] / times["safetensors"], "at most", 1.25)
