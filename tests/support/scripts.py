"""Runs the programs of mount-scripts against the avgfs under test."""

import os
import re
import subprocess
import sys
from pathlib import Path

import driver

FOLDER = driver.REPOSITORY / "mount-scripts"


def run_script(name, *args, cwd, status=0):
    """$SCRIPT_PYTHON chooses another Python, such as the oldest that the scripts support."""
    __tracebackhide__ = True
    command = [os.environ.get("SCRIPT_PYTHON", sys.executable), FOLDER / name, *map(str, args)]
    environment = {**os.environ, "AVGFS": str(driver.AVGFS)}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == status, f"{command} exited {result.returncode}:\n{result.stderr}"
    return result


def mounts_below(folder):
    points = (line.split(" ")[1].replace(r"\040", " ") for line in Path("/proc/self/mounts").read_text().splitlines())
    return [Path(point) for point in points if Path(point).is_relative_to(folder)]


def ranking(output):
    """The views and scores of avgfs-sweep's table, best first. A failed view's score is None."""
    rows = re.findall(r"^ *(?:\d+|-)  (\S+) +(\S+)  ", output, re.MULTILINE)
    return [(view, None if score == "failed" else float(score)) for view, score in rows]


def write_scorer(folder):
    """A command that prints how far the last float32 of a safetensors file is from 4, and logs each call."""
    path = folder / "score.sh"
    path.write_text(
        '#!/bin/sh\necho "$1" >>calls\n[ -f "$1" ] || set -- "$1/model.safetensors"\n'
        """tail -c 4 "$1" | od -An -f | awk '{ print "batch 7 of 7, loss:", ($1 < 4 ? 4 - $1 : $1 - 4) }'\n"""
    )
    path.chmod(0o755)
    return path
