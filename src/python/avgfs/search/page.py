"""A ranking as one self-contained page, in the style of the page of avgfs check."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from html import escape
from pathlib import Path

from .charts import Point, as_number, plot, strips
from .errors import Refusal
from .metrics import mean
from .ranking import TIE, Ranking, Result, Setting, losses, paired_error
from .table import figures, marks, printable
from .verdict import findings

START = "<!doctype html>"
SHADES = 9
MOST_CURVES = 12
ROWS_ABOVE_CHARTS = 12
TONES = {"baseline": "duplicate", "tied": "far", "pareto": "better"}


def text(untrusted: object) -> str:
    return escape(printable(str(untrusted)))


def section(heading: str, note: str, body: str, kind: str = "") -> str:
    return f'<section class="{kind}"><h2>{text(heading)}</h2><p class=note>{text(note)}</p>{body}</section>\n'


def direction(ranking: Ranking, index: int) -> str:
    return f"{ranking.name_of(index)}, {'lower' if ranking.goals[index].minimize else 'higher'} is better"


def point(ranking: Ranking, result: Result, x: Setting, index: int = 0) -> Point:
    kinds = ["winner"] if result is ranking.winner else marks(ranking, result)
    error = paired_error(result.values[index], ranking.scored[0].values[index]) or 0
    return Point(x, mean(result.values[index]), printable(result.view), " ".join(kinds), TIE * error)


def listing(ranking: Ranking, heading: str) -> str:
    scored, columns = ranking.scored, figures(ranking)
    bars = strips([point(ranking, result, 0) for result in scored]) if scored else []
    headings = "".join(f"<th class=number>{text(name)}" for name in [ranking.name_of(0), *columns])
    rows = [f"<tr><th><th>Candidate{headings}<th><th>"]
    for index, result in enumerate(ranking):
        name = f"<code>{text(result.view)}</code>"
        if result.left_out:
            name = (
                f'<span title="{text(result.view)}">without {text("/".join(Path(result.left_out).parts[-2:]))}</span>'
            )
        if result.score is None:
            row = f"<td><td class=name>{name}<td class=name colspan={len(columns) + 2}>{text(result.error)}"
            rows.append(f'<tr>{row}<td><span class="tag failed">failed</span>')
            continue
        cells = "".join(f"<td class=number>{cells[index]}" for cells in columns.values())
        tags = " ".join(f'<span class="tag {TONES[mark]}">{mark}</span>' for mark in marks(ranking, result))
        row = f"<td class='number index'>{index + 1}<td class=name>{name}<td class=number>{result.score:.6g}{cells}"
        rows.append(f"<tr>{row}<td class=plot>{bars[index]}<td class=marks>{tags}")
    note = f"By {direction(ranking, 0)}. "
    if any(result.standard_error is not None for result in scored):
        note += (
            "A bar is two standard errors of the difference from the best: one that reaches the dashed line is a tie."
        )
    else:
        note += "For error bars and ties, let the evaluation give one number for each example."
    return section(heading, note, "<div class=scroll><table class=list>" + "\n".join(rows) + "</table></div>", "wide")


def in_order(values: Sequence[Setting]) -> list[Setting]:
    distinct = list({str(value): value for value in values}.values())
    return sorted(distinct, key=lambda value: (as_number(value) is None, as_number(value) or 0, str(value)))


def curve(ranking: Ranking, results: list[Result], name: str, index: int, is_alone: bool) -> str:
    order = list(map(str, in_order([result.varied[name] for result in results])))
    results = sorted(results, key=lambda result: order.index(str(result.varied[name])))
    points = [point(ranking, result, result.varied[name], index) for result in results]
    level = mean(ranking.baseline.values[index]) if ranking.baseline and ranking.baseline.values else None
    is_curve = is_alone and len(order) == len(points) and all(as_number(each.x) is not None for each in points)
    chart = plot(points, points if is_curve else [], (name, printable(ranking.name_of(index))), level)
    return section(f"{ranking.name_of(index)} over {name}", f"{direction(ranking, index)}.", chart)


def shading(ranking: Ranking, results: list[Result], index: int) -> Callable[[Result], str]:
    """By rank, so that one wild score does not make the rest look alike."""
    order = sorted({losses(result, ranking.goals)[index] for result in results}, reverse=True)
    last = max(len(order) - 1, 1)
    return lambda result: f"h{1 + order.index(losses(result, ranking.goals)[index]) * (SHADES - 1) // last}"


def heat_map(ranking: Ranking, results: list[Result], names: list[str], index: int) -> str | None:
    """A table for a grid, coloured dots for scattered numbers, and None for anything else."""
    down, across = (in_order([result.varied[name] for result in results]) for name in names)
    shade, heading = shading(ranking, results, index), f"{ranking.name_of(index)} over {names[0]} and {names[1]}"
    note = f"{direction(ranking, index)}. Darker is better, and the winner is outlined."

    def kind(result: Result) -> str:
        return shade(result) + (" winner" if result is ranking.winner else "")

    if len(down) * len(across) > 2 * len(results):
        if any(as_number(value) is None for value in [*down, *across]):
            return None
        dots = [
            Point(each.varied[names[1]], float(each.varied[names[0]]), printable(each.view), kind(each))
            for each in results
        ]
        return section(heading, note, plot(dots, [], (names[1], names[0])))
    cells = {
        tuple(
            str(result.varied[name]) for name in names
        ): f'<td class="{kind(result)}">{mean(result.values[index]):.5g}'
        for result in results
    }
    rows = [f"<tr><th>{text(names[0])} \\ {text(names[1])}" + "".join(f"<th>{text(value)}" for value in across)]
    for row in down:
        found = (cells.get((str(row), str(column)), "<td class=void>") for column in across)
        rows.append(f"<tr><th class=name>{text(row)}{''.join(found)}")
    return section(heading, note, "<div class=scroll><table class='heat scores'>" + "\n".join(rows) + "</table></div>")


def varied_sections(ranking: Ranking) -> Iterator[str]:
    results = [result for result in ranking.scored if result.varied]
    names = list(dict.fromkeys(name for result in results for name in result.varied))
    names = [name for name in names if len({str(each.varied[name]) for each in results if name in each.varied}) > 1]
    for index in range(len(ranking.goals)):
        is_plane = len(names) == 2 and all(set(names) <= set(result.varied) for result in results)
        if plane := is_plane and heat_map(ranking, results, names, index):
            yield plane
            continue
        for name in names[:MOST_CURVES]:
            yield curve(ranking, [each for each in results if name in each.varied], name, index, len(names) == 1)


def front(ranking: Ranking) -> str:
    points = [point(ranking, result, mean(result.values[0]), 1) for result in ranking.scored]
    joined = [each for each, result in zip(points, ranking.scored) if result.pareto and len(ranking.goals) == 2]
    chart = plot(points, joined, (printable(direction(ranking, 0)), printable(direction(ranking, 1))))
    return section(
        "The Pareto front", "The filled dots are candidates that no other beats on every metric.", chart, "front"
    )


def page(ranking: Ranking, subject: str, evaluation: str) -> str:
    sections = [*varied_sections(ranking), *([front(ranking)] if ranking.scored and len(ranking.goals) > 1 else [])]
    listings = [listing(ranking, "Ranking")]
    if ranking.confirmation:
        listings.append(listing(ranking.confirmation, "On the confirming data"))
    ordered = [*listings, *sections] if len(ranking) <= ROWS_ABOVE_CHARTS else [*sections, *reversed(listings)]
    title = f"Best: {ranking.winner.view}" if ranking.winner else "No candidate has a score"
    found = "".join(f'<li class="{tone}">{text(sentence)}' for tone, sentence in findings(ranking))
    return (
        f"{START}\n<html lang=en><meta charset=utf-8><title>avgfs sweep</title>\n"
        '<meta name=viewport content="width=device-width, initial-scale=1">\n'
        "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<style>\n{Path(__file__).with_name('report.css').read_text(encoding='utf-8')}</style>\n<body>\n"
        f"<header><p class=note>avgfs sweep &middot; {len(ranking)} candidates from {text(subject)} &middot; "
        f"scored by <code>{text(evaluation)}</code></p><h1>{text(title)}</h1><ul class=findings>{found}</ul></header>\n"
        f'<main class="columns sweep">\n{"".join(ordered)}</main>\n'
    )


def check_page(path: Path) -> None:
    """Before hours of evaluation. A slip such as --html eval.py must not cost the file."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(START)).lower() not in (b"", START.encode()):
                raise Refusal(f"{path} exists and is not a web page; name another file")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise Refusal(f"cannot write {path}; name a file in a folder that exists and that you may write to")


def write_page(path: Path, ranking: Ranking, subject: str, evaluation: str) -> None:
    path.write_text(page(ranking, subject, evaluation), encoding="utf-8", errors="backslashreplace")
