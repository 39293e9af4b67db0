"""What people ask of a Numba dispatcher, answered for a tuned kernel's winners."""

from __future__ import annotations

from typing import Any

from . import _numba
from ._backends import Compiled
from ._candidates import Candidate
from ._plans import Memory


class _OfWinners:
    """An attribute of the dispatcher that holds the winners.

    Code from the cache has lost Numba's notes, so to be read it is compiled `afresh`.
    """

    def __init__(self, afresh: bool = False) -> None:
        self._afresh = afresh

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, kernel: Inspectable | None, owner: type | None = None) -> Any:
        return self if kernel is None else getattr(kernel._dispatcher(self._afresh), self._name)


class Inspectable:
    """Has the attributes of a dispatcher. For each signature, they are about the latest winner.

    Before the first call they are those of the function as it was written.
    """

    __slots__ = ()
    _candidates: tuple[Candidate, ...]
    _memory: Memory

    py_func = _OfWinners()
    targetoptions = _OfWinners()
    signatures = _OfWinners()
    nopython_signatures = _OfWinners()
    overloads = _OfWinners()
    specialized = _OfWinners()
    get_const_mem_size = _OfWinners()
    get_local_mem_per_thread = _OfWinners()
    get_max_threads_per_block = _OfWinners()
    get_regs_per_thread = _OfWinners()
    get_shared_mem_per_block = _OfWinners()
    inspect_lto_ptx = _OfWinners()
    inspect_sass = _OfWinners()
    inspect_sass_cfg = _OfWinners()
    inspect_asm = _OfWinners(afresh=True)
    inspect_cfg = _OfWinners(afresh=True)
    inspect_llvm = _OfWinners(afresh=True)
    inspect_types = _OfWinners(afresh=True)
    get_metadata = _OfWinners(afresh=True)
    parallel_diagnostics = _OfWinners(afresh=True)

    @property
    def _numba_type_(self) -> Any:
        """Compiled code that calls the kernel gets the function as it was written."""
        if len(self._candidates) != 1 or (own := self._candidates[0]).names.parameters:
            raise AttributeError("compiled code cannot fill in the parameters that configs choose")
        return _numba.type_of_dispatcher(own.target.function)

    def _dispatcher(self, afresh: bool) -> Any:
        last = self._memory.last
        candidate = last.candidate if last else next(iter(self._candidates), None)
        if candidate is None or not candidate.target.is_compiled:
            raise AttributeError("only a kernel that Numba compiles has a dispatcher's attributes")
        target, builds = candidate.target, []
        for plan in sorted(self._memory.plans.values(), key=lambda plan: plan.launched is last):
            if plan.code and plan.launched.candidate.target is target:
                builds.append(plan.code)
        return target.dispatcher(_readable(builds, afresh)) if builds else target.function


def _readable(builds: list[Compiled], afresh: bool) -> list[Compiled]:
    return [each.afresh() if afresh and each.afresh else each for each in builds]


class Specialization(Inspectable):
    """What `kernel.specialize(*args)` returns: it launches the kernel, and tells of one code."""

    def __init__(self, kernel: Any, candidate: Candidate, code: Compiled) -> None:
        self._kernel, self._candidate, self._code = kernel, candidate, code
        self.forall = kernel.forall

    def __getitem__(self, launch: Any) -> Any:
        return self._kernel[launch]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._kernel(*args, **kwargs)

    def _dispatcher(self, afresh: bool) -> Any:
        return self._candidate.target.dispatcher(_readable([self._code], afresh), specialized=True)
