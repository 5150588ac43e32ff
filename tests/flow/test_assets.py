"""The assets option: what a view calls each file, and configs that do not fit the tensors."""

import tarfile

from checkpoints import random_states
from torch_files import save_all


def test_each_view_names_a_lone_config_for_its_own_format(tmp_path, mount):
    (tmp_path / "conf.yaml").write_text("target: a.Model\n")
    view = mount("--assets", tmp_path / "conf.yaml", *save_all(tmp_path, random_states(2)))
    with tarfile.open(view / "@format:nemo/averaged.nemo") as archive:
        assert archive.extractfile("./model_config.yaml").read() == b"target: a.Model\n"
    assert (view / "@format:safetensors/conf.yaml").exists()
