"""`@njit` functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numba
from numba.core import caching, compiler, serialize
from numba.extending import register_jitable

from .._arrays import DeviceView, is_numba_array
from .._call import Meta, Placement
from .._config import cdiv
from .._store import code
from . import access, native, packing
from .base import Access, Compiled, Launch, Step
from .jitted import Jitted, getter

register_jitable(cdiv)


class CpuFunction(Jitted):
    def versions(self) -> tuple[Any, ...]:
        parallel = self.function.targetoptions.get("parallel")
        return *super().versions(), parallel and numba.config.NUMBA_NUM_THREADS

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
        self, function: Any, names: tuple[str, ...], types: Any, operands: Meta, digest: Any
    ) -> Compiled:
        original = self.function
        dispatcher = type(original)(
            function,
            locals=original.locals,
            targetoptions=original.targetoptions,
            pipeline_class=original._compiler.pipeline_class,
        )
        dispatcher._cache = cache = _CodeCache(digest, names)
        starred = bool(function.__code__.co_flags & inspect.CO_VARARGS)
        if starred:
            types = (*types[:-1], numba.types.StarArgTuple.from_types(list(types[-1])))
        if original._can_compile:
            dispatcher.compile(types)
        else:
            declared = (self.declared(s, names) for s in original.nopython_signatures)
            dispatcher.compile(next(s for s in declared if s.args == types))
            dispatcher.disable_compile()
        dispatcher._cache = caching.NullCache()  # It answers for these types alone.
        return _CompiledFunction(dispatcher, names, starred, cache.access)


@functools.cache
def _processor(context: Any) -> Any:
    return context.codegen().magic_tuple()


class _CodeCache(caching.NullCache):
    """Numba's hook for a cache, backed by ours."""

    def __init__(self, digest: Any, names: tuple[str, ...]) -> None:
        self._digest, self._names = digest, names
        self.access: Access | None = None

    def load_overload(self, signature: Any, context: Any) -> Any:
        if not self._digest or (stored := code.load(self._digest)) is None:
            return None
        state, self.access = stored
        context.refresh()
        return compiler.CompileResult._rebuild(context, *state)

    def save_overload(self, signature: Any, result: Any) -> None:
        module, name = result.library.get_llvm_str(), result.fndesc.mangled_name
        self.access = access.of_llvm(module, name, self._names, result.signature.args)
        if self._digest and not result.library.has_dynamic_globals and not result.lifted:
            code.saver(self._digest)(lambda: serialize.dumps((result._reduce(), self.access)))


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

    @functools.cached_property
    def _packer(self) -> tuple[packing.Packer, Sequence[int]]:
        """What packs a step, and its header. Raises `Unpackable` unless native code can call it."""
        code = next(iter(self._dispatcher.overloads.values()))
        if code.signature.return_type != numba.types.none or code.objectmode or code.lifted:
            raise packing.Unpackable
        parameters = packing.parameters_of(self._names, code.signature.args)
        packer = packing.Packer(parameters, packing.host_view)
        function = code.library.get_pointer_to_function(code.fndesc.mangled_name)
        return packer, native.cpu_header(function, packer.formats)

    def step(self, operands: Meta, placement: Placement) -> Step | None:
        try:
            packer, header = self._packer
            return Step(packer.pack(operands, *header), packer.origins(operands), None, self)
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
