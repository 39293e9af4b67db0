"""A program to ship: it checks its results on NBTUNE_DEVICE, and lists what it compiled."""

import json
import sys

import numpy as np
from numba import cuda, njit

import nbtune
from nbtune import autotune, constexpr, kernels, space, specialize


@njit
def twice(value):
    return 2 * value


@autotune(space(STEP=[1, 2]), ["x"])
@njit
def double(x, out, STEP):
    for first in range(STEP):
        for i in range(first, x.size, STEP):
            out[i] = twice(x[i])


@autotune(space(STEP=[1, 2], block=[32]), ["x"], grid=1)
@cuda.jit
def double_on_gpu(x, out, STEP):
    for i in range(cuda.grid(1) * STEP, min(cuda.grid(1) * STEP + STEP, x.size)):
        out[i] = 2 * x[i]


@specialize
@njit
def add(x, out, AMOUNT: constexpr):
    for i in range(x.size):
        out[i] = x[i] + AMOUNT


@specialize
@cuda.jit
def add_on_gpu(x, out, AMOUNT: constexpr):
    out[cuda.grid(1)] = x[cuda.grid(1)] + AMOUNT


def prefer_the_last(call):
    return 100 - call()


@autotune(space(PART=[10, 11, 12]), ["x"], check=False, do_bench=prefer_the_last)
def add_twenty(x, out, PART):
    """Its configs share a kernel, for 1, and have one each. The first loses."""
    for amount in (1, PART, 19 - PART):
        (add if isinstance(x, np.ndarray) else add_on_gpu[1, x.size])(x, out, amount)
        x = out
    return PART


@autotune(space(HALVES=[0, 1]), check=False, do_bench=prefer_the_last)
def double_in_parts(x, out, HALVES):
    """A recording runs the first config, and so never meets the key that the winner needs."""
    for part in (np.s_[:10], np.s_[10:]) if HALVES else (np.s_[:],):
        (double if isinstance(x, np.ndarray) else double_on_gpu)(x[part], out[part])
    return HALVES


@kernels.fuse
def gate(x, gain):
    return x * np.tanh(gain)  # It races with its unfused form.


def own_kernels(put, fetch):
    x = put(np.arange(20.0))
    double_in_parts(x, out := put(np.zeros(20)))
    assert (fetch(out) == 2 * np.arange(20)).all()
    add_twenty(x, out)
    assert (fetch(out) == 20 + np.arange(20)).all()
    (add if isinstance(x, np.ndarray) else add_on_gpu[1, 20])(x, out, 10)  # As a loser does.
    assert (fetch(out) == 10 + np.arange(20)).all()


def library(put, fetch):
    rng = np.random.default_rng(0)
    x, gain = rng.random((128, 128), "f4") - 0.5, rng.random(128, "f4")
    expected = x * np.tanh(gain, dtype=float)
    np.testing.assert_allclose(fetch(gate(put(x), put(gain))), expected, atol=1e-6)
    swapped = put(x.astype(">f4") if put is np.asarray else x)  # Which takes a copy.
    np.testing.assert_allclose(fetch(kernels.sum(swapped, 1)), x.sum(1, float), atol=1e-5)


def count_compilations():
    """The names of the functions that Numba and numba-cuda type from now on."""
    from numba.core.typed_passes import BaseTypeInference
    from numba.cuda.core.typed_passes import BaseTypeInference as OnGpu

    names = []
    for kind in (BaseTypeInference, OnGpu):

        def run_pass(self, state, real=kind.run_pass):
            names.append(state.func_id.func_name)
            return real(self, state)

        kind.run_pass = run_pass
    return names


if __name__ == "__main__":
    compiled, device = count_compilations(), nbtune.current_settings().device
    moves = (cuda.to_device, lambda x: x.copy_to_host()) if device == "cuda" else (np.asarray,) * 2
    own_kernels(*moves)
    if "library" in sys.argv:
        library(*moves)
    print(json.dumps(compiled))
