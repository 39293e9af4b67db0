"""Reads from a cubin what the launch limits depend on."""

from __future__ import annotations

import ctypes
import struct

_HEADER = struct.Struct("<8xB23xQQI2xHHHHH")
_SECTION = struct.Struct("<I20xQQ24x")
_SYMBOL = struct.Struct("<I20x")
_REGISTER_COUNT, _MIN_STACK_SIZE = 0x2F, 0x12
_SIZED_VALUE = 4


def image_at(address: int) -> bytes:
    """The driver is given an image with no length. PTX ends in a NUL, and a cubin in a table."""
    if ctypes.string_at(address, 4) != b"\x7fELF":
        return ctypes.string_at(address)
    header = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    _, segments_at, sections_at, _, segment_size, segments, section_size, sections, _ = header
    ends = segments_at + segments * segment_size, sections_at + sections * section_size
    return ctypes.string_at(address, max(ends))


def _string(table: bytes, at: int) -> str:
    return table[at : table.index(0, at)].decode()


def resources(cubin: bytes, kernel: str) -> dict[str, int]:
    abi, _, sections_at, flags, _, _, entry_size, count, names_index = _HEADER.unpack_from(cubin)
    table = [_SECTION.unpack_from(cubin, sections_at + i * entry_size) for i in range(count)]
    names = cubin[table[names_index][1] :]
    sizes = {_string(names, name): size for name, _, size in table}
    data = {_string(names, name): cubin[at : at + size] for name, at, size in table}
    symbols = [_string(data[".strtab"], at) for (at,) in _SYMBOL.iter_unpack(data[".symtab"])]

    # .nv.info is a list of: format, attribute, size, and for these two a symbol and a value.
    attributes, info, at = {}, data[".nv.info"], 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if attribute in (_REGISTER_COUNT, _MIN_STACK_SIZE):
            symbol, value = struct.unpack_from("<II", info, at + 4)
            if symbols[symbol] == kernel:
                attributes[attribute] = value
        at += 4 + (size if form == _SIZED_VALUE else 0)

    arch = (flags >> 8 if abi >= 8 else flags) & 0xFF
    reserved = 1024 if arch >= 90 else 0  # for the system, and included in the section's size
    return {
        "arch": arch,
        "registers": attributes[_REGISTER_COUNT],
        "static_shared_bytes": max(sizes.get(f".nv.shared.{kernel}", 0) - reserved, 0),
        "stack_bytes": attributes.get(_MIN_STACK_SIZE, 0),
        "constant_bytes": sizes.get(".nv.constant3", 0),
    }
