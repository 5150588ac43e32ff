"""avgfs-sweep."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote

from .._scripts import FILE_SUFFIXES, command_text, start
from .arguments import parse_arguments
from .errors import Misuse, Refusal
from .evaluation import Command
from .ledger import Ledger
from .library import Unmounted
from .mount import Mount, is_mount, temporary_mount
from .page import check_page, write_page
from .ranking import Ranking, Result
from .scoring import Scoring
from .search import Search
from .shipping import check_destination, export_winner, is_exported
from .table import printable, table
from .verdict import findings
from .views import OWN, Views, as_name, parse

ADVICE = "Say which number ranks: by its name, as in --metric NAME:min, or with --score REGEX."
LIKE_A_VIEW = re.compile(r"@|[a-z_-]+:")
SELECTORS = {"last", "steps", "pick", "best"}


def say(message: str) -> None:
    print(printable(f"avgfs-sweep: {message}"), file=sys.stderr)


def as_flags(options: list[tuple[str, str | None]]) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options]


def open_views(args: argparse.Namespace, stack: ExitStack) -> Views:
    """Sorts the operands into args.sources and the plan's views."""
    first, *rest = args.operands
    if is_mount(first):
        if args.view_options or args.via in ("memory", "disk"):
            raise Misuse(f"{first} is a mount, whose options are fixed; give sources in its place, or name views")
        mount, args.sources = Mount(first), []
        args.plan.views = [mount.view_name(word) for word in rest]
        args.plan.baseline = args.baseline and mount.view_name(args.baseline)
        return mount
    named = [word for word in rest if word == OWN or (LIKE_A_VIEW.match(word) and not os.path.exists(word))]
    args.sources = [first, *(word for word in rest if word not in named)]
    args.plan.views = list(map(as_name, named))
    args.plan.baseline = args.baseline and as_name(args.baseline)
    if args.via not in ("memory", "disk"):
        arguments = [*as_flags(args.view_options), *(["--follow"] if args.follow else []), *args.sources]
        if temporary := stack.enter_context(temporary_mount(arguments, may_lack_fuse=args.via != "fuse")):
            return temporary
        say("cannot mount here, so each candidate is computed into memory")
    return Unmounted(args.sources, args.view_options, args.via, args.follow)


def typed_again(args: argparse.Namespace, view: str) -> list[str]:
    """The arguments of avgfs that give a view, by the rules of a view's path."""
    items = (item.partition(":") for item in view.split("@")[1:])
    own = [(name.replace("_", "-"), unquote(value) if colon else None) for name, colon, value in items]
    own = [(name, f"@{value}" if name == "base" else value) for name, value in own]
    replaced = {name for name, _ in own}
    if replaced & SELECTORS:
        lists = {name for name, value in args.view_options if name == "weights" and not value[:1].isalpha()}
        replaced |= SELECTORS | lists
    return [*as_flags([*(option for option in args.view_options if option[0] not in replaced), *own]), *args.sources]


class Sweep:
    def __init__(self, args: argparse.Namespace, views: Views) -> None:
        self.args, self.views = args, views
        self.evaluation = self.command(args.command)
        self.ledger = Ledger(args.results, args.part)
        scoring = Scoring(views, self.evaluation, args.goals, self.ledger, ADVICE, may_run=not args.no_run)
        self.search = Search(scoring, args.plan)
        self.has_exported = False

    def command(self, command: list[str] | str) -> Command:
        return Command(self.views, command, self.args.score, self.args.score_file, self.args.goals)

    def write_page(self, ranking: Ranking) -> None:
        if self.args.html and not self.args.part:
            write_page(
                self.args.html, ranking, " ".join(self.args.sources or self.args.operands[:1]), str(self.evaluation)
            )

    def export(self, ranking: Ranking) -> None:
        export_winner(ranking, self.args.export, self.args.force or self.has_exported)
        self.has_exported = True

    def keep_up(self) -> None:
        """The trainer may delete a winner's sources at any time."""
        ranking = self.search.ranking()
        self.write_page(ranking)
        if self.args.export and ranking.winner:
            if not is_exported(ranking.winner, self.args.export):
                self.export(ranking)
            self.has_exported = True

    def show(self, ranking: Ranking) -> None:
        self.write_page(ranking)
        if self.args.json:
            print(json.dumps(ranking.to_json(), indent=2), flush=True)
        else:
            print(table(ranking, "█" if "utf" in sys.stdout.encoding.lower() else "#"), flush=True)
        sentences = [printable(sentence) for _, sentence in findings(ranking)]
        if sentences:
            print("", *sentences, sep="\n", file=sys.stderr if self.args.json else sys.stdout, flush=True)
        if ranking.is_level():
            say("every view has the same score; does the command load {} or $AVGFS_VIEW?")

    def offer_export(self, winner: Result) -> None:
        remark, parsed = "", parse(winner.recipe)
        if self.ledger.path:
            saved = self.ledger.path.absolute().with_suffix(".best.json")
            saved.write_bytes(winner.recipe)
            arguments = [str(saved)]
        elif isinstance(self.views, Mount) and not self.args.sources:
            remark, arguments = ", while the mount lasts", [str(self.views.recipe_path(winner.view))]
        else:
            arguments = typed_again(self.args, winner.view)
        template = Path(parsed["sources"][-1]["path"])
        keeps_kind = template.is_file() and not any(map(parsed["options"].get, ("format", "assets", "shard-size")))
        suffix = template.suffix if keeps_kind and template.suffix in FILE_SUFFIXES else ""
        if not self.args.export and not self.args.json:
            print(printable(f"\nTo keep {winner.view}{remark}:"))
            print(command_text("export", *arguments, f"best-averaged{suffix}"))

    def finish(self) -> None:
        args, ranking = self.args, self.search.ranking()
        try:
            if args.confirm and ranking.winner and not args.part:
                self.search.confirm(ranking, self.command(args.confirm))
        finally:
            self.show(ranking)
        if ranking and not ranking.winner:
            raise Refusal("no view got a score")
        if args.part:
            say(f"share {args.part[0]}/{args.part[1]} is done; to rank all shares, run again without --part")
        elif ranking.winner:
            self.offer_export(ranking.winner)
            ranking.check_confirmed()
            if args.export:
                if args.confirm or not self.has_exported:
                    self.export(ranking)
                say(f"exported {ranking.winner.view} to {args.export}")

    def run(self) -> None:
        try:
            self.search.follow(self.keep_up) if self.args.follow else self.search.run()
        except KeyboardInterrupt:
            print("stopped", file=sys.stderr)
            # That is how following ends.
            self.finish() if self.args.follow else self.show(self.search.ranking())
            raise
        self.finish()


def sweep(words: list[str]) -> None:
    args = parse_arguments(words)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.export:
        check_destination(args.export)
    if args.html:
        check_page(args.html)
    with ExitStack() as stack:
        Sweep(args, open_views(args, stack)).run()


def run() -> None:
    try:
        sweep(sys.argv[1:])
    except (Misuse, Refusal) as error:
        say(str(error))
        sys.exit(2 if isinstance(error, Misuse) else 1)


def main() -> NoReturn:
    start(run)
