"""On network storage waits overlap, a hung source holds up only its views, and cached attributes decide nothing."""

import errno
import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import zarr

import driver
import zarr_stores
from checkpoints import load, random_states, write_files, write_run, write_sparse
from compare import assert_same, read_tree
from every_format import FORMATS, STATES, checked_tree
from every_format import write_run as write_format
from isolation import AS_NOBODY, needs_root
from oracle import average_states

KIB, MIB = 1 << 10, 1 << 20
AN_HOUR = 3600


def blank_files(folder, count, mib, tensors=1):
    folder.mkdir(exist_ok=True)
    counts = {f"w{n:03}": mib * MIB // 2 // tensors for n in range(tensors)}
    return [write_sparse(folder / f"step-{n + 1}.safetensors", counts) for n in range(count)]


def named(operations, name):
    return [operation for operation in operations if operation.name == name]


def most_at_once(operations):
    return max(operation.under_way for operation in operations)


def assert_eio(read):
    with pytest.raises(OSError) as raised:
        read()
    assert raised.value.errno == errno.EIO


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_bytes_from_afar(tmp_path, slow_storage, mount, name):
    run = write_format(tmp_path / "run", name, "large")
    far = slow_storage(run)
    view = mount(far.path)
    checked_tree(view, name, STATES["large"])
    assert read_tree(view / "@dtype:fp16") == read_tree(mount("--dtype", "fp16", run))
    driver.run("export", "--cache", "256K", far.path, tmp_path / "out")
    checked_tree(tmp_path / "out", name, STATES["large"])


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": None},
        {},
        {"shards": (64, 64), "compressors": None},
        {"shards": (64, 64)},
    ],
    ids=["raw", "compressed", "sharded-raw", "sharded-compressed"],
)
def test_chunks_with_gaps_and_ragged_edges_are_fetched_together(tmp_path, slow_storage, mount, options):
    states = random_states(2, shapes={"w": (150, 100)})
    for step, state in enumerate(states):
        state["w"][:64, :64] = 0
        group = zarr.open_group(tmp_path / f"step-{step}", mode="w", zarr_format=3)
        group.create_array("w", data=state["w"].numpy(), chunks=(32, 32), **options)
    far = slow_storage(tmp_path, ms=2)
    view = mount("--threads", 1, far.path)
    converted = view / "@format:safetensors"
    assert converted.exists()
    far.operations()
    assert_same(load(converted), average_states(states))
    assert most_at_once(far.operations()) >= 6
    assert_same(zarr_stores.read_group(view), average_states(states))


def test_the_shards_of_a_checkpoint_are_opened_together(tmp_path, slow_storage):
    (folder,) = write_run(tmp_path, random_states(1, shapes={f"w{n}": (3,) for n in range(12)}), shards=12)
    far = slow_storage(tmp_path, ms=10)
    driver.run("plan", far.path / folder.name)
    shards = [operation for operation in far.operations() if "-of-" in operation.path]
    assert len(named(shards, "open")) == len(named(shards, "read")) == 12
    assert most_at_once(named(shards, "read")) >= 6


@pytest.mark.parametrize("version", [2, 3])
def test_the_arrays_of_a_store_are_opened_together(tmp_path, slow_storage, version):
    zarr_stores.write_group(tmp_path / "store", {f"w{n}": torch.zeros(3).numpy() for n in range(12)}, version)
    far = slow_storage(tmp_path, ms=10)
    driver.run("plan", far.path / "store")
    reads = [operation for operation in named(far.operations(), "read") if "/w" in operation.path]
    assert len(reads) == len({operation.path for operation in reads}) >= 12
    assert most_at_once(reads) >= 6


def test_the_headers_inside_a_zip_are_fetched_together(tmp_path, slow_storage):
    torch.save({f"w{n}": torch.zeros(64 * KIB) for n in range(12)}, tmp_path / "model.pt")
    far = slow_storage(tmp_path, ms=10)
    driver.run("plan", far.path / "model.pt")
    assert most_at_once(named(far.operations(), "read")) >= 6


@pytest.mark.parametrize("tensors", [1, 256])
@pytest.mark.parametrize("through", ["mount", "export"])
def test_terms_are_read_together_once_and_with_few_checks(tmp_path, slow_storage, mount, through, tensors):
    blank_files(tmp_path / "run", 3, mib=16, tensors=tensors)
    far = slow_storage(tmp_path / "run", ms=5)
    if through == "mount":
        view = mount("--threads", 1, far.path)
        far.operations()
        (view / "averaged.safetensors").read_bytes()
    else:
        driver.run("export", "--threads", 1, far.path, tmp_path / "out.safetensors")
    operations = [operation for operation in far.operations() if operation.path.endswith(".safetensors")]
    assert 47 * MIB <= sum(operation.size for operation in operations) <= 50 * MIB
    while operations[0].size < 128 * KIB:
        del operations[0]
    assert len(named(operations, "stat")) <= 48
    assert most_at_once(operations) >= 6


def test_a_small_read_fetches_little(tmp_path, slow_storage, mount):
    blank_files(tmp_path, 3, mib=64)
    view = mount(slow_storage(tmp_path).path)
    with open(view / "averaged.safetensors", "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 100, 30 * MIB) == bytes(100)
    assert view.stats()["source_bytes_read"] < MIB


@pytest.mark.parametrize("name", ["safetensors", "deflated"])
def test_a_hung_source_holds_up_only_its_views(tmp_path, slow_storage, mount, name):
    """A deflated member is not fetched ahead, so there it is the lanes that hang."""
    run = write_format(tmp_path / "run", name, "large")
    far = slow_storage(run)
    view = mount("--threads", 1, far.path)
    stuck = [view / f"@steps:1_2@weights:1_{n}" for n in (1, 2)]
    files = [path for folder in stuck for path in folder.iterdir() if path.stat().st_size > 512 * KIB]
    # So that the storage is asked again.
    for path in far.path.rglob("*.*"):
        os.close(os.open(path, os.O_RDONLY))
    far.operations()
    with ThreadPoolExecutor(16) as pool:
        with far.hanging(next(run.glob("*-1*")).name):
            readers = [pool.submit(path.read_bytes) for path in files * 6]
            assert driver.wait_until(far.operations)
            spared = pool.submit(checked_tree, view / "@steps:2_3", name, STATES["large"][1:])
            spared.result(timeout=20)
            assert not any(reader.done() for reader in readers)
        assert all(reader.result() for reader in readers)
    checked_tree(stuck[0], name, STATES["large"][:2])


def test_a_rewrite_is_noticed_though_attributes_are_cached(tmp_path, slow_storage, mount):
    victim = blank_files(tmp_path, 2, mib=64)[0]
    os.utime(victim, (1e9, 1e9))
    view = mount(slow_storage(tmp_path, cache_seconds=AN_HOUR).path)

    def read_on():
        while block := file.read(MIB):
            assert not block.strip(b"\0")

    with open(view / "averaged.safetensors", "rb", buffering=0) as file, open(victim, "r+b", buffering=0) as source:
        file.read(2 * MIB)
        os.pwrite(source.fileno(), b"\x40" * 60 * MIB, 3 * MIB)
        assert_eio(read_on)
    assert victim.name in view.errors()


@pytest.mark.parametrize("name", ["zarr2", "zarr3"])
@pytest.mark.parametrize(
    "change", [os.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])], ids=["rm", "write"]
)
def test_a_changed_chunk_is_noticed_though_attributes_are_cached(tmp_path, slow_storage, mount, name, change):
    run = write_format(tmp_path / "run", name, "small")
    far = slow_storage(run, cache_seconds=AN_HOUR)
    view = mount(far.path)
    assert all(path.stat() for path in far.path.rglob("*"))
    change(max((path for path in (run / "step-2").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size))
    assert_eio(lambda: read_tree(view))
    assert "step-2" in view.errors()


def test_a_source_that_the_server_no_longer_knows_is_an_error(tmp_path, slow_storage, mount):
    files = write_files(tmp_path, random_states(2, shapes={"w": (300_000,)}))
    view = mount(slow_storage(tmp_path, cache_seconds=AN_HOUR).path)
    files[0].unlink()
    assert_eio((view / "averaged.safetensors").read_bytes)
    assert files[0].name in view.errors()


ALLOW, DENY, READ, EXECUTE, INHERIT_ONLY = 0, 1, 1, 0x20, 8
EVERYONE = (ALLOW, 0, READ | EXECUTE, b"EVERYONE@")


def access_list(*entries):
    packed = (struct.pack(">4I", *numbers, len(who)) + who + bytes(-len(who) % 4) for *numbers, who in entries)
    return struct.pack(">I", len(entries)) + b"".join(packed)


def nobody_reads(path):
    return subprocess.run([*AS_NOBODY, "cat", path], capture_output=True).returncode == 0


@needs_root
@pytest.mark.parametrize(
    ("place", "entries", "is_public"),
    [
        ("model.safetensors", [(ALLOW, 0, READ, b"OWNER@"), EVERYONE], True),
        ("model.safetensors", [(DENY, 0, READ, b"guest@lab"), EVERYONE], False),
        ("model.safetensors", [(ALLOW, 0, READ, b"GROUP@")], False),
        ("model.safetensors", [(DENY, 0, EXECUTE, b"GROUP@"), EVERYONE], True),
        ("", [(DENY, INHERIT_ONLY, EXECUTE, b"guest@lab"), EVERYONE], True),
        ("..", [(DENY, 0, EXECUTE, b"guest@lab"), EVERYONE], False),
    ],
)
def test_allow_other_heeds_an_nfs4_access_list(tmp_path, slow_storage, mount, place, entries, is_public):
    tmp_path.chmod(0o755)
    (folder,) = write_run(tmp_path, random_states(1))
    (folder / "model.safetensors").chmod(0o644)
    os.setxattr(folder / place, "user.nfs4_acl", access_list(*entries))
    far = slow_storage(tmp_path, allow_other=True)
    with mount("-o", "allow_other", far.path, at=far.path.with_name("view")) as view:
        assert nobody_reads(view / "model.safetensors") == is_public


@needs_root
def test_allow_other_does_not_open_a_private_fuse_mount_to_others(tmp_path, slow_storage, mount):
    tmp_path.chmod(0o755)
    (folder,) = write_run(tmp_path, random_states(1))
    (folder / "model.safetensors").chmod(0o644)
    far = slow_storage(tmp_path)
    with mount("-o", "allow_other", far.path, at=far.path.with_name("view")) as view:
        assert not nobody_reads(view / "model.safetensors")


@needs_root
def test_one_private_array_makes_the_view_private(tmp_path, slow_storage, mount):
    tmp_path.chmod(0o755)
    run = write_format(tmp_path / "run", "zarr2", "small")
    os.setxattr(run / "step-2/bias", "user.nfs4_acl", access_list((DENY, 0, EXECUTE, b"guest@lab"), EVERYONE))
    far = slow_storage(run, allow_other=True)
    with mount("-o", "allow_other", far.path, at=far.path.with_name("view")) as view:
        checked_tree(view, "zarr2", STATES["small"])
        assert not nobody_reads(view / "bias/0")
