"""What kernels get in place of Python's built-in functions must act as those do. Python itself is the oracle."""

from __future__ import annotations

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from pynlmeode.backend.native import structs
from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.structs import Floats, Ints, Struct


class Operands(Struct):
    whole: Ints
    real: Floats
    out: Floats


def loops(w: Operands, unused: int) -> int:
    start, stop, step = w.whole[0], w.whole[1], w.whole[2]
    last = -99
    for last in range(start, stop, step):  # the variable keeps its last value
        w.out[0] = 3 * w.out[0] + last
    w.out[1] = last
    twice = range(start, stop)
    for i in twice:
        for j in twice:
            if j == 1:
                continue
            if j > i:
                break
            w.out[2] += i * j + 1
    for i in range(stop):
        stop -= 1  # neither changes the loop
        i += 5
        w.out[3] += i
    return 0


def numbers(w: Operands, unused: int) -> int:
    a, b, k = w.real[0], w.real[1], w.whole[0]
    w.out[0] = min(a, b)
    w.out[1] = max(a, b)
    w.out[2] = min(k, a, 1)
    w.out[3] = max(k, -1) // 2
    w.out[4] = int(a > b)
    if math.isfinite(a):
        w.out[5] = int(a)
        w.out[6] = math.frexp(a)[1]
        w.out[7] = (k, a)[-1] ** 2
    return 0


def assert_as_in_python(kernel, whole, real):
    arrays = {"whole": np.array(whole), "real": np.array(real, float)}
    compiled, plain = Operands(**arrays, out=np.zeros(8)), SimpleNamespace(**arrays, out=np.zeros(8))
    kernel(compiled)
    kernel.function(plain, 0)
    np.testing.assert_array_equal(compiled.out, plain.out, err_msg=f"{whole} {real}")


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr("pynlmeode.backend.native.jit.KERNELS", [])
    return Kernel


def test_loops(compiled):
    kernel = compiled(loops)
    for whole in itertools.product((-4, 0, 1, 5), (-3, 0, 1, 6), (-3, -1, 1, 2, 7)):
        assert_as_in_python(kernel, whole, [])
    with pytest.raises(IndexError):  # as any error in a kernel is reported
        assert_as_in_python(kernel, (0, 3, 0), [])


def test_extremes_conversions_and_tuples(compiled):
    kernel = compiled(numbers)
    values = (-2.75, 0.0, 0.5, 1e9 + 0.5, math.inf, math.nan)
    for k, *real in itertools.product((-3, 0, 7), values, values):
        assert_as_in_python(kernel, [k], real)


def test_an_arrays_address_is_numpys_own():
    whole = np.arange(12.0).reshape(3, 4)
    read_only = whole.copy()
    read_only.flags.writeable = False
    for array in (whole, whole[1:], whole.ravel()[5:], read_only, np.zeros(0, np.int64)):
        assert structs._address(array) == array.ctypes.data
