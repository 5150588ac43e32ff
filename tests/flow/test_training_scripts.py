"""Folders and files as hand-written training loops leave them."""

import shutil

import pytest
import torch

from checkpoints import load, random_states
from compare import assert_same
from oracle import average_states
from torch_files import load_any, save_all

STATES = random_states(3)


def trained(seed):
    torch.manual_seed(seed)
    net = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    return net, optimizer


@pytest.mark.parametrize("names", [("{}_net_G.pth", "{}_net_D.pth"), ("model_{}.pt", "model_{}_ema.pt")])
def test_two_series_in_one_folder_are_not_one_run(tmp_path, mount, refused, names):
    for number, state in enumerate(STATES):
        torch.save(state, tmp_path / names[0].format(number))
        torch.save(STATES[0], tmp_path / names[1].format(number))
    pattern = f"{tmp_path}/{names[0].format('[0-9]*')}"
    refused(tmp_path, says=["two series", pattern])
    view = mount("--format=safetensors", "--last=2", pattern.replace("*", ""))
    assert_same(load(view), average_states(STATES[1:]))


def test_an_unnumbered_copy_of_the_newest_counts_once(tmp_path, mount):
    for epoch, state in zip((1, 2, 10), STATES):
        torch.save({"epoch": epoch, "state_dict": state}, tmp_path / f"checkpoint_{epoch}.pth.tar")
    for name in ("checkpoint.pth.tar", "last.pth.tar"):
        shutil.copy(tmp_path / "checkpoint_10.pth.tar", tmp_path / name)
    assert mount(tmp_path).steps() == [1, 2, 10]
    assert mount(*sorted(tmp_path.iterdir())).steps() == [1, 2, 10]


def test_an_optimiser_is_known_under_any_key(tmp_path, mount):
    saves = [{"g": net.state_dict(), "second": optimizer.state_dict()} for net, optimizer in map(trained, range(3))]
    view = mount(*save_all(tmp_path, saves))
    expected = average_states([save["g"] for save in saves])
    assert_same(load_any(view), {"g": expected, "second": saves[-1]["second"]})
    assert_same(load_any(view / "@train-state:hide"), {"g": expected})
    assert_same(load(view / "@format:safetensors"), {f"g.{name}": tensor for name, tensor in expected.items()})


def test_a_pickled_optimiser_still_belongs_to_its_model(tmp_path, mount):
    saves = [dict(zip(("net", "opt"), trained(seed))) for seed in range(3)]
    shown = load_any(mount(*save_all(tmp_path, saves)))
    assert_same(shown["net"].state_dict(), average_states([save["net"].state_dict() for save in saves]))
    assert shown["opt"].param_groups[0]["params"][0] is shown["net"].weight
    assert_same(shown["opt"].state_dict()["state"], saves[-1]["opt"].state_dict()["state"])


def test_weights_under_an_unusual_key_lead_to_root(tmp_path, mount):
    paths = save_all(tmp_path, [{"model": STATES[0]}, {"net": STATES[1]}, {"net": STATES[2]}])
    assert_same(load_any(mount(*paths))["net"], average_states(STATES))
    assert "--root net" in mount("--bare", *paths[1:]).stderr
    assert_same(load(mount("--root=model", "--root=net", "--format=safetensors", *paths)), average_states(STATES))


@pytest.mark.parametrize("order", [1, -1])
def test_raw_weights_never_pair_with_ema_ones(tmp_path, refused, order):
    paths = save_all(tmp_path, [{"raw": STATES[0], "ema": STATES[1]}, {"ema": STATES[2]}][::order])
    refused("--root=raw", "--root=ema", *paths, says="only one of them")
