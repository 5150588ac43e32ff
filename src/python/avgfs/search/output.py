"""Finding metrics in what a command printed."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any

from .errors import Failure
from .metrics import BARE, UNNAMED, Metrics, Unclear, flatten

DIGITS = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b)"
NUMBER = re.compile(rf"(?<![\w.]){DIGITS}", re.IGNORECASE)
# loss=3.5, loss: 3.5 and 'loss': 3.5, but not the 12:30 of a time.
PAIR = re.compile(
    rf"""(?<![\w./@-])([^\W\d][\w./@-]*)(?:["']?[ \t]*=|["']:|:(?!\d+:))[ \t]*({DIGITS})""", re.IGNORECASE
)
WHOLE = re.compile(r"[-+]?\d+\.?")
COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def parse_literal(text: str) -> Any:
    """JSON, or a dict or list as Python prints it. None for anything else."""
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return None


def final_literal(lines: list[str]) -> Metrics:
    """The object or list that ends the output, on one line or indented over several."""
    last = lines[-1].strip()
    if not last.endswith(("}", "]")):
        return {}
    opening = [index for index, line in enumerate(lines) if line.startswith(("{", "["))]
    return flatten(parse_literal("\n".join(lines[opening[-1] :]) if len(last) == 1 and opening else last))


def from_line(line: str) -> Metrics:
    numbers, pairs = list(NUMBER.finditer(line)), list(PAIR.finditer(line))
    if len({pair[1] for pair in pairs}) < len(pairs):
        raise Unclear(f"its last line names a metric twice: {line.strip()}")
    metrics: Metrics = {pair[1]: float(pair[2]) for pair in pairs}
    if NUMBER.fullmatch(line.strip()):
        return {BARE: float(line)}
    if pairs:
        # In "loss=3.5 on 16 examples", both the named number and the last one have a claim.
        is_last_named = numbers[-1].start() < pairs[-1].end()
        return metrics if is_last_named or len(pairs) > 1 else {**metrics, "last-number": float(numbers[-1][0])}
    # Whole numbers before the score count things, as in "step 5 loss 0.3".
    has_words = any(map(str.isalpha, NUMBER.sub("", line)))
    if (len(numbers) > 1 and not has_words) or not all(WHOLE.fullmatch(number[0]) for number in numbers[:-1]):
        raise Unclear(f"its last line holds several numbers with no names: {line.strip()}")
    return {UNNAMED: float(numbers[-1][0])}


def from_output(output: str) -> Metrics:
    lines = output.rstrip().splitlines()
    if lines and (metrics := final_literal(lines)):
        return metrics
    for line in reversed(lines):
        if NUMBER.search(line):
            return from_line(line)
    raise Failure("it printed no number to standard output")


def last_number(text: str) -> float:
    numbers = NUMBER.findall(text)
    if not numbers:
        raise Failure("--score matches no number")
    return float(numbers[-1])


def from_pattern(pattern: re.Pattern[str], output: str, errors: str) -> Metrics:
    matches = list(pattern.finditer(output)) or list(pattern.finditer(errors))
    if not matches:
        raise Failure("its output does not match --score")
    if pattern.groupindex:
        groups = {name: text for match in matches for name, text in match.groupdict().items() if text is not None}
        return {name: last_number(text) for name, text in groups.items()}
    return {BARE: last_number(next((group for group in matches[-1].groups() if group is not None), matches[-1][0]))}
