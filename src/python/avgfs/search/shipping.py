"""Exporting the winner, with its scores in its model card."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path

from .._scripts import FILE_SUFFIXES, RECIPE_SUFFIX, find_avgfs
from .errors import Refusal
from .metrics import mean
from .ranking import Ranking, Result


def recipe_beside(destination: Path) -> Path:
    return Path(f"{os.path.abspath(destination)}{RECIPE_SUFFIX}")


def check_destination(destination: Path) -> None:
    """What can be told before hours of evaluation."""
    is_free = not os.path.lexists(destination) or (destination.is_dir() and not os.listdir(destination))
    if not is_free and not recipe_beside(destination).exists():
        raise Refusal(f"{destination} exists, and is not an earlier export; name a new one")


def card_scores(ranking: Ranking, chosen: str, data: str) -> dict[str, float]:
    scores = {}
    for result in ranking.scored:
        if result.view == chosen or result is ranking.baseline:
            whose = "" if result.view == chosen else f" of the baseline {result.view}"
            for index, value in enumerate(result.values):
                scores[f"{ranking.name_of(index)}{whose}, on {data}"] = mean(value)
    if ranking.confirmation:
        scores.update(card_scores(ranking.confirmation, chosen, "data that took no part in the choice"))
    return scores


def is_exported(result: Result, destination: Path) -> bool:
    beside = recipe_beside(destination)
    return beside.is_file() and beside.read_bytes() == result.recipe


def export_winner(ranking: Ranking, destination: Path, force: bool) -> None:
    """From the recipe that was scored. An earlier export of the very same recipe is replaced, for its card's sake."""
    assert ranking.winner
    ranking.check_confirmed()
    with tempfile.TemporaryDirectory(prefix="avgfs-winner-") as folder:
        recipe, scores = Path(folder, "recipe.json"), Path(folder, "scores.json")
        recipe.write_bytes(ranking.winner.recipe)
        scores.write_text(json.dumps(card_scores(ranking, ranking.winner.view, "the data that chose it")))
        flags = ["--force"] if force or is_exported(ranking.winner, destination) else []
        if destination.suffix.lower() not in FILE_SUFFIXES:
            flags += ["--card", f"--scores={scores}"]
        command = [find_avgfs(), "export", "-q", *flags, str(recipe)]
        done = subprocess.run([*command, os.path.abspath(destination)], stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise Refusal(done.stderr.strip().removeprefix("avgfs: "))
