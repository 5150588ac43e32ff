"""mergekit's YAML files as a source. test_mergekit_itself.py compares them with mergekit."""

import json
import shutil

import avgfs
import numpy as np
import peft
import pytest
import torch
import yaml
from safetensors.numpy import load_file

from compare import assert_same, read_tree
from driver import Mount, run
from hf_models import from_pretrained
from merge_oracle import gradient, merge
from mergekit_recipes import LAYER, SLERP, SLICED_SUMS, STACK, TIES, llama_state, save_llama
from oracle import average, round_once

STATES = {name: llama_state(seed) for seed, name in enumerate(["base", "math", "code"])}
BASE, MATH, CODE = STATES.values()
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
PAIR = "models: [{model: math}, {model: code}]\n"
LINEAR = "merge_method: linear\nparameters: {weight: 1}\n" + PAIR


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, state in STATES.items():
        save_llama(tmp_path / name, state, rope_theta=1000 + len(set(name)), name=name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def export(folder):
    """Also checks that the saved recipe gives the same files once the YAML file is gone."""

    def run_export(text, *options):
        (folder / "merge.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        run("export", "--force", "merge.yml", *options, "out")
        (folder / "saved.json").write_text(run("plan", "--json", "merge.yml", *options).stdout)
        (folder / "merge.yml").unlink()
        run("export", "--force", "saved.json", "again")
        assert read_tree(folder / "again") == read_tree(folder / "out")
        return {name: t for file in folder.glob("out/*.safetensors") for name, t in load_file(file).items()}

    return run_export


def plan(folder, text, *options, status=0):
    (folder / "merge.yml").write_text(text)
    result = run("plan", "merge.yml", *options, status=status)
    return result.stdout + result.stderr


def config_of(model):
    return json.loads((model / "config.json").read_text())


def configure(model, **settings):
    (model / "config.json").write_text(json.dumps(config_of(model) | settings))


def layer_of(name):
    return int(name.split(".")[2]) if "layers" in name else None


def in_layer(number, part):
    return f"model.layers.{number}.{part}.weight"


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for name in got:
        np.testing.assert_allclose(got[name], expected[name], rtol=2e-7, atol=1e-12, err_msg=name)


def expected_ties(density=None):
    def one(name):
        layer = layer_of(name)
        weight = gradient([0.2, 0.9], layer, 4) if "self_attn" in name else 0.25 if "mlp" in name else 0.5
        densities = density or [gradient([1, 0.6, 0.2], layer, 4), 0.5]
        sources = [MATH[name], CODE[name]]
        return merge("ties", sources, BASE[name], weights=[weight, 0.7], density=densities, scale=1.5, normalize=False)

    return {name: round_once(one(name), np.float32) for name in BASE}


def test_a_models_parameters_come_before_the_files(export, folder):
    assert_same(export(TIES), expected_ties())
    assert config_of(folder / "out")["name"] == "base"


@pytest.mark.parametrize(
    "text",
    [
        TIES.replace("\n", "\r\n").encode("utf-8-sig"),
        TIES.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + TIES).encode("utf-16-be"),
        yaml.safe_dump(yaml.safe_load(TIES), default_flow_style=True),
        json.dumps(yaml.safe_load(TIES)),
        TIES.replace("false", "0.0").replace("0.7", "7e-1").replace("1.5", "'1.5'") + "dtype:\ntokenizer: null\n",
        TIES.replace("base_model: base", "base_model: &b {model: {path: base}}").replace("model: base", "model: *b"),
    ],
    ids=["bom", "utf-16", "big-endian", "flow", "json", "spellings", "aliases"],
)
def test_the_same_file_saved_otherwise(export, text):
    assert_same(export(text), expected_ties())


def test_mount_paths_exec_and_library(folder):
    (folder / "merge.YAML").write_text(TIES)
    with Mount("merge.YAML", at=folder / "mnt") as mount:
        assert_same(load_file(mount / "model.safetensors"), expected_ties())
        assert_same(load_file(mount / "@density:0.3/model.safetensors"), expected_ties(0.3))
        assert "ties, weights 0.25,0.7, density 0.2,0.5, scale 1.5" in mount.fates()[in_layer(3, "mlp.up_proj")]
        assert "weights-for *self_attn*:0.2~0.9,-" in mount.stderr
    run("exec", "merge.YAML", "--", "cp", "{}/model.safetensors", "copy.safetensors")
    assert_same(load_file("copy.safetensors"), expected_ties())
    with avgfs.open("merge.YAML") as view:
        assert_same({name: np.asarray(tensor) for name, tensor in view.items()}, expected_ties())


def test_slerp_starts_at_the_base_model(export, folder):
    def one(name):
        t = gradient([0, 0.8, 0.3], layer_of(name), 4) if "q_proj" in name else 0.3
        return merge("slerp", [CODE[name], MATH[name]], weights=[1 - t, t])

    assert_close(export(SLERP), {name: one(name) for name in BASE})
    assert config_of(folder / "out")["name"] == "code"


def test_linear_counts_its_base_model_as_a_source(export, folder):
    got = export(LINEAR + "base_model: base\ndtype: bfloat16\nout_dtype: torch.float16\n")
    wide = {name: [state[name].astype(np.float64) for state in (MATH, CODE, BASE)] for name in BASE}
    assert_same(got, {name: round_once(average(wide[name]), np.float16) for name in BASE})
    assert config_of(folder / "out")["name"] == "base"
    export(LINEAR)
    assert config_of(folder / "out")["name"] == "math"


def expected_stack():
    expected = {EMBEDDING: MATH[EMBEDDING], NORM: CODE[NORM], HEAD: CODE[HEAD]}
    for new, old in enumerate([0, 1, 2, 1, 2, 2, 3]):
        for part in LAYER:
            scale = 0 if new in (3, 4) and "down_proj" in part else 0.5 if new == 4 and "self_attn" in part else 1
            expected[in_layer(new, part)] = (CODE if new > 4 else MATH)[in_layer(old, part)] * np.float32(scale)
    return expected


def test_passthrough_stacks_and_scales_layers(export, folder):
    configure(folder / "math", no_rope_layers=[10, 11, 12, 13], eos_token_id=[1, 2, 3, 4])
    configure(folder / "code", no_rope_layers=[20, 21, 22, 23])
    assert_close(export(STACK), expected_stack())
    config = config_of(folder / "out")
    assert (config["num_hidden_layers"], config["eos_token_id"]) == (7, [1, 2, 3, 4])
    assert config["no_rope_layers"] == [10, 11, 12, 11, 12, 22, 23]
    (row,) = [line for line in plan(folder, STACK).splitlines() if line.startswith(in_layer(4, "self_attn.q_proj"))]
    assert row.endswith("linear, weights 0.5,0, slice 1, from layer 2,-")


@pytest.mark.unsanitized
@pytest.mark.parametrize("form", ["shards", "torch"])
def test_transformers_loads_a_stack(export, folder, form):
    for name in ("math", "code"):
        configure(folder / name, layer_types=["full_attention"] * 4)
        options = ["--shard-size", "4K"] if form == "shards" else ["--format", "torch"]
        run("export", *options, name, "converted")
        shutil.rmtree(name)
        shutil.move("converted", name)
    export(STACK)
    if form == "torch":
        stored = torch.load(folder / "out/pytorch_model.bin")
        assert len({tensor.data_ptr() for tensor in stored.values()}) == len(stored)
    assert_close({k: v.numpy() for k, v in from_pretrained(folder / "out").state_dict().items()}, expected_stack())


@pytest.mark.unsanitized
def test_a_tied_head_follows_the_first_slice(export, folder):
    for name in ("math", "code"):
        state = {key: torch.from_numpy(value) for key, value in STATES[name].items()}
        torch.save(state | {HEAD: state[EMBEDDING]}, folder / name / "pytorch_model.bin")
        (folder / name / "model.safetensors").unlink()
        configure(folder / name, tie_word_embeddings=True)
    export(STACK)
    assert np.array_equal(from_pretrained(folder / "out").lm_head.weight.detach(), MATH[EMBEDDING])
    configure(folder / "math", tie_word_embeddings=False)
    assert "only some of these sources tie their embeddings" in plan(folder, STACK, status=1)


def expected_sums(weights=None):
    def one(name, base_name, terms, scale=1):
        given = [weight if weights is None else weights[state is CODE] for state, _, weight in terms]
        tensors = [state[own] for state, own, _ in terms]
        merged = merge("task-arithmetic", tensors, BASE[base_name], weights=given, scale=scale)
        return name, round_once(merged, np.float32)

    rows = [one(EMBEDDING, EMBEDDING, [(MATH, EMBEDDING, 0.1)])]
    rows += [one(name, name, [(MATH, name, 0.3), (CODE, name, 0.6)]) for name in (NORM, HEAD)]
    for part in LAYER:
        for n in range(3):
            term = (MATH, in_layer(n + 1, part), gradient([0.1, 0.9], n, 3))
            rows.append(one(in_layer(n, part), in_layer(n, part), [term]))
        rows.append((in_layer(3, part), BASE[in_layer(1, part)]))
        for n in range(2):
            old = in_layer(n + 2, part)
            rows.append(one(in_layer(n + 4, part), old, [(MATH, old, 0.3), (CODE, old, 0.6)], scale=n + 1))
    return dict(rows)


def test_each_slice_has_its_own_models_parameters_and_gradients(export):
    assert_same(export(SLICED_SUMS), expected_sums())
    assert_same(export(SLICED_SUMS, "--weights", "0.5,2"), expected_sums([0.5, 2]))


@pytest.mark.unsanitized
def test_slices_of_an_adapted_model(folder):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(from_pretrained(folder / "base"), config)
    adapted.save_pretrained(folder / "adapter")
    whole = {name: tensor.numpy() for name, tensor in adapted.merge_and_unload().state_dict().items()}
    run("export", "--base", "base", "--slice", "1:2", "--slice", "3:4,0:1", "--scale", "0.5", "adapter", "out")
    got = load_file(folder / "out/model.safetensors")
    for new, (own, bases) in enumerate([(1, 1), (3, 0)]):
        for part in LAYER:
            halfway = (whole[in_layer(own, part)] + BASE[in_layer(bases, part)]) / 2
            np.testing.assert_allclose(got[in_layer(new, part)], halfway, atol=1e-6)


def test_slices_in_a_path(folder):
    with Mount("math", at=folder / "mnt") as mount:
        got = load_file(mount / "@slice:3:4@slice:0:1/model.safetensors")
        assert_same(load_file(mount / "model.safetensors"), MATH)
    expected = {in_layer(new, part): MATH[in_layer(old, part)] for new, old in enumerate([3, 0]) for part in LAYER}
    assert_same(got, expected | {name: MATH[name] for name in (EMBEDDING, NORM, HEAD)})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_hidden_layers": 3}, "not the 4 layers"),
        ({"mlp_only_layers": [1]}, '"mlp_only_layers" goes by the numbers of layers'),
        ({"first_k_dense_replace": 2}, "layer 1 cannot become layer 3"),
        ({"layer_types": ["full_attention"] * 4}, 'code has no "layer_types"'),
    ],
)
def test_a_config_that_slices_would_falsify_is_refused(folder, settings, words):
    configure(folder / "math", **settings)
    assert words in plan(folder, STACK, status=1)


def test_the_layers_are_counted_in_a_nested_config(export, folder):
    (folder / "math/config.json").write_text('{"text_config": {"n_layer": 4}, "vision_config": {"n_layer": 4}}')
    export(STACK)
    assert config_of(folder / "out") == {"text_config": {"n_layer": 7}, "vision_config": {"n_layer": 4}}


def give_tokenizer(model, words, *more_files):
    vocabulary = {word: number for number, word in enumerate(words)}
    (model / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "of": model.name}))
    for name in more_files:
        (model / name).write_text("{}")


def test_tokenizer_source(export, folder):
    give_tokenizer(folder / "math", "abc", "special_tokens_map.json")
    give_tokenizer(folder / "code", "abc", "chat_template.jinja")
    export(LINEAR + "tokenizer_source: code")
    shown = read_tree(folder / "out")
    assert {"chat_template.jinja", "special_tokens_map.json"} & set(map(str, shown)) == {"chat_template.jinja"}
    assert json.loads((folder / "out/tokenizer.json").read_text())["of"] == "code"
    assert config_of(folder / "out")["name"] == "math"
    export(LINEAR + "tokenizer_source: union")
    assert json.loads((folder / "out/tokenizer.json").read_text())["of"] == "math"
    for words in ("abcd", "acb"):
        give_tokenizer(folder / "code", words)
        assert "equal vocabularies" in plan(folder, LINEAR + "tokenizer_source: union", status=1)


def test_models_are_found_from_the_working_folder_the_files_and_the_hub_cache(folder, monkeypatch):
    cached = folder / "cache/models--org--tuned"
    save_llama(cached / "snapshots/abc123", CODE)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc123")
    save_llama(folder / "recipes/math", BASE)
    save_llama(folder / "recipes/beside", BASE)
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "cache"))
    text = "merge_method: task_arithmetic\nparameters: {weight: 1}\nmodels: [{model: math}, {model: beside}]\n"
    (folder / "recipes/merge.yml").write_text(text + "base_model: org/tuned")
    recipe = json.loads(run("plan", "--json", "recipes/merge.yml").stdout)
    assert [source["path"] for source in recipe["sources"]] == [str(folder / "math"), str(folder / "recipes/beside")]
    assert recipe["options"]["base"] == str(cached / "snapshots/abc123")
    message = plan(folder, LINEAR.replace("code", "org/absent"), status=1)
    assert "merge.yml: line 3: org/absent" in message and "hf download org/absent" in message


def test_parameters_that_mergekit_ignores_are_warned_of(folder):
    message = plan(folder, TIES.replace("weight: 0.7", "weight: 0.7\n      lambda: 3") + "  t: 1\n")
    assert 'line 13: ties ignores the parameter "lambda" of a single model' in message
    assert 'ties ignores the parameter "t"' in message
    assert "warning" not in plan(folder, TIES)


def test_a_lone_weight_is_normalized_as_mergekit_does(export):
    got = export("{merge_method: ties, base_model: base, models: [{model: math, parameters: {weight: 0.5}}]}")
    assert_same(got, MATH)


def test_a_filter_for_a_tied_head_is_explained(folder):
    for name in ("math", "code"):
        shutil.rmtree(folder / name)
        save_llama(folder / name, {key: value for key, value in STATES[name].items() if key != HEAD})
        configure(folder / name, tie_word_embeddings=True)
    text = LINEAR.replace("weight: 1", "weight: [{filter: lm_head, value: 2}, {value: 1}]")
    assert "ties its head" in plan(folder, text, status=1)


def with_method(method, parameters):
    return f"merge_method: {method}\nbase_model: base\n{PAIR}parameters: {{weight: 1, {parameters}}}"


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFUSED = [
    (LINEAR + "dtyp: float16", 'line 4: unknown key "dtyp"'),
    (LINEAR + "normalize: false", 'line 4: "normalize" is a parameter'),
    (LINEAR + "random_seed: 0", "--seed"),
    (f"```yaml\n{LINEAR}```", "Markdown"),
    (TIES.replace("  ", "\xa0\xa0"), "no-break spaces"),
    (LINEAR + "merge_method: ties", 'line 4: the key "merge_method" is given twice, first on line 1'),
    (TIES.replace("weight: 0.7", "weight: 0.7\n      weight: 1"), 'line 13: the key "weight" is given twice'),
    (TIES.replace("lambda", "lamda"), 'line 19: unknown parameter "lamda"'),
    (TIES.replace("filter: mlp", "filtre: mlp"), 'line 15: unknown key "filtre"'),
    (TIES.replace("filter: mlp", "filter: mpl"), '"*mpl*"'),
    (TIES.replace("filter: mlp", "filter: m?p"), "match nothing"),
    (TIES.replace("    - value: 0.5\n", ""), 'line 5: ties needs a "weight" for math'),
    (TIES.replace("density: 0.5", "density: 50"), 'line 18: "density" must be a number from 0 to 1'),
    (TIES.replace("density: 0.5", "density: 0,5"), 'line 18: "density" must be a number'),
    (TIES.replace("density: 0.5", "density:"), 'line 18: the parameter "density" has no value'),
    (TIES.replace("0.7", ".nan"), 'line 12: "weight" must be a number'),
    (TIES.replace("false", "[true, false]"), 'line 20: "normalize" must be true or false'),
    (TIES.replace("model: code", "model: math"), 'line 10: the model "math" is in this list twice'),
    (TIES.replace("model: code", "model: code+adapter"), 'line 10: "code+adapter" has the form model+adapter'),
    (TIES.replace("model: code", 'model: "code\\0x"'), "line 10, column 12: a text holds a NUL"),
    (TIES.replace("base_model: base", ""), 'line 1: ties needs a "base_model"'),
    (TIES.replace("base_model: base", "base_model: ./base/"), 'line 4: "base" is the base_model "./base/" under'),
    (LINEAR + "tokenizer: {source: union}", 'line 4: the key "tokenizer" is not supported'),
    (LINEAR + "chat_template: auto", 'line 4: the key "chat_template" is not supported'),
    (LINEAR + "modules: {}", 'line 4: the key "modules" is not supported'),
    (LINEAR + "tokenizer_source: base", 'line 4: "tokenizer_source: base" needs'),
    (LINEAR + "tokenizer_source: other", 'line 4: a "tokenizer_source" that is not one of the merged'),
    (LINEAR + "dtype: int8", 'line 4: "dtype" must be'),
    (LINEAR + "---\n" + LINEAR, "line 4, column 1: a second document"),
    (LINEAR.replace("linear", "arcee_fusion"), 'line 1: the merge_method "arcee_fusion" is not supported'),
    (LINEAR.replace("linear", "passthrough"), "line 3: passthrough takes one model, not 2"),
    (with_method("slerp", "t: 1"), "line 3: slerp takes two models, not 3"),
    (with_method("model_stock", "filter_wise: true"), 'line 4: the parameter "filter_wise" is supported only'),
    (with_method("nuslerp", "nuslerp_flatten: false"), 'line 4: the parameter "nuslerp_flatten"'),
    (with_method("della", "epsilon: [{filter: mlp, value: 0.1}]"), 'line 4: "epsilon" that differs by filter'),
    (SLERP.split("parameters")[0], 'line 4: slerp needs a "t"'),
    (SLERP + PAIR, 'line 3: "models" and "slices" exclude each other'),
    (SLERP.replace("[0, 4]", "[0, 3]", 1), "line 6: the sources of a slice must give the same number"),
    (SLERP.replace("[0, 4]", "[-1, 3]"), 'line 5: "layer_range" must be'),
    (SLERP.replace("[0, 4]", "[1, 5]"), "it has 4 layers, so slice 0 cannot take 1:5"),
    (SLICED_SUMS.replace("base, layer_range: [1, 2]", "code, layer_range: [1, 2]"), "line 7: the base_model"),
    (SLICED_SUMS.replace("    parameters: {", "    base_model: code\n    parameters: {"), 'line 9: a "base_model"'),
    (SLICED_SUMS.replace("lambda: [1, 2]", "normalize: true"), 'line 9: a "normalize" that differs'),
    ("", "line 1: a mergekit recipe must be a map"),
    (BOMB, "with its aliases, it passes the limit"),
    ("[" * 2000, "nests deeper"),
]


def test_what_is_unknown_or_unsupported_is_refused(folder):
    for text, words in REFUSED:
        assert words in plan(folder, text, status=1), text


def test_a_recipe_is_the_only_source(folder):
    assert "must be the only source" in plan(folder, LINEAR, "base", status=2)
