"""Parts of a tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ._native import Box, Tensor

# The others are spelled by rule.
_SAFETENSORS_NAMES = {"float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0", "float4_e2m1fn": "F4", "bool": "BOOL"}
_KINDS = (("bfloat", "BF"), ("float", "F"), ("uint", "U"), ("int", "I"), ("complex", "C"))


def _spell_out(index: Any, rank: int) -> list[Any]:
    """With an item for each axis, and None for each new one."""
    items = list(index) if isinstance(index, tuple) else [index]
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    spare = rank - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0 or len(dots) > 1:
        raise IndexError(f"too many indices for a tensor of {rank} axes")
    place = dots[0] if dots else len(items)
    return items[:place] + [slice(None)] * spare + items[place + 1 :]


def _positions(item: Any, length: int) -> range:
    if isinstance(item, slice):
        positions = range(length)[item]
        if positions.step < 0:
            raise IndexError("a slice's step must be positive")
        return positions
    # A tensor of one element passes for an integer, but as an index it keeps its axis, or is a mask.
    axes = getattr(item, "ndim", 0)
    if axes or isinstance(item, (bool, list)) or "bool" in str(getattr(item, "dtype", "")):
        raise TypeError("a tensor is sliced by integers and slices")
    position = operator.index(item)
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of range for an axis of length {length}")
    return range(position % length, position % length + 1)


def _within_box(item: Any) -> Any:
    return slice(None, None, item.step) if isinstance(item, slice) else None if item is None else 0


class Slice:
    """A tensor that is not read yet. Indexing it with integers and slices reads the least box that holds them."""

    def __init__(self, tensor: Tensor, dtype: str, read: Callable[[Box], Any]) -> None:
        self._tensor, self._dtype, self._read = tensor, dtype, read

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        """As safetensors spells it: "BF16"."""
        short = next((self._dtype.replace(kind, letters) for kind, letters in _KINDS if kind in self._dtype), "")
        return _SAFETENSORS_NAMES.get(self._dtype, short.upper())

    def __getitem__(self, index: Any) -> Any:
        items = _spell_out(index, len(self._tensor.shape))
        axes = [item for item in items if item is not None]
        ranges = [_positions(item, length) for item, length in zip(axes, self._tensor.shape)]
        start = tuple(each[0] if each else 0 for each in ranges)
        extent = tuple(each[-1] - each[0] + 1 if each else 0 for each in ranges)
        rest = map(_within_box, items)
        return self._read(Box(start, extent))[(*rest, ...)]

    def __repr__(self) -> str:
        return f"<avgfs.Slice {self._tensor.name!r}: {self._dtype} {self.get_shape()}>"
