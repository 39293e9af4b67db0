"""Every part of Numba's compiler that the library uses and `numba.extending` does not export.

numba-cuda's are in `primitives/_llvm.py`, so that the CPU's kernels run without it.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir
from numba import config
from numba.core import cgutils, codegen, compiler, types
from numba.core.base import BaseContext as TargetContext
from numba.core.imputils import lower_constant, lower_getattr_generic
from numba.core.registry import cpu_target
from numba.core.target_extension import target_override
from numba.core.typing import Signature
from numba.core.typing.context import BaseContext as TypingContext
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    fold_arguments,
    infer_getattr,
    infer_global,
)
from numba.np.numpy_support import as_dtype, from_dtype

__all__ = [
    "AbstractTemplate",
    "AttributeTemplate",
    "Signature",
    "TargetContext",
    "Typed",
    "TypingContext",
    "as_dtype",
    "cgutils",
    "cpu_target",
    "fold_arguments",
    "from_dtype",
    "infer_getattr",
    "infer_global",
    "lower_constant",
    "lower_getattr_generic",
    "target_override",
]

Typed = tuple[Signature, Callable[..., ir.Value]]  # what an intrinsic returns


def _cpu_features() -> frozenset[str]:
    # NUMBA_CPU_FEATURES and NUMBA_CPU_NAME=generic override the host, as they do in Numba.
    listed = config.CPU_FEATURES
    if listed is None:
        listed = codegen.get_host_cpu_features()
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


CPU_FEATURES = _cpu_features()  # of the processor that Numba compiles for, as LLVM names them


def compile_into_kernel(
    context: TargetContext, function: Callable[..., None], kinds: tuple[types.Type, ...]
) -> compiler.CompileResult:
    """Compile a function into the library of the kernel being lowered, to be optimised with it."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.nrt = True
    flags.error_model = "numpy"
    library = context.active_code_library
    return compiler.compile_extra(
        context.typing_context, context, function, kinds, types.none, flags, {}, library=library
    )


def raise_in_kernel(builder: ir.IRBuilder, kind: type[Exception], message: str) -> None:
    """Return from the CPU function being lowered, with an exception."""
    cpu_target.target_context.call_conv.return_user_exc(builder, kind, (message,))
