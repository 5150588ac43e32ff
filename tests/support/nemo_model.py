"""A tiny NeMo speech model. test_nemo.py runs this in a Python that has NeMo, in a folder of its own."""

import shutil
import sys
from pathlib import Path

import lightning.pytorch
import sentencepiece
import torch
from nemo.collections.asr.models import EncDecCTCModelBPE
from nemo.core.classes import ModelPT
from nemo.core.connectors.save_restore_connector import SaveRestoreConnector
from omegaconf import OmegaConf

MODULES = "nemo.collections.asr.modules"
BLOCK = {"filters": 8, "repeat": 1, "kernel": [3], "stride": [1], "dilation": [1], "dropout": 0.0, "residual": False}
CONFIG = {
    "tokenizer": {"dir": "tokenizer", "type": "bpe"},
    "preprocessor": {"_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor", "features": 16},
    "encoder": {"_target_": f"{MODULES}.ConvASREncoder", "feat_in": 16, "activation": "relu", "jasper": [BLOCK]},
    "decoder": {"_target_": f"{MODULES}.ConvASRDecoder", "feat_in": 8, "num_classes": -1, "vocabulary": []},
}


def train_tokenizer():
    Path("tokenizer").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b c"]), model_prefix="tokenizer/tokenizer", model_type="char", vocab_size=7
    )
    shutil.copy("tokenizer/tokenizer.vocab", "tokenizer/vocab.txt")


def save(step):
    torch.manual_seed(step)
    model = EncDecCTCModelBPE(OmegaConf.create(CONFIG))
    trainer = lightning.pytorch.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(model)
    trainer.save_checkpoint(f"step-{step}.ckpt")
    model.save_to(f"step-{step}.nemo")


def restore(path):
    connector = SaveRestoreConnector()
    if Path(path).is_dir():
        connector.model_extracted_dir = path
    model = ModelPT.restore_from(path, map_location=torch.device("cpu"), save_restore_connector=connector)
    return {"state": model.state_dict(), "words": model.tokenizer.ids_to_text(model.tokenizer.text_to_ids("a b c"))}


def main():
    if sys.argv[1] == "save":
        train_tokenizer()
        for step in range(3):
            save(step)
        shutil.rmtree("tokenizer")
    else:
        torch.save([restore(path) for path in sys.argv[2:]], "restored.pt")
