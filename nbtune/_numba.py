"""Every private part of Numba that nbtune reaches.

Nothing here has a default, so a release of Numba that renames a part fails loudly. Numba is
imported only inside functions, which keeps `import nbtune` quick.

numba-cuda carries a copy of Numba's dispatchers, templates and registries, with the same names.
So those are recognised by the names of their classes, and the functions here serve both.
"""

from __future__ import annotations

import copy
import enum
import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numba.core.compiler import CompileResult
    from numba.core.dispatcher import Dispatcher

_PENDING = (
    "nbtune_signatures"  # Of a copied helper: those that it compiles when it is first called.
)


def compiles_on_demand(dispatcher: Dispatcher) -> bool:
    """False if the user declared the signatures, so that no other is compiled."""
    return dispatcher._can_compile


def dispatcher_like(original: Dispatcher, function: FunctionType) -> Dispatcher:
    """A dispatcher for `function`, with the options of `original`."""
    return type(original)(
        function,
        locals=original.locals,
        targetoptions=original.targetoptions,
        pipeline_class=functools.partial(_pipeline, original._compiler.pipeline_class),
    )


def is_dispatcher(value: object) -> bool:
    """Whether `value` is a function under `@njit`, or under `@cuda.jit` of any package."""
    return not class_names(type(value)).isdisjoint(("_DispatcherBase", "FakeCUDAKernel"))


def type_of_dispatcher(dispatcher: Any) -> Any:
    """Its type in compiled code. Raises `AttributeError` for a plain function."""
    return dispatcher._numba_type_


def declared_signatures(dispatcher: Any) -> list[Any]:
    """The only signatures that a dispatcher takes, or none if it compiles on demand."""
    if "FakeCUDAKernel" in class_names(type(dispatcher)):
        return []
    return (
        vars(dispatcher).get(_PENDING, [])
        if dispatcher._can_compile
        else dispatcher.nopython_signatures
    )


def can_inline(value: Any) -> bool:
    """Whether `helper_like` can make an `inlined` copy of `value`."""
    is_for_cpu = "CPUDispatcher" in class_names(type(value))
    return is_for_cpu and not any(map(value.targetoptions.get, ("parallel", "forceobj")))


def helper_like(original: Any, function: FunctionType, inlined: bool = False) -> Any:
    """A dispatcher that other code can call in place of `original`. It has compiled nothing yet.

    One that is `inlined` is optimised only as a part of its callers.
    """
    names = class_names(type(original))
    if "FakeCUDAKernel" in names:
        helper = copy.copy(original)
        helper.fn = function
        return helper
    options: dict[str, Any] = {"targetoptions": dict(original.targetoptions)}
    if "MLIRDispatcher" not in names:
        options["pipeline_class"] = original._compiler.pipeline_class
    if "CPUDispatcher" in names:
        options["locals"] = original.locals
    if inlined:
        options["targetoptions"]["forceinline"] = True
        options["pipeline_class"] = functools.partial(_unoptimized, options["pipeline_class"])
    helper = type(original)(function, **options)

    def at_first_call(*arguments: Any) -> Any:
        from numba.core import typeinfer

        del helper.get_call_template
        with typeinfer.register_dispatcher(helper):
            for signature in declared:
                if "CUDADispatcher" in names:
                    helper.compile_device(signature.args, signature.return_type)
                else:
                    helper.compile(signature)
        helper.disable_compile()
        return helper.get_call_template(*arguments)

    if declared := declared_signatures(original):
        vars(helper).update({"get_call_template": at_first_call, _PENDING: declared})
    return helper


def overloads_of(function: FunctionType) -> list[tuple[FunctionType, Any]]:
    """The bodies and templates that `@overload` and `@register_jitable` have given `function`."""
    templates = (each for registry in typing_registries() for each in registry.functions)
    own = (each for each in templates if getattr(each, "key", None) is function)
    return [(parts[0], each) for each in own if (parts := overload_parts(each))]


def attribute_overloads(names: Collection[str]) -> list[FunctionType]:
    """The bodies that `@overload_method` and `@overload_attribute` have given these names."""
    templates = (each for registry in typing_registries() for each in registry.attributes)
    named = (each for each in templates if vars(each).get("_attr") in names)
    return [parts[0] for each in named if (parts := overload_parts(each))]


def fixed_bodies(value: Any) -> list[FunctionType]:
    """The function under `@cfunc`, or the methods of a `@jitclass` or of one of its instances."""
    if "CFunc" in (names := class_names(type(value))):
        return [value._pyfunc]
    if "JitClassType" in names:
        kind = value.class_type
    elif type(value).__module__ == "numba.experimental.jitclass.boxing":
        kind = value._numba_type_
    else:
        return []
    accessors = [each for pair in kind.jit_props.values() for each in pair.values()]
    methods = *kind.jit_methods.values(), *kind.jit_static_methods.values(), *accessors
    return [method.py_func for method in methods]


def jitable_like(original: FunctionType, function: FunctionType) -> FunctionType | None:
    """`function`, under `@register_jitable` as `original` is. None if that has other overloads."""
    for body, template in overloads_of(original):
        if not body.__code__.co_qualname.startswith("register_jitable."):
            return None
        inline = "always" if template._inline.is_always_inline else "never"
        body.__globals__["register_jitable"](inline=inline, **template._jit_options)(function)
    return function


def random_state_keeper() -> Callable[[], None]:
    """A function that puts back the present state of this thread's generators in `@njit` code."""
    from numba import _helperlib as helpers

    places = helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr()
    states = [helpers.rnd_get_state(place) for place in places]

    def put_back() -> None:
        for place, state in zip(places, states, strict=True):
            if helpers.rnd_get_state(place) != state:
                helpers.rnd_set_state(place, state)

    return put_back


def _pipeline(kind: type, typing: Any, target: Any, library: Any, *rest: Any) -> Any:
    """A compiler whose code keeps to its own copies of the helpers that it calls.

    Numba names a helper by a counter, and links each name to the first code that defined it. Code
    that two processes stored would otherwise call each other's helpers.
    """
    from llvmlite.binding import Linkage

    library = target.codegen().create_library("nbtune")
    library.enable_object_caching()
    optimize, owner = type(library)._optimize_final_module, weakref.proxy(library)

    def optimize_and_hide() -> None:
        optimize(owner)
        if not _resolves_late(owner):
            for function in owner._final_module.functions:
                if not function.is_declaration and function.linkage == Linkage.linkonce_odr:
                    function.linkage = Linkage.internal

    library._optimize_final_module = optimize_and_hide
    return kind(typing, target, library, *rest)


def _unoptimized(kind: type, typing: Any, target: Any, library: Any, *rest: Any) -> Any:
    """A compiler whose callers get its code as it was generated.

    Numba optimises a helper by itself, for loops of any length, which its caller cannot undo.
    """
    from llvmlite.binding import Linkage

    library = target.codegen().create_library("nbtune")
    owner: Any = weakref.proxy(library)

    def share() -> None:
        owner._shared_module = owner._final_module.clone()
        for function in owner._shared_module.functions:
            if not function.is_declaration and function.linkage == Linkage.external:
                function.linkage = Linkage.linkonce_odr

    library._optimize_final_module = share
    return kind(typing, target, library, *rest)


def _resolves_late(library: Any) -> bool:
    """Whether functions call each other through addresses, as mutually recursive ones do."""
    variables = library._final_module.global_variables
    return any(each.name.startswith(".numba.unresolved$") for each in variables)


def compile_or_rebuild(dispatcher: Dispatcher, signature: Any, state: Any) -> CompileResult:
    """Give `dispatcher` its first code: what `pickle_result` saved, or else new code."""
    from llvmlite.binding import address_of_symbol, parse_bitcode
    from numba.core import caching, compiler
    from numba.core.runtime import rtsys

    def rebuild(signature: Any, context: Any) -> CompileResult:
        outline = parse_bitcode(state[0][2][1])
        rtsys.initialize(context)
        if not all(address_of_symbol(symbol.name) for symbol in _needs(outline)):
            context.refresh()  # 0.2 s of imports, of which some define symbols.
        return compiler.CompileResult._rebuild(context, *state)

    if state:
        dispatcher._cache.load_overload = rebuild
    dispatcher.compile(signature)
    dispatcher._cache = caching.NullCache()
    return next(iter(dispatcher.overloads.values()))


def _needs(module: Any) -> list[Any]:
    """The functions and variables that an LLVM module must be linked to."""
    symbols = (*module.functions, *module.global_variables)
    return [each for each in symbols if each.is_declaration and not each.name.startswith("llvm.")]


def holds_addresses(result: CompileResult) -> bool:
    """Whether the code is good only in the process that compiled it."""
    return bool(
        result.lifted or result.library.has_dynamic_globals or _resolves_late(result.library)
    )


def pickle_result(result: CompileResult, *extras: object) -> bytes:
    """A pickle of (the state that `compile_or_rebuild` takes, *extras)."""
    from llvmlite import binding, ir
    from numba.core import serialize

    (name, kind, (machine_code, _)), *rest = result._reduce()
    module, outline = result.library._final_module, ir.Module()
    # Numba keeps all the bitcode, to inline it into callers. There are none, so the names of what
    # it defines and needs will do, which halves the file and is much quicker to load.
    plain = ir.FunctionType(ir.VoidType(), [])
    for function in module.functions:
        if not function.is_declaration and function.linkage == binding.Linkage.external:
            ir.IRBuilder(ir.Function(outline, plain, function.name).append_basic_block()).ret_void()
    for symbol in _needs(module):
        ir.Function(outline, plain, symbol.name)
    library = name, kind, (machine_code, binding.parse_assembly(str(outline)).as_bitcode())
    return serialize.dumps(((library, *rest), *extras))


def copies_a_class(pickled: bytes) -> bool:
    """Whether Numba's pickle, or one inside its code, holds a class's body in place of its name."""
    return b"_make_skeleton_" in pickled


def class_names(kind: type) -> frozenset[str]:
    """The names of the classes of Numba and llvmlite that `kind` is or derives from."""
    return _names_of(kind.__mro__)


@functools.lru_cache(maxsize=512)
def _names_of(bases: tuple[type, ...]) -> frozenset[str]:
    packages = ("numba", "llvmlite")
    return frozenset(b.__name__ for b in bases if str(b.__module__).startswith(packages))


def typed_locals(dispatcher: Dispatcher) -> dict[str, Any]:
    """The variables whose types were declared, which numba-cuda does not allow."""
    names = class_names(type(dispatcher))
    has_none = not names or not names.isdisjoint(("CUDADispatcher", "FakeCUDAKernel"))
    return {} if has_none else dispatcher.locals


def declared_options(dispatcher: Dispatcher) -> dict[str, Any]:
    """What was given to a `jit` decorator: its options, the types of locals, and signatures."""
    names = class_names(type(dispatcher))
    if "FakeCUDAKernel" in names:
        return {}
    options = {**dispatcher.targetoptions, **typed_locals(dispatcher)}
    if "UFuncDispatcher" not in names and (
        not dispatcher._can_compile or _PENDING in vars(dispatcher)
    ):
        options["signatures"] = tuple(map(str, declared_signatures(dispatcher)))
    return options


def intrinsic_body(value: object) -> FunctionType | None:
    """The function under `@intrinsic`, if `value` is one."""
    return value._defn if "_Intrinsic" in class_names(type(value)) else None  # type: ignore[attr-defined]


def stencil_parts(stencil: Any) -> tuple[FunctionType, str, dict[str, Any]]:
    """A stencil's function, its mode and its options."""
    return stencil.kernel_ir.func_id.func, stencil.mode, stencil.options


def overload_parts(template: Any) -> tuple[FunctionType, str | None] | None:
    """The function under `@overload` or its like, and the attribute that it defines, if any."""
    for base in template.__mro__:
        if base.__name__ == "_OverloadFunctionTemplate":
            return template._overload_func, None
        if base.__name__ == "_OverloadAttributeTemplate":
            return template._overload_func, template._attr
    return None


class Built(enum.Enum):
    """In place of a count of compilations."""

    UNTOLD = enum.auto()  # Its code may date from any time, or from another process.


class Definition(NamedTuple):
    """What one of Numba's own objects brings to a compilation."""

    settings: object
    jitted: FunctionType | None = None  # A function that is compiled, and never run.
    built: int | Built | None = None  # How many results of earlier compilations it keeps.
    loops: tuple[str, ...] = ()  # A ufunc's, of which Numba takes the first that fits.


def definition(value: Any) -> Definition | None:
    """What decides the code that Numba makes of `value`. None where that is not known."""
    names = class_names(type(value))
    settings: object
    if "_DispatcherBase" in names:
        settings = type(value), declared_options(value), value._compiler.pipeline_class
        return Definition(settings, value.py_func, _built(value, value._cache))
    if "DUFunc" in names:
        inner = value._dispatcher
        settings = declared_options(inner), value.identity, value.reorderable, value._frozen
        return Definition(settings, inner.py_func, _built(inner, inner.cache), tuple(value.types))
    if "StencilFunc" in names:  # It took the values of its globals when it was defined.
        function, *options = stencil_parts(value)
        return Definition(options, function, Built.UNTOLD)
    if "_Intrinsic" in names:
        return Definition((type(value), value._defn))
    if "BaseFunction" in names:
        return Definition((type(value), value.templates))
    if names & {"ClassType", "ClassInstanceType", "DeferredType"}:  # Named by their addresses.
        return None
    if "Type" in names and type(value).__module__.startswith("numba"):
        return Definition((type(value), value.name, value.key))
    if "Signature" in names:
        return Definition((value.return_type, value.args, value.recvr))
    if "AbstractOptionValue" in names or "InlineOptions" in names:
        return Definition((type(value), object.__getstate__(value)))
    if names & {"Type", "Constant"} and type(value).__module__.startswith("llvmlite"):
        return None if "IdentifiedStructType" in names else Definition(str(value))
    return None


def _built(dispatcher: Any, cache: object) -> int | Built:
    return len(dispatcher.overloads) if type(cache).__name__ == "NullCache" else Built.UNTOLD


# What Numba writes into templates and types as it compiles.
MEMOS = frozenset(
    {"_impl_cache", "_compiled_overloads", "_inline_overloads", "_overload_cache", "_code"}
)


def templates_of(value: Any) -> Sequence[type]:
    """The templates of the Numba type of a function. Other values have none."""
    return value.templates if "BaseFunction" in class_names(type(value)) else ()


def template_builds(template: Any) -> int | None:
    """How many implementations an `@overload` or `@intrinsic` keeps. None for other classes."""
    if class_names(template).isdisjoint(("_OverloadFunctionTemplate", "_IntrinsicTemplate")):
        return None
    declined = tuple, (None, None)
    return sum((type(found), found) != declined for found in template._impl_cache.values())


def load_plugins() -> None:
    """Let installed packages register their extensions, as Numba does before it compiles."""
    from numba.core import entrypoints

    entrypoints.init_all()


def _loaded(name: str) -> ModuleType | None:
    """A module that is in use, once whichever thread is importing it has finished."""
    return sys.modules.get(name) and importlib.import_module(name)


def typing_registries() -> list[Any]:
    """The registries that `@overload` and its like add to."""
    modules = ("numba.core.typing.templates", "numba.cuda.typing.templates")
    return [module.builtin_registry for module in map(_loaded, modules) if module]


def registries(dispatcher: Dispatcher) -> list[Any]:
    """Every registry of typing and lowering, in an order that is the same in every process."""
    modules = {k: v for k, v in sys.modules.copy().items() if v and k.startswith("numba.")}
    found = typing_registries()
    for name in sorted(modules):
        for attribute in ("builtin_registry", "registry"):
            if type(each := vars(modules[name]).get(attribute)).__name__ == "Registry":
                found.append(each)
    found += [*dispatcher.typingctx._registries, *dispatcher.targetctx._registries]
    return list(dict.fromkeys(found))


class Registration(NamedTuple):
    """One thing that Numba has been taught."""

    table: str
    about: tuple[object, ...]  # The functions, classes and types that it applies to.
    content: object


def tables(registry: Any) -> list[tuple[str, list[Any]]]:
    """A registry's lists, which only grow, each with a name for `registration`."""
    if type(registry).__module__.endswith(".templates"):
        return [
            ("template", registry.functions),
            ("template", registry.attributes),
            ("global", registry.globals),
        ]
    names = ("functions", "getattrs", "setattrs", "casts", "constants")
    return [(name, getattr(registry, name)) for name in names]


def registration(table: str, item: Any) -> Registration | None:
    """One item of a table. None if Numba derived it, as it compiled, from another."""
    if table == "template":
        return Registration(table, (getattr(item, "key", None),), item)  # Some have no key.
    if table == "global":
        return Registration(table, item[:1], item[1])
    lowering, *target, types = item
    if target and target[0] is lowering:  # By an intrinsic.
        return None
    if type(lowering) is FunctionType and str(lowering.__module__).endswith("typing.templates"):
        return None  # By `@overload_method`.
    return Registration(table, (*target, *types), lowering)


def class_registrations() -> Iterator[tuple[str, object, object]]:
    """Types of values, data models, boxing and rewrites: the table, the class if any, the entry."""
    for package in ("numba.core", "numba.cuda"):
        mappings: dict[str, Any] = {}
        if module := _loaded(f"{package}.typing.typeof"):
            mappings["typeof"] = module.typeof_impl.registry
        if module := _loaded(f"{package}.typing.asnumbatype"):
            mappings["as type"] = module.as_numba_type.lookup
            yield from (("as type", None, f) for f in module.as_numba_type.functions)
        if module := _loaded(f"{package}.datamodel.registry"):
            mappings["model"] = module.default_manager._handlers
        if package == "numba.cuda" and (module := _loaded("numba.cuda.models")):
            mappings["device model"] = module.cuda_data_manager._handlers
        core = "numba.core" if package == "numba.core" else "numba.cuda.core"
        if module := _loaded(f"{core}.pythonapi"):
            mappings["box"], mappings["unbox"] = (
                module._boxers.functions,
                module._unboxers.functions,
            )
            mappings["reflect"] = module._reflectors.functions
        if module := _loaded(f"{core}.rewrites.registry"):
            for stage, rewrites in [*module.rewrite_registry.rewrites.items()]:
                yield from ((stage, None, rewrite) for rewrite in rewrites)
        for table, mapping in mappings.items():
            yield from ((table, key, each) for key, each in [*mapping.items()])


def switches() -> list[tuple[str, str]]:
    """Numba's settings that could change code. One that is not known to be harmless counts."""
    from numba.core import config

    harmless = ("NUM_THREADS", "CACHE", "THREADING", "WARN", "DUMP", "COLOR", "TRACE", "HIGHLIGHT")
    return [
        (name, repr(value))
        for name, value in sorted(vars(config).items())
        if name.isupper()
        and not any(word in name for word in harmless)
        and ("CUDA" not in name or (name == "CUDA_ENABLE_NRT" and value))
    ]


def compiler_lock() -> Any:
    """The reentrant lock that Numba holds as it compiles. None until Numba is imported."""
    module = sys.modules.get("numba.core.compiler_lock")
    if module is None or module.__spec__._initializing:  # type: ignore[union-attr]
        return None
    return module.global_compiler_lock._lock


def is_compiling() -> bool:
    """Whether this thread holds that lock."""
    return compiler_lock()._is_owned()
