"""Tiny Llamas and mergekit recipes for them, shared by the tests with and without mergekit itself."""

import json

import numpy as np
from safetensors.numpy import save_file

HIDDEN, INNER, TOKENS = 8, 12, 20
LAYER = {f"self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"}
LAYER |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
LAYER |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}


def llama_state(seed, layers=4, dtype=np.float32):
    shapes = {"model.embed_tokens": (TOKENS, HIDDEN)}
    shapes |= {f"model.layers.{n}.{part}": shape for n in range(layers) for part, shape in LAYER.items()}
    shapes |= {"model.norm": (HIDDEN,), "lm_head": (TOKENS, HIDDEN)}
    shared, own = np.random.default_rng(0), np.random.default_rng(seed + 1)
    return {
        f"{name}.weight": (shared.normal(size=shape) + 0.4 * own.normal(size=shape)).astype(dtype)
        for name, shape in shapes.items()
    }


def save_llama(folder, state, **settings):
    folder.mkdir(parents=True)
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "vocab_size": TOKENS,
        "num_attention_heads": 2,
        "num_hidden_layers": sum(name.endswith("input_layernorm.weight") for name in state),
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config | settings, indent=2))


TIES = """\
merge_method: ties  # Kept: the larger changes, où qu'ils soient
base_model: base
models:
  - model: base
  - model: math
    parameters:
      density: [1, 0.6, 0.2]
      weight:
        - {filter: self_attn, value: [0.2, 0.9]}
  - model: code
    parameters:
      weight: 0.7
parameters:
  weight:
    - filter: mlp
      value: 0.25
    - value: 0.5
  density: 0.5
  lambda: 1.5
  normalize: false
  int8_mask: true
"""

SLERP = """\
merge_method: slerp
base_model: code
slices:
  - sources:
      - {model: math, layer_range: [0, 4]}
      - {model: code, layer_range: [0, 4]}
parameters:
  t:
    - {filter: q_proj, value: [0, 0.8, 0.3]}
    - {filter: '*', value: 0.3}
"""

STACK = """\
merge_method: passthrough
slices:
  - sources: [{model: math, layer_range: [0, 3]}]
  - sources:
      - model: math
        layer_range: [1, 3]
        parameters:
          scale:
            - {filter: down_proj, value: 0}
            - {filter: layers.2.self_attn, value: 0.5}
  - sources: [{model: code, layer_range: [2, 4]}]
"""

SLICED_SUMS = """\
merge_method: task_arithmetic
base_model: base
slices:
  - sources:
      - {model: base, layer_range: [0, 3]}
      - {model: math, layer_range: [1, 4], parameters: {weight: [0.1, 0.9]}}
  - sources:
      - {model: base, layer_range: [1, 2]}
  - sources:
      - {model: code, layer_range: [2, 4]}
      - {model: math, layer_range: [2, 4], parameters: {weight: 0.3}}
      - {model: base, layer_range: [2, 4]}
    parameters: {weight: 0.6, lambda: [1, 2]}
parameters: {weight: 9}
"""
