"""One tensor under two names, tied heads, added tokens, and the refusal that lists what does not pair."""

import json

import pytest
import torch
import transformers

import driver
import zarr_stores
from checkpoints import random_states, write_folder
from compare import assert_same
from oracle import average, average_states
from small_folders import OUT, advised_words, export, follow_advice, put, put_each, read, refusal, result

BODY = {f"h.{n}.{name}": (6, 6) for n in range(3) for name in ("attn.weight", "mlp.weight")}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def folders(states, *configs):
    return [write_folder(OUT.parent / name, state, config) for name, state, config in zip("abc", states, configs)]


@pytest.mark.parametrize("template", [0, 1])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LayerNorm.gamma", "LayerNorm.weight"),
        ("module.norm.beta", "norm.bias"),
        ("conv.weight_g", "conv.parametrizations.weight.original0"),
        ("rnn.weight_hh_l0_v", "rnn.parametrizations.weight_hh_l0.original1"),
        ("h.0._checkpoint_wrapped_module.w", "h.0.w"),
    ],
)
def test_two_spellings_pair(old, new, template):
    states = random_states(2, shapes={"w": (3,), "x": (2, 2)})
    paths = put_each([{"w": state["w"], name: state["x"]} for state, name in zip(states, (old, new))])
    mean = average_states(states)
    assert_same(export("--template", template, *paths), {"w": mean["w"], (old, new)[template]: mean["x"]})


@pytest.mark.parametrize("template", [0, 1, 2])
def test_a_base_models_prefix_pairs(template):
    prefixes, states = ["", "model.language_model.", "module.model.language_model."], random_states(3, shapes=BODY)
    paths = put_each(map(prefixed, prefixes, states), "{}.safetensors")
    assert_same(export("--template", template, *paths), prefixed(prefixes[template], average_states(states)))


@pytest.mark.parametrize("options", [[], ["--missing", "present"]])
@pytest.mark.parametrize("prefixes", [("", "teacher. student."), ("", "ema."), ("generator.", "critic.")])
def test_an_unclear_prefix_is_refused(prefixes, options):
    states = random_states(2, shapes=BODY)
    contents = [
        {prefix + name: tensor.clone() for prefix in words.split(" ") for name, tensor in state.items()}
        for words, state in zip(prefixes, states)
    ]
    assert not advised_words(refusal(*options, *put_each(contents), says=["in common"]))


def test_a_counter_in_common_relates_nothing():
    paths = put_each([{name: torch.ones(2), "count": torch.tensor(1)} for name in ("encoder", "vocoder")])
    refusal("--missing", "present", *paths, says=["in common"])


@pytest.mark.parametrize("options", [[], ["--missing", "present"]])
@pytest.mark.parametrize(("new", "noise"), [("proj.base_layer.weight", 100), ("proj.kernel", 100), ("out.W", 0.05)])
def test_a_rename_is_known_by_its_name_or_its_values(new, noise, options):
    first, second = random_states(2, shapes=BODY)
    weight = torch.randn(8, 8)
    paths = put_each([first | {"proj.weight": weight}, second | {new: weight + noise * torch.randn(8, 8)}])
    assert not advised_words(refusal(*options, *paths, says=["another name", "proj.weight", new]))


def test_two_heads_of_one_shape_are_no_rename():
    states = random_states(2, shapes=BODY)
    heads = [{name: torch.randn(8, 8)} for name in ("pooler.dense.weight", "classifier.dense.weight")]
    message = refusal(*put_each([state | head for state, head in zip(states, heads)]))
    assert_same(follow_advice(message), average_states(states) | heads[0] | heads[1])


def test_constants_that_older_versions_saved_need_no_option():
    states = random_states(2, shapes=BODY)
    stale = {"h.0.attn.bias": torch.ones(1, 1, 3, 3).tril(), "embeddings.position_ids": torch.arange(3)[None]}
    paths = put_each([states[0] | stale, states[1]])
    assert_same(export(*paths), average_states(states))
    assert_same(export("--template", 0, *paths), average_states(states) | stale)
    refusal(*put_each([states[0] | {"h.0.attn.bias": torch.ones(6)}, states[1]]), says=["h.0.attn.bias"])


def test_one_refusal_lists_every_mismatch_and_its_command_works():
    base, tuned = states = random_states(2, shapes=BODY)
    own = {"wte.weight": torch.randn(5, 2), "it's [new]": torch.randn(3), "[ids]": torch.ones(2)}
    own |= {"classifier.weight": torch.randn(2, 2)}
    other = {"wte.weight": torch.randn(4, 2), "[ids]": torch.arange(2), "classifier.weight": torch.randn(3, 2)}
    message = refusal(*put_each([base | other, tuned | own], "the {}.pt"), says=[*own, "[4, 2] in the a.pt", "int64"])
    own["wte.weight"][:4] = average([other["wte.weight"], own["wte.weight"][:4]])
    assert_same(follow_advice(message), average_states(states) | own)


def test_the_command_keeps_a_recipes_own_patterns():
    first, second = random_states(2, shapes=BODY)
    paths = put_each([first | {"pos": torch.ones(1, 2)}, second | {"pos": torch.ones(1, 3)}])
    put("recipe.json", {"sources": [{"path": str(path)} for path in paths], "options": {"keep": ["h.0.*"]}})
    assert_same(follow_advice(refusal("recipe.json"))["h.0.mlp.weight"], second["h.0.mlp.weight"])


@pytest.mark.parametrize("other", [dict.fromkeys(BODY, (7, 7)), {"h.0.mlp.weight": (6, 6)}], ids=["wider", "smaller"])
def test_nothing_is_advised_for_different_models(other):
    message = refusal(*put_each([random_states(1, shapes=shapes)[0] for shapes in (other, BODY)]), says=["h.2.mlp"])
    assert "--" not in message


@pytest.mark.parametrize("template", [0, 1, 2])
@pytest.mark.parametrize("form", ["safetensors", "zarr2"])
def test_each_row_is_averaged_over_the_sources_that_have_it(template, form):
    heights, weights = [700, 1000, 333], [1, 2, 4]
    tensors = [torch.randn(height, 67) for height in heights]
    paths = put_each([{"wte": tensor, "bias": tensor[:, 0].clone()} for tensor in tensors], "{}.safetensors")
    if form == "zarr2":
        for path in paths:
            driver.run("export", "--format", form, path, path.stem)
        paths = [path.stem for path in paths]
    options = ["--resized", "present", "--weights", "1,2,4", "--template", template]
    bands = []
    for start, end in [(0, 333), (333, 700), (700, 1000)]:
        holders = [n for n in range(3) if heights[n] >= end]
        bands.append(average([tensors[n][start:end] for n in holders], [weights[n] for n in holders]))
    expected = torch.cat(bands)[: heights[template]]
    assert_same(export(*options, "--format", "safetensors", *paths), {"wte": expected, "bias": expected[:, 0]})


def test_added_rows_in_chunks_that_overhang():
    tensors = [torch.randn(height, 5) for height in (4, 8)]
    for name, tensor in zip("ab", tensors):
        zarr_stores.write_group(OUT.parent / name, {"wte": tensor.numpy()}, 2, chunk=3)
    driver.run("export", "--resized", "present", "a", "b", "store")
    expected = torch.cat([average([tensors[0], tensors[1][:4]]), tensors[1][4:]])
    assert_same(export("--format", "safetensors", "store"), {"wte": expected})


def test_added_rows_of_a_template_without_weight():
    short, long = torch.randn(2, 3), torch.randn(3, 3)
    got = export("--resized", "present", "--weights", "1,0", *put_each([{"wte": short}, {"wte": long}]))
    assert_same(got["wte"], torch.cat([short, long[2:]]))


@pytest.mark.parametrize("command", [["export", "a.pt", "b.pt", "out"], ["check", "a.pt", "b.pt"]])
def test_nan_in_shared_rows_names_its_source(command):
    put_each([{"wte": torch.full((2, 3), torch.nan)}, {"wte": torch.ones(3, 3)}])
    done = driver.run(command[0], "--resized", "present", *command[1:], status=1)
    assert "wte" in done.stdout + done.stderr and "a.pt" in done.stdout + done.stderr


TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}


@pytest.mark.parametrize("config", [TIED, {}])
@pytest.mark.parametrize("template", [0, 1])
def test_shared_storage_shows_a_tie_under_any_name(config, template):
    first, second = torch.randn(2, 8, 4)
    put("a/pytorch_model.bin", dict.fromkeys(["table", "readout"], first))
    put("a/config.json", config)
    write_folder(OUT.parent / "b", {"table": second}, config)
    names = ["table", "readout"][: 2 - template]
    assert_same(export("--template", template, "a", "b"), dict.fromkeys(names, average([first, second])))


@pytest.mark.parametrize(("name", "config"), [("lm_head.weight", TIED), ("readout.weight", UNTIED)])
def test_a_head_of_its_own_counts_and_unties_its_config(name, config):
    first, head, second = torch.randn(3, 8, 4)
    for folder, embedding, extra, own in [("a", first, {name: head}, config), ("b", second, {}, TIED)]:
        write_folder(OUT.parent / folder, {"wte.weight": first}, TIED)
        write_folder(OUT.parent / folder / "inner", {"wte.weight": embedding} | extra, own | {"text_config": own})
    driver.run("export", "a", "b", OUT)
    assert_same(read(OUT / "inner/model.safetensors")[name], average([head, second]))
    assert json.loads((OUT / "inner/config.json").read_text()) == UNTIED | {"text_config": UNTIED}
    assert json.loads((OUT / "config.json").read_text()) == TIED


@pytest.mark.parametrize("name", ["lm_head.weight", "readout.weight"])
def test_a_stored_copy_of_the_embedding_stays_tied(name):
    first, second = torch.randn(2, 8, 4)
    paths = folders([{"wte.weight": first, name: first.clone()}, {"wte.weight": second}], TIED, TIED)
    assert_same(export(*paths), {"wte.weight": average([first, second])})


def test_a_head_that_the_template_ties_is_kept_only_with_its_embedding():
    first, head, second, norm = torch.randn(4, 8, 4)
    states = [{"wte.weight": first, "lm_head.weight": head, "x": norm}, {"wte.weight": second, "x": norm}]
    paths = folders(states, UNTIED, TIED)
    refusal("--keep", "lm_head*", *paths, says=["lm_head.weight", "Keep both"])
    assert_same(export("--keep", "lm_head*", "--keep", "wte*", *paths), states[1])


def test_a_further_head_is_not_taken_for_the_tied_one():
    first, head, second = torch.randn(3, 8, 4)
    paths = folders([{"wte.weight": first, "medusa.weight": head}, {"wte.weight": second}], TIED, TIED)
    assert_same(follow_advice(refusal(*paths))["medusa.weight"], head)


def test_of_two_embeddings_the_head_is_the_decoders_or_refused():
    one, two, head = torch.randn(3, 8, 4)
    both = {"encoder.embed_tokens.weight": one, "decoder.embed_tokens.weight": two}
    driver.run("export", *folders([both, both | {"lm_head.weight": head}], TIED, UNTIED), OUT)
    assert_same(result()["lm_head.weight"], average([two, head]))
    both = {"text.embed_tokens.weight": one, "audio.embed_tokens.weight": two}
    paths = folders([both, both | {"lm_head.weight": head}], TIED, UNTIED)
    refusal("--missing", "present", *paths, says=["lm_head.weight", "several embeddings"])


def test_berts_tied_head_and_bias_against_untied_ones():
    sizes = dict(vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    models = []
    for name, is_tied in [("a", False), ("b", True)]:
        models.append(transformers.BertForMaskedLM(transformers.BertConfig(**sizes, tie_word_embeddings=is_tied)))
        for parameter in models[-1].parameters():
            parameter.data.normal_()
        models[-1].save_pretrained(name)
    driver.run("export", "a", "b", OUT)
    loaded = transformers.BertForMaskedLM.from_pretrained(OUT)
    assert_same(loaded.state_dict(), average_states([model.state_dict() for model in models]))


def assert_interpolates(base, base_source, tuned):
    """Runs the command that the refusal ends with, and loads the result."""
    follow_advice(refusal("--weights", "1,3", base_source, "tuned", says=["wte.weight"]))
    expected = {}
    for name, old in base.state_dict().items():
        new = tuned.state_dict()[name]
        expected[name] = torch.cat([average([old, new[: len(old)]], [1, 3]), new[len(old) :]])
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(OUT).state_dict(), expected)
    assert "lm_head.weight" not in result()


def test_a_base_without_a_head_and_a_fine_tune_with_a_new_token():
    sizes = dict(n_embd=8, n_layer=1, n_head=2, n_positions=4, bos_token_id=0, eos_token_id=0)
    base, tuned = (transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=n, **sizes)) for n in (9, 10))
    base.transformer.save_pretrained("base")
    tuned.save_pretrained("tuned")
    assert_interpolates(base, "base", tuned)


@pytest.mark.opt_in
def test_distilgpt2_by_its_hub_id_and_a_fine_tune_with_a_pad_token():
    name = "distilbert/distilgpt2"
    base, tuned = (transformers.AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tuned.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned.config.pad_token_id = tokenizer.pad_token_id
    batch = tokenizer(["Averaging weights finds wider optima.", "So it does."], padding=True, return_tensors="pt")
    tuned(**batch, labels=batch.input_ids).loss.backward()
    torch.optim.SGD(tuned.parameters(), lr=1e-3).step()
    tuned.save_pretrained("tuned")
    tokenizer.save_pretrained("tuned")
    assert_interpolates(base, name, tuned)
    assert transformers.AutoTokenizer.from_pretrained(OUT).pad_token == "<pad>"
    driver.run("export", "--resized", "present", name, "tuned", "with-one-option")
