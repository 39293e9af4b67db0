"""The interface between the tuner and a back end."""

from __future__ import annotations

import abc
import contextlib
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._call import Meta, Placement

Launch = Callable[[], Any]
MAX_REGISTERS = "max registers"  # Among the operands, under a name that no parameter can have.
PREMISES = "the premises"  # Likewise, where the folded form is wanted.


class Access(NamedTuple):
    """The parameters whose memory some code may read, may write, and is seen to write."""

    reads: frozenset[str]
    writes: frozenset[str]
    stores: frozenset[str]
    makes_pointers: bool = False  # From integers that are no array's address: to anywhere.


class PackedLaunch(NamedTuple):
    """A launch in the form that native code can repeat. See `native.py`."""

    words: bytes
    origins: list[object]  # For each parameter, the array or the number that it came from, if any.
    stream: int | None  # None on the CPU.
    code: Compiled


class Compiled(abc.ABC):
    """A function built for one set of constants and argument types.

    `operands` are its arguments by name, among other values. Only kernels have a `placement`.
    """

    access: Access | None = None  # None where the code cannot be read: it may do anything.
    digest: str | None = None  # What its code is stored under.
    not_stored: str | None = None  # Why each process has to compile it again.
    afresh: Callable[[], Compiled] | None = None  # Compiles it again, with all that Numba notes.
    remarks: dict[str, Any] | None = None  # Its slow spots, as `remarks.py` finds them.

    @abc.abstractmethod
    def prepare(self, operands: Meta, placement: Placement) -> Launch:
        """The launch for one call, with all that can be done beforehand done.

        Raises `Refused` if the device cannot run it.
        """

    def preparer(self) -> Callable[[Meta, Placement], Launch]:
        """`prepare`, for as long as the current device stays the same."""
        return self.prepare

    def step(self, operands: Meta, placement: Placement) -> PackedLaunch | None:
        """The same launch as a step, or None if it takes Python to make it."""
        return None

    def direct(self, names: tuple[str, ...]) -> Callable[..., Any] | None:
        """A function that takes just these arguments in order and is the whole launch, if any.

        It may trust that they have the types that this was built for.
        """
        return None

    def wait_until_stored(self) -> None:  # noqa: B027
        """Wait for the part of the build that goes on in the background, if any."""

    def resources(self) -> dict[str, int]:
        """Registers and memory that the code uses."""
        return {}

    def keeps_to_arguments(self) -> bool:
        """Whether it reaches arrays only as its arguments, and waits for no other thread."""
        return False


def nothing() -> None:
    """The launch of an empty grid."""


class _Watch(threading.local):
    """Collects the kernels that this thread prepares, to learn what a launcher launches."""

    kernels: list[Compiled] | None = None


watch = _Watch()


class Target(abc.ABC):
    """A user's function, as one back end sees it."""

    is_kernel = False  # It is launched over a grid.
    needs_gpu = False
    is_simulated = False
    is_compiled = False
    can_fold = False  # It makes use of `PREMISES`.

    def __init__(self, function: Any, python: Any) -> None:
        self.function = function
        self.python = python

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.python)

    def versions(self) -> dict[str, Any]:
        """The compilers and switches that decide what code the function becomes. See `Versions`."""
        return {}

    def pointers(self) -> dict[str, Any]:
        """The parameters that take raw addresses, with the dtypes of what they point at."""
        return {}

    def dispatcher(self, builds: Sequence[Compiled], specialized: bool = False) -> Any:
        """An object of the function's own kind, whose `overloads` are these builds."""
        return self.function

    def machine(self, operands: Meta) -> Any:
        """What else the machine code depends on."""
        return None

    @abc.abstractmethod
    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        """Build for these constants and these arguments' types, or reuse an equal build."""


class Device(abc.ABC):
    """Where one call runs."""

    name: str  # The model, under which results are filed.
    identity: str  # This very device, on which one race runs at a time.

    @abc.abstractmethod
    def timer(
        self, data_bytes: int | None
    ) -> contextlib.AbstractContextManager[Callable[[Launch], float]]:
        """A function that runs a launch and returns its milliseconds.

        With `data_bytes`, the size of the arguments, it may do work of its own to time honestly.
        """

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for all launches, and raise what went wrong in them."""

    def is_capturing(self) -> bool:
        """Whether launches are being recorded into a graph instead of run."""
        return False

    def is_faulted(self) -> bool:
        """Whether a launch has left the device unusable for this process."""
        return False
