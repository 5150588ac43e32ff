"""Views by path: inheritance, bad paths, lifetime and bounds."""

import mmap
import os
import time

import pytest
import torch

from checkpoints import load, random_states, write_files, write_run, write_sparse
from compare import assert_same
from oracle import average_states

STATES = random_states(5)


@pytest.fixture
def run(tmp_path):
    write_run(tmp_path, STATES)
    return tmp_path


def test_a_path_inherits_the_mounts_options_and_overrides_them(run, mount):
    view = mount("--last=2", "--weights=ramp", "--dtype=fp16", run)
    assert_same(load(view / "@last:3"), average_states(STATES[2:], [1, 2, 3], dtype=torch.float16))
    assert_same(load(view / "@dtype:fp32@weights:uniform"), average_states(STATES[3:]))
    assert view.steps("@pick:0_1") == [100, 200]


def test_a_selector_drops_an_inherited_list_of_weights(run, mount):
    view = mount("--last=2", "--weights=1,3", run)
    assert_same(load(view / "@steps:100_200"), average_states(STATES[:2]))
    assert_same(load(view / "@max-step:200"), average_states(STATES[:2], [1, 3]))


def test_values_may_hold_escapes_and_options_may_repeat(run, mount):
    assert set(load(mount(run) / "@drop:layers.%2A@drop:norm%2ebias")) == {"embed.weight"}


def test_views_are_not_listed_and_do_not_nest(run, mount):
    view = mount(run)
    assert (view / "@last:2").is_dir()
    assert sorted(os.listdir(view)) == sorted(os.listdir(view / "@last:2")) == ["config.json", "model.safetensors"]
    assert not (view / "@last:2/@last:1").exists()


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("@lats:2", 'did you mean "last"'),
        ("@last=2", "follows a colon"),
        ("@last:9", "only 5"),
        ("@last", "needs a value"),
        ("@last:2@steps:100", "exclude"),
        ("@cache:1M", "not accepted in a path"),
        ("@follow", "not accepted in a path"),
        ("@assets:%2Fetc", "not accepted in a path"),
        ("@name:..%2Fx", "file name"),
        ("@drop:%zz", "escape"),
        ("@drop:%00", "escape"),
        ("@weights:1_2", "2 weights for 5"),
        ("@", "unknown option"),
    ],
)
def test_a_bad_path_is_absent_and_the_log_says_why(run, mount, name, why):
    view = mount(run)
    with pytest.raises(FileNotFoundError):
        os.stat(view / name)
    assert name in view.errors() and why in view.errors()


def test_a_path_changes_the_format(run, mount):
    shown = torch.load(mount(run) / "@last:2@format:torch/pytorch_model.bin", weights_only=True)
    assert_same(dict(shown), average_states(STATES[3:]))


def test_an_unused_view_expires_but_a_mapped_one_does_not(run, mount):
    view = mount("--view-idle=1", run)
    mapped, unused = view / "@last:2/model.safetensors", view / "@last:3/model.safetensors"
    before = mapped.stat().st_ino, unused.stat().st_ino
    with open(mapped, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with mapping:
        time.sleep(3.5)
        assert mapped.stat().st_ino == before[0]
        assert unused.stat().st_ino not in before
        assert mapping[:] == mapped.read_bytes()
    assert_same(load(unused.parent), average_states(STATES[2:]))


@pytest.mark.unsanitized
def test_a_thousand_views_stay_within_bounds_and_the_limit_is_named(tmp_path, mount):
    tensors, sources = 1000, 8
    states = random_states(sources, shapes={f"model.layers.{n}.mlp.weight": (2,) for n in range(tensors)})
    view = mount(*write_files(tmp_path, states))
    descriptors, memory = len(os.listdir(f"/proc/{view.pid}/fd")), view.memory()
    names = [f"@weights:{n}_1_1_1_1_1_1_1" for n in range(1, 1026)]
    assert [(view / name).exists() for name in names] == [True] * 1024 + [False]
    assert "1,024 views" in view.errors()
    assert len(os.listdir(f"/proc/{view.pid}/fd")) == descriptors
    # The bound that the manual states.
    assert view.memory() - memory < 1024 * (32768 + tensors * (400 + 8 * sources))
    assert_same(load(view / names[999]), average_states(states, [1000] + [1] * 7))


def test_128_sources(tmp_path, mount):
    states = random_states(128, torch.bfloat16, {"w": (300, 500)})
    write_run(tmp_path, states)
    view = mount(tmp_path)
    assert_same(load(view), average_states(states))
    assert_same(load(view / "@last:100@weights:ramp"), average_states(states[28:], range(1, 101)))


@pytest.mark.parametrize("options", [[], ["-s"]])
def test_a_sweep_keeps_only_the_pages_that_are_in_use(tmp_path, mount, options):
    view = mount(*options, *(write_sparse(tmp_path / f"step-{n}.safetensors", {"w": 20 << 20}) for n in range(4)))

    def share_computed(name):
        """In whole fifths, since the kernel may reclaim a few pages at any time."""
        before = view.stats()["computed_bytes"]
        data = (view / name / "averaged.safetensors").read_bytes()
        assert not any(data[-4096:])
        time.sleep(0.1)  # RELEASE follows close.
        return round(5 * (view.stats()["computed_bytes"] - before) / len(data)) / 5

    with open(view / "@last:3/averaged.safetensors", "rb"):
        assert [share_computed(name) for name in ("", "@last:3", "@last:4", "@last:2")] == [1, 1, 1, 1]
        assert [share_computed(name) for name in ("", "@last:2", "@last:3")] == [0, 0, 0]
    assert share_computed("@last:4") == 1
