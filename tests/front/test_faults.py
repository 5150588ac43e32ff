"""Whatever is done to the sources or the daemon, each format gives the right bytes or a clear error."""

import errno
import functools
import mmap
import os
import resource
import shutil
import signal
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import driver
from compare import read_tree
from every_format import FORMATS, STATES, checked_tree, drop_pages, write_run
from isolation import needs_root, private_namespace

each_format = pytest.mark.parametrize("name", FORMATS)
TINY_CACHE = ("--cache", "256K")
PIECE = 65536
FOREVER = 2**62


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """runs(name, size) is a run that tests share. No fault may change it."""
    folder, contents = tmp_path_factory.mktemp("runs"), {}

    @functools.cache
    def get(name, size):
        run = write_run(folder / f"{name}-{size}", name, size)
        contents[run] = read_tree(run)
        return run

    yield get
    assert [run for run in contents if read_tree(run) != contents[run]] == []


def reread(view, reference):
    """Reads every piece afresh. Those that arrive must be right; returns the errno of each of the others."""
    failures = set()
    for name, expected in reference.items():
        try:
            with open(view / name, "rb", buffering=0) as file:
                drop_pages(file)
                for offset in range(0, len(expected), PIECE):
                    try:
                        data = os.pread(file.fileno(), PIECE, offset)
                    except OSError as error:
                        failures.add(error.errno)
                    else:
                        is_right = data and expected.startswith(data, offset)
                        assert is_right, f"{name} is wrong at {offset}"
        except OSError as error:
            failures.add(error.errno)
    return failures


def weight_file(run, step):
    """The largest file of a checkpoint; of several such, the first."""
    checkpoint = next(run.glob(f"*[-p]{step}*"))
    files = sorted(path for path in (checkpoint, *checkpoint.rglob("*")) if path.is_file())
    return max((path for path in files if not path.name.startswith("mp_rank")), key=lambda path: path.stat().st_size)


def truncate(path, other):
    os.truncate(path, 100)


def overwrite(path, other):
    with open(path, "r+b") as file:
        file.write(other)


def replace(path, other):
    path.with_name("new").write_bytes(other)
    path.with_name("new").replace(path)


def delete(path, other):
    path.unlink()


@each_format
@pytest.mark.parametrize("size", STATES)
@pytest.mark.parametrize(
    "fault", [truncate, *(pytest.param(fault, marks=pytest.mark.unsanitized) for fault in (overwrite, replace, delete))]
)
def test_a_source_is_damaged_during_reads(runs, tmp_path, mount, name, size, fault):
    run = shutil.copytree(runs(name, size), tmp_path / "run")
    victim, other = weight_file(run, 2), weight_file(run, 1).read_bytes()
    view = mount(*TINY_CACHE, run)
    reference = checked_tree(view, name, STATES[size])
    # Here nothing from before the fault is cached.
    unread = mount(*TINY_CACHE, run)
    is_reading, is_done = threading.Event(), threading.Event()

    def keep_reading():
        failures = set()
        while not is_done.is_set():
            is_reading.set()
            failures |= reread(view, reference)
        return failures

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(keep_reading)
        try:
            is_reading.wait()
            fault(victim, other)
            failures = reread(unread, reference)
        finally:
            is_done.set()
    assert reader.result() <= failures
    if FORMATS[name].holds_files and fault in (replace, delete):
        assert not failures and not unread.errors()
    else:
        assert failures == {errno.EIO} and str(victim) in unread.errors()
    checked_tree(view / "@pick:0_2", name, STATES[size][::2])


@pytest.mark.parametrize("name", ["safetensors", "torch", "nemo", "dcp", "pipeline", "zero"])
def test_the_daemon_survives_the_truncation_of_a_file_that_it_has_mapped(runs, tmp_path, mount, name):
    run = shutil.copytree(runs(name, "large"), tmp_path / "run")
    victim, view = weight_file(run, 2), mount(*TINY_CACHE, run)
    maps = Path(f"/proc/{view.pid}/maps")
    reference = read_tree(view)
    assert str(victim) in maps.read_text()
    os.truncate(victim, 0)
    assert reread(view / "@last:3", reference) == {errno.EIO}
    # Only the handler of SIGBUS takes the mapping away.
    assert str(victim) not in maps.read_text()


@pytest.mark.parametrize("name", ["safetensors", "zarr2", "zarr3"])
@pytest.mark.parametrize("fault", [truncate, overwrite])
def test_a_source_on_network_storage_is_damaged_during_a_fetch(runs, tmp_path, slow_storage, mount, name, fault):
    run = shutil.copytree(runs(name, "large"), tmp_path / "run")
    victim, reference = weight_file(run, 2), read_tree(mount(run))
    os.utime(victim, (1e9, 1e9))
    far = slow_storage(run, cache_seconds=3600)
    view, inner = mount(*TINY_CACHE, far.path), str(victim.relative_to(run))
    far.operations()
    with ThreadPoolExecutor() as pool:
        with far.hanging(inner):
            reader = pool.submit(reread, view, reference)
            assert driver.wait_until(lambda: inner in [operation.path for operation in far.operations()])
            fault(victim, weight_file(run, 1).read_bytes())
        assert reader.result() == {errno.EIO} and inner in view.errors()


@each_format
def test_a_daemon_without_descriptors(runs, mount, name):
    view = mount(*TINY_CACHE, runs(name, "small"))
    reference = checked_tree(view, name, STATES["small"])
    limits = resource.prlimit(view.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(view.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    failures = reread(view / "@last:3", reference)
    resource.prlimit(view.pid, resource.RLIMIT_NOFILE, limits)
    assert failures == (set() if FORMATS[name].holds_files else {errno.EIO})
    assert ("Too many open files" in view.errors()) == bool(failures)
    assert not reread(view / "@last:3", reference)


class Exporter:
    """Exports a run again and again. Each export must be whole and right, or absent with a reason."""

    def __init__(self, run, folder, name, size, **options):
        self.run, self.destination = run, folder / "out/average"
        self.destination.parent.mkdir()
        driver.run("export", run, self.destination, **options)
        self.reference = checked_tree(self.destination, name, STATES[size])

    def __call__(self, **options):
        shutil.rmtree(self.destination.parent)
        self.destination.parent.mkdir()
        result = driver.run("export", self.run, self.destination, status=None, **options)
        if result.returncode == 0 or self.destination.exists():
            is_right = read_tree(self.destination) == self.reference
            assert is_right, f"a wrong export, after:\n{result.stderr}"
        return result


@each_format
@pytest.mark.unsanitized
def test_too_few_descriptors_never_leave_a_source_out(runs, tmp_path, name):
    export = Exporter(runs(name, "small"), tmp_path, name, "small")
    for limit in range(4, 100):
        result = export(wrapper=["prlimit", f"--nofile={limit}"])
        if result.returncode == 0:
            break
        assert result.returncode == 1 and "Too many open files" in result.stderr, limit
    assert limit > 4 and result.returncode == 0


class Allocations:
    """Steers fail_allocations.c in the processes that get `environment`."""

    def __init__(self, library, path):
        path.write_bytes(bytes(32))
        with open(path, "r+b") as file:
            self.plan = mmap.mmap(file.fileno(), 0)
        self.environment = {**os.environ, "LD_PRELOAD": str(library), "ALLOCATION_PLAN": str(path)}

    def fail(self, first=0, count=0, signal_number=0):
        self.plan[:] = struct.pack("4q", 0, first, count, signal_number)

    def made(self):
        return struct.unpack_from("q", self.plan)[0]


@pytest.fixture(scope="module")
def failing_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "fail_allocations.so"
    source = driver.SUPPORT / "fail_allocations.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-fno-builtin", "-o", library, source], check=True)
    return library


@pytest.fixture
def allocations(failing_library, tmp_path):
    return Allocations(failing_library, tmp_path / "plan")


@pytest.fixture(
    params=[
        pytest.param(12, id="some"),
        pytest.param(FOREVER, id="all", marks=[pytest.mark.opt_in, pytest.mark.timeout(0)]),
    ]
)
def choose(request):
    """choose(total) gives the allocations to fail."""
    return lambda total: range(0, total, max(1, total // request.param))


@pytest.fixture(params=[*FORMATS, "safetensors-far", "zarr3-far"])
def small_run(request, runs, slow_storage):
    """A format's name and its run. On network storage other threads allocate too."""
    name, _, is_far = request.param.partition("-")
    return name, slow_storage(runs(name, "small")).path if is_far else runs(name, "small")


@pytest.mark.unsanitized
def test_an_allocation_fails_in_an_export(small_run, tmp_path, allocations, choose):
    name, run = small_run
    export = Exporter(run, tmp_path, name, "small", env=allocations.environment)
    statuses = set()
    for first in choose(allocations.made()):
        for count in (1, FOREVER):
            allocations.fail(first, count)
            result = export(env=allocations.environment)
            statuses.add(result.returncode)
            assert result.returncode == 0 or (result.returncode == 1 and "memory" in result.stderr), (first, count)
    assert 1 in statuses


@pytest.mark.unsanitized
def test_an_allocation_fails_in_a_view_or_a_read(small_run, mount, allocations, choose):
    name, run = small_run
    view = mount(*TINY_CACHE, run, env=allocations.environment)
    reference = checked_tree(view, name, STATES["small"])
    allocations.fail()
    assert not reread(view / "@last:3", reference)
    failures = set()
    for first in choose(allocations.made()):
        for count in (1, FOREVER):
            fresh = view / f"@max-step:{3 + count + 2 * first}"
            allocations.fail(first, count)
            failures |= reread(fresh, reference)
            allocations.fail()
            assert not reread(fresh, reference), (first, count)
    assert failures and failures <= {errno.EIO, errno.ENOMEM, errno.ENOENT}
    assert "memory" in view.errors()


@pytest.mark.unsanitized
def test_an_allocation_fails_while_mounting(runs, mount, mountpoints, allocations):
    run = runs("torch", "small")
    view = mount(run, env=allocations.environment)
    total, reference, refusals = allocations.made(), checked_tree(view, "torch", STATES["small"]), 0
    for first in range(total):
        point = next(mountpoints)
        allocations.fail(first, 1)
        try:
            result = driver.run(run, point, status=None, env=allocations.environment)
            allocations.fail()
            assert driver.is_mounted(point) == (result.returncode == 0), (first, result.stderr)
            assert (result.returncode > 0 and result.stderr) or not reread(point, reference), first
            refusals += result.returncode > 0
        finally:
            driver.detach(point)
    assert refusals


@each_format
@pytest.mark.unsanitized
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_export(runs, tmp_path, allocations, name, number):
    export = Exporter(runs(name, "large"), tmp_path, name, "large", env=allocations.environment)
    total, stopped = allocations.made(), 0
    # The last allocations are those of writing.
    for back in (3, 9, 27):
        allocations.fail(total - back, 1, number)
        stopped += export(env=allocations.environment).returncode != 0
        if number == signal.SIGTERM and not export.destination.exists():
            assert not os.listdir(export.destination.parent)
    assert stopped


@needs_root
def test_an_export_to_a_full_disk(runs):
    with private_namespace() as system:
        disk = system.make_tmpfs("disk", size="256k")
        for name in FORMATS:
            result = system.run("avgfs", "export", runs(name, "large"), disk / "average", status=1)
            assert "No space left" in result.stderr and not system.run("ls", "-A", disk).stdout, name


@each_format
@pytest.mark.unsanitized
def test_the_daemon_is_terminated_and_another_killed(runs, mount, name):
    run = runs(name, "large")
    view = mount(*TINY_CACHE, run)
    reference = checked_tree(view, name, STATES["large"])
    largest = max(reference, key=lambda file: len(reference[file]))
    with open(view / "@last:3" / largest, "rb") as file:
        os.kill(view.pid, signal.SIGTERM)
        assert driver.wait_until(lambda: not driver.is_mounted(view))
        is_right = file.read() == reference[largest]
        assert is_right
    assert driver.wait_until(lambda: driver.has_exited(view.pid))
    view.unmount()

    view = mount(*TINY_CACHE, run, at=view.path)
    assert not reread(view, reference)
    os.kill(view.pid, signal.SIGKILL)
    assert driver.wait_until(lambda: driver.has_exited(view.pid))
    failures = reread(view, reference)
    assert failures and failures <= {errno.ENOTCONN, errno.ECONNABORTED}
    driver.run("unmount", view)
    view.unmount()
    assert not reread(mount(run, at=view.path), reference)
