""".nemo archives, written and read by tarfile as NeMo does it. NeMo itself runs in the opt-in test."""

import io
import os
import struct
import subprocess
import sys
import tarfile

import pytest
import torch

import driver
from checkpoints import load, random_states
from compare import assert_same, list_tree, read_tree
from nemo_archives import CONFIG, SIDE_FILES, WEIGHTS, read_nemo, write_nemo, write_unpacked
from oracle import average_states
from torch_files import load_safely, record_offsets, save_all, save_sparse

STATES = random_states(3)


def write_nemos(folder, **options):
    return [write_nemo(folder / f"step-{n}.nemo", {WEIGHTS: state}, **options) for n, state in enumerate(STATES)]


@pytest.mark.parametrize("dialect", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT], ids=["pax", "gnu"])
def test_archives_give_an_archive(mount, tmp_path, dialect):
    view = mount(*write_nemos(tmp_path, format=dialect))
    assert list_tree(view) == ["averaged.nemo"]
    assert_same(read_nemo(view / "averaged.nemo"), SIDE_FILES | {WEIGHTS: average_states(STATES)})


def test_an_unpacked_template_gives_a_folder(mount, tmp_path):
    folder = write_unpacked(tmp_path / "step-9", {WEIGHTS: STATES[2]})
    view = mount(*write_nemos(tmp_path)[:2], folder)
    assert list_tree(view) == list_tree(folder)
    assert SIDE_FILES.items() <= read_tree(view).items()
    assert_same(load_safely(view, WEIGHTS), average_states(STATES))
    assert_same(read_nemo(view / "@format:nemo/averaged.nemo"), SIDE_FILES | {WEIGHTS: average_states(STATES)})


def test_model_parallel_ranks_pair_by_folder(mount, tmp_path):
    ranks = {f"mp_rank_00/{WEIGHTS}": STATES[:2], f"mp_rank_01/{WEIGHTS}": STATES[1:]}
    paths = [write_nemo(tmp_path / f"{n}.nemo", {name: ranks[name][n] for name in ranks}) for n in range(2)]
    expected = {name: average_states(states) for name, states in ranks.items()}
    assert_same(read_nemo(mount(*paths) / "averaged.nemo"), SIDE_FILES | expected)


def test_archives_shown_as_other_formats(mount, tmp_path):
    view = mount("--format", "safetensors", *write_nemos(tmp_path))
    assert_same(load(view), average_states(STATES))
    assert_same(load_safely(view / "@format:torch"), average_states(STATES))


@pytest.mark.parametrize("assets", ["archive", "folder"])
def test_lightning_files_and_assets_give_an_archive(mount, refused, tmp_path, assets):
    paths = save_all(
        tmp_path / "run", [{"state_dict": state, "optimizer_states": [state]} for state in STATES], ".ckpt"
    )
    refused("--format", "nemo", *paths, says=["model_config.yaml", "--assets"])
    write = write_nemo if assets == "archive" else write_unpacked
    view = mount("--format", "nemo", "--assets", write(tmp_path / "base.nemo", {WEIGHTS: STATES[0]}), *paths)
    assert_same(read_nemo(view / "averaged.nemo"), SIDE_FILES | {WEIGHTS: average_states(STATES)})


def test_an_export_passes_tar_and_unzip(tmp_path):
    driver.run("export", *write_nemos(tmp_path), tmp_path / "out.nemo")
    subprocess.run(["tar", "-xf", "out.nemo", f"./{WEIGHTS}"], cwd=tmp_path, check=True)
    subprocess.run(["unzip", "-tq", tmp_path / WEIGHTS], check=True)
    assert_same(load_safely(tmp_path, WEIGHTS), average_states(STATES))


def test_gzip_is_refused_with_a_command_that_works(mount, refused, tmp_path):
    path = write_nemo(tmp_path / "old model.nemo", {WEIGHTS: STATES[0]}, "w:gz")
    message = refused(path, says="gzip")
    subprocess.run(message[message.index("mkdir ") :], shell=True, check=True)
    assert_same(load_safely(mount(tmp_path / "old model-unpacked"), WEIGHTS), STATES[0])


def test_damaged_archives(refused, tmp_path):
    path = write_nemo(tmp_path / "model.nemo", {WEIGHTS: STATES[0]})
    data = path.read_bytes()
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1]
    for length in (last.offset, last.offset + 100, last.offset_data + 100):
        path.write_bytes(data[:length])
        refused(path, says=[path, "truncated"])
    path.write_bytes(data[: last.offset] + b"?" + data[last.offset + 1 :])
    refused(path, says=[path, "damaged"])


@pytest.mark.parametrize("name", ["../outside.txt", "/outside.txt", "./a/../../outside.txt"])
def test_a_member_outside_the_archive_is_refused(refused, tmp_path, name):
    path = write_nemo(tmp_path / "model.nemo", {WEIGHTS: STATES[0]})
    with tarfile.open(path, "a") as archive:
        archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    refused(path, says="outside.txt")


def test_links_are_left_out(mount, tmp_path):
    path = write_nemo(tmp_path / "model.nemo", {WEIGHTS: STATES[0]})
    link = tarfile.TarInfo("./link")
    link.type, link.linkname = tarfile.SYMTYPE, "model_config.yaml"
    with tarfile.open(path, "a") as archive:
        archive.addfile(link)
    with tarfile.open(mount(path) / "averaged.nemo") as archive:
        assert sorted(archive.getnames()) == sorted([".", *(f"./{name}" for name in (*SIDE_FILES, WEIGHTS))])


def append_with_holes(archive, name, path, dialect):
    member = tarfile.TarInfo(name)
    member.size = path.stat().st_size
    archive.write(member.tobuf(dialect))
    start = archive.tell()
    with open(path, "rb") as source:
        for offset in {0, max(0, member.size - 2**16)}:
            source.seek(offset)
            archive.seek(start + offset)
            archive.write(source.read(2**16))
    archive.seek(start + member.size + -member.size % 512)


def test_a_member_past_8_gib(mount, tmp_path):
    count, paths = 2**31 + 3, [tmp_path / "1.nemo", tmp_path / "2.nemo"]
    config = write_unpacked(tmp_path / "config", {}, CONFIG) / "model_config.yaml"
    for path, value, dialect in zip(paths, (1, 4), (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)):
        with open(path, "wb") as archive:
            append_with_holes(archive, f"./{WEIGHTS}", save_sparse(tmp_path / "w.pt", {"w": count}, value), dialect)
            append_with_holes(archive, "./model_config.yaml", config, dialect)
            archive.write(bytes(1024))
    with tarfile.open(mount(*paths) / "averaged.nemo", "r:") as archive:
        assert archive.extractfile("./model_config.yaml").read() == config.read_bytes()
        assert archive.getmember(f"./{WEIGHTS}").size > 2**33
        weights = archive.extractfile(f"./{WEIGHTS}")
        weights.seek(record_offsets(weights)["data/0"] + 4 * (count - 2))
        assert struct.unpack("<2f", weights.read(8)) == (0, 2.5)


@pytest.mark.opt_in
@pytest.mark.timeout(1800)
def test_nemo_restores_the_average(mount, tmp_path):
    """$NEMO_PYTHON names a Python that has nemo_toolkit. Without it, NeMo is installed for this run."""
    python = os.environ.get("NEMO_PYTHON")
    if not python:
        python = tmp_path / "venv/bin/python"
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", tmp_path / "venv"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "nemo_toolkit[asr]==3.0.0"], check=True)

    def run_nemo(*arguments):
        command = [python, "-c", "import nemo_model; nemo_model.main()", *arguments]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": driver.SUPPORT}, cwd=tmp_path, check=True)

    run_nemo("save")
    archives, lightning_files = sorted(tmp_path.glob("*.nemo")), sorted(tmp_path.glob("*.ckpt"))
    expected = average_states([read_nemo(path)[WEIGHTS] for path in archives])
    with tarfile.open(archives[-1]) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12 has none.
        archive.extractall(tmp_path / "unpacked-step-9")
    views = [
        mount(*archives) / "averaged.nemo",
        mount("--format", "nemo", "--assets", archives[0], *lightning_files) / "averaged.nemo",
        mount(*archives[:-1], tmp_path / "unpacked-step-9").path,
    ]
    run_nemo("restore", *views)
    assert_same(torch.load(tmp_path / "restored.pt"), [{"state": expected, "words": "a b c"}] * len(views))
