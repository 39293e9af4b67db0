"""A compilation as a request that a worker can serve, with no array's memory and no GPU's.

The worker stores the code under the digest of what it saw itself, and this process looks under the
digest of what it sees. So whatever gets lost on the way costs time, and never gives wrong code.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from numba import cloudpickle

from .. import _numba_cuda
from .._backends import Compiled, Target, target_for
from .._backends.scouting import Unbuilt, handled_by
from .._gpu import numba_cuda
from .._pickling import by_name
from .._settings import current_settings, override
from .._source.extensions import Origin, home, origin
from .._store import code
from .outlines import make, outline
from .worker import Unportable


@dataclasses.dataclass(frozen=True)
class Compilation:
    """An `Unbuilt` that keeps no array alive."""

    target: Target
    constants: Mapping[str, Any]
    outlines: dict[str, Any]
    digest: str

    @classmethod
    def of(cls, unbuilt: Unbuilt) -> Compilation:
        target, constants, operands, digest = unbuilt
        assert digest is not None
        passed = target.signature().parameters.keys() - constants.keys()
        used = {n: value for n, value in operands.items() if n in passed or not n.isidentifier()}
        return cls(target, constants, outline(used, lambda *array: "zeros"), digest)

    def build(self) -> Compiled:
        operands = make(self.outlines, uses_gpu=False)
        return Unbuilt(self.target, self.constants, operands, self.digest).build()

    def request(self) -> bytes:
        """For `serve_compilation`. Raises `Unportable`."""
        try:
            gpu = self.target.needs_gpu and numba_cuda().get_current_device()
            capability = tuple(gpu.compute_capability) if gpu else None
            homes: set[str] = set()
            function = _pickled(self.target.function, homes)
            arguments = _pickled((self.constants, self.outlines), homes)
            cache_dir = current_settings().cache_dir
            return pickle.dumps((homes, function, arguments, capability, cache_dir, self.digest))
        except Exception as error:
            raise Unportable(str(error)) from None


class _CautiousPickler(cloudpickle.Pickler):
    """Has the worker import no module of the user's, since that could do anything."""

    homes: set[str]  # It adds the user's modules whose functions it has copied.

    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, FunctionType | type | ModuleType)
        if not is_named and not callable(value):
            return NotImplemented
        if not is_named and origin(value) is Origin.LIBRARY and by_name(value) is not value:
            return by_name(value).__reduce__()
        reduced = (
            NotImplemented if isinstance(value, ModuleType) else super().reducer_override(value)
        )
        if is_named and origin(value) is Origin.USER:
            if reduced is NotImplemented:
                raise Unportable(f"{value.__name__} would have to be imported")
            self.homes.update(filter(None, (value.__module__, home(value))))
        return reduced


def _pickled(value: object, homes: set[str]) -> bytes:
    pickler = _CautiousPickler(file := io.BytesIO())
    pickler.homes = homes
    pickler.dump(value)
    return file.getvalue()


@functools.lru_cache(maxsize=16)
def _target(function: bytes) -> Target:
    return target_for(pickle.loads(function))


class _Compared(Exception):
    """Ends a compilation before it starts, and says whether its digest was the wanted one."""


def serve_compilation(request: bytes, only_compare: bool) -> bool:
    """In a worker: store the code. False if it is not what the parent will look for."""
    homes, function, arguments, capability, cache_dir, digest = pickle.loads(request)
    for name in homes:  # Numba imports the module of each function that it compiles.
        sys.modules.setdefault(name, ModuleType(name))
    constants, outlines = pickle.loads(arguments)
    if capability:
        _numba_cuda.compile_without_context(capability)

    def build(unbuilt: Unbuilt) -> Compiled:
        if only_compare or unbuilt.digest != digest:
            raise _Compared(unbuilt.digest == digest)
        return unbuilt.build()

    with override(mode="tune", cache_dir=cache_dir), handled_by(build):
        try:
            compiled = _target(function).compile(constants, make(outlines, uses_gpu=False))
        except _Compared as compared:
            return bool(compared.args[0])
        compiled.wait_until_stored()
        return code.load(digest) is not None
