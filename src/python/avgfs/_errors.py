"""The exceptions, and the engine's messages with their options spelled as in Python."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple


class Error(Exception):
    """The base of all that avgfs raises. `cause` is a word to decide by, such as "non-finite" or "source-changed"."""

    def __init__(self, message: str, cause: str = "bad-data") -> None:
        super().__init__(message)
        self.cause = cause


class Refused(Error):
    """The sources cannot be read or averaged, or do not fit the model. The command exits 1 for these."""


class UsageError(Error, ValueError):
    """An argument makes no sense. The command exits 2 for these."""

    def __init__(self, message: str, cause: str = "usage") -> None:
        super().__init__(message, cause)


class Option(NamedTuple):
    """A row of the engine's table."""

    argument: str | None
    repeats: bool
    usual: str | None = None


def _literal(word: str) -> str:
    return word if re.fullmatch(r"0|[1-9][0-9]*", word) else repr(word)


def _arguments(command: str, options: Mapping[str, Option]) -> tuple[list[str], list[str]]:
    """The operands and the keyword arguments that the words of a command stand for."""
    operands: list[str] = []
    given: dict[str, list[str]] = {}
    words = iter(shlex.split(command))
    for word in words:
        name, has_value, value = word[2:].partition("=")
        if not word.startswith("--") or name not in options:
            operands.append(repr(word))
        elif not options[name].argument:
            given[name] = ["True"]
        else:
            given.setdefault(name, []).append(_literal(value if has_value else next(words, "")))
    spelled = {
        name: f"[{', '.join(values)}]" if options[name].repeats and len(values) > 1 else values[-1]
        for name, values in given.items()
    }
    return operands, [f"{name.replace('-', '_')}={value}" for name, value in spelled.items()]


def _respell_prose(line: str, options: Mapping[str, Option]) -> str:
    def respell(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        if name not in options:
            return match[0]
        keyword, argument = name.replace("-", "_"), options[name].argument
        rest = f" {value}" if value else ""
        if not argument:
            return f"{keyword}=True{rest}"
        ends_a_hint = match.end() == len(line) and line[: match.start()].endswith(": ")
        if value and (value in argument.split("|") or not value[0].islower() or ends_a_hint):
            return f"{keyword}={_literal(shlex.split(value)[0])}"
        return f"{keyword}={rest}"

    # The first choice passes over a quoted name, which is the user's text.
    value = r"'[^']*'|[\w*](?:[\w*:/.,-]*[\w*])?"
    return re.sub(rf'"[^"]*"|(?<![^\s(])--(?P<name>[a-z][a-z-]*)(?![\w/]|\.\w)(?: (?P<value>{value}))?', respell, line)


def respell(message: str, options: Mapping[str, Option]) -> str:
    """`--last 5` becomes `last=5`, and a command becomes a call."""
    lines, options = [], {**options, "force": Option(None, False)}
    for line in message.replace("; mount again to ", "; open it again to ").split("\n"):
        lead, found, rest = line.partition("add these options: ")
        try:
            if found:
                line = lead + found + ", ".join(_arguments(rest, options)[1])
            elif line.startswith("  avgfs export "):
                operands, keywords = _arguments(line, options)
                line = f"  avgfs.open({', '.join(operands[2:-1] + keywords)})"
            else:
                line = _respell_prose(line, options)
        except ValueError:
            pass  # A line that was cut short inside quotes stays as it is.
        lines.append(line)
    return "\n".join(lines)
