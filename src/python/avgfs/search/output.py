"""Finding metrics in what a command printed."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Collection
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
# As PyTorch and NumPy print a number or a list: tensor(0.5, device='cuda:0'), np.float64(0.5).
WRAPPED = re.compile(r"\b(?:tensor|[aA]rray|np\.\w+)\((\[[^()]*\]|[^(),]+)(?:,\s*\w+=[^()]*)?\)")
THOUSANDS = re.compile(r"(?<=[=\s])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
# Their numbers are no score: tqdm's bars, warnings, and "Done in 12 s".
ASIDE = re.compile(
    r"^.*(?:\d%\||\d\w* \[\d+:\d\d).*(?:/s|s/\w+)\b[^\]]*\]|^[^{]*Warning: .*"
    r"|^\D*\b(?:in|[tT]ook) [\d.]+ ?(?:m?s|secs?|seconds|min|minutes)\W*$"
)


class NonFinite(ast.NodeTransformer):
    """Python prints nan and inf, but does not read them."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("nan", "inf") else node


def parse_literal(text: str) -> Any:
    """JSON, or a dict or list as Python prints it. None for anything else."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(NonFinite().visit(ast.parse(text, mode="eval")))
    return None


def final_literal(lines: list[str]) -> Metrics:
    """The object or list that ends the output, on one line or indented over several."""
    last = lines[-1].strip()
    if not last.endswith(("}", "]")):
        return {}
    opening = [index for index, line in enumerate(lines) if line.startswith(("{", "["))]
    return flatten(parse_literal("\n".join(lines[opening[-1] :]) if len(last) == 1 and opening else last))


def without_separators(text: str) -> str:
    return THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def from_line(line: str) -> Metrics:
    line = without_separators(line)
    numbers, pairs = list(NUMBER.finditer(line)), list(PAIR.finditer(line))
    is_cut = any(re.match(r",\d", line[pair.end() :]) for pair in pairs)
    if is_cut or (not pairs and re.search(r"\d[,/:]$", line[: numbers[-1].start()])):
        raise Unclear(f"its last line holds a number in several parts: {line.strip()}")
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


def from_one(line: str) -> Metrics:
    """Nothing, where the line is unclear."""
    with contextlib.suppress(Unclear):
        return final_literal([line]) or from_line(line)
    return {}


def named_anywhere(lines: list[str]) -> Metrics:
    """A name that is given several values, as for each batch, is left out."""
    found = [pair for line in lines if PAIR.search(line) or "{" in line for pair in from_one(line).items()]
    last = dict(found)
    unsure = {"last-number", UNNAMED} - {pair[1] for line in lines for pair in PAIR.finditer(line)}
    unsure |= {name for name, value in found if value is not last[name] and value != last[name]}
    return {name: value for name, value in last.items() if name not in unsure}


def label(line: str) -> str:
    """The word before the last number."""
    words = re.findall(r"[^\W\d]\w*", line[: list(NUMBER.finditer(line))[-1].start()])
    return words[-1].lower() if words else ""


def check_unrivalled(before: str, last: str) -> None:
    """Whole numbers count things, and a line with the same label is an earlier value of the same metric."""
    has_fraction = not all(map(WHOLE.fullmatch, NUMBER.findall(before)))
    if has_fraction and label(before) != label(last):
        raise Unclear(f'either of two lines could hold the score: "{before.strip()}" and "{last.strip()}"')


def from_output(output: str, names: Collection[str] = ()) -> Metrics:
    """What the output ends with. Metrics that are asked for by name may come earlier."""
    text = WRAPPED.sub(lambda found: " ".join(found[1].split()), output)
    lines = [line for line in (ASIDE.sub("", line) for line in text.splitlines()) if line.strip()]
    numbered = [line for line in lines if NUMBER.search(line)]
    telling = [line for line in lines if NUMBER.search(line) or not set(line).isdisjoint("{}[]")]
    literal = (final_literal(lines) if lines else {}) or (final_literal(telling) if telling else {})
    if not literal and not numbered:
        raise Failure("it printed no number to standard output")
    if not literal and lines[-1].strip() == NUMBER.sub("None", numbered[-1]).strip():
        raise Failure(f"its last score is missing: {lines[-1].strip()}")
    last = literal or from_one(numbered[-1])
    if BARE not in last and not set(names) <= set(last) and (named := named_anywhere(numbered)):
        return {**named, **last}
    metrics = last or from_line(numbered[-1])
    if not names and not literal and BARE not in metrics and len(metrics) == 1 and len(numbered) > 1:
        check_unrivalled(*numbered[-2:])
    return metrics


def last_number(text: str) -> float:
    numbers = NUMBER.findall(without_separators(f" {text}"))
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
