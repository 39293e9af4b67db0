"""From a group of operations to one kernel's program and operands."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._expr import Expr, Program, activate, variable
from .._operands.views import Shape
from ._graph import Node, convolution
from ._grouping import Group, Loops, depthwise_bias, size_of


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
class Kernel:
    """`program` runs over `shape`, and reduces over `axes` with `operator`, if it reduces.

    After a `product`, it is the epilogue. The inputs then start with the product's own.
    """

    program: Program
    shape: Shape
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    axes: Shape | None = None
    operator: Any = None
    product: Node | None = None


@dataclass(frozen=True, eq=False)
class Step:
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
    _kernel: Kernel = field(repr=False)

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


def _nbytes(nodes: Any) -> int:
    arrays = [node for node in dict.fromkeys(nodes) if node.kind != "scalar"]
    return sum(min(node.size, node.root.size) * node.dtype.itemsize for node in arrays)


def step_of(group: Group, outputs: list[Node]) -> Step:
    if group.product is None:
        kernel, kind = _rows(group, outputs), _kind_of_rows(group)
    else:
        build = _matmul if group.product.kind == "matmul" else _depthwise
        kernel, kind = build(group, *outputs), "matmul"
    return Step(
        kind,
        tuple(node.name for node in group.members),
        _nbytes(operand.node for operand in (*kernel.inputs, *kernel.outputs)),
        sum(_nbytes((*node.args, node)) for node in group.members),
        kernel,
    )


def _kind_of_rows(group: Group) -> str:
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


def _compose(group: Group, loops: Loops, values: dict[Node, Expr]) -> dict[Operand, Expr]:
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


def _rows(group: Group, outputs: list[Node]) -> Kernel:
    loops, values = group.loops, dict[Node, Expr]()
    inputs = _compose(group, loops, values)
    return Kernel(
        Program.of(list(inputs.values()), [values[node] for node in outputs]),
        tuple(map(size_of, loops)),
        tuple(inputs),
        tuple(Operand.within(node, group.result(node), loops) for node in outputs),
        None if group.reduced is None else tuple(map(loops.index, group.reduced)),
        group.operator,
    )


def _matmul(group: Group, output: Node) -> Kernel:
    product = next(iter(group.members))
    a, b, *operands = product.args
    own = [variable(dtype) for dtype in product.options["program"].inputs]
    values = {product: product.options["program"](*own)[0]}
    inputs = _compose(group, group.members[product], values)
    return Kernel(
        Program.of([*own, *inputs.values()], [values[output]]),
        product.shape,
        (*map(Operand.whole, (a, b, *operands)), *inputs),
        (Operand.whole(output),),
        product=product,
    )


def _depthwise(group: Group, output: Node) -> Kernel:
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
    return Kernel(program, product.shape, tuple(inputs), (Operand.whole(output),), product=product)
