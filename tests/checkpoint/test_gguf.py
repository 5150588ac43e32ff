"""GGUF in and out. Most tests compare whole files with what the gguf package writes of the oracle's result."""

import struct

import avgfs
import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import driver
from compare import assert_same, list_tree, read_tree
from gguf_files import KEYS, MATRICES, TOKENS, as_q8_0, random_blocks, random_tensors, read, read_keys, write
from merge_oracle import merge
from oracle import BFLOAT16, average, average_states, round_once

STATES = [random_tensors(seed) for seed in range(3)]
DECODED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
SPLIT = {"split_max_tensors": 4}


def write_run(folder, states=STATES, name="step-{}.gguf", **options):
    return [write(folder / name.format(100 * (n + 1)), state, **options) for n, state in enumerate(states)]


@pytest.fixture
def run(tmp_path):
    write_run(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def assert_holds(tmp_path_factory):
    def check(view, tensors, keys=KEYS, name="averaged.gguf", **options):
        folder = tmp_path_factory.mktemp("expected")
        write(folder / name, tensors, keys, **options)
        assert list_tree(view) == list_tree(folder)
        assert_same(read(*sorted((view / "").glob("*.gguf"))), read(*sorted(folder.iterdir())))
        assert read_tree(view) == read_tree(folder)

    return check


def pair(tmp_path, first, second):
    """Two sources, with these changes to their keys."""
    return [
        write(tmp_path / f"{name}.gguf", state, KEYS | keys) for name, state, keys in zip("ab", STATES, (first, second))
    ]


@pytest.mark.parametrize("dtype, alignment", [(np.float32, None), (np.float16, 8), (BFLOAT16, 4096)])
def test_average_is_the_file_that_the_library_writes(tmp_path, mount, assert_holds, dtype, alignment):
    states = [random_tensors(seed, dtype) | {"ids": np.arange(5, dtype=np.int32)} for seed in range(3)]
    keys = KEYS | {"general.nested": [[1, 2], [3]], "general.flags": [True, False]}
    write_run(tmp_path, states, keys=keys, alignment=alignment)
    view = mount("--weights", "1,2,4", tmp_path)
    assert_holds(view, average_states(states, [1, 2, 4]), keys, alignment=alignment)
    assert "Load" in view.stderr and str(view / "averaged.gguf") in view.stderr


def test_a_count_of_tensors_that_looks_like_json(tmp_path, mount, assert_holds):
    states = [random_tensors(seed, shapes={f"t{n}": (2,) for n in range(ord("{"))}) for seed in range(2)]
    assert_holds(mount(*write_run(tmp_path, states)), average_states(states))


def test_windows_check_and_conversion(run, tmp_path, mount, assert_holds):
    view = mount(run)
    assert view.steps() == [100, 200, 300]
    assert_holds(view / "@last:2", average_states(STATES[1:]))
    for weights in ([1, 2, 3], [3, 2, 1]):
        assert_holds(view / f"@weights:{'_'.join(map(str, weights))}", average_states(STATES, weights))
    assert_same(load_file(view / "@format:safetensors/averaged.safetensors"), average_states(STATES))
    assert "step-200.gguf" in driver.run("check", run, status=None).stdout
    driver.run("export", run, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == (view / "averaged.gguf").read_bytes()


@pytest.mark.parametrize("dtype, file_type", [("float32", 0), ("float16", 1), ("bfloat16", 32)])
def test_dtype_narrows_only_matrices(tmp_path, mount, assert_holds, dtype, file_type):
    states = [random_tensors(seed, np.float32) for seed in range(2)]
    narrow = average_states(states, dtype=dtype)
    expected = average_states(states) | {name: narrow[name] for name in MATRICES}
    assert_holds(
        mount("--dtype", dtype, *write_run(tmp_path, states)), expected, KEYS | {"general.file_type": file_type}
    )


def test_q8_0(tmp_path, mount, assert_holds):
    states = [random_tensors(seed, np.float32, {"output.weight": (600, 256)}) | STATES[seed] for seed in range(2)]
    for state in states:
        state["output.weight"][0] = 0
        state["output.weight"][1, :32] = [127, *np.arange(-15, 15) + 0.5, np.nextafter(np.float32(0.5), 0)]
    view = mount("--dtype", "q8_0", *write_run(tmp_path, states))
    keys = KEYS | {"general.file_type": 7, "general.quantization_version": 2}
    for folder, weights in (("", [1, 1]), ("@weights:1_3", [1, 3]), ("@weights:3_1", [3, 1])):
        wide = average_states(states, weights, dtype="float32")
        quantised = {name: as_q8_0(wide[name]) for name in [*MATRICES, "output.weight"] if wide[name].shape[-1] != 7}
        assert_holds(view / folder, average_states(states, weights) | quantised, keys)
    assert [view.fates()[name][0] for name in MATRICES] == ["q8_0", "q8_0", "float16", "q8_0"]


@pytest.mark.parametrize("value", [-np.inf, np.nan, 1e7])
def test_q8_0_refuses_what_it_cannot_hold(tmp_path, value):
    path = write(tmp_path / "a.gguf", {"output.weight": np.full((2, 32), value, np.float32)})
    message = driver.run("export", "--dtype", "q8_0", path, tmp_path / "out.gguf", status=1).stderr
    assert '"output.weight"' in message and "q8_0 cannot hold" in message
    assert not (tmp_path / "out.gguf").exists()


def test_dequantize_each_type(tmp_path, mount, refused, assert_holds):
    states = [{f"{name}.weight": random_blocks(seed, name, rows=70) for name in DECODED} for seed in range(2)]
    values = [{name: blocks.values() for name, blocks in state.items()} for state in states]
    paths = write_run(tmp_path, states, keys=KEYS | {"general.file_type": 15})
    refused(*paths, says=["quantised", "--dequantize"])
    refused("--dtype", "fp16", paths[0], says=["q4_0", "--dequantize"])
    view = mount("--dequantize", *paths)
    assert_holds(view, average_states(values, dtype="float16"))
    assert_holds(view / "@pick:0@dtype:fp32", values[0], KEYS | {"general.file_type": 0})
    assert_same(load_file(view / "@format:safetensors@dtype:fp32/averaged.safetensors"), average_states(values))
    requantised = {name: as_q8_0(tensor) for name, tensor in average_states(values).items()}
    assert_same(read(view / "@dtype:q8_0/averaged.gguf"), requantised)


def test_one_quantised_source_converts_by_dequantize_and_not_by_dropping_it(tmp_path, refused):
    path = write(tmp_path / "one.gguf", STATES[0] | {"a.weight": random_blocks(0, "Q4_K")})
    refused("--format=safetensors", path, says=["a.weight", "q4_k", "--dequantize"])
    driver.run("export", "--drop=a.weight", path, tmp_path / "rest.safetensors")
    assert_same(load_file(tmp_path / "rest.safetensors"), STATES[0])


def test_other_block_types_can_only_be_kept(tmp_path, mount, refused, assert_holds):
    names = [kind.name for kind, (elements, _) in gguf.GGML_QUANT_SIZES.items() if elements > 1 and kind.name != "Q8_1"]
    blocks = {f"{name}.experts": random_blocks(0, name) for name in names}
    paths = write_run(tmp_path, [state | blocks for state in STATES])
    refused("--dequantize", *paths, says=["q8_k", paths[0].name])
    refused("--keep", "*.experts", "--format", "safetensors", *paths, says="cannot convert")
    assert_holds(mount("--keep", "*.experts", *paths), average_states(STATES) | blocks)


@pytest.mark.parametrize("options", [SPLIT, SPLIT | {"small_first_shard": True}])
def test_parts_are_one_source(tmp_path, mount, assert_holds, options):
    run = tmp_path / "run"
    firsts = write_run(run, **options)
    for sources in ([run], firsts, sorted(run.iterdir()), [f"{run}/*.gguf"]):
        view = mount(*sources)
        assert view.steps() == [100, 200, 300]
        assert_holds(view, average_states(STATES), **options)
    assert str(view / firsts[0].name.replace("step-100", "averaged")) in view.stderr
    (tmp_path / "out").mkdir()
    driver.run("export", run, tmp_path / "out/one.gguf")
    assert (tmp_path / "out/one.gguf").read_bytes() == write(tmp_path / "one.gguf", average_states(STATES)).read_bytes()


def test_shard_size_and_drop_count_the_parts_again(run, mount):
    view = mount("--shard-size", "4K", "--drop", "cls.*", run)
    parts = sorted(view.path.iterdir())
    assert [part.name for part in parts] == [f"model-{n:05}-of-00003.gguf" for n in (1, 2, 3)]
    expected = {name: tensor for name, tensor in average_states(STATES).items() if name != "cls.weight"}
    assert_same(read(*parts), expected)
    assert read_keys(parts[2]) == {"split.no": 2, "split.count": 3, "split.tensors.count": len(expected)}
    assert read_keys(parts[0]).items() >= KEYS.items()


@pytest.mark.parametrize("name", ["model-{}-f16.gguf", "run.{}.Q4_K_M.gguf", "checkpoint-{}/model.gguf"])
@pytest.mark.parametrize("options", [{}, SPLIT])
def test_the_type_and_the_part_are_no_step(tmp_path, mount, name, options):
    write_run(tmp_path, name=name, **options)
    view = mount("--last", "2", tmp_path)
    assert view.steps() == [200, 300]
    assert_same(read(*sorted(view.path.iterdir())), average_states(STATES[1:]))


def test_a_soup_of_split_models(tmp_path, mount, assert_holds):
    for name, state in zip(("code", "maths"), STATES):
        write(tmp_path / f"{name}-Q8_0.gguf", state, **SPLIT)
    assert_holds(mount(tmp_path), average_states(STATES[:2]), **SPLIT)


def test_beside_its_originals_it_is_a_copy(tmp_path, mount):
    for step, state in enumerate(STATES):
        write(tmp_path / f"step-{step}.gguf", state)
        write(tmp_path / f"step-{step}/converted.gguf", state).rename(tmp_path / f"step-{step}/ggml.bin")
        write(tmp_path / f"step-{step}/model.gguf", state)
        save_file({"w": state["cls.weight"]}, tmp_path / f"step-{step}/weights.safetensors")
    assert list_tree(mount(tmp_path)) == ["weights.safetensors"]


def test_follow_waits_for_the_last_part(tmp_path, mount):
    write_run(tmp_path, **SPLIT)
    last = tmp_path / "step-300-00003-of-00003.gguf"
    whole = last.read_bytes()
    last.write_bytes(whole[:-100])
    view = mount("--follow", "--last", "2", tmp_path)

    def latest():
        return (view / "latest").read_text().strip()

    assert driver.wait_until(latest) and view.steps(latest()) == [100, 200]
    before = latest()
    last.write_bytes(whole)
    assert driver.wait_until(lambda: latest() != before, 30)
    assert_same(read(*sorted((view / latest()).iterdir())), average_states(STATES[1:]))


def test_parts_that_do_not_belong_together(tmp_path, refused):
    first, other, _ = write_run(tmp_path, **SPLIT)
    second, third = (tmp_path / f"step-100-0000{n}-of-00003.gguf" for n in (2, 3))
    refused(second, other, says=[second, first.name])
    refused(first.rename(tmp_path / "renamed.gguf"), says="renamed-00001-of-00003.gguf")
    refused(tmp_path, "--skip", "renamed*", says="step-100")
    (tmp_path / "renamed.gguf").rename(first)
    third.write_bytes(second.read_bytes())
    refused(first, says=[third, "part 2 of 3"])
    third.unlink()
    refused(tmp_path, says=third.name)
    write(tmp_path / "short/step-100.gguf", dict(list(STATES[0].items())[:3]), split_max_tensors=1)
    (tmp_path / "short" / third.name).rename(third)
    refused(first, says="counts 3")


@pytest.mark.parametrize(
    "first, second",
    [
        ({"llama.rope.freq_base": 5e5}, {}),
        ({"tokenizer.ggml.eos_token_id": 0}, {}),
        ({"llama.rope.scaling.factor": 4.0}, {}),
        ({"llama.attention.head_count": [2, 4]}, {"llama.attention.head_count": [2, 2]}),
        ({"llama.not_invented_yet": "a"}, {"llama.not_invented_yet": "b"}),
    ],
)
def test_settings_that_differ(tmp_path, mount, refused, assert_holds, first, second):
    paths = pair(tmp_path, first, second)
    refused(*paths, says=[*first, "--template"])
    assert_holds(mount("--template", "0", *paths), average_states(STATES[:2]), KEYS | first)


def test_rope_scaling_held_as_a_tensor_is_a_setting(tmp_path, mount, refused):
    a, b, c = write_run(
        tmp_path, [STATES[0] | {"rope_freqs.weight": np.full(4, factor, np.float32)} for factor in (8, 8, 32)]
    )
    refused(b, c, says="--keep rope_freqs.weight")
    assert read(mount("--no-normalize", a, b) / "averaged.gguf")["rope_freqs.weight"].tolist() == [8] * 4


def test_library(run, tmp_path):
    write_run(tmp_path / "split", **SPLIT)
    with avgfs.open(tmp_path / "split", last=2, framework="np") as view:
        assert_same({name: view.get_tensor(name) for name in view.keys()}, average_states(STATES[1:]))
    with avgfs.open(run, dtype="q8_0", framework="np") as view, pytest.raises(avgfs.Refused, match="q8_0"):
        view.get_tensor(MATRICES[0])


def test_a_sweep_exports_the_winner(tmp_path):
    wanted = average_states(STATES[1:])
    write_run(tmp_path / "run", **SPLIT)

    def distance(candidate):
        return float(abs(candidate.get_tensor("cls.weight") - wanted["cls.weight"]).sum())

    with avgfs.open(tmp_path / "run", framework="np") as view:
        avgfs.sweep(view, ["@last:1", "@last:2", "@last:3"], distance, export=tmp_path / "best", progress=False)
    assert_same(read(*sorted(tmp_path.glob("best/averaged-*-of-00003.gguf"))), wanted)


@pytest.mark.parametrize("method", ["ties", "della"])
def test_a_merge_of_quantised_parts_from_afar(tmp_path, slow_storage, mount, method):
    states = [{"a.weight": random_blocks(n, "Q4_K", 300), "b.weight": random_blocks(n, "Q8_0")} for n in range(3)]
    paths = [write(tmp_path / f"{name}.gguf", state, split_max_tensors=1) for name, state in zip("xyz", states)]
    far = slow_storage(tmp_path)
    base, *tuned = (far.path / path.name for path in paths)
    view = mount("--dequantize", "--dtype", "q8_0", "--method", method, "--density", "0.5", "--base", base, *tuned)
    expected = {}
    for name in states[0]:
        first, *others = (state[name].values() for state in states)
        expected[name] = as_q8_0(round_once(merge(method, others, first, name=name, density=0.5), "float32"))
    assert_same(read(*sorted(view.path.iterdir())), expected)


def test_the_keys_of_a_base_count_too(tmp_path, refused):
    base, tuned = pair(tmp_path, {"llama.rope.freq_base": 5e5}, {})
    refused("--method", "task-arithmetic", "--base", base, tuned, says="llama.rope.freq_base")


def test_harmless_differences(tmp_path, mount, assert_holds):
    first = {"general.name": "other", "general.file_type": 0, "llama.rope.freq_base": None, "llama.new_key": 1}
    first |= {"llama.block_count": 2.0, "tokenizer.ggml.tokens": [*TOKENS[:-1], "[PAD5]"]}
    view = mount(*pair(tmp_path, first, {}))
    assert_holds(view, average_states(STATES[:2]))
    assert "warning" not in view.stderr


def test_vocabulary_in_another_order(tmp_path, mount, refused):
    paths = pair(tmp_path, {"tokenizer.ggml.tokens": TOKENS[::-1]}, {})
    refused("--template", "1", *paths, says=["tokenizer.ggml.tokens", "--keep token_embd.weight"])
    shown = read(mount("--keep", "token_embd.weight", *paths) / "averaged.gguf")
    assert_same(shown, average_states(STATES[:2]) | {"token_embd.weight": STATES[1]["token_embd.weight"]})


def test_added_tokens(tmp_path, mount, refused):
    longer = STATES[1] | random_tensors(9, shapes={"token_embd.weight": (7, 64)})
    paths = [write(tmp_path / "a.gguf", STATES[0])]
    paths += [write(tmp_path / "b.gguf", longer, KEYS | {"tokenizer.ggml.tokens": [*TOKENS, "new"]})]
    refused(*paths, says="--resized present")
    old, new = STATES[0]["token_embd.weight"], longer["token_embd.weight"]
    rows = np.concatenate([average([old, new[:6]], dtype="float32"), new[6:].astype(np.float32)])
    shown = read(mount("--resized", "present", "--dtype", "q8_0", *paths) / "averaged.gguf")
    assert_same(shown["token_embd.weight"], as_q8_0(rows))


def test_lora_factors_are_not_averaged(tmp_path, refused):
    shapes = {"blk.0.attn_q.weight.lora_a": (2, 8), "blk.0.attn_q.weight.lora_b": (8, 2)}
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 4.0}
    refused(*write_run(tmp_path, [random_tensors(n, shapes=shapes) for n in (0, 1)], keys=keys), says="--lora factors")


def test_options_that_do_not_apply(run, tmp_path, refused):
    save_file(STATES[0], other := tmp_path / "a.safetensors")
    refused("--format", "gguf", other, says="convert_hf_to_gguf.py")
    message = driver.run("export", other, tmp_path / "out.gguf", status=1).stderr
    assert "out.gguf" in message and "convert_hf_to_gguf.py" in message
    refused("--dtype", "q8_0", other, says="only for GGUF", status=2)
    refused("--dtype", "float64", run, says="float32", status=2)


def patched(data, after, offset, layout, value):
    at = data.index(after) + len(after) + offset
    return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


DAMAGE = {
    "truncated": [lambda data, n=n: data[:n] for n in (6, 20, 100, 400, 2000, -1)],
    "trailing bytes": [lambda data: data + b"\0"],
    "version 1": [lambda data: patched(data, b"GGUF", 0, "<I", 1)],
    "1,000,000 tensors": [lambda data: patched(data, b"GGUF", 4, "<Q", 1 << 63)],
    "65,536 keys": [lambda data: patched(data, b"GGUF", 12, "<Q", 1 << 63)],
    "100 MB": [
        lambda data: patched(data, b"general.name", 4, "<Q", (1 << 64) - 1),
        lambda data: patched(data, b"ggml.tokens", 8, "<Q", 1 << 61),
    ],
    "value type 13": [lambda data: patched(data, b"general.name", 0, "<I", 13)],
    "power of two": [lambda data, n=n: patched(data, b"general.alignment", 4, "<I", n) for n in (0, 48, 1 << 31)],
    "listed twice": [
        lambda data: data.replace(b"general.file_type", b"llama.block_count"),
        lambda data: data.replace(b"cls.weighx", b"cls.weight"),
    ],
    "rank": [lambda data: patched(data, b"token_embd.weight", 0, "<I", 33)],
    "token_embd.weight": [lambda data: patched(data, b"token_embd.weight", 4, "<Q", 1 << 62)],
    "tensor type 99": [lambda data: patched(data, b"token_embd.weight", 20, "<I", 99)],
    "whole q4_k blocks": [lambda data: patched(data, b"token_embd.weight", 20, "<I", 12)],
    "hole": [lambda data: patched(data, b"token_embd.weight", 24, "<Q", 32)],
    "overlaps": [lambda data: patched(data, b"position_embd.weight", 24, "<Q", 0)],
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_refused(tmp_path, refused, words):
    data = write(
        path := tmp_path / "a.gguf", STATES[0] | {"cls.weighx": STATES[0]["cls.weight"]}, alignment=32
    ).read_bytes()
    for damage in DAMAGE[words]:
        path.write_bytes(damage(data))
        refused(path, says=[path, words])


def test_big_endian_is_refused(tmp_path, refused):
    refused(write(tmp_path / "a.gguf", STATES[0], endianess=gguf.GGUFEndian.BIG), says=["a.gguf", "big-endian"])


@pytest.mark.parametrize("theirs, ours", [("f16", "float16"), ("F32", "float32"), ("BF16", "bfloat16")])
def test_llama_cpps_names_of_dtypes(run, mount, theirs, ours):
    view = mount(run)
    assert read_tree(view / f"@dtype:{theirs}") == read_tree(view / f"@dtype:{ours}")
