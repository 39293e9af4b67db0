"""Finds which arguments compiled code may read and write, so that a race copies only those.

Every value computed from an array's address carries that array's name. A load or a store through
such a value reads or writes the array. If the address goes anywhere else, into memory or to a
function, the array counts as both. The answer may be too wide, never too narrow.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .base import Access
from .packing import Unpackable, parameters_of


class _RegisterUse(NamedTuple):
    """One instruction, by what it does with the registers that it names."""

    defines: Sequence[str] = ()
    derives_from: Sequence[str] = ()
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    leaks: Sequence[str] = ()
    is_cast_to_pointer: bool = False


def _trace(steps: Iterable[_RegisterUse], addresses: dict[str, str]) -> Access:
    flows: dict[str, list[str]] = collections.defaultdict(list)
    read: set[str] = set()
    stored: set[str] = set()
    leaked: set[str] = set()
    cast: set[str] = set()
    for step in steps:
        cast.update(step.defines if step.is_cast_to_pointer else ())
        for source in step.derives_from:
            flows[source] += step.defines
        read.update(step.reads)
        stored.update(step.writes)
        leaked.update(step.leaks)
    reach: dict[str, set[str]] = collections.defaultdict(set)
    for start, name in addresses.items():
        pending = [start]
        while pending:
            if (register := pending.pop()) not in reach[name]:
                reach[name].add(register)
                pending += flows[register]
    uses = read | leaked, stored | leaked, stored
    reads, writes, stores = (frozenset(n for n in reach if reach[n] & used) for used in uses)
    return Access(reads, writes, stores, bool(cast.difference(*reach.values())))


def _addresses(registers: list[str], names: Sequence[str], types: Any) -> dict[str, str] | None:
    """The argument whose address each of the machine code's parameters holds, if it holds one."""
    try:
        parameters = parameters_of(names, types)
    except Unpackable:
        return None
    if len(parameters) != len(registers):
        return None
    pairs = zip(registers, parameters, strict=True)
    return {register: each.argument for register, each in pairs if each.is_address}


_PTX_NAME = re.compile(r"[%A-Za-z_$][\w$]*")


def of_ptx(ptx: str, entry: str, names: Sequence[str], types: Any) -> Access | None:
    """The access of the kernel `entry`, or None if its PTX is not understood."""
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.MULTILINE)
    found = re.search(rf"\.entry\s+{re.escape(entry)}\s*\((.*?)\)(.*)", ptx, re.DOTALL)
    if not found:
        return None
    parameters = re.findall(rf"{re.escape(entry)}_param_\d+", found[1])
    addresses = _addresses(parameters, names, types)
    return None if addresses is None else _trace(map(_ptx_step, found[2].split(";")), addresses)


def _ptx_step(text: str) -> _RegisterUse:
    found = re.match(r"(?:[\s{}]|[\w$]+:(?!:)|@!?[%\w$]+)*([a-z][\w.:]*)(.*)", text, re.DOTALL)
    if not found:
        return _RegisterUse(leaks=_PTX_NAME.findall(text) if ".reg" not in text else ())
    opcode, operands = found.groups()
    family = opcode.partition(".")[0]
    places = [_PTX_NAME.findall(place) for place in re.findall(r"\[(.*?)\]", operands)]
    values = _PTX_NAME.findall(re.sub(r"\[.*?\]", "", operands))
    if opcode.startswith("ld.param"):
        return _RegisterUse(values, places[0])
    if family in ("ld", "ldu", "ldmatrix", "prefetch"):
        return _RegisterUse(reads=places[0])
    if family == "st":
        return _RegisterUse(writes=places[0], leaks=values)
    if opcode.startswith(("cp.async.ca", "cp.async.cg")):
        return _RegisterUse(writes=places[0], reads=places[1])
    if places or family == "call":
        return _RegisterUse(leaks=_PTX_NAME.findall(operands))
    if family in ("setp", "bra"):
        return _RegisterUse()
    results, _, sources = re.sub(r"\{.*?\}", lambda m: m[0].replace(",", " "), operands).partition(
        ","
    )
    return _RegisterUse(_PTX_NAME.findall(results), _PTX_NAME.findall(sources))


_LLVM_NAME = re.compile(r'%(?:"[^"]*"|[\w.$-]+)')
_LLVM_PURE = re.compile(
    r"getelementptr|bitcast|addrspacecast|ptrtoint|inttoptr|phi|select|freeze|add|sub|mul|and|or|"
    r"xor|shl|[la]shr|[su]div|[su]rem|trunc|[sz]ext|(insert|extract)(value|element)|shufflevector"
)


def of_llvm(module: str, function: str, names: Sequence[str], types: Any) -> Access | None:
    """The access of `function` in optimised LLVM IR, or None if that is not understood."""
    start = rf'^define [^\n]*@"?{re.escape(function)}"?\(([^\n]*)\n(.*?)^}}'
    found = re.search(start, module, re.DOTALL | re.MULTILINE)
    if not found:
        return None
    parameters = _LLVM_NAME.findall(found[1])[2:]  # After the result and the exception.
    addresses = _addresses(parameters, names, types)
    return None if addresses is None else _trace(map(_llvm_step, found[2].splitlines()), addresses)


def _llvm_step(line: str) -> _RegisterUse:
    found = re.match(rf"\s+(?:({_LLVM_NAME.pattern}) = )?(?:tail )?(\w+)(.*)", line)
    if not found:
        return _RegisterUse()
    result, opcode, operands = found.groups()
    values = _LLVM_NAME.findall(operands)
    if opcode == "load" or re.search(r"@llvm\.(masked\.(load|gather)|prefetch)", operands):
        return _RegisterUse(reads=values)
    if opcode == "store":
        return _RegisterUse(
            writes=values[-1:], leaks=values[:-1] if ", ptr %" in operands else values
        )
    if _LLVM_PURE.fullmatch(opcode):
        return _RegisterUse([result], values, is_cast_to_pointer=opcode == "inttoptr")
    if re.search(r"@llvm\.mem(cpy|move|set)", operands) and re.search(r"\(ptr [^,]*%", operands):
        return _RegisterUse(writes=values[:1], reads=values[1:])
    if re.search(r"@llvm\.masked\.(store|scatter)\.v\d+(f32|f64|i8|i16|i32)\.", operands):
        return _RegisterUse(writes=values)
    return (
        _RegisterUse()
        if opcode in ("icmp", "br") or "@llvm.assume" in operands
        else _RegisterUse(leaks=values)
    )
