"""Averages NeMo's zarr distributed checkpoints, taking the arguments of zarr_distributed_checkpoint_averaging.py."""

from __future__ import annotations

import re
from pathlib import Path

from .._scripts import Refusal, start
from ._delivery import deliver_folder, drop_in_parser, exactly, natural_order

UNAVERAGED = ("optimizer.*", "*._extra_state")


def step_of(folder: Path) -> int:
    found = re.search(r"-step=([0-9]+)-", folder.name)
    return int(found[1]) if found else -1


def is_checkpoint(folder: Path) -> bool:
    is_other = folder.name.startswith(".") or folder.name.endswith(("-last", "-averaged"))
    return not is_other and folder.is_dir() and not Path(f"{folder}-unfinished").exists()


def choose(run: Path, steps: list[int]) -> list[Path]:
    folders = [folder for folder in run.iterdir() if is_checkpoint(folder) and (not steps or step_of(folder) in steps)]
    for step in steps:
        if step not in map(step_of, folders):
            raise Refusal(f"{run} has no finished checkpoint with -step={step}- in its name, other than a *-last")
    if not folders:
        raise Refusal(f"{run} holds no checkpoint folder")
    return sorted(folders, key=lambda folder: (step_of(folder), natural_order(folder)))


def main() -> None:
    parser = drop_in_parser(__doc__)
    parser.add_argument("--name_prefix", required=True, metavar="NAME", help="the output is DIR/NAME[-STEPS]-averaged")
    parser.add_argument("--checkpoint_dir", required=True, type=Path, metavar="DIR", help="holds the checkpoints")
    parser.add_argument("--steps", nargs="+", type=int, default=[], metavar="N", help="only these (default: all)")
    args = parser.parse_args()

    folders = choose(args.checkpoint_dir, args.steps)
    steps = "-" + "_".join(map(str, args.steps)) if args.steps else ""
    kept = [f"--keep={pattern}" for pattern in UNAVERAGED if any(folders[0].glob(f"{pattern}/.zarray"))]
    with exactly(folders) as recipe:
        output = args.checkpoint_dir / f"{args.name_prefix}{steps}-averaged"
        deliver_folder(["--ints=error", "--train-state=keep", *kept, recipe], output, args.export)


def command() -> None:
    start(main)
