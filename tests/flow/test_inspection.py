""".avgfs/tensors: one tensor at a time, with ls and cat."""

import os

import numpy as np
import pytest
import torch

from checkpoints import random_states, write_files, write_folder
from compare import assert_same
from oracle import average_states

SHAPES = {"big": (300, 257), "scalar": (), "empty": (0, 3)}


def fields(text):
    return {line.split()[0]: line.split()[1:] for line in text.splitlines() if line[:1].isalpha()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
def test_npy_loads_with_numpy(tmp_path, mount, dtype):
    states = [{**state, "ids": torch.arange(5)} for state in random_states(3, dtype, SHAPES)]
    folder = mount(*write_files(tmp_path, states)) / ".avgfs/tensors"
    for name, expected in {**average_states(states), "ids": torch.arange(5)}.items():
        widened = expected.float() if expected.dtype == torch.bfloat16 else expected
        assert_same(torch.from_numpy(np.load(folder / f"{name}.npy")), widened)
    assert np.array_equal(np.load(folder / "big.npy", mmap_mode="r")[299], np.load(folder / "big.npy")[299])


def test_txt_gives_the_figures(tmp_path, mount):
    states = random_states(3, torch.bfloat16, SHAPES)
    states[0]["big"][7, 7] = torch.nan
    paths = write_files(tmp_path, states)
    text = (mount("--weights=1,2,4", *paths) / ".avgfs/tensors/big.txt").read_text()
    mean = average_states(states, [1, 2, 4])["big"].double().numpy()
    shown = fields(text)
    assert shown["dtype"] == ["bfloat16"] and shown["shape"] == ["[300,", "257]"] and shown["nan"] == ["1"]
    assert [float(value) for value in shown["first"]] == pytest.approx(mean[0, :4])
    expected = {"min": np.nanmin(mean), "max": np.nanmax(mean), "mean": np.nanmean(mean)}
    for name, value in {**expected, "norm": np.sqrt(np.nansum(mean**2))}.items():
        assert float(shown[name][0]) == pytest.approx(value)
    for line, path, state in zip(text.splitlines()[-2:], paths[1:], states[1:]):
        distance = np.sqrt(np.nansum((state["big"].double().numpy() - mean) ** 2))
        assert float(line.split()[0]) == pytest.approx(distance) and line.endswith(str(path))


def test_listing_computes_nothing_and_sizes_are_true(tmp_path, mount):
    states = random_states(2, torch.float64, SHAPES)
    states[0]["big"][0, :3] = torch.tensor([-1.23456789e-300, torch.inf, torch.nan], dtype=torch.float64)
    view = mount("--non-finite=allow", *write_files(tmp_path, states))
    sizes = {path: path.stat().st_size for path in (view / ".avgfs/tensors").iterdir()}
    assert sorted(path.name for path in sizes) == sorted(f"{name}.{kind}" for name in SHAPES for kind in ("npy", "txt"))
    assert view.stats()["computed_bytes"] == 0
    for path, size in sizes.items():
        data = path.read_bytes()
        assert len(data) == size
        assert path.suffix == ".npy" or (data.endswith(b"\n") and b"\0" not in data)


def test_names_that_are_no_file_names_are_escaped(tmp_path, mount):
    names = ["a/b", "..", "50%", "x" * 400, "x" * 401, "tab\there"]
    write_folder(tmp_path / "unet", {name: torch.tensor([float(n)]) for n, name in enumerate(names)})
    (tmp_path / "model_index.json").write_text("{}")
    folder = mount(tmp_path) / ".avgfs/tensors"
    arrays = [name for name in os.listdir(folder) if name.endswith(".npy")]
    assert sorted(np.load(folder / name).item() for name in arrays) == list(range(len(names)))
    assert np.load(folder / "unet%2Fa%2Fb.npy").item() == 0
