"""A tiny Llama, saved and loaded by transformers."""

import torch
import transformers
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(24).reshape(2, 12)


def tiny_model(seed, dtype=torch.float32, tied=False):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=500, tie_word_embeddings=tied, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def save_all(folder, models, **options):
    for step, model in enumerate(models, 1):
        model.save_pretrained(folder / f"checkpoint-{step}", **options)
    return sorted(folder.iterdir())


def from_pretrained(path):
    model, report = AutoModelForCausalLM.from_pretrained(str(path), output_loading_info=True)
    assert not any(report.values()), report
    return model
