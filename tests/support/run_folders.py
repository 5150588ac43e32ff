"""Tiny checkpoints whose one tensor holds a mark, so that an average shows which of them went into it."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import driver

OPTIMISER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def marked(mark):
    return {"w": torch.full((2,), float(mark))}


def put(path, content, metadata=None):
    """Text as it is; anything else in the format that the extension names, or with torch.save."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str) or path.suffix == ".json":
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    elif path.suffix == ".safetensors":
        save_file(content, path, metadata)
    else:
        torch.save(content, path)
    return path


def selected(*args, **options):
    """The marks of the sources that the arguments select, oldest first, and their steps. There must be no warning."""
    done = driver.run("plan", "-q", "--json", *args, **options)
    assert done.stderr == ""
    sources = json.loads(done.stdout)["sources"]
    return [mark_of(Path(source["path"])) for source in sources], [source["step"] for source in sources]


def marks(*args, **options):
    return selected(*args, **options)[0]


def mark_of(path):
    if path.is_dir():
        return mark_of(next(file for file in sorted(path.rglob("*model*")) if file.suffix in (".safetensors", ".ckpt")))
    state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=False)
    while "w" not in state:
        state = next(value for value in state.values() if isinstance(value, dict))
    return state["w"][0].item()


def average(*args):
    """The mark of the exported average."""
    with tempfile.TemporaryDirectory() as folder:
        driver.run("export", *args, f"{folder}/out.safetensors")
        return next(tensor for name, tensor in load_file(f"{folder}/out.safetensors").items() if name[-1] == "w")[0]


def refusal(*args, says=(), status=1, **options):
    message = driver.run("plan", "-q", "--json", *args, status=status, **options).stderr
    for words in [says] if isinstance(says, str) else says:
        assert words in message
    return message


def advised(message):
    """The marks that each command in a refusal selects, when it is pasted into a shell."""
    results = []
    for line in message.splitlines():
        if line.strip().startswith(str(driver.AVGFS)):
            output = subprocess.check_output(["sh", "-c", line], cwd=os.getcwd())
            results.append([mark_of(Path(source["path"])) for source in json.loads(output)["sources"]])
    return results
