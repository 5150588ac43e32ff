"""A ranking for a terminal."""

from __future__ import annotations

import math
import re

from .metrics import mean
from .ranking import TIE, Ranking, Result

BAR_WIDTH = 30


def printable(text: str) -> str:
    """Without what would control a terminal, or could not be encoded."""
    return re.sub("[\0-\t\v-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def marks(ranking: Ranking, result: Result) -> list[str]:
    chosen = {"baseline": result is ranking.baseline, "tied": result.tied, "pareto": result.pareto}
    return [mark for mark, is_so in chosen.items() if is_so]


def figures(ranking: Ranking) -> dict[str, list[str]]:
    """The columns after the score, for the candidates that have one."""
    scored, columns = ranking.scored, {}
    if any(result.standard_error is not None for result in scored):
        columns[f"{TIE} s.e."] = ["", *(f"{TIE * (result.standard_error or 0):.3g}" for result in scored[1:])]
    if any(result.gain is not None for result in scored):
        columns["gain"] = ["" if result is ranking.baseline else f"{result.gain:+.4g}" for result in scored]
    for index in range(1, len(ranking.goals)):
        heading = f"{ranking.name_of(index)}:{'min' if ranking.goals[index].minimize else 'max'}"
        columns[heading] = [f"{mean(result.values[index]):.6g}" for result in scored]
    return columns


def bar(ranking: Ranking, result: Result, block: str) -> str:
    best, worst, own = (mean(each.values[0]) for each in (ranking.scored[0], ranking.scored[-1], result))
    share = (worst - own) / (worst - best) if 0 < abs(worst - best) < math.inf else 1
    return block * round(1 + share * (BAR_WIDTH - 1))


def table(ranking: Ranking, block: str) -> str:
    width = max(map(len, ["view", *(result.view for result in ranking)]))
    columns = figures(ranking)
    widths = [max(map(len, [heading, *cells])) for heading, cells in columns.items()]

    def line(rank: object, view: str, score: str, cells: list[str], rest: str) -> str:
        middle = "".join(f"{cell:>{size}}  " for cell, size in zip(cells, widths))
        return printable(f"{rank!s:>4}  {view:{width}}  {score:>12}  {middle}{rest}".rstrip())

    goal = ranking.goals[0]
    lines = [
        line(
            "rank", "view", goal.name or "score", list(columns), f"({'lower' if goal.minimize else 'higher'} is better)"
        )
    ]
    for index, result in enumerate(ranking):
        notes = marks(ranking, result) + ([f"without {result.left_out}"] if result.left_out else [])
        if result.score is None:
            lines.append(line("-", result.view, "failed", [], ", ".join([*notes, result.error or ""])))
        else:
            rest = f"{bar(ranking, result, block):{BAR_WIDTH}}  {', '.join(notes)}"
            cells = [cells[index] for cells in columns.values()]
            lines.append(line(index + 1, result.view, f"{result.score:.8g}", cells, rest))
    return "\n".join(lines)
