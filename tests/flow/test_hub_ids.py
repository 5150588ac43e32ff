"""Models named by their id in the local Hugging Face cache."""

import json
import os
import subprocess
import sys

import pytest

import driver
from run_folders import marked, marks, put, refusal

SETTINGS = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")
COMMITS = {"main": "a" * 40, "v2": "b" * 40, "refs/pr/1": "c" * 40}


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


def fill(cache, first_mark=1):
    model = cache / "models--org--some.model-1"
    for mark, (revision, commit) in enumerate(COMMITS.items(), first_mark):
        put(model / "refs" / revision, commit)
        blob = put(model / f"blobs/{mark}.safetensors", marked(mark))
        put(model / f"snapshots/{commit}/checkpoint-5/model.safetensors", marked(99))
        os.symlink(f"../../blobs/{blob.name}", model / f"snapshots/{commit}/model.safetensors")
    return model


def paths(*args):
    return [source["path"] for source in json.loads(driver.run("plan", "--json", *args).stdout)["sources"]]


def test_revisions(tmp_path):
    model = fill(tmp_path / ".cache/huggingface/hub")
    ids = [f"org/some.model-1{revision}" for revision in ("", "@refs/pr/1", "@" + COMMITS["v2"])]
    assert paths(*ids) == [str(model / "snapshots" / COMMITS[name]) for name in ("main", "refs/pr/1", "v2")]
    assert paths(put(tmp_path / "recipes/soup.json", {"sources": ids})) == paths(*ids)
    assert paths(ids[0]) == paths(*ids)[:1]


def test_the_cache_is_where_the_library_looks(tmp_path, monkeypatch):
    program = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    monkeypatch.setenv("PLACE", "there")
    for name, value in zip(SETTINGS[::-1], ("~/xdg", "~/${PLACE}/old", f"{tmp_path}/$PLACE", "~/home")):
        monkeypatch.setenv(name, value)
        cache = subprocess.check_output([sys.executable, "-c", program], text=True).strip()
        refusal("org/absent", says=f"cache {cache}.")


def test_a_path_of_that_name_wins(tmp_path):
    fill(tmp_path / ".cache/huggingface/hub")
    put("org/some.model-1/model.safetensors", marked(7))
    assert marks("org/some.model-1") == [7]


def test_what_is_not_cached_ends_with_its_download(tmp_path):
    model = fill(tmp_path / ".cache/huggingface/hub")
    assert refusal("org/other").endswith("  hf download org/other\n")
    assert refusal("org/some.model-1@v3").endswith("  hf download org/some.model-1 --revision v3\n")
    assert "hf download" not in refusal("run/absent.pt") + refusal("a/b/c")
    (model / "blobs/1.safetensors").unlink()
    assert refusal("org/some.model-1").endswith(f"hf download org/some.model-1 --revision {COMMITS['main']}\n")
