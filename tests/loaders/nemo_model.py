"""A tiny NeMo model with an artifact. test_nemo.py runs it in a Python that has NeMo, in a folder of its own."""

import sys
from pathlib import Path

import lightning.pytorch
import torch
from nemo.core.classes import ModelPT
from nemo.core.connectors.save_restore_connector import SaveRestoreConnector
from omegaconf import OmegaConf


class TinyModel(ModelPT):
    def __init__(self, cfg, trainer=None):
        super().__init__(cfg, trainer)
        self.net = torch.nn.Sequential(torch.nn.Linear(3, cfg.width), torch.nn.BatchNorm1d(cfg.width))
        self.words = Path(self.register_artifact("vocabulary", cfg.vocabulary)).read_text()

    @classmethod
    def list_available_models(cls):
        return []

    def setup_training_data(self, config):
        pass

    def setup_validation_data(self, config):
        pass


def save(step):
    torch.manual_seed(step)
    Path("words.txt").write_text("a b c")
    model = TinyModel(OmegaConf.create({"width": 4, "vocabulary": "words.txt"}))
    trainer = lightning.pytorch.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(model)
    trainer.save_checkpoint(f"step-{step}.ckpt")
    model.save_to(f"step-{step}.nemo")
    Path("words.txt").unlink()


def restore(path):
    connector = SaveRestoreConnector()
    if Path(path).is_dir():
        connector.model_extracted_dir = path
    model = ModelPT.restore_from(path, map_location=torch.device("cpu"), save_restore_connector=connector)
    return {"state": model.state_dict(), "words": model.words}


def main():
    if sys.argv[1] == "save":
        for step in range(3):
            save(step)
    else:
        torch.save([restore(path) for path in sys.argv[2:]], "restored.pt")
