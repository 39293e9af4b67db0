"""The machine code of a warm call, generated with llvmlite: Python is too slow for it.

Everything here works on 64-bit words. A *step* is one launch: the words of `HEADER`, then a word
for each of the kernel's parameters. Its `CALLER` is the function that launches it, on a GPU or on
the CPU. A *program* is a list of steps with places for addresses; `binding.py` lays one out.
Each run fills in a copy on its own stack, so threads share nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from .. import _settings
from .._driver import driver_library
from .._gpu import DriverError, bindings, has_several_devices

CALLER, FUNCTION, COUNT, CONTEXT, SHAPE = range(5)  # SHAPE: the grid, the block, shared memory.
HEADER = SHAPE + 7
SETTINGS, OPERANDS, GUARDS, STEPS, LONGEST_STEP, BODY = range(6)  # The start of a program.

WORD, INT, BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)
Word: TypeAlias = ir.Value | int

# Where the C APIs of Python and NumPy keep an object's fields, in bytes.
_HEAD = object.__basicsize__
_TYPE, _ITEMS = _HEAD - 8, tuple.__basicsize__
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEAD, _HEAD + 56, 8)
_DTYPE_CODES = _HEAD + 8  # Its kind, byte order and type number.
_USAGE_FLAGS = 0x100 | 0x400 | 1 << 31  # Aligned, writable, and warns if written.

_LONGEST_SIGNATURE = 1 << 16  # words
_LONGEST_ITEM = 256  # words: an array has at most 64 axes.
_CUDA_ERROR_INVALID_CONTEXT = 201
_KERNEL_RAISED = -1

_forever: list[object] = []  # What machine code points at.


class _Function(ir.IRBuilder):
    """Builds a function from words to a word. Python's integers stand for constants."""

    def __init__(self, module: ir.Module, name: str, count: int) -> None:
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * count), name)
        super().__init__(function.append_basic_block())
        self.arguments = function.args

    def plus(self, start: Word, words: Word) -> ir.Value:
        return self.add(_word(start), self.mul(_word(words), WORD(8)))

    def read(self, start: Word, index: Word = 0, kind: ir.Type = WORD) -> ir.Value:
        return self.load(self.inttoptr(self.plus(start, index), kind.as_pointer()))

    def write(self, start: Word, index: Word, value: Word) -> None:
        self.store(_word(value), self.inttoptr(self.plus(start, index), WORD.as_pointer()))

    def field(self, owner: ir.Value, offset: Word, kind: ir.Type = WORD) -> ir.Value:
        return self.zext(self.read(self.add(owner, _word(offset)), 0, kind), WORD)

    def words(self, count: Word) -> ir.Value:
        """Room on the stack."""
        return self.ptrtoint(self.alloca(WORD, _word(count)), WORD)

    def test(self, a: Word, comparison: str, b: Word) -> ir.Value:
        return self.icmp_signed(comparison, _word(a), _word(b))

    def when(self, a: Word, comparison: str, b: Word) -> contextlib.AbstractContextManager[None]:
        return self.if_then(self.test(a, comparison, b))

    @contextlib.contextmanager
    def each(self, count: Word) -> Iterator[ir.Value]:
        before, (head, body, end) = self.block, (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        index = self.phi(WORD)
        index.add_incoming(WORD(0), before)
        self.cbranch(self.test(index, "<", count), body, end)
        self.position_at_end(body)
        yield index
        index.add_incoming(self.add(index, WORD(1)), self.block)
        self.branch(head)
        self.position_at_end(end)

    def run(self, function: Word, *arguments: Word, result: ir.Type = WORD) -> ir.Value:
        """Call the C function at an address."""
        values = [*map(_word, arguments)]
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.sext(self.call(self.inttoptr(_word(function), kind.as_pointer()), values), WORD)

    def python(self, name: str, *arguments: Word, result: ir.Type = WORD) -> ir.Value:
        """Call a function of Python's C API."""
        return self.run(_symbol(ctypes.pythonapi, name), *arguments, result=result)

    def give(self, constant: object) -> None:
        """Return a new reference to None, True or False."""
        self.python("Py_IncRef", id(constant))
        self.ret(WORD(id(constant)))


def _word(value: Word) -> ir.Value:
    return WORD(value) if isinstance(value, int) else value


def _symbol(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _kept(value: object) -> int:
    """The address of an object that will never be freed."""
    _forever.append(value)
    return id(value)


def _compile(module: ir.Module) -> Callable[[str], int]:
    """What gives the address of each of the module's functions."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=1)
    context = llvm.create_context()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module), context), machine)
    engine.finalize_object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, context)))  # Threads may outlive Python.
    return engine.get_function_address


def _builtin(name: str, function: int) -> Callable[[object], Any]:
    """What makes Python functions of `function(self, arguments, count)`, given their `self`."""
    label = ctypes.create_string_buffer(name.encode())
    definition = (ctypes.c_uint64 * 4)(ctypes.addressof(label), function, 0x80, 0)  # METH_FASTCALL
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((label, definition)))
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    make = kind(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda owner: make(definition, owner, None)


def _emit_signature(module: ir.Module) -> None:
    """`signature(*values)`. It holds the GIL and calls no Python, so one buffer serves all."""
    storage = (ctypes.c_uint64 * (1 + _LONGEST_SIGNATURE))()
    _kept(storage)
    length = ctypes.addressof(storage)
    buffer = length + 8

    code = _Function(module, "describe", 1)  # Appends one value, or returns 0.
    (value,), spare = code.arguments, code.words(1)

    def append(word: Word) -> None:
        code.write(buffer, used := code.read(length), word)
        code.write(length, 0, code.add(used, WORD(1)))

    with code.when(code.read(length), ">", _LONGEST_SIGNATURE - _LONGEST_ITEM):
        code.ret(WORD(0))
    append(kind := code.field(value, _TYPE))
    with code.when(kind, "==", id(np.ndarray)):
        append(code.field(code.field(value, _DTYPE), _DTYPE_CODES))
        append(code.and_(code.field(value, _FLAGS, INT), WORD(_USAGE_FLAGS)))
        append(rank := code.field(value, _RANK, INT))
        with code.each(rank) as axis:
            append(code.read(code.field(value, _SHAPE), axis))
            append(code.read(code.field(value, _STRIDES), axis))
        code.ret(WORD(1))
    with code.when(value, "==", id(None)):
        code.ret(WORD(1))
    with code.when(kind, "==", id(bool)):
        append(value)
        code.ret(WORD(1))
    with code.when(kind, "==", id(float)):
        append(code.field(value, _HEAD))
        code.ret(WORD(1))
    with code.when(kind, "==", id(int)):
        append(code.python("PyLong_AsLongLongAndOverflow", value, spare))
        code.ret(code.zext(code.test(code.field(spare, 0, INT), "==", 0), WORD))
    with code.when(kind, "==", id(tuple)):
        append(count := code.field(value, _HEAD))
        with code.each(count) as index:
            item = code.read(code.add(value, WORD(_ITEMS)), index)
            with code.when(code.call(code.function, [item]), "==", 0):
                code.ret(WORD(0))
        code.ret(WORD(1))
    with code.when(kind, "==", id(str)):
        with code.when(count := code.python("PyUnicode_GetLength", value), ">", _LONGEST_ITEM // 2):
            code.ret(WORD(0))
        append(count)
        with code.each(count) as index:
            append(code.python("PyUnicode_ReadChar", value, index, result=INT))
        code.ret(WORD(1))
    code.ret(code.python("PyType_IsSubtype", kind, id(np.generic), result=INT))

    describe, code = code.function, _Function(module, "signature", 3)
    _, values, count = code.arguments
    code.write(length, 0, 0)
    with code.each(count) as index:  # noqa: SIM117
        with code.when(code.call(describe, [code.read(values, index)]), "==", 0):
            code.give(None)
    code.ret(code.python("PyBytes_FromStringAndSize", buffer, code.plus(0, code.read(length))))


def _emit_settings(module: ir.Module) -> ir.Function:
    """A hash of `_settings.token()` and NBTUNE_DEVICE, in a fifth of the time of the token."""
    code, scope = _Function(module, "settings", 0), _settings.TOKEN_SCOPE
    is_shared = code.test(code.python("PyList_Size", _kept(scope["shared"])), ">", 0)
    getter = code.select(is_shared, WORD(_kept(scope["overrides"])), WORD(_kept(scope["own"])))
    with code.when(overrides := code.python("PyObject_CallNoArgs", getter), "==", 0):
        code.ret(WORD(0))  # Python was interrupted.
    result = code.python("PyObject_Hash", overrides)
    code.python("Py_DecRef", overrides)
    for name in _settings.DECIDING_VARIABLES:
        text = code.python("PyDict_GetItem", _kept(_settings.ENVIRONMENT), _kept(name))
        text = code.select(code.test(text, "==", 0), WORD(id(None)), text)
        result = code.add(code.mul(result, WORD(1_000_003)), code.python("PyObject_Hash", text))
    code.ret(code.or_(result, WORD(1)))
    return code.function


def _raise_failure(status: int) -> None:
    if status == _KERNEL_RAISED:
        raise RuntimeError("a compiled kernel raised an exception; the host may be out of memory")
    raise DriverError("cuLaunchKernel", bindings().CUresult(status).name)


def _finish(code: _Function, thread: ir.Value, status: ir.Value) -> None:
    """If a step failed: take the GIL back, and raise."""
    with code.when(status, "!=", 0):
        code.python("PyEval_RestoreThread", thread)
        number = code.python("PyLong_FromLongLong", status)
        code.python("PyObject_CallOneArg", _kept(_raise_failure), number)
        code.python("Py_DecRef", number)
        code.ret(WORD(0))


def _emit_launch(module: ir.Module) -> None:
    """`launch(step, stream)`, for a step that is complete."""
    code = _Function(module, "launch", 3)
    arguments = code.arguments[1]
    step = code.python("PyBytes_AsString", code.read(arguments, 0))
    stream = code.python("PyLong_AsUnsignedLongLongMask", code.read(arguments, 1))
    thread = code.python("PyEval_SaveThread")
    _finish(code, thread, code.run(code.read(step, CALLER), step, stream))
    code.python("PyEval_RestoreThread", thread)
    code.give(None)


def _emit_run(module: ir.Module, settings: ir.Function) -> None:
    """`run(stream, workspace, operands)`, whose `self` is a program. False if that is unfit."""
    code = _Function(module, "run", 3)
    owner, arguments, given = code.arguments
    with code.when(given, "!=", 3):
        code.give(False)
    with code.when(code.field(operands := code.read(arguments, 2), _TYPE), "!=", id(tuple)):
        code.give(False)
    count = code.add(code.field(operands, _HEAD), WORD(2))  # The three, as one list of values.
    program = code.python("PyBytes_AsString", owner)
    with code.when(state := code.call(settings, []), "==", 0):
        code.ret(WORD(0))
    for word, actual in ((SETTINGS, state), (OPERANDS, count)):
        with code.when(code.read(program, word), "!=", actual):
            code.give(False)

    values, step = code.words(count), code.words(code.read(program, LONGEST_STEP))
    with code.each(count) as index:
        items = code.add(operands, WORD(_ITEMS - 16))
        value = code.read(code.select(code.test(index, "<", 2), arguments, items), index)
        kind = code.field(value, _TYPE)
        code.write(values, index, 0)
        with code.if_else(code.test(kind, "==", id(np.ndarray))) as (array, other):
            with array:
                code.write(values, index, code.field(value, _DATA))
            with other, code.if_else(code.test(kind, "==", id(int))) as (address, scalar):
                with address:
                    code.write(values, index, code.python("PyLong_AsUnsignedLongLongMask", value))
                with scalar, code.when(value, "!=", id(None)):
                    is_scalar = code.python("PyType_IsSubtype", kind, id(np.generic), result=INT)
                    with code.when(is_scalar, "==", 0):
                        code.give(False)
                    code.write(values, index, code.field(value, _HEAD))

    place = code.words(1)
    code.write(place, 0, code.plus(program, BODY))

    def take() -> ir.Value:
        code.write(place, 0, code.plus(here := code.read(place), 1))
        return code.read(here)

    with code.each(code.read(program, GUARDS)):
        first, second, low, high, wanted = (take() for _ in range(5))
        gap = code.sub(code.read(values, second), code.read(values, first))
        inside = code.and_(code.test(low, "<=", gap), code.test(gap, "<=", high))
        with code.when(code.zext(inside, WORD), "!=", wanted):
            code.give(False)

    thread = code.python("PyEval_SaveThread")
    with code.each(code.read(program, STEPS)):
        with code.each(take()) as index:
            code.write(step, index, take())
        with code.each(take()):
            word, operand = take(), take()
            code.write(step, word, code.add(code.read(step, word), code.read(values, operand)))
        _finish(code, thread, code.run(code.read(step, CALLER), step, code.read(values, 0)))
    code.python("PyEval_RestoreThread", thread)
    code.give(True)


class Functions(NamedTuple):
    """The generated functions, as Python's."""

    signature: Callable[..., bytes | None]
    launch: Callable[[bytes, int], None]
    settings: Callable[[], int]
    runner_of: Callable[[bytes], Callable[..., bool]]


@functools.cache
def functions() -> Functions:
    module = ir.Module()
    _emit_signature(module)
    _emit_launch(module)
    _emit_run(module, _emit_settings(module))
    found = _compile(module)
    return Functions(
        _builtin("signature", found("signature"))(None),
        _builtin("launch", found("launch"))(None),
        ctypes.PYFUNCTYPE(ctypes.c_int64)(found("settings")),
        _builtin("launch", found("run")),
    )


@functools.cache
def _cuda_caller() -> int:
    """Launches a step in its own context, which with one GPU is current or else there is none."""
    code, driver = _Function(module := ir.Module(), "caller", 2), driver_library()
    step, stream = code.arguments
    pointers, spare = code.words(count := code.read(step, COUNT)), code.words(1)
    with code.each(count) as index:
        code.write(pointers, index, code.plus(code.plus(step, HEADER), index))

    def launch() -> ir.Value:
        shape = [code.read(step, SHAPE + index, INT) for index in range(7)]
        arguments = code.read(step, FUNCTION), *shape, stream, pointers, 0
        return code.run(_symbol(driver, "cuLaunchKernel"), *arguments, result=INT)

    if not has_several_devices():
        with code.when(status := launch(), "!=", _CUDA_ERROR_INVALID_CONTEXT):
            code.ret(status)
    push, pop = (_symbol(driver, f"cuCtx{verb}Current_v2") for verb in ("Push", "Pop"))
    with code.when(status := code.run(push, code.read(step, CONTEXT), result=INT), "!=", 0):
        code.ret(status)
    status = launch()
    code.run(pop, spare, result=INT)
    code.ret(status)
    return _compile(module)("caller")


_LLVM_TYPES = {"f": ir.FloatType(), "d": ir.DoubleType()}


@functools.cache
def _cpu_caller(formats: str) -> int:
    """Calls a function of Numba's whose parameters have these `struct` formats."""
    code = _Function(module := ir.Module(), "caller", 2)
    step = code.arguments[0]
    kinds = [_LLVM_TYPES.get(each) or ir.IntType(8 * struct.calcsize(each)) for each in formats]
    arguments = [code.read(step, HEADER + index, kind) for index, kind in enumerate(kinds)]
    result, exception = code.words(1), code.words(1)
    status = code.run(code.read(step, FUNCTION), result, exception, *arguments, result=INT)
    returned = code.or_(code.test(status, "==", 0), code.test(status, "==", -2))  # -2 is None.
    code.ret(code.select(returned, WORD(0), WORD(_KERNEL_RAISED)))
    return _compile(module)("caller")


def cuda_header(kernel: int, count: int, context: int) -> bytes:
    """The words of a step before its `SHAPE`."""
    return struct.pack("4Q", _cuda_caller(), kernel, count, context)


def cpu_header(function: int, formats: str) -> bytes:
    """The same for a function of Numba's, whose parameters have these `struct` formats."""
    return struct.pack("4Q", _cpu_caller(formats), function, len(formats), 0)
