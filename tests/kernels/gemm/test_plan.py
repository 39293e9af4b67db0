"""Plans, followed in NumPy: broadcasting, merging and swapping need no compiled kernel."""

import numpy as np
import pytest

from kernels import _expr
from kernels._operands import view
from kernels.gemm._plan import problem_of, result_shape
from tests.kernels.gemm.cases import LAYOUTS, random


def plan_for(*arrays, aligned=(True, True)):
    layouts = tuple((x.shape, x.strides, x.dtype) for x in arrays)
    return problem_of(layouts, aligned, _expr.epilogue("float32", len(arrays) > 3), False)


def test_random_shapes_and_layouts_give_numpys_product():
    generator = np.random.default_rng(0)

    def operand(shape):
        layout = generator.choice(list(LAYOUTS)) if len(shape) > 1 else "rows"
        return random(shape, "i8", layout)

    def broadcast(shape):
        sizes = [size if generator.random() < 0.6 else 1 for size in shape]
        return tuple(sizes[generator.integers(len(sizes) + 1) :])

    for _ in range(1500):
        *batch, m, n, k = (int(size) for size in generator.integers(1, 4, 6))
        a = operand((*broadcast(batch), m, k) if generator.random() < 0.85 else (k,))
        b = operand((*broadcast(batch), k, n) if generator.random() < 0.85 else (k,))
        shape = result_shape(a.shape, b.shape)
        bias, out = operand(broadcast(shape)), np.zeros((*shape, 1), "i8").reshape(shape)
        if len(shape) > 1 and generator.random() < 0.3:
            out = np.zeros((*shape[:-1], shape[-1] + 2), "i8")[..., 1:-1]

        plan = plan_for(a, b, out, bias)
        *batch, m, n, k = plan.sizes
        arrays = (b, a, out, bias) if plan.swapped else (a, b, out, bias)
        matrices = zip(arrays, [(m, k), (k, n), (m, n), (m, n)], plan.strides, strict=True)
        x, y, target, z = (view(array, (*batch, *size), steps) for array, size, steps in matrices)
        target[...] = x @ y + z
        np.testing.assert_array_equal(out, a @ b + bias, strict=True)
        assert n == 1 or plan.strides[2][-1] == 1


def test_a_batch_that_shares_b_is_one_product_and_a_column_is_a_row():
    a, b = np.zeros((4, 5, 6, 8), "f4"), np.zeros((8, 12), "f4")
    assert plan_for(a, b, a @ b).sizes == (1, 1, 120, 12, 8)
    plan = plan_for(a, b[:, 0], a @ b[:, 0])
    assert (plan.swapped, plan.sizes, plan.spec.b.unit) == (True, (1, 1, 1, 120, 8), "k")


@pytest.mark.parametrize(
    ("a", "start", "aligned"),
    [
        (np.zeros((8, 8), "f4"), True, True),
        (np.zeros((8, 8), "f4"), False, False),
        (np.zeros((8, 9), "f4")[:, :8], True, False),
        (np.zeros((8, 8), "f4")[:, :7], True, False),
        (np.zeros((8, 12), "f2"), True, False),
        (np.zeros((2, 65), "f4")[:, :64].reshape(2, 8, 8), True, False),
    ],
)
def test_vector_loads_need_the_start_the_strides_and_the_length(a, start, aligned):
    b = np.zeros((a.shape[-1], 8), a.dtype)
    assert plan_for(a, b, a @ b, aligned=(start, True)).spec.a.aligned == aligned
