"""Lowers loads, stores, atomics, address conversions and asynchronous copies."""

from __future__ import annotations

from .builder import Builder, Op, elements, lowers, storage
from .hopper import bulk_copy, proxy_fence
from .integers import numeric
from .machine import WINDOWS, Register, Space
from .parser import Unsupported, bits

_CACHE_HINTS = r"ca|cg|cs|lu|cv|wb|wt|nc|L1::\w+|L2::(evict_\w+|\d+B)"
_SCOPES = r"cta|gpu|sys"


def space(op: Op) -> Space:
    name = op.take("global", "shared", "shared::cta", "local", "const", "param", "param::func")
    return Space[name.split(":")[0].upper()] if name else Space.GENERIC


def _operands(op: Op) -> list[str]:
    """Without a cache policy, which cannot change a result."""
    op.skip(_CACHE_HINTS)
    return op.operands[:-1] if op.take("L2::cache_hint") else op.operands


@lowers("ld ldu st")
def _load_or_store(b: Builder, op: Op) -> None:
    type, operands = op.type(), _operands(op)
    place, values = operands if op.name == "st" else reversed(operands)
    values = elements(values)
    if len(values) != int((op.take("v2", "v4", "v8") or "v1")[1]):
        raise Unsupported("a vector of another length than its instruction's")
    ordering = op.take("weak", "volatile", "relaxed", "acquire", "release") or "weak"
    op.skip(_SCOPES)
    base, offset, variable = b.address(place)
    where = space(op)
    if variable and variable.space is not None:
        where = variable.space
    fields = {
        "offset": offset,
        "space": where,
        "element_bytes": bits(type) // 8,
        "elements": len(values),
        "signed": type[0] == "s",
        "volatile": ordering != "weak",
    }
    if op.name == "st":
        sources = [b.constant(-1, type) if each == "_" else b.read(each, type) for each in values]
        return b.emit("store", base, *sources, **fields)

    named = [b.destination(each, type) for each in values]
    loaded = [each if each.bits == storage(type) else Register(storage(type)) for each in named]
    if variable and variable.space is None:
        b.emit("load_parameter", base, *loaded, **fields | {"offset": base.value + offset})
    else:
        b.emit("load", base, *loaded, **fields)
    for operand, register, value in zip(values, named, loaded, strict=True):
        if value is not register:
            b.write(operand, type, value)


@lowers("atom red")
def _atomic(b: Builder, op: Op) -> None:
    op.skip(rf"{_SCOPES}|relaxed|acquire|release|acq_rel|noftz")
    name = op.need("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
    type, operands = op.type(), _operands(op)
    result, place, *values = operands if op.name == "atom" else ["_", *operands]
    base, offset, variable = b.address(place)
    where, old = space(op), Register(storage(type))
    b.emit(
        f"atom_{name}_{numeric(type)}",
        *(base, old, *(b.read(each, type) for each in values)),
        offset=offset,
        space=variable.space if variable else where,
        element_bytes=bits(type) // 8,
        elements=1,
    )
    b.write(result, type, old)


def _window(op: Op) -> int:
    return WINDOWS[op.need(*WINDOWS, "shared::cta").split(":")[0]]


@lowers("cvta")
def _convert_address(b: Builder, op: Op) -> None:
    op.need("u64")
    handler, window = "sub_u64" if op.take("to") else "add_u64", b.constant(_window(op), "u64")
    b.write(op.operands[0], "u64", b.compute(handler, "u64", b.read(op.operands[1], "u64"), window))


@lowers("isspacep")
def _is_in_space(b: Builder, op: Op) -> None:
    window = WINDOWS[op.need("global", "shared", "local")] >> 56
    top = b.compute("shr_u64", "u64", b.read(op.operands[1], "u64"), b.constant(56))
    less, equal = 1, 2
    bound, mode = (window, equal) if window else (min(filter(None, WINDOWS.values())) >> 56, less)
    result = b.compute("compare_u64", "pred", top, b.constant(bound, "u64"), mode=mode)
    b.write(op.operands[0], "pred", result)


@lowers("cp")
def _copy_async(b: Builder, op: Op) -> None:
    op.need("async")
    if op.take("bulk"):
        return bulk_copy(b, op)
    action = op.take("commit_group", "wait_group", "wait_all")
    if action in ("commit_group", "wait_all"):
        b.emit("commit_copies")
    if action in ("wait_group", "wait_all"):
        b.emit("wait_for_copies", mode=int(op.operands[0], 0) if op.operands else 0)
    if action:
        return

    op.need("shared", "shared::cta")
    op.need("global")
    to, source, size, *rest = _operands(op)
    present = b.read(size, "u32")
    named = b.look_up(rest[0]) if rest else None
    if isinstance(named, Register) and named.bits == 1:  # ignore-src
        present = b.compute("select_u32", "u32", b.constant(0), present, named)
    elif rest:
        present = b.read(rest[0], "u32")
    (to_base, to_offset, _), (source_base, source_offset, _) = b.address(to), b.address(source)
    b.emit(
        "copy_async",
        *(to_base, source_base, present),
        offset=to_offset,
        mode=source_offset % 2**32,
        space=Space.SHARED,
        element_bytes=int(size, 0),
        elements=1,
    )


@lowers("membar fence prefetch")
def _fence(b: Builder, op: Op) -> None:
    """Memory here is sequentially consistent and has no caches, so only proxies' fences count."""
    if op.take("proxy"):
        return proxy_fence(b, op)
    op.skip(rf"{_SCOPES}|gl|sc|acq_rel|acquire|release|global|L1|L2(::evict_\w+)?")
    b.emit("nothing")
