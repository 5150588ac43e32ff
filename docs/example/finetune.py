"""Fine-tunes distilgpt2 briefly on the reference text that comes with Python.

It writes six checkpoints to run/, and to tasks/ two tasks for lm-evaluation-harness: "choose" and "confirm". Each has
passages of its own, which training never saw. A passage's loss is that of its second half, given the first.
"""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import transformers

MODEL = "distilbert/distilgpt2"
TOKENS, STEPS, BATCH, EXAMPLES = 32, 48, 2, 48
TASK = """task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: tasks/{name}.jsonl}}}}
test_split: test
output_type: loglikelihood
doc_to_text: start
doc_to_target: rest
target_delimiter: ""
process_results: !function loss.of_passage
metric_list: [{{metric: loss, aggregation: mean, higher_is_better: false}}]
"""
LOSS = f'def of_passage(passage, results):\n    return {{"loss": -results[0][0] / {TOKENS // 2}}}\n'


def main() -> None:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    # Several topics repeat whole paragraphs, which must not land on both sides of a split.
    paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    encoded = [tokenizer(paragraph)["input_ids"] for paragraph in sorted(paragraphs) if paragraph[:1].isalpha()]
    passages = [list(start) for start in dict.fromkeys(tuple(each[:TOKENS]) for each in encoded if len(each) >= TOKENS)]
    random.shuffle(passages)

    Path("tasks").mkdir(exist_ok=True)
    Path("tasks/loss.py").write_text(LOSS)
    for name in ("choose", "confirm"):
        own, passages = passages[:EXAMPLES], passages[EXAMPLES:]
        halves = [(tokenizer.decode(each[: TOKENS // 2]), tokenizer.decode(each[TOKENS // 2 :])) for each in own]
        lines = [json.dumps({"start": start, "rest": rest}) + "\n" for start, rest in halves]
        Path(f"tasks/{name}.jsonl").write_text("".join(lines))
        Path(f"tasks/{name}.yaml").write_text(TASK.format(name=name))

    arguments = transformers.TrainingArguments(
        "run",
        max_steps=STEPS,
        save_steps=STEPS // 6,
        save_only_model=True,
        learning_rate=3e-4,
        lr_scheduler_type="constant",
        per_device_train_batch_size=BATCH,
        use_cpu=True,
        report_to=[],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in passages]
    tokenizer.pad_token = tokenizer.eos_token
    transformers.Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train()


if __name__ == "__main__":
    main()
