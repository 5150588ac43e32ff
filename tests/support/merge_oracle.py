"""The merge methods of avgfs-methods(7) in NumPy, written from their formulas: by sorting, and on whole tensors."""

import math

import numpy as np

# The mask, and whether it votes, normalizes and rescales.
ON_DIFFERENCES = {
    "linear": (None, False, True, False),
    "task-arithmetic": (None, False, False, False),
    "ties": ("top", True, True, False),
    "dare-linear": ("random", False, False, True),
    "dare-ties": ("random", True, False, True),
    "della-linear": ("ranked", False, False, True),
    "della": ("ranked", True, True, True),
    "breadcrumbs": ("band", False, False, False),
    "breadcrumbs-ties": ("band", True, False, False),
}


def in_order(values):
    """Python's sum() compensates for rounding."""
    total = 0.0
    for value in values:
        total = total + value
    return total


def tensor_sum(values):
    flat = np.append(values, np.zeros(-values.size % 16))
    blocks = (flat[start : start + 65536].reshape(-1, 16) for start in range(0, flat.size, 65536))
    return in_order(in_order(np.cumsum(block, axis=0)[-1]) for block in blocks)


def scramble(z):
    z = np.array(z, np.uint64, ndmin=1)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> 31


def draws(seed, name, position, count):
    fnv = 0xCBF29CE484222325
    for byte in name.encode():
        fnv = (fnv ^ byte) * 0x100000001B3 % 2**64
    stream = scramble(scramble(seed ^ fnv) + np.uint64(position))
    j = np.arange(count, dtype=np.uint64)
    return scramble(stream + (j // 4 + 1) * np.uint64(0x9E3779B97F4A7C15)) >> 16 * (j % 4) & 0xFFFF


def keys(values):
    return np.abs(values).astype(np.float32)


def mask_of(indexes, like):
    mask = np.zeros(like.size, bool)
    mask[indexes] = True
    return mask.reshape(like.shape)


def top(values, count):
    return mask_of(np.argsort(-keys(values).ravel(), kind="stable")[:count], values)


def sieve(kind, d, density, gamma, epsilon, u):
    if kind is None or density in (0, 1):
        return np.full(d.shape, kind is None or density == 1)
    count = math.floor(density * d.size)
    if kind == "top":
        return top(d, max(1, count))
    if kind == "band":
        skipped = max(0, d.size - count - math.floor(gamma * d.size))
        return mask_of(np.argsort(keys(d).ravel(), kind="stable")[skipped : skipped + count], d)
    axis = min(d.ndim - 1, 1)
    if kind == "ranked" and d.ndim and d.shape[axis] > 1:
        places = np.argsort(np.argsort(keys(d), axis, kind="stable"), axis)
        density = density - epsilon + 2 * epsilon * places / (d.shape[axis] - 1)
    return u.reshape(d.shape) < density * 65536


def elected(voters):
    total = in_order(voters)
    return [np.where(total >= 0, voter > 0, voter < 0) for voter in voters]


def each(value, count):
    return list(value) if isinstance(value, list | tuple) else [value] * count


def merge_differences(
    method, ds, weights, name, density=1, gamma=0.01, epsilon=0.15, seed=0, normalize=None, rescale=None
):
    kind, votes, normalizes, rescales = ON_DIFFERENCES[method]
    terms = []
    for i, (d, weight) in enumerate(zip(ds, weights, strict=True)):
        own = (each(value, len(ds))[i] for value in (density, gamma, epsilon))
        mask = sieve(kind, d, *own, draws(seed, name, i, d.size) if kind in ("random", "ranked") else None)
        factor = 1.0
        if rescales if rescale is None else rescale:
            whole, kept = tensor_sum(np.abs(d)), tensor_sum(np.abs(d) * mask)
            factor = whole / kept if min(whole, kept) >= 1e-7 else 1.0
        terms.append(np.where(mask, weight * (factor * d), 0))
    counts = elected(terms) if votes else [True] * len(ds)
    divisor = in_order(np.where(count, weight, 0) for count, weight in zip(counts, weights))
    divisor = np.where(divisor == 0, 1, divisor) if (normalizes if normalize is None else normalize) else 1
    return in_order(np.where(count, term, 0) for count, term in zip(counts, terms)) / divisor


def merge_sce(ds, density=1):
    mean = in_order(ds) / len(ds)
    variance = in_order((d - mean) * (d - mean) for d in ds) / len(ds)
    differing = np.count_nonzero(np.any([d != ds[0] for d in ds], axis=0))
    if density < 1:
        mask = top(variance, math.floor(density * differing))
        ds = [np.where(mask, d, 0) for d in ds]
    energies = [tensor_sum(d * d) / max(d.size, 1) for d in ds]
    total = in_order(energies)
    weights = [energy / total if total >= 1e-6 else 1 / len(ds) for energy in energies]
    counts = elected(ds)
    divisor = np.maximum(in_order(np.where(count, weight, 0) for count, weight in zip(counts, weights)), 1e-6)
    return in_order(np.where(count, weight * d, 0) for count, weight, d in zip(counts, weights, ds)) / divisor


def dot(a, b):
    return math.fsum((a * b).ravel())


def norm(v):
    return math.sqrt(dot(v, v))


def clamp(cosine):
    return min(1, max(-1, cosine))


def slerp(vs, t, is_nuslerp):
    norms = [max(norm(v), 1e-7) if is_nuslerp else norm(v) if norm(v) > 1e-8 else 1 for v in vs]
    cosine = clamp(dot(*vs) / math.prod(norms))
    angle = math.acos(cosine)
    if math.sin(angle) ** 2 <= 1e-12 if is_nuslerp else abs(cosine) > 0.9995:
        return (1 - t) * vs[0] + t * vs[1]
    return (math.sin((1 - t) * angle) * vs[0] + math.sin(t * angle) * vs[1]) / math.sin(angle)


def multislerp(vs, shares):
    mean = sum(share * v / (norm(v) + 1e-8) for share, v in zip(shares, vs))
    if norm(mean) < 1e-6:
        return sum(share * v for share, v in zip(shares, vs))
    return mean / norm(mean) * sum(share * norm(v) for share, v in zip(shares, vs))


def karcher(vs):
    units = [v / norm(v) for v in vs if norm(v) > 1e-5]
    if not units:
        return np.zeros_like(vs[0])
    mean = sum(units) / len(units)
    mean = units[0] if norm(mean) < 1e-5 else mean / norm(mean)
    for _ in range(10):
        angles = [(math.acos(clamp(dot(u, mean))), u) for u in units]
        pulls = (a / math.sin(a) * (u - mean * math.cos(a)) for a, u in angles if 1e-5 <= a <= math.pi - 1e-5)
        tangent = sum(pulls, np.zeros_like(mean)) / len(units)
        length = norm(tangent)
        if length < 1e-5:
            break
        mean = mean * math.cos(length) + tangent * math.sin(length) / length
        mean = mean / norm(mean)
    return mean * np.mean([norm(v) for v in vs])


def model_stock(ds):
    k = np.mean([clamp(dot(a, b) / max(norm(a) * norm(b), 1e-6)) for i, a in enumerate(ds) for b in ds[:i]])
    divisor = 1 + (len(ds) - 1) * k
    return sum(ds) * (k / divisor if abs(divisor) >= 1e-6 else 0)


def merge(method, tensors, base=None, *, name="", weights=None, scale=1, differences=None, **parameters):
    """The unrounded result. Methods on differences give avgfs's bits; those on angles are good to about 1e-12."""
    base = None if base is None else np.asarray(base).astype(np.float64)
    vs = differences or [np.asarray(x).astype(np.float64) - (0 if base is None else base) for x in tensors]
    vs = [np.asarray(v) for v in vs]
    weights = [1.0] * len(vs) if weights is None else weights
    if method in ON_DIFFERENCES:
        merged = merge_differences(method, vs, weights, name, **parameters)
    elif method == "sce":
        merged = merge_sce(vs, **parameters)
    elif method in ("slerp", "nuslerp"):
        merged = slerp(vs, weights[1] / sum(weights), method == "nuslerp")
    elif method == "multislerp":
        merged = multislerp(vs, [weight / sum(weights) for weight in weights])
    else:
        merged = {"karcher": karcher, "model-stock": model_stock}[method](vs)
    return np.asarray(merged if base is None else base + scale * merged)


def gradient(points, layer, layer_count):
    """layer is None outside the layers."""
    place = (0 if layer is None else 1 if layer_count == 1 else layer / (layer_count - 1)) * (len(points) - 1)
    low, fraction = math.floor(place), place - math.floor(place)
    return (1 - fraction) * points[low] + fraction * points[min(low + 1, len(points) - 1)]
