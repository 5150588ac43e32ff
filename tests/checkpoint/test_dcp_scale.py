"""What a distributed checkpoint of many ranks costs in memory."""

import pytest
import torch

from compare import assert_same
from dcp_checkpoints import load, write_ranks


def test_views_that_share_a_layout_have_their_own_values(tmp_path, mount):
    for step in (1, 3):
        write_ranks(tmp_path / f"step-{step}", step, ranks=3, tensors=2)
    view = mount(tmp_path)
    for options, value, dtype in [("", 2, "float32"), ("@weights:3_1", 1.5, "float32"), ("@dtype:fp16", 2, "float16")]:
        expected = torch.full([3, 4], value, dtype=getattr(torch, dtype))
        assert_same(load(view / options), {"layers.0.weight": expected, "layers.1.weight": expected})


@pytest.mark.unsanitized
def test_a_chunk_costs_little_and_a_further_view_nothing_for_it(tmp_path, mount):
    ranks, tensors = 128, 64
    for step in (1, 3):
        write_ranks(tmp_path / f"step-{step}", step, ranks, tensors)
    view = mount(tmp_path)
    assert view.memory("VmHWM") < (12 << 20) + 2 * ranks * tensors * 800
    before = view.memory()
    for n in range(10):
        assert (view / f"@weights:1_{n + 2}/.metadata").exists()
    assert (view.memory() - before) / 10 < ranks * tensors * 32
