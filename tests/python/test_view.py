"""avgfs.open and what a view gives, but for load_into."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import avgfs
import numpy as np
import peft
import pytest
import safetensors
import torch

import driver
import every_format
from checkpoints import load, random_states, write_file, write_files, write_run
from compare import assert_same, read_tree
from hf_models import tiny_model
from oracle import average_states

pytestmark = pytest.mark.unsanitized
STATES = random_states(4, torch.bfloat16, {"w": (6, 5, 4), "b": (5,), "scale": (), "none": (0, 3)})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "run"
    write_run(folder, STATES, steps=[1, 2, 3, 4])
    return folder


@pytest.fixture
def view(run):
    with avgfs.open(run) as view:
        yield view


@pytest.mark.parametrize("name", every_format.FORMATS)
def test_each_format_gives_the_bits_of_the_mount_and_of_export(name, tmp_path, mount):
    run, weights = every_format.write_run(tmp_path / "run", name, "large"), [0.25, 0.5, 1]
    every_format.checked_tree(mount("--weights", "ema:0.5", run), name, every_format.STATES["large"], weights)
    driver.run("export", "--weights", "ema:0.5", run, tmp_path / "by-command")
    with avgfs.open(run, weights="ema:0.5") as view:
        state = view.state_dict()
        view.export(tmp_path / "by-library")
        words = next(key for key in state if key.endswith(every_format.WORDS))
        assert_same(view.get_slice(words)[100:300, 7:200], state[words][100:300, 7:200])
    for key, tensor in average_states(every_format.STATES["large"], weights).items():
        assert_same(state[words.removesuffix(every_format.WORDS) + key], tensor)
    exported = every_format.checked_tree(tmp_path / "by-library", name, every_format.STATES["large"], weights)
    assert exported == read_tree(tmp_path / "by-command")
    assert (tmp_path / "by-library.recipe.json").read_text() == (tmp_path / "by-command.recipe.json").read_text()


def test_adapters_are_combined_as_in_an_export(tmp_path):
    for seed in (1, 2):
        config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(tiny_model(seed), config)
        adapted.save_pretrained(tmp_path / f"lora{seed}")
    sources, live = sorted(tmp_path.iterdir()), peft.get_peft_model_state_dict(adapted)
    driver.run("export", *sources, tmp_path / "soup")
    view = avgfs.open(*sources)
    assert_same(view.state_dict(), safetensors.torch.load_file(tmp_path / "soup/adapter_model.safetensors"))
    with pytest.raises(avgfs.Refused, match="lora='factors'"):
        view.load_into(live)
    view.at(lora="factors").load_into(live)
    factors = [safetensors.torch.load_file(source / "adapter_model.safetensors") for source in sources]
    assert_same(peft.get_peft_model_state_dict(adapted), average_states(factors))


@pytest.mark.parametrize("framework", ["pt", "np"])
def test_tensors_outlive_their_view(tmp_path, framework):
    states = random_states(2, torch.bfloat16, {"huge": (1100, 1000), "b": (5,), "scale": (), "none": (0, 3)})
    write_files(tmp_path, [state | {"count": torch.tensor(7)} for state in states])
    with avgfs.open(tmp_path, framework=framework) as view:
        results = [view.state_dict(), dict(view.items()), {name: view.get_tensor(name) for name in view.keys()}]
    for result in results:
        assert_same(result, average_states(states) | {"count": torch.tensor(7)})
        assert {type(tensor) for tensor in result.values()} == {torch.Tensor if framework == "pt" else np.ndarray}
        result["huge"] *= 0
    for use in (view.keys, view.state_dict, view.check, lambda: view.at(last=1), lambda: view.recipe):
        with pytest.raises(avgfs.UsageError, match="closed"):
            use()


def test_the_state_dict_is_the_first_root_and_keeps_its_ties(tmp_path):
    for step, state in enumerate(STATES):
        tied = {"w": state["w"], "head": state["w"]}
        saved = {"state_dict": tied, "state_dict_ema": {"w": -state["w"]}, "optimizer": {"moment": state["b"]}}
        torch.save(saved, tmp_path / f"step-{step}.pt")
    view, expected = avgfs.open(tmp_path), average_states(STATES)["w"]
    state = view.state_dict()
    assert view.keys() == ["w", "head"] and state["w"].data_ptr() == state["head"].data_ptr()
    assert_same(state, {"w": expected, "head": expected})
    assert_same(view.get_tensor("state_dict_ema.w"), -expected)
    assert_same(view.get_tensor("optimizer.moment"), STATES[-1]["b"])


def test_a_sparse_weight_is_refused_rather_than_left_out(tmp_path):
    torch.save({"w": torch.eye(3).to_sparse(), "b": torch.ones(2)}, tmp_path / "one.pt")
    with pytest.raises(avgfs.Refused, match='"w" is sparse'):
        avgfs.open(tmp_path / "one.pt").state_dict()


def test_slices(view):
    whole, part, s = average_states(STATES)["w"], view.get_slice("w"), np.s_
    for index in (s[:], s[2], s[-1, 1:3], s[..., 1], s[1:99:2, None, ::3], s[4:2], s[1, 2, 3], s[:, np.int64(1)], ()):
        assert_same(part[index], whole[index], repr(index))
    assert_same(view.get_slice("scale")[...], average_states(STATES)["scale"])
    for index in (s[6], s[0, 0, 0, 0], s[::-1], s[..., ...]):
        with pytest.raises(IndexError):
            part[index]


def test_a_slice_is_described_as_safetensors_does(tmp_path):
    names = "float64 float32 float16 bfloat16 complex64 int8 uint8 int64 uint16 bool float8_e4m3fn float8_e5m2"
    write_file(tmp_path / "a.safetensors", {name: torch.ones(2, 3).to(getattr(torch, name)) for name in names.split()})
    view = avgfs.open(tmp_path / "a.safetensors")
    with safetensors.safe_open(tmp_path / "a.safetensors", "pt") as file:
        for name in names.split():
            ours, theirs = view.get_slice(name), file.get_slice(name)
            assert (ours.get_dtype(), ours.get_shape()) == (theirs.get_dtype(), theirs.get_shape())
            assert_same(ours[1:], theirs[1:])


def test_a_slice_reads_only_its_part(tmp_path):
    states = random_states(2, shapes={"w": (4, 6)})
    states[0]["w"][3, 5] = torch.nan
    view = avgfs.open(*write_files(tmp_path, states))
    assert_same(view.get_slice("w")[:, :5], average_states(states)["w"][:, :5])
    with pytest.raises(avgfs.Refused, match=r"avgfs\.open\('.*', weights='uniform'\)") as caught:
        view.get_tensor("w")
    assert caught.value.cause == "non-finite" and "non_finite='allow'" in str(caught.value)
    assert_same(eval(str(caught.value).splitlines()[-1].strip()).state_dict(), states[1])


def test_options_in_pythons_spelling(run):
    def state(**options):
        return avgfs.open(run, **options).state_dict()

    assert_same(state(steps=range(1, 3), weights=np.array([1e-5, -3])), average_states(STATES[:2], [1e-5, -3]))
    assert_same(state(min_step=3, no_normalize=True, last=None), average_states(STATES[2:], normalize=False))
    assert_same(state(dtype=torch.float32, no_normalize=False), average_states(STATES, dtype=torch.float32))
    assert_same(state(dtype=np.float16, keep=[]), average_states(STATES, dtype=torch.float16))
    assert list(state(drop=["w", "none", "s*"])) == ["b"] and len(state(drop="w")) == 3


@pytest.mark.parametrize(
    "options, says",
    [
        ({"lats": 2}, 'did you mean "last"'),
        ({"last": True}, "whole number"),
        ({"last": 1, "pick": [0]}, "exclude each other"),
        ({"follow": True}, "needs a mount"),
        ({"framework": "jax"}, "framework"),
        ({"keep": "w\0x"}, "NUL"),
        ({"keep": object()}, "cannot be"),
    ],
)
def test_a_usage_error_is_a_value_error(run, options, says):
    with pytest.raises(ValueError, match=says) as caught:
        avgfs.open(run, **options)
    assert isinstance(caught.value, avgfs.UsageError)


def test_a_refusal_spells_its_options_for_python(tmp_path):
    sources = write_files(tmp_path, [{"--last": torch.ones(n), "b": torch.full((2,), n / 1)} for n in (1, 2)])
    with pytest.raises(avgfs.Refused) as caught:
        avgfs.open(*sources)
    options = eval(f"dict({str(caught.value).rpartition('add these options: ')[2]})")
    assert avgfs.open(*sources, **options).get_tensor("b").tolist() == [1.5, 1.5]
    assert '"--last"' in str(caught.value)


def test_at_puts_options_on_top(run):
    with avgfs.open(run, last=2, weights="ramp") as view:
        wider, listed = view.at("@last:3"), view.at(weights=[3, 1])
    assert_same(wider.state_dict(), average_states(STATES[1:], [1, 2, 3]))
    assert_same(wider.at(max_step=3).state_dict(), average_states(STATES[:3], [1, 2, 3]))
    assert_same(listed.at(steps=[1, 4]).state_dict(), average_states([STATES[0], STATES[3]]))
    assert repr(listed) == f"<avgfs.View: 0.75 * '{run}/checkpoint-3' + 0.25 * '{run}/checkpoint-4'>"
    with pytest.raises(avgfs.UsageError, match="when the sources are opened"):
        wider.at(threads=1)
    with pytest.raises(avgfs.Refused) as caught:
        wider.at(last=5)
    assert caught.value.cause == "too-few-sources"


def test_weights_for_sources_out_of_order_are_refused(run):
    backwards = sorted(run.iterdir(), reverse=True)
    with pytest.raises(avgfs.UsageError, match="Give the sources in recipe order"):
        avgfs.open(*backwards, weights=[1, 2, 3, 4])
    with pytest.raises(avgfs.UsageError, match="another order"):
        avgfs.open(*backwards).at(weights=[1, 2, 3, 4])


def test_recipe_and_check_are_the_commands(view, run):
    assert view.recipe == json.loads(driver.run("plan", "--json", run).stdout)
    assert [source["step"] for source in view.sources] == [1, 2, 3, 4]
    assert view.check()["distances"] == json.loads(driver.run("check", "--json", run).stdout)["distances"]


def test_warnings_go_through_python(tmp_path):
    torch.save({"net_g": {"w": torch.ones(2)}}, tmp_path / "one.pt")
    with pytest.warns(UserWarning, match="root='net_g'") as heard:
        view = avgfs.open(tmp_path / "one.pt", format="safetensors")
    assert view.warnings == [str(warning.message) for warning in heard] and heard[0].filename == __file__


def test_export_holds_to_the_views_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(Path("run"), STATES[:3], steps=[1, 2, 3])
    view = avgfs.open("run").at(last=2)
    write_run(Path("run"), STATES[3:], steps=[4])
    monkeypatch.chdir("run")
    view.export("../a.pt")
    assert_same(torch.load("../a.pt"), average_states(STATES[1:3]))
    with pytest.raises(avgfs.Refused, match="force=True"):
        view.at(last=1).export("../a.pt")
    view.at(last=1).export("../a.pt", force=True)
    assert_same(torch.load("../a.pt"), STATES[2])
    with pytest.raises(avgfs.Refused, match="source"):
        view.export(tmp_path / "run", force=True)


@pytest.mark.parametrize("via", ["fuse", "memory"])
def test_path(view, via):
    with view.at(last=2).path(via=via) as path:
        assert_same(load(Path(path)), average_states(STATES[2:]))
    assert not os.path.exists(path)


def test_network_storage(tmp_path, slow_storage):
    run = every_format.write_run(tmp_path / "run", "safetensors", "large")
    with avgfs.open(slow_storage(run).path) as view:
        assert_same(view.state_dict(), average_states(every_format.STATES["large"]))


def test_several_threads_share_a_view(view):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda turn: view.at(last=turn % 4 + 1).state_dict(), range(40)))
    for turn, result in enumerate(results):
        assert_same(result, average_states(STATES[3 - turn % 4 :]))


def test_a_pickled_view_opens_the_same_sources(view):
    derived = view.at(last=2)
    again = pickle.loads(pickle.dumps(derived))
    assert again.recipe == derived.recipe
    assert all(torch.equal(tensor, derived.get_tensor(name)) for name, tensor in again.items())


@pytest.mark.parametrize("index", [torch.tensor([0]), torch.tensor(True), [0]])
def test_an_index_that_selects_is_not_taken_for_an_integer(view, index):
    with pytest.raises(TypeError, match="integers and slices"):
        view.get_slice(view.keys()[0])[index]
