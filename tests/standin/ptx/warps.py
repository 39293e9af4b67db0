"""Lowers barriers, and the instructions that the lanes of a warp execute together."""

from __future__ import annotations

from typing import Any

from . import machine as m
from .builder import Builder, Op, elements, lowers, storage, unsigned
from .machine import Flow, Register
from .memory import space
from .parser import Unsupported


def _stage(b: Builder, slot: Register, operand: str, type: str = "u32") -> None:
    b.emit(f"mov_{unsigned(type)}", slot, b.read(operand, type))


def _collective(b: Builder, op: Op, handler: str, mode: int = 0) -> None:
    """Its last operand is the member mask, and its first receives `value` or `value|flag`."""
    op.need("sync")
    _stage(b, m.MEMBERS, op.operands[-1])
    b.emit(handler, flow=Flow.COLLECTIVE, mode=mode)
    for target in op.operands[0].split("|") if len(op.operands) > 1 else ():
        if b.destination(target, "u32").bits == 1:
            b.write(target, "pred", m.STAGE_FLAG)
        else:
            b.write(target, "u32", m.STAGE_RESULT)


def _choice(op: Op, *names: str) -> int:
    return names.index(op.need(*names))


@lowers("bar barrier")
def _barrier(b: Builder, op: Op) -> None:
    if op.take("warp"):
        return _collective(b, op, "warp_barrier")
    op.take("cta")
    aligned = bool(op.take("aligned")) or op.name == "bar"
    reduces = op.need("sync", "red") == "red"
    number, *thread_count = op.operands[1:-1] if reduces else op.operands
    if thread_count or not number.isdigit():
        raise Unsupported("a barrier for part of a block, or one numbered by a register")
    if reduces:
        _stage(b, m.STAGE_FLAG, op.operands[-1], "pred")
    b.emit("nothing", flow=Flow.BARRIER, mode=aligned, offset=int(number))
    if not reduces:
        return
    votes, threads, equal, greater = m.STAGE_RESULT, m.STAGE_B, 2, 4
    kind, type = op.need("popc", "and", "or"), op.type()
    if kind == "and":
        votes = b.compute("compare_u32", "pred", votes, threads, mode=equal)
    elif kind == "or":
        votes = b.compute("compare_u32", "pred", votes, b.constant(0), mode=greater)
    b.write(op.operands[0], type, votes)


@lowers("shfl")
def _shuffle(b: Builder, op: Op) -> None:
    op.need("b32")
    for slot, operand in zip((m.STAGE_A[32], m.STAGE_B, m.STAGE_C), op.operands[1:4], strict=True):
        _stage(b, slot, operand)
    _collective(b, op, "shuffle", _choice(op, "up", "down", "bfly", "idx"))


@lowers("vote")
def _vote(b: Builder, op: Op) -> None:
    op.need("pred", "b32")
    _stage(b, m.STAGE_FLAG, op.operands[1], "pred")
    _collective(b, op, "vote", _choice(op, "all", "any", "uni", "ballot"))


@lowers("match")
def _match(b: Builder, op: Op) -> None:
    type = op.type()
    _stage(b, m.STAGE_A[storage(type)], op.operands[1], type)
    _collective(b, op, f"match_{unsigned(type)}", _choice(op, "any", "all"))


@lowers("redux")
def _reduce(b: Builder, op: Op) -> None:
    name, type = op.need("add", "min", "max", "and", "or", "xor"), op.type()
    _stage(b, m.STAGE_A[32], op.operands[1])
    _collective(b, op, f"redux_{name}_{type.replace('b', 'u')}")


@lowers("activemask")
def _active_mask(b: Builder, op: Op) -> None:
    b.write(op.operands[0], op.need("b32"), b.compute("active_mask", "u32"))


@lowers("nanosleep")
def _sleep(b: Builder, op: Op) -> None:
    b.emit("sleep", b.read(op.operands[0], op.need("u32")))


def _matrix_rows(b: Builder, op: Op, address: str) -> tuple[Register, dict[str, Any]]:
    """The base of each lane's row for ldmatrix or stmatrix, and the fields that both have."""
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        op.need(modifier)
    base, offset, _ = b.address(address)
    count = int(op.need("x1", "x2", "x4")[1])
    return base, {"flow": Flow.WHOLE_WARP, "offset": offset, "space": space(op), "elements": count}


@lowers("ldmatrix")
def _load_matrix(b: Builder, op: Op) -> None:
    base, fields = _matrix_rows(b, op, op.operands[1])
    tiles = [b.destination(each, "b32") for each in elements(op.operands[0])]
    b.emit("load_matrix", base, *tiles, mode=bool(op.take("trans")), **fields)


@lowers("stmatrix")
def _store_matrix(b: Builder, op: Op) -> None:
    base, fields = _matrix_rows(b, op, op.operands[0])
    tiles = [b.read(each, "b32") for each in elements(op.operands[1])]
    b.emit("store_matrix", base, *tiles, element_bytes=4, **fields)


@lowers("mma")
def _multiply_matrices(b: Builder, op: Op) -> None:
    for modifier in ("sync", "aligned", "row", "col"):
        op.need(modifier)
    if "f64" in op.modifiers:
        return _multiply_doubles(b, op)
    depth = int(op.need("m16n8k4", "m16n8k8", "m16n8k16").partition("k")[2])
    out, left, right, addend = (op.type() for _ in range(4))
    formats = ("f16", "bf16", "tf32")
    if (out, addend) != ("f32", "f32") or left != right or left not in formats:
        raise Unsupported("these types of mma")
    d, x, y, c = map(elements, op.operands)
    tiles = depth // (4 if left == "tf32" else 8)
    b.emit(
        "multiply_matrices",
        *(b.destination(each, "f32") for each in d),
        *(b.read(each, "f32") for each in c),
        *(b.read(each, "b32") for each in (y[0], y[-1], *x)),
        flow=Flow.WHOLE_WARP,
        mode=formats.index(left),
        elements=tiles,
    )


def _multiply_doubles(b: Builder, op: Op) -> None:
    """Eight rows at a time. The results go to new registers, since they may replace operands."""
    op.need("m8n8k4", "m16n8k4")
    op.skip("f64|rn")
    d, x, [y], c = map(elements, op.operands)
    results = [Register(64) for _ in d]
    for i, left in enumerate(x):
        sources = (b.read(each, "f64") for each in (*c[2 * i : 2 * i + 2], left, y))
        b.emit("multiply_doubles", *results[2 * i : 2 * i + 2], *sources, flow=Flow.WHOLE_WARP)
    for name, result in zip(d, results, strict=True):
        b.write(name, "f64", result)
