"""CUDA devices and streams. The CUDA packages are imported when one is first needed.

A stream is the driver's handle, as an integer, and a device is its ordinal.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import operator
import os
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ._driver import cuda_extra

# With this variable, cuda-python and so Numba take handle 0 for the per-thread stream.
_IS_PER_THREAD = os.environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "0") not in ("", "0")
PER_THREAD_STREAM = 2
LEGACY_STREAM = 1 if _IS_PER_THREAD else 0  # The default of PyTorch and CuPy.
DEFAULT_STREAM = PER_THREAD_STREAM if _IS_PER_THREAD else 0  # Numba's.


class DriverError(RuntimeError):
    """The CUDA driver refused a call. `name` is that of its error code."""

    def __init__(self, function: str, name: str) -> None:
        super().__init__(function, name)
        self.name = name

    def __str__(self) -> str:
        return "{} failed with {}".format(*self.args)


def no_package() -> ImportError:
    extra = cuda_extra()
    advice = f"pip install 'nbtune[{extra}]'" if extra else "run `nbtune doctor`, which sees no GPU"
    return ImportError(f"a CUDA kernel needs a GPU and numba-cuda: {advice}")


@functools.cache
def numba_cuda() -> ModuleType:
    """The `cuda` module of numba-cuda, or else of its successor numba-cuda-mlir."""
    if find_spec("numba_cuda"):
        return importlib.import_module("numba.cuda")
    if find_spec("numba_cuda_mlir"):
        return importlib.import_module("numba_cuda_mlir.cuda")
    raise no_package()


@functools.cache
def bindings() -> ModuleType:
    """cuda-python's driver functions, which return their error code first."""
    numba_cuda()
    return importlib.import_module("cuda.bindings.driver")


def call_driver(function: str, *arguments: object) -> Any:
    """Call one of the driver's functions, and return its first result. Raises `DriverError`."""
    error, *results = getattr(bindings(), function)(*arguments)
    if error:
        raise DriverError(function, error.name)
    return results[0] if results else None


@functools.cache
def has_several_devices() -> bool:
    return len(numba_cuda().gpus) > 1


def current_device() -> int:
    """This thread's device. Asking Numba takes 10 times as long."""
    if not has_several_devices():
        return 0
    failed, device = bindings().cuCtxGetDevice()
    return 0 if failed else int(device)


def device_holding(address: int) -> int:
    """The device that some memory lies on."""
    if not address or not has_several_devices():
        return current_device()
    attribute = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(call_driver("cuPointerGetAttribute", attribute, address))


def on_device(device: int) -> contextlib.AbstractContextManager[object]:
    """Make `device` this thread's, with its primary context, for a `with` block."""
    failed, current = bindings().cuCtxGetDevice()
    return numba_cuda().gpus[device] if failed or int(current) != device else _NOTHING


_NOTHING = contextlib.nullcontext()


def common_device(devices: Iterable[tuple[str, int]]) -> int | None:
    """The one device among (argument, device) pairs, or None if there is no pair."""
    first = None
    for name, device in devices:
        if first is None:
            first = name, device
        elif device != first[1]:
            raise ValueError(
                f"{first[0]} is on GPU {first[1]}, but {name} is on GPU {device}; "
                f"copy one of them to the other's device"
            )
    return first[1] if first else None


def stream_handle(stream: Any) -> int:
    """The handle of a Numba, PyTorch, CuPy or cuda.core stream, or of an integer."""
    if type(stream) is int and stream >= 0:
        handle = stream or DEFAULT_STREAM
    elif (foreign := getattr(stream, "cuda_stream", getattr(stream, "ptr", None))) is not None:
        handle = int(foreign) or LEGACY_STREAM
    elif (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = int((protocol() if callable(protocol) else protocol)[1]) or DEFAULT_STREAM
    elif hasattr(stream, "__index__") and not isinstance(stream, bool) and stream >= 0:
        handle = operator.index(stream) or DEFAULT_STREAM
    else:
        raise TypeError(
            f"stream must be a Numba, PyTorch or CuPy stream or an integer handle, not {stream!r}"
        )
    return LEGACY_STREAM if handle == 1 else handle


def choose_stream(given: Any, producers: Iterable[int | None]) -> tuple[int, tuple[int, ...]]:
    """The stream to launch on, and the others that the launch must be `ordered` with.

    `producers` are the streams that the arguments' libraries work on, None where there is none.
    The first of them serves unless a stream is `given`.
    """
    chosen = None if given is None else stream_handle(given)
    others: tuple[int, ...] = ()
    for producer in producers:
        if producer is None or producer == chosen or producer in others:
            continue
        if chosen is None:
            chosen = producer
        else:
            others += (producer,)
    return DEFAULT_STREAM if chosen is None else chosen, others


def capture_of(stream: int, device: int) -> int | None:
    """The number of the CUDA graph capture that `stream` is part of, if any."""
    if stream == LEGACY_STREAM:  # It cannot be captured.
        return None
    with on_device(device) if stream == PER_THREAD_STREAM else _NOTHING:
        error, status, number, *_ = bindings().cuStreamGetCaptureInfo(stream)
    if error:
        raise DriverError("cuStreamGetCaptureInfo", error.name)
    return int(number) if status else None


def wait_for(earlier: int, later: int) -> None:
    """Make all further work on stream `later` wait for the work so far on `earlier`."""
    event = call_driver("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        call_driver("cuEventRecord", event, earlier)
        call_driver("cuStreamWaitEvent", later, event, 0)
    finally:
        call_driver("cuEventDestroy", event)


@contextlib.contextmanager
def ordered(device: int, stream: int, others: Iterable[int]) -> Iterator[None]:
    """Run a block's work on `stream` after the work so far on `others`, and before any more.

    The second wait keeps a library from reading a result too early, and its allocator from handing
    out an argument's memory while the kernel uses it. The host never waits. A stream that is being
    captured cannot wait for one that is not, and has no need to: nothing runs yet.
    """
    with on_device(device):
        capture = capture_of(stream, device)
        others = [other for other in others if capture_of(other, device) == capture]
        for other in others:
            wait_for(other, stream)
        try:
            yield
        finally:
            for other in others:
                wait_for(stream, other)


@contextlib.contextmanager
def despite_capture() -> Iterator[None]:
    """Let this thread allocate, free, copy and query while a CUDA graph is being captured."""
    relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    earlier = call_driver("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call_driver("cuThreadExchangeStreamCaptureMode", earlier)


_in_use: collections.deque[tuple[object, object]] = collections.deque()  # Events and lenders.


class Loan:
    """Holds another library's memory until the legacy stream has finished with it.

    DLPack cannot tell a library such as JAX about our kernels, so it would reuse the memory of an
    array that is dropped while they run. Memory that is in use when its loan ends is kept, and is
    let go when a later loan ends.
    """

    __slots__ = ("_device", "lenders", "nbytes")

    def __init__(self, device: int) -> None:
        self.lenders: list[object] = []
        self._device, self.nbytes = device, 0

    def __del__(self) -> None:
        # This fails after a fault, in a forked child and at exit, where no kernel is left.
        with contextlib.suppress(Exception), on_device(self._device), despite_capture():
            call_driver("cuStreamIsCapturing", LEGACY_STREAM)  # Raises if that may not be used now.
            if bindings().cuStreamQuery(LEGACY_STREAM)[0]:
                flags = bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING
                call_driver(
                    "cuEventRecord", event := call_driver("cuEventCreate", flags), LEGACY_STREAM
                )
                _in_use.append((event, self.lenders))
            while _in_use:
                oldest = _in_use.popleft()
                if (
                    bindings().cuEventQuery(oldest[0])[0]
                    == bindings().CUresult.CUDA_ERROR_NOT_READY
                ):
                    _in_use.appendleft(oldest)
                    break
                bindings().cuEventDestroy(oldest[0])


_open_loans: dict[int, Loan] = {}  # For each device, the one that has room for more.
_LOAN_ARRAYS, _LOAN_BYTES = 64, 16 << 20


def borrow(lender: object, device: int, nbytes: int, is_urgent: bool) -> Loan:
    """A loan that holds `lender`. Ending one takes 5 us, so small arrays share, unless urgent."""
    shares = nbytes < _LOAN_BYTES and not is_urgent
    loan = (_open_loans.pop(device, None) if shares else None) or Loan(device)
    loan.lenders.append(lender)
    loan.nbytes += nbytes
    if shares and loan.nbytes < _LOAN_BYTES and len(loan.lenders) < _LOAN_ARRAYS:
        _open_loans[device] = loan
    return loan
