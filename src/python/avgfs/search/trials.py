"""Points in ranges, chosen by Optuna. It resumes because a seed and the saved scores give the same points again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .candidates import Candidate, Range, name_of
from .errors import Misuse
from .ranking import Setting
from .views import OWN, Views

# It must not depend on the number of trials, or asking for more would change the first ones.
RANDOM_TRIALS = 6
# How finely a range is cut, which keeps names short.
DIGITS = 3


def import_optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise Misuse("trials need Optuna: pip install optuna") from None
    return optuna


class Trials:
    def __init__(self, views: Views, axes: Mapping[str, Range | Sequence[Setting]], seed: int, goal_count: int) -> None:
        self.views, self.axes, self.optuna = views, axes, import_optuna()
        weights = axes.get("weights")
        self.varies_each_weight = isinstance(weights, Range) and not weights.prefix
        if self.varies_each_weight and not views.recipe(OWN):
            raise Misuse("a range of weights needs fixed sources, but this mount follows a run")
        verbosity = self.optuna.logging.get_verbosity()
        self.optuna.logging.set_verbosity(self.optuna.logging.WARNING)
        sampler = self.optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        self.study = self.optuna.create_study(sampler=sampler, directions=["minimize"] * goal_count)
        self.optuna.logging.set_verbosity(verbosity)

    def number(self, trial: Any, name: str, label: str, span: Range) -> Setting:
        if (self.views.options[name].argument or "").startswith("N"):
            if math.ceil(span.low) > span.high:
                raise Misuse(f"{name} is a whole number, and its range holds none")
            return int(trial.suggest_int(label, math.ceil(span.low), math.floor(span.high)))
        digits = DIGITS - math.floor(math.log10(span.high - span.low))
        return min(max(round(float(trial.suggest_float(label, span.low, span.high)), digits), span.low), span.high)

    def suggest(self, trial: Any) -> Candidate:
        options: dict[str, Any] = {}
        varied: dict[str, Setting] = {}
        for name, values in self.axes.items():
            if not isinstance(values, Range):
                varied[name] = options[name] = values[trial.suggest_categorical(name, range(len(values)))]
            elif name != "weights" or not self.varies_each_weight:
                varied[name] = self.number(trial, name, name, values)
                options[name] = f"{values.prefix}{varied[name]}"
        span = self.axes.get("weights")
        if isinstance(span, Range) and self.varies_each_weight:
            # The other options may select the sources.
            recipe = self.views.recipe(name_of(options)) or self.views.recipe(OWN)
            labels = [f"weight {position}" for position in range(len(recipe["sources"]))]
            varied.update({label: self.number(trial, "weights", label, span) for label in labels})
            options["weights"] = [varied[label] for label in labels]
        return Candidate(name_of(options), varied)

    def run(self, count: int, losses_of: Callable[[Candidate], list[float]]) -> None:
        for _ in range(count):
            trial = self.study.ask()
            # A failure counts as infinitely bad, which steers the search away.
            self.study.tell(trial, losses_of(self.suggest(trial)))
