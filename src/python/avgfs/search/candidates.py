"""Naming candidates: the default list, sets of sources, and grids."""

from __future__ import annotations

import contextlib
import glob
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from .errors import Misuse, Refusal
from .output import NUMBER
from .ranking import Setting
from .views import OWN, Views

WINDOWS = (1, 2, 3, 5, 8, 12, 20, 32, 64, 128)
SCHEDULES = ("ramp", "ema:0.8", "wsm:sqrt")
# A name holds 255 bytes, and options may follow the steps.
LONGEST_STEPS = 215
RANGE = re.compile(r"(?P<prefix>(?:.*:)?)(?P<low>[-+]?[\d.]*\d(?:e[-+]?\d+)?)\.\.(?P<high>[-+]?[\d.]*\d(?:e[-+]?\d+)?)")


@dataclass
class Candidate:
    view: str
    varied: dict[str, Setting] = field(default_factory=dict)
    left_out: str | None = None


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    # As in weights=ema:0.5..0.99.
    prefix: str = ""


def spell(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return "_".join(map(spell, value))
    return str(value).lower() if isinstance(value, bool) else quote(str(value), safe=":+*")


def name_of(options: Mapping[str, Any]) -> str:
    return "".join(f"@{name.replace('_', '-')}:{spell(value)}" for name, value in options.items()) or OWN


def as_setting(text: str) -> Setting:
    """A number, where that is spelled the same."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if str(kind(text)) == text and math.isfinite(kind(text)):
                return kind(text)
    return text


def parse_values(text: str) -> Range | list[Setting]:
    """A,B,C or LOW..HIGH."""
    if found := RANGE.fullmatch(text):
        if all(NUMBER.fullmatch(found[end]) for end in ("low", "high")) and float(found["low"]) < float(found["high"]):
            return Range(float(found["low"]), float(found["high"]), found["prefix"])
    values = [value.strip() for value in text.split(",")]
    if ".." in text or not all(values):
        raise Misuse(f"expected values as A,B,C or a range as LOW..HIGH, not {text}")
    # As in a range, ema:0.5,0.9 names its schedule once.
    for index, value in enumerate(values[1:]):
        if ":" in values[index] and NUMBER.fullmatch(value):
            values[index + 1] = f"{values[index].rpartition(':')[0]}:{value}"
    return list(map(as_setting, values))


def grid(axes: Mapping[str, Sequence[Setting]]) -> list[Candidate]:
    points = (dict(zip(axes, values)) for values in itertools.product(*axes.values()))
    return [Candidate(name_of(point), point) for point in points]


def places(paths: Iterable[str]) -> set[str]:
    return set(map(os.path.realpath, paths))


class Pool:
    """The sources to choose from, and names for plain means of some of them."""

    def __init__(self, views: Views) -> None:
        self.views = views
        listed, self.own = views.sources(), views.recipe(OWN)
        base = self.own and self.own["options"].get("base")
        self.steps = [source["step"] for source in listed]
        # By position, which a base among the sources takes up too.
        self.paths = {position: source["path"] for position, source in enumerate(listed) if source["path"] != base}
        if not self.paths:
            raise Refusal("there is no source to evaluate yet")

    def weights(self, view: str) -> tuple[list[float], float] | None:
        """With their divisor. None unless the view is one weighted average."""
        recipe = self.views.recipe(view) or {}
        return ([source["weight"] for source in recipe["sources"]], recipe["divisor"]) if "divisor" in recipe else None

    def normalised(self, view: str) -> str:
        found = self.weights(view)
        return view + ("@no-normalize:false" if found and not math.isclose(found[1], sum(found[0])) else "")

    def mean_of(self, selection: str) -> str:
        """Whatever weights it would inherit."""
        found = self.weights(selection)
        return self.normalised(selection + ("@weights:uniform" if found and len(set(found[0])) > 1 else ""))

    def subset(self, positions: Sequence[int]) -> str:
        """By step where it can, because positions move while a mount follows a run."""
        steps = self.steps
        name = "@steps:" + "_".join(str(steps[position]) for position in sorted(positions))
        if None in steps or len(set(steps)) < len(steps) or len(name) > LONGEST_STEPS:
            name = "@pick:" + "_".join(map(str, sorted(positions)))
        absent = set(self.paths) - set(range(min(positions))) - set(positions)
        if len(name) > LONGEST_STEPS and len(absent) < 2:
            # A pattern is matched against paths too, and their ends are enough.
            ends = ["/".join(self.paths[position].split("/")[-2:]) for position in absent]
            name = f"@last:{len(positions)}" + "".join(name_of({"skip": f"*/{glob.escape(end)}"}) for end in ends)
        name = self.mean_of(name)
        recipe, wanted = self.views.recipe(name), [self.paths[position] for position in positions]
        if recipe and places(source["path"] for source in recipe["sources"]) != places(wanted):
            raise Refusal(f"{name} does not hold the {len(wanted)} sources that were meant; name the views yourself")
        return name

    def default_list(self) -> list[Candidate]:
        """It starts with the newest source alone."""
        count = len(self.paths)
        sizes = [*(size for size in WINDOWS if size < count), count]
        windows = [Candidate(self.mean_of(f"@last:{size}"), {"last": size}) for size in sizes]
        weighted = [self.normalised(f"@last:{count}@weights:{weights}") for weights in SCHEDULES if count > 1]
        return [*windows, *map(Candidate, weighted)]

    def leave_one_out(self) -> list[Candidate]:
        """It starts with all the sources of the own view."""
        own = {source["path"] for source in self.own["sources"]} if self.own else set(self.paths.values())
        positions = [position for position, path in self.paths.items() if path in own]
        if len(positions) < 2:
            raise Refusal("leaving one out needs two sources or more")
        return [Candidate(self.subset(positions))] + [
            Candidate(self.subset([other for other in positions if other != out]), left_out=self.paths[out])
            for out in positions
        ]
