"""avgfs.sweep: the search of avgfs-sweep, with a function in place of a command."""

from __future__ import annotations

import json
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

from .._errors import Refused, UsageError
from .._view import View
from .candidates import Range, name_of, parse_values
from .errors import Failure, Misuse, Refusal
from .identity import describe
from .ledger import Ledger
from .library import Derived
from .metrics import Goal, Metrics, flatten, parse_goals, plain
from .page import check_page, write_page
from .ranking import Ranking, Setting
from .scoring import Scoring
from .search import Plan, Search
from .shipping import check_destination, export_winner
from .views import as_name

# "@last:5", or {"last": 5}.
Named = Union[str, Mapping[str, Any]]
PathName = Union[str, "os.PathLike[str]"]
ADVICE = 'Say which one ranks, as in metrics="NAME:min".'
MORE_IS_BETTER = re.compile(r"(?<![a-z])(?:acc(?:uracy)?|f1|auc|auroc|bleu|rouge\w*|precision|recall|reward)(?![a-z])")
# A longer tuple is taken for examples.
MOST_RETURNED_VALUES = 8


@dataclass
class Function:
    views: Derived
    function: Callable[[View], Any]
    role: str
    has_direction: bool = True
    first_exception: Exception | None = None

    def __post_init__(self) -> None:
        self.identity = json.dumps([self.role, describe(self.function), os.getcwd()]).encode()

    def __call__(self, view: str) -> Metrics:
        try:
            returned = self.function(self.views.view(view))
        except Exception as exception:
            # Its frames may hold the very tensors that used up the memory.
            traceback.clear_frames(exception.__traceback__)
            self.first_exception = self.first_exception or exception
            raise Failure(f"{type(exception).__name__}: {exception}") from None
        if isinstance(returned, tuple) and 1 < len(returned) <= MOST_RETURNED_VALUES:
            if not hasattr(returned, "_asdict"):
                raise Misuse(
                    f"{self.role} returned a tuple of {len(returned)} values\n"
                    'Return metrics as a dict, such as {"loss": loss, "acc": acc}, and examples as a list.'
                )
            returned = returned._asdict()
        metrics = flatten(returned)
        if not self.has_direction and len(metrics) == 1 and MORE_IS_BETTER.search(min(metrics).lower()):
            raise Misuse(f"the lowest {min(metrics)} would win\nSay which is better: minimize=False, or minimize=True.")
        return metrics


def name(candidate: Named) -> str:
    if isinstance(candidate, Mapping):
        return name_of(candidate)
    if not isinstance(candidate, str):
        raise Misuse(f'a candidate is a name such as "@last:5", or options such as {{"last": 5}}, not {candidate!r}')
    return as_name(candidate)


def axis(values: str | Iterable[Any]) -> Range | Sequence[Setting]:
    return parse_values(values) if isinstance(values, str) else [plain(value) for value in values]


def sweep(
    view: View,
    candidates: Iterable[Named] | None,
    score: Callable[[View], Any],
    minimize: bool | None = None,
    greedy: bool = False,
    *,
    metrics: str | Sequence[str] | Mapping[str, str] = (),
    baseline: Named | None = None,
    leave_one_out: bool = False,
    vary: Mapping[str, str | Iterable[Any]] | None = None,
    trials: int | None = None,
    seed: int = 0,
    confirm: Callable[[View], Any] | None = None,
    results: PathName | None = None,
    html: PathName | None = None,
    export: PathName | None = None,
    force: bool = False,
    progress: bool = True,
) -> Ranking:
    """Calls score with the view of each candidate, and returns the results, best first: by default, the lowest.

    score returns a number, one number for each example, or a dict of these. If it raises, that candidate fails and the
    sweep goes on. With candidates=None and nothing else to try, the default list is tried. The keywords are the options
    of avgfs-sweep(1), as in metrics=["loss:min"] and vary={"last": [2, 4], "weights": "ema:0.5..0.99"}.
    """
    if not isinstance(view, View):
        raise UsageError(f"sweep takes a view, as avgfs.open gives it, not {view!r}")
    if isinstance(metrics, Mapping):
        metrics = [f"{metric}:{direction}" for metric, direction in metrics.items()]
    try:
        listed = [candidates] if isinstance(candidates, (str, Mapping)) else candidates
        plan = Plan(
            views=[] if listed is None else list(map(name, listed)),
            vary={option.replace("_", "-"): axis(values) for option, values in (vary or {}).items()},
            leave_one_out=leave_one_out,
            greedy=greedy,
            baseline=None if baseline is None else name(baseline),
            trials=trials,
            seed=seed,
        )
        plan.check()
        goals = parse_goals([metrics] if isinstance(metrics, str) else metrics) or [
            Goal(None, minimize is None or minimize)
        ]
        if export:
            check_destination(Path(export))
        if html:
            check_page(Path(html))
        views = Derived(view)
        function = Function(views, score, "score", has_direction=minimize is not None or bool(metrics))
        ledger = Ledger(Path(results) if results else None)
        search = Search(Scoring(views, function, goals, ledger, ADVICE, shows_progress=progress), plan)
        search.run()
        ranking = search.ranking()
        if not ranking.winner:
            raise Refused(
                f"no candidate got a score; {ranking[0].view}: {ranking[0].error}"
            ) from function.first_exception
        if ranking.is_level():
            warnings.warn("every view has the same score; does the function call load_into?", stacklevel=2)
        if confirm:
            search.confirm(ranking, Function(views, confirm, "confirm"))
        if html:
            write_page(Path(html), ranking, "a view", getattr(score, "__name__", "a function"))
        if export:
            export_winner(ranking, Path(export), force)
        return ranking
    except (Misuse, Refusal) as error:
        raise (UsageError if isinstance(error, Misuse) else Refused)(str(error)) from None
