"""Agreement with DeepSpeed's own readers, on its own two-process saves. DeepSpeed is installed for the occasion."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import oracle
from compare import assert_same
from driver import SUPPORT
from parallel_runs import bloom_state, load_megatron, random_model

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]

# What DeepSpeed needs besides the test environment.
PACKAGES = ["deepspeed==0.20.3", "einops", "hjson", "msgpack", "ninja", "py-cpuinfo"]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("saves"), tmp_path_factory.mktemp("site")
    environment = {**os.environ, "DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([*install, *PACKAGES], env=environment, check=True)

    environment |= {"PYTHONPATH": str(site), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as running:
        workers = []
        for rank in "01":
            command = [sys.executable, SUPPORT / "deepspeed_worker.py", folder, rank]
            workers.append(subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}))
            running.callback(workers[-1].kill)
        assert [worker.wait(600) for worker in workers] == [0, 0]
    return folder


@pytest.mark.parametrize("name", ["stage1", "stage2", "stage2-aligned", "stage3"])
def test_zero_agrees_with_zero_to_fp32(saves, mount, name):
    states = torch.load(saves / f"{name}.expected.pt", weights_only=False)
    if name == "stage1":
        # zero_to_fp32 loses these.
        module = torch.load(saves / name / "global_step2/mp_rank_00_model_states.pt", weights_only=False)["module"]
        states = [state | {key: module[key] for key in ("frozen.weight", "frozen.bias")} for state in states]
    assert not torch.equal(states[0]["first.weight"], states[1]["first.weight"])
    view = mount("--weights", "1,2", saves / name)
    assert_same(load_file(view / "model.safetensors"), oracle.average_states(states, [1, 2], dtype="float32"))
    assert_same(load_file(view / "@last:1/model.safetensors"), oracle.average_states(states[1:], dtype="float32"))


def test_bf16_optimizer_yields_its_master_weights(saves, mount):
    expected = oracle.average_states([torch.load(saves / "bf16.expected.pt")], dtype="float32")
    assert_same(load_file(mount("--last", 1, saves / "bf16") / "model.safetensors"), expected)


@pytest.mark.parametrize("name", ["tp2", "pp2"])
def test_pipeline_agrees_with_deepspeed_checkpoint(saves, mount, name):
    view = mount("--layout", "megatron", saves / name)
    for (tp, pp), stages in torch.load(saves / f"{name}.expected.pt", weights_only=False).items():
        for stage, files in enumerate(load_megatron(view / f"@tp:{tp}@pp:{pp}", tp, pp)):
            for file, expected in zip(files, stages[stage], strict=True):
                shown = file["model"]["language_model"]
                blocks = enumerate(expected["blocks"])
                encoder = {f"layers.{index}.{key}": tensor for index, block in blocks for key, tensor in block.items()}
                if stage == pp - 1:
                    encoder |= {f"final_layernorm.{key}": tensor for key, tensor in expected["norm"].items()}
                assert_same(shown["encoder"], encoder)
                assert file["iteration"] == expected["iteration"]
                if stage == 0:
                    # The embedding's norm is left out, since the reader joins its replicas.
                    key = "word_embeddings.weight"
                    assert_same(shown["embedding"][key], expected["embedding"][key])
    bloom = load_file(view / "@layout:bloom/model.safetensors")
    assert_same(bloom, bloom_state(random_model(layers=4)))
