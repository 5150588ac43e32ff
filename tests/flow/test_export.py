"""An export appears whole or not at all, and replaces nothing but an earlier export."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from checkpoints import load, random_states, write_files, write_folder, write_run, write_sparse
from compare import assert_same, read_tree
from driver import AVGFS, run, wait_until
from oracle import average_states
from zarr_stores import read_group, write_groups

STATES = random_states(3)


@pytest.fixture
def folders(tmp_path):
    return write_run(tmp_path / "run", STATES)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Tensors that start and end inside the 4 MiB units which threads and parts share out; and their average."""
    states = random_states(2, shapes={"a": (2_300_001,), "empty": (0,), "b": (7,), "c": (1_100_003,), "d": (3,)})
    return write_run(tmp_path_factory.mktemp("large"), states), average_states(states)


@pytest.fixture
def slow(tmp_path):
    return [write_sparse(tmp_path / f"step-{step}.safetensors", {"w": 1 << 29}) for step in (1, 2)]


def names(folder):
    return sorted(os.listdir(folder))


def has_staged_bytes(folder):
    return any(path.stat().st_size for path in folder.glob(".*/data"))


@contextlib.contextmanager
def paused_export(*args, into):
    """An export that is stopped after its first write, and goes on at SIGCONT."""
    command = ["env", "--default-signal", AVGFS, "export", "-q", *args, into]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert wait_until(lambda: has_staged_bytes(into.parent))
            process.send_signal(signal.SIGSTOP)
            yield process
        finally:
            process.kill()


def test_a_folder_and_its_recipe(folders, out):
    run("export", *folders, f"{out}/new/avg/", umask=0o027)
    assert names(out / "new") == ["avg", "avg.recipe.json"]
    assert_same(load(out / "new/avg"), average_states(STATES))
    assert (out / "new/avg.recipe.json").read_text() == run("plan", "--json", *folders).stdout
    assert [(out / name).stat().st_mode & 0o777 for name in ("new/avg", "new/avg/config.json")] == [0o750, 0o640]


@pytest.mark.parametrize("name", ["avg.safetensors", "avg.pt", "avg.pth", "avg.bin", "avg.ckpt"])
def test_an_extension_gives_one_file_of_that_format(tmp_path, out, name):
    run("export", *write_run(tmp_path / "run", STATES, shards=2), out / name)
    assert names(out) == [name, f"{name}.recipe.json"]
    assert_same((load_file if name == "avg.safetensors" else torch.load)(out / name), average_states(STATES))


def test_a_view_of_several_files_is_not_cut_down_to_one(folders, out):
    run("export", "--shard-size", "1K", *folders, out / "avg.safetensors", status=2)
    for folder in folders:
        write_folder(folder / "second", STATES[0])
    result = run("export", *folders, out / "avg.safetensors", status=None)
    assert result.returncode in (1, 2) and "one file" in result.stderr and not names(out)


def test_the_bytes_are_the_mounts_but_for_crcs(large, out, mount):
    folders, expected = large
    run("export", "--format", "torch", "--threads", 3, *folders, out / "avg")
    file = out / "avg/pytorch_model.bin"
    assert_same(torch.load(file), expected)
    with zipfile.ZipFile(file) as archive:
        assert archive.testzip() is None
        members = len(archive.infolist())
    shown = (mount("--format", "torch", *folders) / file.name).read_bytes()
    shown, written = (torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in (shown, file.read_bytes()))
    differing = shown[shown != written]
    assert len(differing) <= 8 * members and not differing.any()


def test_the_recipe_of_a_mounted_view(folders, out, mount):
    view = mount(*folders) / "@last:2@weights:ramp"
    run("export", view / ".avgfs/recipe.json", out / "avg")
    assert read_tree(out / "avg") == read_tree(view)


def test_an_empty_folder_is_filled(folders, out):
    run("export", *folders, out)
    assert_same(load(out), average_states(STATES))


@pytest.mark.parametrize("name", ["avg", "avg.safetensors"])
def test_force_replaces_an_earlier_export(folders, out, name):
    run("export", *(["--shard-size", "1K"] if name == "avg" else []), *folders, out / name)
    before = read_tree(out)
    assert "--force" in run("export", "--last", 2, *folders, out / name, status=1).stderr
    assert read_tree(out) == before
    run("export", "--force", "--last", 2, *folders, out / name)
    assert names(out) == [name, f"{name}.recipe.json"]
    assert_same((load if name == "avg" else torch.load)(out / name), average_states(STATES[1:]))
    assert len(json.loads((out / f"{name}.recipe.json").read_text())["sources"]) == 2


def test_force_with_the_destination_forgotten(folders, tmp_path):
    before = read_tree(tmp_path)
    assert "not an earlier export" in run("export", "--force", *folders, status=1).stderr
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("how", ["recipe by hand", "export deleted", "file added", "file edited", "same names"])
def test_force_spares_files_that_no_export_wrote(folders, out, how):
    run("export", *folders, out / "avg")
    if how in ("recipe by hand", "export deleted", "same names"):
        shutil.rmtree(out / "avg")
    if how == "recipe by hand":
        (out / "avg.recipe.json").write_text('{"sources": ["run"]}')
    if how == "same names":
        shutil.copytree(folders[0], out / "avg")
    else:
        (out / "avg").mkdir(exist_ok=True)
        (out / "avg" / ("config.json" if how == "file edited" else "notes.txt")).write_text("the only copy")
    before = read_tree(out)
    assert "not even --force" in run("export", "--force", *folders, out / "avg", status=1).stderr
    assert read_tree(out) == before


def test_force_spares_a_file_that_took_an_exports_name(folders, out):
    run("export", *folders, out / "avg.safetensors")
    shutil.copy(folders[0] / "model.safetensors", out / "avg.safetensors")
    run("export", "--force", *folders, out / "avg.safetensors", status=1)
    assert_same(load_file(out / "avg.safetensors"), STATES[0])


@pytest.mark.parametrize("name", ["avg", "avg.pt"])
@pytest.mark.parametrize("lost", ["times", "sources"])
def test_force_knows_an_export_by_its_times_or_its_bytes(folders, out, name, lost):
    run("export", *folders, out / name)
    if lost == "sources":
        shutil.rmtree(folders[0])
    else:
        for path in out.rglob("*"):
            os.utime(path)
    run("export", "--force", *folders[1:], out / name)
    assert_same((load if name == "avg" else torch.load)(out / name), average_states(STATES[1:]))


def test_force_never_replaces_a_source(folders, tmp_path, out):
    run("export", *folders, out / "avg")
    shutil.copytree(folders[0], out / "avg/inner")
    (tmp_path / "link").symlink_to(out / "avg/inner")
    shutil.copytree(folders[0], tmp_path / "linked")
    (tmp_path / "linked/model.safetensors").unlink()
    (tmp_path / "linked/model.safetensors").symlink_to(out / "avg/model.safetensors")
    before = read_tree(out)
    for source in (out / "avg", out / "avg/inner", tmp_path / "link", tmp_path / "linked"):
        assert "is a source" in run("export", "--force", source, out / "avg", status=1).stderr
    result = run("export", "--force", "--dtype", "fp16", out / "avg.recipe.json", out / "avg", status=1)
    assert "would replace the source" in result.stderr
    assert read_tree(out) == before


def test_a_recipe_left_by_a_deleted_export_is_replaced_but_not_a_users(folders, out):
    run("export", *folders, out / "avg")
    shutil.rmtree(out / "avg")
    run("export", out / "avg.recipe.json", out / "avg")
    shutil.rmtree(out / "avg")
    run("export", "--last", 1, *folders, out / "avg")
    assert_same(load(out / "avg"), STATES[-1])
    (out / "mine.recipe.json").write_text("{}")
    run("export", "--force", *folders, out / "mine", status=1)
    assert (out / "mine.recipe.json").read_text() == "{}" and not (out / "mine").exists()


def test_progress_shows_only_on_a_terminal(large, out):
    ours, theirs = pty.openpty()
    subprocess.run([AVGFS, "export", "--threads=1", *large[0], out / "a"], stderr=theirs, check=True)
    assert b"100% of" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert "% of" not in run("export", *large[0], out / "b").stderr


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGALRM, signal.SIGRTMIN]
)
def test_a_signal_leaves_nothing(slow, out, number):
    with paused_export(*slow, into=out / "avg.safetensors") as process:
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert process.wait(30) == -number
    assert not names(out)


def test_the_remains_of_a_killed_export_go_but_a_running_one_is_spared(slow, tmp_path, out):
    files = write_files(tmp_path / "small", STATES)
    with paused_export(*slow, into=out / "avg.safetensors"):
        assert not (out / "avg.safetensors").exists()
        run("export", *files, out / "avg.safetensors")
        assert has_staged_bytes(out)
    run("export", "--force", *files, out / "avg.safetensors")
    assert names(out) == ["avg.safetensors", "avg.safetensors.recipe.json"]


def test_a_source_that_changes_on_the_way_leaves_nothing(slow, out):
    with paused_export(*slow, into=out / "avg.safetensors") as process:
        os.truncate(slow[0], 1000)
        process.send_signal(signal.SIGCONT)
        assert process.wait(30) == 1 and slow[0].name in process.stderr.read()
    assert not names(out)


def test_a_failed_replacement_keeps_the_earlier_export(large, folders, out):
    run("export", *folders, out / "avg")
    before = read_tree(out)
    result = run("export", "--force", *large[0], out / "avg", wrapper=["prlimit", "--fsize=100000"], status=1)
    assert "too large" in result.stderr and read_tree(out) == before


@pytest.mark.parametrize(
    "count, options, name",
    [(1, [], "avg.pt"), (12, [], "avg.pt"), (3, ["--shard-size=5M"], "avg"), (4, ["--format=zarr3"], "avg")],
)
def test_parts_run_at_once_equal_a_whole_export(large, tmp_path, out, count, options, name):
    command = [AVGFS, "export", "-q", *options, *large[0]]
    parts = [subprocess.Popen([*command, f"--part={part}/{count}", out / name]) for part in range(count)]
    assert [part.wait(60) for part in parts] == [0] * count
    subprocess.run([*command, tmp_path / "whole" / name], check=True)
    assert names(out) == [name, f"{name}.recipe.json"]
    assert read_tree(out) == read_tree(tmp_path / "whole")


def test_parts_share_one_file_and_a_failed_one_can_be_rerun(large, out):
    folders, expected = large

    def run_part(part, **options):
        return run("export", "--part", f"{part}/3", *folders, out / "avg.pt", **options).stderr

    assert "2 more" in run_part(0)
    (staged,) = out.glob(".*/data")
    assert 0 < staged.stat().st_size < sum(tensor.nbytes for tensor in expected.values()) * 0.7
    run_part(1, wrapper=["prlimit", f"--fsize={staged.stat().st_size + 1000}"], status=1)
    assert "is done; 1 more" in run_part(2) and "was done before; 1 more" in run_part(0)
    assert not list(out.glob("avg*"))
    assert "Wrote" in run_part(1) and "Already complete" in run_part(2)
    assert names(out) == ["avg.pt", "avg.pt.recipe.json"]
    assert_same(torch.load(out / "avg.pt"), expected)
    with zipfile.ZipFile(out / "avg.pt") as archive:
        assert archive.testzip() is None


def test_parts_of_different_recipes_never_mix(large, out):
    folders, expected = large
    run("export", "--part", "0/2", *folders, out / "avg")
    for other in (["--part", "1/2", "--weights", "1,3"], ["--part", "1/3"]):
        assert "another recipe or count" in run("export", *other, *folders, out / "avg").stderr
    assert not (out / "avg").exists()
    run("export", "--part", "1/2", *folders, out / "avg")
    run("export", "--part", "0/2", "--weights", "1,3", *folders, out / "avg", status=1)
    assert_same(load(out / "avg"), expected)


@pytest.mark.parametrize("change", ["overwrite", "swap folder"])
def test_parts_never_mix_old_and_new_chunks(tmp_path, out, change):
    """The chunk that changes is not among the samples, and keeps its size and modification time."""
    states = [{"w": np.full(4 << 20, value, "float32")} for value in (1, 3)]
    stores = write_groups(tmp_path, states, 2, chunk=1 << 16, compressors=None)
    array, spare = stores[0] / "w", shutil.copytree(stores[0] / "w", tmp_path / "spare")
    shutil.copy(stores[1] / "w/62", spare)
    shutil.copystat(array / "62", spare / "62")
    run("export", "--part", "0/2", *stores, out / "avg")
    if change == "swap folder":
        array.rename(tmp_path / "old")
        spare.rename(array)
    else:
        shutil.copy2(spare / "62", array)
    assert "chunks changed" in run("export", "--part", "1/2", *stores, out / "avg", status=1).stderr
    (parts,) = out.iterdir()
    shutil.rmtree(parts)
    for part in ("0/2", "1/2"):
        run("export", "--part", part, *stores, out / "avg")
    assert_same(read_group(out / "avg"), average_states([read_group(store) for store in stores]))


def test_parts_replace_an_export_only_when_all_are_done(folders, out):
    run("export", "--last", 1, *folders, out / "avg")
    run("export", "--force", "--part", "1/2", *folders, out / "avg")
    assert_same(load(out / "avg"), STATES[-1])
    run("export", "--force", "--part", "0/2", *folders, out / "avg")
    assert_same(load(out / "avg"), average_states(STATES))


def test_a_purged_share_is_noticed(large, out):
    run("export", "--part", "0/2", *large[0], out / "avg")
    (staged,) = out.glob(".*/data/model.safetensors")
    staged.unlink()
    assert "start again" in run("export", "--part", "1/2", *large[0], out / "avg", status=1).stderr
    assert not (out / "avg").exists()


@pytest.mark.unsanitized
@pytest.mark.parametrize("parts", [[[]], [["--part=1/2"], ["--part=0/2"]]])
def test_a_filesystem_without_locks_or_swaps(folders, tmp_path, out, parts):
    shim = tmp_path / "network.so"
    code = (
        "#include <errno.h>\nint flock() { errno = ENOLCK; return -1; } int renameat2() { errno = EINVAL; return -1; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=code, text=True, check=True)
    run("export", "--last", 1, *folders, out / "avg")
    for part in parts:
        run("export", "--force", *part, *folders, out / "avg", wrapper=["env", f"LD_PRELOAD={shim}"])
    assert names(out) == ["avg", "avg.recipe.json"]
    assert_same(load(out / "avg"), average_states(STATES))
