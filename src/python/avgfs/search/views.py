"""What the search needs from a mount, or from the library."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from .. import _native
from .._errors import Option
from .errors import Failure

# The name of the view that the others derive from.
OWN = "."


class Views(ABC):
    """The views of some sources, by name. One that avgfs refuses raises Failure."""

    @abstractmethod
    def hold(self, view: str) -> AbstractContextManager[bytes]:
        """Gives its recipe. Meanwhile the name keeps its meaning, even in a run that is followed."""

    @abstractmethod
    def load(self, view: str) -> AbstractContextManager[Path]:
        """Gives the path to load. Leaving raises Failure if a read met a NaN, since a loader may swallow that."""

    @abstractmethod
    def sources(self) -> list[dict[str, Any]]:
        """The path and step of each source that a view can choose, by position."""

    @abstractmethod
    def latest(self) -> str | None:
        """In a run that is followed, a lasting name for the newest window."""

    def recipe(self, view: str) -> Any:
        """Parsed, or None."""
        try:
            with self.hold(view) as recipe:
                return parse(recipe)
        except Failure:
            return None

    @property
    def options(self) -> Mapping[str, Option]:
        return _native.options()


def as_name(typed: str) -> str:
    """Takes "last:5" and "@last:5/" for "@last:5"."""
    typed = typed.rstrip("/") or OWN
    return typed if typed.startswith("@") or typed == OWN else f"@{typed}"


def parse(recipe: bytes) -> Any:
    return json.loads(recipe.decode(errors="surrogateescape"))
