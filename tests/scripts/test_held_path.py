"""The helper behind view.path()."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import driver
from checkpoints import load, random_states, write_files
from compare import assert_same
from oracle import average_states

STATES = random_states(2)
START = "import os, sys; from avgfs._held import held_path\n"


def python(code, files, **options):
    environment = {**os.environ, "AVGFS": str(driver.AVGFS), "PYTHONPATH": str(driver.REPOSITORY / "src/python")}
    command = [sys.executable, "-c", START + code, json.dumps({"sources": list(map(str, files))})]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("via", ["fuse", "memory", "disk"])
def test_the_path_goes_when_python_is_killed(tmp_path, via):
    code = f"with held_path(sys.argv[1], '{via}') as path: print(path, flush=True); input()"
    with python(code, write_files(tmp_path, STATES), stdin=subprocess.PIPE) as process:
        path = Path(process.stdout.readline().strip())
        assert_same(load(path.parent), average_states(STATES))
        process.kill()
    assert driver.wait_until(lambda: not path.parent.exists())


def test_forked_children_neither_end_it_nor_keep_it(tmp_path):
    code = """
reader, writer = os.pipe()
with held_path(sys.argv[1], "disk") as path:
    if not os.fork():
        sys.exit()
    os.wait()
    if not os.fork():
        os.close(writer), os.read(reader, 1), os._exit(0)
    print(os.path.exists(path))
print(os.path.exists(path))
"""
    assert python(code, write_files(tmp_path, STATES)).communicate()[0].split() == ["True", "False"]


@pytest.mark.parametrize("via", ["fuse", "memory"])
def test_a_result_that_is_not_finite_raises_although_the_reader_goes_on(tmp_path, via):
    files = write_files(tmp_path, [{"w": torch.tensor([value])} for value in (1.0, torch.nan)])
    code = f"""
try:
    with held_path(sys.argv[1], "{via}") as path:
        os.system("cat " + path + " >/dev/null")
except Exception as error:
    print(error.returncode, error.stderr)
"""
    output = python(code, files).communicate()[0]
    assert output.startswith("1 ") and "NaN" in output and "step-200" in output
