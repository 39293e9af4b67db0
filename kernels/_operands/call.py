"""One call of a public function, from its arguments to its result."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

import nbtune

from . import backend, frameworks
from .memory import device_empty, empty
from .views import (
    Array,
    is_contiguous,
    is_plain,
    is_readable,
    memory_order,
    overlaps,
    overlaps_itself,
    silenced,
)

_DEVICES = ("auto", "cuda", "cpu")


@cache
def _gpu() -> Any:
    from . import device

    return device


class Call:
    """Takes in a call's arrays, by the names that errors should use, and chooses where it runs.

    `inputs` are the arrays in order (None stays None), as NumPy arrays or, if `cuda`, as Numba
    device arrays. They are native, aligned to their elements, and have no negative stride.
    `stream` is a Numba stream or 0. The first input decides what kind of array the result is.
    """

    __slots__ = ("_first", "_given", "_out", "_owner", "_result", "cuda", "inputs", "stream")
    stream: Any

    def __init__(self, out: Any, stream: Any, device: Any, /, **inputs: Any) -> None:
        self._given, self.inputs = inputs, list(inputs.values())
        self._first, self._out = self.inputs[0], out
        self._owner, self.stream = out, 0
        plain = (out is None or type(out) is np.ndarray) and self._first is not None
        for value in self.inputs:
            if value is not None and not (type(value) is np.ndarray and is_plain(value)):
                plain = False
        on_device = None if plain else self._take(inputs)
        self.cuda = _runs_on_cuda(device, on_device, stream)
        if self.cuda:
            seen = {**self._given, "out": self._out}
            foreign = {
                name: value
                for name, value in {**inputs, "out": out}.items()
                if value is not seen[name] and not isinstance(seen[name], np.ndarray)
            }
            self.stream = _gpu().choose_stream(stream, foreign)
        if self.cuda or not plain:
            self.inputs = [None if a is None else self._admit(a) for a in self._given.values()]

    def _take(self, inputs: dict[str, Any]) -> str | None:
        """See the arguments as NumPy or Numba arrays. Returns the name of one on the GPU."""
        if self._first is None:
            raise TypeError(f"{next(iter(inputs))} must be an array, not None")
        self._given = {
            name: None if value is None else frameworks.take(name, value)
            for name, value in inputs.items()
        }
        self._out = _take_out(self._owner)
        for name, array in (*self._given.items(), ("out", self._out)):
            if array is not None and not isinstance(array, np.ndarray):
                return name
        return None

    def sibling(self, out: Any = None) -> Call:
        """A call with these inputs, back end and stream, for one more result."""
        other = copy.copy(self)
        other._owner, other._out = out, _take_out(out)
        return other

    def _admit(self, array: Array) -> Array:
        array = silenced(array)
        if not is_readable(array):
            array = self.copy(array, array.dtype.newbyteorder("="), memory_order(array))
        if self.cuda and isinstance(array, np.ndarray):
            return _gpu().upload(array, self.stream)
        return array

    def copy(self, array: Array, dtype: Any = None, order: Sequence[int] | None = None) -> Array:
        """A copy where the array is, cast to `dtype`, and dense in `order`."""
        dtype = array.dtype if dtype is None else np.dtype(dtype)
        axes = tuple(order) if order else None
        if isinstance(array, np.ndarray):
            result = empty(array.shape, dtype, axes)
            np.copyto(result, array, casting="unsafe")
        else:
            result = device_empty(array.shape, dtype, axes, self.stream)
            _gpu().copy(array, result, self.stream)
        return result

    def contiguous(
        self, array: Array, dtype: Any = None, order: Sequence[int] | None = None
    ) -> Array:
        """`array` if it has `dtype` and is dense in `order`, else such a copy.

        `order` lists the axes from slowest to fastest; the default is C's.
        """
        if (dtype is None or array.dtype == dtype) and is_contiguous(array, order):
            return array
        return self.copy(array, dtype, order)

    def output(
        self,
        shape: Sequence[int],
        dtype: Any,
        order: Sequence[int] | None = None,
        strided: bool = False,
        may_overlap: bool = False,
    ) -> Array:
        """The array for the kernel to write: `out`, or fresh memory that is dense in `order`.

        An `out` that is not dense in `order` is filled by `finish`, unless the kernel is `strided`
        and takes any strides. So is one that overlaps an input, if it `may_overlap`.
        """
        shape, dtype, out = tuple(shape), np.dtype(dtype), self._out
        axes = tuple(order) if order else None
        if out is not None:
            aliased = self._check_out(shape, dtype, may_overlap)
            reachable = self.cuda != isinstance(out, np.ndarray) and is_readable(out)
            if reachable and not aliased and (strided or is_contiguous(out, axes)):
                self._result = out
                return out
        if not self.cuda:
            self._result = empty(shape, dtype, axes)
            return self._result
        if out is None and not isinstance(next(iter(self._given.values())), np.ndarray):
            self._owner = frameworks.allocate_like(self._first, shape, dtype, axes)
        if out is None and self._owner is not None:
            self._result = nbtune.as_array(self._owner)
        else:
            self._result = device_empty(shape, dtype, axes, self.stream)
        return self._result

    def _check_out(self, shape: tuple[int, ...], dtype: np.dtype, may_overlap: bool) -> bool:
        """Raise unless `out` can take the result. Returns whether it overlaps an input."""
        out = self._out
        if out.shape != shape:
            raise ValueError(f"out must have the result's shape {shape}, not {out.shape}")
        if out.dtype != dtype and out.dtype.newbyteorder("=") != dtype:
            raise TypeError(f"out must have the result's dtype {dtype}, not {out.dtype}")
        if not frameworks.is_writable(self._owner, out):
            raise ValueError("out is read-only; pass a writable array")
        if overlaps_itself(shape, out.strides, dtype.itemsize):
            raise ValueError(
                f"out's elements overlap each other, at strides {out.strides}; "
                "pass an array that is not broadcast or windowed"
            )
        for name, array in self._given.items():
            if array is not None and overlaps(array, out):
                if may_overlap:
                    return True
                raise ValueError(f"out overlaps {name}; pass separate memory, or leave out= out")
        return False

    def finish(self) -> Any:
        """What the public function returns, once the kernels that fill `output` are launched."""
        result, out = self._result, self._out
        if result is out:
            return self._owner
        if self.cuda:
            like = next(iter(self._given.values())) if out is None else out
            if isinstance(like, np.ndarray):
                result = _gpu().download(result, self.stream)
            elif out is not None:
                _gpu().copy(result, out, self.stream)
        if isinstance(out, np.ndarray):
            np.copyto(out, result)
        if self._owner is not None:
            return self._owner
        if type(self._first) is np.ndarray and result.ndim:
            return result
        return frameworks.give_back(self._first, result)


def _take_out(out: Any) -> Array:
    if out is None or type(out) is np.ndarray:
        return out
    if not frameworks.is_array(out):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    array = frameworks.take("out", out)
    frameworks.note_writing(out)
    return array


def _runs_on_cuda(device: Any, on_device: str | None, stream: Any) -> bool:
    """`on_device` names an argument that is a device array, if there is one."""
    if device is not None and not (isinstance(device, str) and device in _DEVICES):
        raise ValueError(f"device must be one of {_DEVICES}, not {device!r}")
    if on_device:
        if device == "cpu":
            raise ValueError(f"device='cpu', but {on_device} is on the GPU; copy it to the host")
        return True
    device = device or nbtune.current_settings().device
    if device == "cuda":
        backend.require_cuda()
    elif device == "cpu" or not backend.has_cuda():
        if stream is not None and stream != 0:
            raise ValueError("stream is for CUDA, but this call runs on the CPU; leave it out")
        return False
    return True
