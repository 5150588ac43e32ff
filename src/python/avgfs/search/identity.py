"""What tells one scoring function from another, so that a saved score serves only the one that gave it."""

from __future__ import annotations

import contextlib
import dis
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

SETTINGS = (str, int, float, Path)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def outside_values(function: Any) -> list[Any]:
    """The enclosed and global variables that it only reads. Those that it assigns are counters, and no settings."""
    steps = list(instructions(function.__code__))
    found = {step.argval: function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    return [value for name, value in found.items() if name not in assigned]


def facts(function: Callable[..., Any], seen: list[Any]) -> Iterator[object]:
    """Its code and settings, and those of the functions of its module that it calls."""
    inner: Any = inspect.unwrap(getattr(function, "func", function))
    inner = inner if inspect.isroutine(inner) else type(inner).__call__
    seen.append(inner)
    yield getattr(inner, "__qualname__", "")
    with contextlib.suppress(OSError, TypeError):
        yield inspect.getsource(inner)
    values = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    if code := getattr(inner, "__code__", None):
        # Two lambdas may share a line.
        values += [*code.co_consts, *code.co_names, *(inner.__defaults__ or ()), *outside_values(inner)]
        values += (inner.__kwdefaults__ or {}).values()
    for value in values:
        if isinstance(value, SETTINGS):
            yield value
        elif inspect.isfunction(value) and value.__module__ == inner.__module__ and inspect.unwrap(value) not in seen:
            yield from facts(value, seen)


def describe(function: Callable[..., Any]) -> str:
    """What it reads from elsewhere, such as the data, cannot be known."""
    return hashlib.sha256(ascii(list(facts(function, []))).encode()).hexdigest()
