"""Which tensors are averaged, copied or dropped, and how the output is laid out."""

import json

import pytest
import torch
from safetensors import safe_open

from checkpoints import INDEX, load, random_states, read_header, write_file, write_files, write_raw, write_run
from compare import assert_same, list_tree
from oracle import average, average_states


def with_integers(*values, dtype=torch.int64):
    return [state | {"count": torch.tensor(value, dtype=dtype)} for state, value in zip(random_states(9), values)]


def test_files_give_one_file_that_safe_open_slices(tmp_path, mount):
    states = random_states(3, torch.bfloat16)
    view = mount(*write_files(tmp_path, states))
    expected = average_states(states)
    assert [path.name for path in view.path.iterdir()] == ["averaged.safetensors"]
    with safe_open(view / "averaged.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"
        assert_same({name: file.get_tensor(name) for name in file.keys()}, expected)
        assert_same(file.get_slice("layers.0.weight")[3:20, 2:5], expected["layers.0.weight"][3:20, 2:5])


def test_name_replaces_the_stem(tmp_path, mount):
    assert list_tree(mount("--name", "soup", *write_files(tmp_path, random_states(2)))) == ["soup.safetensors"]


def test_tensors_pair_by_name_whatever_their_order_and_alignment(tmp_path, mount):
    first = {"a": torch.tensor([1.0, 2.0]), "b": torch.tensor([10.0, 20.0])}
    header = {
        "a": {"dtype": "F32", "shape": [2], "data_offsets": [8, 16], "unknown": 1},
        "b": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "__metadata__": None,
    }
    text = json.dumps(header).encode().ljust(201)
    second = write_raw(tmp_path / "second.weights", text, torch.tensor([30.0, 40, 3, 4]).numpy().tobytes())
    view = mount(second, write_file(tmp_path / "first.safetensors", first))
    assert_same(load(view), {"a": torch.tensor([2.0, 3]), "b": torch.tensor([20.0, 30])})


def test_output_tensors_are_aligned(tmp_path, mount):
    dtypes = [torch.bool, torch.float64, torch.float16, torch.int64, torch.uint8, torch.float32]
    state = {f"t{position}": torch.ones(3, dtype=dtype) for position, dtype in enumerate(dtypes)}
    spans = read_header(mount(*write_files(tmp_path, [state] * 2)) / "averaged.safetensors")
    assert [spans[name][0] % tensor.itemsize for name, tensor in state.items()] == [0] * len(state)


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ([], (4, 8), 8),
        (["--template", "0"], (4, 8), 4),
        (["--ints", "template"], (4, 8), 8),
        (["--ints", "sum"], (4, 8), 12),
        (["--ints", "sum"], (4, 4), 4),
        (["--ints", "error"], (4, 4), 4),
        (["--ints", "mean"], (4, 9), 6),
        (["--ints", "mean"], (-4, -9), -7),
        (["--ints", "mean", "--weights", "1,9"], (0, 10), 5),
        (["--ints", "mean"], (2**60 + 1, 2**60 + 3), 2**60 + 2),
    ],
)
def test_integer_counters(tmp_path, mount, options, values, expected):
    view = mount(*options, *write_files(tmp_path, with_integers(*values)))
    assert_same(load(view)["count"], torch.tensor(expected))


def test_identical_integers_ignore_weights(tmp_path, mount):
    positions = list(range(77))
    view = mount("--weights", "0.1,0.9", *write_files(tmp_path, with_integers(positions, positions)))
    assert_same(load(view)["count"], torch.arange(77))


@pytest.mark.parametrize("mode", ["template", "sum", "mean"])
def test_booleans_come_from_the_template(tmp_path, mount, mode):
    states = with_integers([True, False], [False, True], dtype=torch.bool)
    assert load(mount("--ints", mode, *write_files(tmp_path, states)))["count"].tolist() == [False, True]


def test_ints_error_refuses_a_difference(tmp_path, refused):
    refused("--ints", "error", *write_files(tmp_path, with_integers(4, 8)), says="count")


@pytest.mark.parametrize(("dtype", "value"), [(torch.uint8, 200), (torch.int8, -100), (torch.int64, 2**62 + 5)])
def test_integer_overflow_is_refused(tmp_path, refused, dtype, value):
    refused("--ints", "sum", *write_files(tmp_path, with_integers(value, value - 1, dtype=dtype)), says="count")


def test_large_differing_integers_need_a_decision(tmp_path, mount, refused):
    small = write_files(tmp_path / "small", with_integers([1] * 1024, [2] * 1024))
    assert load(mount(*small))["count"].tolist() == [2] * 1024
    same = write_files(tmp_path / "same", with_integers([1] * 1025, [1] * 1025))
    assert load(mount(*same))["count"].tolist() == [1] * 1025
    large = write_files(tmp_path / "large", with_integers([2] * 1024 + [1], [2] * 1025))
    refused(*large, says=["count", "--keep", "--ints"])
    assert load(mount("--keep", "count", *large))["count"].tolist() == [2] * 1025
    assert load(mount("--ints", "sum", *large))["count"].tolist() == [4] * 1024 + [3]


def test_integers_past_the_compared_64_mib_need_a_decision(tmp_path, mount, refused):
    size = 65 << 20
    paths = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for path in paths:
        write_raw(path, {"codes": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
        with open(path, "r+b") as file:
            file.truncate(path.stat().st_size + size)
    refused(*paths, says=["codes", "--keep"])
    assert "copied" in mount("--ints", "template", *paths).fates()["codes"][3]


def test_missing_present_averages_over_the_sources_that_have_a_tensor(tmp_path, mount, refused):
    states = random_states(3)
    expected = average_states(states, [1, 2, 4])
    del states[1]["norm.bias"], states[2]["embed.weight"]
    expected["norm.bias"] = average([states[0]["norm.bias"], states[2]["norm.bias"]], [1, 4])
    expected["embed.weight"] = average([states[0]["embed.weight"], states[1]["embed.weight"]], [1, 2])
    files = write_files(tmp_path, states)
    refused("--missing", "error", *files, says="--missing")
    assert_same(load(mount("--missing", "present", "--weights", "1,2,4", *files)), expected)


def test_keep_and_drop(tmp_path, mount):
    states = random_states(3)
    view = mount("--keep", "embed*", "--keep", "*.1.*", "--drop", "norm.bia?", *write_files(tmp_path, states))
    expected = states[-1] | {"layers.0.weight": average_states(states)["layers.0.weight"]}
    del expected["norm.bias"]
    assert_same(load(view), expected)


def test_keep_follows_the_template(tmp_path, mount):
    states = random_states(3)
    assert_same(load(mount("--keep", "*", "--template", 1, *write_files(tmp_path, states))), states[1])


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod.module."])
@pytest.mark.parametrize("template", [0, 1])
def test_names_match_through_wrapper_prefixes(tmp_path, mount, prefix, template):
    states = [{"w": torch.tensor([1.0])}, {prefix + "w": torch.tensor([3.0])}]
    view = mount("--template", template, *write_files(tmp_path, states))
    assert_same(load(view), {name: torch.tensor([2.0]) for name in states[template]})


def test_names_that_would_collide_match_exactly(tmp_path, mount):
    states = random_states(2, shapes={"w": (3,), "module.w": (3,)})
    assert_same(load(mount(*write_files(tmp_path, states))), average_states(states))


def test_batch_norm_statistics_are_averaged_without_a_warning(tmp_path, mount):
    states = []
    for batches in (1, 2):
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
        for _ in range(batches):
            model(torch.arange(12.0).reshape(4, 3))
        states.append(model.state_dict())
    view = mount(*write_files(tmp_path, states))
    assert "warning" not in view.stderr
    assert_same(load(view), average_states(states))


@pytest.mark.parametrize("shards", [1, 3])
def test_shard_size_bounds_each_file(tmp_path, mount, shards):
    states = random_states(2, shapes={f"w{n}": (1000,) for n in range(7)} | {"large": (5000,)})
    view = mount("--shard-size", "10K", *write_run(tmp_path, states, shards=shards))
    assert_same(load(view), average_states(states))
    files = list(view.path.glob("*.safetensors"))
    assert 5 <= len(files) <= 6
    assert all(path.stat().st_size <= 10240 or list(read_header(path)) == ["large"] for path in files)
    assert json.loads((view / INDEX).read_text())["metadata"]["total_size"] == 12000 * 4


def test_a_large_shard_size_joins_shards(tmp_path, mount):
    states = random_states(2)
    view = mount("--shard-size", "1G", *write_run(tmp_path, states, shards=3))
    assert list_tree(view) == ["config.json", "model.safetensors"]
    assert_same(load(view), average_states(states))


def test_shard_size_layer_gives_each_layer_a_file(tmp_path, mount):
    layers = [{f"model.layers.{n}.mlp.weight", f"model.layers.{n}.norm.bias"} for n in (0, 1, 10)]
    states = random_states(2, shapes={name: (3,) for name in sorted(set().union(*layers, {"model.embed.weight"}))})
    view = mount("--shard-size", "layer", *write_run(tmp_path, states))
    assert_same(load(view), average_states(states))
    contents = [set(read_header(path)) for path in view.path.glob("*.safetensors")]
    assert all(layer in contents for layer in layers)
