"""Small SVG charts. Their look is in report.css."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from .output import NUMBER
from .ranking import Setting

WIDTH, HEIGHT = 400, 260
LEFT, RIGHT, TOP, BOTTOM = 68, 16, 12, 44
MOST_LABELS = 5


@dataclass
class Point:
    x: Setting
    y: float
    title: str
    # Its classes: "winner", "tied", "front", "baseline" or a shade.
    kind: str = ""
    reach: float = 0


def as_number(value: Setting) -> float | None:
    return float(value) if NUMBER.fullmatch(str(value)) and math.isfinite(float(value)) else None


class Scale:
    """From values to pixels: numbers in proportion, and words evenly."""

    def __init__(self, values: Sequence[Setting], start: float, end: float) -> None:
        self.start, self.end = start, end
        numbers = [number for number in map(as_number, values) if number is not None]
        self.words = [] if len(numbers) == len(values) else list(dict.fromkeys(map(str, values)))
        low, high = (0.0, len(self.words) - 1.0) if self.words else (min(numbers), max(numbers))
        room = 0.5 if self.words else (high - low) * 0.06 or abs(high) * 0.01 or 1
        self.low, self.high = low - room, high + room
        self.is_whole = all(number.is_integer() for number in numbers) and high - low > 1

    def position(self, value: Setting) -> float:
        number = self.words.index(str(value)) if self.words else float(value)
        return round(self.start + (number - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> list[Setting]:
        if self.words:
            return list(self.words[:: math.ceil(len(self.words) / MOST_LABELS)])
        rough = (self.high - self.low) / MOST_LABELS
        unit = 10.0 ** math.floor(math.log10(rough))
        step = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough), int(self.is_whole))
        return [f"{n * step:.9g}" for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def dot(point: Point, x: float, y: float) -> str:
    return f'<circle class="{point.kind}" cx="{x}" cy="{y}" r="4.5"><title>{escape(point.title)}</title></circle>'


def line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path class="{kind}" d="M{x1} {y1}L{x2} {y2}"/>'


def label(text: Setting, x: float, y: float, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{extra}>{escape(str(text))}</text>'


def plot(points: Sequence[Point], joined: Sequence[Point], names: tuple[str, str], level: float | None = None) -> str:
    """Dots with their error bars, a line through those that are joined, and a dashed one at a level."""
    heights = [point.y + side * point.reach for point in points for side in (-1, 1)]
    across = Scale([point.x for point in points], LEFT, WIDTH - RIGHT)
    up = Scale(heights if level is None else [*heights, level], HEIGHT - BOTTOM, TOP)
    parts = [f'<svg class="chart" viewBox="0 0 {WIDTH} {HEIGHT}" role="img">']
    for tick in up.ticks():
        y = up.position(tick)
        parts += [line("grid", LEFT, y, WIDTH - RIGHT, y), label(tick, LEFT - 6, y + 4, "end")]
    for tick in across.ticks():
        x = across.position(tick)
        parts += [line("grid", x, TOP, x, HEIGHT - BOTTOM), label(tick, x, HEIGHT - BOTTOM + 16)]
    parts.append(label(names[0], (LEFT + WIDTH - RIGHT) / 2, HEIGHT - 6))
    parts.append(label(names[1], (BOTTOM - HEIGHT - TOP) / 2, 12, extra=' transform="rotate(-90)"'))
    if level is not None:
        y = up.position(level)
        parts += [line("level", LEFT, y, WIDTH - RIGHT, y), label("baseline", WIDTH - RIGHT - 4, y - 4, "end")]
    corners = sorted((across.position(point.x), up.position(point.y)) for point in joined)
    if len(corners) > 1:
        parts.append(f'<path class="curve" d="M{"L".join(f"{x} {y}" for x, y in corners)}"/>')
    for point in sorted(points, key=lambda point: "winner" in point.kind):
        x = across.position(point.x)
        if point.reach:
            parts.append(line("reach", x, up.position(point.y - point.reach), x, up.position(point.y + point.reach)))
        parts.append(dot(point, x, up.position(point.y)))
    return "".join([*parts, "</svg>"])


def strips(points: Sequence[Point]) -> list[str]:
    """For the rows of a table: each point's y with its error bar, on one scale, and a rule at the first."""
    scale = Scale([point.y + side * point.reach for point in points for side in (-1, 1)], 0, 100)

    def strip(point: Point) -> str:
        rule, low, at, high = map(scale.position, (points[0].y, point.y - point.reach, point.y, point.y + point.reach))
        return (
            f'<svg class="chart strip" role="img"><line class="level" x1="{rule}%" x2="{rule}%" y2="100%"/>'
            f'<line class="reach" x1="{low}%" x2="{high}%" y1="50%" y2="50%"/>'
            f'<circle class="{point.kind}" cx="{at}%" cy="50%" r="4"/></svg>'
        )

    return [strip(point) for point in points]
