"""Pairing a model's names with a view's."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from ._errors import Refused
from ._native import Tensor, plain_name


def _by_plain_name(names: Iterable[str]) -> dict[str, str]:
    """Names that share their plain spelling are left out: only the exact spelling tells them apart."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(plain_name(name), []).append(name)
    return {plain: group[0] for plain, group in groups.items() if len(group) == 1}


def _pair(wanted: Collection[str], offered: Collection[str]) -> dict[str, str]:
    pairs = {name: name for name in wanted if name in offered}
    if len(pairs) < len(wanted):
        spare = _by_plain_name(name for name in offered if name not in pairs)
        lacking = _by_plain_name(name for name in wanted if name not in pairs)
        pairs.update({name: spare[plain] for plain, name in lacking.items() if plain in spare})
    return pairs


def _shared_prefixes(names: Collection[str]) -> list[str]:
    """Those that all the names start with, such as "model." and "model.net."."""
    first = next(iter(names), "")
    prefixes = (first[: match.end()] for match in re.finditer(r"[./]", first))
    return [prefix for prefix in prefixes if all(name.startswith(prefix) for name in names)]


def _without(prefix: str, names: Iterable[str]) -> dict[str, str]:
    return {name[len(prefix) :]: name for name in names if name.startswith(prefix)}


def _pair_under_prefix(wanted: Collection[str], weights: Collection[str]) -> dict[str, str]:
    """One side may have wrapped the whole model in an attribute of any name, as a LightningModule does. That is
    believed only where it finds a place for every weight of the view."""
    for own, other in [
        *(("", prefix) for prefix in _shared_prefixes(weights)),
        *((prefix, "") for prefix in _shared_prefixes(wanted)),
    ]:
        inner_wanted, inner_weights = _without(own, wanted), _without(other, weights)
        pairs = _pair(inner_wanted, inner_weights)
        if len(pairs) == len(weights):
            return {inner_wanted[name]: inner_weights[match] for name, match in pairs.items()}
    return {}


def match(
    wanted: Collection[str], tensors: Mapping[str, Tensor], prefix: str | None
) -> tuple[dict[str, Tensor], list[str]]:
    """Gives the tensor for each wanted name that has one, and the names of the view's weights that are left over."""
    names = _without(prefix or "", tensors)
    # A prefix may lead to what is otherwise no part of the model, such as its moving average.
    weights = {name for name, full in names.items() if tensors[full].is_weight} or set(names)
    pairs = _pair(wanted, names)
    if not pairs and prefix is None:
        pairs = _pair_under_prefix(wanted, [name for name in names if name in weights])
    if not pairs:
        first = next((name for name, tensor in tensors.items() if tensor.is_weight), None)
        raise Refused(
            f"the model and the view have no name in common: the model starts with {next(iter(wanted), None)!r}, "
            f"and the view with {first!r}\nTo load a part of the view, give the start of its names as prefix=."
        )
    used = set(pairs.values())
    left_over = [full for name, full in names.items() if name in weights and name not in used]
    return {name: tensors[names[match]] for name, match in pairs.items()}, left_over
