"""Finding metrics in a JSON file that a command wrote."""

from __future__ import annotations

import glob
import json
import os
from pathlib import Path
from typing import Any

from .errors import Failure
from .metrics import Metrics, Unclear, flatten

EXAMPLE_IDS = ("doc_id", "example_id", "sample_id", "question_id", "task_id", "id", "idx", "index")


def versions(pattern: str) -> set[tuple[int, int, int, str]]:
    """What tells one writing of each matching file from another. They sort by age."""
    found = ((os.stat(path), path) for path in glob.glob(pattern, recursive=True) if os.path.isfile(path))
    return {(status.st_mtime_ns, status.st_ctime_ns, status.st_size, path) for status, path in found}


def in_order(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Parallel evaluations write examples as they finish, which would pair the wrong ones."""
    for key in EXAMPLE_IDS:
        if {type(line.get(key)) for line in lines} in ({int}, {str}):
            return sorted(lines, key=lambda line: line[key])
    return lines


def by_example(text: str) -> Metrics:
    """JSON Lines hold one example a line. lm-evaluation-harness repeats each for every filter of its answers."""
    parsed = (json.loads(line) for line in text.split("\n") if line.strip())
    lines = in_order([line if isinstance(line, dict) else {} for line in parsed])
    filters = dict.fromkeys(line.get("filter") for line in lines if isinstance(line.get("filter"), str))
    if len(filters) < 2 or not all("doc_id" in line for line in lines):
        return columns_of(lines)
    groups = {each: columns_of([line for line in lines if line.get("filter") == each]) for each in filters}
    return {f"{name},{each}": values for each, columns in groups.items() for name, values in columns.items()}


def columns_of(lines: list[dict[str, Any]]) -> Metrics:
    """What every line has is a metric."""
    columns: dict[str, list[float]] = {}
    for line in lines:
        members = {key: int(item) if isinstance(item, bool) else item for key, item in line.items()}
        for name, value in flatten(members).items():
            if not isinstance(value, list):
                columns.setdefault(name, []).append(value)
    return {name: values for name, values in columns.items() if len(values) == len(lines)}


def read_newest(pattern: str, before: set[tuple[int, int, int, str]]) -> Metrics:
    """A file that was there before is another candidate's."""
    written = versions(pattern) - before
    if not written:
        raise Failure(f"the command wrote no file that matches {pattern}")
    path = Path(max(written)[-1])
    if path.suffix.lower() == ".jsonl" and len(written) > 1:
        names = ", ".join(sorted(os.path.basename(version[-1]) for version in written))
        raise Unclear(f"the command wrote several files of examples, so narrow --score-file to one: {names}")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return by_example(text) if path.suffix.lower() == ".jsonl" else flatten(json.loads(text))
    except (ValueError, OSError) as error:
        raise Failure(f"cannot read {path} as JSON: {error}") from None
