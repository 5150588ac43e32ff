"""Putting an average where another program wrote one."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .._scripts import FILE_SUFFIXES, PROGRAM, RECIPE_SUFFIX, Refusal, command_text, find_avgfs, run_avgfs, say


def natural_order(path: Path) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", str(path)))]


def drop_in_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog="See avgfs-drop-ins(1).")
    parser.add_argument("--export", action="store_true", help="write real files instead of mounting")
    return parser


@contextmanager
def exactly(sources: Sequence[Path]) -> Iterator[Path]:
    """A recipe for the mean of these sources, with the first as its template. Having weights, it keeps their order."""
    listed = [{"path": os.path.abspath(source), "weight": 1} for source in sources]
    with tempfile.NamedTemporaryFile("w", prefix=f"{PROGRAM}-", suffix=".json", errors="surrogateescape") as file:
        json.dump({"sources": listed, "template": 0}, file, ensure_ascii=False)
        file.flush()
        yield Path(file.name)


def one_step(folder: Path) -> list[str | Path]:
    """The arguments that select a DeepSpeed tag folder, or the latest one of a run."""
    latest = folder / "latest"
    return ["--last=1", (folder / latest.read_text().strip() if latest.is_file() else folder).absolute()]


def is_avgfs_mount(point: Path) -> bool:
    """Asks the mount table, which also knows a dead mount."""
    escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], os.fsencode(os.path.realpath(point)))
    return any(
        line.split(b" ")[1:3] == [escaped, b"fuse.avgfs"] for line in Path("/proc/mounts").read_bytes().splitlines()
    )


def make_way(arguments: Sequence[str | Path], point: Path) -> None:
    """Ends the mount of an earlier run, but only for an average that avgfs accepts."""
    if is_avgfs_mount(point):
        subprocess.run([find_avgfs(), "plan", "-q", *arguments], stdout=subprocess.DEVNULL, check=True)
        run_avgfs("unmount", "--lazy", point)


def mount(arguments: Sequence[str | Path], point: Path) -> None:
    run_avgfs("mount", *arguments, point.absolute())
    say(f"to end the mount: {command_text('unmount', point.absolute())}")


def deliver_folder(arguments: Sequence[str | Path], output: Path, export: bool) -> None:
    make_way(arguments, output.absolute())
    if export:
        run_avgfs("export", "--force", *arguments, output.absolute())
    else:
        mount(arguments, output)


def export_file(arguments: Sequence[str | Path], output: Path) -> None:
    if output.suffix in FILE_SUFFIXES:
        run_avgfs("export", "--force", *arguments, output)
        return
    # avgfs would take any other name for a folder.
    if os.path.lexists(output) and not os.path.exists(f"{output}{RECIPE_SUFFIX}"):
        raise Refusal(f"{output} exists and is not an earlier export; move it away")
    staged = output.with_name(f".{output.name}.pt")
    run_avgfs("export", "--force", *arguments, staged)
    for suffix in (RECIPE_SUFFIX, ""):
        os.replace(f"{staged}{suffix}", f"{output}{suffix}")
    say(f"renamed it to {output}")


def deliver_file(arguments: Sequence[str | Path], output: Path, export: bool) -> None:
    """The mount point is hidden, so that no pattern or discovery takes its file for a checkpoint."""
    output = output.absolute()
    point = output.parent / f".{output.name}.mnt"
    is_our_link = output.is_symlink() and Path(os.readlink(output)).parent == Path(point.name)
    if not export and not is_our_link and os.path.lexists(output):
        raise Refusal(f"{output} exists; move it away, so that a link to the mount can take its name")
    make_way(arguments, point)
    if is_our_link:
        output.unlink()
        if point.is_dir():
            point.rmdir()
    if export:
        export_file(arguments, output)
        return
    mount(arguments, point)
    names = os.listdir(point)
    if len(names) != 1 or not (point / names[0]).is_file():
        run_avgfs("unmount", "--lazy", point)
        raise Refusal(f"the average is a folder, so it cannot be {output}; give single files as sources")
    output.symlink_to(Path(point.name, names[0]))
    say(f"{output} is a link into that mount")
