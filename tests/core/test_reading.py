"""Reads and mappings of any shape give the right bytes, lazily and within the memory bound."""

import errno
import mmap
import os
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import driver
from checkpoints import random_state, random_states, read_header, write_files, write_run, write_sparse
from compare import assert_same
from oracle import average, average_states, to_numpy

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def read_direct(path, offset, length):
    """Passes by the kernel's cache and readahead, so that the daemon sees this very range."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)


def read_cached(path, offset, length):
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return os.pread(file.fileno(), length, offset)


def read_shared_mapping(path, offset, length, access=mmap.ACCESS_READ):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=access) as mapping:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return mapping[offset : offset + length]


def read_private_mapping(path, offset, length):
    return read_shared_mapping(path, offset, length, mmap.ACCESS_COPY)


READERS = [read_direct, read_cached, read_shared_mapping, read_private_mapping]


def random_patch(seed, count):
    return random_state(seed, torch.bfloat16, {"patch": (count,)})["patch"]


def as_bytes(tensor):
    return to_numpy(tensor).tobytes()


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    """Three sources, each sharded its own way, whose tensors end at odd places."""
    folder, states = tmp_path_factory.mktemp("run"), []
    for seed in range(3):
        state = random_state(seed, torch.bfloat16, {"a": (1201, 1013), "b": (1,), "c": (0,), "d": (65_537,)})
        state |= random_state(seed, torch.float32, {"e": (301, 1009), "f": ()})
        state |= random_state(seed, torch.float64, {"g": (40_001,)})
        states.append(state | {"h": torch.arange(70_001).to(torch.uint8)})
        write_run(folder, states[-1:], [seed + 1], shards=(3, 1, 2)[seed])
    return folder, average_states(states)


@pytest.mark.parametrize("options", ["--cache 64K --threads 8", "--cache 2M --threads 3 --cpu portable", "-s"])
def test_random_reads_and_mappings_across_every_edge(mixed_run, mount, options):
    folder, expected = mixed_run
    view = mount(*options.split(), folder)
    generator, jobs = random.Random(options), []
    for path in sorted(view.path.glob("*.safetensors")):
        spans = read_header(path)
        starts = [begin for begin, _ in spans.values()]
        image = read_direct(path, 0, starts[0]) + b"".join(as_bytes(expected[name]) for name in spans)
        assert path.stat().st_size == len(image)
        blocks = [base + n * 128 * KIB for base in (0, *starts) for n in (1, 2, 4, 8, 16)]
        for edge in [0, 8, *starts, *blocks, len(image)] * 4:
            reach = generator.choice([3, 70, 5000, 300_000])
            offset = max(0, min(edge, len(image)) - generator.randrange(reach))
            jobs.append((generator.choice(READERS), path, offset, generator.randrange(1, 2 * reach), image))
    generator.shuffle(jobs)

    def is_wrong(job):
        reader, path, offset, length, image = job
        return reader(path, offset, length) != image[offset : offset + length]

    with ThreadPoolExecutor(12) as pool:
        assert [job[:4] for job, wrong in zip(jobs, pool.map(is_wrong, jobs)) if wrong] == []
    assert view.errors() == ""


def test_parallel_page_faults_on_one_mapping(tmp_path, mount):
    states = random_states(3, torch.bfloat16, {f"w{n}": (100_003,) for n in range(32)})
    view = mount("--cache", "256K", "--threads", 8, *write_files(tmp_path, states))
    mapped = load_file(view / "averaged.safetensors")
    with ThreadPoolExecutor(16) as pool:
        loaded = dict(zip(mapped, pool.map(torch.clone, mapped.values())))
    assert_same(loaded, average_states(states))


def test_reads_and_mappings_past_4_gib(tmp_path, mount):
    counts = {"a": 5 * GIB + 1, "b": 4000}
    places = [("a", GIB - 2000), ("a", 2 * GIB - 2000), ("a", 4 * GIB - 2000), ("a", counts["a"] - 4000), ("b", 0)]
    patches = [[(*place, random_patch(10 * n + k, 4000)) for k, place in enumerate(places)] for n in range(3)]
    files = [write_sparse(tmp_path / f"step-{n}.safetensors", counts, patches[n]) for n in range(3)]
    path = mount("--cache", "1M", "--threads", 8, *files) / "averaged.safetensors"
    spans = read_header(path)
    assert path.stat().st_size == max(end for _, end in spans.values()) > 10 * GIB
    for k, (name, index) in enumerate(places):
        expected = as_bytes(average([patch[k][2] for patch in patches]))
        for reader in READERS:
            assert reader(path, spans[name][0] + 2 * index + 1, 7999) == expected[1:]
    assert read_direct(path, 3 * GIB, 100) == bytes(100)


def test_sparse_64_gib_sources_cost_only_what_is_read(tmp_path, mount):
    counts = {f"w{n}": GIB for n in range(32)}
    patches = [random_patch(n, MIB // 2) for n in range(4)]
    files = [
        write_sparse(tmp_path / f"step-{n}.safetensors", counts, [("w16", GIB // 2, patches[n])]) for n in range(4)
    ]
    view = mount(*files)
    path = view / "averaged.safetensors"
    assert view.stats()["source_bytes_read"] < MIB
    assert read_cached(path, read_header(path)["w16"][0] + GIB, MIB) == as_bytes(average(patches))
    assert 4 * MIB <= view.stats()["source_bytes_read"] < 64 * MIB
    with open(f"/proc/{view.pid}/io") as file:
        assert int(file.readline().removeprefix("rchar:")) < 64 * MIB
    assert view.memory("RssFile") < 64 * MIB


@pytest.fixture
def blank_files(tmp_path):
    """Two sources of 64 tensors of 4 MiB."""
    return [write_sparse(tmp_path / f"{name}.safetensors", {f"w{n:02}": 2 * MIB for n in range(64)}) for name in "ab"]


def test_listing_and_opening_compute_next_to_nothing(blank_files, mount):
    view = mount(*blank_files)
    assert sum(path.stat().st_size for path in view.path.iterdir()) > 256 * MIB
    assert view.stats()["computed_bytes"] == 0
    with safe_open(view / "averaged.safetensors", "pt") as file:
        assert len(file.keys()) == 64
    for begin, _ in read_header(view / "averaged.safetensors").values():
        assert read_direct(view / "averaged.safetensors", begin + 100, 30) == bytes(30)
    assert view.stats()["computed_bytes"] <= 20 * MIB


def test_readers_of_one_block_share_one_computation(blank_files, mount):
    alone, shared = mount("--threads", 8, *blank_files), mount("--threads", 8, *blank_files)
    offsets = [n * 20 * MIB + 5000 for n in range(1, 9)]
    for offset in offsets:
        read_direct(alone / "averaged.safetensors", offset, 100)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda offset: read_direct(shared / "averaged.safetensors", offset, 100), sorted(offsets * 16)))
    assert shared.stats()["computed_bytes"] == alone.stats()["computed_bytes"] > 0
    assert shared.stats()["cache_hits"] >= 15 * len(offsets)


def test_slow_requests_do_not_hold_up_the_others(tmp_path, mount):
    count = 32 * MIB
    view = mount("--threads", 1, *(write_sparse(tmp_path / f"{name}.safetensors", {"w": count}) for name in "ab"))
    summaries = [view / f"@weights:1,{n}/.avgfs/tensors/w.txt" for n in (1, 2, 3)]
    assert view.stats()["cache_misses"] == 0
    with ThreadPoolExecutor(len(summaries)) as pool:
        texts = pool.map(lambda path: path.read_text(), summaries)
        # A summary misses the cache as it starts, and its reads are counted as it ends.
        assert driver.wait_until(lambda: (now := view.stats())["cache_misses"] and now["source_bytes_read"] < count)
        assert all("averaged" in text for text in texts)


def test_a_sequential_reader_is_prefetched_for(blank_files, mount):
    view = mount("--threads", 4, *blank_files)
    for offset in range(0, 16 * MIB, 128 * KIB):
        read_direct(view / "averaged.safetensors", offset, 128 * KIB)
    assert driver.wait_until(lambda: view.stats()["computed_bytes"] > 16 * MIB + 256 * KIB, 5)


def test_the_cache_keeps_to_its_budget_and_evicts_the_oldest(blank_files, mount):
    view = mount("--cache", "4M", *blank_files)
    path, favourite = view / "averaged.safetensors", 200 * MIB
    read_direct(path, favourite, 100)
    for offset in random.Random(0).sample(range(MIB, 190 * MIB, 2 * MIB), 90):
        read_direct(path, offset, 64 * KIB)
        before = view.stats()
        read_direct(path, favourite, 100)
        assert view.stats()["computed_bytes"] == before["computed_bytes"]
        assert before["cache_bytes"] <= 4 * MIB
    assert view.stats()["cache_evictions"] > 0


@pytest.mark.unsanitized
def test_anonymous_memory_stays_under_the_cache_plus_64_mib(blank_files, mount):
    view = mount("--cache", "32M", "--threads", 8, *blank_files)

    def read_part(start):
        with open(view / "averaged.safetensors", "rb", buffering=0) as file:
            sizes = [(len(os.pread(file.fileno(), MIB, start + n * MIB)), view.memory()) for n in range(32)]
        assert {size for size, _ in sizes} == {MIB}
        return max(memory for _, memory in sizes)

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(read_part, range(0, 256 * MIB, 32 * MIB))) < (32 + 64) * MIB


@pytest.mark.unsanitized
def test_64_sources_under_a_memory_cap(tmp_path, mount):
    patches = [random_patch(n, 5000) for n in range(64)]
    for n, patch in enumerate(patches):
        write_sparse(tmp_path / f"step-{n}.safetensors", {"w": 8 * MIB}, [("w", 5 * MIB, patch)])
    view = mount("--cache", "32M", "--threads", 2, tmp_path, wrapper=["prlimit", f"--data={256 * MIB}"])
    expected = torch.zeros(8 * MIB, dtype=torch.bfloat16)
    expected[5 * MIB : 5 * MIB + 5000] = average(patches)
    assert_same(load_file(view / "averaged.safetensors"), {"w": expected})
    assert view.memory() < (32 + 64) * MIB


def test_the_view_is_read_only_and_copies_as_ordinary_files(mixed_run, mount):
    view = mount(mixed_run[0])
    config = view / "config.json"
    changes = [config.unlink, (view / "new").touch, (view / "new").mkdir, lambda: config.write_text("")]
    for change in changes:
        with pytest.raises(OSError) as raised:
            change()
        assert raised.value.errno == errno.EROFS
    assert not (view / "absent").exists()
    assert (stat.S_IMODE(view.path.stat().st_mode), stat.S_IMODE(config.stat().st_mode)) == (0o755, 0o644)
    assert all(path.stat().st_blocks * 512 >= path.stat().st_size for path in view.path.iterdir())
    assert os.statvfs(view).f_blocks > 0
