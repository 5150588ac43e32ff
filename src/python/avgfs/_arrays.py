"""Fresh tensors of PyTorch and NumPy for the engine to fill. Neither is imported until it is needed."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
from typing import Any

from ._errors import Refused
from ._native import Box, Request, Tensor

HUGE_PAGE = 2 << 20


def is_numpy(array: Any) -> bool:
    return hasattr(array, "__array_interface__")


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def readable_dtype(tensor: Tensor) -> str:
    if not tensor.dtype:
        raise Refused(f'"{tensor.name}" is sparse or quantised, and so no plain array\nLeave it out with drop=.')
    return tensor.dtype


def request_into(array: Any, tensor: Tensor, box: Box | None) -> Request:
    """The array is contiguous, and in the CPU's memory."""
    if is_numpy(array):
        address, size = array.__array_interface__["data"][0], array.nbytes
    else:
        address, size = array.data_ptr(), array.numel() * array.element_size()
    return Request(tensor, dtype_name(array), box, address, size, array)


def _huge_pages(size: int) -> memoryview:
    """Small pages would each cost a fault, which together take longer than averaging does."""
    try:
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes for a tensor") from error
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % HUGE_PAGE
    # Linux may have been built without them.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return memoryview(memory)[start : start + size]


def _empty_torch(dtype_name: str, shape: tuple[int, ...]) -> Any:
    import torch

    dtype = getattr(torch, dtype_name, None)
    if dtype is None:
        raise Refused(f"PyTorch has no dtype {dtype_name}")
    size = math.prod(shape) * torch.empty(0, dtype=dtype, device="cpu").element_size()
    if size < HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_huge_pages(size), dtype=dtype).view(shape).detach()


def _empty_numpy(dtype_name: str, shape: tuple[int, ...]) -> Any:
    import numpy

    if dtype_name.startswith(("float4_", "float6_", "complex32")):
        raise Refused(f"NumPy has no dtype that is laid out as {dtype_name} is")
    if dtype_name.startswith(("bfloat", "float8")):
        import ml_dtypes

        dtype = numpy.dtype(getattr(ml_dtypes, dtype_name))
    else:
        dtype = numpy.dtype(dtype_name)
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE:
        return numpy.empty(shape, dtype)
    return numpy.frombuffer(_huge_pages(size), dtype).reshape(shape)


def empty(framework: str, dtype_name: str, shape: tuple[int, ...]) -> Any:
    return (_empty_torch if framework == "pt" else _empty_numpy)(dtype_name, shape)
