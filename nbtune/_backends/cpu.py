"""`@njit` functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numba
from numba.extending import register_jitable

from .. import _numba
from .._arrays import DeviceView, is_numba_array
from .._call import Meta, Placement
from .._config import cdiv
from .._premises import Premises
from .._source.checksum import Versions
from .._source.replacing import with_inlined_helpers
from .._store import code
from . import access, assuming, native, packing
from .base import Access, Compiled, Launch, PackedLaunch
from .jitted import Jitted, getter, saver

register_jitable(cdiv)


class CpuFunction(Jitted):
    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher)
        self.can_fold = not dispatcher.targetoptions.get("forceobj")

    def assuming(
        self, function: FunctionType, premises: Premises, names: tuple[str, ...], types: Any
    ) -> FunctionType:
        function = with_inlined_helpers(function)
        return assuming.with_premises(function, premises, names, types, numba, is_kernel=False)

    def dispatcher(self, builds: Sequence[Any], specialized: bool = False) -> Any:
        dispatcher = _numba.dispatcher_like(self.function, self.python)
        for build in builds:
            dispatcher.overloads.update(build._dispatcher.overloads)
        return dispatcher

    def versions(self) -> dict[str, Any]:
        parallel = self.function.targetoptions.get("parallel")
        return super().versions() | {Versions.THREADS: parallel and numba.config.NUMBA_NUM_THREADS}

    def typeof(self, operand: Any) -> Any:
        if isinstance(operand, DeviceView) or is_numba_array(operand):
            raise TypeError(
                f"{self.python.__name__} is an @njit function and got a device array; "
                f"copy it to the host first"
            )
        return self.function.typeof_pyval(operand)

    def machine(self, operands: Meta) -> Any:
        return _processor(self.function.targetctx)

    def build(
        self,
        function: FunctionType,
        names: tuple[str, ...],
        types: tuple[Any, ...],
        operands: Meta,
        digest: str | None,
    ) -> Compiled:
        dispatcher = _numba.dispatcher_like(self.function, function)
        starred = bool(function.__code__.co_flags & inspect.CO_VARARGS)
        if starred:
            types = (*types[:-1], numba.types.StarArgTuple.from_types(list(types[-1])))
        signature, is_open = types, _numba.compiles_on_demand(self.function)
        if not is_open:
            declared = (self.declared(s, names) for s in self.function.nopython_signatures)
            signature = next(s for s in declared if s.args == types)
        state, found = (digest and code.load(digest)) or (None, None)
        result = _numba.compile_or_rebuild(dispatcher, signature, state)
        if not is_open:
            dispatcher.disable_compile()
        if state:
            return _CompiledFunction(dispatcher, names, starred, found)

        module = result.library.get_llvm_str()
        found = access.of_llvm(module, result.fndesc.mangled_name, names, result.signature.args)
        compiled = _CompiledFunction(dispatcher, names, starred, found)
        if digest and _numba.holds_addresses(result):
            compiled.not_stored = "its code holds addresses"
        elif digest:
            compiled.not_stored = saver(digest)(lambda: _numba.pickle_result(result, found))
        return compiled


@functools.cache
def _processor(context: Any) -> Any:
    return context.codegen().magic_tuple()


class _CompiledFunction(Compiled):
    def __init__(
        self, dispatcher: Any, names: tuple[str, ...], starred: bool, found: Access | None
    ) -> None:
        self._dispatcher, self._names, self._starred = dispatcher, names, starred
        self._pick = getter(names)
        self.access = found

    def prepare(self, operands: Meta, placement: Placement) -> Launch:
        args = self._pick(operands)
        return functools.partial(
            self._dispatcher, *((*args[:-1], *args[-1]) if self._starred else args)
        )

    def keeps_to_arguments(self) -> bool:
        if self.access is None or self.access.makes_pointers:
            return False
        return not _numba.holds_addresses(next(iter(self._dispatcher.overloads.values())))

    @functools.cached_property
    def _packer(self) -> tuple[packing.Packer, bytes]:
        """What packs a step, and its header. Raises `Unpackable` unless native code can call it."""
        code = next(iter(self._dispatcher.overloads.values()))
        if code.signature.return_type != numba.types.none or code.objectmode or code.lifted:
            raise packing.Unpackable
        parameters = packing.parameters_of(self._names, code.signature.args)
        packer = packing.Packer(parameters, packing.host_view)
        function = code.library.get_pointer_to_function(code.fndesc.mangled_name)
        return packer, native.cpu_header(function, packer.formats)

    def step(self, operands: Meta, placement: Placement) -> PackedLaunch | None:
        try:
            packer, header = self._packer
            return PackedLaunch(
                packer.pack(operands, header, placement), packer.origins(operands), None, self
            )
        except packing.Packer.ERRORS:
            return None

    def direct(self, names: tuple[str, ...]) -> Callable[..., Any] | None:
        if names != self._names or self._starred:
            return None
        # The dispatcher spends 0.17 us on types. A key tells those of arrays and numbers apart,
        # but not, say, the integers in a tuple.
        code, *others = self._dispatcher.overloads.values()
        plain = numba.types.Array | numba.types.Number | numba.types.Boolean
        is_plain = not others and all(isinstance(kind, plain) for kind in code.signature.args)
        return code.entry_point if is_plain else self._dispatcher
