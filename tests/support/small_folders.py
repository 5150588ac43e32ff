"""Tiny checkpoints in the working folder, their export, and the command that a refusal ends with."""

import json
import shlex
from pathlib import Path

import torch
from safetensors.torch import load_file

import driver
from checkpoints import write_file

OUT = Path("out")


def put(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".json":
        path.write_text(json.dumps(content))
    elif path.suffix == ".safetensors":
        write_file(path, content)
    else:
        torch.save(content, path)
    return path


def put_each(contents, pattern="{}.pt"):
    return [put(pattern.format(name), content) for name, content in zip("abcdef", contents)]


def read(path):
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=False)


def result():
    """The contents of the one model in OUT."""
    (path,) = (path for path in OUT.iterdir() if path.suffix in (".safetensors", ".pt", ".bin"))
    return read(path)


def export(*args):
    """The result of an export that has nothing to warn of."""
    assert driver.run("export", "-q", "--force", *args, OUT).stderr == ""
    return result()


def refusal(*args, says=()):
    message = driver.run("export", "-q", "--force", *args, OUT, status=1).stderr
    for words in says:
        assert str(words) in message
    return message


def advised_words(message):
    """The arguments of the command on the last line; None if it is no command."""
    line = message.splitlines()[-1]
    return shlex.split(line)[1:] if line.lstrip().startswith(str(driver.AVGFS)) else None


def follow_advice(message):
    driver.run(*advised_words(message))
    return result()
