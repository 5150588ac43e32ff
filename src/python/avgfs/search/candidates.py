"""Naming candidates: the default list, sets of sources, and grids."""

from __future__ import annotations

import contextlib
import glob
import itertools
import math
import re
from collections.abc import Mapping, Sequence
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
    return list(map(as_setting, values))


def grid(axes: Mapping[str, Sequence[Setting]]) -> list[Candidate]:
    points = (dict(zip(axes, values)) for values in itertools.product(*axes.values()))
    return [Candidate(name_of(point), point) for point in points]


class Pool:
    """The sources to choose from, and names for plain means of some of them."""

    def __init__(self, views: Views) -> None:
        self.views = views
        self.sources = views.sources()
        if not self.sources:
            raise Refusal("there is no source to evaluate yet")

    def normalised(self, view: str) -> str:
        recipe = self.views.recipe(view)
        is_scaled = recipe and not math.isclose(recipe["divisor"], sum(item["weight"] for item in recipe["sources"]))
        return view + ("@no-normalize:false" if is_scaled else "")

    def mean_of(self, selection: str) -> str:
        """Whatever weights it would inherit."""
        recipe = self.views.recipe(selection)
        is_weighted = recipe and len({source["weight"] for source in recipe["sources"]}) > 1
        return self.normalised(selection + ("@weights:uniform" if is_weighted else ""))

    def subset(self, positions: Sequence[int]) -> str:
        """By step where it can, because positions move while a mount follows a run."""
        steps = [source["step"] for source in self.sources]
        name = "@steps:" + "_".join(str(steps[position]) for position in sorted(positions))
        if None in steps or len(set(steps)) < len(steps) or len(name) > LONGEST_STEPS:
            name = "@pick:" + "_".join(map(str, sorted(positions)))
        absent = [position for position in range(min(positions), len(steps)) if position not in positions]
        if len(name) > LONGEST_STEPS and len(absent) < 2:
            # A pattern is matched against paths too, and its end is enough.
            ends = ["/".join(self.sources[position]["path"].split("/")[-2:]) for position in absent]
            name = f"@last:{len(positions)}" + "".join(name_of({"skip": f"*/{glob.escape(end)}"}) for end in ends)
            recipe, wanted = self.views.recipe(name), {self.sources[position]["path"] for position in positions}
            if recipe and {source["path"] for source in recipe["sources"]} != wanted:
                raise Refusal(f"a view's name is too short to list {len(positions)} of these sources")
        return self.mean_of(name)

    def default_list(self) -> list[Candidate]:
        """It starts with the newest source alone."""
        count = len(self.sources)
        sizes = [*(size for size in WINDOWS if size < count), count]
        windows = [Candidate(self.mean_of(f"@last:{size}"), {"last": size}) for size in sizes]
        weighted = [self.normalised(f"@last:{count}@weights:{weights}") for weights in SCHEDULES if count > 1]
        return [*windows, *map(Candidate, weighted)]

    def leave_one_out(self) -> list[Candidate]:
        """It starts with all the sources of the own view."""
        own = {source["path"] for source in (self.views.recipe(OWN) or {"sources": self.sources})["sources"]}
        positions = [position for position, source in enumerate(self.sources) if source["path"] in own]
        if len(positions) < 2:
            raise Refusal("leaving one out needs two sources or more")
        return [Candidate(self.subset(positions))] + [
            Candidate(self.subset([other for other in positions if other != out]), left_out=self.sources[out]["path"])
            for out in positions
        ]
