"""Damaged and oversized PyTorch files get a refusal that says what is wrong."""

import pickle
import struct
import zipfile

import pytest
import torch

from checkpoints import random_states
from compare import assert_same
from oracle import average_states
from torch_files import load_any, read_records, record_offsets, save_all, write_records

ONE_GIB_CAP = ["prlimit", f"--as={2**30}"]


def text(string):
    return pickle.BINUNICODE + struct.pack("<I", len(string)) + string.encode()


def value(item):
    return pickle.dumps(item, 2)[2:-1]


def tensor(count=4, offset=0, shape=(4,), strides=(1,), key="0", storage="FloatStorage"):
    """The opcodes of a tensor. The file has one record, "0", of four floats."""
    identity = b"(" + text("storage") + f"ctorch\n{storage}\n".encode() + text(key) + text("cpu") + value(count) + b"tQ"
    layout = value(offset) + value(shape) + value(strides)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + identity + layout + b"\x89ccollections\nOrderedDict\n)RtR"


def beside_a_tensor(opcodes):
    return b"}(" + text("w") + tensor() + text("other") + opcodes + b"u"


def write_pickle(folder, opcodes, **options):
    records = {"data.pkl": b"\x80\x02" + opcodes + b".", "data/0": struct.pack("<4f", 1, 2, 3, 4)}
    return write_records(folder / "made.pt", records, **options)


def nested_lists(depth):
    return b"]" * depth + b"a" * (depth - 1)


def doubling(leaf, levels):
    """A tuple of two references to a tuple of two references, and so on."""
    return leaf + b"q\x09h\x09\x86" * levels


DAMAGED = {
    "short record": (tensor(count=5), "too few"),
    "missing record": (tensor(key="1"), "lacks the data"),
    "offset past the end": (tensor(offset=1), "past the end"),
    "stride past the end": (tensor(shape=(2, 2), strides=(3, 1)), "past the end"),
    "overflowing stride": (tensor(shape=(5,), strides=(2**62,)), "past the end"),
    "negative stride": (tensor(offset=3, strides=(-1,)), "strides"),
    "too few strides": (tensor(shape=(2, 2)), "strides"),
    "overflowing shape": (tensor(shape=(2**40, 2**40), strides=(0, 0)), "made.pt"),
    "rank 33": (tensor(shape=(1,) * 33, strides=(1,) * 33), "32"),
    "unknown storage": (tensor(storage="OddStorage"), "OddStorage"),
    "one name twice": (b"}(" + text("a.b") + tensor() + text("a") + b"}" + text("b") + tensor() + b"su", "a.b"),
    "foreign persistent id": (beside_a_tensor(text("x") + b"Q"), "not a storage"),
    "unknown opcode": (b"\xff", "opcode 0xff"),
    "later protocol": (b"\x80\x06N", "protocol 6"),
    "empty stack": (b"R", "stack"),
    "unknown memo slot": (b"h\x05", "never stored"),
    "far memo slot": (b"Nr\xff\xff\xff\xff", "memo"),
    "long string": (b"X\xff\xff\xff\x7fabc", "truncated"),
    "deep lists": (beside_a_tensor(nested_lists(1002)), "limit of 1000"),
    "deep tuples": (tensor() + b"\x85" * 200_000, "limit of 1000"),
    "deep calls": (beside_a_tensor(b"cm\nf\n" + b")R" * 200_000), "limit of 1000"),
    "deep keys": (b"}(" + text("w") + tensor() + b"N" + b"\x85" * 200_000 + b"Nu", "limit of 1000"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_damaged_pickles(refused, tmp_path, case):
    opcodes, words = DAMAGED[case]
    path = write_pickle(tmp_path, opcodes)
    assert refused(path, says=words).count(str(path)) == 1


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_the_text_protocol_is_refused_by_name(refused, tmp_path, is_zip):
    paths = save_all(tmp_path, random_states(2), pickle_protocol=0, _use_new_zipfile_serialization=is_zip)
    refused(*paths, says=["text protocol 0", "pickle_protocol"])


OVERSIZED = {
    "a million and one tensors": (lambda: b"](" + tensor() + b"q\x09" + b"h\x09" * 10**6 + b"e", "limit of 1000000"),
    "doubling paths": (lambda: doubling(tensor(), 200), "limit"),
    "long names": (lambda: b"}" + text("k" * 10**6) + doubling(tensor(), 19) + b"s", "limit"),
    "tiny objects": (lambda: b"]" * 50_000_000, "limit"),
}


@pytest.mark.unsanitized
@pytest.mark.parametrize("case", OVERSIZED)
def test_limits_are_met_within_a_gibibyte(refused, tmp_path, case):
    make, words = OVERSIZED[case]
    refused(write_pickle(tmp_path, make(), compression=zipfile.ZIP_DEFLATED), says=words, wrapper=ONE_GIB_CAP)


def test_what_is_only_shared_cyclic_or_fairly_deep_is_accepted(mount, tmp_path):
    cycle = b"]q\x08h\x08a"
    path = write_pickle(tmp_path, beside_a_tensor(doubling(b"N", 200) + cycle + nested_lists(990) + b"\x87"))
    loaded = load_any(mount(path))
    doubled, ring, _ = loaded["other"]
    assert loaded["w"].tolist() == [1, 2, 3, 4]
    assert (doubled[0] is doubled[1], ring[0] is ring) == (True, True)


def test_a_dict_that_holds_itself(mount, tmp_path):
    states = random_states(2)
    objects = [dict(state) for state in states]
    for state in objects:
        state["itself"] = state
    loaded = load_any(mount(*save_all(tmp_path, objects)))
    assert loaded.pop("itself") is loaded
    assert_same(loaded, average_states(states))


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_truncated_files(refused, tmp_path, is_zip):
    whole, cut = save_all(tmp_path, random_states(2), _use_new_zipfile_serialization=is_zip)
    data = cut.read_bytes()
    for length in (64, 300, len(data) // 2, len(data) - 1):
        cut.write_bytes(data[:length])
        refused(whole, cut, says=[cut, "truncated"])


@pytest.mark.filterwarnings("ignore")
def test_torchscript(refused, tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "script.pt")
    refused(tmp_path / "script.pt", says=["TorchScript", "state_dict()"])


def test_other_compression(refused, tmp_path):
    refused(write_pickle(tmp_path, tensor(), compression=zipfile.ZIP_BZIP2), says="compression method 12")


@pytest.mark.parametrize(("name", "limit", "words"), [("data/0", 2**31, "2 GiB"), ("data.pkl", 2**28, "256 MiB")])
def test_a_member_that_inflates_past_its_limit(refused, tmp_path, name, limit, words):
    path = write_pickle(tmp_path, tensor(), compression=zipfile.ZIP_DEFLATED)
    data = bytearray(path.read_bytes())
    directory_entry = data.rindex(f"archive/{name}".encode()) - 46
    struct.pack_into("<I", data, directory_entry + 24, limit + 1)
    path.write_bytes(data)
    refused(path, says=f"limit of {words}")


def test_a_corrupt_deflated_member_is_an_error_and_not_zeros(mount, tmp_path):
    paths = save_all(tmp_path, random_states(2, shapes={"w": (300, 300)}))
    write_records(paths[0], read_records(paths[0]), zipfile.ZIP_DEFLATED)
    with open(paths[0], "r+b") as file:
        file.seek(record_offsets(file)["data/0"] + 1000)
        file.write(bytes(8))
    view = mount(*paths)
    with pytest.raises(OSError, match="Input/output"):
        (view / "averaged.pt").read_bytes()
    assert "cannot inflate" in view.errors()
