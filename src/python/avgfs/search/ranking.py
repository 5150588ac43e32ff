"""Results, and how they compare: order, paired standard errors, ties and the Pareto front."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Union

from .errors import Refusal
from .metrics import UNNAMED, Goal, Value, mean

Setting = Union[int, float, str]
# A difference within so many standard errors is a tie.
TIE = 2


@dataclass
class Result:
    """One candidate. If it failed, score is None and error says why."""

    view: str
    score: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    tied: bool = False
    pareto: bool = False
    left_out: str | None = None
    # Of the difference from the winner, over paired examples.
    standard_error: float | None = None
    # Over the baseline; more is better.
    gain: float | None = None
    gain_standard_error: float | None = None
    varied: dict[str, Setting] = field(default_factory=dict)
    # One for each goal.
    values: list[Value] = field(default_factory=list, repr=False)
    recipe: bytes = field(default=b"", repr=False)
    # In the results file. Two names of one average share it.
    key: str = field(default="", repr=False)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("values", "recipe", "key")}


def paired_error(first: Value, second: Value) -> float | None:
    if not isinstance(first, list) or not isinstance(second, list) or len(first) < 2:
        return None
    differences = [one - other for one, other in zip(first, second)]
    centre = statistics.fmean(differences)
    squares = math.fsum((difference - centre) * (difference - centre) for difference in differences)
    return math.sqrt(squares / (len(differences) - 1) / len(differences))


def losses(result: Result, goals: Sequence[Goal]) -> list[float]:
    """Signed so that less is better. Infinite where it failed."""
    return [goal.sign * mean(value) for goal, value in zip(goals, result.values)] or [math.inf] * len(goals)


def beats(one: list[float], other: list[float]) -> bool:
    return one != other and all(own <= others for own, others in zip(one, other))


class Ranking(list[Result]):
    """Best first, and failures last. Of equals, the first evaluated comes first."""

    def __init__(self, results: Iterable[Result], goals: Sequence[Goal], baseline: str | None) -> None:
        super().__init__(sorted(results, key=lambda result: losses(result, goals)))
        self.goals = goals
        self.scored = [result for result in self if result.score is not None]
        self.winner = self.scored[0] if self.scored else None
        self.baseline = next((result for result in self if result.view == baseline), None)
        # The winner and the baseline, on data that took no part in the choice.
        self.confirmation: Ranking | None = None
        front: list[list[float]] = []
        for result in self.scored:
            self.compare(result)
            own = losses(result, goals)
            # Only what sorts earlier can beat it.
            result.pareto = len(goals) > 1 and not any(beats(other, own) for other in front)
            if result.pareto:
                front.append(own)

    def compare(self, result: Result) -> None:
        own, best = result.values[0], self.scored[0].values[0]
        result.standard_error = paired_error(own, best)
        result.tied = result is not self.winner and abs(mean(own) - mean(best)) <= TIE * (result.standard_error or 0)
        if self.baseline and self.baseline.values:
            result.gain = self.goals[0].sign * (mean(self.baseline.values[0]) - mean(own)) + 0.0
            result.gain_standard_error = paired_error(own, self.baseline.values[0])

    def is_level(self) -> bool:
        """Different averages seldom score exactly alike, unless the evaluation ignores them."""
        are_alike = all(result.values == self.scored[0].values for result in self.scored)
        return are_alike and len({result.key for result in self.scored}) > 1

    def check_confirmed(self) -> None:
        for result in self.confirmation or []:
            if result.error:
                raise Refusal(f"confirming gave no score for {result.view}: {result.error}")

    def name_of(self, index: int) -> str:
        return self.goals[index].name or next(iter(self.scored[0].metrics if self.scored else [UNNAMED]))

    def to_json(self) -> dict[str, Any]:
        return {
            "winner": self.winner and self.winner.view,
            "baseline": self.baseline and self.baseline.view,
            "candidates": [result.to_json() for result in self],
            "confirmation": None if self.confirmation is None else self.confirmation.to_json(),
        }
