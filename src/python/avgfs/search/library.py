"""Views through the library, where nothing is mounted."""

from __future__ import annotations

import json
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from .. import _view
from .._errors import Error, UsageError
from .errors import Failure, Misuse, Refusal
from .views import OWN, Views

# Opening a run costs more than asking a mount.
SECONDS_BETWEEN_LOOKS = 2


class Derived(Views):
    """What View.at gives. Each is dropped when the next is asked for."""

    def __init__(self, own: _view.View | None, via: Literal["auto", "fuse", "memory", "disk"] = "auto") -> None:
        self.own, self.via = own, via
        self.recent: dict[str, _view.View] = {}

    def root(self) -> _view.View:
        if self.own is None:
            raise Failure("the run has too few checkpoints yet")
        return self.own

    def view(self, name: str) -> _view.View:
        """A caller may close it."""
        if name not in self.recent or self.recent[name]._handle is None:
            self.recent = {name: self.root().at(None if name == OWN else name)}
        return self.recent[name]

    @contextmanager
    def hold(self, view: str) -> Iterator[bytes]:
        try:
            recipe = os.fsencode(self.view(view)._live().recipe())
        except Error as error:
            raise Failure(str(error)) from error
        yield recipe

    @contextmanager
    def load(self, view: str) -> Iterator[Path]:
        try:
            with self.view(view).path(via=self.via) as path:
                yield Path(path)
        except Error as error:
            raise Failure(str(error)) from error

    def sources(self) -> list[dict[str, Any]]:
        return list(json.loads(self.root()._live().choices()))

    def latest(self) -> str | None:
        raise Misuse("a view holds fixed sources; to follow a run, use avgfs-sweep --follow")


class Unmounted(Derived):
    """The sources of avgfs-sweep, where it does not mount them."""

    def __init__(
        self, sources: Sequence[str], options: Sequence[tuple[str, str | None]], via: str | None, follows: bool
    ) -> None:
        super().__init__(None, "disk" if via == "disk" else "memory")
        self.typed, self.looked = sources, time.monotonic()
        self.given: dict[str, Any] = {}
        for name, value in options:
            earlier = self.given.get(name, []) if self.options[name].repeats else []
            self.given[name] = [*earlier, "true" if value is None else value]
        warnings.formatwarning = lambda message, *_, **__: f"avgfs: warning: {message}\n"
        self.open(may_be_short=follows)

    def open(self, may_be_short: bool) -> None:
        try:
            self.own, self.recent = _view.open(*self.typed, framework="np", **self.given), {}
        except Error as error:
            # A run that is under way may hold too little, or a save that is being deleted.
            if isinstance(error, UsageError) or not may_be_short:
                raise (Misuse if isinstance(error, UsageError) else Refusal)(str(error)) from None
            if error.cause != "too-few-sources":
                warnings.warn(str(error), stacklevel=1)

    def latest(self) -> str | None:
        if time.monotonic() - self.looked > SECONDS_BETWEEN_LOOKS:
            self.open(may_be_short=True)
            self.looked = time.monotonic()
        step = self.own._sources[-1].step if self.own else None
        if step is not None and step < 0:
            raise Refusal("following needs a step, in each checkpoint's name or state")
        return None if step is None else f"@max-step:{step}"
