"""Pipeline folders shown as Hugging Face BLOOM models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BloomConfig, BloomForCausalLM

import oracle
from compare import assert_same, list_tree
from parallel_runs import (
    ENUM_FORMS,
    PositionEmbeddingType,
    axis_of,
    bloom_name,
    bloom_state,
    edit_file,
    layer_path,
    random_model,
    save_pipeline,
)

BLOOM = ("--layout", "bloom")
BY_LAYER = ("--format", "torch", "--shard-size", "layer")
TOKENS = torch.tensor([[1, 5, 9, 2, 14, 7]])
SIZES = {"vocab_size": 16, "hidden_size": 8, "n_layer": 2, "n_head": 4}


def weights(view):
    return load_file(view / "model.safetensors")


def config(view):
    return json.loads((view / "config.json").read_text())


def write_config(folder, **entries):
    path = folder / "given.json"
    path.write_text(json.dumps({"model_type": "bloom", **entries}))
    return path


def pretrained(view):
    model, report = AutoModelForCausalLM.from_pretrained(view.path, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.fixture(scope="module")
def original():
    """A BLOOM model with every parameter random, and its layers."""
    torch.manual_seed(0)
    bloom = BloomForCausalLM(BloomConfig(**SIZES, layer_norm_epsilon=0.01)).eval().requires_grad_(False)
    for parameter in bloom.parameters():
        parameter.normal_()
    state = bloom.transformer.state_dict()
    return bloom, {
        layer: {key: state[bloom_name(layer, key)] for key in keys} for layer, keys in random_model().items()
    }


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ((), ["model.safetensors"]),
        (("--format", "torch"), ["pytorch_model.bin"]),
        (("--shard-size", "5K"), ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]),
    ],
)
def test_view_gives_the_original_logits(tmp_path, mount, original, options, files):
    bloom, model = original
    view = mount(*BLOOM, *options, save_pipeline(tmp_path, model, tp=4, pp=2, layernorm_epsilon=0.01))
    assert list_tree(view) == ["config.json", *files, *["model.safetensors.index.json"] * (len(files) > 1)]
    loaded = pretrained(view)
    assert_same(loaded.state_dict(), bloom.state_dict())
    with torch.no_grad():
        assert_same(loaded(TOKENS).logits, bloom(TOKENS).logits)


def test_shards_by_layer(tmp_path, mount):
    model = random_model()
    view = mount(*BLOOM, *BY_LAYER, save_pipeline(tmp_path, model))
    files = {layer: f"pytorch_model_{number:05d}-of-00004.bin" for number, layer in enumerate(model, 1)}
    assert list_tree(view) == ["config.json", "pytorch_model.bin.index.json", *files.values()]
    for layer, name in files.items():
        assert_same(torch.load(view / name), bloom_state({layer: model[layer]}))
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in bloom_state(model).values())},
        "weight_map": {bloom_name(layer, key): files[layer] for layer in model for key in model[layer]},
    }
    assert (view / "pytorch_model.bin.index.json").read_text() == json.dumps(index, indent=2, sort_keys=True) + "\n"


def test_drifted_replicas_and_weighted_steps_round_once(tmp_path, mount):
    models, replicas = [random_model(seed) for seed in range(3)], {}

    def drift(layer, key, rank, tensor):
        if axis_of(key) is None:
            tensor = (tensor + torch.randn(tensor.shape) / 8).bfloat16()
            replicas.setdefault(bloom_name(layer, key), []).append(tensor)
        return tensor

    torch.manual_seed(0)
    for step, model in enumerate(models, 1):
        save_pipeline(tmp_path, model, step=step, tp=4, drift=drift)
    steps = [0.5, 1.25, 3.0]
    expected = oracle.average_states([bloom_state(model) for model in models], steps)
    for name, terms in replicas.items():
        expected[name] = oracle.average(terms, [weight for weight in steps for _ in range(4)], divisor=4 * sum(steps))
    assert_same(weights(mount(*BLOOM, "--weights", "0.5,1.25,3", tmp_path)), expected)


def test_assets_give_the_config_and_the_tokenizer(tmp_path, mount):
    assets = tmp_path / "assets"
    assets.mkdir()
    text = '{"model_type": "bloom", "n_embed": 8, "num_hidden_layers": 2, "num_attention_heads": 4,\n "vocab_size": 16'
    (assets / "config.json").write_text(text + ', "x": 1.50}')
    (assets / "tokenizer.json").write_text("{}")
    view = mount(*BLOOM, "--assets", assets, save_pipeline(tmp_path / "run", random_model()))
    assert list_tree(view) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert text in (view / "config.json").read_text() and "1.50" in (view / "config.json").read_text()
    assert pretrained(view).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "wrong", [{"vocab_size": 15}, {"hidden_size": 16}, {"n_embed": 16}, {"n_layer": 3}, {"n_head": 2}, {"n_head": "4"}]
)
def test_config_that_contradicts_the_checkpoint_is_refused(tmp_path, refused, wrong):
    tag = save_pipeline(tmp_path, random_model())
    refused(*BLOOM, "--assets", write_config(tmp_path, **SIZES | wrong), tag, says=[*wrong, "given.json"])


def test_sizes_that_a_config_omits_are_filled_in(tmp_path, mount):
    view = mount(*BLOOM, "--assets", write_config(tmp_path), save_pipeline(tmp_path, random_model()))
    assert SIZES.items() <= config(view).items()


def test_heads_must_be_known(tmp_path, mount, refused):
    model = random_model()
    tag = save_pipeline(tmp_path, model)
    for path in tag.glob("mp_rank_*"):
        path.unlink()
    refused(*BLOOM, tag, says=["n_head", "--assets"])
    refused(*BLOOM, "--assets", write_config(tmp_path, n_head=3), tag, says="n_head")
    assert_same(weights(mount(*BLOOM, "--assets", write_config(tmp_path, **SIZES), tag)), bloom_state(model))


def test_what_bloom_cannot_express_is_refused(tmp_path, refused):
    plain = random_model()
    cases = [
        (plain | {"embedding": {"word_embeddings.weight": torch.ones(16, 8)}}, {}, "word_embeddings.norm.weight"),
        (random_model(width=16), {}, "mlp.dense_h_to_4h.weight"),
        (random_model(width=16, gated=True), {"swiglu": True}, "gated"),
        (plain | {"head": {"lm_head.weight": torch.ones(16, 8)}}, {}, "lm_head.weight"),
        (plain, {"position_embedding_type": PositionEmbeddingType.rotary}, "position_embedding_type"),
        (plain, {"position_embedding_type": "learned_absolute"}, "position_embedding_type"),
        (plain, {"use_rotary_position_embeddings": True}, "use_rotary_position_embeddings"),
        (plain, {"hidden_size": 16}, "hidden_size"),
    ]
    for step, (model, arguments, says) in enumerate(cases):
        refused(*BLOOM, save_pipeline(tmp_path, model, step=step, **arguments), says=says)


@pytest.mark.parametrize("form", ENUM_FORMS)
def test_alibi_is_known_however_python_pickles_enums(tmp_path, mount, refused, monkeypatch, form):
    monkeypatch.setattr(PositionEmbeddingType, "__reduce_ex__", ENUM_FORMS[form])
    model = random_model()
    assert_same(weights(mount(*BLOOM, save_pipeline(tmp_path, model, step=1))), bloom_state(model))
    rotary = save_pipeline(tmp_path, model, step=2, position_embedding_type=PositionEmbeddingType.rotary)
    refused(*BLOOM, rotary, says="ALiBi")


def test_column_joins_read_each_source_byte_about_once(tmp_path, mount):
    model = random_model(hidden=256, layers=1)
    view = mount(*BLOOM, save_pipeline(tmp_path, model, tp=4))

    def read_calls():
        with open(f"/proc/{view.pid}/io") as counters:
            return next(int(line.split()[1]) for line in counters if line.startswith("syscr"))

    before = read_calls()
    size = len((view / "model.safetensors").read_bytes())
    # The two matrices that are joined by column have 2,048 partial rows.
    assert read_calls() - before < 512
    assert view.stats()["source_bytes_read"] < 2 * size
    assert_same(weights(view), bloom_state(model))


# One test for each way in which the upstream converter goes wrong.


def test_sharding_honours_the_given_config(tmp_path, mount):
    model = random_model()
    given = write_config(tmp_path, **SIZES, bos_token_id=7)
    view = mount(*BLOOM, *BY_LAYER, "--assets", given, save_pipeline(tmp_path, model))
    loaded = pretrained(view)
    assert loaded.config.bos_token_id == 7 and not (view / given.name).exists()
    assert_same(loaded.transformer.state_dict(), bloom_state(model))


def test_config_is_derived(tmp_path, mount):
    same_names = {"apply_residual_connection_post_layernorm": True, "hidden_dropout": 0.1, "attention_dropout": 0}
    model = random_model(dtype=torch.float16)
    tag = save_pipeline(tmp_path, model, layernorm_epsilon=1e-6, init_method_std=0.0048, **same_names)
    assert config(mount(*BLOOM, tag)) == {
        "model_type": "bloom",
        "architectures": ["BloomForCausalLM"],
        "torch_dtype": "float16",
        "pretraining_tp": 2,
        "layer_norm_epsilon": 1e-6,
        "initializer_range": 0.0048,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "slow_but_exact": False,
        **same_names,
        **SIZES,
    }


def test_degree_is_inferred_and_a_conflicting_one_refused(tmp_path, mount, refused):
    model = random_model()
    tag = save_pipeline(tmp_path, model, tp=4)
    for tp in (2, 8):
        refused(*BLOOM, "--tp", tp, tag, says=[f"--tp {tp}", "4 tensor-parallel ranks"])
    assert_same(weights(mount(*BLOOM, "--tp", 4, tag)), bloom_state(model))


def test_twelve_ranks(tmp_path, mount):
    model = random_model(hidden=12, layers=1, vocabulary=24)
    tag = save_pipeline(tmp_path, model, tp=12, num_attention_heads=12)
    assert_same(weights(mount(*BLOOM, tag)), bloom_state(model))


def test_a_hundred_layers_are_sharded_in_order(tmp_path, mount):
    model = random_model(hidden=4, layers=100)
    view = mount(*BLOOM, *BY_LAYER, save_pipeline(tmp_path, model, tp=1))
    for number, layer in enumerate(model, 1):
        assert_same(torch.load(view / f"pytorch_model_{number:05d}-of-00102.bin"), bloom_state({layer: model[layer]}))


def test_microsoft_numbering(tmp_path, mount):
    model = random_model()
    assert_same(weights(mount(*BLOOM, save_pipeline(tmp_path, model, fork="microsoft"))), bloom_state(model))


def test_run_folder_gives_its_tags_or_is_refused(tmp_path, mount, refused):
    model = random_model()
    tag = save_pipeline(tmp_path / "run", model)
    empty = shutil.copytree(tag.parent, tmp_path / "empty", ignore=shutil.ignore_patterns("layer_*"))
    assert_same(weights(mount(*BLOOM, tag.parent)), bloom_state(model))
    refused(*BLOOM, empty, says=[empty])
    refused(*BLOOM, empty / tag.name, says="layer_")


@pytest.mark.parametrize(
    ("position", "key", "value"),
    [
        (1, "position_embeddings.weight", torch.ones(4, 8)),
        (4, "mlp.dense_4h_to_h.bias", None),
        (4, "self_attention.query_key_value.bias", torch.ones(8)),
        (6, "bias", None),
    ],
)
def test_exact_keys_and_shapes_are_required(tmp_path, refused, position, key, value):
    tag = save_pipeline(tmp_path, random_model())
    for rank in range(2):
        edit_file(
            layer_path(tag, position, rank),
            lambda layer: layer.pop(key) if value is None else layer.update({key: value}),
        )
    refused(*BLOOM, *BY_LAYER, tag, says=[key, f"layer_{position:02d}-model_00"])


def test_identical_replicas_survive_eight_ranks(tmp_path, mount):
    model = random_model(hidden=64, layers=1)
    tag = save_pipeline(tmp_path, model, tp=8, num_attention_heads=8)
    assert_same(weights(mount(*BLOOM, tag)), bloom_state(model))


def test_dtype_changes_only_when_asked(tmp_path, mount):
    state = bloom_state(random_model())
    tag = save_pipeline(tmp_path, random_model())
    view = mount(*BLOOM, tag)
    asking = mount(*BLOOM, "--assets", write_config(tmp_path, **SIZES, dtype="float16"), tag)
    for folder, dtype in [
        (view, "bfloat16"),
        (view / "@shard-size:layer", "bfloat16"),
        (view / "@dtype:float32", "float32"),
        (asking, "float16"),
        (asking / "@dtype:float32", "float32"),
    ]:
        shown = {}
        for name in list_tree(folder):
            shown |= load_file(folder / name) if name.endswith(".safetensors") else {}
        assert_same(shown, oracle.average_states([state], dtype=dtype))
        assert {value for key, value in config(folder).items() if key.endswith("dtype")} == {dtype}
