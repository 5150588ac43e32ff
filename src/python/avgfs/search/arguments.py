"""The command line of avgfs-sweep."""

from __future__ import annotations

import argparse
import contextlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import _native
from .candidates import Range, parse_values
from .errors import Misuse
from .evaluation import OUT
from .metrics import Goal, parse_goals
from .ranking import Setting
from .search import Plan

USAGE = """%(prog)s (--min|--max|--metric NAME:min|max) [OPTION]... (SOURCE...|MOUNTPOINT) [VIEW]...
                   -- COMMAND [ARG]..."""
DESCRIPTION = "Runs an evaluation command on candidate averages of checkpoints, and ranks them by what it reports."
EPILOG = """In COMMAND, {} and $AVGFS_VIEW are the path to load. With sources, the view options of avgfs, such as
--last, are accepted too. See avgfs-sweep(1)."""


class ViewOption(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, option: str | None = None) -> None:
        args.view_options = [*args.view_options, (self.option_strings[0][2:], None if self.nargs == 0 else value)]


def share_of(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N - 1, not {text}")
    return int(found[1]), int(found[2])


def pattern_of(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def axes_of(texts: Sequence[str]) -> dict[str, Range | list[Setting]]:
    axes: dict[str, Range | list[Setting]] = {}
    for text in texts:
        name, has_values, values = text.partition("=")
        name = name.strip().replace("_", "-")
        if not has_values or name in axes:
            raise Misuse(f"--vary takes NAME=A,B,C or NAME=LOW..HIGH, once for each name, not {text}")
        axes[name] = parse_values(values)
    return axes


def add_view_options(parser: argparse.ArgumentParser) -> None:
    """The sweep's own --metric, --seed and --follow stay."""
    for name, option in _native.options().items():
        with contextlib.suppress(argparse.ArgumentError):
            count = None if option.argument else 0
            parser.add_argument(f"--{name}", action=ViewOption, dest="unused", nargs=count, help=argparse.SUPPRESS)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("avgfs-sweep", USAGE, DESCRIPTION, EPILOG, allow_abbrev=False)
    parser.add_argument("operands", nargs="+", help=argparse.SUPPRESS)
    parser.set_defaults(view_options=[])

    scores = parser.add_argument_group("scores")
    add = scores.add_mutually_exclusive_group(required=True).add_argument
    add("--min", action="store_true", help="a lower score is better")
    add("--max", action="store_true", help="a higher score is better")
    add("--metric", action="append", metavar="NAME:min|max", help="one of several metrics; the first given ranks")
    add = scores.add_mutually_exclusive_group().add_argument
    add("--score", type=pattern_of, metavar="REGEX", help="finds the score, or metrics by its named groups")
    add("--score-file", metavar="GLOB", help="read the metrics from the newest JSON file that COMMAND wrote")

    add = parser.add_argument_group("candidates (default: several windows and schedules)").add_argument
    add("--baseline", metavar="VIEW", help="score this too, and show each candidate's gain over it")
    add("--leave-one-out", action="store_true", help="all the sources, and all but each one")
    add("--greedy", action="store_true", help="rank the sources, then keep each that improves the mean")
    add("--vary", action="append", default=[], metavar="NAME=VALUES", help="a view option's A,B,C or LOW..HIGH")
    add("--trials", type=int, metavar="N", help="let Optuna choose N points of what is varied")
    add("--seed", type=int, default=0, metavar="N", help="of the trials (default: 0)")
    add("--follow", action="store_true", help="each new window of a live run, until interrupted")
    add("--confirm", metavar="COMMAND", help="a shell command that scores the winner and the baseline on other data")

    add = parser.add_argument_group("results").add_argument
    add("--results", type=Path, metavar="FILE", help="save scores in this TSV file, and resume from it")
    add("--json", action="store_true", help="print the ranking as JSON")
    add("--html", type=Path, metavar="FILE", help="also write it as a web page")
    add("--export", type=Path, metavar="DEST", help="export the winner to a file, or a folder with a model card")
    add("--force", action="store_true", help="let --export replace an earlier export")

    add = parser.add_argument_group("running").add_argument
    add("--via", choices=("auto", "fuse", "memory", "disk"), help="how sources become a path (default: auto)")
    add("--part", type=share_of, metavar="I/N", help="evaluate only share I of N, from 0")
    add("--no-run", action="store_true", help="rank the saved scores, and evaluate nothing")
    return parser


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = make_parser()
    split = words.index("--") if "--" in words else len(words)
    add_view_options(parser)
    args = parser.parse_intermixed_args(words[:split])
    args.command = words[split + 1 :]
    if len(args.command) == 1 and " " in args.command[0] and not shutil.which(args.command[0]):
        # In quotes, as --confirm takes it.
        args.command = args.command[0]
    try:
        if not args.command:
            raise Misuse("expected -- and the evaluation command")
        if (args.part or args.no_run) and not args.results:
            raise Misuse("--part and --no-run need --results")
        if args.part and args.score_file and OUT not in args.score_file:
            raise Misuse(f"shares would read each other's scores; have COMMAND and --score-file use the folder {OUT}")
        args.goals = parse_goals(args.metric) if args.metric else [Goal(None, args.min)]
        args.plan = Plan(
            vary=axes_of(args.vary),
            leave_one_out=args.leave_one_out,
            greedy=args.greedy,
            trials=args.trials,
            seed=args.seed,
            follow=args.follow,
            part=args.part,
        )
        args.plan.check()
    except Misuse as misuse:
        parser.error(str(misuse))
    return args
