"""Many processes read, map and walk many views through a tiny cache, while views expire and kernel pages are dropped.
Some sources lie on network storage, and some daemons have too few descriptors to hold their files.

STRESS_SEED and STRESS_SECONDS vary the test. `make tsan` runs it under ThreadSanitizer.
"""

import contextlib
import mmap
import multiprocessing
import os
import random
import shutil
import time
from pathlib import Path

import pytest

import driver
from compare import list_tree
from every_format import FORMATS, STATES, checked_tree, drop_pages, write_run
from isolation import with_descriptors_in_use

SEED = int(os.environ.get("STRESS_SEED", 1))
SECONDS = float(os.environ.get("STRESS_SECONDS", 4))
WORKERS, LEAST_OPERATIONS = 6, 100
HARSH = ("--cache", "512K", "--threads", 3, "--view-idle", 1)
HALF_FULL = with_descriptors_in_use(120, limit=256)
WEIGHTS = STATES["large"]
EMPTY_WHEN_WELL = ("errors.log", "non-finite.txt")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:Object at config.json")


def read_ranges(rng, file, expected):
    for _ in range(4):
        offset, length = rng.randrange(len(expected) + 1), rng.choice([1, 4097, 70_000, 400_000])
        yield os.pread(file.fileno(), length, offset) == expected[offset : offset + length]


def read_through(rng, file, expected):
    yield file.read() == expected


def map_ranges(rng, file, expected):
    with mmap.mmap(file.fileno(), 0, access=rng.choice([mmap.ACCESS_READ, mmap.ACCESS_COPY])) as mapping:
        for _ in range(4):
            offset = rng.randrange(len(expected))
            yield mapping[offset : offset + 20_000] == expected[offset : offset + 20_000]
            drop_pages(file)


def operate(rng, view, reference):
    if rng.random() < 0.15:
        sizes = {name: (view / name).stat().st_size for name in list_tree(view)}
        assert sizes == {name: len(data) for name, data in reference.items()}, view
        inspection = view / ".avgfs"
        name = rng.choice(list_tree(inspection))
        assert bool((inspection / name).read_bytes()) == (name not in EMPTY_WHEN_WELL), inspection / name
        return
    (name,) = rng.choices(list(reference), [len(data) ** 0.5 for data in reference.values()])
    with open(view / name, "rb", buffering=0) as file:
        if rng.random() < 0.7:
            drop_pages(file)
        operation = rng.choice([read_ranges, read_through, map_ranges])
        assert all(operation(rng, file, reference[name])), f"{operation.__name__} of {view / name}"


@contextlib.contextmanager
def workers(choose):
    """While the block runs, processes work on what choose(rng) gives: a view, and the files that it should have."""
    context = multiprocessing.get_context("fork")
    is_done = context.Event()

    def work(number):
        rng, count = random.Random(f"{SEED} {number}"), 0
        while count < LEAST_OPERATIONS or not is_done.is_set():
            operate(rng, *choose(rng))
            count += 1

    processes = [context.Process(target=work, args=[number]) for number in range(WORKERS)]
    try:
        for process in processes:
            process.start()
        yield
        is_done.set()
        for process in processes:
            process.join(60)
        assert [process.exitcode for process in processes] == [0] * WORKERS
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


def references(calm, name):
    converted = "zarr3" if name == "safetensors" else "safetensors"
    found = {
        "": checked_tree(calm, name, WEIGHTS),
        "@last:2": checked_tree(calm / "@last:2", name, WEIGHTS[1:]),
        "@weights:ema:0.5": checked_tree(calm / "@weights:ema:0.5", name, WEIGHTS, [0.25, 0.5, 1]),
        "@dtype:fp16": checked_tree(calm / "@dtype:fp16", name, WEIGHTS, dtype="float16"),
    }
    if name != "pipeline":
        found[f"@format:{converted}"] = checked_tree(calm / f"@format:{converted}", converted, WEIGHTS)
    return found


def test_many_views_of_every_format(tmp_path, slow_storage, mount):
    views, mounts = [], []
    for name in FORMATS:
        run = write_run(tmp_path / name, name, "large")
        with mount("--cpu", "portable", "--threads", 1, run) as calm:
            found = references(calm, name)
        tops = [mount(*HARSH, run)]
        if name in ("safetensors", "zarr2", "zarr3"):
            tops.append(mount(*HARSH, slow_storage(run).path))
        if name == "safetensors":
            tops += [mount(*HARSH, place, wrapper=HALF_FULL) for place in (run, slow_storage(run).path)]
        mounts += tops
        views += [(top, path, reference) for top in tops for path, reference in found.items()]

    def choose(rng):
        top, path, reference = rng.choice(views)
        # A bound that selects everything gives a view another name. Each comes round again about when it expires.
        return top / (path and f"{path}@max-step:{10 + int(time.monotonic() * 2) % 4}"), reference

    idle = mounts[0] / "@last:1"
    inode = idle.stat().st_ino
    with workers(choose):
        time.sleep(SECONDS)
    assert idle.stat().st_ino != inode, "no view expired"
    for top in mounts:
        assert top.stats()["cache_evictions"] and not top.errors()


def test_following_a_run_that_rotates(tmp_path, mount):
    steps = range(1, 3 + max(2, int(SECONDS / 2)))
    waiting, run = tmp_path / "waiting", tmp_path / "run"
    for folder in (waiting, run):
        folder.mkdir()
    for step in steps:
        FORMATS["safetensors"].save(waiting, WEIGHTS[step % 3], step)
    windows = {}
    with mount(waiting) as calm:
        for step in steps[1:]:
            name = f"@steps:{step - 1}_{step}"
            windows[name] = checked_tree(calm / name, "safetensors", [WEIGHTS[(step - 1) % 3], WEIGHTS[step % 3]])
    for step in steps[:2]:
        shutil.move(waiting / f"checkpoint-{step}", run)
    top = mount(*HARSH, "--follow", "--last", 2, run)

    def latest():
        return Path((top / "latest").read_text().strip())

    with workers(lambda rng: (view := latest(), windows[view.name])):
        for step in steps[2:]:
            shutil.move(waiting / f"checkpoint-{step}", run)
            assert driver.wait_until(lambda step=step: latest().name.endswith(f"_{step}"), 30)
            # The window before this one may still have a reader on its way.
            shutil.rmtree(run / f"checkpoint-{step - 3}", ignore_errors=True)
    assert top.stats()["cache_evictions"] and not top.errors()
