import re
from pathlib import Path

from driver import REPOSITORY, run
from manual_inputs import write_missing, write_program

# The polling loop gets one turn, as soon as there is a window.
SLEEP = """#!/bin/sh
mkdir slept 2>/dev/null || exit 1
until [ -n "$(cat mnt/latest)" ]; do /bin/sleep 0.05; done
"""


def prepare(names):
    write_program("bin/sleep", SLEEP)


def check(names):
    assert Path("again/model.safetensors").read_bytes() == Path("best/model.safetensors").read_bytes()
    assert [result.standard_error > 0 for result in names["results"]] == [False, True, True]
    assert "/@steps:6000_7000_8000_9000_10000" in Path("scored").read_text()
    table = (REPOSITORY / "docs/sweeps.md").read_text()
    rows = re.findall(r"(?m)^\|(?:.*after `avgfs (.*?) mnt`)?.*\| `mnt/(@.*)` \|$", table)
    assert len(rows) > 5
    for sources, view in rows:
        write_missing(sources)
        run("exec", *(sources or "run").split(), "--", "test", "-f", f"{{}}/{view}/model.safetensors")
