"""The run folders of one trainer after another, with the names and keys that its own source writes."""

import glob
import os
import shutil

import pytest
import torch

from run_folders import OPTIMISER, advised, average, marked, marks, put, refusal, selected


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_espnet():
    for epoch in (9, 10, 11):
        put(f"exp/{epoch}epoch.pth", marked(epoch))
    put("exp/checkpoint.pth", {"model": marked(11), "reporter": {"epoch": 11}, "optimizers": [OPTIMISER]})
    for name in ("valid.acc.ave_3best.pth", "valid.acc.ave_3best.till10epoch.pth"):
        put(f"exp/{name}", marked(99))
    for link, target in {
        "valid.acc.ave": "valid.acc.ave_3best",
        "valid.acc.best": "9epoch",
        "latest": "11epoch",
    }.items():
        os.symlink(f"{target}.pth", f"exp/{link}.pth")
    assert selected("exp") == selected("exp/*.pth") == ([9, 10, 11], [9, 10, 11])
    assert average("--last=2", "exp") == 10.5
    assert advised(refusal(*sorted(f"exp/{name}" for name in os.listdir("exp")))) == [[9, 10, 11]]


def test_wenet():
    for name, mark in {"init": 50, "epoch_0": 0, "epoch_1": 1, "epoch_2": 2, "avg_30": 99}.items():
        put(f"exp/{name}.pt", marked(mark))
        put(f"exp/{name}.yaml", "step: 1\n")
    os.symlink("epoch_2.pt", "exp/final.pt")
    assert marks("exp") == marks("exp/*") == [0, 1, 2]
    for step in (500, 1000):
        put(f"exp/step_{step}.pt", marked(step))
    assert advised(refusal("exp", says="two series")) == [[0, 1, 2], [500, 1000]]


def test_funasr():
    def save(name, total, epoch, step=None):
        state = {"state_dict": marked(total), "epoch": epoch, "step": step, "total_step": total, "step_in_epoch": step}
        return put(f"exp/model.{name}", state)

    for epoch in (1, 2, 10):
        shutil.copy(save(f"pt.ep{epoch}", 3000 * epoch, epoch), "exp/model.pt")
    shutil.copy("exp/model.pt.ep2", "exp/model.pt.best")
    put("exp/model.pt.avg3", {"state_dict": marked(99)})
    assert selected("exp") == ([3000, 6000, 30000], [1, 2, 10])
    for step in (500, 2000):
        save(f"pt.ep2.{step}", 6000 + step, 2, step)
    assert marks("--last=3", "exp") == [6500, 8000, 30000]


def test_icefall():
    for name, batch in {
        "epoch-1": 100,
        "epoch-2": 200,
        "epoch-3": 300,
        "checkpoint-150": 150,
        "checkpoint-250": 250,
    }.items():
        put(f"exp/{name}.pt", {"model": marked(batch), "optimizer": OPTIMISER, "batch_idx_train": batch})
    shutil.copy("exp/epoch-2.pt", "exp/best-valid-loss.pt")
    put("exp/bad-model-0.pt", {"model": marked(99), "batch_idx_train": 310})
    for name in ("pretrained", "epoch-3-avg-2"):
        put(f"exp/{name}.pt", {"model": marked(99)})
    assert selected("exp") == ([100, 150, 200, 250, 300],) * 2
    assert selected("exp/epoch-*") == ([100, 200, 300], [1, 2, 3])
    assert marks("--last=2", "exp/checkpoint-150.pt", "exp/checkpoint-250.pt", "exp/epoch-1.pt", "exp/epoch-3.pt") == [
        250,
        300,
    ]


def test_fairseq():
    for name, updates in {"1": 100, "2": 200, "3": 300, "_2_150": 150, "_2_200": 200}.items():
        put(f"exp/checkpoint{name}.pt", {"model": marked(updates), "optimizer_history": [{"num_updates": updates}]})
    for name, original in {"_last": "3", "_best": "2", ".best_bleu_27.1230": "1"}.items():
        shutil.copy(f"exp/checkpoint{original}.pt", f"exp/checkpoint{name}.pt")
    shutil.copy("exp/checkpoint3.pt", "exp/checkpoint4.pt.tmp")
    assert selected("exp") == ([100, 150, 200, 300],) * 2
    assert marks(*sorted(glob.glob("exp/*.pt"))) == [100, 150, 200, 300]


def test_mmengine():
    for name, epoch in {
        "epoch_8": 8,
        "epoch_9": 9,
        "epoch_9-5f3a9c1e": 9,
        "best_acc_top1_epoch_3": 3,
        "best_f1_epoch_8": 8,
    }.items():
        put(f"work/{name}.pth", {"state_dict": marked(epoch), "meta": {"epoch": epoch, "iter": 50 * epoch}})
    put("work/last_checkpoint", "work/epoch_9.pth")
    put("work/20240301_090000/vis_data/scalars.json", {})
    assert selected("work") == ([3, 8, 9],) * 2


def test_composer():
    for epoch, batch in ((0, 500), (0, 1000), (1, 1500)):
        put(f"run/ep{epoch}-ba{batch}-rank0.pt", {"state": {"model": marked(batch), "timestamp": {"batch": batch}}})
    os.symlink("ep1-ba1500-rank0.pt", "run/latest-rank0.pt")
    assert selected("run") == ([500, 1000, 1500],) * 2
    put("run/ep1-ba1500-rank1.pt", {"state": {"model": marked(7)}})
    refusal("run", says=["ranks of one save", "rank1"])


def test_speechbrain():
    folders = [f"save/CKPT+2024-03-{date}" for date in ("01+09-00-00+00", "01+09-00-00+01", "02+01-02-03+00")]
    for mark, folder in enumerate(folders):
        put(f"{folder}/model.ckpt", marked(mark))
        put(f"{folder}/optimizer.ckpt", OPTIMISER)
        put(f"{folder}/counter.ckpt", str(mark))
        put(f"{folder}/CKPT.yaml", "end-of-epoch: true\n")
    assert selected("save") == ([0, 1, 2], [None] * 3)
    assert marks(folders[0]) == [0]
    os.truncate(f"{folders[1]}/model.ckpt", 100)
    assert advised(refusal("--last=2", "save")) == [[0, 2]]


def test_lerobot():
    for step in ("090000", "100000", "1000000"):
        put(f"run/checkpoints/{step}/pretrained_model/model.safetensors", marked(int(step)))
        put(
            f"run/checkpoints/{step}/pretrained_model/policy_preprocessor_step_3_normalizer.safetensors",
            {"m": torch.ones(1)},
        )
        put(f"run/checkpoints/{step}/training_state/optimizer_state.safetensors", {"state/0/exp_avg": torch.ones(2)})
    os.symlink("1000000", "run/checkpoints/last")
    for source in ("run", "run/checkpoints", "run/checkpoints/*", "run/checkpoints/*/pretrained_model"):
        assert selected(source) == ([90000, 100000, 1000000],) * 2
    assert marks("run/checkpoints/last/pretrained_model") == [1000000]


def test_timm():
    for name, epoch in {
        "checkpoint-3": 3,
        "checkpoint-10": 10,
        "last": 12,
        "recovery-13-50": 13,
        "recovery-13-99": 13,
        "tmp": 13,
    }.items():
        put(f"run/{name}.pth.tar", {"state_dict": marked(epoch), "epoch": epoch, "optimizer": OPTIMISER})
    os.link("run/checkpoint-3.pth.tar", "run/model_best.pth.tar")
    assert selected("run") == ([3, 10, 12],) * 2


def lightning(name, step, mark=None):
    return put(f"run/checkpoints/{name}.ckpt", {"state_dict": marked(mark or step), "global_step": step})


def test_lightning():
    for epoch in (0, 1, 2):
        shutil.copy(lightning(f"epoch={epoch}-avg_loss=0.{9 - epoch}", 10 * epoch + 10), "run/checkpoints/last.ckpt")
    lightning("hpc_ckpt_7", 35)
    assert selected("run") == ([10, 20, 30], [0, 1, 2])
    assert selected("--skip=epoch=2*", "run") == ([10, 20], [0, 1])
    lightning("last", 25)
    assert selected("run") == ([10, 20, 25, 30],) * 2
    lightning("last-v1", 5)
    refusal("run", says="two runs")


def test_two_lightning_runs():
    for step in (10, 20):
        lightning(f"epoch=0-step={step}", step)
        lightning(f"epoch=0-step={step}-v1", step, -step)
    assert sorted(advised(refusal("run", says="-v1"))) == [[-10, -20], [10, 20]]
    refusal(*(entry.path for entry in os.scandir("run/checkpoints")), says="two runs")


def test_lightning_with_one_name_for_its_best():
    for name, step in {"model": 30, "model-v1": 10, "model-v2": 20}.items():
        lightning(name, step)
    assert marks("run") == [10, 20, 30]


def test_accelerate():
    for number in (0, 1, 10):
        put(f"project/checkpoints/checkpoint_{number}/model.safetensors", marked(number))
        put(f"project/checkpoints/checkpoint_{number}/optimizer.bin", OPTIMISER)
    assert marks("project") == [0, 1, 10]


def test_kohya():
    for name, epoch in {"style-000001": 1, "style-000002": 2, "style": 3}.items():
        put(f"out/{name}.safetensors", marked(epoch), {"ss_steps": str(40 * epoch), "ss_epoch": str(epoch)})
        put(f"out/{name}-state/model.safetensors", marked(epoch))
    assert marks("out") == [1, 2, 3]


def test_basicsr():
    for name, step in {"5000": 5000, "10000": 10000, "latest": 10000}.items():
        put(f"models/net_g_{name}.pth", {"params": marked(step)})
    assert marks("models") == [5000, 10000]
    for step in (5000, 10000):
        put(f"models/net_d_{step}.pth", {"params": marked(-step)})
    assert advised(refusal("models", says="two series")) == [[-5000, -10000], [5000, 10000]]


def test_detectron2():
    for name, iteration in {"0004999": 4999, "0009999": 9999, "final": 9999}.items():
        put(f"output/model_{name}.pth", {"model": marked(iteration), "iteration": iteration})
    put("output/last_checkpoint", "model_final.pth")
    assert marks("output") == [4999, 9999]
    put("output/model_final.pth", {"model": marked(11999), "iteration": 11999})
    assert selected("output") == ([4999, 9999, 11999],) * 2


def test_coqui():
    for name, step in {"checkpoint_100": 100, "checkpoint_200": 200, "best_model_150": 150, "best_model": 150}.items():
        put(f"run/{name}.pth", {"model": marked(step), "step": step, "epoch": 1})
    put("run/config.json", {})
    put("run/speakers.pth", {"alice": 0})
    assert selected("run") == ([100, 150, 200],) * 2


def test_torchtune():
    for epoch in (0, 1):
        put(f"out/epoch_{epoch}/model-00001-of-00001.safetensors", marked(epoch))
        put(
            f"out/epoch_{epoch}/model.safetensors.index.json", {"weight_map": {"w": "model-00001-of-00001.safetensors"}}
        )
    put("out/recipe_state/recipe_state.pt", {"optimizer": OPTIMISER, "epochs_run": 1})
    assert marks("out") == [0, 1]


def test_ignite():
    for step, score in ((9, 0.77), (10, 0.75), (100, 0.76)):
        put(f"run/best_model_{step}_accuracy={score}.pt", marked(step))
    assert marks("--last=2", "run") == [10, 100]
    assert marks("--best=2", "--metric=accuracy:max", "run") == [9, 100]


def test_a_universal_copy_of_a_deepspeed_tag():
    for name in ("global_step1", "global_step2", "global_step2_universal"):
        put(f"run/{name}/model.safetensors", marked(len(name)))
    assert selected("run")[1] == selected("run/global_step*")[1] == [1, 2]


def test_guided_diffusion():
    for step in (0, 10000, 20000):
        put(f"run/model{step:06}.pt", marked(step))
        put(f"run/opt{step:06}.pt", OPTIMISER)
        put(f"run/ema_0.999_{step:06}.pt", marked(step + 3))
        put(f"run/ema_0.9999_{step:06}.pt", marked(step + 4))
    expected = [[extra, 10000 + extra, 20000 + extra] for extra in (0, 3, 4)]
    assert sorted(advised(refusal("run", says="two series"))) == expected
    assert sorted(advised(refusal("run/ema*", says="two series"))) == expected[1:]


def test_hifi_gan():
    put("run/config.json", {})
    put("run/logs/events.out.tfevents.1", "")
    for step in (5000, 10000, 15000):
        put(f"run/g_{step:08}", {"generator": marked(step)})
    assert selected("--last=2", "run") == ([10000, 15000],) * 2
    for step in (5000, 10000, 15000):
        put(f"run/do_{step:08}", {"mpd": marked(-step), "optim_g": OPTIMISER, "steps": step, "epoch": 1})
    assert advised(refusal("run", says="two series")) == [[-5000, -10000, -15000], [5000, 10000, 15000]]


@pytest.mark.parametrize("pattern", ["checkpoints/checkpoint_epoch_{:05}.pyth", "model_{}.dat", "snapshot_iter_{}"])
def test_a_series_is_known_by_its_content_whatever_its_extension(pattern):
    for step in (8, 9, 10):
        path = put(f"run/{pattern.format(step)}", marked(step))
        put(path.with_name(f"sample_{step}.png"), "no checkpoint")
        put(path.with_name(f"adam_{step}.dat"), OPTIMISER)
    assert marks("--last=2", "run") == [9, 10]


def test_numbered_parts_of_one_model_are_no_series():
    for layer in range(3):
        put(f"model/layer_{layer}.dat", marked(layer))
    refusal("model", says="holds no finished checkpoint")


def test_cycle_gan():
    networks = {"D_A": -1, "D_B": -100, "G_A": 1, "G_B": 100}
    for name, epoch in {"5": 5, "10": 10, "latest": 10}.items():
        for network, sign in networks.items():
            put(f"run/{name}_net_{network}.pth", marked(sign * epoch))
    assert advised(refusal("run", says="two series")) == [[5 * sign, 10 * sign] for sign in networks.values()]
    assert marks("--last=1", "run/*_net_G_A.pth") == [10]
    refusal("--last=1", *sorted(glob.glob("run/*_net_G_A.pth")), says="which of")


def test_nnu_net():
    for name, epoch in {"best": 70, "latest": 50}.items():
        state = {"network_weights": marked(epoch), "optimizer_state": OPTIMISER, "current_epoch": epoch}
        put(f"fold_0/checkpoint_{name}.pth", state | {"trainer_name": "nnUNetTrainer"})
    put("fold_0/debug.json", {})
    assert selected("fold_0") == ([50, 70],) * 2


def test_ultralytics():
    for name, epoch in {"epoch0": 0, "epoch10": 10, "epoch20": 20, "best": 10, "last": 25}.items():
        put(f"train/weights/{name}.pt", {"epoch": epoch, "model": None, "ema": marked(epoch), "optimizer": OPTIMISER})
    put("train/args.yaml", "save_period: 10")
    assert selected("train") == selected("train/weights") == ([0, 10, 20, 25],) * 2
