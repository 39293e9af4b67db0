"""What kernels did: instructions, memory traffic and launches."""

from __future__ import annotations

import ctypes
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_char_p, c_size_t, c_uint32, c_uint64
from dataclasses import dataclass, field

from ._native import Program, driver, fields

_MAX_OPCODES = 4096
_MOVES = {"ld", "ldu", "st", "mov", "selp"}


class _Global(Structure):
    _fields_ = (
        *fields(c_uint64, "requests values bytes sectors sector_bytes_used"),
        ("by_width", c_uint64 * 6),
    )


class _Shared(Structure):
    _fields_ = fields(c_uint64, "requests bytes wavefronts conflicts")


class _Allocation(Structure):
    _fields_ = fields(c_uint64, "base size read written updated")


class _Logged(Structure):
    _fields_ = (
        ("name", c_char_p),
        *fields(c_uint64, "stream bytes"),
        *fields(c_uint32, "is_transfer device"),
        *fields(c_uint32 * 3, "grid block"),
        ("shared", c_uint32),
        ("program", POINTER(Program)),
        ("parameters", c_uint64),
    )

    def parameter_values(self) -> list[bytes]:
        spans = self.program[0].parameters[: self.program[0].parameter_count]
        return [ctypes.string_at(self.parameters + each.start, each.size) for each in spans]


class _Totals(Structure):
    _fields_ = (
        ("global_", _Global * 3),
        ("shared", _Shared * 3),
        ("local", c_uint64 * 3),
        ("allocations", POINTER(_Allocation)),
        *fields(c_size_t, "allocation_count allocation_capacity"),
        ("log", POINTER(_Logged)),
        *fields(c_size_t, "log_count log_capacity"),
        ("calls", POINTER(c_char_p)),
        *fields(c_size_t, "call_count call_capacity"),
    )


@dataclass(frozen=True)
class Launch:
    """`stream` is the handle as a number, and 0 for the legacy default stream."""

    kernel: str
    stream: int
    device: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared: int
    parameters: list[bytes]


@dataclass(frozen=True)
class Transfer:
    kind: str  # "memcpy" or "memset"
    stream: int
    device: int
    bytes: int


@dataclass(frozen=True)
class GlobalTraffic:
    """A request is one instruction of one warp, and touches each of its sectors once."""

    requests: int = 0
    values: int = 0  # elements of the instruction's type; cp.async moves 4-byte values
    bytes: int = 0
    sectors: int = 0
    sector_bytes_used: int = 0
    by_width: dict[int, int] = field(default_factory=dict)  # thread accesses by size in bytes

    @property
    def sector_efficiency(self) -> float:
        """The share of the touched sectors' bytes that was asked for."""
        return self.sector_bytes_used / (32 * self.sectors) if self.sectors else 1.0


@dataclass(frozen=True)
class SharedTraffic:
    """`conflicts` are the wavefronts beyond those that the requests' widths need."""

    requests: int = 0
    bytes: int = 0
    wavefronts: int = 0
    conflicts: int = 0


class Counters:
    """Filled in when the `with` block ends. Instructions are PTX, counted per thread."""

    driver_calls: list[str]  # in order, without suffixes such as "_v2"
    launch_log: list[Launch]
    transfers: list[Transfer]
    opcodes: Counter[str]  # by whole opcode, such as "ld.global.v4.f32"
    global_loads: GlobalTraffic
    global_stores: GlobalTraffic
    global_atomics: GlobalTraffic
    shared_loads: SharedTraffic
    shared_stores: SharedTraffic
    shared_atomics: SharedTraffic
    local_accesses: int

    @property
    def launches(self) -> int:
        return len(self.launch_log)

    @property
    def instructions(self) -> int:
        return self.opcodes.total()

    @property
    def classes(self) -> Counter[str]:
        """Instructions by the first part of their opcode, such as "fma"."""
        classes: Counter[str] = Counter()
        for opcode, count in self.opcodes.items():
            classes[opcode.partition(".")[0]] += count
        return classes

    @property
    def float64_instructions(self) -> int:
        """Those that compute with, compare or convert float64, and do not just move it."""
        return sum(
            count
            for opcode, count in self.opcodes.items()
            if ".f64" in opcode and opcode.partition(".")[0] not in _MOVES
        )

    @property
    def shared_requests(self) -> int:
        return sum(e.requests for e in (self.shared_loads, self.shared_stores, self.shared_atomics))

    @property
    def bank_conflicts(self) -> int:
        traffic = self.shared_loads, self.shared_stores, self.shared_atomics
        return sum(each.conflicts for each in traffic)

    def bytes_read(self, array) -> int:
        """Bytes that kernels loaded from the allocation that holds a device array or address."""
        return sum(each.read for each in self._holding(array))

    def bytes_written(self, array) -> int:
        """Bytes that kernels stored to that allocation, atomics included."""
        return sum(each.written + each.updated for each in self._holding(array))

    def _holding(self, array) -> list[_Allocation]:
        address = array if isinstance(array, int) else array.__cuda_array_interface__["data"][0]
        return [each for each in self._allocations if 0 <= address - each.base < each.size]

    def _collect(self) -> None:
        totals = _Totals.in_dll(driver(), "standin_counters")
        names = (c_char_p * _MAX_OPCODES).in_dll(driver(), "standin_opcodes")
        executed = (c_uint64 * _MAX_OPCODES).in_dll(driver(), "standin_executed")
        self.opcodes = Counter({names[i].decode(): n for i, n in enumerate(executed) if i and n})
        self.global_loads, self.global_stores, self.global_atomics = (
            GlobalTraffic(
                *(each.requests, each.values, each.bytes, each.sectors, each.sector_bytes_used),
                {1 << i: count for i, count in enumerate(each.by_width) if count},
            )
            for each in totals.global_
        )
        self.shared_loads, self.shared_stores, self.shared_atomics = (
            SharedTraffic(each.requests, each.bytes, each.wavefronts, each.conflicts)
            for each in totals.shared
        )
        self.local_accesses = sum(totals.local)
        self._allocations = [
            _Allocation.from_buffer_copy(totals.allocations[i])
            for i in range(totals.allocation_count)
        ]
        calls = totals.calls[: totals.call_count]
        self.driver_calls = [re.sub(r"_v\d$", "", each.decode()) for each in calls]
        self.launch_log, self.transfers = [], []
        for each in (totals.log[i] for i in range(totals.log_count)):
            where = each.name.decode(), 0 if each.stream == 1 else each.stream, each.device
            if each.is_transfer:
                self.transfers.append(Transfer(*where, each.bytes))
            else:
                shape = (*each.grid,), (*each.block,), each.shared
                self.launch_log.append(Launch(*where, *shape, each.parameter_values()))


@contextmanager
def counters() -> Iterator[Counters]:
    """Count what all threads of this process submit inside the block, whose end runs it."""
    if driver().standin_count(True):
        raise RuntimeError("counters() cannot be nested")
    result = Counters()
    try:
        yield result
    finally:
        driver().standin_count(False)
        driver().standin_run_everything()
        result._collect()


def launch_count() -> int:
    """Kernels launched by this process so far."""
    return ctypes.c_uint64.in_dll(driver(), "standin_launches").value
