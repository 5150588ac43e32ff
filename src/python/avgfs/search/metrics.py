"""Metrics: the named numbers that an evaluation gives, and the goals that rank by them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

from .errors import Failure, Misuse

# One number, or one for each example.
Value = Union[float, list[float]]
Metrics = dict[str, Value]
# The name of a value that came alone, which may stand for any one metric.
BARE = ""
# What results call a value that has no name.
UNNAMED = "score"
LISTED_NAMES = 40


@dataclass(frozen=True)
class Goal:
    """A metric and its direction. The name is None where the evaluation is to give only one metric."""

    name: str | None
    minimize: bool

    @property
    def sign(self) -> int:
        """Times this, less is better."""
        return 1 if self.minimize else -1


class Unclear(Failure):
    """The evaluation worked, but what it gave does not fit the goals."""


def parse_goals(texts: Sequence[str]) -> list[Goal]:
    goals: list[Goal] = []
    for text in texts:
        name, _, direction = text.rpartition(":")
        if not name or direction not in ("min", "max"):
            raise Misuse(f"a metric is NAME:min or NAME:max, not {text}")
        if any(goal.name == name for goal in goals):
            raise Misuse(f"the metric {name} is given twice")
        goals.append(Goal(name, direction == "min"))
    return goals


def mean(value: Value) -> float:
    return statistics.fmean(value) if isinstance(value, list) else value


def is_finite(value: Value) -> bool:
    return all(map(math.isfinite, value if isinstance(value, list) else [value]))


def plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def flatten(found: Any, name: str = BARE) -> Metrics:
    """The numbers and lists of numbers in a tree of mappings, by dotted path."""
    found = plain(found)
    metrics: Metrics = {}
    if isinstance(found, Mapping):
        for key, member in found.items():
            metrics.update(flatten(member, f"{name}.{key}" if name else str(key)))
    elif isinstance(found, (int, float)) and not isinstance(found, bool):
        metrics[name] = float(found)
    elif isinstance(found, Sequence) and not isinstance(found, (str, bytes)):
        items = [plain(item) for item in found]
        if items and all(isinstance(item, (int, float)) for item in items):
            metrics[name] = [float(item) for item in items]
    return metrics


def list_names(metrics: Metrics) -> str:
    names = [name or "one unnamed number" for name in metrics]
    more = f" and {len(names) - LISTED_NAMES} more" if len(names) > LISTED_NAMES else ""
    return ", ".join(names[:LISTED_NAMES]) + more


def choose(metrics: Metrics, goals: Sequence[Goal]) -> list[str]:
    """The key in metrics of each goal."""
    if not metrics:
        raise Failure("it gave no number")
    if len(goals) == 1 and len(metrics) == 1 and (goals[0].name is None or BARE in metrics):
        return list(metrics)
    if goals[0].name is None:
        raise Unclear(f"it gave several metrics: {list_names(metrics)}")
    for goal in goals:
        if goal.name not in metrics:
            raise Unclear(f"it gave no metric {goal.name}, only {list_names(metrics)}")
    return [str(goal.name) for goal in goals]


def check_finite(name: str, value: Value) -> None:
    for number in value if isinstance(value, list) else [value]:
        if not math.isfinite(number):
            raise Failure(f"its {name or UNNAMED} is {number}")
