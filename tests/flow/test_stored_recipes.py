"""Recipes that earlier releases saved still export the bytes that those releases exported.

samples/vN/CASE holds `sources` (at /data when the recipe was saved), DEST.recipe.json and the hashes of DEST's files.
They are records of a release, so they are never edited: mend the migration instead.
"""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

from compare import read_tree
from driver import run

SAMPLES = sorted(Path(__file__).parent.glob("samples/v*/*"))
SAVED_AT = 1_700_000_000


def exported_hashes(recipe, destination):
    run("export", recipe, destination)
    files = read_tree(destination.parent)
    del files[f"{destination.name}.recipe.json"]
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_recipe_and_the_one_saved_from_it_export_the_same_bytes(sample, tmp_path):
    sources = shutil.copytree(sample / "sources", tmp_path / "data")
    for path in sources.rglob("*"):
        os.utime(path, (SAVED_AT, SAVED_AT))
    (stored,) = sample.glob("*.recipe.json")
    recipe = tmp_path / stored.name
    recipe.write_text(stored.read_text().replace('"/data/', f'"{sources}/'))
    expected = dict(reversed(line.split("  ")) for line in (sample / "exported.sha256").read_text().splitlines())
    name = stored.name.removesuffix(".recipe.json")
    assert exported_hashes(recipe, tmp_path / "first" / name) == expected
    assert exported_hashes(tmp_path / "first" / stored.name, tmp_path / "second" / name) == expected
