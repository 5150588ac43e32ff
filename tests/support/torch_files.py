"""Builds PyTorch files, sound and otherwise, and reads them back."""

import struct
import zipfile

import torch


def save_all(folder, objects, extension=".pt", **options):
    """One file for each object, at steps 100, 200 and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"step-{100 * number}{extension}" for number in range(1, len(objects) + 1)]
    for path, value in zip(paths, objects):
        torch.save(value, path, **options)
    return paths


def load_any(view, name="averaged.pt"):
    return torch.load(view / name, weights_only=False)


def load_safely(view, name="averaged.pt"):
    return torch.load(view / name, weights_only=True)


def is_tied(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def read_records(path):
    """Maps each record's name below the top folder to its bytes."""
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_records(path, records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for name, data in {"version": b"3\n", **records}.items():
            archive.writestr(f"archive/{name}", data)
    return path


def record_offsets(file):
    """Maps each record's name below the top folder to where its data starts in an open file."""
    offsets = {}
    for member in zipfile.ZipFile(file).infolist():
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        offsets[member.filename.partition("/")[2]] = start
    return offsets


def save_sparse(path, counts, value):
    """Saves float32 vectors {name: length} that are holes, but for value in the first and last element of each."""
    with torch._subclasses.FakeTensorMode():
        state = {name: torch.empty(count) for name, count in counts.items()}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(state, path)
    with open(path, "r+b") as file:
        offsets = record_offsets(file)
        for key, count in enumerate(counts.values()):
            for index in (0, count - 1):
                file.seek(offsets[f"data/{key}"] + 4 * index)
                file.write(struct.pack("<f", value))
    return path
