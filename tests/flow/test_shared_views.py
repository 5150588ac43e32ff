"""Views that differ only in their weights share a plan and files, and no reader can tell."""

import errno
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import driver
from checkpoints import load, random_states, write_files, write_json, write_run, write_sparse
from compare import assert_same, read_tree
from every_format import FORMATS, STATES, checked_tree
from every_format import write_run as write_format
from oracle import average_states

MIB = 1 << 20


def write_large_run(folder, layers=80, shards=30):
    """Five checkpoints with as many tensors and shards as a Llama of 70B, and names as long."""
    names = [f"model.layers.{layer}.self_attn.part_{part}_proj.weight" for layer in range(layers) for part in range(9)]
    weight_map = {name: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors" for n, name in enumerate(names)}
    for step in range(1, 6):
        write_json(folder / f"checkpoint-{step}/model.safetensors.index.json", {"weight_map": weight_map})
        for file in set(weight_map.values()):
            counts = {name: 8192 for name in names if weight_map[name] == file}
            write_sparse(folder / f"checkpoint-{step}" / file, counts)
    return folder


@pytest.mark.unsanitized
@pytest.mark.parametrize("options", ["", "@format:torch", "@dtype:float32@shard-size:1M"])
def test_a_view_of_a_large_model_costs_under_a_tenth_of_a_mib(tmp_path, mount, options):
    view = mount(write_large_run(tmp_path / "run"))
    count = 100 if options else 1000
    assert (view / f"@weights:ramp{options}").is_dir()
    before = view.memory()
    for n in range(count):
        assert (view / f"@weights:ema:0.{n:03}{options}").is_dir()
    assert view.memory() - before <= count * MIB / 10


@pytest.mark.parametrize("name", FORMATS)
def test_each_view_has_its_own_weights(tmp_path, mount, name):
    view = mount(write_format(tmp_path / "run", name, "small"))
    for weights in ([1, 2, 3], [3, -1, 5], [0, 1, 2], [0, 2, 1], [1, 0, 2]):
        checked_tree(view / f"@weights:{'_'.join(map(str, weights))}", name, STATES["small"], weights)
    checked_tree(view / "@weights:1_2_3@no-normalize", name, STATES["small"], [1, 2, 3], normalize=False)
    checked_tree(view, name, STATES["small"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sharing_view_is_inspected_as_a_mount_of_its_own(tmp_path, mount, dtype):
    states = random_states(3, dtype)
    write_run(tmp_path / "run", states)
    shared, alone = mount(tmp_path / "run") / "@weights:5_1_2", mount("--weights=5,1,2", tmp_path / "run").path
    assert read_tree(shared / ".avgfs/tensors") == read_tree(alone / ".avgfs/tensors")
    assert (shared / ".avgfs/tensors.tsv").read_text() == (alone / ".avgfs/tensors.tsv").read_text()
    sources = json.loads((shared / ".avgfs/recipe.json").read_text())["sources"]
    assert [source["weight"] for source in sources] == [5, 1, 2]
    for name, tensor in average_states(states, [5, 1, 2]).items():
        assert numpy.array_equal(numpy.load(shared / f".avgfs/tensors/{name}.npy"), tensor.float().numpy())


def test_an_overflow_belongs_to_the_view_that_causes_it(tmp_path, mount):
    write_files(tmp_path / "run", [{"w": torch.full((4,), value, dtype=torch.float16)} for value in (10, 60000)])
    view = mount(tmp_path / "run")
    with pytest.raises(OSError) as failure:
        (view / "@weights:-1_2/averaged.safetensors").read_bytes()
    assert failure.value.errno == errno.EIO
    assert '"w" overflows' in (view / "@weights:-1_2/.avgfs/non-finite.txt").read_text()
    assert (view / ".avgfs/non-finite.txt").read_text() == ""
    assert load(view / "@weights:-1_2@non-finite:allow")["w"].isinf().all()


def test_a_view_outlives_the_one_that_it_shares_with(tmp_path, mount):
    states = random_states(3)
    write_files(tmp_path / "run", states)
    view = mount("--view-idle=1", "--last=1", tmp_path / "run")
    first = (view / "@last:3").stat().st_ino
    with open(view / "@last:3@weights:1_2_4/averaged.safetensors", "rb"):
        time.sleep(2.5)
        assert (view / "@last:3").stat().st_ino != first
        assert_same(load(view / "@last:3@weights:1_2_4"), average_states(states, [1, 2, 4]))


def test_views_are_made_at_once(tmp_path, mount):
    states = random_states(3)
    for folder in write_run(tmp_path / "run", states):
        write_json(folder / "vocab.json", {"a": 0, "b": 1})
    view = mount("--threads=4", "--last=1", tmp_path / "run")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: load(view / f"@last:3@weights:1_2_{n}"), range(24)))
    for n, result in enumerate(results):
        assert_same(result, average_states(states, [1, 2, n]))


def test_a_source_that_hangs_while_a_view_is_planned_holds_up_no_other(tmp_path, mount, slow_storage):
    """Integer tensors are compared then, so the source is read although it is open already."""
    states = [{"w": torch.full((2,), float(n)), "index": torch.arange(50_000)} for n in range(3)]
    paths = write_files(tmp_path / "run", states)
    far = slow_storage(tmp_path / "run")
    view = mount(far.path)
    # So that the storage is asked again.
    os.close(os.open(far.path / paths[0].name, os.O_RDONLY))
    far.operations()
    with ThreadPoolExecutor(2) as pool:
        with far.hanging(paths[0].name):
            stuck = pool.submit(load, view / "@steps:100_200")
            assert driver.wait_until(lambda: any(item.path == paths[0].name for item in far.operations()))
            assert pool.submit(load, view / "@steps:200_300").result(timeout=20)["w"][0] == 1.5
            assert not stuck.done()
        assert stuck.result()["w"][0] == 0.5


@pytest.mark.parametrize(
    "spelling",
    [
        "@last:2@alpha:0.{}",
        "@last:2@method:slerp@alpha:0.{}",
        "@weights-for:*bias*:1_2_{}",
        "@base:0@method:ties@scale:0.{}",
    ],
)
def test_merges_and_weights_by_tensor_are_the_same_in_any_order(tmp_path, mount, spelling):
    write_files(tmp_path / "run", random_states(3, shapes={"weight": (5, 4), "bias": (5,)}))
    forwards, backwards = mount(tmp_path / "run"), mount(tmp_path / "run")
    names = [spelling.format(n) for n in (2, 7)]
    first, second = (read_tree(forwards / name) for name in names)
    assert first != second
    assert [read_tree(backwards / name) for name in reversed(names)] == [second, first]
