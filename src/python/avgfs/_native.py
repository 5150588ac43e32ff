"""avgfs.h, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from ._errors import Option, Refused, UsageError, respell
from ._interrupts import interruptibly

SONAME = "libavgfs.so.0"
# In the order of avgfs_cause, which starts at 1.
CAUSES = ("usage", "bad-data", "non-finite", "io", "no-resources", "source-changed", "too-few-sources", "cancelled")
# A read of less than this ends before anyone could press Ctrl-C, and is not worth a thread.
BRIEF_BYTES = 1 << 20


class _Option(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("argument", c_char_p),
        ("help", c_char_p),
        ("repeats", c_bool),
        ("usual", c_char_p),
    )


class _Source(ctypes.Structure):
    _fields_ = (("path", c_char_p), ("step", c_int64), ("weight", c_double), ("modified_ns", c_int64))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("rank", c_size_t),
        ("shape", POINTER(c_uint64)),
        ("size", c_uint64),
        ("tied_to", c_size_t),
        ("is_weight", c_bool),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("tensor", c_size_t),
        ("dtype", c_char_p),
        ("start", POINTER(c_uint64)),
        ("extent", POINTER(c_uint64)),
        ("data", c_void_p),
        ("size", c_size_t),
    )


_STRINGS, _OUT, _STOP = POINTER(c_char_p), POINTER(c_void_p), POINTER(c_int)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "error_cause": (c_int, c_void_p),
    "error_message": (c_char_p, c_void_p),
    "error_free": (None, c_void_p),
    "free": (None, c_void_p),
    "version": (c_char_p,),
    "option_at": (POINTER(_Option), c_size_t),
    "open": (c_void_p, _STRINGS, _STRINGS, _OUT),
    "at": (c_void_p, c_void_p, c_char_p, _STRINGS, _OUT),
    "close": (None, c_void_p),
    "source_at": (POINTER(_Source), c_void_p, c_size_t),
    "tensor_at": (POINTER(_Tensor), c_void_p, c_size_t),
    "warning_at": (c_char_p, c_void_p, c_size_t),
    "rescales_adapters": (c_bool, c_void_p),
    "plain_name": (c_void_p, c_char_p, _OUT),
    "read": (c_void_p, c_void_p, POINTER(_Request), c_size_t, _STOP),
    "recipe": (c_void_p, c_void_p, _OUT),
    "choices": (c_void_p, c_void_p, _OUT),
    "check": (c_void_p, c_void_p, _STOP, _OUT),
    "export": (c_void_p, c_void_p, c_char_p, c_bool, _STOP, _OUT),
}


def library_path() -> str:
    package = Path(__file__).resolve().parent
    places = [package / SONAME, package.parent.parent.parent / "build" / SONAME]
    return os.environ.get("AVGFS_LIBRARY") or next((str(place) for place in places if place.exists()), SONAME)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(library_path())
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"avgfs_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _each(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    index = 0
    while item := function(*arguments, index):
        yield item
        index += 1


@functools.cache
def options() -> Mapping[str, Option]:
    rows = (row.contents for row in _each(library().avgfs_option_at))
    return {
        _text(row.name): Option(row.argument and _text(row.argument), row.repeats, row.usual and _text(row.usual))
        for row in rows
    }


def _check(error: int | None) -> None:
    if not error:
        return
    cause, message = CAUSES[library().avgfs_error_cause(error) - 1], _text(library().avgfs_error_message(error))
    library().avgfs_error_free(error)
    raise (UsageError if cause == "usage" else Refused)(respell(message, options()), cause)


def _take_text(function: Callable[..., int | None], *arguments: object) -> str:
    text = c_void_p()
    try:
        _check(function(*arguments, byref(text)))
        return _text(ctypes.string_at(text))
    finally:
        library().avgfs_free(text)


def _word(text: str) -> bytes:
    if "\0" in text:
        raise UsageError(f"{text!r} holds a NUL character")
    return os.fsencode(text)


def _words(texts: Sequence[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * (len(texts) + 1))(*map(_word, texts))


def plain_name(name: str) -> str:
    return _take_text(library().avgfs_plain_name, name.encode(errors="surrogateescape"))


class Source(NamedTuple):
    path: str
    step: int
    weight: float
    modified_ns: int


class Tensor(NamedTuple):
    number: int
    name: str
    dtype: str | None
    shape: tuple[int, ...]
    tied_to: int
    is_weight: bool


class Box(NamedTuple):
    start: tuple[int, ...]
    extent: tuple[int, ...]


class Request(NamedTuple):
    tensor: Tensor
    dtype: str
    box: Box | None
    address: int
    size: int
    owner: object  # keeps the memory alive, also for a call that its caller has given up


class Handle:
    """An avgfs_view. It is closed when the last reference goes, and so never under a call on another thread."""

    def __init__(self) -> None:
        self._pointer = c_void_p()
        self._close = library().avgfs_close
        self.process = os.getpid()

    def __del__(self) -> None:
        if self._pointer:
            self._close(self._pointer)

    @classmethod
    def open(cls, sources: Sequence[str], assignments: Sequence[str]) -> Handle:
        function, handle = library().avgfs_open, cls()
        interruptibly(lambda _: _check(function(_words(sources), _words(assignments), byref(handle._pointer))))
        return handle

    def at(self, path: str | None, assignments: Sequence[str]) -> Handle:
        function, other = library().avgfs_at, Handle()
        name = None if path is None else _word(path)
        interruptibly(lambda _: _check(function(self._pointer, name, _words(assignments), byref(other._pointer))))
        return other

    def sources(self) -> list[Source]:
        rows = (row.contents for row in _each(library().avgfs_source_at, self._pointer))
        return [Source(os.fsdecode(row.path), row.step, row.weight, row.modified_ns) for row in rows]

    def warnings(self) -> list[str]:
        return [respell(_text(line), options()) for line in _each(library().avgfs_warning_at, self._pointer)]

    def rescales_adapters(self) -> bool:
        return bool(library().avgfs_rescales_adapters(self._pointer))

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for number, pointer in enumerate(_each(library().avgfs_tensor_at, self._pointer)):
            row = pointer.contents
            name, shape = _text(row.name), tuple(row.shape[: row.rank]) if row.rank else ()
            if name in found and found[name].is_weight and row.is_weight:
                raise Refused(f'two weights are called "{name}", one in the root and one beside it\nUse bare=True.')
            if name not in found or row.is_weight:
                found[name] = Tensor(number, name, row.dtype and _text(row.dtype), shape, row.tied_to, row.is_weight)
        return found

    def read(self, requests: Sequence[Request]) -> None:
        array = (_Request * len(requests))()
        for row, request in zip(array, requests):
            row.tensor, row.dtype = request.tensor.number, request.dtype.encode()
            row.data, row.size = request.address, request.size
            if request.box:
                row.start, row.extent = ((c_uint64 * len(numbers))(*numbers) for numbers in request.box)

        def work(stop: c_int | None) -> None:
            _check(library().avgfs_read(self._pointer, array, len(requests), stop))

        if sum(request.size for request in requests) < BRIEF_BYTES:
            work(None)
        else:
            interruptibly(work, writes=True)

    def recipe(self) -> str:
        return interruptibly(lambda _: _take_text(library().avgfs_recipe, self._pointer))

    def choices(self) -> str:
        return interruptibly(lambda _: _take_text(library().avgfs_choices, self._pointer))

    def check(self) -> str:
        return interruptibly(lambda stop: _take_text(library().avgfs_check, self._pointer, stop))

    def export(self, destination: str, force: bool) -> list[str]:
        """Gives the warnings."""
        function, path = library().avgfs_export, _word(destination)
        lines = interruptibly(lambda stop: _take_text(function, self._pointer, path, force, stop), writes=True)
        return [respell(line, options()) for line in lines.split("\n") if line]
