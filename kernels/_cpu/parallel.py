"""`parallel_for`: from inside a compiled kernel, run a function on a team's threads."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, compiler, errors, types
from numba.extending import intrinsic

from .atomics import TASK, WORD
from .numba_types import PointerType
from .pointers import Pointer
from .pool import dispatch
from .values import emitting


def _compile_task(context: Any, function: Any, kinds: tuple[Any, ...]) -> Any:
    """Compile the task into the kernel's own library, so that LLVM optimises it once, not twice."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.nrt = True
    flags.error_model = "numpy"
    library = context.active_code_library
    return compiler.compile_extra(
        context.typing_context, context, function, kinds, types.none, flags, {}, library=library
    )


def _entry_point(context: Any, module: ir.Module, task: Any, job_type: ir.Type) -> ir.Function:
    """A C function that unpacks a job, (failed, arguments), and runs one of its tasks."""
    entry = ir.Function(module, TASK, module.get_unique_name("task_entry"))
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    index, thread, address = entry.args
    job = builder.inttoptr(address, job_type.as_pointer())
    arguments = cgutils.unpack_tuple(builder, builder.load(cgutils.gep(builder, job, 0, 1)))
    status, _ = context.call_internal_no_propagate(
        builder, task.fndesc, task.signature, [index, thread, *arguments]
    )
    with builder.if_then(status.is_error, likely=False):
        builder.store(WORD(1), cgutils.gep(builder, job, 0, 0))
    builder.ret_void()
    return entry


@intrinsic
def parallel_for(typing_context: Any, team: Any, count: Any, task: Any, arguments: Any) -> Any:
    """Call `task(index, thread, *arguments)` for each index below `count`, and wait for them all.

    `task` is an inner function of the kernel, or an `@njit` function. It returns nothing, and may
    capture constants only: pass everything else in the tuple `arguments`. `thread` is below
    `min(len(team), count)`, and no two tasks of one call run at once with the same `thread`, so it
    can index scratch memory. Each thread starts on its own contiguous share of the indices and
    then takes from the others. If the team is busy, the caller runs every task itself.
    """
    if not isinstance(task, types.Dispatcher) or not isinstance(arguments, types.BaseTuple):
        raise errors.TypingError("parallel_for takes a team, a count, a function and a tuple")

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kinds = (types.int64, types.int64, *arguments)
        compiled = _compile_task(context, task.dispatcher.py_func, kinds)
        job_type = ir.LiteralStructType([WORD, values[3].type])
        job = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [WORD(0), values[3]])
        )
        entry = _entry_point(context, builder.module, compiled, job_type)

        rows = context.make_array(team)(context, builder, values[0])
        with emitting(builder):
            state = Pointer(rows.data, "int64")
        words = [builder.extract_value(rows.shape, 0), values[1]]
        words += [builder.ptrtoint(place, WORD) for place in (entry, job)]
        callee = types.Dispatcher(dispatch)
        kinds = (PointerType(state.dtype), *[types.int64] * len(words))
        call = callee.get_call_type(typing_context, kinds, {})
        context.get_function(callee, call)(builder, [state.ir, *words])

        failed = builder.load(cgutils.gep(builder, job, 0, 0))
        with builder.if_then(cgutils.is_not_null(builder, failed), likely=False):
            message = f"{task.dispatcher.py_func.__qualname__} raised an exception in parallel_for"
            context.call_conv.return_user_exc(builder, RuntimeError, (message,))
        return context.get_dummy_value()

    return types.none(team, types.int64, task, arguments), lower
