"""The manual's examples are run, and its lists of options are whole. support/manual.py says how to add an example."""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import manual
import manual_inputs
import manual_pages
from checkpoints import write_json
from compare import linked_paths
from driver import AVGFS, REPOSITORY, detach, run
from hf_models import save_all
from oracle import average_states
from scripts import mounts_below

COMMANDS = ["mount", "exec", "export", "plan", "check", "unmount"]
PAGE_MODULES = {module.name for module in pkgutil.iter_modules(manual_pages.__path__)}


def module_name(page):
    return re.sub(r"\W", "_", page.name.removesuffix(".md").lower())


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """follow(examples, names) runs examples in an empty folder, where the programs under test are on the PATH."""

    def run_examples(examples, names):
        manual_inputs.write_missing("\n".join(example.code for example in examples if example.language != "text"))
        for example in examples:
            print(f"{example.place}:\n{example.code}")
            manual.RUNNERS[example.language](example.code, names)

    monkeypatch.chdir(tmp_path)
    folders = [tmp_path / "bin", REPOSITORY / "mount-scripts", Path(sys.executable).parent]
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    monkeypatch.setenv("AVGFS", str(AVGFS))
    yield run_examples
    for point in mounts_below(tmp_path):
        detach(point)


@pytest.mark.unsanitized
@pytest.mark.parametrize("page", manual.PAGES, ids=module_name)
def test_examples(page, follow):
    name, names = module_name(page), {}
    module = importlib.import_module(f"manual_pages.{name}") if name in PAGE_MODULES else None
    if hasattr(module, "prepare"):
        module.prepare(names)
    follow([example for example in manual.examples(page) if example.when == "always"], names)
    if hasattr(module, "check"):
        module.check(names)


@pytest.mark.opt_in
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "page", [page for page in manual.PAGES if "example: opt-in" in page.read_text()], ids=module_name
)
def test_slow_examples(page, follow):
    """These make their own inputs."""
    Path("run").mkdir()
    Path("docs").symlink_to(REPOSITORY / "docs")
    follow([example for example in manual.examples(page) if example.when == "opt-in"], {})


def test_each_page_module_has_its_page():
    assert PAGE_MODULES <= set(map(module_name, manual.PAGES))


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.md", "A\n\n    avgfs --no-such-option\n"),
        ("a.md", "- A\n  ```sh\n  avgfs --no-such-option | cat\n  true\n  ```\n"),
        ("a.md", "```console\n$ avgfs --no-such-option\noutput\n```\n"),
        ("a.md", "```\navgfs -V\n```\n"),
        ("a.md", "```text\navgfs -V\n```\n"),
        ("a.md", "<!-- example: not run -->\n```sh\navgfs -V\n```\n"),
        ("a.1", ".SH EXAMPLES\n.EX\navgfs \\-\\-no\\-such\\-option\n.EE\n"),
        ("a.5", '.SH KEYS\n.nf\n{"sources": ["absent"]}\n.fi\n'),
    ],
)
def test_a_broken_or_unmarked_example_fails(follow, name, text):
    Path(name).write_text(text)
    with pytest.raises((AssertionError, subprocess.CalledProcessError)):
        follow(manual.examples(Path(name)), {})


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
