"""Bad safetensors files, folders and options are refused before mounting."""

import json
import os
import struct

import pytest
import torch

import driver
from checkpoints import CONFIG, INDEX, load, random_states, write_files, write_json, write_raw, write_run
from compare import assert_same
from oracle import average_states


def entry(begin=0, end=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


ENTRY = json.dumps(entry()).encode()

# The header, the length of the data, and a word that the message must hold besides the file's name.
BAD_FILES = {
    "short data": ({"bad.w": entry()}, 7, ""),
    "trailing bytes": ({"bad.w": entry()}, 9, ""),
    "hole": ({"a": entry(), "bad.w": entry(12, 20)}, 20, ""),
    "overlap": ({"a": entry(), "bad.w": entry(4, 12)}, 12, "bad.w"),
    "reversed offsets": ({"bad.w": entry(8, 0)}, 8, "bad.w"),
    "negative offset": ({"bad.w": entry(-8, 0)}, 8, "bad.w"),
    "fractional offset": ({"bad.w": entry(0, 8.5)}, 8, "bad.w"),
    "huge offset": ({"bad.w": entry(2**64, 2**64 + 8)}, 8, "bad.w"),
    "shape against size": ({"bad.w": entry(shape=[3])}, 8, "bad.w"),
    "negative dimensions": ({"bad.w": entry(shape=[-1, -2])}, 8, "bad.w"),
    "shape that wraps to zero": ({"bad.w": entry(0, 0, [2**32, 2**32])}, 0, "bad.w"),
    "shape is text": ({"bad.w": entry(shape="2")}, 8, "bad.w"),
    "rank 33": ({"bad.w": entry(shape=[2] + [1] * 32)}, 8, "32"),
    "unknown dtype": ({"bad.w": entry(dtype="F31")}, 8, "F31"),
    "no offsets": ({"bad.w": {"dtype": "F32", "shape": [2]}}, 8, "bad.w"),
    "entry is a number": ({"bad.w": 5}, 0, "bad.w"),
    "duplicate name": (b'{"bad.w":%s,"bad.w":%s}' % (ENTRY, json.dumps(entry(8, 16)).encode()), 16, "bad.w"),
    "NUL in a name": ({"bad\0w": entry()}, 8, ""),
    "cut JSON": (b'{"bad.w":' + ENTRY, 8, ""),
    "junk after JSON": (b'{"bad.w":%s}junk' % ENTRY, 8, ""),
    "header is a list": (b"[]", 0, ""),
    "deep nesting": (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", 0, ""),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_inconsistent_file(tmp_path, refused, case):
    header, length, word = BAD_FILES[case]
    refused(write_raw(tmp_path / "broken.safetensors", header, bytes(length)), says=["broken.safetensors", word])


def test_the_same_file_made_right_is_accepted(tmp_path, mount):
    path = write_raw(tmp_path / "whole.safetensors", {"w": entry(shape=[2] + [1] * 31)}, bytes(8))
    assert_same(load(mount(path)), {"w": torch.zeros([2] + [1] * 31)})


@pytest.mark.parametrize("length", [0, 4, 8, 9, 100, -1])
def test_truncated_file(tmp_path, refused, length):
    files = write_files(tmp_path, random_states(2))
    os.truncate(files[0], length % files[0].stat().st_size)
    refused(*files, says=files[0].name)


@pytest.mark.parametrize(("length", "word"), [(100_000_001, "100"), (2**63, ""), (2**64 - 1, "")])
def test_oversized_header(tmp_path, refused, length, word):
    path = tmp_path / "huge.safetensors"
    path.write_bytes(struct.pack("<Q", length) + b"{}")
    os.truncate(path, 101_000_000)
    assert word in refused(path, says=path.name).replace(str(path), "")


def test_too_many_sources(tmp_path, refused):
    for step in range(4097):
        write_raw(tmp_path / f"step-{step}.safetensors", {"w": entry()}, bytes(8))
    assert "4096" in refused(tmp_path).replace(",", "").replace("step-4096", "")


def test_things_that_are_not_checkpoints(tmp_path, refused):
    os.mkfifo(tmp_path / "pipe.safetensors")
    (tmp_path / "pointer.safetensors").write_text("version 1\noid sha256:0123\nsize 1000\n")
    (tmp_path / "dangling.safetensors").symlink_to("nowhere")
    for path in tmp_path.iterdir():
        refused(path, says=path.name, timeout=10)


def test_differing_shapes(tmp_path, mount, refused):
    states = random_states(2)
    states[0]["embed.weight"], states[1]["embed.weight"] = torch.ones(4, 2), torch.zeros(5, 2)
    files = write_files(tmp_path, states)
    refused(*files, says=["embed.weight", "[4, 2]", "[5, 2]", files[0].name, files[1].name, "--keep"])
    assert_same(load(mount("--keep", "embed.*", *files))["embed.weight"], torch.zeros(5, 2))
    assert "embed.weight" not in load(mount("--drop", "embed.*", *files))


def test_the_same_size_in_another_shape(tmp_path, refused):
    refused(*write_files(tmp_path, [{"proj": torch.ones(2, 3)}, {"proj": torch.ones(3, 2)}]), says=["proj", "[2, 3]"])


@pytest.mark.parametrize("lacking", [0, 1])
def test_differing_names(tmp_path, refused, lacking):
    states = random_states(2)
    del states[lacking]["norm.bias"]
    files = write_files(tmp_path, states)
    refused(*files, says=["norm.bias", files[lacking].name, "--missing"])


def test_a_float_against_an_integer(tmp_path, refused):
    states = [{"proj": torch.ones(2)}, {"proj": torch.ones(2, dtype=torch.int32)}]
    refused(*write_files(tmp_path, states), says=["proj", "float32", "int32"])


def test_fp8_codes_are_refused_unless_kept_with_their_scales(tmp_path, mount, refused):
    states = random_states(2)
    expected = average_states(states)
    for state, (code, scale) in zip(states, [(1.0, 4.0), (4.0, 1.0)]):
        state |= {"proj.weight": torch.tensor([code]).to(torch.float8_e4m3fn), "proj.weight_scale": torch.tensor(scale)}
    files = write_files(tmp_path, states)
    refused(*files, says=["proj.weight", "--keep"])
    refused("--keep", "proj.weight", *files, says="proj.weight_scale")
    assert_same(load(mount("--keep", "proj.*", *files)), states[1] | expected)
    assert_same(load(mount(files[0])), states[0])


def test_a_quantization_config(tmp_path, mount, refused):
    states = random_states(2)
    folders = write_run(tmp_path, states, config=CONFIG | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    refused(*folders, says="quantization_config")
    assert_same(load(mount(folders[0])), states[0])


def test_a_missing_shard(tmp_path, refused):
    folders = write_run(tmp_path, random_states(2), shards=2)
    (folders[0] / "model-00002-of-00002.safetensors").unlink()
    refused(*folders, says=[folders[0].name, "model-00002-of-00002.safetensors"])


@pytest.mark.parametrize("target", ["../checkpoint-200/{}", "{folder}/{}"])
def test_an_index_may_not_point_outside_its_folder(tmp_path, refused, target):
    folders = write_run(tmp_path, random_states(2), shards=2)
    index = json.loads((folders[0] / INDEX).read_text())
    index["weight_map"] = {name: target.format(file, folder=folders[1]) for name, file in index["weight_map"].items()}
    write_json(folders[0] / INDEX, index)
    refused(*folders, says=folders[0].name)


def test_an_index_that_names_an_absent_tensor(tmp_path, refused):
    (folder,) = write_run(tmp_path, random_states(1), shards=2)
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["ghost.weight"] = "model-00001-of-00002.safetensors"
    write_json(folder / INDEX, index)
    refused(folder, says="ghost.weight")


@pytest.mark.parametrize("text", ["", "{", "[]", '{"weight_map": 3}', '{"weight_map": {"w": 3}}'])
def test_a_broken_index(tmp_path, refused, text):
    folders = write_run(tmp_path, random_states(2), shards=2)
    (folders[0] / INDEX).write_text(text)
    refused(*folders, says=INDEX)


@pytest.mark.parametrize(
    "options",
    [
        "--no-such-option",
        "--last 0",
        "--last -1",
        "--last two",
        "--last 1x",
        "--last 99999999999999999999",
        "--last 1 --steps 100",
        "--steps 1,,2",
        "--weights 1,x",
        "--weights 1,nan",
        "--weights 1,inf",
        "--ints maybe",
        "--missing maybe",
        "--train-state maybe",
        "--dtype int8",
        "--shard-size 0",
        "--shard-size 5X",
        "--cache lots",
        "--threads 0",
        "--cpu z80",
        "--name a/b",
    ],
)
def test_wrong_usage_exits_2(tmp_path, refused, options):
    words = options.split()
    refused(*words, *write_files(tmp_path, random_states(2)), status=2, says=words[0].lstrip("-"))


@pytest.mark.parametrize("options", ["--weights 1,2,3", "--weights 1", "--weights 1,-1", "--template 2"])
def test_options_that_do_not_fit_the_sources(tmp_path, options):
    option, value = options.split()
    result = driver.run("plan", option, value, *write_files(tmp_path, random_states(2)), status=None)
    assert result.returncode in (1, 2)
    assert option.lstrip("-") in result.stderr


def test_plan_and_export_refuse_what_mount_refuses(tmp_path):
    files = write_files(tmp_path / "run", [{"proj": torch.ones(2)}, {"proj": torch.ones(3)}])
    assert "proj" in driver.run("plan", *files, status=1).stderr
    assert "proj" in driver.run("export", *files, tmp_path / "out", status=1).stderr
    assert os.listdir(tmp_path) == ["run"]
