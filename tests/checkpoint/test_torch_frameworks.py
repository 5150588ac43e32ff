"""Lightning and transformers on both sides of a mount of PyTorch files."""

import shutil

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

from checkpoints import write_json
from compare import assert_same, list_tree
from lightning_runs import Regressor, fit
from oracle import average_states
from torch_files import load_safely


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_run(mount, tmp_path):
    fit(3, [ModelCheckpoint(tmp_path, monitor="loss", save_top_k=-1, save_last=True)])
    assert (tmp_path / "last.ckpt").exists()
    saves = [torch.load(path) for path in sorted(tmp_path.glob("epoch=*"))]
    expected = average_states([save["state_dict"] for save in saves])

    view = mount(tmp_path)
    assert view.steps() == [2, 4, 6]
    model = Regressor.load_from_checkpoint(view / "averaged.ckpt")
    assert model.hparams.width == 5
    assert_same(model.state_dict(), expected)
    assert_same(load_safely(view, "averaged.ckpt"), saves[-1] | {"state_dict": expected})
    assert fit(4, ckpt_path=view / "averaged.ckpt").global_step == 8

    lean = view / "@train-state:hide" / "averaged.ckpt"
    assert not {"optimizer_states", "lr_schedulers"} & set(torch.load(lean))
    assert_same(Regressor.load_from_checkpoint(lean).state_dict(), expected)


def save_bin_shards(folder, model, count):
    """As transformers 4 did; version 5 only reads them."""
    model.config.save_pretrained(folder)
    state = model.state_dict()
    files = [f"pytorch_model-{number + 1:05}-of-{count:05}.bin" for number in range(count)]
    weight_map = {name: files[position % count] for position, name in enumerate(state)}
    for file in files:
        torch.save({name: tensor for name, tensor in state.items() if weight_map[name] == file}, folder / file)
    write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": weight_map})
    return folder


def test_from_pretrained_on_bin_shards(mount, refused, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)
    models = [transformers.LlamaForCausalLM(config) for _ in range(3)]
    folders = [save_bin_shards(tmp_path / f"checkpoint-{n}", model, 5 - n) for n, model in enumerate(models, 1)]
    view = mount(tmp_path)
    assert list_tree(view) == list_tree(folders[-1])
    for path in (view.path, view / "@format:safetensors"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
        assert not any(report.values()), report
        assert_same(model.state_dict(), average_states([model.state_dict() for model in models]))

    broken = shutil.copytree(folders[0], tmp_path / "broken")
    (broken / "pytorch_model-00002-of-00004.bin").unlink()
    refused(broken, folders[1], says="pytorch_model-00002-of-00004.bin")
