"""load_into: check everything, then compute the average into a model's own memory."""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from . import _arrays, _matching, _staging, _targets
from ._errors import Error, Refused
from ._native import Handle, Request, Tensor
from ._staging import Part
from ._targets import Place

LISTED_NAMES = 8
# Within each of these, the engine rounds to whichever the model has.
CONVERTIBLE = ({"float64", "float32", "float16", "bfloat16"}, {"complex128", "complex64", "complex32"})
LARGEST_ELEMENT = 16


class Unmatched(NamedTuple):
    """As load_state_dict returns it."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _section(heading: str, lines: Sequence[str]) -> list[str]:
    more = [f"and {len(lines) - LISTED_NAMES} more"] if len(lines) > LISTED_NAMES else []
    return [f"{heading}:", *(f"  {line}" for line in [*lines[:LISTED_NAMES], *more])] if lines else []


def _dtype(place: Place) -> str:
    return str(place.array.dtype.name) if _arrays.is_numpy(place.array) else _arrays.dtype_name(place.array)


def _misfit(name: str, place: Place, tensor: Tensor) -> str | None:
    own, wanted = _arrays.readable_dtype(tensor), _dtype(place)
    if tensor.shape == place.shape and (own == wanted or any({own, wanted} <= kind for kind in CONVERTIBLE)):
        return None
    return f"{name}: {wanted} {list(place.shape)} in the model, {own} {list(tensor.shape)} in the view"


def _are_equal(handle: Handle, place: Place, first: Tensor, second: Tensor) -> bool:
    """Over the whole tensors, so that every rank comes to the same answer."""
    dtype = _dtype(place)
    element = place.array.itemsize if _arrays.is_numpy(place.array) else place.array.element_size()
    for box in _staging.cut(place.shape, _staging.BUFFER_BYTES // LARGEST_ELEMENT):
        size = math.prod(box.extent) * element
        buffers = [bytearray(size + 1), bytearray(size + 1)]
        addresses = [ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in buffers]
        handle.read([Request(each, dtype, box, at, size, buffers) for each, at in zip((first, second), addresses)])
        if buffers[0] != buffers[1]:
            return False
    return True


def _settle_ties(handle: Handle, places: Mapping[str, Place], pairs: Mapping[str, Tensor]) -> list[str]:
    """One name for each piece of the model's memory."""
    leaders: dict[Hashable, str] = {}
    for name, place in places.items():
        leader = leaders.setdefault(place.identity, name)
        if pairs[leader].tied_to != pairs[name].tied_to and not _are_equal(handle, place, pairs[leader], pairs[name]):
            raise Refused(f'the model ties "{name}" to "{leader}", but they differ in the view\nUntie them first.')
    return list(leaders.values())


def _find_missing(arrays: Mapping[str, Any], places: Mapping[str, Place]) -> list[str]:
    """A name is not missing if it is tied to one that is loaded."""
    filled = {place.identity for place in places.values()}

    def is_tied(name: str) -> bool:
        with contextlib.suppress(Refused):
            return _targets.place_of(name, arrays[name]).identity in filled
        return False

    return [name for name in arrays if name not in places and not is_tied(name)]


def _fill(handle: Handle, parts: Sequence[Part]) -> None:
    handle.read([_arrays.request_into(p.array, p.tensor, p.box) for p in parts if _targets.is_direct(p.array)])
    staged = [part for part in parts if not _targets.is_direct(part.array)]
    _staging.fill_arrays(handle, [part for part in staged if _arrays.is_numpy(part.array)])
    if tensors := [part for part in staged if not _arrays.is_numpy(part.array)]:
        # The only mode in which any tensor may be written, also one that was made in it.
        with sys.modules["torch"].inference_mode():
            _staging.fill_tensors(handle, tensors)


def _tell_autograd(places: Sequence[Place]) -> None:
    """So that a backward pass through a graph from before fails, rather than use the new values."""
    for place in places:
        for tensor in (place.original, place.array):
            if _targets.is_tensor(tensor) and not tensor.is_inference():
                sys.modules["torch"].autograd.graph.increment_version(tensor)


def load_into(handle: Handle, target: Any, strict: bool, prefix: str | None) -> Unmatched:
    if handle.rescales_adapters():
        raise Refused(
            "an exact average of LoRA adapters has a rank and scale of its own, which a live model cannot take on\n"
            "Load it from view.path(), or average each factor by itself: lora='factors'"
        )
    arrays = _targets.named_arrays(target)
    tensors = {name: tensor for name, tensor in handle.tensors.items() if not _targets.is_extra_state(name)}
    pairs, unexpected = _matching.match(arrays, tensors, prefix)
    places = {name: _targets.place_of(name, array) for name, array in arrays.items() if name in pairs}
    missing = _find_missing(arrays, places)
    misfits = [misfit for name, place in places.items() if (misfit := _misfit(name, place, pairs[name]))]
    faults = _section("These differ in shape or dtype", misfits)
    if strict and (missing or unexpected):
        faults += _section("The view lacks these", missing) + _section("The model lacks these", unexpected)
        faults.append("To load only the names that both have: strict=False")
    if faults:
        raise Refused("\n".join(["the view does not fit the model, which is left as it was", *faults]))
    names = [name for name in _settle_ties(handle, places, pairs) if math.prod(places[name].box.extent)]
    try:
        _fill(handle, [Part(pairs[name], places[name].box, places[name].array) for name in names])
    except Error as error:
        error.args = (f"{error}\nThe model is now partly overwritten: load it again before you use it.",)
        raise
    finally:
        _tell_autograd(list(places.values()))
    return Unmatched(missing, unexpected)
