"""NaN and infinity: kept where every source shares them, and otherwise refused with a command that works."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import load, random_states, write_files
from compare import assert_same
from driver import AVGFS, run
from oracle import average_states

INF, NAN = torch.inf, torch.nan
# Longer than a tile, with an end that no vector covers.
SHAPES = {"a.weight": (2500 + 7,), "b.weight": (33, 7)}
DEST = "out.safetensors"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(count, *flaws, dtype=torch.float32):
    """Each flaw is (source, tensor, index, value)."""
    states = random_states(count, dtype, SHAPES)
    for source, name, index, value in flaws:
        states[source][name].view(-1)[index] = value
    write_files(Path("run"), states)
    return states


def paste(message):
    path = f"{AVGFS.parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "-c", message.splitlines()[-1]], env={**os.environ, "PATH": path}, check=True, timeout=60)


def refused_export(*args):
    message = run("export", "-q", *args, DEST, status=1).stderr
    assert os.listdir() == ["run"]
    return message


@pytest.mark.parametrize("cpu", ["auto", "portable"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("index, value", [(0, NAN), (2100, INF), (-1, -INF)])
def test_export_names_the_tensor_and_the_source(dtype, cpu, index, value):
    write_run(3, (1, "a.weight", index, value), dtype=dtype)
    cause = refused_export("--cpu", cpu, "run").rpartition("--non-finite allow")[0]
    assert '"a.weight"' in cause and "step-200" in cause
    assert "step-100" not in cause and "step-300" not in cause


@pytest.mark.parametrize(
    "options, kept, weights, normalize",
    [
        ([], [0, 2, 3], None, True),
        (["--last", "4"], [2, 3], None, True),
        (["--pick", "0,1,3", "--template", "1"], [0, 3], None, True),
        (["--weights", "1,2,3,4,5"], [0, 2, 3], [1, 3, 4], True),
        (["--weights", "1,1,-1,0,1"], [0, 2], None, True),
        (["--weights", "0.25,0.25,0.125,0.125,0.25", "--no-normalize"], [0, 2, 3], [0.5, 0.25, 0.25], False),
    ],
)
def test_the_last_line_leaves_out_every_source_to_blame(options, kept, weights, normalize):
    states = write_run(5, (1, "a.weight", 5, NAN), (4, "b.weight", 9, INF))
    paste(refused_export(*options, "run"))
    assert_same(load_file(DEST), average_states([states[i] for i in kept], weights, normalize=normalize))


def test_the_last_line_quotes_names():
    states = write_run(3, (1, "a.weight", 5, NAN))
    paths = sorted(Path("run").iterdir())
    paths[1] = paths[1].rename("run/it's [a] $x*.safetensors")
    paste(refused_export(*paths))
    assert_same(load_file(DEST), average_states(states[::2]))


def test_no_command_is_offered_where_no_source_is_sound():
    write_run(2, (0, "a.weight", 5, NAN), (1, "b.weight", 9, NAN))
    message = refused_export("run")
    assert "step-100" in message and "step-200" in message and "avgfs export" not in message


@pytest.mark.parametrize("options", [["--weights=-0.5,1.5"], ["--no-normalize"]])
def test_overflow_ends_with_a_wider_dtype(options):
    states = write_run(2, (0, "a.weight", 70, 30000), (1, "a.weight", 70, 60000), dtype=torch.float16)
    message = refused_export(*options, "run")
    assert '"a.weight" overflows' in message
    paste(message)
    weights = [-0.5, 1.5] if "weights" in options[0] else None
    assert_same(load_file(DEST), average_states(states, weights, normalize=False, dtype="float32"))


def test_a_conversion_that_overflows_is_refused():
    write_run(1, (0, "b.weight", 3, 1e5))
    assert '"b.weight" overflows' in refused_export("--dtype", "float16", "run")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "weights, normalize", [([1, 1], True), ([-0.5, 1.5], True), ([-1, -2], False), ([1, -1], False)]
)
def test_shared_values_stay_under_any_weights(dtype, weights, normalize):
    shared = {3: -INF, 40: INF, 2506: NAN}
    flaws = [(source, "a.weight", index, value) for source in (0, 1) for index, value in shared.items()]
    states = write_run(2, *flaws, dtype=dtype)
    options = [f"--weights={weights[0]},{weights[1]}", *([] if normalize else ["--no-normalize"])]
    assert run("export", "-q", *options, "run", DEST).stderr == ""
    expected = average_states(states, weights, normalize=normalize)
    expected["a.weight"][[3, 40]] = torch.tensor([-INF, INF], dtype=dtype)
    assert_same(load_file(DEST), expected)


def test_a_nan_in_a_shared_mask_blames_only_its_source():
    states = write_run(3, (0, "a.weight", 5, -INF), (1, "a.weight", 5, NAN), (2, "a.weight", 5, -INF))
    paste(refused_export("run"))
    assert_same(load_file(DEST), average_states(states[::2]))


def test_allow_follows_ieee_and_a_lone_source_is_shown_as_it_is(mount):
    states = write_run(3, (1, "a.weight", 5, NAN), (2, "b.weight", 9, INF))
    view = mount("run")
    assert_same(load(view / "@non-finite:allow"), average_states(states))
    assert_same(load(view / "@pick:2"), states[2])
    assert_same(load(view / "@weights:1_0_0"), states[0])


def test_a_read_fails_and_the_log_gives_a_command(mount):
    states = write_run(3, (0, "b.weight", 9, NAN))
    view = mount("run")
    assert (view / ".avgfs/non-finite.txt").read_text() == ""
    with pytest.raises(OSError) as failure:
        (view / "averaged.safetensors").read_bytes()
    assert failure.value.errno == errno.EIO
    assert '"b.weight"' in view.errors() and "step-100" in view.errors()
    assert (view / ".avgfs/non-finite.txt").read_text() in view.errors()
    paste(view.errors())
    assert_same(load("sound-average"), average_states(states[1:]))
    assert_same(load(view / "@last:2"), average_states(states[1:]))
    assert (view / "@last:2/.avgfs/non-finite.txt").read_text() == ""


def test_exec_fails_although_its_command_swallows_the_error():
    states = write_run(4, (1, "a.weight", 5, NAN), (3, "b.weight", 9, INF))
    message = run("exec", "-q", "run", "--", "sh", "-c", f"cat {{}} >{DEST}; true", status=1).stderr
    assert "step-200" in message and "step-400" in message and "a.weight" in message
    paste(message)
    assert_same(load_file(DEST), average_states(states[::2]))


def test_exec_says_why_a_loader_died_of_sigbus():
    write_run(2, (1, "a.weight", 5, NAN))
    loader = "import mmap, os, sys; bytes(mmap.mmap(os.open(sys.argv[1], 0), 0, prot=mmap.PROT_READ))"
    message = run("exec", "-q", "run", "--", sys.executable, "-S", "-c", loader, "{}", status=1).stderr
    assert "SIGBUS" in message and "a.weight" in message and "step-200" in message


def test_a_summary_points_at_the_source_to_blame(mount):
    mask = [(source, "a.weight", 0, -INF) for source in range(4)]
    states = write_run(4, *mask, (1, "a.weight", 5, -INF), (2, "a.weight", 0, NAN))
    lines = (mount("run") / ".avgfs/tensors/a.weight.txt").read_text().splitlines()
    mean = average_states(states)["a.weight"].double()
    distances = [(state["a.weight"] - mean)[mean.isfinite()].norm().item() for state in states]
    distances[1:3] = INF, NAN
    assert [float(line.split()[0]) for line in lines[-4:]] == pytest.approx(distances, nan_ok=True)
    assert [line.split()[1] for line in lines if line.startswith(("nan", "inf"))] == ["1", "1"]


@pytest.mark.parametrize("source, row", [(0, 1), (1, 4), (2, 0)])
def test_every_row_of_a_resized_tensor_is_watched(mount, source, row):
    states = [random_states(3, shapes={"embed.weight": (rows, 3)})[i] for i, rows in enumerate([4, 5, 6])]
    states[source]["embed.weight"][row, 1] = NAN
    paths = write_files(Path("run"), states)
    assert f"{paths[source]}: 1 NaN" in refused_export("--resized=present", "run")
    assert f"{paths[source]} diverged" in run("check", "--resized=present", "run", status=1).stdout
    lines = (mount("--resized=present", "run") / ".avgfs/tensors/embed.weight.txt").read_text().splitlines()
    assert [line.split()[0] == "nan" for line in lines[-3:]] == [i == source for i in range(3)]
