"""The key of a saved score: a digest of what was evaluated, and how. No mount point takes part."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from .._errors import Option
from .views import parse

# In the order in which a recipe of version 1 lists them.
FIRST_OPTIONS = (
    "no-normalize ints missing keep drop root bare train-state template format dtype shard-size name assets layout "
    "tp pp release tp-rule"
).split()


def digest(identity: bytes, what: bytes) -> str:
    return hashlib.sha256(identity + what).hexdigest()[:20]


def given_options(recipe: Any, table: Mapping[str, Option]) -> dict[str, Any]:
    def is_default(name: str, value: Any) -> bool:
        spelled = value if isinstance(value, str) else json.dumps(value)
        return value in (None, []) or (name in table and spelled == table[name].usual)

    return {name: value for name, value in recipe["options"].items() if not is_default(name, value)}


def key_of(identity: bytes, recipe: bytes, table: Mapping[str, Option]) -> str:
    """Options at their defaults are left out, so that a release that adds one keeps every key."""
    parsed = parse(recipe)
    parsed.update(avgfs=None, options=given_options(parsed, table))
    return digest(identity, json.dumps(parsed, sort_keys=True).encode())


def files_of(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in names)


def first_recipe(recipe: bytes, table: Mapping[str, Option]) -> bytes | None:
    """The text that a recipe of version 1 had for this view, or None if it could not say it."""
    parsed = json.loads(recipe.decode(errors="surrogateescape"), parse_float=str)
    options = given_options(parsed, table)
    lora = options.pop("lora", None)
    options.pop("non-finite", None)
    if "divisor" not in parsed or not set(options) <= set(FIRST_OPTIONS):
        return None

    def quote(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    sources = []
    for source in parsed["sources"]:
        files = [file for file in files_of(source["path"]) if os.path.exists(file)]
        if not files or (lora != "factors" and any(file.endswith("/adapter_config.json") for file in files)):
            return None
        seconds, rest = divmod(max(os.stat(file).st_mtime_ns for file in files), 10**9)
        sources.append(
            f'\n    {{"path": {quote(source["path"])}, "step": {quote(source["step"])}, "weight": {source["weight"]}, '
            f'"fingerprint": "{source["fingerprint"].partition(":")[0]}@{seconds}.{rest:09}"}}'
        )
    listed = ",".join(f'\n    "{name}": {quote(options[name])}' for name in FIRST_OPTIONS if name in options)
    listed += "\n  " if listed else ""
    text = f'{{\n  "avgfs": 1,\n  "sources": [{",".join(sources)}\n  ],\n  "divisor": {parsed["divisor"]},\n'
    return f'{text}  "options": {{{listed}}}\n}}\n'.encode(errors="surrogateescape")


def four_column_keys(identity: bytes, recipe: bytes, table: Mapping[str, Option]) -> list[str]:
    """A results file of four columns is keyed by the recipe's very text."""
    return [digest(identity, text) for text in (recipe, first_recipe(recipe, table)) if text]
