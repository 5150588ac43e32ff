"""Settings and vocabularies that give weights their meaning: refused where they differ, and soups go through."""

import argparse
import json
import shlex

import pytest
import torch
import transformers
import yaml
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file

import driver
from compare import assert_same
from oracle import average_states
from parallel_runs import edit_file, save_zero

STATES = [
    {"embed_tokens.weight": torch.full((3, 2), value), "norm.weight": torch.full((2,), value)} for value in (1.0, 3.0)
]
ABC, BAC = ["a", "b", "c"], ["b", "a", "c"]
OLD, NEW = {"transformers_version": "4.30.0"}, {"transformers_version": "5.0.0"}
INSIDE, METADATA = "inside", "metadata"


def numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def write_source(path, state, place, content):
    if place == INSIDE:
        torch.save({"state_dict": state, **content}, path)
    elif place == METADATA:
        save_file(state, path, metadata=content)
    else:
        path.mkdir()
        save_file(state, path / "model.safetensors")
        for name, value in (content if place is None else {place: content}).items():
            (path / name).parent.mkdir(exist_ok=True)
            if name.endswith(".pt"):
                torch.save(value, path / name)
                continue
            dump = str if isinstance(value, str) else yaml.safe_dump if name.endswith("ml") else json.dumps
            (path / name).write_text(dump(value), newline="")
    return path


@pytest.fixture
def sources(tmp_path):
    """sources(place, first, second): a side file's name, INSIDE, METADATA, or None for a dict of files."""
    return lambda place, *contents: [
        write_source(tmp_path / name, state, place, content) for name, state, content in zip("ab", STATES, contents)
    ]


def held(key, make=dict, **values):
    return {key: make(**values)}


def omega(**values):
    return OmegaConf.create(values)


MODULES = [{"idx": 0, "type": "sentence_transformers.models.Pooling"}]
DIFFERENT = {
    "unknown key": ("config.json", {"router_cap": 1}, {"router_cap": 2}, "router_cap"),
    "null or a value": ("config.json", {"window": None} | OLD, {"window": {"n": 8}} | NEW, "window"),
    "nested": ("config.json", held("text_config", hidden_act="gelu"), held("text_config", hidden_act="relu"), "relu"),
    "two spellings": ("config.json", {"rope_theta": 1e4}, held("rope_parameters", rope_theta=5e5), "500000"),
    "only one states it": ("config.json", OLD, held("rope_scaling", type="yarn", factor=4) | NEW, "yarn"),
    "only one, one version": ("config.json", NEW, {"sliding_window": 8} | NEW, "sliding_window"),
    "labels": ("config.json", {"id2label": dict(enumerate(ABC))}, {"id2label": dict(enumerate(BAC))}, "id2label"),
    "end tokens": ("generation_config.json", {"eos_token_id": 1}, {"eos_token_id": [1, 106]}, "106"),
    "no generation config": (
        None,
        {"config.json": {"eos_token_id": 1}},
        {"config.json": {"eos_token_id": 1}, "generation_config.json": {"eos_token_id": [1, 106]}},
        "106",
    ),
    "token with flags": ("special_tokens_map.json", held("eos_token", content="</s>"), {"eos_token": "<end>"}, "<end>"),
    "scheduler": ("scheduler/scheduler_config.json", {}, {"prediction_type": "v_prediction"}, "v_prediction"),
    "preprocessor": ("preprocessor_config.json", {"image_mean": [0.5] * 3}, {"image_mean": [0.4] * 3}, "image_mean"),
    "pooling": ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, {"pooling_mode": "mean"}, "pooling_mode"),
    "a further module": ("modules.json", MODULES, [*MODULES, {"idx": 1, "type": "Normalize"}], "2 items"),
    "NeMo": ("model_config.yaml", held("encoder", xscaling=True), held("encoder", xscaling=False), "xscaling"),
    "ESPnet": ("config.yaml", held("frontend_conf", fs="16k"), held("frontend_conf", fs=8000), "16000"),
    "any YAML": ("asr.yml", "\ufeffr: &r 8000\r\ndata: {sample_rate: *r}\r\n", "data:\n  sr: 16000\n", "8000"),
    "Megatron-core": ("common.pt", held("args", rotary_base=10), held("args", rotary_base=20), "rotary_base"),
    "Lightning": (INSIDE, held("hyper_parameters", n_heads=2), held("hyper_parameters", n_heads=4), "n_heads"),
    "Namespace": (INSIDE, held("args", argparse.Namespace, sr=8000), held("cfg", sample_rate=16000), "8000"),
    "OmegaConf": (INSIDE, held("cfg", omega, audio={"n_fft": 256}), held("cfg", omega, audio={"n_fft": 512}), "n_fft"),
    "a module": (INSIDE, held("opt", activation=torch.nn.GELU()), held("opt", activation=torch.nn.ReLU()), "GELU"),
    "classes": (INSIDE, {"class_to_idx": numbered(ABC)}, {"class_to_idx": numbered(BAC)}, "class_to_idx"),
    "a named activation": (
        INSIDE,
        held("cfg", activation={"name": "a"}),
        held("cfg", activation={"name": "b"}),
        "name",
    ),
    "metadata": (METADATA, {"modelspec.prediction_type": "v"}, {"modelspec.prediction_type": "epsilon"}, "epsilon"),
    "a config as text": (METADATA, {"config": '{"n_fft": 256}'}, {"config": '{"n_fft": 512}'}, "n_fft"),
}


def follow_advice(message):
    return driver.run(*shlex.split(message.splitlines()[-1])[1:])


@pytest.mark.parametrize("case", DIFFERENT)
def test_settings_that_differ_are_refused_until_a_template_is_named(sources, case):
    *contents, words = DIFFERENT[case]
    message = driver.run("plan", *sources(*contents), status=1).stderr
    assert words in message and message.rstrip().count("--template 1") == 1
    assert "warning" not in follow_advice(message).stderr


SOUP = [
    {"lr": rate, "seed": seed, "dropout": rate, "batch_size": 8 + seed, "output_dir": f"runs/{seed}"}
    for seed, rate in enumerate((0.1, 0.2))
]
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
ALIKE = {
    "a trainer's keys": ("config.json", SOUP[0], SOUP[1]),
    "a key of a later version": ("config.json", OLD, {"rope_theta": 1e4, "hidden_act": "silu", "new": 3} | NEW),
    "rope": (
        "config.json",
        {"rope_theta": 5e5, "rope_scaling": None},
        held("rope_parameters", rope_theta=500000, rope_type="default"),
    ),
    "nested defaults": (
        "config.json",
        held("text_config", rope_scaling={"type": "linear", "factor": 8}) | OLD,
        held("text_config", rope_parameters=GEMMA_ROPE) | NEW,
    ),
    "moved": ("config.json", {"rope_theta": 1e6}, held("text_config", rope_theta=1e6)),
    "an unused window": (
        "config.json",
        {"sliding_window": 8, "use_sliding_window": False},
        {"sliding_window": None, "use_sliding_window": False},
    ),
    "a new head": ("config.json", {"id2label": {0: "LABEL_0"}}, {"id2label": dict(enumerate(ABC)), "pad_token_id": 2}),
    "float32": ("config.json", {"rms_norm_eps": 1e-5}, {"rms_norm_eps": 9.999999747378752e-06}),
    "sampling": ("generation_config.json", {"eos_token_id": [2, 1], "top_k": 5}, {"eos_token_id": [1, 2], "top_k": 9}),
    "no generation config": (
        None,
        {"config.json": {"n_head": 2}},
        {"config.json": {"n_head": 2}, "generation_config.json": {"top_k": 5}},
    ),
    "a list of one": ("generation_config.json", {"eos_token_id": [7]}, {"eos_token_id": 7}),
    "a sampler": ("scheduler_config.json", {"_class_name": "PNDM"}, {"_class_name": "E", "prediction_type": "epsilon"}),
    "a square": ("preprocessor_config.json", {"size": 224}, held("size", height=224, width=224)),
    "a moved class": ("modules.json", MODULES, [{"idx": 0, "type": "sentence_transformers.modules.Pooling"}]),
    "NeMo": (
        "model_config.yaml",
        {"optim": {"name": "adam"}, "train_ds": {"max_duration": 9}, "tokenizer": {"model": "nemo:1_t.model"}},
        {"optim": {"name": "sgd"}, "train_ds": {"max_duration": 20}, "tokenizer": {"model": "nemo:2_t.model"}},
    ),
    "ESPnet": ("config.yaml", {"encoder_conf": SOUP[0], "fold": 1}, {"encoder_conf": SOUP[1], "fold": 2}),
    "scores": ("stats.json", {"mean": 0.1, "accuracy": 0.5}, {"mean": 0.2, "accuracy": 0.6}),
    "hyper-parameters": (
        INSIDE,
        held("hyper_parameters", omega, **SOUP[0], alpha=1, sample_rate=0.01, report=["x", "y"]),
        held("hyper_parameters", omega, **SOUP[1], alpha=2, sample_rate=0.02, report=["y", "x"]),
    ),
    "a bare state dict": (INSIDE, {}, held("hyper_parameters", sample_rate=8000)),
    "frequencies": (
        INSIDE,
        held("vocab", itos=ABC, freqs={"a": 1, "b": 2}),
        held("vocab", itos=ABC, freqs={"a": 2, "b": 1}),
    ),
    "fairseq's counts": ("dict.txt", "a 5\nb 4\n", "a 9\nb 7\n"),
    "line ends": ("vocab.txt", "\ufeffa\r\nb\r\n\r\n", "a\nb\n"),
    "a header": ("merges.txt", "#version: 0.2 - Trained\na b\n", "#version: 0.2\na b\n"),
    "an added token": ("vocab.json", numbered("ab"), numbered(ABC)),
    "a named placeholder": ("vocab.txt", "a\n[unused0]\n", "a\n<tool>\n"),
}


@pytest.mark.parametrize("case", ALIKE)
def test_what_means_the_same_goes_through_without_a_word(sources, tmp_path, case):
    assert driver.run("export", "-q", *sources(*ALIKE[case]), tmp_path / "out").stderr == ""


def test_a_config_that_transformers_saves_again_is_the_same(sources, tmp_path):
    old = OLD | {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}
    again = transformers.LlamaConfig.from_dict(json.loads(json.dumps(old)), attention_dropout=0.1).to_json_string()
    assert driver.run("export", "-q", *sources("config.json", old, again), tmp_path / "out").stderr == ""


def fast_tokenizer(tokens, added=()):
    added = [{"id": len(tokens) + number, "content": token} for number, token in enumerate(added)]
    return {"added_tokens": added, "model": {"vocab": [[token, -1.0] for token in tokens]}}


SCRAMBLED = {
    "a list": (INSIDE, held("vocab", src=ABC), held("vocab", src=BAC)),
    "an object": (INSIDE, held("vocab", argparse.Namespace, stoi=numbered(ABC)), held("vocab", stoi=numbered(BAC))),
    "a list of any name": (INSIDE, {"glyphs": ABC}, {"glyphs": BAC}),
    "a map of any name": (INSIDE, held("args", ix=dict(enumerate(ABC))), held("args", ix=dict(enumerate(BAC)))),
    "a file of any name": ("glyphs.json", numbered(ABC), numbered(BAC)),
    "ESPnet": ("config.yaml", {"token_list": ABC}, {"token_list": ["a", "b", "no"]}),
    "icefall": ("tokens.txt", "a 0\nb 1\n", "b 0\na 1\n"),
    "slow and fast": (None, {"vocab.json": numbered(ABC)}, {"tokenizer.json": fast_tokenizer(BAC)}),
    "added tokens": ("tokenizer.json", fast_tokenizer("ab", ["<pad>"]), fast_tokenizer("ab", ["<tool>"])),
    "SentencePiece": ("spiece.model", "one", "another"),
}


@pytest.mark.parametrize("case", SCRAMBLED)
def test_vocabularies_in_another_order_are_refused_until_their_rows_are_kept(sources, tmp_path, case):
    out = tmp_path / "out.safetensors"
    template = [] if "any name" in case else ["--template", 1]
    message = driver.run("export", *template, *sources(*SCRAMBLED[case]), out, status=1).stderr
    assert "vocabularies differ" in message
    follow_advice(message)
    assert_same(load_file(out), average_states(STATES) | {"embed_tokens.weight": STATES[1]["embed_tokens.weight"]})


def test_the_advice_names_the_source_that_weighs_most(sources, tmp_path):
    folders = sources("tokenizer_config.json", {"eos_token": "<turn>"}, {"eos_token": "<eos>"})
    follow_advice(driver.run("export", "--weights", "9,1", *folders, tmp_path / "out", status=1).stderr)
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text()) == {"eos_token": "<turn>"}


def test_assets_and_a_weight_of_0_settle_settings(sources):
    folders = sources("config.json", {"rope_theta": 1}, {"rope_theta": 2})
    driver.run("plan", "--assets", folders[0] / "config.json", *folders)
    driver.run("plan", "--weights", "0,1", *folders)
    driver.run("plan", "--weights", "1,0", *folders, status=1)


def test_a_model_config_that_cannot_be_read_is_refused_with_the_place(sources):
    folders = sources("model_config.yaml", "a: 1\n", "a: 1\nb: c: d\n")
    message = driver.run("plan", *folders, status=1).stderr
    assert "b/model_config.yaml" in message and "line 2" in message
    driver.run("plan", "--template", 0, *folders)


def test_the_settings_of_zero_saves_are_compared(tmp_path):
    tags = [save_zero(tmp_path, [state], stage=2, step=step) for step, state in enumerate(STATES, 1)]
    for tag, rate in zip(tags, (8000, 16000)):
        edit_file(tag / "mp_rank_00_model_states.pt", lambda state, rate=rate: state.update(held("args", sr=rate)))
    assert "args.sr" in driver.run("plan", *tags, status=1).stderr
