"""Filling tensors that the engine cannot write itself: those on another device, and strided ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import _arrays
from ._native import Box, Handle, Tensor

BUFFER_BYTES = 32 << 20
ALIGNMENT = 64


class Part(NamedTuple):
    """A box of a view's tensor, and the array of that shape that it goes to."""

    tensor: Tensor
    box: Box
    array: Any


def cut(extent: tuple[int, ...], most: int) -> Iterator[Box]:
    """Boxes of at most so many elements, which together cover the extent."""
    if math.prod(extent) <= most:
        yield Box((0,) * len(extent), extent)
        return
    rows = max(most // math.prod(extent[1:]), 1)
    for row in range(0, extent[0], rows):
        for inner in cut(extent[1:], most):
            yield Box((row, *inner.start), (min(rows, extent[0] - row), *inner.extent))


def _element_size(array: Any) -> int:
    return int(array.itemsize if _arrays.is_numpy(array) else array.element_size())


def _size(part: Part) -> int:
    return math.prod(part.box.extent) * _element_size(part.array)


def _pieces(part: Part) -> Iterator[Part]:
    for start, extent in cut(part.box.extent, BUFFER_BYTES // _element_size(part.array)):
        index = tuple(slice(first, first + length) for first, length in zip(start, extent))
        box = Box(tuple(outer + inner for outer, inner in zip(part.box.start, start)), extent)
        yield Part(part.tensor, box, part.array[(*index, ...)])


def _batches(parts: Sequence[Part]) -> Iterator[list[tuple[int, Part]]]:
    """Pieces that fit in one buffer, each with its offset there."""
    batch: list[tuple[int, Part]] = []
    offset = 0
    for piece in (piece for part in parts for piece in _pieces(part)):
        if offset + _size(piece) > BUFFER_BYTES:
            yield batch
            batch, offset = [], 0
        batch.append((offset, piece))
        offset += _size(piece) + -_size(piece) % ALIGNMENT
    if batch:
        yield batch


def fill_arrays(handle: Handle, parts: Sequence[Part]) -> None:
    for piece in (piece for part in parts for piece in _pieces(part)):
        staged = _arrays.empty("np", piece.array.dtype.name, piece.box.extent)
        handle.read([_arrays.request_into(staged, piece.tensor, piece.box)])
        piece.array[...] = staged


class _Buffer:
    """Memory that the engine fills, and that a GPU may still be copying from."""

    def __init__(self, size: int, is_pinned: bool) -> None:
        import torch

        self._memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        self._copies: list[Any] = []

    def wait(self) -> None:
        while self._copies:
            self._copies.pop().synchronize()

    def carry(self, handle: Handle, batch: list[tuple[int, Part]]) -> None:
        import torch

        self.wait()
        staged = [
            (self._memory[offset : offset + _size(piece)].view(piece.array.dtype).view(piece.box.extent), piece)
            for offset, piece in batch
        ]
        handle.read([_arrays.request_into(source, piece.tensor, piece.box) for source, piece in staged])
        for source, piece in staged:
            piece.array.copy_(source, non_blocking=piece.array.is_cuda)
        for device in {piece.array.device for _, piece in batch if piece.array.is_cuda}:
            self._copies.append(torch.cuda.current_stream(device).record_event())


def fill_tensors(handle: Handle, parts: Sequence[Part]) -> None:
    """One buffer is computed while a GPU copies from the other."""
    size = min(BUFFER_BYTES, sum(_size(part) + ALIGNMENT for part in parts))
    on_gpu = any(part.array.is_cuda for part in parts)
    buffers = [_Buffer(size, on_gpu) for _ in range(2 if on_gpu else 1)]
    try:
        for turn, batch in enumerate(_batches(parts)):
            buffers[turn % len(buffers)].carry(handle, batch)
    finally:
        for buffer in buffers:
            buffer.wait()
