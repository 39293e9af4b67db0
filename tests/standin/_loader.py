"""Called by the driver to turn an image into programs and variables."""

from __future__ import annotations

import atexit
import ctypes
import functools
import re
import traceback
from ctypes import POINTER, c_int, c_void_p

from . import _cubin, _images
from ._native import Constant, Program, Span, driver
from .ptx.machine import INSTRUCTION, OPERANDS, Kernel, Space, Step
from .ptx.parser import Declaration, Module, Unsupported, bits, literal, parse
from .ptx.translator import translate

_INVALID_PTX, _NOT_SUPPORTED = 218, 801
_programs: list[Program] = []  # the driver keeps pointers into these
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_programs))  # and may run queued work at exit


def install() -> None:
    c_void_p.in_dll(driver(), "standin_loader").value = ctypes.cast(_on_load, c_void_p).value
    atexit.register(driver().standin_run_everything)  # While the programs are still there.


@ctypes.CFUNCTYPE(None, c_void_p, c_void_p, POINTER(c_int))
def _on_load(library: int, address: int, result) -> None:
    try:
        result[0] = _load(library, _cubin.image_at(address))
    except KeyboardInterrupt:
        pass  # the driver loads again, then raises the signal anew
    except Exception as error:
        what = str(error) if isinstance(error, Unsupported) else traceback.format_exc()
        driver().standin_report_gap(what.encode())
        result[0] = _NOT_SUPPORTED


def _load(library: int, image: bytes) -> int:
    if not image.startswith(b"\x7fELF"):
        if b".target" not in image:
            raise Unsupported("loading an image that is neither a cubin nor PTX")
        from cuda.core import Device

        try:
            image = _images.link_ptx(image, f"sm_{Device().arch}")
        except Exception:
            traceback.print_exc()
            return _INVALID_PTX

    modules = [parse(text) for text in _images.ptx_behind(image)]
    variables = _Variables(library, modules)
    for module in modules:
        for function in module.functions.values():
            if function.is_kernel:
                kernel = translate(function, module, modules, variables.address_of)
                _programs.append(program := _program(kernel, _cubin.resources(image, kernel.name)))
                driver().standin_add_kernel(library, program)
    return 0


class _Variables:
    """The global and constant variables of linked modules, allocated and initialised."""

    def __init__(self, library: int, modules: list[Module]) -> None:
        self.modules = modules
        self.addresses: dict[tuple[int, str], int] = {}
        defined = [
            (module, each)
            for module in modules
            for each in module.variables.values()
            if each.space in ("global", "const") and not each.extern
        ]
        for module, each in defined:
            address = driver().standin_allocate_variable(each.bytes)
            driver().standin_add_variable(library, each.name.encode(), address, each.bytes)
            self.addresses[id(module), each.name] = address
        for module, each in defined:
            data = self.initial_bytes(module, each).ljust(each.bytes, b"\0")
            driver().standin_fill_variable(self.address_of(module, each.name), data, each.bytes)

    def address_of(self, module: Module, name: str) -> int:
        for each in (module, *self.modules):
            if (id(each), name) in self.addresses:
                return self.addresses[id(each), name]
        raise Unsupported(f"the address of {name}")

    def initial_bytes(self, module: Module, variable: Declaration) -> bytes:
        size = bits(variable.type) // 8
        values = (self.value(module, each, variable.type) for each in variable.initial)
        return b"".join((value % 256**size).to_bytes(size, "little") for value in values)

    def value(self, module: Module, text: str, type: str) -> int:
        if byte := re.fullmatch(r"0x(FF0*)\((.*)\)", text, re.IGNORECASE):
            return self.value(module, byte[2], "u64") >> 4 * (len(byte[1]) - 2)
        if pointer := re.fullmatch(r"(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?", text):
            return self.address_of(module, pointer[1]) + int(pointer[2] or 0)
        return literal(text, type)


def _array(type: type, items: list) -> ctypes.Array:
    return (type * len(items))(*items)


def _program(kernel: Kernel, resources: dict[str, int]) -> Program:
    # The guard of an unguarded step is this constant.
    always = kernel.register_bytes
    constants = [(each.slot, max(each.bits // 8, 4), each.value) for each in kernel.constants]
    constants.append((always, 4, 0xFFFFFFFF))
    shared_widths = [
        step.element_bytes * step.elements
        for step in kernel.steps
        if step.element_bytes and step.space in (Space.SHARED, Space.GENERIC)
    ]
    return Program(
        name=kernel.name.encode(),
        code=b"".join(_encoded(step, always) for step in kernel.steps),
        text="\0".join(step.text for step in kernel.steps).encode(),
        constants=_array(Constant, constants),
        constant_count=len(constants),
        parameters=_array(Span, kernel.parameters),
        parameter_count=len(kernel.parameters),
        shared=_array(Span, kernel.shared),
        shared_count=len(kernel.shared),
        local=_array(Span, kernel.local),
        local_count=len(kernel.local),
        register_bytes=always + 128,
        dynamic_shared_start=kernel.dynamic_shared_start,
        narrowest_shared_access=min([16, *shared_widths]),
        max_threads=kernel.max_threads,
        required_block=kernel.required_block,
        **resources,
    )


@functools.cache
def _handler(name: str) -> int | None:
    function = getattr(driver(), f"op_{name}", None)
    return function and ctypes.cast(function, c_void_p).value


@functools.cache
def _opcode(name: str) -> int:
    number = driver().standin_opcode(name.encode()) if name else 0
    if name and not number:
        raise Unsupported("so many distinct opcodes in one process")
    return number


def _encoded(step: Step, always: int) -> bytes:
    if not (handler := _handler(step.handler)):
        raise Unsupported(f"the operation {step.handler}, in PTX `{step.text}`")
    slots = [each.slot for each in step.operands]
    return INSTRUCTION.pack(
        *(handler, step.offset, step.guard.slot if step.guard else always),
        *(0xFFFFFFFF * step.negated, step.mode, _opcode(step.opcode), step.flow, step.space),
        *(step.element_bytes, step.elements, step.signed, step.volatile),
        *slots,
        *[0] * (OPERANDS - len(slots)),
    )
