"""Calls of the differentiable functions, each beside the same in PyTorch's own operators."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

import kernels

torch = pytest.importorskip("torch")
F = torch.nn.functional

ACTIVATIONS = {name: getattr(F, name) for name in ("relu", "relu6", "gelu", "silu", "hardswish")}


class Case(NamedTuple):
    shapes: list
    ours: Callable
    theirs: Callable

    def inputs(self, dtype=torch.float64, seed=0):
        """Wide enough to reach both bends of relu6 and hardswish."""
        random = torch.Generator().manual_seed(seed)
        arrays = [2 * torch.randn(shape, generator=random) for shape in self.shapes]
        return [array.to(dtype).requires_grad_() for array in arrays]


def _product(*shapes, activation=None):
    def theirs(a, b, bias=0):
        return ACTIVATIONS.get(activation, torch.clone)(a @ b + bias)

    def ours(a, b, bias=None):
        return kernels.matmul(a, b, bias=bias, activation=activation)

    return Case(shapes, ours, theirs)


def _conv(*shapes, sides, activation=None, padding_mode="zeros", **options):
    """`sides` is the padding as `F.pad` takes it. The weights are given as PyTorch has them."""
    rank = len(shapes[1]) - 2
    name = ("depthwise1d", "depthwise", "depthwise3d")[rank - 1]
    is_last = options.get("layout", "").endswith("C")

    def ours(x, w, bias=None):
        if is_last:
            x, w = x.movedim(-rank - 1, -1).contiguous(), w[:, 0].movedim(0, -1)
        function = getattr(kernels, name)
        y = function(x, w, bias=bias, activation=activation, padding_mode=padding_mode, **options)
        return y.movedim(-1, -rank - 1) if is_last else y

    def theirs(x, w, bias=None):
        padded = F.pad(x, sides, padding_mode.replace("zeros", "constant"))
        window = options.get("stride", 1), 0, options.get("dilation", 1)
        y = getattr(F, f"conv{rank}d")(padded, w, bias, *window, x.shape[-rank - 1])
        return ACTIVATIONS.get(activation, torch.clone)(y)

    return Case(shapes, ours, theirs)


def _rows(name, shape, axis, **options):
    def theirs(x):
        axes = (
            axis if isinstance(axis, tuple) else tuple(range(x.ndim)) if axis is None else (axis,)
        )
        if name in ("sum", "mean"):
            return getattr(x, name)(axes, keepdim=options.get("keepdims", False))
        logs = x - x.logsumexp(axes, keepdim=True)
        return logs.exp() if name == "softmax" else logs

    return Case([shape], lambda x: getattr(kernels, name)(x, axis, **options), theirs)


def _norm(name, *shapes):
    def theirs(x, *parameters):
        return getattr(F, name)(x, (shapes[1:] or [x.shape[-1:]])[0], *parameters, eps=0.01)

    return Case(shapes, lambda *arrays: getattr(kernels, name)(*arrays, eps=0.01), theirs)


# One for each function.
USUAL = {
    "depthwise1d": _conv(
        (2, 3, 9), (3, 1, 4), (3,), padding="causal", sides=(3, 0), activation="silu"
    ),
    "depthwise": _conv((2, 3, 5, 6), (3, 1, 3, 3), (3,), padding=1, sides=[1] * 4),
    "depthwise3d": _conv((1, 2, 3, 4, 5), (2, 1, 2, 3, 3), (2,), padding=1, sides=[1] * 6),
    "matmul": _product((2, 3, 5), (5, 7), (7,), activation="gelu"),
    "sum": _rows("sum", (3, 4, 5), (0, -1)),
    "mean": _rows("mean", (3, 4, 5), 1, keepdims=True),
    "softmax": _rows("softmax", (3, 19), -1),
    "log_softmax": _rows("log_softmax", (3, 19), -1),
    "layer_norm": _norm("layer_norm", (2, 3, 19), (19,), (19,)),
    "rms_norm": _norm("rms_norm", (2, 3, 19), (19,)),
}
AWKWARD = {
    **{f"matmul {a}": _product((6, 5), (5, 7), (7,), activation=a) for a in ACTIVATIONS},
    "matmul of vectors": _product((5,), (5,), ()),
    "matmul vector by batch": _product((5,), (2, 5, 3), (2, 1)),
    "matmul batch by vector": _product((2, 3, 5), (5,)),
    "matmul broadcast": _product((2, 1, 3, 5), (4, 5, 2), (4, 1, 2)),
    "matmul of no rows": _product((0, 5), (5, 2), (2,)),
    "matmul transposed, with a number": Case(
        [(3, 5), (7, 5)],
        lambda x, w: kernels.matmul(x, w.T, bias=0.5, activation="silu"),
        lambda x, w: F.silu(x @ w.T + 0.5),
    ),
    "matmul by itself": Case([(4, 4)], lambda x: kernels.matmul(x, x), lambda x: x @ x),
    "sum of all": _rows("sum", (3, 4), None),
    "sum of a scalar": _rows("sum", (), -1),
    "mean of all": _rows("mean", (3, 4), None),
    "softmax of columns": _rows("softmax", (5, 3, 4), 0),
    "log_softmax of two axes": _rows("log_softmax", (5, 3, 4), (0, 2)),
    "layer_norm bare": _norm("layer_norm", (3, 19)),
    "layer_norm of one row": _norm("layer_norm", (19,), (19,), (19,)),
    "layer_norm of no rows": _norm("layer_norm", (0, 19), (19,), (19,)),
    "layer_norm of two axes": _norm("layer_norm", (3, 4, 5), (4, 5), (4, 5)),
    "layer_norm transposed, with only a bias": Case(
        [(19, 3), (19,)],
        lambda x, b: kernels.layer_norm(x.T, bias=b),
        lambda x, b: F.layer_norm(x.T, (19,), None, b),
    ),
    "rms_norm bare": _norm("rms_norm", (3, 19)),
    "depthwise1d unbatched, uneven": _conv((3, 9), (6, 1, 3), padding=((2, 1),), sides=(2, 1)),
    "depthwise1d last, circular": _conv(
        (2, 3, 9), (3, 1, 3), padding=2, sides=(2, 2), padding_mode="circular", layout="NLC"
    ),
    "depthwise same, strided": _conv(
        (2, 3, 6, 7), (6, 1, 3, 3), padding="same", stride=2, sides=(1, 1, 0, 1), activation="relu6"
    ),
    "depthwise last, reflect, dilated": _conv(
        *((2, 3, 6, 7), (3, 1, 3, 2), (3,)),
        **{"padding": (2, 1), "sides": (1, 1, 2, 2), "dilation": (2, 1)},
        **{"padding_mode": "reflect", "layout": "NHWC", "activation": "hardswish"},
    ),
    "depthwise3d last, valid": _conv(
        (2, 2, 3, 4, 5), (2, 1, 2, 2, 3), padding="valid", sides=[0] * 6, layout="NDHWC"
    ),
}
CASES = USUAL | AWKWARD


def each(cases, quick=()):
    """Parametrizes `case`. All but the `quick` ones are for the sweep."""
    marks = {name: () if name in quick else pytest.mark.sweep for name in cases}
    params = [pytest.param(case, id=name, marks=marks[name]) for name, case in cases.items()]
    return pytest.mark.parametrize("case", params)


def step(function, inputs, dtype=None):
    """The result, and the gradients for a fixed gradient of it that 16 bits hold exactly."""
    if dtype:
        inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    y = function(*inputs)
    dy = torch.randint(-16, 17, y.shape, generator=torch.Generator().manual_seed(1)) / 8
    return [y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))]


def assert_same_step(function, reference, inputs, tolerance):
    """Against float64, with `tolerance` as a share of each array's largest value."""
    found = step(function, inputs)
    for got, expected in zip(found, step(reference, inputs, torch.float64), strict=True):
        scale = float(expected.detach().abs().max()) if expected.numel() else 0
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance * scale)
    return found
