"""The search: which candidates are scored, and in what order."""

from __future__ import annotations

import difflib
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from .candidates import Candidate, Pool, Range, grid
from .errors import Failure, Misuse
from .ranking import Ranking, Setting
from .scoring import Evaluation, Scoring
from .trials import Trials
from .views import OWN

POLL_SECONDS = 0.5


@dataclass
class Plan:
    """What to try. With none of the first four, that is the default list."""

    views: Sequence[str] = ()
    vary: Mapping[str, Range | Sequence[Setting]] = field(default_factory=dict)
    leave_one_out: bool = False
    greedy: bool = False
    baseline: str | None = None
    trials: int | None = None
    seed: int = 0
    follow: bool = False
    part: tuple[int, int] | None = None

    def check(self) -> None:
        if self.trials is None and any(isinstance(values, Range) for values in self.vary.values()):
            raise Misuse("a range needs a number of trials, such as --trials 20 (in Python, trials=20)")
        if self.trials is not None and (self.trials < 1 or not self.vary):
            raise Misuse("trials need a number from 1 up, and an option to vary")
        if not all(self.vary.values()):
            raise Misuse("an option to vary has no values")
        if not 0 <= self.seed < 2**32:
            raise Misuse("the seed is a whole number from 0 to 4294967295")
        if self.trials and self.part:
            raise Misuse("trials cannot be shared out, since each depends on those before it")
        if self.follow and (self.trials or self.greedy or self.leave_one_out or self.part):
            raise Misuse("following a run goes with views and a grid, but not with trials, parts, or sets of sources")


class Search:
    def __init__(self, scoring: Scoring, plan: Plan) -> None:
        self.scoring, self.plan, self.views = scoring, plan, scoring.views
        self.baseline = plan.baseline
        for name in plan.vary:
            if name not in self.views.options:
                hints = [f"; did you mean {near}?" for near in difflib.get_close_matches(name, self.views.options, 1)]
                raise Misuse(f"cannot vary {name}: views have no such option{''.join(hints)}")
        if plan.baseline and not plan.follow:
            self.baseline = self.find_baseline(plan.baseline)

    def find_baseline(self, name: str) -> str:
        """A view, or the path of one source. Without it a sweep cannot answer what it was asked."""
        try:
            with self.views.hold(name):
                return name
        except Failure as failure:
            for position, path in self.pool.paths.items():
                if os.path.realpath(path) == os.path.realpath(name[1:]):
                    return self.pool.subset([position])
            raise Misuse(
                f"the baseline {name} is no view: {failure}\nName one such as @last:1, or one of the sources."
            ) from None

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.views)

    def ranking(self) -> Ranking:
        return Ranking(self.scoring.results.values(), self.scoring.goals, self.baseline)

    def listed(self) -> list[Candidate]:
        plan = self.plan
        lists = {name: values for name, values in plan.vary.items() if not isinstance(values, Range)}
        return [*map(Candidate, plan.views), *(grid(lists) if plan.vary and not plan.trials else [])]

    def singles(self) -> list[Candidate]:
        return [Candidate(self.pool.subset([position])) for position in self.pool.paths]

    def fixed(self) -> list[Candidate]:
        """The candidates that are known before any is scored."""
        plan = self.plan
        is_default = not (plan.views or plan.vary or plan.greedy or plan.leave_one_out)
        compared = self.pool.default_list() if is_default else self.pool.leave_one_out() if plan.leave_one_out else []
        first = [Candidate(self.baseline)] if self.baseline else []
        self.baseline = self.baseline or (compared[0].view if compared else None)
        return [*first, *compared, *(self.singles() if plan.greedy else []), *self.listed()]

    def stir(self) -> None:
        """The greedy soup: from the best source down, each joins if it improves the mean."""

        def loss(positions: list[int]) -> float:
            return self.scoring.losses(Candidate(self.pool.subset(positions)))[0]

        count = len(self.pool.paths)
        ranked = sorted((loss([position]), position) for position in self.pool.paths)
        order = [position for own, position in ranked if own < math.inf]
        kept = order[:1]
        self.scoring.planned -= count - max(len(order), 1)
        for position in order[1:]:
            if loss([*kept, position]) < loss(kept):
                kept.append(position)
        if kept:
            self.scoring.tell(f"the greedy soup is {self.pool.subset(kept)}, with {len(kept)} of {count} sources")

    def run(self) -> None:
        plan, scoring = self.plan, self.scoring
        trials = Trials(self.views, plan.vary, plan.seed, len(scoring.goals)) if plan.trials else None
        candidates = self.fixed()
        part, part_count = plan.part or (0, 1)
        own = set(list(dict.fromkeys(candidate.view for candidate in candidates))[part::part_count])
        stirs = plan.greedy and not plan.part
        scoring.planned = len(own) + (len(self.pool.paths) - 1 if stirs else 0) + (plan.trials or 0)
        for candidate in candidates:
            if candidate.view in own:
                scoring.losses(candidate)
        if stirs:
            self.stir()
        if trials:
            trials.run(plan.trials or 0, scoring.losses)

    def follow(self, after_each: Callable[[], None]) -> None:
        """Until interrupted. The listed views are scored as of each new checkpoint; without any, the newest window."""
        seen = None
        while True:
            latest = self.views.latest()
            recipe = latest and latest != seen and self.views.recipe(latest)
            if not latest or not recipe:
                time.sleep(POLL_SECONDS)
                continue
            seen, step = latest, recipe["sources"][-1]["step"]
            pinned = [
                Candidate(f"@max-step:{step}{each.view.removeprefix(OWN)}", {"step": step, **each.varied})
                for each in self.listed()
            ]
            first = [Candidate(self.baseline)] if self.baseline else []
            for candidate in [*first, *(pinned or [Candidate(latest, {"step": step})])]:
                self.scoring.losses(candidate)
                after_each()

    def confirm(self, ranking: Ranking, evaluation: Evaluation) -> None:
        scoring = replace(self.scoring, evaluation=evaluation, results={}, first_scored=None)
        views = dict.fromkeys(result.view for result in (ranking.winner, ranking.baseline) if result and result.values)
        scoring.planned = len(views)
        scoring.tell("confirming:")
        for view in views:
            scoring.losses(Candidate(view))
        ranking.confirmation = Ranking(scoring.results.values(), scoring.goals, self.baseline)
