"""Giving each candidate its result once: from the results file, or else from the evaluation."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .candidates import Candidate
from .errors import Failure, Misuse
from .keys import four_column_keys, key_of
from .ledger import Ledger
from .metrics import UNNAMED, Goal, Metrics, Unclear, Value, check_finite, choose, is_finite, mean
from .ranking import Result, losses
from .table import printable
from .views import Views


class Evaluation(Protocol):
    # Scores that were saved under another identity are not reused.
    identity: bytes

    def __call__(self, view: str) -> Metrics: ...


def extent(value: Value) -> str:
    return f"{len(value)} examples" if isinstance(value, list) else "one number"


@dataclass
class Scoring:
    views: Views
    evaluation: Evaluation
    goals: Sequence[Goal]
    ledger: Ledger
    # How to name a metric, in the caller's spelling.
    advice: str
    may_run: bool = True
    shows_progress: bool = True
    planned: int = 0
    results: dict[str, Result] = field(default_factory=dict)
    first_scored: Result | None = None

    def tell(self, text: str, end: str = "\n") -> None:
        if self.shows_progress:
            print(printable(text), end=end, file=sys.stderr, flush=True)

    def saved(self, key: str, recipe: bytes) -> Metrics | None:
        keys = [key]
        if key not in self.ledger.metrics and self.ledger.has_four_columns:
            keys += four_column_keys(self.evaluation.identity, recipe, self.views.options)
        for metrics in filter(None, map(self.ledger.metrics.get, keys)):
            # Only a new evaluation can give a metric that was not kept.
            if self.goals[0].name is None or all(goal.name in metrics for goal in self.goals) or "" in metrics:
                return metrics
        return None

    def fill(self, result: Result, metrics: Metrics) -> None:
        names = choose(metrics, self.goals)
        for index, name in enumerate(names):
            check_finite(name, metrics[name])
            first = self.first_scored
            if first and extent(metrics[name]) != extent(first.values[index]):
                raise Failure(f"it gave {extent(metrics[name])}, but {first.view} gave {extent(first.values[index])}")
            if first and name not in ("", UNNAMED, *first.metrics) and UNNAMED not in first.metrics:
                raise Failure(f"it gave {name}, but {first.view} gave {', '.join(first.metrics)}")
        bare = self.goals[0].name or UNNAMED
        result.metrics = {name or bare: mean(value) for name, value in metrics.items() if is_finite(value)}
        result.values = [metrics[name] for name in names]
        result.score = mean(result.values[0])
        self.first_scored = self.first_scored or result

    def measure(self, result: Result) -> str:
        """Fills in the result and saves it. Returns a remark on how it was had."""
        key, began = "", time.monotonic()
        try:
            with self.views.hold(result.view) as result.recipe:
                key = result.key = key_of(self.evaluation.identity, result.recipe, self.views.options)
                known = self.saved(key, result.recipe)
                if not known and not self.may_run:
                    raise Failure("it has no saved score")
                metrics = known or self.evaluation(result.view)
            try:
                self.fill(result, metrics)
            except Unclear:
                # The evaluation may have taken hours, and will serve once a metric is named.
                if all(map(is_finite, metrics.values())):
                    self.ledger.add(result.view, None, "", key, metrics)
                raise
        except Failure as failure:
            result.error = str(failure).partition("\n")[0]
            if isinstance(failure, Unclear) and not self.first_scored:
                self.tell("unclear")
                raise Misuse(f"{result.view}: {result.error}\n{self.advice}") from None
            if self.may_run:
                self.ledger.add(result.view, None, result.error, key, {})
            return "failed: " + str(failure).replace("\n", "\n    ")
        self.ledger.add(result.view, result.score, "", key, metrics)
        examples = f", the mean of {extent(result.values[0])}" if isinstance(result.values[0], list) else ""
        return f"{result.score:.8g} ({'known' if known else f'{time.monotonic() - began:.1f} s'}){examples}"

    def losses(self, candidate: Candidate) -> list[float]:
        if candidate.view not in self.results:
            result, number = Result(candidate.view), len(self.results) + 1
            self.tell(f"[{number}/{max(number, self.planned)}] {result.view} ... ", end="")
            self.tell(self.measure(result))
            self.results[result.view] = result
        result = self.results[candidate.view]
        result.varied, result.left_out = result.varied or candidate.varied, result.left_out or candidate.left_out
        return losses(result, self.goals)
