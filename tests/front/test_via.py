"""exec without FUSE. Each test has a /dev/shm of its own."""

import os
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch

import driver
import every_format
from checkpoints import load, random_states, write_files, write_run, write_sparse
from compare import assert_same
from hf_models import from_pretrained, save_all, tiny_model
from isolation import needs_root, private_namespace
from oracle import average_states

pytestmark = needs_root
STATES = random_states(3, shapes={"w": (100, 1000)})
COPY = ("--", "sh", "-c", 'cp -rL {} out/copy; readlink -f "$AVGFS_VIEW/model.safetensors"')


@pytest.fixture
def system():
    """Every test must leave nothing behind."""
    with private_namespace() as namespace:
        write_run(namespace.folder / "run", STATES)
        namespace.run("sh", "-c", "chmod -R a+rX run; mkdir -m 777 out; mount --no-mtab -t tmpfs tmpfs /dev/shm")
        yield namespace
        assert driver.wait_until(lambda: not leftovers(namespace))


def leftovers(system):
    return system.run("find", "/dev/shm", "tmp", "-mindepth", 1, "-maxdepth", 1).stdout.split()


def resize_shared_memory(system, size):
    system.run("mount", "--no-mtab", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "/dev/shm")


def set_available_memory(system, kibibytes):
    (system.folder / "meminfo").write_text(f"MemAvailable: {kibibytes} kB\n")
    system.run("mount", "--no-mtab", "--bind", "meminfo", "/proc/meminfo")


def start(system, *words):
    command = [*system.enter, "env", "--default-signal", f"TMPDIR={system.folder}/tmp", "bin/avgfs", "exec", "-q"]
    return subprocess.Popen([*command, *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def check_copy(system):
    assert sorted(os.listdir(system.folder / "out/copy")) == ["config.json", "model.safetensors"]
    assert_same(load(system.folder / "out/copy"), average_states(STATES))


def test_auto_mounts_where_it_can(system):
    result = system.run("avgfs", "exec", "-q", "run", "--", "cat", "{}/.avgfs/recipe.json")
    assert "sources" in result.stdout and not result.stderr


@pytest.mark.parametrize("obstacle", ["device", "helper"])
def test_auto_uses_memory_where_it_cannot_and_says_so_in_one_line(system, obstacle):
    system.set_fuse_device("600" if obstacle == "device" else "666")
    wrapper = ["setpriv", "--no-new-privs"] if obstacle == "helper" else []
    result = system.run(*wrapper, "avgfs", "exec", "-q", "run", *COPY, nobody=True)
    (line,) = result.stderr.splitlines()
    assert "cannot mount" in line and "memory" in line and result.stdout.startswith("/dev/shm/avgfs-")
    check_copy(system)
    for needs_mount in ("--via=fuse", "--follow", "-oallow_other"):
        system.run(*wrapper, "avgfs", "exec", needs_mount, "run", "--", "true", nobody=True, status=3)


def test_disk_is_a_private_folder_under_tmpdir(system):
    result = system.run("avgfs", "exec", "--via=disk", "run", *COPY)
    assert result.stdout.startswith(f"{system.folder}/tmp/avgfs-") and result.stderr.count("checkpoint-300") == 1
    check_copy(system)
    assert system.run("avgfs", "exec", "--via=disk", "run", "--", "stat", "-c%a", "{}/..").stdout == "700\n"


def test_a_small_shared_memory_gets_links(system):
    resize_shared_memory(system, "64k")
    system.run("avgfs", "exec", "--via=memory", "run", "--", "test", "-L", "{}/model.safetensors", nobody=True)
    system.run("avgfs", "exec", "--via=memory", "run", "--", "cp", "-rL", "{}", "out/copy", nobody=True)
    check_copy(system)
    words = ("avgfs", "exec", "--via=memory", "run", "--", "true")
    assert "--via disk" in system.run("prlimit", "--nofile=100", *words, status=1).stderr


@pytest.mark.unsanitized
def test_transformers_loads_through_links_without_any_shared_memory(system):
    models = [tiny_model(seed) for seed in range(2)]
    save_all(system.folder / "llama", models, max_shard_size="300KB")
    system.run("mount", "--no-mtab", "-o", "remount,ro", "/dev/shm")
    with start(system, "--via=memory", "llama", "--", "sh", "-c", "echo {}; exec cat") as process:
        path = Path(process.stdout.readline().decode().strip())
        assert (path / "model.safetensors.index.json").is_symlink()
        loaded = from_pretrained(path)
    assert_same(loaded.state_dict(), average_states([model.state_dict() for model in models]))


@pytest.mark.parametrize("size", ["64k", "64m"])
def test_a_single_file_is_the_path_and_has_its_checksums(system, size):
    resize_shared_memory(system, size)
    files = write_files(system.folder / "files", STATES)
    system.run("avgfs", "exec", "--via=memory", "--format=torch", *files, "--", "cp", "{}", "out/")
    assert zipfile.ZipFile(system.folder / "out/averaged.pt").testzip() is None
    assert_same(torch.load(system.folder / "out/averaged.pt"), average_states(STATES))


@pytest.mark.parametrize("name", ["nemo", "zarr3", "pipeline"])
def test_links_serve_archives_and_nested_folders(system, name):
    resize_shared_memory(system, "4k")
    every_format.write_run(system.folder / name, name, "small")
    system.run("avgfs", "exec", "--via=memory", name, "--", "sh", "-c", 'p={}; cp -rL "${p%/data*}/data" out')
    every_format.checked_tree(system.folder / "out/data", name, every_format.STATES["small"])


def test_a_recipe_that_follows_gets_no_copy(system):
    system.set_fuse_device("600")
    (system.folder / "live.json").write_text('{"sources": ["run"], "follow": true}')
    system.run("avgfs", "exec", "live.json", "--", "true", nobody=True, status=3)


def test_a_view_that_does_not_fit_is_refused_beforehand(system):
    def refusal(via, *wrapper):
        words = ("avgfs", "exec", f"--via={via}", "run", "--", "touch", "out/ran")
        return system.run(*wrapper, *words, status=1).stderr

    assert "ulimit -f" in refusal("memory", "prlimit", "--fsize=100000")
    assert "Set TMPDIR" in refusal("disk", "env", f"TMPDIR={system.make_tmpfs('small', '64k')}")
    assert "Set TMPDIR" in refusal("disk", "env", "TMPDIR=absent")
    set_available_memory(system, 300)
    assert "--via disk" in refusal("memory")
    assert "held in memory" in refusal("disk", "env", "TMPDIR=/dev/shm")
    assert not (system.folder / "out/ran").exists()


def test_a_result_that_is_not_finite_runs_nothing(system):
    files = write_files(system.folder / "files", [{"w": torch.tensor([value])} for value in (1.0, torch.nan)])
    message = system.run("avgfs", "exec", "--via=memory", *files, "--", "touch", "out/ran", status=1).stderr
    assert "step-200" in message and "--via" in message and not (system.folder / "out/ran").exists()


@pytest.mark.parametrize("words", [["--via=ram"], ["--via=memory", "--follow"], ["--via=disk", "-oallow_other"]])
def test_wrong_usage(system, words):
    system.run("avgfs", "exec", *words, "run", "--", "true", status=2)


def test_the_command_inherits_signals_and_no_descriptors(system):
    resize_shared_memory(system, "64k")
    for command in (["sh", "-c", "ls /proc/$$/fd"], ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]):
        assert system.run("avgfs", "exec", "--via=memory", "run", "--", *command).stdout == system.run(*command).stdout


@pytest.mark.parametrize("number, status", [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_copy_goes_after_a_signal_to_the_job(system, number, status):
    with start(system, "--via=memory", "run", "--", "sh", "-c", "echo; exec cat") as process:
        assert process.stdout.readline() and leftovers(system)
        os.killpg(process.pid, number)
        assert process.wait(10) == status
        assert number == signal.SIGKILL or not leftovers(system)


def test_a_signal_ends_the_writing(system):
    write_sparse(system.folder / "large.safetensors", {"w": 1 << 29})
    with start(system, "--via=disk", "--dtype=float32", "large.safetensors", "--", "touch", "out/ran") as process:
        assert driver.wait_until(lambda: os.listdir(system.folder / "tmp"))
        process.terminate()
        assert process.wait(10) == -signal.SIGTERM
    assert not leftovers(system) and not (system.folder / "out/ran").exists()


def test_the_next_copy_removes_an_abandoned_one_and_no_other(system):
    abandoned, foreign = "/dev/shm/avgfs-0123456789abcdef", "/dev/shm/avgfs-experiments-2024"
    with start(system, "--via=memory", "run", "--", "sh", "-c", "echo; exec cat") as process:
        process.stdout.readline()
        (live,) = leftovers(system)
        system.run("cp", "-r", live, abandoned)
        system.run("mkdir", foreign)
        system.run("avgfs", "exec", "--via=memory", "run", "--", "true")
        assert sorted(leftovers(system)) == sorted([live, foreign])
    system.run("rmdir", foreign)
