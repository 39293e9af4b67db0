"""Lowers what sm_90 adds for matrix products: mbarrier, tensor maps, TMA copies and wgmma."""

from __future__ import annotations

import dataclasses
import re

from .builder import Builder, Op, elements, lowers
from .machine import GRID_BARRIER, Flow, Register, Space, Step, Target
from .parser import Unsupported

_FIELDS = (
    *("global_address", "rank", "box_dim", "global_dim", "global_stride", "element_stride"),
    *("elemtype", "interleave_layout", "swizzle_mode", "fill_mode"),
)
_ASYNC = re.compile(r"(barrier|map|warpgroup|stores)_\w+|(copy|store)_tensor|fence_async")
_WORDS = {"space": Space.SHARED, "element_bytes": 4, "elements": 1}  # the race finder's cells


def _place(b: Builder, operand: str) -> Register:
    base, offset, _ = b.address(operand)
    return b.compute("add_u64", "u64", base, b.constant(offset, "u64")) if offset else base


@lowers("elect")
def _elect(b: Builder, op: Op) -> None:
    op.need("sync")
    if op.operands[1].lower() not in ("-1", "0xffffffff"):
        raise Unsupported("an election in part of a warp")
    leader, is_leader = op.operands[0].split("|")
    lane, equal = b.compute("lane_index", "u32"), 2
    b.write(is_leader, "pred", b.compute("compare_u32", "pred", lane, b.constant(0), mode=equal))
    b.write(leader, "u32", b.constant(0))


@lowers("mbarrier")
def _barrier(b: Builder, op: Op) -> None:
    op.skip("cta|acquire|release")
    op.need("b64")
    op.need("shared", "shared::cta")
    action, operands = op.need("init", "inval", "arrive", "try_wait"), op.operands
    if action == "init":
        b.emit("barrier_init", _place(b, operands[0]), b.read(operands[1], "u32"), **_WORDS)
    elif action == "inval":
        b.emit("barrier_invalidate", _place(b, operands[0]), **_WORDS)
    elif action == "arrive":
        op.need("expect_tx")
        if operands[0] != "_":
            raise Unsupported("an mbarrier's state")
        b.emit("barrier_expect", _place(b, operands[1]), b.read(operands[2], "u32"))
    else:
        op.need("parity")
        sources = _place(b, operands[1]), b.read(operands[2], "u32")
        b.emit("barrier_test", *sources, b.destination(operands[0], "pred"))


@lowers("tensormap")
def _tensor_map(b: Builder, op: Op) -> None:
    op.need("shared::cta")
    place = _place(b, op.operands[0])
    if op.need("replace", "cp_fenceproxy") == "cp_fenceproxy":
        op.skip("global|tensormap::generic|release|cta|gpu|sys|sync|aligned")
        return b.emit("map_release", place, _place(b, op.operands[1]), flow=Flow.WHOLE_WARP)
    op.skip("tile|b1024")
    field, value = op.need(*_FIELDS), b.resized(b.read(op.operands[-1], op.type()), "u64")
    axis = int(op.operands[1], 0) if len(op.operands) == 3 else 0
    b.emit("map_replace", place, value, mode=_FIELDS.index(field), offset=axis, **_WORDS)


def proxy_fence(b: Builder, op: Op) -> None:
    if op.need("async", "tensormap::generic") == "async":
        op.take("shared::cta")
        return b.emit("fence_async")
    op.need("acquire")
    op.skip("cta|gpu|sys")
    b.emit("map_acquire", _place(b, op.operands[0]))


def bulk_copy(b: Builder, op: Op) -> None:
    if action := op.take("commit_group", "wait_group"):
        op.take("read")  # A store's bytes are in global memory as soon as they are read.
        return b.emit(f"stores_{action}", mode=int(op.operands[0], 0) if op.operands else 0)
    op.need("tensor")
    is_store = op.need("mbarrier::complete_tx::bytes", "bulk_group") == "bulk_group"
    op.need("shared::cta", "shared::cluster")
    op.skip("global|tile|[1-5]d")
    if is_store:
        (box, tile), barrier = op.operands[:2], b.constant(0, "u64")
    else:
        (tile, box), barrier = op.operands[:2], _place(b, op.operands[2])
    tensor, _, at = box.strip("[]").partition(",")
    start = [b.read(each, "s32") for each in elements(at)]
    handler = "store_tensor" if is_store else "copy_tensor"
    b.emit(handler, _place(b, tensor), _place(b, tile), barrier, *start, mode=len(start))


@lowers("wgmma")
def _warpgroup(b: Builder, op: Op) -> None:
    op.skip("sync|aligned")
    action = op.need("fence", "commit_group", "wait_group", "mma_async")
    if action != "mma_async":
        pending = int(op.operands[0], 0) if op.operands else 0
        return b.emit(f"warpgroup_{action}", flow=Flow.WHOLE_WARP, mode=pending)
    op.skip(r"m64n\d+k(8|16)")
    out, left, right = (op.type() for _ in range(3))
    sums, x, y, adds, *numbers = op.operands
    formats = ("f16", "bf16", "tf32")
    if out != "f32" or left != right or left not in formats:
        raise Unsupported("these types of wgmma")
    if x[0] == "{" or numbers[:2] != ["1", "1"]:
        raise Unsupported("wgmma with A in registers, or negated")
    flips = sum(int(flag) << i for i, flag in enumerate(numbers[2:]))
    registers = [b.destination(each, "f32") for each in elements(sums)]
    sources = b.read(x, "u64"), b.read(y, "u64"), b.read(adds, "pred")
    fields = {"mode": formats.index(left) | flips << 2, "offset": 2 * len(registers)}
    b.emit("warpgroup_operands", *sources, flow=Flow.WHOLE_WARP, **fields)
    for first in range(0, len(registers), 4):
        b.emit("warpgroup_sums", *registers[first : first + 4], offset=2 * first)


def watched(code: list[Step | Target]) -> list[Step | Target]:
    """`code`, with a check before each access to a register that wgmma adds to."""
    steps = [item for item in code if isinstance(item, Step)]
    if not any(_ASYNC.fullmatch(step.handler) for step in steps):
        return code
    if any(step.flow == Flow.BARRIER and step.offset == GRID_BARRIER for step in steps):
        raise Unsupported("a grid's barrier beside mbarrier, TMA or wgmma")
    sums = (each for step in steps if step.handler == "warpgroup_sums" for each in step.operands)
    numbers = {register: number for number, register in enumerate(dict.fromkeys(sums))}
    result: list[Step | Target] = [Step("start_async", [], mode=len(numbers))]
    for item in code:
        for register in item.operands if isinstance(item, Step) else ():
            if register in numbers:
                check = "add" if item.handler == "warpgroup_sums" else "access"
                changes = {"operands": [], "opcode": "", "flow": Flow.PLAIN, "target": None}
                changes |= {"handler": f"accumulator_{check}", "mode": numbers[register]}
                result.append(dataclasses.replace(item, **changes))
        result.append(item)
    return result
