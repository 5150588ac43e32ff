"""The Slurm scripts on a real one-node cluster.

It needs root and: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2
The cluster has its own network, mount and process namespaces: only loopback exists there, and nothing outlives it.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import driver
import scripts
from checkpoints import load, random_states, write_files, write_run
from compare import assert_same, read_tree
from oracle import average_states

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(300)]
STATES = random_states(3)
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
# A resolver that is asked with AI_ADDRCONFIG does not count 127.0.0.1 as an address, hence a second one.
START = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mkdir state spool
mungekey --keyfile="$PWD/munge.key"
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munged.pid" \
    --log-file="$PWD/munged.log" --seed-file="$PWD/munged.seed"
slurmctld
slurmd
echo started
read -r _
"""


class Cluster:
    def __init__(self, pid, environment):
        self.enter = ["nsenter", f"--target={pid}", "--net", "--mount", f"--pid=/proc/{pid}/ns/pid_for_children"]
        self.environment = environment

    def run(self, *command, cwd="/"):
        words = [*self.enter, "env", f"--chdir={cwd}", *map(str, command)]
        return subprocess.run(words, env=self.environment, capture_output=True, text=True, timeout=120)

    def submit(self, options, script, *args, cwd, fails=False):
        """Waits for the job, and returns what it printed."""
        __tracebackhide__ = True
        result = self.run("sbatch", "--wait", *options.split(), scripts.FOLDER / "slurm" / script, *args, cwd=cwd)
        output = result.stderr
        for path in sorted(cwd.glob("slurm-*.out")):
            output += path.read_text()
            path.unlink()
        assert bool(result.returncode) == fails, output
        assert driver.wait_until(self.is_clean), output
        return output

    def is_clean(self):
        leftovers = list(Path(self.environment["TMPDIR"]).iterdir())
        return not leftovers and self.environment["TMPDIR"] not in self.run("cat", "/proc/self/mounts").stdout


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "tmp").mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=socket.gethostname().split(".")[0], folder=folder))
    path = [driver.AVGFS.parent, scripts.FOLDER, os.path.dirname(sys.executable), "/usr/sbin:/usr/bin:/sbin:/bin"]
    environment = {"SLURM_CONF": f"{folder}/slurm.conf", "TMPDIR": f"{folder}/tmp", "PATH": ":".join(map(str, path))}
    command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "bash", "-ec", START]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as holder:
        assert holder.stdout.readline() == b"started\n"
        cluster = Cluster(holder.pid, environment)
        is_ready = driver.wait_until(lambda: cluster.run("sinfo", "-ho", "%T").stdout.strip() == "idle", 30)
        assert is_ready, "".join(log.read_text() for log in folder.glob("*.log"))
        yield cluster


def write_recipe(folder, source):
    (folder / "recipe.json").write_text(driver.run("plan", "--json", source).stdout)


def test_a_recipe_is_mounted_for_the_length_of_a_job(cluster, tmp_path):
    write_run(tmp_path / "run", STATES)
    write_recipe(tmp_path, tmp_path / "run")
    copy = ("srun", "sh", "-c", 'cp -r {} "copy$SLURM_PROCID"')
    cluster.submit("--ntasks=2", "mount.sbatch", "recipe.json", *copy, cwd=tmp_path)
    for task in range(2):
        assert_same(load(tmp_path / f"copy{task}"), average_states(STATES))

    write_files(tmp_path / "files", STATES)
    output = cluster.submit(
        "", "mount.sbatch", "files", "sh", "-c", 'ls "$AVGFS_VIEW"; false', cwd=tmp_path, fails=True
    )
    assert output.count("/averaged.safetensors") == 2
    output = cluster.submit("", "mount.sbatch", "absent.json", "touch", "ran", cwd=tmp_path, fails=True)
    assert "cannot mount absent.json" in output
    assert not (tmp_path / "ran").exists()


def test_a_cancelled_job_leaves_no_mount(cluster, tmp_path):
    write_run(tmp_path / "run", STATES)
    cancel = ("sh", "-c", 'scancel "$SLURM_JOB_ID"; sleep 60')
    assert "CANCELLED" in cluster.submit("", "mount.sbatch", "run", *cancel, cwd=tmp_path, fails=True)


@pytest.mark.parametrize("array", ["1-3", "2,5,6"])
def test_a_sweep_is_spread_over_an_array(cluster, tmp_path, array):
    write_run(tmp_path / "run", [{"w": torch.tensor([value])} for value in (1.0, 12.0, 5.5, 2.0)])
    write_recipe(tmp_path, tmp_path / "run")
    scripts.write_scorer(tmp_path)
    arguments = ("sweep.sbatch", "recipe.json", "--min", "--results", "r.tsv", "--", "./score.sh", "{}")
    cluster.submit(f"--array={array}", *arguments, cwd=tmp_path)
    assert [len(path.read_text().splitlines()) - 1 for path in sorted(tmp_path.glob("r.tsv.part-*"))] == [3, 2, 2]
    output = cluster.submit("", *arguments, cwd=tmp_path)
    # The weights of wsm:sqrt are .5, .2071, .1589 and .1340, which gives 4.1273.
    assert scripts.ranking(output)[:2] == [
        ("@last:4@weights:wsm:sqrt", pytest.approx(0.1273, abs=1e-4)),
        ("@last:2", 0.25),
    ]
    assert len(scripts.ranking(output)) == len((tmp_path / "calls").read_text().splitlines()) == 7
    assert cluster.run("sh", "-c", output.splitlines()[-1], cwd=tmp_path).returncode == 0
    assert load(tmp_path / "best-averaged")["w"].item() == pytest.approx(4.1273, abs=1e-4)


def test_the_parts_of_an_export_equal_the_whole_after_one_has_failed(cluster, tmp_path):
    states = random_states(3, shapes={"a": (1500, 1000), "b": (700, 1000)})
    write_run(tmp_path / "run", states, shards=2)
    write_recipe(tmp_path, tmp_path / "run")
    driver.run("export", tmp_path / "recipe.json", tmp_path / "whole")
    (tmp_path / "flaky").write_text('#!/bin/sh\n[ "$SLURM_PROCID" != 1 ] && exec avgfs "$@"\n')
    (tmp_path / "flaky").chmod(0o755)
    arguments = ("export.sbatch", "recipe.json", "joined")
    cluster.submit(f"--ntasks=3 --export=ALL,AVGFS={tmp_path}/flaky", *arguments, cwd=tmp_path, fails=True)
    assert not (tmp_path / "joined").exists()
    cluster.submit("--ntasks=3", *arguments, cwd=tmp_path)
    assert read_tree(tmp_path / "joined") == read_tree(tmp_path / "whole")
    assert_same(load(tmp_path / "joined"), average_states(states))
