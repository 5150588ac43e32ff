"""Measures avgfs against its rivals. Each function row_NAME(bench) in a file rows_GROUP.py is the row GROUP.NAME."""

import argparse
import fnmatch
import importlib
import os
import re
from pathlib import Path

from measure import MIB, Bench


def discover_rows():
    rows = {}
    for path in sorted(Path(__file__).parent.glob("rows_*.py")):
        for name, function in vars(importlib.import_module(path.stem)).items():
            if name.startswith("row_"):
                rows[f"{path.stem.removeprefix('rows_')}.{name.removeprefix('row_')}"] = function
    return rows


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    system = os.uname()
    return f"{model[1] if model else system.machine}, {len(os.sched_getaffinity(0))} CPUs, Linux {system.release}"


def main():
    rows = discover_rows()
    parser = argparse.ArgumentParser(
        description="Sources take about 60 times --size on disk, and are kept for the next run.",
        epilog="rows: " + " ".join(rows),
    )
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="ROW", help="a row, a group or a glob")
    parser.add_argument("--runs", type=int, help="turns for each rival (default 5, and fewer in the slowest rows)")
    parser.add_argument("--size", type=int, default=1024, help="MiB in each source, a multiple of 64 (default 1024)")
    parser.add_argument("--data", type=Path, required=True, help="folder for the sources")
    parser.add_argument("--ceiling", type=Path, required=True, help="the program built from ceiling.c")
    options = parser.parse_args()
    if options.size <= 0 or options.size % 64:
        parser.error("--size must be a multiple of 64")
    chosen = {}
    for pattern in options.patterns:
        names = fnmatch.filter(rows, pattern) + fnmatch.filter(rows, pattern + ".*")
        if not names:
            parser.error(f"no row matches {pattern}")
        chosen |= {name: rows[name] for name in names}

    bench = Bench(options.data.absolute(), options.size * MIB, options.runs, options.ceiling.absolute())
    print(f"{describe_machine()}; sources of {options.size} MiB; times include mounting")
    if options.size != 1024:
        print("The targets are set for sources of 1024 MiB, so the verdicts below say little.")
    for name, row in chosen.items():
        print(f"\n{name}: {row.__doc__}", flush=True)
        bench.row = name
        row(bench)
    print(f"\n{len(bench.met)} targets met, {len(bench.missed)} missed")
    for target in bench.missed:
        print(f"  MISSED {target}")


if __name__ == "__main__":
    main()
