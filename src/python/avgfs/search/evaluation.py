"""Scoring a candidate by running a command on its path."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from . import output, score_file
from .errors import Failure
from .metrics import Goal, Metrics, choose
from .views import Views

OUT = "{out}"


def read_text(file: IO[bytes]) -> str:
    file.seek(0)
    return output.COLOUR.sub("", file.read().decode(errors="replace")).replace("\N{MINUS SIGN}", "-")


def capture(words: list[str], path: Path) -> tuple[int, str, str]:
    """Into files, because a pipe would stay open for as long as any server that the command leaves behind."""
    environment = {**os.environ, "AVGFS_VIEW": str(path)}
    with tempfile.TemporaryFile("a+b") as out, tempfile.TemporaryFile("a+b") as err:
        try:
            status = subprocess.call(words, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        except OSError as error:
            raise Failure(f"cannot run {words[0]}: {error.strerror}") from None
        return status, read_text(out), read_text(err)


@dataclass
class Command:
    """A program and its arguments, or one line for a shell."""

    views: Views
    command: list[str] | str
    pattern: re.Pattern[str] | None
    score_file: str | None
    goals: Sequence[Goal]

    def __post_init__(self) -> None:
        words = re.split(r"""[\s;&|'"]+""", self.command) if isinstance(self.command, str) else self.command
        scripts = [word for word in words if word.endswith((".py", ".sh")) or (word == words[0] and "/" in word)]
        contents = [hashlib.sha256(Path(word).read_bytes()).hexdigest() for word in scripts if os.path.isfile(word)]
        # Saved scores are found by this, so its form must never change.
        facts = [self.command, self.pattern and self.pattern.pattern, os.getcwd(), contents]
        self.identity = json.dumps([*facts, self.score_file] if self.score_file else facts).encode()

    def __str__(self) -> str:
        return self.command if isinstance(self.command, str) else shlex.join(self.command)

    def words(self, marks: dict[str, str]) -> list[str]:
        def fill(text: str, quote: Callable[[str], str]) -> str:
            return re.sub("|".join(map(re.escape, marks)), lambda mark: quote(marks[mark[0]]), text)

        if isinstance(self.command, str):
            return ["/bin/sh", "-c", fill(self.command, shlex.quote)]
        return [fill(word, str) for word in self.command]

    def __call__(self, view: str) -> Metrics:
        with ExitStack() as stack:
            path = stack.enter_context(self.views.load(view))
            marks, files = {"{}": str(path)}, self.score_file or ""
            if OUT in files:
                marks[OUT] = stack.enter_context(tempfile.TemporaryDirectory(prefix="avgfs-scores-"))
                files = files.replace(OUT, glob.escape(marks[OUT]))
            before = score_file.versions(files)
            status, out, err = capture(self.words(marks), path)
            try:
                if status:
                    raise Failure(
                        f"the command exited {status}" if status > 0 else f"signal {-status} ended the command"
                    )
                if files:
                    # Such a file holds settings and versions too.
                    found = score_file.read_newest(files, before)
                    return {name: found[name] for name in choose(found, self.goals)}
                # A view's name holds numbers too.
                texts = [text.replace(str(path), "VIEW") for text in (out, err)]
                if self.pattern:
                    return output.from_pattern(self.pattern, *texts)
                return output.from_output(texts[0], [goal.name for goal in self.goals if goal.name])
            except Failure as failure:
                failure.args = ("\n".join([str(failure), *out.splitlines()[-3:], *err.splitlines()[-8:]]),)
                raise
