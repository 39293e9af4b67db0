"""What the tests of every operation share.

@both_devices
def test_every_choice(device):
    call = BoundCall(bind, options, [place(host_x, device)])
    for label, result in every_choice(call):
        assert_close(result, reference_in_float64, rtol=1e-6, label=label)
"""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import kernels
import nbtune
from kernels._operands import flat
from kernels._operands.views import byte_view
from nbtune.library import address, view_of

ARCHITECTURES = ((7, 5), (8, 0), (8, 9), (9, 0), (12, 0))

both_devices = pytest.mark.parametrize("device", ["cpu", "cuda"])

_LIBRARY = os.path.dirname(kernels.__file__)
_ALIGNMENT = 256  # of a device allocation


def device_view(array, shape, strides, dtype, offset=0):
    """A Numba array over a device array's memory, with `strides` and `offset` in bytes."""
    return nbtune.as_array(byte_view(view_of(array), shape, strides, np.dtype(dtype), offset))


def _bytes(array):
    """The memory from an array's first element to its last."""
    span = flat(view_of(array))
    if isinstance(span, np.ndarray):
        return span.view(np.uint8)
    return device_view(span, (span.size * span.dtype.itemsize,), (1,), np.uint8)


def place(array, device):
    """A host array, or its twin on the GPU: the same strides, and a view just as misaligned.

    The twin's allocation ends with its last element, so the stand-in faults on a read past it.
    """
    if device == "cpu" or not isinstance(array, np.ndarray):
        return array
    from numba import cuda

    if not array.size:
        return cuda.device_array(array.shape, array.dtype)
    owner = array.base if isinstance(array.base, np.ndarray) else array
    skip = (address(array) - address(owner)) % _ALIGNMENT
    memory = cuda.to_device(np.concatenate([np.full(skip, 0xFF, np.uint8), _bytes(array)]))
    return device_view(memory, array.shape, array.strides, array.dtype, skip)


def fetch(array):
    """A host copy of a host or device array, of any dtype and strides."""
    if isinstance(array, np.ndarray | np.generic):
        return np.array(array)
    if not array.size:
        return np.empty(array.shape, array.dtype)
    memory = _bytes(array).copy_to_host()
    return np.ndarray(array.shape, array.dtype, memory, 0, array.strides)


def _poison_value(dtype):
    """NaN, or for other dtypes a value that no test expects."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max // 3 * 2
    return True if dtype.kind == "b" else np.nan


def poison(array):
    """Overwrites a host or device array, but not the gaps in it, so that a missed element shows."""
    host = array if isinstance(array, np.ndarray) else fetch(array)
    host[...] = _poison_value(array.dtype)
    if host is not array and array.size:
        _bytes(array).copy_to_device(_bytes(host))
    return array


def poisoned(shape, dtype, device="cpu"):
    """A fresh, poisoned output on `device`."""
    return place(poison(np.empty(shape, dtype)), device)


def assert_close(actual, reference, *, rtol=0.0, atol=0.0, label=""):
    """Fails unless every element is within `atol + rtol * |reference|`; `atol` may be an array.

    NaN and infinities must be exactly where the reference has them. Integers and booleans are
    compared exactly. A floating reference must be float64.
    """
    actual, reference = fetch(actual), np.asarray(reference)
    assert actual.shape == reference.shape, f"{label}: shape {actual.shape}, not {reference.shape}"
    if reference.dtype.kind in "biu":
        good = actual == reference
    else:
        assert reference.dtype == np.float64, f"{label}: the reference is {reference.dtype}"
        actual = actual.astype(np.float64)
        with np.errstate(invalid="ignore"):
            near = np.abs(actual - reference) <= atol + rtol * np.abs(reference)
        same = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
        good = np.where(np.isfinite(reference) & np.isfinite(actual), near, same)
    if not np.all(good):
        first = tuple(int(i) for i in np.argwhere(~good)[0]) if actual.ndim else ()
        raise AssertionError(
            f"{label}: {np.sum(~good)} of {actual.size} elements are wrong; "
            f"at {first}, {actual[first]} should be {reference[first]}"
        )


def forced(call, choices):
    """Runs each of a `BoundCall`'s `choices` into poisoned outputs, with no race, and yields it.

    Fails if there are none.
    """
    assert choices, "no choice is legal for these arguments"
    for choice in choices:
        for output in call.outputs:
            poison(output)
        choice.launch()
        yield choice


def every_choice(call, **replaced):
    """Yields (a label, a host copy of the one output) for each legal choice of a `BoundCall`."""
    for choice in forced(call, call.choices(**replaced)):
        yield f"{choice.candidate} {choice.config}", fetch(*call.outputs)


@contextmanager
def repeats_only():
    """Fails if a block's calls are checked or launched from Python, as a first call is."""
    entered, outer = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, value: entered.add(frame.f_code))
    try:
        yield
    finally:
        sys.setprofile(outer)
    ours = {code.co_name for code in entered if code.co_filename.startswith(_LIBRARY)}
    assert ours and not ours & {"bind", "launch"}, ours


@contextmanager
def launched_kernels():
    """Collects Numba's compiled kernels, each once, that a block launches. Read it after."""
    from numba.cuda.dispatcher import _Kernel

    from nbtune._backends.base import watch
    from nbtune._tuned import forget_plans

    found, launch, watch.kernels = [], _Kernel.launch, []

    def record(kernel, *args, **options):
        found.append(kernel)
        return launch(kernel, *args, **options)

    forget_plans()  # A call that is already bound would prepare nothing.
    try:
        with mock.patch.object(_Kernel, "launch", record):
            yield found
        found[:] = dict.fromkeys([*found, *(each.kernel for each in watch.kernels)])
    finally:
        watch.kernels = None


def compile_for(kernel, architectures=ARCHITECTURES):
    """A launched kernel's machine code (`benchmarks._sass.Sass`) for each compute capability.

    Only NVVM and the linker run, not Numba's front end. A compile error fails the test.
    """
    from benchmarks._sass import from_cubin

    return {cc: from_cubin(bytes(kernel.library.get_cubin(cc=cc).code)) for cc in architectures}
