"""Builds tiny Megatron-DeepSpeed and ZeRO checkpoints, and puts Megatron ranks back together.

A model is a dict of layers, each a dict of whole tensors: "embedding", 0, 1, ..., "norm" and perhaps "head".
"""

import argparse
import enum
import re
from collections import OrderedDict

import torch

import oracle

ROWS = ("word_embeddings.weight", "lm_head.weight", "self_attention.query_key_value.", "mlp.dense_h_to_4h.")
COLUMNS = ("self_attention.dense.weight", "mlp.dense_4h_to_h.weight")


class PositionEmbeddingType(enum.Enum):
    rotary = 1
    absolute = 2
    alibi = 3


ENUM_FORMS = {
    "by value": lambda member, protocol: (type(member), (member.value,)),
    "by name, as in Python 3.11.2": lambda member, protocol: (getattr, (type(member), member.name)),
}


def axis_of(key):
    """The axis along which ranks hold different parts, or None for a replica."""
    return 0 if key.startswith(ROWS) else 1 if key in COLUMNS else None


def halves_of(key, gated):
    return 2 if gated and "dense_h_to_4h" in key else 1


def cut(key, whole, rank, degree, gated=False):
    axis = axis_of(key)
    if axis is None:
        return whole.clone()
    return torch.cat([half.chunk(degree, axis)[rank] for half in whole.chunk(halves_of(key, gated))], axis)


def join(key, parts, gated=False):
    axis, halves = axis_of(key), halves_of(key, gated)
    if axis is None:
        assert all(torch.equal(part, parts[0]) for part in parts), f"replicas of {key} differ"
        return parts[0]
    return torch.cat([part.chunk(halves)[half] for half in range(halves) for part in parts], axis)


def random_model(seed=0, *, hidden=8, layers=2, vocabulary=16, width=None, dtype=torch.bfloat16, gated=False):
    generator = torch.Generator().manual_seed(seed)
    width = width or 4 * hidden

    def affine(prefix, *shape):
        shapes = {"weight": shape, "bias": shape[:1]}
        return {prefix + key: torch.randn(size, generator=generator).to(dtype) for key, size in shapes.items()}

    words = affine("", vocabulary, hidden)["weight"]
    model = {"embedding": {"word_embeddings.weight": words, **affine("word_embeddings.norm.", hidden)}}
    for block in range(layers):
        model[block] = {
            **affine("input_layernorm.", hidden),
            **affine("self_attention.query_key_value.", 3 * hidden, hidden),
            **affine("self_attention.dense.", hidden, hidden),
            **affine("post_attention_layernorm.", hidden),
            **affine("mlp.dense_h_to_4h.", width * (2 if gated else 1), hidden),
            **affine("mlp.dense_4h_to_h.", hidden, width),
        }
    model["norm"] = affine("", hidden)
    return model


def bloom_name(layer, key):
    if layer == "embedding":
        return key.replace("word_embeddings.norm.", "word_embeddings_layernorm.")
    return f"ln_f.{key}" if layer == "norm" else f"h.{layer}.{key}"


def bloom_state(model):
    return {bloom_name(layer, key): tensor for layer in model for key, tensor in model[layer].items()}


def average_models(models, weights=None):
    return {layer: oracle.average_states([model[layer] for model in models], weights) for layer in models[-1]}


def layer_path(folder, position, rank):
    return folder / f"layer_{position:02d}-model_{rank:02d}-model_states.pt"


def edit_file(path, change):
    content = torch.load(path, weights_only=False)
    change(content)
    torch.save(content, path)


def save_pipeline(run, model, *, step=100, tp=2, pp=1, fork="bigscience", drift=None, state=(), **arguments):
    """Writes one tag folder and returns it. drift(layer, key, rank, tensor) may alter what a rank holds.

    state overrides entries of the mp_rank files, and the other keywords those of their args; `...` removes one.
    """
    folder = run / f"global_step{step}"
    folder.mkdir(parents=True)
    layers = sum(isinstance(layer, int) for layer in model)
    first, norm = (3, layers + 4) if fork == "bigscience" else (2, layers + 2)
    gated = bool(arguments.get("swiglu") or arguments.get("glu_activation"))
    for layer, tensors in model.items():
        position = first + layer if isinstance(layer, int) else {"embedding": 1, "norm": norm, "head": norm + 1}[layer]
        for rank in range(tp):
            held = OrderedDict((key, cut(key, whole, rank, tp, gated)) for key, whole in tensors.items())
            if drift:
                held = OrderedDict((key, drift(layer, key, rank, tensor)) for key, tensor in held.items())
            torch.save(held, layer_path(folder, position, rank))

    words = model["embedding"]["word_embeddings.weight"]
    arguments = {
        "num_layers": layers,
        "hidden_size": words.shape[1],
        "num_attention_heads": 4,
        "padded_vocab_size": words.shape[0],
        "make_vocab_size_divisible_by": 1,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "world_size": tp * pp,
        "params_dtype": words.dtype,
        "position_embedding_type": PositionEmbeddingType.alibi,
        "glu_activation": None,
        "layernorm_epsilon": 1e-5,
        "consumed_train_samples": 8 * step,
        "consumed_valid_samples": 16,
        "consumed_train_tokens": 64 * step,
        **arguments,
    }
    state = {
        "module": None,
        "global_steps": step,
        "args": argparse.Namespace(**{key: value for key, value in arguments.items() if value is not ...}),
        "checkpoint_version": 3.0,
        "iteration": step,
        "tokens": 64 * step,
        "checkpoint_info": {"padded_vocab_size": words.shape[0], "original_vocab_size": words.shape[0]},
        "torch_rng_state": torch.full((2000,), step % 256, dtype=torch.uint8),
        **dict(state),
    }
    state = {key: value for key, value in state.items() if value is not ...}
    for rank in range(tp * pp):
        torch.save(state, folder / f"mp_rank_{rank:02d}_model_states.pt")
        shard = {"optimizer_state_dict": {"single_partition_of_fp32_groups": [torch.ones(4)]}}
        torch.save(shard, folder / f"bf16_zero_pp_rank_0_mp_rank_{rank:02d}_optim_states.pt")
    (run / "latest").write_text(folder.name)
    return folder


def load_megatron(view, tp=1, pp=1):
    """The files of a Megatron tree, by stage and then rank."""
    tracker = (view / "latest_checkpointed_iteration.txt").read_text()
    folder = view / (tracker if tracker == "release" else f"iter_{int(tracker):07d}")
    names = [[f"mp_rank_{t:02d}" + (f"_{p:03d}" if pp > 1 else "") for t in range(tp)] for p in range(pp)]
    assert sorted(path.name for path in folder.iterdir()) == sorted(sum(names, []))
    return [[torch.load(folder / name / "model_optim_rng.pt", weights_only=False) for name in row] for row in names]


def reassemble(stages, gated=False):
    """The whole model that load_megatron's files hold."""
    held = {}
    for stage, files in enumerate(stages):
        for file in files:
            language_model = file["model"]["language_model"]
            encoder = language_model["encoder"]
            blocks = len({key.split(".")[1] for key in encoder if key.startswith("layers.")})
            found = [("embedding", key, tensor) for key, tensor in language_model["embedding"].items()]
            found += [("head", f"lm_head.{key}", t) for key, t in language_model.get("output_layer", {}).items()]
            for name, tensor in encoder.items():
                block, key = re.fullmatch(r"(?:layers\.(\d+)|final_layernorm)\.(.*)", name).groups()
                found.append(("norm" if block is None else stage * blocks + int(block), key, tensor))
            for layer, key, tensor in found:
                held.setdefault(layer, {}).setdefault(key, []).append(tensor)
    return {layer: {key: join(key, parts, gated) for key, parts in keys.items()} for layer, keys in held.items()}


class ZeroStageEnum(int, enum.Enum):
    optimizer_states = 1
    gradients = 2
    weights = 3


def padded_share(tensor, rank, world):
    share = -(-tensor.numel() // world)
    return torch.nn.functional.pad(tensor.flatten(), (0, share * world - tensor.numel())).chunk(world)[rank].clone()


def save_zero(run, groups, *, stage, world=2, step=10, buffers=(), frozen=(), shared=()):
    """Lays out float32 parameter groups as DeepSpeed does; test_deepspeed_package.py checks real saves."""
    folder = run / f"global_step{step}"
    folder.mkdir(parents=True)
    buffers, frozen, shared = dict(buffers), dict(frozen), dict(shared)
    module = OrderedDict({name: tensor.half() for group in groups for name, tensor in group.items()} | frozen)
    module |= {alias: module[owner] for alias, owner in shared.items()}
    for rank in range(world):
        state = {
            "module": {name: tensor if stage < 3 else tensor.new_empty(0) for name, tensor in module.items()} | buffers,
            "buffer_names": list(buffers),
            "param_shapes": [OrderedDict((name, tensor.shape) for name, tensor in group.items()) for group in groups],
            "frozen_param_shapes": {name: tensor.shape for name, tensor in frozen.items()} if stage > 1 else None,
            "frozen_param_fragments": frozen if stage > 1 else None,
            "shared_params": shared,
            "global_steps": step,
            "dp_world_size": world,
            "mp_world_size": 1,
        }
        optimizer = {"zero_stage": ZeroStageEnum(stage), "partition_count": [world] * len(groups)}
        if stage == 3:
            state["frozen_param_fragments"] = {name: padded_share(t, rank, world) for name, t in frozen.items()}
            flats = [torch.cat([padded_share(tensor, rank, world) for tensor in group.values()]) for group in groups]
            optimizer |= {"partition_count": world, "fp32_flat_groups": flats}
            torch.save(state, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        else:
            flats = [torch.cat([tensor.flatten() for tensor in group.values()]) for group in groups]
            shares = [2 * -(-flat.numel() // (2 * world)) for flat in flats]
            optimizer["single_partition_of_fp32_groups"] = [
                flat[rank * share : (rank + 1) * share].clone() for flat, share in zip(flats, shares)
            ]
            torch.save(state, folder / "mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    (run / "latest").write_text(folder.name)
    return folder
