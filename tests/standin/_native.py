"""The driver library, and the structures of `native/standin.h` that Python fills in."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import POINTER, Structure, c_char_p, c_double, c_int64, c_uint32, c_uint64, c_void_p


def fields(type: type, names: str) -> list[tuple[str, type]]:
    return [(name, type) for name in names.split()]


class Options(Structure):
    _fields_ = (
        *fields(c_int64, "reverse races idle memory_bytes l2_bytes"),
        ("host_launch_us", c_double),
    )


class Span(Structure):
    _fields_ = fields(c_uint32, "start size")


class Constant(Structure):
    _fields_ = fields(c_uint64, "slot bytes value")


class Program(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("code", c_char_p),
        ("text", c_char_p),
        ("constants", POINTER(Constant)),
        *fields(POINTER(Span), "parameters shared local"),
        *fields(c_uint32, "constant_count parameter_count shared_count local_count"),
        *fields(c_uint32, "register_bytes dynamic_shared_start narrowest_shared_access"),
        ("max_threads", c_uint32),
        ("required_block", c_uint32 * 3),
        *fields(c_uint32, "arch registers static_shared_bytes stack_bytes constant_bytes"),
    )


@functools.cache
def driver() -> ctypes.CDLL:
    """Once this is loaded, every request in the process for `libcuda.so.1` gets it."""
    if "STANDIN_DRIVER" not in os.environ:
        raise RuntimeError("this process is not on the stand-in GPU: mark the test `standin`")
    library = ctypes.CDLL(os.environ["STANDIN_DRIVER"])
    library.standin_allocate_variable.argtypes = [c_uint64]
    library.standin_allocate_variable.restype = c_uint64
    library.standin_fill_variable.argtypes = [c_uint64, c_char_p, c_uint64]
    library.standin_add_variable.argtypes = [c_void_p, c_char_p, c_uint64, c_uint64]
    library.standin_add_kernel.argtypes = [c_void_p, POINTER(Program)]
    library.standin_refusal.restype = c_char_p
    library.standin_count.restype = ctypes.c_bool
    return library
