"""export --card and --sources-in: a folder that can be uploaded, and made again elsewhere."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard
from safetensors.numpy import load_file, save_file

from driver import run

COMMIT = "a" * 40
BODY = "# My model\n\nIts own text.\n\n---\n\ntags: are no front matter here\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


def write(folder, value, readme=None):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True)
    save_file({"w": np.float32([value])}, folder / "model.safetensors")
    config = {"_name_or_path": str(folder), "text_config": {"_name_or_path": str(folder)}, "rate": 1e-05}
    (folder / "config.json").write_text(json.dumps(config))
    if readme is not None:
        (folder / "README.md").write_bytes(readme.encode())
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_an_export_is_made_again_from_its_own_recipe_elsewhere(tmp_path):
    write(f"hub/models--org--base/snapshots/{COMMIT}", 1)
    sources = [write(f"here/{seed}/run/checkpoint-5", value) for seed, value in (("a", 2), ("b", 4))]
    sources.append(write("here/x`|<y", 8))
    Path("here/vocab.txt").write_text("word\n")
    Path("scores.json").write_text('{"eval_loss": 3.25}')
    options = ("--weights=1,1,2,4", "--assets=here/vocab.txt", "--card", "--scores=scores.json")
    run("export", *options, f"org/base@{COMMIT}", *sources, "best")
    assert not any(str(tmp_path).encode() in content for content in contents("best").values())
    assert json.loads(Path("best/config.json").read_text())["rate"] == 1e-05
    recipe = json.loads(Path("best/avgfs-recipe.json").read_text())
    names = [f"org/base@{COMMIT}", "a/run/checkpoint-5", "b/run/checkpoint-5", "x`|<y"]
    assert [source["path"] for source in recipe["sources"]] == names
    card = ModelCard.load("best/README.md")
    assert (card.data.base_model, card.data.tags) == (["org/base"], ["merge"])
    for row in ("| `b/run/checkpoint-5` | 5 | 0.25 |", r"| `x'\|<y` |  | 0.5 |", "| `eval_loss` | 3.25 |"):
        assert row in card.text

    shutil.copytree("here", "there", copy_function=shutil.copy)
    shutil.rmtree("here")
    assert "--sources-in" in run("export", "best/avgfs-recipe.json", "again", status=1).stderr
    run("export", *options[2:], "--sources-in=there", "best/avgfs-recipe.json", "again")
    assert load_file("again/model.safetensors")["w"] == (1 + 2 + 8 + 32) / 8
    assert contents("again") | {"avgfs-recipe.json": b""} == contents("best") | {"avgfs-recipe.json": b""}
    run("plan", "--sources-in=there", "best.recipe.json")
    assert "would both be" in run("plan", "--sources-in=there/a", "best.recipe.json", status=1).stderr
    save_file({"w": np.float32([5])}, "there/b/run/checkpoint-5/model.safetensors")
    assert "changed" in run("plan", "--sources-in=there", "best/avgfs-recipe.json", status=1).stderr


@pytest.mark.parametrize(
    ("front", "data"),
    [
        ("", {}),
        ("---\n---\n", {}),
        ("---\n{}\n---\n", {}),
        ("\ufeff---\r\nlicense: mit\r\ntags: [a, merge]\r\n---\r\n", {"license": "mit", "tags": ["a", "merge"]}),
        ("---\ntags: a\nbase_model: o/m\n# note\nx:\n  tags: 1\n---\n", {"base_model": ["o/m"], "x": {"tags": 1}}),
        ("---\nbase_model: /data/m\ntags:\n- base_model:adapter:/data/m\n- a\n---\n", {}),
    ],
)
def test_the_templates_card_is_kept_and_a_soup_of_soups_has_one_section(front, data):
    run("export", "--card", write("one", 1), write("two", 2, front + BODY), "first")
    run("export", "--card", "one", "first", "second")
    card = ModelCard.load("second/README.md")
    assert card.data.to_dict() == {"tags": ["a", "merge"] if " a" in front else ["merge"], **data}
    assert card.text.strip().startswith(BODY) and card.text.count("| Source |") == 1 and "`two`" not in card.text
    run("export", "one", "first", "plain")
    assert "avgfs-recipe.json" not in contents("plain")


def test_parts_and_force_and_refusals():
    sources = [write("one", 1), write("two", 2)]
    for part in ("0/2", "1/2"):
        run("export", "--card", f"--part={part}", *sources, "shared")
    run("export", *sources, "whole")
    run("export", "--card", "--force", *sources, "whole")
    assert contents("shared") == contents("whole") and "README.md" in contents("whole")
    assert "names a file" in run("export", "--card", *sources, "out.safetensors", status=2).stderr
    assert "needs --card" in run("export", "--scores=s.json", *sources, "out", status=2).stderr
    assert "no recipe" in run("export", "--sources-in=.", *sources, "out", status=2).stderr
    Path("s.json").write_text("[1]")
    assert "object of numbers" in run("export", "--card", "--scores=s.json", *sources, "out", status=1).stderr
    for front in ("---\n{tags: [a], license: mit}\n---\n", "---\na: [\n---\n"):
        Path("two/README.md").write_text(front)
        assert "README.md" in run("export", "--card", *sources, "out", status=1).stderr
    assert not Path("out").exists()


def test_a_merge_names_its_method_and_base(tmp_path):
    write(f"hub/models--org--base/snapshots/{COMMIT}", 1)
    sources = [write("here/one", 2), write("here/two", 5)]
    for name, base in (("hub", f"org/base@{COMMIT}"), ("local", write("here/origin", 1))):
        run("export", "--card", "--method=ties", "--base", base, "--weights=1,3", *sources, f"{name}-ties")
        assert not any(str(tmp_path).encode() in content for content in contents(f"{name}-ties").values())
        card = ModelCard.load(f"{name}-ties/README.md")
        assert card.data.base_model == (["org/base"] if name == "hub" else None)
        assert "method: ties" in card.text and "| `two` |  | 3 |" in card.text and "|  | base |" in card.text
        run("export", "--sources-in=here", f"{name}-ties/avgfs-recipe.json", f"{name}-again")
        assert load_file(f"{name}-again/model.safetensors")["w"] == 1 + (1 + 3 * 4) / 4


def test_local_paths_in_prose_and_yaml_are_shortened_and_other_slashes_stay(tmp_path):
    kept = "POST /v1/chat, a/data/b, https://data.org/data/x, [docs](/docs/a), / and /data.\r\n"
    prose = "From [{0}base](https://huggingface.co/{0}base), on `{1}set.txt` and {1}texts/.\r\n" + kept
    settings = 'base: {0}base\nfiles: ["{1}a.txt", {1}b.txt]\nout: {1}runs/${{name}}\n'
    folders = (f"{tmp_path}/", "/scratch2/me/")
    source = write("one", 1, prose.format(*folders))
    (source / "hparams.yaml").write_text(settings.format(*folders))
    run("export", "--card", source, "best")
    assert prose.format("", "").encode() in contents("best")["README.md"]
    assert contents("best")["hparams.yaml"].decode() == settings.format("", "")
    run("export", source, "plain")
    assert contents("plain")["hparams.yaml"] == contents("one")["hparams.yaml"]
