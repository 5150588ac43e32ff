"""Bit-exact comparisons, under which NaN equals NaN and 0.0 differs from -0.0."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from oracle import is_torch, to_numpy


def assert_same(actual, expected, where="value"):
    """Compares tensors of either library, and dicts, lists and tuples of them. The order of keys is ignored."""
    __tracebackhide__ = True
    if isinstance(expected, Mapping):
        assert set(actual) == set(expected), f"{where}: keys differ"
        for key, value in expected.items():
            assert_same(actual[key], value, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: lengths differ"
        for index, value in enumerate(expected):
            assert_same(actual[index], value, f"{where}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic) or (is_torch(expected) and hasattr(expected, "shape")):
        _assert_same_array(to_numpy(actual), to_numpy(expected), where)
    else:
        assert actual == expected, where


def _assert_same_array(actual, expected, where):
    __tracebackhide__ = True
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
    got, wanted = (np.frombuffer(array.tobytes(), np.uint8) for array in (actual, expected))
    if not np.array_equal(got, wanted):
        wrong = np.unique(np.flatnonzero(got != wanted) // expected.itemsize)
        first = wrong[0]
        raise AssertionError(
            f"{where}: {len(wrong)} of {expected.size} {expected.dtype} elements differ; "
            f"element {first} is {actual.flat[first]!r}, not {expected.flat[first]!r}"
        )


def list_tree(folder):
    """The sorted relative paths of all files under folder."""
    folder = Path(folder)
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def linked_paths(pages):
    """The local paths that Markdown pages link to."""
    return {page.parent / link for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())}


def read_tree(folder):
    """Maps each relative path under folder to the file's bytes."""
    return {name: Path(folder, name).read_bytes() for name in list_tree(folder)}
