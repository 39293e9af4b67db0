"""A tuned kernel gives the driver the same parameters as Numba's own launcher does."""

import collections
import enum

import numpy as np
import pytest
from numba import cuda, types

import nbtune
from tests import standin

pytestmark = pytest.mark.standin

Pair = collections.namedtuple("Pair", "first second")
RECORD = np.dtype([("a", "f4"), ("b", "i8")], align=True)


class Colour(enum.Enum):
    RED = 3


class Level(enum.IntEnum):
    HIGH = 7


def on_gpu(*shape, dtype="f4", order="C"):
    return cuda.to_device(np.zeros(shape, dtype, order))


class Foreign:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


NUMBERS = (
    *(True, -5, 2**63 + 1, 0.1, 1 - 2j, np.True_, np.float16(-1.5), np.float32(0.1)),
    *(np.dtype(f"{kind}{size}").type(100) for kind in "iu" for size in (1, 2, 4, 8)),
    *(np.int8(-1), np.complex64(3 + 4j), np.float32("inf"), -0.0, Colour.RED, Level.HIGH),
    *(np.datetime64("2020-01-02"), np.timedelta64(-3, "s")),
)
ARGUMENTS = {
    "numbers": lambda: NUMBERS,
    "arrays": lambda: (
        *(on_gpu(5), on_gpu(2, 3, dtype="c16"), on_gpu(2, 3, 4, order="F"), on_gpu(dtype="i1")),
        *(on_gpu(6, 8)[1::2, 2:7], on_gpu(0, 3), on_gpu(4, dtype=RECORD), on_gpu(3, dtype="f2")),
    ),
    "a record": lambda: (cuda.to_device(np.zeros(1, RECORD)[0]), 1),
    "nested tuples": lambda: ((1, 2), Pair(on_gpu(3), (np.int16(2), 0.5)), (on_gpu(1), on_gpu(2))),
    "other libraries' arrays": lambda: (Foreign(on_gpu(3, 4)), Foreign(on_gpu(4, 6)[:, ::2])),
}


def takes(arguments):
    pass


def parameters(launch):
    with standin.counters() as counted:
        launch()
    return counted.launch_log[-1].parameters, counted.driver_calls


@pytest.mark.parametrize("name", ARGUMENTS)
def test_every_kind_of_argument(name):
    arguments = ARGUMENTS[name]()
    plain, tuned = cuda.jit(takes), nbtune.specialize(cuda.jit(takes))
    expected, _ = parameters(lambda: plain[1, 1](arguments))
    assert parameters(lambda: tuned[1, 1](arguments))[0] == expected
    assert parameters(lambda: tuned[1, 1](arguments)) == (expected, ["cuLaunchKernel"])


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("values", [(3, 2, 1), (2**31 + 5, 1e300, 0.25)], ids=["cast", "too large"])
def test_numbers_are_converted_to_a_declared_signature(values):
    def declared(a, b, c):
        pass

    jit = cuda.jit(types.void(types.int32, types.float32, types.float64))
    plain, tuned = jit(declared), nbtune.specialize(jit(declared))
    expected, _ = parameters(lambda: plain[1, 1](*values))
    assert [parameters(lambda: tuned[1, 1](*values))[0] for _ in range(2)] == [expected] * 2


def test_a_debug_kernel_still_raises():
    @nbtune.specialize
    @cuda.jit(debug=True, opt=False)
    def checked(n):
        if n <= 0:
            raise ValueError

    checked[1, 1](1)
    with pytest.raises(ValueError):
        checked[1, 1](0)
