"""The Slurm scripts, given the environment that sbatch(1) describes. test_slurm.py runs them under Slurm itself."""

import os
import subprocess
import sys

import pytest
import torch

import driver
import scripts
from checkpoints import load, write_run

pytestmark = pytest.mark.unsanitized
# Runs the first $TASKS of two tasks.
SRUN = """#!/bin/bash
while [[ $1 = --* ]]; do shift; done
for ((task = 0; task < TASKS; task++)); do SLURM_PROCID=$task SLURM_STEP_NUM_TASKS=2 "$@" || exit; done
"""


@pytest.fixture
def job(tmp_path):
    write_run(tmp_path / "run", [{"w": torch.tensor([value])} for value in (1.0, 2.0, 6.0)])
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    path = f"{tmp_path}:{scripts.FOLDER}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    usual = {**os.environ, "PATH": path, "AVGFS": driver.AVGFS, "TMPDIR": tmp_path, "SLURM_JOB_ID": 7}

    def run(script, *args, **variables):
        environment = {name: str(value) for name, value in (usual | variables).items()}
        return subprocess.run([scripts.FOLDER / "slurm" / script, *args], cwd=tmp_path, env=environment).returncode

    yield run
    assert not scripts.mounts_below(tmp_path)


@pytest.mark.parametrize("tasks", [[4, 5], [5, 2, 5], [9, 0, 1]], ids=["range", "list, one requeued", "uneven"])
def test_the_tasks_of_any_array_share_out_every_view_once(job, tmp_path, tasks):
    scripts.write_scorer(tmp_path)
    views = ["@last:1", "@last:2", "@last:3"]
    arguments = ["sweep.sbatch", "run", "--min", "--results=r.tsv", *views, "--", "./score.sh", "{}"]
    array = {"JOB_ID": 7, "TASK_MIN": min(tasks), "TASK_MAX": max(tasks), "TASK_COUNT": len(set(tasks)), "TASK_STEP": 1}
    for task in tasks:
        variables = {f"SLURM_ARRAY_{name}": value for name, value in (array | {"TASK_ID": task}).items()}
        assert job(*arguments, **variables) == 0
    assert sorted(map(os.path.basename, (tmp_path / "calls").read_text().split())) == views
    assert job(*arguments) == 0
    assert len((tmp_path / "calls").read_text().split()) == 3 and not (tmp_path / "r.tsv.shares").exists()


def test_an_export_succeeds_only_if_its_shares_joined(job, tmp_path):
    assert job("export.sbatch", "run", "new/avg", TASKS=1) == 1
    assert job("export.sbatch", "run", "new/avg", TASKS=2) == 0
    assert job("export.sbatch", "--force", "--last=2", "run", "new/avg", TASKS=1) == 1
    assert load(tmp_path / "new/avg")["w"] == 3
    assert job("export.sbatch", "--force", "--last=2", "run", "new/avg", TASKS=2) == 0
    assert load(tmp_path / "new/avg")["w"] == 4
