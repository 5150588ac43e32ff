"""What a recipe means under other options, in an earlier version, and with awkward paths."""

import json
import os
import subprocess

import pytest
import torch

from checkpoints import CONFIG, load, random_states, write_file, write_files, write_folder, write_json
from compare import assert_same
from driver import run
from oracle import average_states

STATES = random_states(3)


def plan(*args):
    return json.loads(run("plan", "--json", *args).stdout)


def test_a_saved_recipe_spells_out_the_defaults(tmp_path):
    options = plan(*write_files(tmp_path, STATES))["options"]
    usual = {"ints": "template", "missing": "error", "resized": "error", "non-finite": "error", "lora": "exact"}
    usual |= {"unmatched": "error"}
    usual |= {"keep": [], "bare": False, "name": "averaged", "format": None, "dtype": None, "template": None}
    assert usual.items() <= options.items()


def test_version_1_has_the_old_defaults_under_any_selection_and_no_version_has_todays(tmp_path):
    paths = [str(write_folder(tmp_path / f"step-{n}", STATES[n], CONFIG | {"rope_theta": n})) for n in range(3)]
    old = write_json(tmp_path / "old.json", {"avgfs": 1, "sources": paths})
    assert plan(old)["avgfs"] == 2
    assert {"lora": "factors", "template": 2}.items() <= plan(old)["options"].items()
    assert plan("--last=2", old)["options"]["template"] == 1
    assert plan("--lora=exact", old)["options"]["lora"] == "exact"
    assert plan(write_json(old, {"sources": paths[:1]}))["options"]["lora"] == "exact"


@pytest.mark.parametrize(
    "content, option, chosen",
    [
        ({"divisor": 3}, "--last=1", [2]),
        ({"divisor": 3}, "--min-step=200", [1, 2]),
        ({"divisor": 3}, "--every=200", [0, 2]),
        ({"divisor": 6, "weights": "ramp"}, "--pick=1", [1]),
        ({"divisor": 6, "weights": "ramp"}, "--weights=uniform", [0, 1, 2]),
    ],
)
def test_a_divisor_goes_when_its_weights_do(tmp_path, content, option, chosen):
    write_files(tmp_path / "run", STATES)
    run("export", option, write_json(tmp_path / "r.json", {"sources": ["run"], **content}), tmp_path / "avg")
    assert_same(load(tmp_path / "avg"), average_states([STATES[n] for n in chosen]))


def test_a_saved_no_normalize_holds_for_missing_tensors_and_goes_with_the_weights(tmp_path, mount):
    states = [{"w": torch.tensor([1.0]), "own": torch.tensor([8.0])}, {"w": torch.tensor([3.0])}]
    saved = plan("--weights=0.5,0.5", "--no-normalize", "--missing=present", *write_files(tmp_path / "run", states))
    view = mount(write_json(tmp_path / "r.json", saved))
    assert view.recipe() == saved
    assert [load(view / name)["own"].item() for name in ("", "@dtype:fp16", "@last:2")] == [4, 4, 8]
    assert load(view / "@last:2")["w"] == 2


def test_a_list_of_weights_in_a_path_is_refused_on_sources_typed_out_of_order(tmp_path, mount):
    first, second, _ = write_files(tmp_path, STATES)
    view = mount(second, first)
    assert not (view / "@weights:1_3").exists() and "they become: 3,1" in view.errors()
    assert_same(load(view / "@weights:ramp"), average_states(STATES[:2], [1, 2]))


@pytest.mark.parametrize("name", [b"caf\xe9", b"-x", b"it's $HOME", b"a\tb\xff7\\'", "\U0001f4a9".encode()])
def test_awkward_paths_survive_a_printed_command_and_a_recipe(tmp_path, name):
    folder = os.fsdecode(name)
    write_files(tmp_path / "plain", STATES[:2])
    (tmp_path / "plain").rename(tmp_path / folder)
    sources = [f"{folder}/step-{step}.safetensors" for step in (200, 100)]
    refusal = run("export", "--weights=1,3", "--", *sources, f"{folder}.avg", status=2, cwd=tmp_path).stderr
    subprocess.run(["bash", "-c", refusal.splitlines()[-1]], cwd=tmp_path, check=True, capture_output=True)
    recipe = json.loads((tmp_path / f"{folder}.avg.recipe.json").read_text())
    assert recipe["sources"][1]["path"] == str(tmp_path / sources[0])
    for path in (tmp_path / f"{folder}.avg.recipe.json", write_json(tmp_path / "by-python.json", recipe)):
        run("export", "--force", path, tmp_path / "again")
        assert_same(load(tmp_path / "again"), average_states(STATES[:2], [1, 3]))


@pytest.mark.parametrize("rest", [r"\users", r"\u0000x", r"\u00", "\0x", r"\ud800"])
def test_a_bad_escape_does_not_cut_a_path_short(tmp_path, rest):
    write_file(tmp_path / "a.safetensors", STATES[0])
    (tmp_path / "r.json").write_text(f'{{"sources": ["a.safetensors{rest}"]}}')
    run("plan", tmp_path / "r.json", status=1)
