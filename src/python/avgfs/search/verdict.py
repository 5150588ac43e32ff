"""What a ranking comes to, in sentences. Each has a tone: the class that colours it on a page."""

from __future__ import annotations

from .ranking import Ranking, Result


def margin(result: Result) -> str:
    error = "" if result.gain_standard_error is None else f" (standard error {result.gain_standard_error:.2g})"
    return f"{abs(result.gain or 0):.4g}{error}"


def against_baseline(ranking: Ranking, result: Result) -> tuple[str, str] | None:
    baseline = ranking.baseline
    if not baseline or result is baseline or result.gain is None:
        return None
    if baseline.tied or result.tied:
        return "far", f"{result.view} is tied with the baseline {baseline.view}: they differ by {margin(result)}."
    tone, word = ("better", "better") if result.gain > 0 else ("failed", "worse")
    return tone, f"{result.view} is {word} than the baseline {baseline.view} by {margin(result)}."


def findings(ranking: Ranking) -> list[tuple[str, str]]:
    winner, found = ranking.winner, []
    if not winner:
        return []
    if len(ranking.scored) > 1 and winner is ranking.baseline:
        found.append(("far", f"No candidate beats the baseline {winner.view}."))
    if comparison := against_baseline(ranking, winner):
        found.append(comparison)
    if winner.left_out:
        found.append(("sound", f"Leaving out {winner.left_out} gives the best score."))
    if ties := sum(result.tied for result in ranking):
        found.append(("far", f"{ties} other{' is' if ties == 1 else 's are'} tied with the winner."))
    if (front := sum(result.pareto for result in ranking)) > 1:
        found.append(("sound", f"The metrics trade off: {front} candidates are on the Pareto front."))
    confirmation = ranking.confirmation
    for result in confirmation.scored if confirmation else []:
        if confirmation and result.view == winner.view:
            tone, sentence = against_baseline(confirmation, result) or ("sound", f"it scores {result.score:.8g}.")
            found.append((tone, f"On the confirming data, {sentence}"))
    return found
