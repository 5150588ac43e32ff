"""Each drop-in, given its original's command line, mounted and exported."""

import json
import os

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import driver
import zarr_stores
from checkpoints import random_states
from compare import assert_same, list_tree
from nemo_archives import SIDE_FILES, WEIGHTS, read_nemo, write_nemo
from oracle import BFLOAT16, average, average_states
from parallel_runs import bloom_state, load_megatron, random_model, reassemble, save_pipeline
from scripts import mounts_below, run_script

STATES = random_states(4)
pytestmark = pytest.mark.unsanitized
both_ways = pytest.mark.parametrize("way", [(), ("--export",)], ids=["mounted", "exported"])


@pytest.fixture
def run(tmp_path):
    """run(command line, *more, status=0), in tmp_path. Whatever it mounts is unmounted."""

    def run_line(line, *more, status=0):
        result = run_script(*line.split(), *more, cwd=tmp_path, status=status)
        assert status or bool(mounts_below(tmp_path)) == ("--export" not in more)
        return result

    yield run_line
    for point in mounts_below(tmp_path):
        driver.detach(point)


def write_nemo_run(folder):
    states = zarr_stores.random_states(3, {"model.weight": (4, 6), "optimizer.state.weight": (4, 6)}, BFLOAT16)
    for step, state in zip((90, 100, 200), states):
        zarr_stores.write_megatron(folder / f"gpt--val_loss=0.{1000 - step}-step={step}-samples=8.0", state, step)
    zarr_stores.write_megatron(folder / "gpt--val_loss=0.800-step=200-samples=8.0-last", states[2], 200)
    return states


@both_ways
def test_nemo_zarr(run, tmp_path, way):
    states = write_nemo_run(tmp_path / "run")
    (first,) = tmp_path.glob("run/*step=90-*")
    for _ in range(2):
        run("avgfs-nemo-zarr --name_prefix gpt --checkpoint_dir run", *way)
        output = tmp_path / "run/gpt-averaged"
        assert_same(zarr_stores.read_array(output / "model.weight"), average([s["model.weight"] for s in states]))
    assert list_tree(output) == list_tree(first)
    assert_same(zarr_stores.read_array(output / "optimizer.state.weight"), states[0]["optimizer.state.weight"])
    assert torch.load(output / "common.pt") == {"iteration": 90}
    assert torch.load(output / "model.linear._extra_state/shard_0_1.pt")["scale"].tolist() == [90, 90]
    wanted = {"shape": [4, 6], "chunks": [2, 6], "dtype": "bfloat16", "compressor": None, "fill_value": None}
    assert wanted.items() <= zarr_stores.metadata_of(output / "model.weight").items()

    run("avgfs-nemo-zarr --name_prefix gpt --checkpoint_dir run --steps 100 200", *way)
    shown = zarr_stores.read_array(tmp_path / "run/gpt-100_200-averaged/model.weight")
    assert_same(shown, average([state["model.weight"] for state in states[1:]]))


def test_nemo_zarr_refusals(run, tmp_path):
    write_nemo_run(tmp_path / "run")
    line = "avgfs-nemo-zarr --name_prefix gpt --checkpoint_dir run"
    assert "-step=10-" in run(line, "--steps", 100, 10, status=1).stderr
    run(line)
    for number, folder in enumerate(tmp_path.glob("run/*8.0")):
        zarr_stores.write_v2(folder / "model.count", np.full(2, number, "int32"), (2,), every_chunk=True)
    assert "model.count" in run(line, status=1).stderr
    assert (tmp_path / "run/gpt-averaged/common.pt").exists(), "a refused run must leave the earlier mount"


@pytest.fixture
def lightning_average(tmp_path):
    (tmp_path / "run").mkdir()
    for number, name in enumerate(["a.ckpt", "step=2.ckpt"]):
        state = STATES[number] | {"batches": torch.tensor(number + 3), "position_ids": torch.arange(3)}
        torch.save({"state_dict": state, "epoch": number}, tmp_path / "run" / name)
    return average_states(STATES[:2]) | {"batches": torch.tensor(7), "position_ids": torch.arange(3)}


@both_ways
def test_nemo_ckpt(run, tmp_path, lightning_average, way):
    line = "avgfs-nemo-ckpt name=asr +checkpoint_dir=run +checkpoint_paths=[a.ckpt,step=2.ckpt]"
    run(line, "+save_ckpt_only=true", *way)
    assert (tmp_path / "asr-averaged.ckpt").is_symlink() == (not way)
    assert_same(dict(torch.load(tmp_path / "asr-averaged.ckpt")), lightning_average)

    assert "+nemo_template" in run(line, *way, status=1).stderr
    write_nemo(tmp_path / "run/asr.nemo", {WEIGHTS: STATES[3]})
    run(line, *way)
    assert_same(read_nemo(tmp_path / "asr-averaged.nemo"), SIDE_FILES | {WEIGHTS: lightning_average})

    write_nemo(tmp_path / "other.nemo", {WEIGHTS: STATES[3]}, side_files={"model_config.yaml": b"a: 1\n"})
    run(line, "+nemo_template=other.nemo", *way)
    assert read_nemo(tmp_path / "asr-averaged.nemo")["model_config.yaml"] == b"a: 1\n"


@pytest.mark.parametrize(
    "words",
    [
        ["""+checkpoint_paths="['run/a.ckpt', 'run/step=2.ckpt']\""""],
        [r"+checkpoint_paths=run/a.ckpt,run/step\=2.ckpt"],
        ["+checkpoint_dir=run", "+checkpoint_paths=[a.ckpt,", "step=2.ckpt]"],
        ["+checkpoint_paths=a.ckpt step=2.ckpt", "+checkpoint_dir=run"],
    ],
)
def test_nemo_ckpt_lists(run, tmp_path, lightning_average, words):
    run("avgfs-nemo-ckpt +save_ckpt_only=True", *words, "name=asr", "--export")
    assert_same(dict(torch.load(tmp_path / "asr-averaged.ckpt")), lightning_average)


YAML = """\
name: "asr"  # of the experiment
rate: 16000
model:
  title: ${name}-small
  width: 8
# a comment at the margin
  labels: &labels ["a", "#", "b"]
  train_ds:
    manifest_filepath: train.json
    sample_rate: ${rate}
    labels: *labels
  decoder:
    width: ${model.width}
    vocabulary: ${model.labels}
    steps:
    - 1
    - 2
trainer:
  devices: 1
"""
FROM_YAML = "avgfs-nemo-ckpt --config-path=conf --config-name=asr +checkpoint_paths=[run/a.ckpt,run/step=2.ckpt]"


def write_yaml(folder, text):
    (folder / "conf").mkdir()
    (folder / "conf/asr.yaml").write_text(text)


@both_ways
def test_nemo_ckpt_with_a_yaml_config(run, tmp_path, lightning_average, way):
    write_yaml(tmp_path, YAML)
    run(FROM_YAML, *way)
    archive = read_nemo(tmp_path / "asr-averaged.nemo")
    config = OmegaConf.create(archive.pop("model_config.yaml").decode())
    assert_same(archive, {WEIGHTS: lightning_average})
    expected = OmegaConf.to_container(OmegaConf.create(YAML).model, resolve=True)
    assert OmegaConf.to_container(config, resolve=True) == expected


@pytest.mark.parametrize(
    "line", ["depth: ???", "depth: ${oc.env:DEPTH}", "depth: ${model.depth}", "tokenizer:\n    dir: pieces"]
)
def test_nemo_ckpt_asks_for_a_template(run, tmp_path, lightning_average, line):
    write_yaml(tmp_path, YAML.replace("  width: 8\n", f"  width: 8\n  {line}\n"))
    assert "+nemo_template" in run(FROM_YAML, status=1).stderr
    assert sorted(os.listdir(tmp_path)) == ["conf", "run"]


def test_nemo_ckpt_takes_every_setting_from_the_config(run, tmp_path, lightning_average):
    text = "\ufeffarch: &a q\nsizes: [{n: 5}]\nshort: *a\nname: ${short}-${sizes[0].n}\nsave_ckpt_only: true\n"
    text += "checkpoint_dir: run\ncheckpoint_paths:\n- a.ckpt\n- step=2.ckpt\n"
    write_yaml(tmp_path, text.replace("\n", "\r\n"))
    line = "avgfs-nemo-ckpt --config-path=conf --config-name=asr"
    run(line, "name=null", "--export", status=2)
    run(line, "--export")
    assert_same(dict(torch.load(tmp_path / "q-5-averaged.ckpt")), lightning_average)


def test_nemo_ckpt_names_the_line_of_a_yaml_error(run, tmp_path, lightning_average):
    write_yaml(tmp_path, "name: a\nmodel: *absent\n")
    assert "line 2" in run(FROM_YAML, status=1).stderr


@pytest.mark.parametrize("name", ["m-{}.pth.tar", "m.ckpt-{}"])
def test_glob_knows_checkpoints_by_content(run, tmp_path, name):
    for step, state in enumerate(STATES):
        torch.save(state, tmp_path / name.format(step), _use_new_zipfile_serialization=step > 1)
    (tmp_path / "m.log").write_text("loss 0.1")
    np.savez(tmp_path / "m.npz", np.ones(2))
    run("avgfs-glob --input m --min 1", "--export")
    assert_same(dict(torch.load(tmp_path / "avgmodel.pt")), average_states(STATES[1:]))
    (tmp_path / name.format(4)).touch()
    assert name.format(4) in run("avgfs-glob --input m", "--export", status=1).stderr


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_glob_drops_keys_that_start_with_model_ema_but_not_that_key(run, tmp_path, is_zip):
    for number in range(2):
        nested = {"net": STATES[number], "model_ema": STATES[number + 2]}
        flat = STATES[number] | {"model_ema.w": torch.ones(1)}
        for name, content in {"nested": nested, "flat": flat}.items():
            torch.save(content, tmp_path / f"{name}{number}.pt", _use_new_zipfile_serialization=is_zip)
    run("avgfs-glob --input nested", "--export")
    assert_same(torch.load(tmp_path / "avgmodel.pt")["model_ema"], average_states(STATES[2:]))
    run("avgfs-glob --input flat", "--export")
    assert_same(dict(torch.load(tmp_path / "avgmodel.pt")), average_states(STATES[:2]))


@both_ways
def test_glob(run, tmp_path, way):
    (tmp_path / "a/b").mkdir(parents=True)
    extra = {"only.here": torch.ones(2)}
    torch.save(STATES[0] | {"model_ema.decay": torch.ones(1), "note": "first"}, tmp_path / "a/m-100.pt")
    torch.save(STATES[1] | extra | {"note": "second"}, tmp_path / "a/m-900.pt")
    save_file(STATES[2], tmp_path / "a/m-1000.safetensors")
    torch.save(STATES[3], tmp_path / "a/b/final.pt")
    (tmp_path / "a/m-100.yaml").touch()

    assert "absent*" in run("avgfs-glob --input a/m absent", *way, status=1).stderr
    run("avgfs-glob --input a/m", *way)
    expected = average_states(STATES[:3]) | extra | {"note": "first"}
    assert_same(dict(torch.load(tmp_path / "avgmodel.pt")), expected)
    for _ in range(2):
        result = run("avgfs-glob --input **/ --suffix .pt --min 500 --max 1000 --output avgmodel.pt", *way)
        assert "warning" not in result.stderr
        expected = average_states([STATES[1], STATES[3]]) | extra
        assert_same(
            {key: value for key, value in torch.load(tmp_path / "avgmodel.pt").items() if key != "note"}, expected
        )
    run("avgfs-glob --input a/m --suffix *00.pt --max 100 --output out/avg.safetensors", *way)
    assert_same(load_file(tmp_path / "out/avg.safetensors"), STATES[0])
    run("avgfs-glob --input a/m-1000 --output avg.model", *way)
    assert_same(dict(torch.load(tmp_path / "avg.model")), STATES[2])


def test_glob_averages_nested_state_dicts_and_modules(run, tmp_path):
    layers = [torch.nn.Linear(2, 3) for _ in range(2)]
    for number, layer in enumerate(layers):
        torch.save({"state_dict": STATES[number] | {"model_ema.w": torch.ones(1)}}, tmp_path / f"nested{number}.ckpt")
        torch.save({"layer": layer}, tmp_path / f"module{number}.pt")
    run("avgfs-glob --input nested")
    assert_same(torch.load(tmp_path / "avgmodel.pt"), {"state_dict": average_states(STATES[:2])})
    run("avgfs-glob --input module")
    shown = torch.load(tmp_path / "avgmodel.pt", weights_only=False)["layer"]
    assert_same(dict(shown.state_dict()), average_states([layer.state_dict() for layer in layers]))


@both_ways
def test_glob_loses_no_file(run, tmp_path, way):
    assert "no file" in run("avgfs-glob --input m", *way, status=1).stderr
    torch.save(STATES[0], tmp_path / "m.pt")
    for name in ("mine.pt", "mine.model"):
        (tmp_path / name).write_text("precious")
        assert "exists" in run("avgfs-glob --input m.pt --output", name, *way, status=1).stderr
        assert (tmp_path / name).read_text() == "precious"


def test_an_export_takes_the_place_of_a_link(run, tmp_path):
    torch.save(STATES[0], tmp_path / "m.pt")
    run("avgfs-glob --input m")
    run("avgfs-glob --input m", "--export")
    assert sorted(os.listdir(tmp_path)) == ["avgmodel.pt", "avgmodel.pt.recipe.json", "m.pt"]


@pytest.fixture
def latest_model(tmp_path):
    models = [random_model(seed) for seed in range(3)]
    for step, model in zip((90, 100, 110), models):
        save_pipeline(tmp_path / "run", model, step=step, tp=4)
    (tmp_path / "run/latest").write_text("global_step100")
    return models[1]


@both_ways
def test_deepspeed_to_megatron(run, tmp_path, latest_model, way):
    line, output = "avgfs-deepspeed-to-megatron --output_folder out --input_folder", tmp_path / "out"
    run(line, "run/global_step100", *way)
    assert list_tree(output) == ["iter_0000100/mp_rank_00/model_optim_rng.pt", "latest_checkpointed_iteration.txt"]
    assert load_megatron(output)[0][0]["args"].consumed_train_samples == 800
    run(line, "run", "--target_tp", 2, "--target_pp", 2, "--for_release", *way)
    stages = load_megatron(output, tp=2, pp=2)
    assert_same(reassemble(stages), latest_model)
    assert (stages[0][0]["iteration"], stages[0][0]["args"].consumed_train_samples) == (100, 0)


@both_ways
def test_bloom(run, tmp_path, latest_model, way):
    line, output = "avgfs-bloom --bloom_checkpoint_path run --pytorch_dump_folder_path out", tmp_path / "out"
    run(line, *way)
    assert list_tree(output) == ["config.json", "pytorch_model.bin"]
    assert_same(dict(torch.load(output / "pytorch_model.bin")), bloom_state(latest_model))

    sizes = {"model_type": "bloom", "vocab_size": 16, "n_embed": 8, "n_layer": 2, "n_head": 4, "bos_token_id": 7}
    (tmp_path / "tiny.json").write_text(json.dumps(sizes))
    run(line, "--bloom_config_file", "tiny.json", "--shard_model", "--pretraining_tp", 4, *way)
    shards = [f"pytorch_model_{number:05}-of-00004.bin" for number in range(1, 5)]
    assert list_tree(output) == ["config.json", "pytorch_model.bin.index.json", *shards]
    model = AutoModelForCausalLM.from_pretrained(output, dtype=torch.bfloat16)
    assert model.config.bos_token_id == 7
    assert_same(dict(model.transformer.state_dict()), bloom_state(latest_model))
    run(line, "--pretraining_tp", 2, *way, status=1)


@pytest.mark.parametrize("name", ["params.json", "bloom.cfg", "tokenizer-sized"])
def test_bloom_takes_a_config_of_any_name(run, tmp_path, latest_model, name):
    line = "avgfs-bloom --bloom_checkpoint_path run --pytorch_dump_folder_path out --bloom_config_file"
    (tmp_path / name).write_text("n_head: 4")
    assert name in run(line, name, "--export", status=1).stderr
    (tmp_path / name).write_text(json.dumps({"n_head": 4, "layer_norm_epsilon": 0.25}))
    run(line, name, "--export")
    assert list_tree(tmp_path / "out") == ["config.json", "pytorch_model.bin"]
    assert json.loads((tmp_path / "out/config.json").read_text())["layer_norm_epsilon"] == 0.25
