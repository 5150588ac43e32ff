"""Every other test trusts the oracle and the comparison, so these check them against exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import oracle
from compare import assert_same


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounds_to_nearest_even_around_every_midpoint(dtype):
    infinity = int(np.array(np.inf, dtype).view(np.uint16))
    codes = np.arange(infinity, dtype=np.uint16)
    values = codes.view(dtype).astype(np.float64)
    midpoints = (values + np.append(values[1:], 2 * values[-1] - values[-2])) / 2
    for inputs, expected in [
        (values, codes),
        (np.nextafter(midpoints, 0), codes),
        (midpoints, codes + (codes & 1)),
        (np.nextafter(midpoints, np.inf), codes + 1),
    ]:
        assert_same(oracle.round_once(inputs, dtype).view(np.uint16), expected)
        assert_same(oracle.round_once(-inputs, dtype).view(np.uint16), expected | 0x8000)


def test_float32_and_float64_round_as_the_cpu_does():
    random = np.random.default_rng(0)
    values = np.ldexp(random.normal(size=10_000), random.integers(-160, 120, 10_000))
    assert_same(oracle.round_once(values, "float32"), values.astype(np.float32))
    assert_same(oracle.round_once(values * 1e-280, "float64"), values * 1e-280)


def test_special_values():
    first = np.array([-0.0, np.inf, np.inf, -np.nan], np.float16)
    second = np.array([-0.0, 1, -np.inf, 1], np.float16)
    assert oracle.average([first, second]).view(np.uint16).tolist() == [0x8000, 0x7C00, 0x7E00, 0x7E00]
    assert_same(oracle.average([first, second], [0, 1]), second)


def test_weights_and_complex_components():
    tensors = [torch.tensor(1 + 2j), torch.tensor(4 + 9j)]
    assert_same(oracle.average(tensors, [1, 2]), torch.tensor(complex(3, Fraction(20, 3))))
    assert_same(oracle.average(tensors, [1, 2], normalize=False), torch.tensor(9 + 20j))


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64])
def test_conversions_round_trip(shape, dtype):
    tensor = torch.randn(shape).to(dtype).t()
    assert torch.equal(oracle.to_torch(oracle.to_numpy(tensor)), tensor)


@pytest.mark.parametrize("other", [torch.tensor([-0.0]), torch.zeros(1, 1), torch.zeros(1, dtype=torch.int32)])
def test_comparison_sees_sign_shape_and_dtype(other):
    with pytest.raises(AssertionError):
        assert_same({"w": other}, {"w": torch.zeros(1)})
