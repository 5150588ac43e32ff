"""transformers, its Trainer and PEFT on both sides of a mount."""

import json
import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from checkpoints import load, write_json
from compare import assert_same, list_tree
from hf_models import TOKENS, from_pretrained, save_all, tiny_model
from oracle import average_states

TRAINING_STATE = {"optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin", "trainer_state.json"}


def train(model, examples, folder, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=6, save_steps=2, per_device_train_batch_size=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in examples]
    transformers.Trainer(model, arguments, train_dataset=dataset, **options).train()
    return [folder / f"checkpoint-{step}" for step in (2, 4, 6)]


def assert_loads_as_the_average(view, folders, tokens):
    expected = average_states([from_pretrained(folder).state_dict() for folder in folders])
    reference, model = from_pretrained(folders[-1]), from_pretrained(view)
    with torch.no_grad():
        newest = reference(tokens).logits
        reference.load_state_dict(expected)
        assert_same(model.state_dict(), expected)
        assert_same(model(tokens).logits, reference(tokens).logits)
        assert not torch.equal(model(tokens).logits, newest)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_from_pretrained_on_differently_sharded_sources(tmp_path, mount, dtype):
    models = [tiny_model(seed, dtype) for seed in range(3)]
    for step, (model, size) in enumerate(zip(models, ["1GB", "70KB", "150KB"]), 1):
        model.save_pretrained(tmp_path / f"checkpoint-{step}", max_shard_size=size)
    view = mount("--cache", "128K", "--threads", 8, tmp_path)
    assert len(list(view.path.glob("*.safetensors"))) > 1
    assert_same(from_pretrained(view).state_dict(), average_states([model.state_dict() for model in models]))


def test_from_pretrained_keeps_the_chosen_dtype_and_shards(tmp_path, mount):
    models = [tiny_model(seed, torch.bfloat16) for seed in range(3)]
    view = mount("--dtype", "float32", "--shard-size", "layer", *save_all(tmp_path, models))
    expected = average_states([model.state_dict() for model in models], dtype="float32")
    assert_same(from_pretrained(view).state_dict(), expected)


def test_tied_embeddings_stay_tied(tmp_path, mount):
    models = [tiny_model(seed, tied=True) for seed in range(2)]
    model = from_pretrained(mount(*save_all(tmp_path, models)))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model.state_dict(), average_states([model.state_dict() for model in models]))


def test_an_omitted_head_is_the_embedding_only_if_the_config_ties_them(tmp_path, mount, refused):
    models = [tiny_model(0, tied=True), tiny_model(1)]
    folders = save_all(tmp_path, models)
    assert "lm_head.weight" not in load(folders[0])
    assert_same(from_pretrained(mount(*folders)).state_dict(), average_states([m.state_dict() for m in models]))
    config = json.loads((folders[0] / "config.json").read_text())
    write_json(folders[0] / "config.json", config | {"tie_word_embeddings": False})
    refused(*folders, says=["lm_head.weight", folders[0].name])


@pytest.fixture(scope="module")
def trainer_run(tmp_path_factory):
    return train(tiny_model(0), TOKENS, tmp_path_factory.mktemp("trainer"))


def test_a_trainer_run_loads_as_its_average(trainer_run, mount):
    view = mount(trainer_run[0].parent)
    assert view.steps() == [2, 4, 6]
    assert_loads_as_the_average(view, trainer_run, TOKENS)


def test_training_state_is_hidden_unless_kept(trainer_run, tmp_path, mount):
    run = shutil.copytree(trainer_run[0].parent, tmp_path / "run")
    newest = run / "checkpoint-6"
    others = {"scaler.pt", "rng_state_1.pth", "optimizer.bin"}
    for name in others:
        torch.save({"scale": torch.ones(1)}, newest / name)
    assert TRAINING_STATE <= set(list_tree(newest))
    for options in ([], ["--train-state", "hide"]):
        assert list_tree(mount(*options, run)) == ["config.json", "generation_config.json", "model.safetensors"]
    view = mount("--train-state", "keep", run)
    assert list_tree(view) == list_tree(newest)
    for name in TRAINING_STATE | others:
        assert (view / name).read_bytes() == (newest / name).read_bytes()


@pytest.mark.opt_in
@pytest.mark.timeout(900)
def test_a_fine_tuned_distilgpt2(tmp_path, mount):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    texts = [f"Checkpoint {n} of the run was averaged with the ones before it." for n in range(8)]
    tokens = tokenizer(texts, return_tensors="pt").input_ids
    folders = train(model, tokens, tmp_path, processing_class=tokenizer)
    view = mount(tmp_path, lifetime=900)
    assert transformers.AutoTokenizer.from_pretrained(str(view))(texts).input_ids == tokens.tolist()
    assert_loads_as_the_average(view, folders, tokens)
