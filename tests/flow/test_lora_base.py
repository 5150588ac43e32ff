"""A base with adapters, shown as a full model."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
import zarr
from safetensors.torch import load_file, save_file

from adapters import Network, kohya_state, merged, product, save_peft, save_states
from checkpoints import write_file, write_folder, write_json
from compare import assert_same, list_tree
from driver import run
from hf_models import from_pretrained, tiny_model
from merge_oracle import ON_DIFFERENCES, merge
from oracle import average_states, round_once, to_numpy, to_torch

MODEL = "model.safetensors"


@pytest.fixture
def network(tmp_path):
    return write_folder(tmp_path / "base", Network().state_dict())


@pytest.fixture
def shown(tmp_path):
    def export(*args):
        run("export", "--force", "--dtype", "float64", *args, tmp_path / "out.safetensors")
        return load_file(tmp_path / "out.safetensors")

    return export


def assert_close(state, expected):
    torch.testing.assert_close(state, {name: expected[name].double() for name in state}, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["table", "q", "v", "conv", "attention"]},
        {"use_rslora": True, "rank_pattern": {"^q": 4}, "alpha_pattern": {"tail.q": 1}},
        {"modules_to_save": ["head"], "bias": "lora_only"},
        {"modules_to_save": ["head"], "bias": "all"},
        {"target_modules": ["table"], "save": {"save_embedding_layers": True, "safe_serialization": False}},
    ],
    ids=["every kind of layer", "scales", "whole tensors", "all biases", "pickle"],
)
def test_adapters_are_added_as_peft_merges_them(tmp_path, network, shown, settings):
    make = Network
    if "save" in settings:
        make = type("Embedded", (Network,), {"get_input_embeddings": lambda own: own.table})
        make.get_output_embeddings = lambda own: None
    first, second = save_peft(tmp_path / "one", 1, make=make, **settings), save_peft(tmp_path / "two", 2, r=3)
    models = [merged(first), merged(second), Network().double().state_dict()]
    assert shown("--base", network, first).keys() == models[2].keys()
    assert_close(shown("--base", network, first), models[0])
    added = shown("--base", network, "--method", "task-arithmetic", "--weights", "0.5,2", first, second)
    assert_close(added, average_states(models, [0.5, 2, -1.5]))


def wide(tensor):
    return to_numpy(tensor).astype(np.float64)


def kohya_soup(tmp_path, shapes, dtype=torch.bfloat16):
    """The base and two adapters, of which the second lacks the first module; and each one's differences."""
    torch.manual_seed(0)
    base = {f"{name}.weight": torch.randn(shape).to(dtype) for name, shape in shapes.items()} | {"norm": torch.randn(5)}
    modules = {"lora_unet_" + name.replace(".", "_"): shape for name, shape in shapes.items()}
    states = [kohya_state(1, 5, 2, modules, dtype), kohya_state(2, 3, None, dict(list(modules.items())[1:]), dtype)]
    differences = [{name: np.zeros(tensor.shape) for name, tensor in base.items()} for _ in states]
    for state, scale, own in zip(states, (2 / 5, 1), differences):
        for name, module in zip(base, modules):
            if f"{module}.lora_up.weight" in state:
                own[name] = scale * product(state[f"{module}.lora_down.weight"], state[f"{module}.lora_up.weight"])
    return write_folder(tmp_path / "base", base), save_states(tmp_path, states), base, differences


def test_every_method_works_on_the_unrounded_products(tmp_path, mount):
    folder, paths, base, differences = kohya_soup(tmp_path, {"down.0.conv": (6, 4, 3, 3), "mid.to_q": (37, 53)})
    view = mount("--base", folder, *paths)
    assert "(LoRA rank 5, alpha 2)" in view.stderr and "warning" not in view.stderr
    summary = (view / "@dtype:float64/.avgfs/tensors/mid.to_q.weight.txt").read_text().splitlines()
    gap = np.linalg.norm(differences[0]["mid.to_q.weight"] - differences[1]["mid.to_q.weight"])
    assert [float(line.split()[0]) for line in summary[-3:-1]] == pytest.approx([gap / 2] * 2)
    for method in [*ON_DIFFERENCES, "sce", "nuslerp", "multislerp", "model-stock", "slerp", "karcher"]:
        is_exact = method in ON_DIFFERENCES
        options = {"density": 0.5} if method == "sce" or (is_exact and ON_DIFFERENCES[method][0]) else {}
        path = f"@method:{method}" + "@density:0.5" * len(options) + "@dtype:float64" * (not is_exact)
        for name, tensor in load_file(view / path / MODEL).items():
            ds = [own[name] for own in differences]
            if method in ("slerp", "karcher"):
                expected = merge(method, [wide(base[name]) + d for d in ds])
            else:
                expected = merge(method, None, wide(base[name]), name=name, differences=ds, **options)
            if is_exact:
                dtype = str(base[name].dtype).removeprefix("torch.")
                assert_same(to_numpy(tensor), round_once(expected, dtype), f"{method} {name}")
            else:
                np.testing.assert_allclose(tensor, expected, atol=1e-9, err_msg=f"{method} {name}")


@pytest.mark.parametrize("cpu", ["portable", "auto"])
def test_products_larger_than_a_block_have_the_same_bits_on_any_kernel(tmp_path, shown, cpu):
    folder, paths, base, differences = kohya_soup(
        tmp_path, {"a": (3, 110001), "b": (431, 389), "c": (110001, 1)}, torch.float64
    )
    expected = {name: to_torch(wide(tensor) + differences[0][name]) for name, tensor in base.items()}
    assert_same(shown("--cpu", cpu, "--base", folder, paths[0]), expected)


def test_a_long_embedding_is_transposed_across_panels_and_chunks(tmp_path, mount):
    table, down, up = torch.randn(70001, 9), torch.randn(11, 70001).half(), torch.randn(9, 11).half()
    adapter = tmp_path / "adapter"
    factors = {"base_model.model.table.lora_embedding_A": down, "base_model.model.table.lora_embedding_B": up}
    write_file(adapter / "adapter_model.safetensors", factors)
    write_json(adapter / "adapter_config.json", {"peft_type": "LORA", "r": 11, "lora_alpha": 22})
    view = mount("--base", write_folder(tmp_path / "base", {"table.weight": table}), adapter)
    expected = round_once(wide(table) + 2 * product(down, up).T, "float32")
    assert_same(zarr.open(view / "@format:zarr3")["table.weight"][:], expected)


def test_adapters_mix_with_full_models_and_whole_differences(tmp_path, shown):
    folder, paths, base, differences = kohya_soup(tmp_path, {"a": (4, 6), "b": (5, 5)}, torch.float32)
    tuned = {name: tensor + 1 for name, tensor in base.items()}
    save_file(load_file(paths[1]) | {"lora_unet_a.diff": torch.full((4, 6), 3.0)}, paths[1])
    differences[1]["a.weight"] += 3
    expected = {name: to_torch(wide(tensor) + differences[1][name]) for name, tensor in tuned.items()}
    full = write_folder(tmp_path / "tuned", tuned)
    assert_close(shown("--base", folder, "--method", "task-arithmetic", paths[1], full), expected)


def test_a_pipeline_takes_each_module_in_its_own_component(tmp_path, refused):
    parts = {"unet": "mid.to_q", "text_encoder": "text_model.fc", "text_encoder_2": "text_model.fc"}
    for folder, name in parts.items():
        write_folder(tmp_path / "pipeline" / folder, {f"{name}.weight": torch.zeros(4, 6)})
    (tmp_path / "pipeline/model_index.json").write_text("{}")
    modules = ["lora_unet_mid_to_q", "lora_te1_text_model_fc", "lora_te2_text_model_fc"]
    state = kohya_state(1, 2, None, dict.fromkeys(modules, (4, 6)))
    (path,) = save_states(tmp_path, [state])
    run("export", "--base", tmp_path / "pipeline", path, tmp_path / "out")
    for (folder, name), module in zip(parts.items(), modules):
        expected = product(state[f"{module}.lora_down.weight"], state[f"{module}.lora_up.weight"])
        assert_same(load_file(tmp_path / "out" / folder / MODEL), {f"{name}.weight": to_torch(expected).float()})
    refused("--base", tmp_path / "pipeline/unet", path, says=[*modules[1:], "--drop"])
    run("plan", "--base", tmp_path / "pipeline/unet", "--drop", "lora_te*", path)


def gpt2(kind=transformers.GPT2Config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        kind(n_embd=8, n_layer=1, n_head=2, vocab_size=20, tie_word_embeddings=False, bos_token_id=0, eos_token_id=0)
    )


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "make, targets",
    [
        (lambda: tiny_model(0, tied=True), "all-linear"),
        (lambda: tiny_model(0), ["embed_tokens", "lm_head"]),
        (gpt2, ["c_attn", "c_proj", "c_fc"]),
        (gpt2, ["attn.c_proj", "lm_head"]),
        (lambda: gpt2(transformers.GPTBigCodeConfig), ["c_proj"]),
    ],
    ids=["Llama", "embeddings", "GPT-2", "GPT-2 whose last module is upright", "upright under GPT-2's names"],
)
def test_transformers_loads_what_merge_and_unload_gives(tmp_path, make, targets):
    make().save_pretrained(tmp_path / "base")
    adapter = save_peft(tmp_path / "adapter", 1, make=make, target_modules=targets)
    run("export", "--base", tmp_path / "base", adapter, tmp_path / "out")
    assert {name for name in list_tree(tmp_path / "out") if "avgfs" not in name} == set(list_tree(tmp_path / "base"))
    state = from_pretrained(tmp_path / "out").double().state_dict()
    assert_close(state, merged(adapter, make))


@pytest.mark.unsanitized
@pytest.mark.parametrize("saved", [["lm_head"], ["lm_head", "embed_tokens"]])
@pytest.mark.parametrize("file", [MODEL, "pytorch_model.bin"])
def test_an_adapter_with_a_head_of_its_own_unties_the_base(tmp_path, saved, file):
    def make():
        return tiny_model(0, tied=True)

    make().save_pretrained(base := tmp_path / "base")
    if file != MODEL:
        (base / MODEL).unlink()
        torch.save(make().state_dict(), base / file)
    one = save_peft(tmp_path / "one", 1, make=make, target_modules=["q_proj"], modules_to_save=saved)
    two = save_peft(tmp_path / "two", 2, make=make, target_modules=["v_proj"])
    first, second = merged(one, make), merged(two, make)
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    for args, expected in [([one], first), (["--template=0", one], first), (["--template=1", one, two], mean)]:
        run("export", "--force", "--base", base, *args, tmp_path / "out")
        assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False
        assert_close(from_pretrained(tmp_path / "out").double().state_dict(), expected)


def test_a_base_saved_without_its_prefix_or_quantised(tmp_path, shown, refused):
    (path,) = save_states(tmp_path, [state := kohya_state(1, 2, None, {"transformer.h.0.fc": (4, 6)})])
    codes = torch.randn(4, 6).to(torch.float8_e4m3fn)
    base = write_folder(tmp_path / "base", {"h.0.fc.weight": codes, "h.0.fc.weight_scale": torch.tensor(0.5)})
    refused("--base", base, path, says="--dequantize")
    expected = to_torch(wide(codes) * 0.5 + product(*state.values()))
    assert_same(shown("--dequantize", "--base", base, path), {"h.0.fc.weight": expected})


def test_what_cannot_be_exact_is_refused_by_name(tmp_path, network, refused):
    def check(*says, config=None, base=network, **settings):
        refused("--base", base, save_peft(tmp_path / "adapter", 1, config, **settings), says=says)

    check("use_dora", use_dora=True)
    check("lora_bias", lora_bias=True)
    check("LOHA", config=peft.LoHaConfig(r=2, target_modules=["v"]))
    check("no LoRA factors", config=peft.IA3Config(target_modules=["v"], feedforward_modules=["v"]))
    state = Network().state_dict()
    lacking = write_folder(tmp_path / "lacking", {name: state[name] for name in state if name[:2] not in ("v.", "he")})
    check("base_model.model.v", "head.weight", base=lacking, modules_to_save=["head"])
    turned = write_folder(tmp_path / "turned", state | {"v.weight": state["v.weight"].T.contiguous()})
    check("[6, 5] in the base", "[5, 2] by [2, 6]", base=turned)
    torch.save(state | {"twin.weight": state["q.weight"]}, tmp_path / "tied.pt")
    check("ties", "base_model.model.q", base=tmp_path / "tied.pt")
    tiny_model(0, tied=True).save_pretrained(tmp_path / "llama")
    for target in ("embed_tokens", "lm_head"):
        check(target, "ties", base=tmp_path / "llama", make=lambda: tiny_model(0, tied=True), target_modules=[target])


def test_an_adapter_as_the_template_brings_its_files_and_what_is_kept(tmp_path, network, mount):
    adapters = [save_peft(tmp_path / name, seed) for seed, name in enumerate(("one", "two"))]
    (adapters[0] / "chat_template.jinja").write_text("{{ messages }}")
    view = mount("--base", network, "--keep", "v.*", *adapters)
    assert view.fates()["head.weight"][3] == "copied" and not (view / "chat_template.jinja").exists()
    assert set(list_tree(view / "@template:0")) == {*list_tree(network), "chat_template.jinja"}
    for path, expected in {"": Network().state_dict(), "@template:0": merged(adapters[0])}.items():
        torch.testing.assert_close(load_file(view / path / MODEL)["v.weight"], expected["v.weight"].float())


def test_an_adapter_whose_tokenizer_ends_text_otherwise_than_the_bases_is_refused(tmp_path, network, refused):
    adapter = save_peft(tmp_path / "one", 1)
    for folder, token in ((network, "</s>"), (adapter, "<|im_end|>")):
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": token}))
    refused("--base", network, adapter, says=["eos_token", "--template"])
    run("export", "--base", network, "--template", "0", adapter, tmp_path / "out")
    assert "im_end" in (tmp_path / "out/tokenizer_config.json").read_text()


def test_options_that_do_not_go_with_adapters(tmp_path, network, refused):
    adapters = [save_peft(tmp_path / name, 1) for name in ("one", "two")]
    refused("--base", network, "--lora", "factors", *adapters, says="lora factors", status=2)
    refused("--method", "slerp", *adapters, says="--base")
    config = adapters[0] / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"fan_in_fan_out": True}))
    refused("--base", network, adapters[0], says=["fan_in_fan_out", "base_model.model.q"])


@pytest.mark.parametrize("method", ["ties", "slerp"])
def test_a_saved_recipe_gives_the_same_model_and_a_nan_names_its_adapter(tmp_path, method):
    folder, paths, _, _ = kohya_soup(tmp_path, {"a": (4, 6), "b": (5, 5)})
    options = ["--method", method, "--base", folder, *paths]
    run("export", *options, tmp_path / "out")
    run("export", tmp_path / "out.recipe.json", tmp_path / "again")
    assert_same(load_file(tmp_path / "again" / MODEL), load_file(tmp_path / "out" / MODEL))
    state = {name: tensor.clone() for name, tensor in load_file(paths[1]).items()}
    state["lora_unet_b.lora_up.weight"][1, 1] = torch.nan
    save_file(state, paths[1])
    message = run("export", "-q", *options, tmp_path / "bad", status=1).stderr
    assert "b.weight" in message and paths[1].name in "".join(message.splitlines()[:2])
