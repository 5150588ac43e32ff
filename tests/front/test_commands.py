"""The command line, and the life of a mount."""

import contextlib
import errno
import json
import mmap
import os
import re
import shutil
import signal
import stat
import subprocess
import time

import pytest

import driver
from checkpoints import load, random_states, write_files, write_run
from compare import assert_same, list_tree
from driver import AVGFS, has_exited, is_mounted, run, wait_until
from oracle import average_states

STATES = random_states(3, shapes={"a": (300, 1000), "b": (5,)})
WEIGHTS = "averaged.safetensors"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"), STATES)


@pytest.fixture(scope="module")
def reference(files, tmp_path_factory):
    """The bytes of the view, checked against the oracle."""
    with driver.Mount(*files, at=tmp_path_factory.mktemp("reference")) as view:
        assert_same(load(view), average_states(STATES))
        return (view / WEIGHTS).read_bytes()


def map_file(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


@contextlib.contextmanager
def only_mapped(path):
    """Maps a file and keeps no descriptor, as loaders do; the mmap module would keep one."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        tensors = [file.get_tensor("a")]
    del file
    yield tensors
    tensors.clear()


@pytest.mark.parametrize(
    "words, says",
    [
        ([], "SOURCE... MOUNTPOINT"),
        (["only"], "SOURCE... MOUNTPOINT"),
        (["export", "only"], "SOURCE... DEST"),
        (["plan"], "SOURCE..."),
        (["unmount"], "MOUNTPOINT"),
        (["unmount", "a", "b"], "MOUNTPOINT"),
        (["unmount", "--last", "2", "a"], "--last"),
        (["exec", "a", "true"], "-- COMMAND"),
        (["exec", "--", "true"], "SOURCE"),
        (["a", ""], "empty"),
        (["a", "b", "--last"], "needs a value"),
        (["a", "b", "-o"], "needs a value"),
        (["a", "b", "-o", "last"], "needs a value"),
        (["a", "b", "-o", "lsat=2"], "last"),
        (["a", "b", "-o", "max_threads=0"], "max_threads"),
        (["a", "b", "-x"], "-x"),
        (["a", "b", "--force"], "--force"),
        (["plan", "--json=yes", "a"], "takes no value"),
        (["export", "--follow", "a", "b"], "follow"),
        (["export", "--format", "torch", "a", "b.safetensors"], "torch"),
        *[(["export", "--part", part, "a", "b"], "I/N") for part in ("2/2", "0/0", "1", "-1/2", "a/b", "0/1000000")],
    ],
)
def test_wrong_usage_is_exit_2_with_a_short_message(tmp_path, words, says):
    result = run(*words, status=2, cwd=tmp_path)
    assert says in result.stderr and len(result.stderr.splitlines()) <= 3
    assert not result.stdout and not os.listdir(tmp_path)


@pytest.mark.parametrize("command", ["mount", "exec", "export", "plan", "unmount"])
def test_help_covers_the_options_listed_for_completion(command):
    listed = dict(line.split("\t") for line in run(command, "--list-options").stdout.splitlines())
    assert set(listed) <= set(re.findall(r"--[a-z-]+", run(command, "-h").stdout))
    assert ("--force" in listed, "--lazy" in listed) == (command == "export", command == "unmount")
    assert listed.get("--ints") == (None if command == "unmount" else "template|sum|mean|error")


def test_version():
    assert re.match(r"avgfs \d+\.\d+\.\d+\nFUSE library version 3\.", run("-V").stdout)


def test_plan_reports_output_that_it_could_not_write(files):
    with open("/dev/full", "w") as full:
        assert subprocess.run([AVGFS, "plan", *files], stdout=full, stderr=subprocess.DEVNULL).returncode == 1


def test_plan_takes_the_recipe_of_a_mounted_view(files, mount):
    view = mount(*files)
    plan = run("plan", "--json", view / "@last:2/.avgfs/recipe.json")
    assert json.loads(plan.stdout) == view.recipe("@last:2")


@pytest.mark.parametrize(
    "words",
    [
        ["-o", "weights=1,-0.5,.25,no-normalize,name=a\\,b"],
        ["-oweights=1,-0.5,.25", "-qso", "rw,no_normalize,dev,nofail,x-systemd.automount", "--name=a,b"],
        ["--weights", "1,-0.5,.25", "--no-normalize", "--name", "a,b", "-o", "max_background=8,max_threads=2", "--"],
    ],
)
def test_spellings_of_options(files, mount, words):
    view = mount("mount", *words, *files)
    assert os.listdir(view) == ["a,b.safetensors"]
    assert_same(load(view), average_states(STATES, [1, -0.5, 0.25], normalize=False))


def test_a_source_may_be_named_like_a_command(tmp_path, mount):
    write_run(tmp_path / "plan", STATES)
    assert mount("./plan", cwd=tmp_path).steps() == [100, 200, 300]


def test_quiet_keeps_warnings(files, mount):
    assert mount("-q", *files).stderr == ""
    assert "zarr-python 3" in mount("-q", "--format", "zarr3", "--dtype", "bfloat16", *files).stderr


def test_the_mount_table_and_df(tmp_path, mount):
    folder = write_run(tmp_path / "a,b", STATES)[0].parent
    view = mount("-o", "rw,suid,dev,subtype=other", folder)
    with open("/proc/self/mounts") as table:
        source, _, kind, options = next(line.split()[:4] for line in table if f" {view} " in line)
    assert (source, kind) == (str(folder), "fuse.avgfs")
    assert {"ro", "nosuid", "nodev", "default_permissions"} <= set(options.split(","))
    usage = shutil.disk_usage(view)
    assert 0 <= usage.total - sum(path.stat().st_size for path in view.path.iterdir()) < 1 << 20
    assert usage.free == 0


def test_modes_ignore_the_umask_and_files_are_not_sparse(files, mount):
    for path in files:
        path.chmod(0o644)
    view = mount(*files, umask=0o077)
    status = (view / WEIGHTS).stat()
    assert (stat.S_IMODE(view.path.stat().st_mode), stat.S_IMODE(status.st_mode)) == (0o755, 0o644)
    assert 0 <= status.st_blocks * 512 - status.st_size < 512


def test_a_long_listing_has_each_name_once_with_its_inode(tmp_path, mount):
    folder = write_run(tmp_path, random_states(1))[0]
    for number in range(700):
        (folder / f"note-{number}-{'x' * (number % 90)}.txt").write_text("." * number)
    view = mount(folder)
    entries = list(os.scandir(view))
    assert sorted(entry.name for entry in entries) == list_tree(folder)
    assert [entry.inode() for entry in entries] == [os.stat(entry.path).st_ino for entry in entries]
    assert len({entry.inode() for entry in entries}) == len(entries)


def test_a_live_file_is_a_snapshot_for_each_open(files, mount):
    view = mount(*files)
    with open(view / ".avgfs/errors.log") as earlier:
        assert not (view / "@last:9").exists()
        assert earlier.read() == ""
    assert "@last:9" in view.errors()
    assert (view / ".avgfs/errors.log").stat().st_size == len(view.errors().encode())


def test_an_open_file_or_folder_keeps_its_view_and_an_expired_view_is_stale(files, mount):
    view = mount("--view-idle", 1, *files)
    held = {f"@last:1/{WEIGHTS}": os.O_RDONLY, "@last:2": os.O_RDONLY, "@last:3": os.O_PATH}
    file, folder, unheld = descriptors = [os.open(view / name, flags) for name, flags in held.items()]
    try:
        inodes = [os.fstat(descriptor).st_ino for descriptor in descriptors]
        time.sleep(3)
        with pytest.raises(OSError) as failure:
            os.open(".", os.O_RDONLY, dir_fd=unheld)
        assert failure.value.errno == errno.ESTALE
        assert [(view / name).stat().st_ino == inode for name, inode in zip(held, inodes)] == [True, True, False]
        assert os.listdir(folder) == [WEIGHTS] and os.read(file, 8)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def test_a_missing_mount_point_is_made_only_on_success(files, tmp_path, mount):
    run("--last", 9, *files, tmp_path / "a/b", status=1)
    assert not os.listdir(tmp_path)
    assert os.listdir(mount(*files, at=tmp_path / "a/b c")) == [WEIGHTS]


def test_mount_points_that_are_refused(files, tmp_path, mount):
    folders = write_run(tmp_path / "run", STATES)
    (tmp_path / "link").symlink_to("run")
    recipe = tmp_path / "recipe.json"
    recipe.write_text(run("plan", "--json", *folders).stdout)
    for words, says in [
        (folders, "not empty"),
        (files, "not a folder"),
        ([*folders, tmp_path / "link"], "cover the source"),
        ([recipe, tmp_path / "run"], "not empty"),
        ([*files, mount(*files)], "avgfs unmount"),
    ]:
        message = run(*words, status=3).stderr
        assert says in message and "avgfs export" in message


def test_the_soft_descriptor_limit_is_raised(tmp_path, mount):
    states = random_states(40)
    view = mount(*write_files(tmp_path, states), wrapper=["prlimit", "--nofile=20:"])
    assert_same(load(view), average_states(states))


def test_closed_standard_streams(files, mount, reference):
    view = mount(*files, wrapper=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    assert (view / WEIGHTS).read_bytes() == reference


@pytest.mark.parametrize("flag, ending", [("-f", signal.SIGINT), ("-f", signal.SIGHUP), ("-d", None)])
def test_foreground(files, tmp_path, reference, flag, ending):
    point, log = tmp_path / "mnt", tmp_path / "log"
    with open(log, "w") as stream:
        daemon = subprocess.Popen(["env", "--default-signal", AVGFS, flag, *files, point], stderr=stream)
    try:
        assert wait_until(lambda: str(point / WEIGHTS) in log.read_text())
        assert json.loads((point / ".avgfs/stats.json").read_text())["pid"] == daemon.pid
        assert (point / WEIGHTS).read_bytes() == reference
        daemon.send_signal(ending) if ending else run("unmount", point)
        assert daemon.wait(10) == 0 and not is_mounted(point)
        assert ("LOOKUP" in log.read_text()) == (flag == "-d")
    finally:
        daemon.kill()
        driver.detach(point)


def test_sigterm_lets_a_mapping_finish(files, mount):
    view = mount(*files)
    with only_mapped(view / WEIGHTS) as tensors:
        os.kill(view.pid, signal.SIGTERM)
        assert wait_until(lambda: not is_mounted(view))
        assert_same(tensors[0].clone(), average_states(STATES)["a"])
        assert not has_exited(view.pid)
    assert wait_until(lambda: has_exited(view.pid))


def test_a_second_signal_ends_the_daemon_and_spares_a_later_mount(files, mount, reference):
    view = mount(*files)
    with open(view / WEIGHTS, "rb", buffering=0) as file:
        os.kill(view.pid, signal.SIGTERM)
        assert wait_until(lambda: not is_mounted(view))
        mount(*files, at=view.path)
        os.kill(view.pid, signal.SIGINT)
        assert wait_until(lambda: has_exited(view.pid))
        assert (view / WEIGHTS).read_bytes() == reference
        with pytest.raises(OSError):
            file.read()
        with contextlib.suppress(OSError):
            file.close()


@pytest.mark.parametrize("held", [False, True])
def test_sigkill_and_then_a_new_mount(files, mount, reference, held):
    view = mount(*files)
    holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=view if held else None)
    with holder:
        os.kill(view.pid, signal.SIGKILL)
        assert wait_until(lambda: not os.path.exists(view / ".avgfs/stats.json"))
        assert f"avgfs unmount {view}" in run(*files, view, status=3).stderr
        run("unmount", f"{view}/")
    assert (mount(*files, at=view.path) / WEIGHTS).read_bytes() == reference


def test_auto_unmount_clears_up_after_sigkill(files, mount):
    view = mount("-o", "auto_unmount,allow_other", *files)
    os.kill(view.pid, signal.SIGKILL)
    assert wait_until(lambda: not is_mounted(view))


def test_unmount_ends_the_daemon(files, tmp_path, mount):
    view = mount(*files, at=tmp_path / "a b\\c")
    (tmp_path / "link").symlink_to(view)
    run("unmount", "link", cwd=tmp_path)
    assert not is_mounted(view) and wait_until(lambda: has_exited(view.pid))


def test_unmount_names_the_holders(files, mount):
    view = mount(*files)
    with (
        open(view / WEIGHTS, "rb") as file,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()]) as reader,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=view) as worker,
    ):
        file.close()
        with only_mapped(view / WEIGHTS):
            message = run("unmount", view, status=1).stderr
    assert f"{reader.pid} (cat) has a file open" in message and f"{worker.pid} (cat) works in it" in message
    assert re.search(rf"process {os.getpid()} \(.*\) has a file mapped", message)
    assert "--lazy" in message and is_mounted(view)


def test_lazy_unmount_lets_open_files_finish(files, mount, reference):
    view = mount(*files)
    with map_file(view / WEIGHTS) as mapping:
        run("unmount", "--lazy", view)
        assert not is_mounted(view) and mapping[:] == reference
    assert wait_until(lambda: has_exited(view.pid))


def test_unmount_refuses_a_plain_folder(tmp_path):
    assert "not an avgfs mount" in run("unmount", tmp_path, status=1).stderr
