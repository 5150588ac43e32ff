"""The results file. Each share of a sweep appends to a file of its own, since NFS cannot share appends."""

from __future__ import annotations

import glob
import json
import math
import os
import re
from pathlib import Path

from .errors import Refusal
from .metrics import UNNAMED, Metrics, flatten, is_finite
from .output import NUMBER

FOUR_COLUMNS = "view\tscore\terror\tkey"
HEADER = f"{FOUR_COLUMNS}\tmetrics"


def as_cell(text: str) -> str:
    """So that a spreadsheet takes it neither for a formula nor for a quoted cell."""
    text = re.sub(r"\s", " ", text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", '"')) else text


class Ledger:
    def __init__(self, path: Path | None, part: tuple[int, int] | None = None) -> None:
        self.metrics: dict[str, Metrics] = {}
        self.has_four_columns = False
        self.rows: set[str] = set()
        self.path = Path(f"{path}.part-{part[0]}-of-{part[1]}") if path and part else path
        if not path or not self.path:
            return
        for file in [path, *path.parent.glob(f"{glob.escape(path.name)}.part-*-of-*")]:
            self.read(file)
        # An unwritable file shows now, and not after the first evaluation.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as output:
            if not output.tell():
                output.write(f"{HEADER}\n".encode())
            elif os.pread(output.fileno(), 1, output.tell() - 1) != b"\n":
                output.write(b"\n")

    def read(self, file: Path) -> None:
        refusal = Refusal(
            f"{file} is not a results file as avgfs-sweep writes it, in UTF-8 with no byte-order mark; "
            "name another with --results"
        )
        try:
            lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
        except UnicodeDecodeError:
            raise refusal from None
        if lines and lines[0] not in (HEADER, FOUR_COLUMNS):
            raise refusal
        if file == self.path:
            self.rows.update(lines)
        # A line that was cut short ends in half a key or half an object, and so matches nothing.
        for fields in (line.split("\t") for line in lines[1:]):
            if len(fields) == 4 and NUMBER.fullmatch(fields[1]) and math.isfinite(float(fields[1])):
                self.has_four_columns = True
                self.metrics.setdefault(fields[3], {UNNAMED: float(fields[1])})
            elif len(fields) == 5:
                try:
                    self.note(fields[3], flatten(json.loads(fields[4])))
                except ValueError:
                    continue

    def note(self, key: str, metrics: Metrics) -> None:
        if metrics:
            self.metrics[key] = metrics

    def add(self, view: str, score: float | None, error: str, key: str, metrics: Metrics) -> None:
        metrics = {name: value for name, value in metrics.items() if is_finite(value)}
        self.note(key, metrics)
        saved = json.dumps(metrics, separators=(",", ":")) if metrics else ""
        cells = (re.sub(r"\s", " ", view), "" if score is None else repr(score), as_cell(error), key, saved)
        row = "\t".join(cells)
        if self.path and row not in self.rows:
            self.rows.add(row)
            with self.path.open("a", encoding="utf-8", errors="backslashreplace") as output:
                output.write(row + "\n")
