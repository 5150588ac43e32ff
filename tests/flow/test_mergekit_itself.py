"""The same YAML files through avgfs and through mergekit, in float64. The first run installs mergekit with pip."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import real_mergekit
from driver import run
from mergekit_recipes import SLERP, SLICED_SUMS, STACK, TIES, TOKENS, llama_state, save_llama

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]

WEIGHTS = {"math": "[0.2, 0.9]", "code": "0.7", "chat": "[{filter: mlp, value: 0}, {value: 0.4}]"}


def recipe(method, parameters="", names="math code chat", base="base", more=""):
    listed = ", ".join(f"{{model: {name}, parameters: {{weight: {WEIGHTS[name]}}}}}" for name in names.split())
    return f"merge_method: {method}\nbase_model: {base}\nmodels: [{listed}]\nparameters: {{{parameters}}}\n{more}"


RECIPES = {
    "linear": recipe("linear", base=""),
    "linear-sum-with-base": recipe("linear", "normalize: false, weight: -0.5"),
    "slerp": recipe("slerp", "t: [0, 0.4, 1]", "math"),
    "nuslerp": recipe("nuslerp", names="math code", base=""),
    "nuslerp-with-base": recipe("nuslerp", names="math code"),
    "multislerp": recipe("multislerp", base=""),
    "multislerp-with-base": recipe("multislerp"),
    "karcher": recipe("karcher"),
    "model_stock": recipe("model_stock"),
    "task_arithmetic": recipe("task_arithmetic", "lambda: [0.5, 1.5], density: 0.1"),
    "task_arithmetic-normalized": recipe("task_arithmetic", "normalize: true"),
    "ties": recipe("ties", "density: 0.4"),
    "ties-rescaled": recipe("ties", "density: 0.4, rescale: true"),
    "breadcrumbs": recipe("breadcrumbs", "density: 0.6, gamma: 0.1"),
    "breadcrumbs_ties": recipe("breadcrumbs_ties", "density: 0.6, gamma: [0, 0.3]"),
    "sce": recipe("sce", "select_topk: [0.3, 1]"),
    # At density 1 their masks are not random.
    **{f"{method}-dense": recipe(method) for method in ("dare_linear", "dare_ties", "della_linear", "della")},
    "tokenizer": recipe("task_arithmetic", more="tokenizer_source: code\n"),
    "tokenizer-union": recipe("task_arithmetic", more="tokenizer_source: union\n"),
    "precedence": TIES,
    "filters": SLERP,
    "passthrough": STACK,
    # mergekit gives the head only as many models as the first slice has.
    "slices": SLICED_SUMS.replace("[0, 3]}", "[0, 3]}\n      - {model: code, layer_range: [0, 3]}"),
    "filter-on-new-name": SLERP.replace("[0, 4]", "[2, 4]").replace("q_proj", "layers.1."),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(TOKENS)}, unk_token="w0"))
    for seed, name in enumerate(["base", *WEIGHTS]):
        save_llama(folder / name, llama_state(seed, dtype=np.float64))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def mergekit(folder):
    with real_mergekit.started(folder) as merge:
        yield merge


def read_model(folder):
    state = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    return state, json.loads((folder / "config.json").read_text())["num_hidden_layers"]


@pytest.mark.parametrize("name", RECIPES)
def test_agrees_with_mergekit(folder, mergekit, tmp_path, name):
    (tmp_path / "merge.yml").write_text(RECIPES[name])
    mergekit(tmp_path / "merge.yml", tmp_path / "theirs")
    run("export", tmp_path / "merge.yml", tmp_path / "ours", cwd=folder)
    (ours, our_layers), (theirs, their_layers) = read_model(tmp_path / "ours"), read_model(tmp_path / "theirs")
    assert (ours.keys(), our_layers) == (theirs.keys(), their_layers)
    for key, tensor in theirs.items():
        np.testing.assert_allclose(ours[key], tensor, rtol=0, atol=1e-12, err_msg=key, strict=True)
