"""Finding metrics in a JSON file that a command wrote."""

from __future__ import annotations

import glob
import json
import os
from pathlib import Path

from .errors import Failure
from .metrics import Metrics, flatten


def versions(pattern: str) -> set[tuple[int, int, int, str]]:
    """What tells one writing of each matching file from another. They sort by age."""
    found = ((os.stat(path), path) for path in glob.glob(pattern, recursive=True) if os.path.isfile(path))
    return {(status.st_mtime_ns, status.st_ctime_ns, status.st_size, path) for status, path in found}


def by_example(text: str) -> Metrics:
    """JSON Lines hold one example a line. What every line has is a metric."""
    lines = [json.loads(line) for line in text.split("\n") if line.strip()]
    columns: dict[str, list[float]] = {}
    for line in lines:
        members = line.items() if isinstance(line, dict) else []
        for name, value in flatten(
            {key: int(item) if isinstance(item, bool) else item for key, item in members}
        ).items():
            if not isinstance(value, list):
                columns.setdefault(name, []).append(value)
    return {name: values for name, values in columns.items() if len(values) == len(lines)}


def read_newest(pattern: str, before: set[tuple[int, int, int, str]]) -> Metrics:
    """A file that was there before is another candidate's."""
    written = versions(pattern) - before
    if not written:
        raise Failure(f"the command wrote no file that matches {pattern}")
    path = Path(max(written)[-1])
    try:
        text = path.read_text(encoding="utf-8-sig")
        return by_example(text) if path.suffix.lower() == ".jsonl" else flatten(json.loads(text))
    except (ValueError, OSError) as error:
        raise Failure(f"cannot read {path} as JSON: {error}") from None
