"""Divides a graph's operations into groups, and makes each group the program of one kernel.

Products go first, and take the elementwise work that follows them. Every other operation starts
alone, and groups join for as long as their loops can be made one.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import combinations
from typing import Any, NamedTuple

from .._expr import REDUCTIONS, Expr, Program, activate, variable
from .._operands import Shape
from ..reduction import COSTLY
from ._graph import PRODUCTS, ROWS, Node, convolution

# CUDA allows a kernel 4 KiB of parameters, and an array with its strides takes about 80 bytes.
MOST_ARRAYS = 32
# Grouping and compiling both grow faster than their input, so a graph is first cut into runs of at
# most this much work. The unit is what an addition takes to compile.
MOST_WORK = 256
_WORK = {"constant": 0, **dict.fromkeys(COSTLY, 8), **dict.fromkeys(REDUCTIONS, 12)}

Loop = tuple[Node, int]  # named after the first node and axis that ran in it
Loops = tuple[Any, ...]  # for each axis of an array, its Loop, or None where the size is one


def space_of(node: Node) -> tuple[int, ...]:
    """The shape that an operation loops over."""
    return node.args[0].shape if node.kind == "reduction" else node.shape


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def behind(node: Node, loops: Loops) -> tuple[Node, Loops]:
    """Look through the views that only reorder axes, or add and drop those of size one."""
    while True:
        source = node.args[0] if node.args else node
        if node.kind == "transpose":
            loops = tuple(loops[node.options["axes"].index(axis)] for axis in range(node.ndim))
        elif node.kind == "reshape" and _long_axes(node.shape) == _long_axes(source.shape):
            long = (loop for loop in loops if loop is not None)
            loops = tuple(None if size == 1 else next(long) for size in source.shape)
        else:
            return node, loops
        node = source


def aligned(node: Node, loops: Loops) -> Loops:
    """The loops of an array that is broadcast against a shape with `loops`."""
    last = loops[len(loops) - node.ndim :]
    return tuple(None if size == 1 else loop for size, loop in zip(node.shape, last, strict=True))


@dataclass(eq=False)
class NodeGroup:
    """`members` has the loops that each operation runs in. The first may be a product.

    `reduced` are the loops along a row, if the group reduces.
    """

    members: dict[Node, Loops]
    reduced: Loops | None = None
    operator: Callable[..., Any] | None = None
    reads: list[tuple[Node, Loops]] = field(default_factory=list)

    @classmethod
    def of(cls, node: Node) -> NodeGroup:
        loops = tuple(None if n == 1 else (node, axis) for axis, n in enumerate(space_of(node)))
        group = cls({node: loops})
        if node.kind == "reduction":
            group.reduced = tuple(filter(None, (loops[axis] for axis in node.options["axes"])))
            group.operator = node.options["operator"]
        if node.kind in ROWS:
            group.reads = group.arguments(node)
        return group

    @property
    def product(self) -> Node | None:
        first = next(iter(self.members))
        return first if first.kind in PRODUCTS else None

    @property
    def loops(self) -> Loops:
        """All of them, in the order of a reduction's axes, or else of the largest operation's."""
        reducing = [loops for node, loops in self.members.items() if node.kind == "reduction"]
        each = (tuple(filter(None, loops)) for loops in reducing or self.members.values())
        return max(each, key=len)

    def arguments(self, node: Node) -> list[tuple[Node, Loops]]:
        return [behind(arg, aligned(arg, self.members[node])) for arg in node.args]

    def result(self, node: Node) -> Loops:
        """The loops of a member's value."""
        loops = self.members[node]
        if node.kind != "reduction" or node.options["result"] == "whole":
            return loops
        axes, is_kept = node.options["axes"], node.options["result"] == "kept"
        return tuple(
            None if axis in axes else loop
            for axis, loop in enumerate(loops)
            if is_kept or axis not in axes
        )


def size_of(loop: Loop) -> int:
    return space_of(loop[0])[loop[1]]


def _matching(first: NodeGroup, second: NodeGroup) -> dict[Loop, Loop] | None:
    """Which of `first`'s loops each of `second`'s becomes, or None if they conflict.

    Values that pass between them and the rows fix some. The rest are free, since any choice
    computes the same: they follow shared inputs, which are then read once, and then sizes.
    """
    matches: dict[Loop, Loop] = {}

    def match(mine: Loops | None, theirs: Loops | None) -> bool:
        if mine is None or theirs is None:  # Rows cannot conflict unless both groups reduce.
            return True
        if len(mine) != len(theirs):
            return False
        for loop, target in zip(mine, theirs, strict=True):
            if loop is not None and matches.get(loop) != target:
                if loop in matches or target in matches.values():
                    return False
                if size_of(loop) != size_of(target):
                    return False
                matches[loop] = target
        return True

    is_fed = False
    for node, loops in second.reads:
        if node.root in first.members:
            is_fed = True
            if node is not node.root or not match(loops, first.result(node)):
                return None
    if not match(second.reduced, first.reduced):
        return None
    for node, loops in second.reads:
        shared = [theirs for other, theirs in first.reads if other is node]
        if shared and not any(match(loops, theirs) for theirs in shared) and not is_fed:
            return None
    for loop in second.loops:
        any(match((loop,), (target,)) for target in first.loops)
    return matches


def _joined(first: NodeGroup, second: NodeGroup) -> NodeGroup | None:
    """One group that does the work of both. `second` may use `first`'s values."""
    if first.operator and second.operator and first.operator is not second.operator:
        return None
    if (matches := _matching(first, second)) is None:
        return None

    def moved(loops: Loops) -> Loops:
        return tuple(matches.get(loop, loop) for loop in loops)

    count = len(first.loops) + len(second.loops) - len(matches)
    complete = [group for group in (first, second) if len(group.loops) == count]
    if not complete or any(g.reduced is not None and g not in complete for g in (first, second)):
        return None  # The loops would multiply, or a reduction would be repeated.
    members = first.members | {node: moved(loops) for node, loops in second.members.items()}
    reads = [(node, moved(loops)) for node, loops in second.reads if node not in first.members]
    return NodeGroup(
        dict(sorted(members.items(), key=lambda member: member[0].serial)),
        first.reduced if second.reduced is None else moved(second.reduced),
        first.operator or second.operator,
        list(dict.fromkeys(first.reads + reads)),
    )


def _count_arrays(nodes: Iterable[Node]) -> int:
    return sum(node.kind != "scalar" for node in nodes)


class Grouping:
    """Groups of `operations`, of which `results` are needed later. `groups` can run in order."""

    def __init__(self, operations: list[Node], results: set[Node]) -> None:
        self._operations, self._results = operations, results
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in self._operations:
            for arg in node.args:
                self._users[arg.root].append(node)
        self._owners = {node: NodeGroup.of(node) for node in self._operations}
        for node in self._operations:
            if node.kind in PRODUCTS:
                loops = self._owners[node].members[node]
                self._adopt(
                    NodeGroup({each: aligned(each, loops) for each in self._epilogue(node)})
                )
        while sum(self._join(*pair) for pair in self._neighbours()):
            pass
        self.groups = list(self._in_order())

    def outputs(self, group: NodeGroup) -> list[Node]:
        """The members whose values are needed outside a group."""
        return [node for node in group.members if self._escapes(node, group.members)]

    def _escapes(self, node: Node, members: Container[Node]) -> bool:
        return node in self._results or any(user not in members for user in self._users[node])

    def _adopt(self, group: NodeGroup) -> None:
        self._owners.update(dict.fromkeys(group.members, group))

    def _is_free(self, node: Node) -> bool:
        return node.kind == "elementwise" and not self._owners[node].product

    def _epilogue(self, product: Node) -> list[Node]:
        """A product, then the most elementwise work on it that still has a single result."""
        reached, blocked, best = {product: None}, set(), [product]
        for node in self._operations[self._operations.index(product) + 1 :]:
            later = [arg for arg in node.args if arg.root in reached or arg.root in blocked]
            if not later:
                continue
            is_direct = all(arg in reached for arg in later) and node.shape == product.shape
            if not (is_direct and self._is_free(node)):
                blocked.add(node)
                continue
            reached[node] = None
            chain = {node}
            for earlier in reversed(reached):
                if any(user in chain for user in self._users[earlier]):
                    chain.add(earlier)
            members = [each for each in reached if each in chain]
            is_closed = not any(self._escapes(each, chain) for each in members[:-1])
            if is_closed and _can_finish(members):
                best = members
        return self._with_operands(best) if product.kind == "matmul" else best

    def _with_operands(self, members: list[Node]) -> list[Node]:
        """Add the elementwise work that only prepares an epilogue's other operands."""
        product, *epilogue = members
        for node in reversed(self._operations):
            users = self._users[node]
            is_private = node not in epilogue and not self._escapes(node, epilogue)
            if is_private and self._is_free(node):
                views = [arg for user in users for arg in user.args if arg.root is node]
                if all(arg is node for arg in views) and _can_finish([product, node, *epilogue]):
                    epilogue.append(node)
        return [product, *sorted(epilogue, key=lambda node: node.serial)]

    def _neighbours(self) -> Iterator[tuple[Node, Node]]:
        """Each operation after those that feed it, and then those that read the same array."""
        for node in self._operations:
            yield from ((arg.root, node) for arg in node.args if arg.root in self._owners)
        for source, users in list(self._users.items()):
            if source.ndim:
                yield from combinations({self._owners[user]: user for user in users}.values(), 2)

    def _join(self, earlier: Node, later: Node) -> bool:
        first, second = self._owners[earlier], self._owners[later]
        if first is second or first.product or second.product:
            return False
        if first in self._next(second):
            first, second = second, first
        if (group := _joined(first, second)) is None:
            return False
        loops, outputs = set(group.loops), self.outputs(group)
        # A kernel writes a value for each element or for each row, and nothing in between.
        writable = loops, loops - set(group.reduced or ())
        if (
            any(set(filter(None, group.result(node))) not in writable for node in outputs)
            or len(outputs) + _count_arrays(node for node, _ in group.reads) > MOST_ARRAYS
            or self._has_detour(first, second)
            or self._has_detour(second, first)
        ):
            return False
        self._adopt(group)
        return True

    def _next(self, group: NodeGroup) -> set[NodeGroup]:
        users = (user for node in group.members for user in self._users[node])
        return {self._owners[user] for user in users} - {group}

    def _has_detour(self, start: NodeGroup, end: NodeGroup) -> bool:
        """Whether a third group must run between two."""
        seen, pending = set(), list(self._next(start) - {end})
        while pending:
            if (group := pending.pop()) not in seen:
                seen.add(group)
                pending += self._next(group)
        return end in seen

    def _in_order(self) -> Iterator[NodeGroup]:
        """As near to the function's own order as can be, which keeps few values alive."""
        sorter: TopologicalSorter[NodeGroup] = TopologicalSorter()
        for group in dict.fromkeys(self._owners.values()):
            sorter.add(group)
            for later in self._next(group):
                sorter.add(later, group)
        sorter.prepare()
        ready: list[tuple[int, NodeGroup]] = []
        while sorter.is_active():
            for group in sorter.get_ready():
                heapq.heappush(ready, (max(node.serial for node in group.members), group))
            yield (group := heapq.heappop(ready)[1])
            sorter.done(group)


def _can_finish(members: list[Node]) -> bool:
    """Whether a product's kernel can also run the other members."""
    product, *epilogue = members
    operands = {arg for node in epilogue for arg in node.args} - set(members)
    if product.kind == "matmul":
        return _count_arrays(operands) < MOST_ARRAYS // 2
    unary = epilogue[1:] if depthwise_bias(members) else epilogue
    is_unary = all(arg in members for node in unary for arg in node.args)
    return is_unary and members[-1].dtype == product.dtype


def depthwise_bias(members: list[Node]) -> Node | None:
    """The bias, if a convolution without one is followed by adding a value for each channel."""
    product, *epilogue = members
    if len(product.args) > 2 or product.options["activation"] is not None or not epilogue:
        return None
    first, *rest = epilogue
    others = [arg for arg in first.args if arg is not product]
    program = first.options["program"]
    is_sum = [(step.op, sorted(step.args)) for step in program.steps] == [("add", [0, 1])]
    if not is_sum or len(others) != 1 or any(product in node.args for node in rest):
        return None
    channels = convolution(*product.args, **product.options).axes[-1]
    wanted = [size if axis == channels else 1 for axis, size in enumerate(product.shape)]
    [bias] = others
    is_per_channel = [1] * (product.ndim - bias.ndim) + list(bias.shape) == wanted
    return (
        bias if is_per_channel and bias.kind != "scalar" and first.dtype == product.dtype else None
    )


class Operand(NamedTuple):
    """A node as a kernel sees it. Each of `axes` is one of the node's, or None for size one."""

    node: Node
    axes: tuple[int | None, ...]

    @classmethod
    def whole(cls, node: Node) -> Operand:
        return cls(node, tuple(range(node.ndim)))

    @classmethod
    def within(cls, node: Node, own: Loops, loops: Loops) -> Operand:
        """A node that runs in its `own` loops, as an array with an axis for each of `loops`."""
        return cls(node, tuple(own.index(each) if each and each in own else None for each in loops))

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else self.node.shape[axis] for axis in self.axes)


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """`program` runs over `shape`, and reduces over `axes` with `operator`, if it reduces.

    After a `product`, it is the epilogue. The inputs then start with the product's own.
    """

    program: Program
    shape: Shape
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    axes: Shape | None = None
    operator: Callable[..., Any] | None = None
    product: Node | None = None


@dataclass(frozen=True, eq=False)
class FusedStep:
    """One kernel of a plan.

    Attributes:
        kind: "elementwise", "matmul", "reduce" or "reduce_broadcasted". A depthwise convolution
            is a product too, and counts as "matmul".
        operations: The names of the calls that it stands for, in the function's order.
        nbytes: What it reads and writes, with each array counted once.
        nbytes_unfused: The same, if each operation were a kernel of its own.
    """

    kind: str
    operations: tuple[str, ...]
    nbytes: int
    nbytes_unfused: int
    _kernel: FusedKernel = field(repr=False)

    @property
    def num_ops_fused(self) -> int:
        """How many operations it stands for."""
        return len(self.operations)

    @property
    def source(self) -> str:
        """The generated code for one element, after comments that say what its inputs are."""
        kernel = self._kernel
        inputs = [_spelled(operand.node) for operand in kernel.inputs]
        if kernel.product:
            count = len(inputs) - len(kernel.program.inputs) + 1
            inputs[:count] = [f"{kernel.product.kind}({', '.join(inputs[:count])})"]
        rows = "" if kernel.axes is None else f", in rows along axes {list(kernel.axes)}"
        lines = [f"# {self.kind} over {list(kernel.shape)}{rows}"]
        lines += [f"# x{number} = {text}" for number, text in enumerate(inputs)]
        return "\n".join([*lines, str(kernel.program)])

    @property
    def _outputs(self) -> str:
        nodes = [operand.node for operand in self._kernel.outputs]
        return ", ".join(f"{node.dtype}{list(node.shape)}" for node in nodes)


def _spelled(node: Node) -> str:
    if node.kind == "scalar":
        [number] = node.args
        return f"{number.options.get('value', number.name)}: {node.dtype}, by value"
    return f"{node.root.name}: {node.dtype}{list(node.shape)}"


def _nbytes(nodes: Iterable[Node]) -> int:
    arrays = [node for node in dict.fromkeys(nodes) if node.kind != "scalar"]
    return sum(min(node.size, node.root.size) * node.dtype.itemsize for node in arrays)


def steps_of(nodes: list[Node], results: list[Node]) -> tuple[FusedStep, ...]:
    """The kernels that compute `results`, in an order in which they can run."""
    operations = [node for node in nodes if node.kind in (*ROWS, *PRODUCTS)]
    last_use = {arg.root: at for at, node in enumerate(operations) for arg in node.args}
    last_use |= {node.root: len(operations) for node in results}
    steps, start = [], 0
    while start < len(operations):
        end = _end_of_run(operations, start, last_use)
        run = operations[start:end]
        grouping = Grouping(run, {node for node in run if last_use[node] >= end})
        steps += [_step(group, grouping.outputs(group)) for group in grouping.groups]
        start = end
    return tuple(steps)


def _end_of_run(operations: list[Node], start: int, last_use: dict[Node, int]) -> int:
    """Where to cut: before a product, which starts a kernel anyway, or else where least is alive.

    In a loop that is the same place in each turn, so that the runs share their compiled code.
    """
    work = 0
    for limit in range(start, len(operations)):
        program = operations[limit].options.get("program")
        work += max(1, sum(_WORK.get(step.op, 1) for step in program.steps)) if program else 1
        if work > MOST_WORK and limit > start:
            break
    else:
        return len(operations)

    def cost(end: int) -> int:
        alive = (node for node in operations[start:end] if last_use[node] >= end)
        return -1 if operations[end].kind in PRODUCTS else _nbytes(alive)

    return min(range(limit, (start + limit) // 2, -1), key=cost)


def _step(group: NodeGroup, outputs: list[Node]) -> FusedStep:
    if group.product is None:
        kernel, kind = _rows(group, outputs), _kind_of_rows(group)
    else:
        build = _matmul if group.product.kind == "matmul" else _depthwise
        kernel, kind = build(group, *outputs), "matmul"
    return FusedStep(
        kind,
        tuple(node.name for node in group.members),
        _nbytes(operand.node for operand in (*kernel.inputs, *kernel.outputs)),
        sum(_nbytes((*node.args, node)) for node in group.members),
        kernel,
    )


def _kind_of_rows(group: NodeGroup) -> str:
    if group.reduced is None:
        return "elementwise"
    reduced: set[Node] = set()
    for node, loops in group.members.items():
        is_later = any(arg.root in reduced for arg in node.args)
        if node.options.get("result") == "whole" or (is_later and set(loops) & set(group.reduced)):
            return "reduce_broadcasted"
        if is_later or node.kind == "reduction":
            reduced.add(node)
    return "reduce"


def _compose(group: NodeGroup, loops: Loops, values: dict[Node, Expr]) -> dict[Operand, Expr]:
    """Add to `values` an expression for each member that has none. Returns the inputs used."""
    inputs: dict[Operand, Expr] = {}
    for node in group.members:
        if node not in values:
            args = [
                values[arg]
                if arg in group.members
                else inputs.setdefault(Operand.within(arg, own, loops), variable(arg.dtype))
                for arg, own in group.arguments(node)
            ]
            [values[node]] = node.options["program"](*args)
    return inputs


def _rows(group: NodeGroup, outputs: list[Node]) -> FusedKernel:
    loops, values = group.loops, dict[Node, Expr]()
    inputs = _compose(group, loops, values)
    return FusedKernel(
        Program.of(list(inputs.values()), [values[node] for node in outputs]),
        tuple(map(size_of, loops)),
        tuple(inputs),
        tuple(Operand.within(node, group.result(node), loops) for node in outputs),
        None if group.reduced is None else tuple(map(loops.index, group.reduced)),
        group.operator,
    )


def _matmul(group: NodeGroup, output: Node) -> FusedKernel:
    product = next(iter(group.members))
    a, b, *operands = product.args
    own = [variable(dtype) for dtype in product.options["program"].inputs]
    values = {product: product.options["program"](*own)[0]}
    inputs = _compose(group, group.members[product], values)
    return FusedKernel(
        Program.of([*own, *inputs.values()], [values[output]]),
        product.shape,
        (*map(Operand.whole, (a, b, *operands)), *inputs),
        (Operand.whole(output),),
        product=product,
    )


def _depthwise(group: NodeGroup, output: Node) -> FusedKernel:
    product, *epilogue = members = list(group.members)
    problem = convolution(*product.args, **product.options)
    total = variable(problem.spec.epilogue.inputs[0])
    inputs = list(map(Operand.whole, product.args))
    values = {product: activate(product.options["activation"], total).astype(product.dtype)}
    if bias := depthwise_bias(members):
        values[epilogue[0]] = values[product]
        channels = group.members[product][problem.axes[-1]]
        own = tuple(None if size == 1 else channels for size in bias.shape)
        inputs.append(Operand.within(bias, own, (channels,)))
    _compose(group, group.members[product], values)
    program = Program.of([total], [values[output].astype(total.dtype)])
    return FusedKernel(
        program, product.shape, tuple(inputs), (Operand.whole(output),), product=product
    )
