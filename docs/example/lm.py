"""A byte-level language model small enough for a laptop, on the reference text that comes with Python.

python lm.py train RUN_FOLDER [STEPS]    saves a checkpoint every 20 steps
python lm.py loss CHECKPOINT             prints the loss on the held-out tenth
"""

import sys
from pydoc_data.topics import topics

import torch
import transformers

CONTEXT = 64


def passages(held_out: bool) -> torch.Tensor:
    # Several topics repeat whole paragraphs, which must not land on both sides of the split.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    chosen = [paragraph for number, paragraph in enumerate(paragraphs) if (number % 10 == 0) == held_out]
    text = list("\n\n".join(chosen).encode())
    return torch.tensor(text[: len(text) - len(text) % CONTEXT]).reshape(-1, CONTEXT)


def train(folder: str, steps: int) -> None:
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=20,
        save_only_model=True,
        learning_rate=5e-3,
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,
        use_cpu=True,
        report_to=[],
    )
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in passages(held_out=False)]
    transformers.Trainer(model, arguments, train_dataset=dataset).train()


def held_out_loss(checkpoint: str) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    tokens = passages(held_out=True)
    with torch.no_grad():
        return float(model(tokens, labels=tokens).loss)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["train", folder, *steps]:
            train(folder, int(steps[0]) if steps else 800)
        case ["loss", checkpoint]:
            print(f"{held_out_loss(checkpoint):.4f}")
        case _:
            sys.exit(__doc__)
