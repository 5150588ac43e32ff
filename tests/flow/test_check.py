"""avgfs check: its figures against NumPy's, its verdicts, and its page."""

import json
import os
import pty
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from checkpoints import random_state, write_file, write_files, write_sparse
from driver import AVGFS, run

SHAPES = {
    "embed.weight": (40, 33),
    "layers.2.a.weight": (1024,),
    "layers.2.b.bias": (7,),
    "layers.10.a.weight": (3, 600),
}
LAYERS = ["embed", "layers.2", "layers.10"]


def walk(count, dtype=torch.float32, shapes=SHAPES, pace=lambda index: 0.01, seed=0):
    """States that wander from one start, as a run's do."""
    states = [random_state(seed, torch.float64, shapes)]
    for index in range(1, count):
        step = random_state(1000 * seed + index + 1000, torch.float64, shapes)
        states.append({name: states[-1][name] + pace(index) * step[name] for name in shapes})
    return [{name: tensor.to(dtype) for name, tensor in state.items()} for state in states]


def report(*args, status=0):
    return json.loads(run("check", "--json", *args, status=status).stdout, parse_constant=pytest.fail)


def faults(found):
    return {i: source["verdict"] for i, source in enumerate(found["sources"]) if source["verdict"] != "sound"}


def rows(states, prefix=""):
    flat = [torch.cat([t.flatten() for name, t in state.items() if name.startswith(prefix)]) for state in states]
    return np.stack([(torch.view_as_real(row).flatten() if row.is_complex() else row).double().numpy() for row in flat])


def close(values):
    return pytest.approx(np.asarray(values), rel=1e-4)


def assert_figures(found, states, weights):
    shares, norm = np.array(weights) / sum(weights), np.linalg.norm
    every = rows(states)
    assert found["norm"] == close(norm(shares @ every))
    assert [source["norm"] for source in found["sources"]] == close(norm(every, axis=1))
    assert [source["from_average"] for source in found["sources"]] == close(norm(every - shares @ every, axis=1))
    steps = norm(np.diff(every, axis=0), axis=1)
    assert [source["from_previous"] for source in found["sources"][1:]] == close(steps)
    assert [source["from_next"] for source in found["sources"][:-1]] == close(steps)
    if len(states) <= 64:
        assert np.array(found["distances"]) == close([norm(every - row, axis=1) for row in every])
    for layer in found["layers"]:
        own = rows(states, layer["name"] + ".")
        assert layer["from_average"] == close(norm(own - shares @ own, axis=1))
        assert layer["from_previous"][1:] == close(norm(np.diff(own, axis=0), axis=1))
    spreads = [tensor["spread"] for tensor in found["tensors"]]
    assert spreads == sorted(spreads, reverse=True) and len(spreads) == len(states[0])
    for tensor in found["tensors"]:
        own = rows(states, tensor["name"])
        distances = norm(own - shares @ own, axis=1)
        assert tensor["spread"] == close(np.sqrt(np.mean(distances**2)) / norm(shares @ own))
        assert tensor["farthest"] == distances.argmax()


@pytest.mark.parametrize("cpu", ["auto", "portable"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64])
def test_figures_equal_numpys(tmp_path, dtype, cpu):
    states = walk(5, dtype)
    found = report("--cpu", cpu, "--weights=1,-0.5,2,3,1", *write_files(tmp_path, states))
    assert [layer["name"] for layer in found["layers"]] == LAYERS and found["finite"] and not faults(found)
    assert_figures(found, states, [1, -0.5, 2, 3, 1])


def test_threads_share_large_and_strided_tensors(tmp_path):
    states = walk(3, shapes={"a.weight": (1100, 1000), "b.weight": (5,), "c.weight": (600, 1000)})
    for index, state in enumerate(states):
        transposed = state["c.weight"].T.contiguous().T
        torch.save({**state, "c.weight": transposed, "tied.weight": state["a.weight"]}, tmp_path / f"step-{index}.pt")
    assert_figures(report("--threads", 5, tmp_path), states, [1, 1, 1])


def test_more_sources_than_can_all_be_paired(tmp_path):
    states = walk(70)
    states[30], states[60] = walk(1, seed=1)[0], states[3]
    found = report(*write_files(tmp_path, states), "--html", tmp_path / "check.html")
    assert found["distances"] == [] and faults(found) == {30: "far", 60: "duplicate"}
    assert_figures(found, states, [1] * 70)


def test_each_fault_is_named_and_the_advice_removes_them(tmp_path):
    states = walk(9)
    states[2] = walk(1, seed=1)[0]
    states[5] = states[4]
    states[7]["embed.weight"] *= 1e30
    states[8]["layers.2.b.bias"][3:5] = torch.tensor([torch.nan, torch.inf])
    paths = write_files(tmp_path, states)
    found = report(tmp_path, status=1)
    assert faults(found) == {2: "far", 5: "duplicate", 7: "diverged", 8: "diverged"} and not found["finite"]
    assert found["sources"][5]["duplicate_of"] == 4
    last = found["sources"][8]
    assert (last["nan"], last["infinite"], last["unshared_non_finite"]) == (1, 1, 2)
    assert last["first_non_finite_tensor"] == "layers.2.b.bias" and last["from_average"] is None
    assert found["distances"][0][1] == close(np.linalg.norm(np.diff(rows(states[:2]), axis=0)))
    text = run("check", "-q", tmp_path, status=1).stdout
    assert f"{paths[2]} does not belong" in text and f"{paths[5]} duplicates {paths[4]}" in text
    rest = report(*text.splitlines()[-1].partition(": ")[2].split(), tmp_path)
    assert len(rest["sources"]) == 5 and not faults(rest)


@pytest.mark.parametrize(
    "steps, paces",
    [
        ([1, 2, 3, 4, 5, 6], [0.3, 0.2, 0.1, 0.04, 0.006]),
        ([8, 9, 10], [0.016, 0.0027]),
        ([1000, 2000, 2003], [0.1, 0.001]),
        ([1, 2, 4, 8, 16, 32], [0.01, 0.02, 0.04, 0.08, 0.16]),
    ],
    ids=["decay", "end of decay", "final save", "doubling steps"],
)
def test_a_run_that_changes_pace_has_no_stranger(tmp_path, steps, paces):
    for step, state in zip(steps, walk(len(steps), pace=lambda index: paces[index - 1])):
        write_file(tmp_path / f"step-{step}.safetensors", state)
    assert not faults(report(tmp_path))


def test_strangers_from_one_other_run_and_two_unrelated_sources(tmp_path):
    paths = write_files(tmp_path, walk(2, seed=1) + walk(4))
    assert faults(report(tmp_path)) == {0: "far", 1: "far"}
    assert "little in common" in run("check", paths[0], paths[2]).stdout


def test_shared_values_and_sources_of_weight_0_are_no_fault(tmp_path):
    states = walk(4)
    for state in states:
        state["layers.2.a.weight"][::2] = -torch.inf
    states[0]["embed.weight"][0] = torch.nan
    paths = write_files(tmp_path, states)
    found = report("--weights=0,1,1,1", *paths)
    assert [source["infinite"] for source in found["sources"]] == [512] * 3 and not faults(found)
    assert "holds NaN" in run("check", paths[0]).stdout


def test_the_layers_that_move_are_named(tmp_path):
    states = [{**state, "embed.weight": torch.ones(40, 33)} for state in walk(4)]
    for index, state in enumerate(states):
        state["layers.10.a.weight"] += 0.1 * index
    verdict = run("check", "-q", *write_files(tmp_path, states)).stdout
    assert "next: layers.10 (" in verdict and "1 of 3 layers never change" in verdict


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_the_page_needs_no_other_file(tmp_path):
    name = "<img src=x onerror=alert(1)>&amp;\"'%s"
    states = walk(3, shapes={f"{name}.weight": (9,), "\x1b[2J.weight": (9,)})
    states[2][f"{name}.weight"][0] = torch.nan
    paths = [
        write_file(tmp_path / f'{index}" onclick="<script>.safetensors', state) for index, state in enumerate(states)
    ]
    done = run("check", "--html", tmp_path / "new/check.html", *paths, status=1)
    page = Page(tmp_path / "new/check.html")
    assert f"{name}.weight" in page.text and paths[1].name in page.text and "\x1b" not in page.text + done.stdout
    assert not page.tags & {"img", "script", "link"} and not page.attributes & {"src", "href", "onclick", "onerror"}
    assert "url(" not in page.text and ".heat" in page.text
    assert f"{name}.weight" in [tensor["name"] for tensor in report(*paths, status=1)["tensors"]]


def test_the_page_replaces_only_an_earlier_page(tmp_path):
    paths = write_files(tmp_path / "run", walk(3))
    before = paths[0].read_bytes()
    assert "would replace" in run("check", "--html", *paths, status=2).stderr and paths[0].read_bytes() == before
    for count in (3, 2):
        run("check", "--html", tmp_path / "check.html", *paths[:count])
        assert f"{count} sources checked" in Page(tmp_path / "check.html").text


def test_progress_shows_only_on_a_terminal(tmp_path):
    write_files(tmp_path, walk(2))
    assert run("check", tmp_path).stderr == ""
    screen, terminal = pty.openpty()
    subprocess.run([AVGFS, "check", "--threads=1", tmp_path], stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"Checking: 0%" in shown.read(4096)


@pytest.mark.unsanitized
def test_memory_does_not_grow_with_the_sources(tmp_path):
    for index in range(3):
        write_sparse(tmp_path / f"step-{index}.safetensors", {"w": 1 << 26}, [("w", index, torch.ones(1).bfloat16())])
    found = json.loads(
        run("check", "--json", "--threads=2", tmp_path, wrapper=["prlimit", f"--data={48 << 20}"]).stdout
    )
    assert found["distances"][0][2] == close(2**0.5)
