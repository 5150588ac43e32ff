"""The manual's commands are run, and its lists of options are whole."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import lightning.pytorch.callbacks
import pytest
import torch
import transformers

from checkpoints import load, write_json
from compare import assert_same, linked_paths
from driver import AVGFS, REPOSITORY, detach, is_mounted, run
from hf_models import save_all, tiny_model
from lightning_runs import Regressor, fit
from nemo_archives import WEIGHTS, read_nemo, write_nemo
from oracle import average_states

COMMANDS = ["mount", "exec", "export", "plan", "unmount"]

# Stands in for programs that are too large to install. It fails unless it was handed a model.
STAND_IN = """#!/bin/sh
for word; do
    path=${word#pretrained=}
    path=${path%%,*}
    [ -f "${path%%:/model*}/model.safetensors" ] && exec echo "$0 scored 0.5"
done
exit 1
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("lm_eval", "apptainer", "docker"):
        (tmp_path / "bin" / name).write_text(STAND_IN)
        (tmp_path / "bin" / name).chmod(0o755)
    folders = [tmp_path / "bin", AVGFS.parent, REPOSITORY / "mount-scripts", Path(sys.executable).parent]
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    yield [load(folder) for folder in save_all(tmp_path / "run", map(tiny_model, range(4)))]
    if is_mounted(tmp_path / "mnt"):
        detach(tmp_path / "mnt")


def follow_page(page, **names):
    """Runs the page's fenced blocks in order. Indented blocks are output, or not for here."""
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", (REPOSITORY / page).read_text(), re.MULTILINE | re.DOTALL)
    for language, code in blocks:
        if language == "sh":
            subprocess.run(["bash", "-ec", code], check=True, timeout=100)
        else:
            exec(code, names)
    assert blocks and not is_mounted("mnt")
    return names


@pytest.mark.unsanitized
def test_the_readme(workspace):
    follow_page("README.md")
    assert_same(load("soup"), average_states(workspace[-2:]))


@pytest.mark.unsanitized
def test_the_cookbook(workspace):
    folder = Path("lightning_logs/version_0/checkpoints")
    fit(3, [lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=-1, save_last=True)])
    states = [torch.load(path, weights_only=False)["state_dict"] for path in sorted(folder.glob("epoch*"))]
    for name, state in zip(["first.nemo", "second.nemo"], states):
        write_nemo(Path(name), {WEIGHTS: state})
    names = follow_page("docs/cookbook.md", MyModule=Regressor)
    assert_same(names["wide"].state_dict(), average_states(workspace[-2:]))
    assert_same(load("final"), average_states(workspace[-3:]))
    assert_same(dict(names["model"].state_dict()), average_states(states[-2:]))
    assert_same(names["weights"], average_states(states[-2:]))
    assert_same(dict(read_nemo(Path("model-averaged.nemo"))[WEIGHTS]), average_states(states))


def listed_options():
    lines = [line for command in COMMANDS for line in run(command, "--list-options").stdout.splitlines()]
    return {line.split("\t")[0] for line in lines}


def test_help_and_the_man_page_cover_the_option_table():
    table = re.findall(r'\[OPTION_\w+\] = \{\{"([a-z-]+)"', (REPOSITORY / "src/flow/recipe/options.c").read_text())
    options = listed_options()
    assert len(table) > 30 and {f"--{name}" for name in table} <= options
    page = (REPOSITORY / "man/avgfs.1").read_text().replace("\\-", "-")
    headings = "\n".join(re.findall(r"^\.TP\n(.*)", page, re.MULTILINE))
    for text in (run("--help").stdout, headings):
        assert options <= set(re.findall(r"--[a-z-]+", text))
    assert set(re.findall(r"--[a-z-]+", headings)) <= options


def test_links_between_pages_lead_somewhere():
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
    links = linked_paths(pages)
    assert [link for link in links if not link.exists()] == []
    assert {page.resolve() for page in pages[1:]} <= {link.resolve() for link in links}


@pytest.mark.opt_in
@pytest.mark.timeout(900)
def test_lm_evaluation_harness_scores_a_view_path(tmp_path, mount):
    """Needs $AVGFS_LM_EVAL: the lm_eval program of an environment that has transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    models = [transformers.GPT2LMHeadModel(config) for _ in range(3)]
    reference = transformers.GPT2LMHeadModel(config)
    reference.load_state_dict(average_states([model.state_dict() for model in models[1:]], [1, 2]))
    for folder in save_all(tmp_path / "run", models) + save_all(tmp_path / "reference", [reference]):
        tokenizer.save_pretrained(folder)
    (tmp_path / "data.jsonl").write_text('{"text": "Every candidate average is a path."}\n')
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    write_json(tmp_path / "tasks/local.yaml", task)

    def score(path, name):
        options = ["--include_path", tmp_path / "tasks", "--tasks=local", "--device=cpu", f"--output_path={name}"]
        command = [os.environ["AVGFS_LM_EVAL"], "--model=hf", f"--model_args=pretrained={path},dtype=float32", *options]
        subprocess.run(command, check=True, cwd=tmp_path)
        (results,) = (tmp_path / name).rglob("results*.json")
        return json.loads(results.read_text())["results"]["local"]["bits_per_byte,none"]

    view = mount(tmp_path / "run", lifetime=900) / "@last:2@weights:ramp"
    assert score(view, "of-view") == score(tmp_path / "reference/checkpoint-1", "of-reference")
