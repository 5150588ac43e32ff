"""The arithmetic that avgfs promises, in NumPy. Tensors may be NumPy's or PyTorch's; results are of the same kind."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
QUIET_NAN = {"bfloat16": 0x7FC0, "float16": 0x7E00, "float32": 0x7FC0_0000, "float64": 0x7FF8_0000_0000_0000}


def is_torch(value):
    return type(value).__module__.startswith("torch") or hasattr(value, "detach")


def numpy_dtype(dtype):
    """Accepts a name, a NumPy dtype or a PyTorch one."""
    return np.dtype(str(dtype).removeprefix("torch.") if is_torch(dtype) else dtype)


def to_numpy(tensor):
    if not is_torch(tensor):
        array = np.asarray(tensor)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    import torch

    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().view(numpy_dtype(tensor.dtype)).reshape(tuple(tensor.shape))


def to_torch(array):
    import torch

    flat = torch.empty(array.size, dtype=getattr(torch, array.dtype.name))
    flat.view(torch.uint8).numpy()[:] = np.frombuffer(array.tobytes(), np.uint8)
    return flat.reshape(array.shape)


def is_averaged(tensor):
    name = numpy_dtype(tensor.dtype).name
    return name in QUIET_NAN or name.startswith("complex")


def round_once(values, dtype):
    """Rounds float64 values to nearest even in dtype. The library casts to bfloat16 would round twice."""
    dtype = numpy_dtype(dtype)
    values = np.asarray(values, np.float64)
    info = ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        last_place = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
        representable = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
        result = np.array(representable).astype(dtype)
    result.view(f"u{dtype.itemsize}")[np.isnan(values)] = QUIET_NAN[dtype.name]
    return result


def _mix(arrays, weights, divisor, dtype):
    if dtype.kind == "c":
        result = np.empty(arrays[0].shape, dtype)
        result.real = _mix([array.real for array in arrays], weights, divisor, result.real.dtype)
        result.imag = _mix([array.imag for array in arrays], weights, divisor, result.real.dtype)
        return result
    total = None  # Starting from 0.0 would lose the sign of a sum of negative zeros.
    with np.errstate(all="ignore"):
        for array, weight in zip(arrays, weights, strict=True):
            if weight != 0:
                term = np.float64(weight) * array.astype(np.float64)
                total = term if total is None else total + term
        return round_once(np.zeros(arrays[0].shape) if total is None else total / divisor, dtype)


def average(tensors, weights=None, *, normalize=True, dtype=None, divisor=None):
    """Averages tensors given in recipe order. The dtype defaults to that of the last, the template."""
    arrays = [to_numpy(tensor) for tensor in tensors]
    assert len({array.shape for array in arrays}) == 1
    weights = [1.0] * len(arrays) if weights is None else [float(weight) for weight in weights]
    if divisor is None:
        # Python's sum() compensates for rounding; cumsum adds from left to right.
        divisor = np.cumsum(weights)[-1] if normalize else 1.0
    result = _mix(arrays, weights, divisor, arrays[-1].dtype if dtype is None else numpy_dtype(dtype))
    return to_torch(result) if is_torch(tensors[-1]) else result


def average_states(states, weights=None, *, normalize=True, dtype=None, template=-1):
    """Averages flat dicts of tensors. Integers and booleans come from the template."""
    result = {}
    for name, tensor in states[template].items():
        if is_averaged(tensor):
            keeps_dtype = dtype is None or numpy_dtype(tensor.dtype).kind == "c"
            tensors = [state[name] for state in states]
            result[name] = average(tensors, weights, normalize=normalize, dtype=tensor.dtype if keeps_dtype else dtype)
        else:
            result[name] = tensor
    return result
