"""Folders in which the order of the names is not the order of training, or holds more than one training."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from run_folders import advised, average, marked, marks, put, refusal, selected


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spellings(pattern="run/*"):
    return [["run"], [pattern], sorted(map(str, Path().glob(pattern)))]


def write(names):
    for mark, name in enumerate(names.split(), 1):
        put(f"run/{name}.pt", marked(mark))


@pytest.mark.parametrize(
    "names",
    [
        "model_0.91 model_0.52 model_0.33",
        "val_loss=0.9 val_loss=0.5 val_loss=0.3",
        "net_5f3a9c1e net_0b7c2d4a net_9e1f3a2b",
        "m_30-01-2024 m_31-01-2024 m_01-02-2024",
        "m_12-30-2023 m_12-31-2023 m_01-01-2024",
        "m_03.01.2024 m_04.01.2024 m_01.02.2024",
    ],
)
def test_metrics_hashes_and_dates_that_start_with_a_day_give_no_order(names):
    write(names)
    for sources in spellings():
        assert sorted(marks(*sources)) == [1, 2, 3]
        refusal("--last=2", *sources, says="is the newer")


@pytest.mark.parametrize(
    "names",
    [
        "m_01-30-2024 m_01-31-2024 m_02-01-2024",
        "m_01-02-2024 m_02-02-2024 m_03-02-2024",
        "m_20240301_090000_9 m_20240301_100000_10 m_20240301_110000_11",
        "w.01-0.9 w.02-0.5 w.03-0.7",
    ],
)
def test_names_that_can_be_read_in_one_order_only(names):
    write(names)
    assert marks("--last=2", "run") == [2, 3]


def test_the_order_that_a_user_types_stands():
    write("model_0.91 model_0.52 model_0.33")
    assert marks("--last=2", "run/model_0.91.pt", "run/model_0.52.pt", "run/model_0.33.pt") == [2, 3]


def save_in_slots(slots, key="epoch", times=None):
    for mark, slot in enumerate(slots, 1):
        path = put(f"run/ckpt_{slot}.pt", {"model": marked(mark), key: 10 * mark})
        os.utime(path, (0, times[slot] if times else mark))


@pytest.mark.parametrize("slots", [[0, 1, 2, 3, 0, 1], [1, 2, 3, 4, 1, 2], [6, 5, 4, 3, 2, 1], [4, 2, 3, 4, 1, 2]])
@pytest.mark.parametrize("key", ["epoch", "global_step"])
def test_files_that_are_overwritten_in_turn_are_ordered_by_their_steps(slots, key):
    save_in_slots(slots, key)
    for sources in spellings():
        assert selected("--last=2", *sources) == ([5, 6], [50, 60])


def test_a_copy_of_such_files_has_no_order():
    save_in_slots([0, 1, 2, 3, 0, 1], times=[1, 2, 3, 4])
    refusal("--last=2", "run", says="is the newer")


def test_a_step_that_starts_again_each_epoch_reorders_nothing():
    for mark, step in enumerate([700, 200, 900, 100], 1):
        os.utime(put(f"run/ckpt_{mark}.pt", {"model": marked(mark), "step": step}), (0, mark))
    assert marks("--last=2", "run") == [3, 4]


def train(steps, loss):
    """As the Trainer does, each checkpoint holds the log so far. The marks are the steps plus the loss."""
    for step in steps:
        log = [{"step": past, "loss": loss / past} for past in range(1, step + 1)]
        put(f"run/checkpoint-{step}/model.safetensors", marked(step + loss))
        put(f"run/checkpoint-{step}/trainer_state.json", {"global_step": step, "log_history": log})


def test_the_leftovers_of_an_earlier_training_are_refused():
    train(range(1, 7), 100)
    train(range(1, 4), 200)
    for sources in spellings():
        assert advised(refusal(*sources, says="two training runs")) == [[201, 202, 203], [104, 105, 106]]
        assert advised(refusal("--last=2", *sources, says="two training runs")) == [[202, 203], [105, 106]]
    refusal("--last=2", "--weights=1,2", "run", says="two training runs")
    assert marks("--steps=3,4", "run") == marks("--weights=1,1", "run/checkpoint-3", "run/checkpoint-4") == [203, 104]


def test_two_trainings_whose_steps_alternate():
    train([2, 4], 100)
    train([3, 5], 200)
    assert advised(refusal("run", says="two training runs")) == [[102, 104], [203, 205]]


def test_a_second_training_that_starts_under_a_mount(mount):
    train([1, 2, 3], 100)
    view = mount("--last=1", "run")
    train([1, 2], 200)
    assert not (view / "@last:2").exists() and "two training runs" in view.errors()
    assert (view / "@max-step:2@last:1").exists()


@pytest.fixture(scope="module")
def lightning_root(tmp_path_factory):
    """Eight epochs, of which the fourth is the best, and then the third and the fifth."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(2))

        def training_step(self, batch, _):
            return -self.w.sum()

        def validation_step(self, batch, _):
            self.log("val/loss", abs(self.current_epoch - 2.9))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    root = tmp_path_factory.mktemp("lightning")
    best = {"monitor": "val/loss", "save_top_k": 4}
    for callbacks in (
        [ModelCheckpoint(**best, save_last=True)],
        [ModelCheckpoint(**best, filename="{epoch}-{val/loss:.1f}")],
        [ModelCheckpoint(**best, filename="model")],
        [
            ModelCheckpoint(monitor="val/loss", save_top_k=2, filename="best-{epoch}"),
            ModelCheckpoint(every_n_train_steps=2, save_top_k=-1),
        ],
    ):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        logger = lightning.pytorch.loggers.CSVLogger(root)
        trainer = lightning.Trainer(max_epochs=8, callbacks=callbacks, logger=logger, accelerator="cpu", **quiet)
        trainer.fit(Module(), [torch.zeros(1)], [torch.zeros(1)])
    return root


@pytest.mark.parametrize("version", range(3))
def test_best_reads_the_scores_that_lightning_recorded(lightning_root, version):
    run = lightning_root / f"lightning_logs/version_{version}"
    assert average("--best=2", "--metric=val/loss:min", run) == 3.5
    refusal("--best=2", "--metric=loss:min", run, says="only 0 have it")


def test_one_step_that_two_callbacks_saved_counts_once(lightning_root):
    run = lightning_root / "lightning_logs/version_3/checkpoints"
    assert marks(run) == marks(*sorted(run.iterdir())) == [2, 3, 4, 6, 8]


def test_runs_that_lie_deeper_are_named(lightning_root):
    for version in 0, 3:
        shutil.copytree(lightning_root / f"lightning_logs/version_{version}", f"root/lightning_logs/version_{version}")
    assert advised(refusal("--last=2", "root", says="lie deeper")) == [[4, 5], [6, 8]]


def test_an_array_that_grows_with_the_run_is_no_weight():
    for epoch in 1, 2, 3:
        put(f"run/epoch_{epoch}.pt", {"model": marked(epoch), "curve": torch.rand(epoch + 1).numpy()})
    assert marks("run") == [1, 2, 3]
