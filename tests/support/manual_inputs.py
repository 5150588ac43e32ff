"""The checkpoints and programs that the manual's examples take for granted. Each is made if a page names it."""

import functools
import re
from pathlib import Path

import peft
import torch

import gguf_files
from checkpoints import write_folder, write_json
from driver import AVGFS
from hf_models import tiny_model
from oracle import average_states

STEPS = range(1000, 10001, 1000)
MODELS = ["base", "tuned", "math", "code", "chat", "seed1", "seed2", "seed3"]
ADAPTERS = ["lora1", "lora2", "lora3", "math-lora", "code-lora"]
FP8_MODELS = ["fp8-a", "fp8-b"]
GGUF_MODELS = ["first-Q8_0.gguf", "second-Q8_0.gguf"]
SCORERS = ["eval.py", "evaluate.py", "eval.sh", "bin/lm_eval", "bin/apptainer", "bin/docker"]

# Stands in for evaluations, and for programs that are too large to install. It fails unless it was handed a model.
SCORER = """#!/usr/bin/env python
import os, re, sys
paths = [re.sub(r"^.*?=|,.*|:/model.*", "", word) for word in sys.argv[1:]]
(model,) = [path for path in paths if os.path.isfile(path + "/model.safetensors")]
with open("scored", "a") as log:
    print(model, file=log)
if "--output_path" in sys.argv:
    with open(sys.argv[sys.argv.index("--output_path") + 1] + "/results_1.json", "w") as results:
        results.write('{"results": {"hellaswag": {"acc,none": 0.25, "acc_norm,none": 0.5}}}')
print(f"acc=0.{len(open('scored').readlines()):04}")
"""
# Examples are often alternatives, so a later mount at mnt replaces the earlier one.
REMOUNTING_AVGFS = f"""#!/bin/sh
for last; do :; done
if [ "$last" = mnt ] && [ "$1" != unmount ] && [ -e mnt/.avgfs ]; then '{AVGFS}' unmount --lazy mnt; fi
exec '{AVGFS}' "$@"
"""

model = functools.cache(tiny_model)


def write_program(path, text):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def write_run(folder):
    for seed, step in enumerate(STEPS):
        checkpoint = Path(folder, f"checkpoint-{step}")
        model(seed).save_pretrained(checkpoint)
        state = {"global_step": step, "log_history": [{"step": step, "eval_loss": 1 / step}]}
        write_json(checkpoint / "trainer_state.json", state)


def run_average(last):
    return average_states([model(seed).state_dict() for seed in range(len(STEPS))][-last:])


def write_model(name):
    model(MODELS.index(name)).save_pretrained(name)


def write_adapter(name):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny_model(ADAPTERS.index(name)), config).save_pretrained(name)


def write_fp8(name):
    plain = model(FP8_MODELS.index(name))
    state = dict(plain.state_dict())
    for key in [key for key in state if key.endswith("proj.weight")]:
        state[key], state[f"{key}_scale_inv"] = (state[key] * 64).to(torch.float8_e4m3fn), torch.full((1, 1), 1 / 64)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_folder(Path(name), state, plain.config.to_dict() | {"quantization_config": settings})


def write_gguf(name):
    gguf_files.write(Path(name), {"output.weight": gguf_files.random_blocks(GGUF_MODELS.index(name), "Q8_0")})


WRITERS = {"run": write_run, "runs/llm": write_run} | dict.fromkeys(MODELS, write_model)
WRITERS |= dict.fromkeys(ADAPTERS, write_adapter) | dict.fromkeys(FP8_MODELS, write_fp8)
WRITERS |= dict.fromkeys(GGUF_MODELS, write_gguf)


def write_missing(code):
    write_program("bin/avgfs", REMOUNTING_AVGFS)
    for name in SCORERS:
        if not Path(name).exists():
            write_program(name, SCORER)
    for name, write in WRITERS.items():
        if re.search(rf"(?<![\w-]){name}(?![\w-])", code) and not Path(name).exists():
            write(name)
