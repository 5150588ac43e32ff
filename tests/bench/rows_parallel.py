import torch

import dense
from parallel_runs import axis_of, bloom_name, layer_path, random_model, save_pipeline

RANKS = 4
LAYERS = 8
FIRST_BLOCK = 3


def write_checkpoint(folder, size):
    """About `size` bytes of bfloat16, of which a block takes 12 H^2 elements and the embedding the rest."""
    hidden = 2048 if size >= 1 << 30 else 512
    vocabulary = (size // 2 - LAYERS * 12 * hidden**2) // hidden
    model = random_model(hidden=hidden, layers=LAYERS, vocabulary=vocabulary)
    save_pipeline(folder, model, step=1, tp=RANKS, num_attention_heads=16)


def joined(tag, layers):
    """Joins the ranks of each layer. Replicas are averaged in their own dtype, which is exact for four equal ones."""
    state = {}
    for layer in layers:
        position = {"embedding": 1, "norm": LAYERS + 4}.get(layer) or FIRST_BLOCK + layer
        ranks = [dense.mapped(layer_path(tag, position, rank)) for rank in range(RANKS)]
        for key in ranks[0]:
            parts, axis = [rank[key] for rank in ranks], axis_of(key)
            state[bloom_name(layer, key)] = torch.stack(parts).mean(0) if axis is None else torch.cat(parts, axis)
    return state


def row_bloom(bench):
    """one bfloat16 checkpoint of four tensor-parallel ranks in the page cache, shown as BLOOM"""
    tag = bench.dataset("pipeline", lambda folder: write_checkpoint(folder, bench.size)) / "global_step1"

    def avgfs(turn):
        return dense.load(turn, turn.mount("--layout", "bloom", tag) / "model.safetensors")

    def script(turn):
        output = turn.scratch / "model.safetensors"
        dense.SAVERS[output.suffix](turn.keep(joined(tag, ["embedding", *range(LAYERS), "norm"])), output)
        return dense.load(turn, output)

    bench.audit(avgfs, joined(tag, [LAYERS - 1]))
    times = bench.race({"avgfs": avgfs, "script": script}, [tag])
    bench.target("speed against the script", times["script"] / times["avgfs"], "at least", 2)
