"""Recipes as people write and save them."""

import json

import pytest

from checkpoints import load, random_states, write_json, write_run
from compare import assert_same
from oracle import average, average_states

STATES = random_states(4)
SOURCES = [{"path": f"../run/checkpoint-{step}"} for step in (100, 200, 300)]


@pytest.fixture
def recipe(tmp_path):
    write_run(tmp_path / "run", STATES)
    (tmp_path / "recipes").mkdir()
    return tmp_path / "recipes/soup.json"


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n") + "\r\n"])
def test_only_paths_are_needed_and_they_start_from_the_file(recipe, mount, save):
    recipe.write_bytes(save(json.dumps({"sources": SOURCES}, indent="\t")).encode())
    assert_same(load(mount(recipe)), average_states(STATES[:3]))


@pytest.mark.parametrize(
    ("content", "chosen", "weights", "divisor"),
    [
        ({"sources": ["../run"], "options": {"last": 2, "weights": "ramp"}}, [2, 3], [1, 2], None),
        ({"sources": ["../run/checkpoint-*"], "steps": [100, 400], "weights": [0.1, 0.7]}, [0, 3], [0.1, 0.7], None),
        ({"sources": ["../run"], "options": {"min_step": 300, "no-normalize": True}}, [2, 3], [1, 1], 1),
        ({"sources": [{**SOURCES[2], "weight": 3}, {**SOURCES[0], "weight": -1}]}, [2, 0], [3, -1], None),
        ({"sources": [{**source, "weight": 1} for source in SOURCES], "divisor": 7}, [0, 1, 2], [1, 1, 1], 7),
    ],
)
def test_any_option_may_be_used(recipe, mount, content, chosen, weights, divisor):
    expected = {name: average([STATES[n][name] for n in chosen], weights, divisor=divisor) for name in STATES[0]}
    view = mount(write_json(recipe, content))
    assert_same(load(view), expected)
    assert_same(load(mount(write_json(recipe, view.recipe()))), expected)


def test_assets_start_from_the_file(recipe, mount):
    write_json(recipe.parent / "extra/notes.json", [1])
    view = mount(write_json(recipe, {"sources": SOURCES, "options": {"assets": "extra"}}))
    assert json.loads((view / "notes.json").read_text()) == [1]
    assert view.recipe()["options"]["assets"] == [str(recipe.parent / "extra")]


def test_a_syntax_error_gives_line_and_column(recipe, refused):
    recipe.write_bytes('\ufeff{\r\n  "sources": [\r\n    {"path": "é" "weight": 1}\r\n  ]\r\n}'.encode())
    refused(recipe, says=[recipe, "line 3, column 18"])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"sources": ["a",\n]}', "line 2"),
        ('// mine\n{"sources": ["a"]}', "line 1, column 1"),
        ("", "line 1, column 1"),
    ],
)
def test_what_is_not_json_is_refused_with_the_place(recipe, refused, text, says):
    recipe.write_text(text)
    refused(recipe, says=[recipe, "not UTF-8 JSON", says])


@pytest.mark.parametrize(
    ("content", "status", "says"),
    [
        ({"sources": SOURCES, "options": {"wieghts": "ramp"}}, 2, 'did you mean "weights"'),
        ({"sources": SOURCES, "options": {"last": 1.5}}, 2, "whole number"),
        ({"sources": SOURCES, "last": 1, "options": {"last": 2}}, 2, "twice"),
        ({"sources": SOURCES[::-1], "weights": [1, 2, 3]}, 2, "recipe order"),
        ({"sources": [{**SOURCES[0], "wieght": 2}]}, 1, "wieght"),
        ({"sources": [{**SOURCES[0], "weight": 2}, SOURCES[1]]}, 1, "one for each"),
        ({"sources": [{**SOURCES[0], "weight": "0,5"}]}, 1, "weight"),
        ({"sources": [{"weight": 1}]}, 1, "path"),
        ({"sources": SOURCES, "divisor": 0}, 1, "divisor"),
        ({"source": SOURCES}, 1, '"sources"'),
        ([1, 2], 1, '"sources"'),
    ],
)
def test_mistakes_are_named(recipe, refused, content, status, says):
    refused(write_json(recipe, content), status=status, says=says)


def test_utf16_is_refused(recipe, refused):
    recipe.write_text(json.dumps({"sources": SOURCES}), encoding="utf-16")
    refused(recipe, says="not UTF-8 JSON at line 1")
