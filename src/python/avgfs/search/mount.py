"""Views as the folders of a mount."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._scripts import find_avgfs
from .errors import Failure, Refusal
from .views import OWN, Views, as_name, parse

LOG_STAMP = re.compile(r"^\d{4}-\d\d-\d\dT[\d:]+Z ", re.MULTILINE)
CANNOT_MOUNT = 3


def is_mount(path: str | Path) -> bool:
    return os.path.exists(os.path.join(path, ".avgfs/stats.json"))


class Mount(Views):
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.abspath(path))

    def view_name(self, typed: str) -> str:
        """Takes "MOUNTPOINT/@last:5/" too for "@last:5"."""
        if typed != OWN and Path(os.path.abspath(typed)).parent == self.path:
            typed = Path(typed).name
        return as_name(typed)

    def recipe_path(self, view: str) -> Path:
        return self.path / view / ".avgfs/recipe.json"

    def sources(self) -> list[dict[str, Any]]:
        return list(parse((self.path / ".avgfs/sources.json").read_bytes()))

    def remarks(self, name: str, view: str = OWN) -> str:
        try:
            return (self.path / view / ".avgfs" / name).read_text(errors="replace")
        except OSError:
            return ""

    def why_absent(self, view: str) -> str:
        reasons = [entry for entry in LOG_STAMP.split(self.remarks("errors.log")) if entry.startswith(f"{view}: ")]
        return reasons[-1].removeprefix(f"{view}: ").strip() if reasons else "no such view, or the mount has ended"

    @contextmanager
    def hold(self, view: str) -> Iterator[bytes]:
        try:
            held = self.recipe_path(view).open("rb")
        except OSError:
            raise Failure(self.why_absent(view)) from None
        with held:
            yield held.read()

    def load_path(self, view: str) -> Path:
        return self.path / view / os.fsdecode((self.path / view / ".avgfs/load-path").read_bytes()[:-1])

    @contextmanager
    def load(self, view: str) -> Iterator[Path]:
        logged, failure = set(self.remarks("errors.log").splitlines()), None
        try:
            yield self.load_path(view)
        except Failure as raised:
            failure = raised
        if refusal := self.remarks("non-finite.txt", view).strip():
            raise Failure(refusal)
        if failure:
            lines = [line for line in self.remarks("errors.log").splitlines() if line not in logged]
            failure.args = ("\n".join([str(failure), *(f"avgfs: {LOG_STAMP.sub('', line)}" for line in lines[-4:])]),)
            raise failure

    def latest(self) -> str | None:
        if not (self.path / "latest").is_file() or self.recipe_path(OWN).exists():
            raise Refusal(
                f"{self.path} is no mount that follows a run\nTo make one: avgfs --follow --last 5 RUN MOUNTPOINT"
            )
        return Path((self.path / "latest").read_text().strip()).name or None


@contextmanager
def temporary_mount(arguments: Sequence[str], may_lack_fuse: bool) -> Iterator[Mount | None]:
    """None where FUSE is lacking. The mount ends when its keeper's input does, however this process ends."""
    keeper = ["/bin/sh", "-c", 'printf "%s\\0" "$AVGFS_VIEW"; exec cat >/dev/null']
    # Candidates are looked at once, and a mount holds only so many views.
    command = [find_avgfs(), "exec", "-q", "--via=fuse", "--view-idle=5", *arguments, "--", *keeper]
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile("a+") as messages:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=messages, start_new_session=True) as process:
            assert process.stdout and process.stdin
            try:
                path = Path(os.fsdecode(os.read(process.stdout.fileno(), 8192).rstrip(b"\0")))
                status = 0 if path.name else process.wait()
                if status == CANNOT_MOUNT and may_lack_fuse:
                    yield None
                    return
                messages.seek(0)
                sys.stderr.write(messages.read())
                if status:
                    raise subprocess.CalledProcessError(status, command)
                yield Mount(next(filter(is_mount, [path, *path.parents])))
            finally:
                process.terminate()
