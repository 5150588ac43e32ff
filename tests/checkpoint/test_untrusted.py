"""Tensor names stay text wherever they are shown, and a shared mount shows no more than its sources do."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import torch

import driver
from checkpoints import load, write_files
from compare import assert_same, list_tree
from every_format import FORMATS, write_run
from isolation import needs_root, private_namespace
from oracle import average_states
from torch_files import save_all

NAMES = [
    *("../../up", "/absolute", "..", ".", ".avgfs", "zarr.json", ".zarray", "-rf", "a/b", "a%2Fb", "%~0", "%s%n"),
    *("tab\there", "line\nbreak\r", '"quoted\\', "\x1b]0;title\x07\x1b[2J", "\x9b2J\x7f", "é" * 200, "é" * 201),
]
STATES = [{name: torch.full((2,), float(n + step)) for n, name in enumerate(NAMES)} for step in (0, 1)]
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture(params=[write_files, save_all], ids=["safetensors", "torch"])
def files(request, tmp_path):
    return request.param(tmp_path, STATES)


def test_names_survive_in_checkpoints(files, mount):
    view = mount(*files)
    assert_same(load(view / "@format:safetensors"), average_states(STATES))
    assert_same(torch.load(view / "@format:torch/averaged.pt"), average_states(STATES))


def test_names_stay_in_their_cell_of_the_table(files, mount):
    table = (mount(*files) / ".avgfs/tensors.tsv").read_bytes().decode()
    rows = [line.split("\t") for line in table.split("\n")[:-1]]
    assert not CONTROL.search(table) and len({len(row) for row in rows}) == 1
    cells = [row[0].encode() for row in rows if "averaged" in row]
    names = [re.sub(rb"\\x(..)", lambda escape: bytes.fromhex(escape[1].decode()), cell).decode() for cell in cells]
    assert sorted(names) == sorted(NAMES)


def test_each_name_is_one_plain_file_name(files, mount):
    folder = mount(*files) / ".avgfs/tensors"
    names = os.listdir(folder)
    assert not [name for name in names if CONTROL.search(name) or re.search(r"^[-.]|[\t\n]", name)]
    values = sorted(np.load(folder / name)[0] for name in names if name.endswith(".npy"))
    assert values == [n + 0.5 for n in range(len(NAMES))]
    assert not any(CONTROL.search((folder / name).read_bytes().decode()) for name in names if name.endswith(".txt"))


@pytest.mark.unsanitized
@pytest.mark.parametrize("version", [2, 3])
def test_no_name_leads_a_zarr_export_astray(tmp_path, version):
    exported = 0
    for number, name in enumerate(NAMES):
        top = tmp_path / str(number)
        sources = write_files(top / "in", [{name: state[name]} for state in STATES])
        (top / "a/b").mkdir(parents=True)
        result = driver.run("export", "--format", f"zarr{version}", *sources, top / "a/b/out", status=None)
        assert result.returncode in (0, 1) and not CONTROL.search(result.stderr)
        assert not [path for path in list_tree(top) if not path.startswith(("in/", "a/b/out/", "a/b/out.recipe"))]
        if result.returncode == 0:
            assert_same(list(FORMATS["zarr3"].load(top / "a/b/out").values()), [np.full(2, number + 0.5, "f4")], name)
            exported += 1
    assert exported


def test_names_do_not_drive_the_terminal(files, tmp_path, mount, refused):
    keeps = [word for name in NAMES if "[" not in name for word in ("--keep", name.replace("\\", "?"))]
    other = write_files(tmp_path / "other", [{name: torch.ones(3) for name in NAMES}])
    view = mount(*keeps, "--keep", "\x1b*", *files)
    assert not (view / "@root:%1B[2J").exists()
    plan = driver.run("plan", *keeps, *files)
    texts = [view.stderr, view.errors(), plan.stdout, plan.stderr, refused(files[0], *other, says="more rows")]
    texts.append(refused(files[0], *write_files(tmp_path / "few", [{"w": torch.ones(1)}])))
    texts.append(refused("--drop", "\x1b[absent", *files, says="match nothing"))
    assert not [text for text in texts if CONTROL.search(text)]
    assert json.loads(driver.run("plan", "--json", *keeps, *files).stdout)["options"]["keep"] == keeps[1::2]


@pytest.fixture
def system():
    with private_namespace() as namespace:
        yield namespace


def shared_run(system, name):
    run = write_run(system.folder / name, name, "small")
    system.run("chmod", "-R", "a+rX", run)
    return run


def strangers_read(system, path):
    system.run("test", "-e", path)
    return system.run("cat", path, nobody=True, status=None, text=False).returncode == 0


@needs_root
@pytest.mark.unsanitized
def test_one_private_file_closes_the_views_that_use_it(system):
    for name in FORMATS:
        run = shared_run(system, name)
        checkpoint = next(run.glob("*[-p]1*"))
        pattern = {"zarr2": "word*/0.1", "zarr3": "word*/c/0/1", "pipeline": "layer_01*", "zero": "zero*rank_1*"}
        pattern |= {"dcp": "*.distcp", "safetensors": "*00001-of*"}
        (next(checkpoint.glob(pattern[name])) if name in pattern else checkpoint).chmod(0o600)
        system.run("avgfs", "-o", "allow_other", "--last", 2, run, f"mnt-{name}")
        listed = system.run("find", f"mnt-{name}/.avgfs/tensors", "-name", "*word_embeddings.weight.npy").stdout
        tensor = listed.strip().removeprefix(f"mnt-{name}/")
        assert strangers_read(system, f"mnt-{name}/{tensor}"), name
        for view in ("@last:3", "@pick:0", "@last:3@dtype:fp64"):
            # What the owner has read is in the kernel's cache, where the daemon has no say.
            system.run("cat", f"mnt-{name}/{view}/{tensor}", status=None, text=False)
            assert not strangers_read(system, f"mnt-{name}/{view}/{tensor}"), (name, view)


@needs_root
@pytest.mark.parametrize("way", ["folder", "link", "group"])
def test_a_chunk_that_others_may_not_reach_is_not_served(system, way):
    run = shared_run(system, "zarr3")
    chunk = run / "step-1/word_embeddings.weight/c/0/1"
    if way == "folder":
        chunk.parent.chmod(0o700)
    elif way == "group":
        chunk.chmod(0o604)
    else:
        (system.folder / "closed").mkdir(0o700)
        chunk.symlink_to(shutil.move(chunk, system.folder / "closed"))
    system.run("avgfs", "-o", "allow_other", run, "mnt")
    assert strangers_read(system, "mnt/bias/c/0")
    assert not strangers_read(system, "mnt/word_embeddings.weight/c/0/1")
    assert not strangers_read(system, "mnt/.avgfs/errors.log")
