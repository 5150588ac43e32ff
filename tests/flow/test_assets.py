"""The assets option: what a view calls each file, and configs that do not fit the tensors."""

import json
import tarfile

import pytest

import driver
from checkpoints import random_states
from hf_models import save_all as save_models
from hf_models import tiny_model
from torch_files import save_all


def test_each_view_names_a_lone_config_for_its_own_format(tmp_path, mount):
    (tmp_path / "conf.yaml").write_text("target: a.Model\n")
    view = mount("--assets", tmp_path / "conf.yaml", *save_all(tmp_path, random_states(2)))
    with tarfile.open(view / "@format:nemo/averaged.nemo") as archive:
        assert archive.extractfile("./model_config.yaml").read() == b"target: a.Model\n"
    assert (view / "@format:safetensors/conf.yaml").exists()


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("llamas"), [tiny_model(seed) for seed in range(2)])


@pytest.mark.parametrize("key", ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"])
def test_a_config_must_fit_the_tensors(llamas, tmp_path, key):
    config = json.loads((llamas[0] / "config.json").read_text())
    files = [folder / "model.safetensors" for folder in llamas]
    driver.run("plan", "--assets", llamas[0] / "config.json", *files)
    (tmp_path / "config.json").write_text(json.dumps(config | {key: config[key] + 1}))
    for sources in (llamas, files[:1]):
        message = driver.run("plan", "--assets", tmp_path / "config.json", *sources, status=1).stderr
        assert f"{key} is {config[key] + 1}" in message and f"shows {config[key]}" in message
