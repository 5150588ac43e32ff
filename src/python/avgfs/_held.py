"""A path to load, which an `avgfs exec` holds. Being another process, it can mount, and cleans up if this one dies."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from ._scripts import find_avgfs

# It waits for a line and not for the end of its input, which a forked DataLoader worker would keep open.
HOLD = 'printf "%s\\0" "$AVGFS_VIEW"; read -r _; exit 0'


def _is_mounted(path: str) -> bool:
    return any(os.path.exists(os.path.join(folder, ".avgfs")) for folder in (path, os.path.dirname(path)))


def _read_path(output: IO[bytes]) -> str:
    return os.fsdecode(b"".join(iter(lambda: output.read(1).strip(b"\0"), b"")))


def _read_messages(file: IO[bytes]) -> str:
    return os.fsdecode(os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0))


@contextmanager
def held_path(recipe: str, via: str = "auto") -> Iterator[str]:
    """recipe is JSON. A refusal is a CalledProcessError: on entering, or on leaving if a mount's read met a NaN."""
    with tempfile.TemporaryFile() as messages, ExitStack() as opening:
        file = opening.enter_context(tempfile.NamedTemporaryFile(prefix="avgfs-", suffix=".json"))
        file.write(recipe.encode(errors="surrogateescape"))
        file.flush()
        command = [find_avgfs(), "exec", "-q", f"--via={via}", file.name, "--", "/bin/sh", "-c", HOLD]
        # In a session of its own, the path outlasts a Ctrl-C that the caller catches.
        holder = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=messages, start_new_session=True
        )
        assert holder.stdin and holder.stdout
        owner, path = os.getpid(), None
        try:
            path = _read_path(holder.stdout)
            opening.close()
            if path:
                if via == "auto" and not _is_mounted(path):
                    print(*_read_messages(messages).splitlines()[-1:], file=sys.stderr)
                yield path
        finally:
            if os.getpid() == owner:
                with holder, suppress(BrokenPipeError):
                    if path is None:
                        holder.terminate()
                    holder.stdin.write(b"\n")
                if holder.returncode and path is not None:
                    raise subprocess.CalledProcessError(holder.returncode, command, stderr=_read_messages(messages))
