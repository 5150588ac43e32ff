"""Where a model keeps its tensors: the memory behind each name, and which box of the whole tensor that is."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from . import _arrays
from ._errors import Refused, UsageError
from ._native import Box


class Place(NamedTuple):
    array: Any  # a plain tensor without autograd, or a NumPy array
    shape: tuple[int, ...]  # of the whole, where the array is one rank's shard
    box: Box
    identity: Hashable  # equal for tied tensors
    original: Any


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_sharded(value: object) -> bool:
    return is_tensor(value) and hasattr(value, "placements")


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if _is_sharded(tensor) else tensor.detach()


def _shard_box(name: str, tensor: Any) -> Box:
    placements, mesh = tensor.placements, tensor.device_mesh
    for place, placement in enumerate(placements):
        # FSDP2 over tensor parallelism shards one axis twice, and in that way each rank still holds one box.
        later = [mesh.size(i) for i in range(place + 1, mesh.ndim) if _axis(placements[i]) == _axis(placement)]
        if placement.is_partial() or getattr(placement, "split_factor", 1) not in (1, math.prod(later)):
            raise Refused(f'"{name}" is placed as {placements}, so that this rank holds no one box of it')
    if mesh.get_coordinate() is None:
        return Box((0,) * tensor.ndim, (0,) * tensor.ndim)
    # As PyTorch's own distributed checkpoints place it.
    (chunk,) = tensor.__create_chunk_list__()
    if not math.prod(chunk.sizes):
        return Box((0,) * tensor.ndim, (0,) * tensor.ndim)
    if tuple(chunk.sizes) != tuple(_local(tensor).shape):
        raise Refused(f'"{name}" has a shard of shape {list(_local(tensor).shape)}, which its placements do not give')
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def _axis(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def _tensor_place(name: str, tensor: Any) -> Place:
    torch, local, shape = sys.modules["torch"], _local(tensor), tuple(tensor.shape)
    if local.is_meta:
        raise Refused(f'"{name}" is on the meta device, and has no memory\nCall to_empty() on the model first.')
    if type(local) is not torch.Tensor or local.layout != torch.strided or local.is_quantized:
        raise Refused(f'"{name}" is sparse, quantised or otherwise no plain tensor, so it cannot be filled in place')
    if any(stride == 0 and length > 1 for stride, length in zip(local.stride(), local.shape)) and local.numel():
        raise Refused(f'"{name}" is expanded, so its elements share their memory')
    box = _shard_box(name, tensor) if _is_sharded(tensor) else Box((0,) * len(shape), shape)
    address = local.data_ptr() if local.numel() else -id(tensor)
    return Place(local, shape, box, (local.device, address, local.dtype, shape, box, local.stride()), tensor)


def place_of(name: str, value: Any) -> Place:
    if is_tensor(value):
        return _tensor_place(name, value)
    if not value.flags.writeable:
        raise Refused(f'"{name}" is a read-only array')
    address = value.__array_interface__["data"][0] if value.size else -id(value)
    return Place(value, value.shape, Box((0,) * value.ndim, value.shape), (address, value.shape, value.strides), value)


def is_direct(array: Any) -> bool:
    """Whether the engine can write it."""
    if _arrays.is_numpy(array):
        return bool(array.flags.c_contiguous and array.dtype.isnative)
    return array.device.type == "cpu" and array.is_contiguous() and not (array.is_conj() or array.is_neg())


def _storage(tensor: Any) -> int:
    local = _local(tensor)
    is_plain = type(local) is sys.modules["torch"].Tensor and not local.is_sparse
    return int(local.untyped_storage().data_ptr()) if is_plain else 0


def _of_module(module: Any) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    own = [*module.parameters(), *module.buffers()]
    identities, storages = {id(tensor) for tensor in own}, None
    for name, value in state.items():
        if id(value) in identities or is_extra_state(name):
            continue
        storages = storages or {_storage(tensor) for tensor in own}
        if not is_tensor(value) or _storage(value) not in storages:
            raise Refused(
                f'the model\'s state_dict() gives only a copy of "{name}", as under FSDP1 or quantisation, so it '
                "cannot be filled in place\nUse model.load_state_dict(view.state_dict())."
            )
    return {name: value for name, value in state.items() if not is_extra_state(name)}


def is_extra_state(name: str) -> bool:
    """Such state is no weight. It is never averaged, and a model keeps its own."""
    return name.rpartition(".")[2] == "_extra_state"


def named_arrays(target: Any) -> dict[str, Any]:
    if not isinstance(target, Mapping):
        if not hasattr(target, "named_parameters"):
            raise UsageError(f"load_into takes a module or a dict of tensors, not a {type(target).__name__}")
        return _of_module(target)
    arrays = {name: value for name, value in target.items() if not is_extra_state(name)}
    for name, value in arrays.items():
        if not is_tensor(value) and not _arrays.is_numpy(value):
            raise UsageError(f'load_into takes a flat dict of tensors, but "{name}" is a {type(value).__name__}')
    return arrays
