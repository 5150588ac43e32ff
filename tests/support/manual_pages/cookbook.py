from pathlib import Path

import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

from checkpoints import load, write_files
from compare import assert_same
from hf_models import TOKENS, tiny_model
from lightning_runs import Regressor, fit
from manual_inputs import run_average
from nemo_archives import WEIGHTS, read_nemo, write_nemo
from oracle import average_states

LIGHTNING = Path("lightning_logs/version_0/checkpoints")


def lightning_states():
    return [torch.load(path, weights_only=False)["state_dict"] for path in sorted(LIGHTNING.glob("epoch*"))]


def convolutional(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Conv1d(2, 3, 1), torch.nn.BatchNorm1d(3))


def prepare_library(names):
    evaluated = names["evaluated"] = []

    def evaluate(model):
        evaluated.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        return model(TOKENS, labels=TOKENS).loss.item()

    settings = {"max_steps": 3, "save_steps": 1, "use_cpu": True, "report_to": [], "learning_rate": 0.01}
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(
        tiny_model(0), transformers.TrainingArguments("live", **settings), train_dataset=rows
    )
    write_files(Path("cnn-checkpoints"), [convolutional(seed).state_dict() for seed in range(3)])
    names.update(evaluate=evaluate, trainer=trainer, network=convolutional(9), train_loader=[torch.randn(4, 2, 5)])


def check_library(names):
    *swept, during_training = names["evaluated"]
    losses = list(names["losses"].values())
    assert len(set(losses)) == 3
    assert_same(load("best"), swept[losses.index(min(losses))])
    saves = [load(f"live/checkpoint-{step}") for step in (1, 2, 3)]
    assert_same(during_training, average_states(saves))
    assert_same(names["trainer"].model.state_dict(), saves[-1])
    swa, mean = torch.load("swa.pt"), average_states([convolutional(seed).state_dict() for seed in range(3)])
    outputs = torch.conv1d(names["train_loader"][0], mean["0.weight"], mean["0.bias"])
    torch.testing.assert_close(swa["1.running_mean"], outputs.mean((0, 2)))


def prepare(names):
    prepare_library(names)
    fit(3, [ModelCheckpoint(LIGHTNING, save_top_k=-1, save_last=True)])
    for name, state in zip(["first.nemo", "second.nemo"], lightning_states()):
        write_nemo(Path(name), {WEIGHTS: state})
    names["MyModule"] = Regressor


def check(names):
    check_library(names)
    states = lightning_states()
    assert_same(names["wide"].state_dict(), run_average(last=2))
    assert_same(load("final"), run_average(last=3))
    assert_same(dict(names["model"].state_dict()), average_states(states[-2:]))
    assert_same(names["weights"], average_states(states[-2:]))
    assert_same(dict(read_nemo(Path("model-averaged.nemo"))[WEIGHTS]), average_states(states))
