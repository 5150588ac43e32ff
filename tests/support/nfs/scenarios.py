"""Runs in the guest, with the standard library alone. Each scenario prints what a reader saw; test_nfs.py judges it."""

import errno
import json
import os
import shutil
import struct
import subprocess
import threading
import time
import traceback
from pathlib import Path

SERVER, HERE, THERE = Path("/srv"), Path("/mnt/here"), Path("/mnt/there")
COUNT, CHUNKS, NOBODY = 300_000, 20, 65534
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def floats(value, count):
    return struct.pack("<f", value) * count


def save_file(path, value):
    path.parent.mkdir(exist_ok=True)
    header = json.dumps({"w": {"dtype": "F32", "shape": [COUNT], "data_offsets": [0, 4 * COUNT]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + floats(value, COUNT))


def save_store(path, value, skipped=(), pause=0):
    (path / "w").mkdir(parents=True)
    (path / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
    array = {"zarr_format": 2, "dtype": "<f4", "shape": [COUNT], "chunks": [COUNT // CHUNKS], "order": "C"}
    (path / "w/.zarray").write_text(json.dumps(array | {"fill_value": 0, "compressor": None, "filters": None}))
    for chunk in range(CHUNKS):
        time.sleep(pause)
        if chunk not in skipped:
            (path / f"w/{chunk}").write_bytes(floats(value, COUNT // CHUNKS))


def mount(name, *options):
    """The mount ends with the guest."""
    view = Path("/mnt", name)
    subprocess.run([os.environ["AVGFS"], "-q", "--format", "safetensors", *options, HERE / name, view], check=True)
    return view


def seen(view):
    try:
        data = next(view.glob("*.safetensors")).read_bytes()
    except OSError as error:
        return errno.errorcode[error.errno]
    return sorted(set(memoryview(data[-4 * COUNT :]).cast("f")))


@scenario
def unchanged(name):
    save_file(THERE / name / "step-1.safetensors", 1)
    save_file(THERE / name / "step-2.safetensors", 2)
    return seen(mount(name))


@scenario
def file_rewritten(name):
    save_file(THERE / name / "step-1.safetensors", 1)
    save_file(THERE / name / "step-2.safetensors", 2)
    view = mount(name)
    save_file(THERE / name / "step-1.safetensors", 9)
    return seen(view)


@scenario
def file_deleted_here(name):
    save_file(HERE / name / "step-1.safetensors", 1)
    save_file(HERE / name / "step-2.safetensors", 2)
    view = mount(name)
    (HERE / name / "step-1.safetensors").unlink()
    return seen(view)


@scenario
def chunk_never_written(name):
    save_store(THERE / name / "step-1", 2, skipped=[3])
    return seen(mount(name))


@scenario
def chunk_deleted(name):
    save_store(THERE / name / "step-1", 2)
    view = mount(name)
    (THERE / name / "step-1/w/3").unlink()
    return seen(view)


@scenario
def store_deleted(name):
    save_store(THERE / name / "step-1", 2)
    view = mount(name)
    shutil.rmtree(THERE / name / "step-1")
    return seen(view)


@scenario
def chunk_remembered_as_absent(name):
    save_store(THERE / name / "step-1", 2, skipped=[3])
    assert not (HERE / name / "step-1/w/3").exists()
    (THERE / name / "step-1/w/3").write_bytes(floats(2, COUNT // CHUNKS))
    return seen(mount(name))


@scenario
def save_followed(name):
    save_store(THERE / name / "step-1", 2)
    latest = mount(name, "--follow", "--last", "1") / "latest"
    saving = threading.Thread(target=save_store, args=[THERE / name / "step-2", 6], kwargs={"pause": 0.3})
    saving.start()
    deadline = time.monotonic() + 30
    while not (view := latest.read_text().strip()).endswith("2") and time.monotonic() < deadline:
        time.sleep(0.05)
    result = seen(Path(view))
    saving.join()
    return result


def nobody_reads(view):
    command = ["cat", next(view.glob("*.safetensors"))]
    return subprocess.run(command, user=NOBODY, group=NOBODY, extra_groups=[], capture_output=True).returncode == 0


@scenario
def shared_with_everyone(name):
    save_file(SERVER / name / "step-1.safetensors", 1)
    return nobody_reads(mount(name, "-o", "allow_other"))


@scenario
def shared_but_for_one_user(name):
    save_file(SERVER / name / "step-1.safetensors", 1)
    owner, user, group, mask, other, read = 1, 2, 4, 16, 32, 4
    entries = [(owner, read, 0), (user, 0, NOBODY), (group, read, 0), (mask, read, 0), (other, read, 0)]
    access_list = struct.pack("<I" + "HHI" * len(entries), 2, *(field for entry in entries for field in entry))
    os.setxattr(SERVER / name / "step-1.safetensors", "system.posix_acl_access", access_list)
    return nobody_reads(mount(name, "-o", "allow_other"))


if __name__ == "__main__":
    for function in SCENARIOS:
        try:
            result = function(function.__name__)
        except Exception:
            result = traceback.format_exc()
        print("seen", json.dumps({function.__name__: result}), flush=True)
