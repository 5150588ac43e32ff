"""Averages the PyTorch and safetensors files that wildcard patterns match."""

from __future__ import annotations

import glob
import os
import pickletools
import re
import subprocess
import zipfile
from pathlib import Path
from typing import IO

from .._scripts import RECIPE_SUFFIX, TORCH_SUFFIXES, Refusal, find_avgfs, start
from ._delivery import deliver_file, drop_in_parser, exactly, natural_order

EMA_PREFIX = "model_ema."
ENDINGS = (*TORCH_SUFFIXES, ".pth.tar", ".safetensors")
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
ITERATIONS = (r"(?i)(?<![a-z])(?:steps?|iter|iteration|gs|checkpoint|ckpt)[-_=]?([0-9]+)", r"(?<![0-9.v])([0-9]+)$")


def is_within(path: Path, least: int, most: int) -> bool:
    stem = re.sub(r"(\.[A-Za-z]+)+$", "", path.name)
    for pattern in ITERATIONS:
        if found := re.search(pattern, stem):
            return least <= int(found[1]) and (most < 0 or int(found[1]) <= most)
    return True


def place_of(path: Path) -> Path:
    """Equal for two spellings of one name, even where that is a link."""
    return path.parent.resolve() / path.name


def container_of(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(b"PK"):
        return "zip" if b"/data.pkl" in head else None
    if LEGACY_MAGIC in head[:32]:
        return "legacy"
    return "safetensors" if head[6:9] == b"\0\0{" else None


def checkpoints_among(paths: list[Path]) -> list[Path]:
    """Leaves out the configs and logs beside them. A save that failed stays, for avgfs to refuse."""
    whole = {path for path in paths if path.name.endswith(ENDINGS) or container_of(path)}
    series = {re.sub(r"[0-9]+", "0", path.name) for path in whole}
    return [path for path in paths if re.sub(r"[0-9]+", "0", path.name) in series]


def find_files(patterns: list[str], suffix: str, output: Path) -> list[Path]:
    files = {}
    for pattern in patterns:
        pattern += suffix if suffix.startswith("*") else "*" + suffix
        matches = [
            path
            for path in map(Path, glob.glob(os.path.expanduser(pattern), recursive=True))
            if place_of(path) != place_of(output) and path.is_file() and not path.name.endswith(RECIPE_SUFFIX)
        ]
        matches = matches if suffix else checkpoints_among(matches)
        if not matches:
            raise Refusal(f"no file that {pattern} matches is a checkpoint; correct it, or leave it out")
        files.update({path.resolve(): path for path in sorted(matches, key=natural_order)})
    return list(files.values())


def pickles_spell_prefix(file: IO[bytes], count: int) -> bool:
    values = (value for _ in range(count) for _, value, _ in pickletools.genops(file))
    return any(isinstance(value, str) and value.startswith(EMA_PREFIX) for value in values)


def has_ema_keys(path: Path) -> bool:
    """avgfs gives the same names to the tensors of a dict under "model_ema", and those are not to be dropped."""
    try:
        if container_of(path) == "zip":
            with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as file:
                return pickles_spell_prefix(file, 1)
        with path.open("rb") as file:
            if container_of(path) == "legacy":
                return pickles_spell_prefix(file, 4)
            return f'"{EMA_PREFIX}'.encode() in file.read(min(int.from_bytes(file.read(8), "little"), 10**8))
    except (ValueError, zipfile.BadZipFile):
        # avgfs will say what is wrong with it.
        return False


def needs_drop(files: list[Path], arguments: list[str | Path]) -> bool:
    """A pattern that drops nothing would be refused, though the user never gave it."""
    if not any(map(has_ema_keys, files)):
        return False
    plan = subprocess.run([find_avgfs(), "plan", "-q", *arguments], capture_output=True)
    return plan.returncode != 0 or EMA_PREFIX.encode() in plan.stdout


def main() -> None:
    parser = drop_in_parser(__doc__)
    parser.add_argument("--input", required=True, nargs="+", action="extend", metavar="PATTERN", help="** recurses")
    parser.add_argument("--suffix", default="", help="each pattern is extended by * and this")
    parser.add_argument("--min", type=int, default=-1, metavar="N", help="the least iteration in a file's name")
    parser.add_argument("--max", type=int, default=-1, metavar="N", help="the greatest; -1 is no bound")
    parser.add_argument("--output", type=Path, default="avgmodel.pt", metavar="FILE", help="default: %(default)s")
    args = parser.parse_args()
    if args.output.suffix == ".nemo":
        parser.error("--output is a PyTorch or safetensors file; avgfs-nemo-ckpt makes .nemo archives")

    files = [path for path in find_files(args.input, args.suffix, args.output) if is_within(path, args.min, args.max)]
    if not files:
        raise Refusal("no file is left to average; check --input, --suffix, --min and --max")
    kind = "safetensors" if args.output.suffix == ".safetensors" else "torch"
    with exactly(files) as recipe:
        arguments: list[str | Path] = [f"--format={kind}", "--missing=present", recipe]
        drop = [f"--drop={EMA_PREFIX}*"] if needs_drop(files, arguments) else []
        deliver_file([*drop, *arguments], args.output, args.export)


def command() -> None:
    start(main)
