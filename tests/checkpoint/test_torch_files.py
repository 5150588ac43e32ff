"""What torch.save can write, averaged, and read back by torch.load."""

import argparse
import collections
import enum
import fractions
import io
import pathlib
import pickle
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import driver
from checkpoints import random_state, random_states
from compare import assert_same
from oracle import average, average_states
from torch_files import (
    is_tied,
    load_any,
    load_safely,
    read_records,
    record_offsets,
    save_all,
    save_sparse,
    write_records,
)

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.bool]
Pair = collections.namedtuple("Pair", "left right")


def every_dtype(seed):
    state = {str(dtype): random_state(seed, dtype)["embed.weight"] for dtype in FLOATS}
    state |= {str(dtype): torch.arange(5).to(dtype) for dtype in INTEGERS}
    return state | {"scalar": torch.tensor(seed / 3), "empty": torch.empty(0, 3)}


def test_every_dtype_loads_in_every_mode(mount, tmp_path):
    states = [every_dtype(seed) for seed in range(3)]
    view = mount(*save_all(tmp_path, states))
    for options in ({"weights_only": False}, {"weights_only": True}, {"mmap": True}):
        loaded = torch.load(view / "averaged.pt", **options)
        assert list(loaded) == list(states[0])
        assert_same(loaded, average_states(states))


def test_offsets_are_not_predicted_from_another_layout(mount, tmp_path):
    from torch.utils.serialization import config

    states = random_states(2)
    view = mount(*save_all(tmp_path, states))
    with config.patch("load.calculate_storage_offsets", True):
        assert_same(torch.load(view / "averaged.pt", mmap=True), average_states(states))


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_protocols_and_containers(mount, tmp_path, protocol, is_zip):
    states = [collections.OrderedDict(random_state(seed), count=torch.tensor(2**40)) for seed in range(2)]
    extras = {
        "big": 2**70,
        "negative": [-(2**33), -(2**63) - 1, -(10**99)],
        "text": "é\n\\☃",
        "raw": b"\x00\xff",
        "flag": True,
        "set": {1, 2},
    }
    objects = [{"model": state, **extras} for state in states]
    view = mount(*save_all(tmp_path, objects, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip))
    assert_same(load_safely(view), {"model": average_states(states), **extras})


@pytest.mark.parametrize("extension", [".pth", ".ckpt", ".bin"])
def test_the_view_keeps_the_extension(mount, tmp_path, extension):
    states = random_states(2)
    view = mount(*save_all(tmp_path, states, extension))
    assert_same(load_safely(view, f"averaged{extension}"), average_states(states))


def test_deflated_and_unchecksummed_sources(mount, tmp_path):
    states = random_states(3, shapes={"large": (300, 300), "small": (3,), "empty": (0,)})
    paths = save_all(tmp_path, states)
    write_records(paths[2], read_records(paths[2]), zipfile.ZIP_DEFLATED)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(states[0], paths[0])
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(torch.load(mount(*paths) / "averaged.pt", mmap=True), average_states(states))


def test_a_big_endian_source(mount, tmp_path):
    states = random_states(2, shapes={"w": (3, 5)})
    paths = save_all(tmp_path, states)
    records = read_records(paths[1])
    swapped = np.frombuffer(records["data/0"], "<f4").astype(">f4").tobytes()
    write_records(paths[1], records | {"byteorder": b"big", "data/0": swapped})
    assert_same(torch.load(paths[1]), states[1])
    assert_same(load_safely(mount(*paths)), average_states(states))


def views_of_one_buffer(seed):
    flat = random_state(seed, shapes={"flat": (240,)})["flat"]
    waves = random_state(seed, torch.complex64, {"waves": (6,)})["waves"]
    return {
        "offset": flat[7:31].view(4, 6),
        "overlapping": flat[20:44].view(4, 6),
        "transposed": flat.view(12, 20).t(),
        "stepped": flat[3::7],
        "channels_last": flat.view(2, 4, 5, 6).permute(0, 3, 1, 2),
        "repeated": flat[:3].expand(5, 3),
        "windows": flat.unfold(0, 4, 2),
        "conjugate": waves.conj(),
        "negated": waves.clone().conj().imag,
    }


def test_tensors_pair_by_index_whatever_their_strides(mount, tmp_path):
    strided = [views_of_one_buffer(seed) for seed in range(3)]
    plain = [{name: t.resolve_conj().resolve_neg().contiguous().clone() for name, t in s.items()} for s in strided]
    backwards = dict(reversed(plain[1].items()))
    loaded = load_safely(mount(*save_all(tmp_path, [strided[0], backwards, strided[2]])))
    assert_same(loaded, average_states(plain))
    assert all(tensor.is_contiguous() for tensor in loaded.values())


@pytest.mark.parametrize("alias", [lambda tensor: tensor, torch.Tensor.detach], ids=["one object", "one storage"])
def test_tied_tensors_are_counted_once_and_stay_tied(mount, tmp_path, alias):
    tensors = [torch.full((4,), value) for value in (1.0, 3.0)]
    loaded = load_safely(mount(*save_all(tmp_path, [{"a": tensor, "b": alias(tensor)} for tensor in tensors])))
    assert_same(loaded, {"a": torch.full((4,), 2.0), "b": torch.full((4,), 2.0)})
    assert is_tied(loaded["a"], loaded["b"])


def test_tensors_tied_only_in_the_template_come_apart(mount, tmp_path):
    tied = torch.tensor([3.0])
    states = [{"a": torch.tensor([1.0]), "b": torch.tensor([5.0])}, {"a": tied, "b": tied}]
    assert_same(load_safely(mount(*save_all(tmp_path, states))), {"a": torch.tensor([2.0]), "b": torch.tensor([4.0])})


def test_a_bare_tensor(mount, tmp_path):
    tensors = [state["embed.weight"] for state in random_states(3)]
    view = mount(*save_all(tmp_path, tensors))
    assert_same(load_safely(view), average(tensors))
    assert "tensor" in view.fates()


def test_nested_containers_keep_their_types(mount, tmp_path):
    def nest(value):
        def leaf(scale):
            return torch.tensor([value * scale])

        return {"a": {"b": [leaf(1), 5, (leaf(2), "x")], 7: leaf(3)}, "pair": Pair(leaf(4), None), (1, 2): leaf(5)}

    view = mount(*save_all(tmp_path, [nest(1.0), nest(3.0)]))
    loaded = load_any(view)
    assert_same(loaded, nest(2.0))
    assert [type(value) for value in (loaded["a"]["b"], loaded["a"]["b"][2], loaded["pair"])] == [list, tuple, Pair]
    assert {"a.b.0", "a.b.2.0", "a.7"} <= set(view.fates())


class Marked(torch.Tensor):
    pass


def test_parameters_and_subclasses_stay_what_they_are(mount, tmp_path):
    def wrap(value):
        noted = torch.nn.Parameter(torch.tensor([value]), requires_grad=False)
        marked = torch.tensor([value]).as_subclass(Marked)
        noted.note = marked.note = value
        plain = torch.tensor([value], requires_grad=True)
        return {
            "parameter": torch.nn.Parameter(torch.tensor([value])),
            "noted": noted,
            "marked": marked,
            "plain": plain,
        }

    loaded = load_any(mount(*save_all(tmp_path, [wrap(1.0), wrap(3.0)])))
    for name, original in wrap(3.0).items():
        assert loaded[name].item() == 2
        assert (type(loaded[name]), loaded[name].requires_grad) == (type(original), original.requires_grad)
    assert loaded["noted"].note == loaded["marked"].note == 3


class Network(torch.nn.Module):
    """It has a child named like a root, a shared child, tied weights, and a reference back up."""

    def __init__(self, value):
        super().__init__()
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        self.head = torch.nn.Linear(2, 2)
        self.head.weight = self.model[0].weight
        self.again = self.model[1]
        self.head.owners = [self]
        for tensor in self.state_dict().values():
            tensor.fill_(value)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_whole_modules(mount, tmp_path, is_zip):
    view = mount(*save_all(tmp_path, [Network(value) for value in (1, 2, 3)], _use_new_zipfile_serialization=is_zip))
    network = load_any(view)
    expected = average_states([Network(value).state_dict() for value in (1, 2, 3)])
    assert_same(network.state_dict(), expected)
    assert network.head.bias.tolist() == [2, 2]
    assert network.head.weight is network.model[0].weight
    assert network.again is network.model[1]
    assert network.head.owners[0] is network
    assert set(expected) <= set(view.fates())


def test_a_module_pairs_with_a_state_dict(mount, tmp_path):
    view = mount("--bare", *save_all(tmp_path, [Network(1).state_dict(), {"model": Network(3)}]))
    assert_same(load_safely(view), average_states([Network(1).state_dict(), Network(3).state_dict()]))


def test_a_module_that_is_first_reached_through_its_optimiser(mount, tmp_path):
    def trained(value):
        network = Network(value)
        optimizer = torch.optim.SGD(network.parameters(), momentum=0.5)
        optimizer.state[network.head.bias]["momentum_buffer"] = torch.full((2,), 10.0 * value)
        return {"optimizer": {"itself": optimizer, "owner": network.head}, "model": network}

    loaded = load_any(mount(*save_all(tmp_path, [trained(1), trained(3)])))
    assert_same(loaded["model"].state_dict(), average_states([Network(1).state_dict(), Network(3).state_dict()]))
    assert loaded["model"].head.owners[0] is loaded["model"]
    assert [state["momentum_buffer"].tolist() for state in loaded["optimizer"]["itself"].state.values()] == [[30, 30]]


def test_one_dict_under_two_keys_gets_each_key_its_fate(mount, tmp_path):
    states = random_states(2)
    paths = save_all(tmp_path, [{"best": state, "model": state} for state in states])
    assert_same(load_safely(mount("--root", "model", *paths)), {"best": states[1], "model": average_states(states)})
    both = load_safely(mount("--root", "model", "--root", "best", *paths))
    assert both["best"] is both["model"]


class Outer:
    class Colour(enum.Enum):
        RED = 1


class Keywords:
    def __new__(cls, *, size):
        self = super().__new__(cls)
        self.size = size
        return self

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


def set_total(target, total):
    target.total = total


class Setter:
    total = None

    def __reduce__(self):
        return Setter, (), 9, None, None, set_total


@pytest.mark.parametrize("protocol", [2, 5])
def test_other_objects_are_carried_over(mount, tmp_path, protocol):
    shared, ring = [1.5], ([],)
    ring[0].append(ring)
    comparable = {
        "args": argparse.Namespace(lr=0.1, dtype=torch.bfloat16, size=torch.Size([2, 3])),
        "path": pathlib.PosixPath("/data/é"),
        "config": OmegaConf.create({"a": {"b": [1, "${c}"]}, "c": 2}),
        "mixed": [Outer.Colour.RED, frozenset("ab"), bytearray(b"\xfe"), b"", 1j, fractions.Fraction(1, 3), -(10**700)],
        "counts": collections.defaultdict(list, a=[float("inf")]),
        "numpy": [np.arange(6.0).reshape(2, 3), np.float32(0.5)],
    }
    others = {"twice": [shared, shared], "ring": ring, "io": io.BytesIO(b"\x80x"), "new": Keywords(size=4)}
    states = random_states(2)
    objects = [{"model": states[0]}, {"model": states[1], "setter": Setter(), **comparable, **others}]
    loaded = load_any(mount(*save_all(tmp_path, objects, pickle_protocol=protocol)))
    assert_same(loaded["model"], average_states(states))
    assert_same({key: loaded[key] for key in comparable}, comparable)
    assert loaded["twice"][0] is loaded["twice"][1]
    assert loaded["ring"][0][0] is loaded["ring"]
    assert loaded["config"].a._parent is loaded["config"]
    assert (loaded["io"].read(), loaded["new"].size, loaded["setter"].total) == (b"\x80x", 4, 9)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_numpy_array_among_the_weights_is_copied_only_on_request(mount, refused, tmp_path, protocol):
    states = [{"w": torch.tensor(value), "scales": np.full(2, value)} for value in (1.0, 3.0)]
    paths = save_all(tmp_path, states, pickle_protocol=protocol)
    refused(*paths, says="--keep scales")
    view = mount("--keep", "scales", *paths)
    assert_same(load_any(view), {"w": torch.tensor(2.0), "scales": np.full(2, 3.0)})


def test_a_class_that_is_not_installed(mount, tmp_path, monkeypatch):
    module = types.ModuleType("absent_library")
    module.Settings = type("Settings", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    settings = module.Settings()
    settings.rate = 0.25
    states = random_states(2)
    loaded = load_any(mount(*save_all(tmp_path, [{"model": state, "settings": settings} for state in states])))
    assert_same(loaded["model"], average_states(states))
    assert (type(loaded["settings"]), vars(loaded["settings"])) == (module.Settings, {"rate": 0.25})


def test_nothing_in_a_pickle_is_run(mount, tmp_path):
    marker = tmp_path / "marker"

    class Toucher:
        def __reduce__(self):
            return pathlib.Path.touch, (marker,)

    paths = save_all(tmp_path, [{"model": state, "hook": Toucher()} for state in random_states(2)])
    view = mount(*paths)
    (view / "averaged.pt").read_bytes()
    assert not marker.exists()
    with pytest.raises(pickle.UnpicklingError):
        load_safely(view)
    load_any(view)
    assert marker.exists()


def test_module_versions_and_extra_state_survive(mount, tmp_path):
    states = [Network(value).state_dict() for value in (1, 3)]
    for number, state in enumerate(states):
        state["head._extra_state"] = {"number": number}
    paths = save_all(tmp_path, [{"state_dict": state} for state in states])
    for loaded in (load_safely(mount(*paths))["state_dict"], load_safely(mount("--bare", *paths))):
        assert loaded._metadata == states[1]._metadata
        assert loaded["head._extra_state"] == {"number": 1}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("kind", ["sparse", "quantised"])
def test_sparse_and_quantised_tensors_are_refused_unless_kept(mount, refused, tmp_path, kind, is_zip):
    def special(value):
        dense = torch.eye(3) * value
        return dense.to_sparse() if kind == "sparse" else torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)

    states = [{"w": torch.tensor([value]), "odd": special(value)} for value in (1.0, 3.0)]
    paths = save_all(tmp_path, states, _use_new_zipfile_serialization=is_zip)
    refused(*paths, says=["odd", kind, "--keep"])
    loaded = load_safely(mount("--keep", "odd", *paths))
    assert loaded["w"].item() == 2
    assert_same(loaded["odd"].to_dense() if kind == "sparse" else loaded["odd"].dequantize(), torch.eye(3) * 3)


def test_an_export_has_true_checksums_and_is_otherwise_the_mount(mount, tmp_path):
    paths = save_all(tmp_path, [every_dtype(seed) for seed in range(2)])
    driver.run("export", *paths, tmp_path / "out.pt")
    subprocess.run(["unzip", "-tq", tmp_path / "out.pt"], check=True)
    exported = (tmp_path / "out.pt").read_bytes()
    for member in zipfile.ZipFile(tmp_path / "out.pt").infolist():
        if "/data/" in member.filename and member.file_size:
            stamp = b"\x21\x00"  # the date, which comes just before the CRC
            exported = exported.replace(stamp + member.CRC.to_bytes(4, "little"), stamp + bytes(4))
    assert exported == (mount(*paths) / "averaged.pt").read_bytes()


def test_records_are_aligned_and_opening_computes_little(mount, tmp_path):
    counts = {"first": 2**26, "odd": 3, "last": 2**26}
    view = mount(*[save_sparse(tmp_path / f"{value}.pt", counts, value) for value in (1, 3)])
    loaded = torch.load(view / "averaged.pt", mmap=True)
    assert view.stats()["computed_bytes"] < loaded["first"].nbytes / 8
    with open(view / "averaged.pt", "rb") as file:
        assert all(offset % 64 == 0 for offset in record_offsets(file).values())


def test_a_record_past_4_gib(mount, tmp_path):
    counts = {"large": 2**30 + 5, "beyond": 7}
    view = mount(*[save_sparse(tmp_path / f"{value}.pt", counts, value) for value in (1, 4)])
    loaded = torch.load(view / "averaged.pt", mmap=True)
    for name, count in counts.items():
        assert loaded[name].shape == (count,)
        assert loaded[name][[0, 1, -2, -1]].tolist() == [2.5, 0, 0, 2.5]
