"""Orders a kernel's basic blocks and gives its registers their slots."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator

from .machine import FIRST_FREE_SLOT, Flow, Kernel, Register, Step, Target

Graph = dict[int, list[int]]


def lay_out(kernel: Kernel, code: list[Step | Target]) -> None:
    """Fill in the kernel's steps and register file from `code`, which must end in an exit."""
    blocks, block_of = _split(code)
    graph = {i: _successors(i, block, block_of) for i, block in enumerate(blocks)}
    order = list(_order(graph, {0}))

    for i, following in zip(order, [*order[1:], None], strict=True):
        if _falls_through(blocks[i]) and following != i + 1:
            block_of[target := Target()] = i + 1
            blocks[i].append(Step("nothing", [], flow=Flow.BRANCH, target=target))
    starts = {}
    for i in order:
        starts[i] = len(kernel.steps)
        kernel.steps += blocks[i]
    for step in kernel.steps:
        if step.target:
            step.offset = starts[block_of[step.target]]
    _assign_slots(kernel, blocks)


def _split(code: list[Step | Target]) -> tuple[list[list[Step]], dict[Target, int]]:
    used = {item.target for item in code if isinstance(item, Step)}
    blocks: list[list[Step]] = [[]]
    block_of = {}
    for item in code:
        if isinstance(item, Step):
            blocks[-1].append(item)
            if item.flow in (Flow.BRANCH, Flow.EXIT):
                blocks.append([])
        elif item in used:
            if blocks[-1]:
                blocks.append([])
            block_of[item] = len(blocks) - 1
    return blocks[:-1], block_of


def _falls_through(block: list[Step]) -> bool:
    return block[-1].flow not in (Flow.BRANCH, Flow.EXIT) or block[-1].guard is not None


def _successors(i: int, block: list[Step], block_of: dict[Target, int]) -> list[int]:
    target = block[-1].target
    return ([i + 1] if _falls_through(block) else []) + ([block_of[target]] if target else [])


def _order(graph: Graph, entries: set[int]) -> Iterator[int]:
    """Each block after those that lead to it, with each loop in one piece.

    The machine runs the lanes that are furthest behind, so in this order lanes that diverged
    meet again where their paths join.
    """
    components = _components(graph)
    leader = {node: min(component) for component in components for node in component}
    members = {min(component): component for component in components}
    crossings = [(a, b) for a in graph for b in graph[a] if leader[a] != leader[b]]
    entered = entries | {b for _, b in crossings}
    waits_for, unlocks = defaultdict(int), defaultdict(list)
    for a, b in crossings:
        waits_for[leader[b]] += 1
        unlocks[leader[a]].append(leader[b])

    ready = sorted(first for first in members if not waits_for[first])
    while ready:
        first = heapq.heappop(ready)
        component = members[first]
        if len(component) == 1:
            yield first
        else:
            header = min(component & entered or component)
            body = {a: [b for b in graph[a] if b in component and b != header] for a in component}
            yield from _order(body, {header})
        for later in unlocks[first]:
            waits_for[later] -= 1
            if not waits_for[later]:
                heapq.heappush(ready, later)


def _components(graph: Graph) -> list[set[int]]:
    """Strongly connected components, by Kosaraju's two searches."""
    finished, seen = [], set()
    stack = [(node, False) for node in graph]
    while stack:
        node, done = stack.pop()
        if done:
            finished.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((each, False) for each in graph[node])]

    predecessors = defaultdict(list)
    for node, successors in graph.items():
        for each in successors:
            predecessors[each].append(node)
    components = []
    for root in reversed(finished):
        component, pending = set(), [root]
        while pending:
            if (node := pending.pop()) in seen:
                seen.remove(node)
                component.add(node)
                pending += predecessors[node]
        if component:
            components.append(component)
    return components


def _registers(step: Step) -> list[Register]:
    return [*step.operands, step.guard] if step.guard else step.operands


def _assign_slots(kernel: Kernel, blocks: list[list[Step]]) -> None:
    """Registers used in only one block share slots, which keeps the register file in cache."""
    home: dict[Register, int | None] = {}
    last_use = {}
    for i, block in enumerate(blocks):
        for step in block:
            for register in _registers(step):
                home[register] = i if home.get(register, i) == i else None
                last_use[register] = step

    kernel.register_bytes = FIRST_FREE_SLOT

    def new_slot(register: Register) -> int:
        slot = kernel.register_bytes
        kernel.register_bytes += 256 if register.bits == 64 else 128
        return slot

    for register, block in home.items():
        if register.slot is not None:
            home[register] = None
        elif register.value is not None:
            home[register], register.slot = None, new_slot(register)
            kernel.constants.append(register)
        elif block is None:
            register.slot = new_slot(register)

    free: dict[int, list[int]] = defaultdict(list)
    for block in blocks:
        for step in block:
            passing = [each for each in dict.fromkeys(_registers(step)) if home[each] is not None]
            for register in passing:
                if register.slot is None:
                    pool = free[register.bits]
                    register.slot = pool.pop() if pool else new_slot(register)
            for register in passing:
                if last_use[register] is step:
                    free[register.bits].append(register.slot)
    # Handlers compute all lanes of unused operands too, at up to 64 bits each.
    kernel.register_bytes += 256
