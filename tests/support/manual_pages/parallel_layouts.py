from pathlib import Path

from checkpoints import random_state, write_json
from parallel_runs import random_model, save_pipeline, save_zero


def prepare(names):
    for step in range(1, 6):
        save_pipeline(Path("run"), random_model(step, layers=4), step=step)
        save_zero(Path("zero-run"), [random_state(step)], stage=2, step=step)
    write_json(Path("tokenizer/tokenizer_config.json"), {"tokenizer_class": "BloomTokenizerFast"})
