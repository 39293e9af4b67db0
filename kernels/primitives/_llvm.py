"""What the primitives share: declaring an intrinsic, inline PTX, and typing rules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core.errors import TypingError
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import lower_builtin
from numba.cuda.typing.templates import AbstractTemplate, infer_global

Type = Any  # a Numba type
Value = Any  # an LLVM value
Context = Any
Builder = Any
# What an intrinsic returns: its signature, and codegen(context, builder, signature, args).
Typed = tuple[Any, Callable[..., Value]]

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()

_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}


def ptx(
    builder: Builder,
    text: str,
    results: Sequence[ir.Type] = (),
    operands: Sequence[Value] = (),
    *,
    volatile: bool = False,
    memory: bool = False,
) -> list[Value]:
    """Emits inline PTX, where ``$0``, ``$1``... are the results and then the operands."""
    constraints = ["=" + _CONSTRAINTS[kind] for kind in results]
    constraints += [_CONSTRAINTS[operand.type] for operand in operands]
    constraints += ["~{memory}"] * memory
    returned = ir.LiteralStructType(results) if len(results) > 1 else (*results, VOID)[0]
    signature = ir.FunctionType(returned, [operand.type for operand in operands])
    call = builder.asm(signature, text, ",".join(constraints), operands, volatile or memory)
    if len(results) > 1:
        return [builder.extract_value(call, i) for i in range(len(results))]
    return [call] * len(results)


@contextmanager
def from_ampere(builder: Builder) -> Iterator[Any]:
    """``builder.if_else`` on "compiling for sm_80 or later". NVVM keeps one branch."""
    module, name = builder.module, "arch_query"
    query = module.globals.get(name)
    if query is None:
        text = cgutils.make_bytearray(b"__CUDA_ARCH\0")
        query = cgutils.add_global_variable(module, text.type, name, 4)
        query.initializer, query.global_constant, query.linkage = text, True, "internal"
    signature = ir.FunctionType(I32, [I8.as_pointer()])
    reflect = cgutils.get_or_insert_function(module, signature, "__nvvm_reflect")
    arch = builder.call(reflect, [builder.addrspacecast(query, I8.as_pointer())])
    with builder.if_else(builder.icmp_unsigned(">=", arch, I32(800))) as branches:
        yield branches


def constant(value: Type, what: str) -> Any:
    """The value of an argument that must be known when compiling."""
    if not isinstance(value, types.Literal):
        raise TypingError(f"{what} must be a literal or a config value, not a run-time {value}")
    return value.literal_value


def optional(value: Type | None) -> Type:
    """The type of an argument that defaults to None."""
    return types.none if value is None else value


def define_operator(
    operator: Callable[..., Any], typer: Callable[..., Any], *operands: type
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers the decorated codegen for `operator`; `typer` gives a signature or None.

    Cheaper than ``@overload``, which compiles a function per signature, and tried before Numba's
    own rules because it names the CUDA target.
    """

    def generic(self: Any, args: Sequence[Type], kws: dict[str, Type]) -> Any:
        return typer(*args) if len(args) == len(operands) and not kws else None

    members = {"key": operator, "generic": generic, "metadata": {"target": "cuda"}}
    infer_global(operator, types.Function(type("Operator", (AbstractTemplate,), members)))
    return lower_builtin(operator, *operands)
