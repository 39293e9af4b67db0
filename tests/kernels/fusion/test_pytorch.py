"""PyTorch's spellings mean under tracing what they mean in PyTorch."""

import math
import subprocess
import sys

import numpy as np
import pytest

import kernels

from .checks import normal

torch = pytest.importorskip("torch")
F = torch.nn.functional


def tensor(*shape, scale=1, dtype=torch.float32):
    return (torch.from_numpy(normal(*shape)) * scale).to(dtype)


SCOPE = {"torch": torch, "F": F, "np": np, "math": math, "kernels": kernels, "W": tensor(4, 5)}
ARGUMENTS = {
    "x": tensor(3, 4, 5),
    "m": tensor(5, 4),
    "v": tensor(5),
    "h": tensor(4, 5, dtype=torch.float16),
    "b": tensor(4, 5, dtype=torch.bfloat16),
    "i": tensor(4, 5, scale=50, dtype=torch.int8),
    "u": tensor(4, 5, scale=80).abs().to(torch.uint8),
    "odd": torch.tensor([math.nan, math.inf, -math.inf, -0.0, 2.5]),
    "s": 0.5,
    "n": 2,
}
LINES = """
    x.sum(dim=1), x.sum(1, True), torch.sum(x, (0, n), keepdim=True), u.sum(0), x.sum(())
    x.var(1), x.std(dim=-1, unbiased=False), torch.var(x, True), x.var(axis=0, correction=n)
    x.max(1), x.min(dim=-1, keepdim=True).indices, x.max(), torch.max(x, v), x.amax((0, 1))
    x.mean(dim=0, dtype=torch.float64), odd.nansum(), odd[::4].nanmean(), i.logsumexp(1)
    u.any(dim=0), (x > 0).all(dim=1), x.argmax(1, True), i.count_nonzero(), i[:2].prod(0)
    x.norm(dim=-1), torch.linalg.vector_norm(x, 1, 0), F.normalize(x), torch.norm(h)
    x.norm(p=1), x.norm(math.inf, (0, 1)), torch.linalg.vector_norm(x, n, (0, 2), True)
    F.gelu(x), F.gelu(h, approximate="tanh"), F.silu(x), F.relu(i), F.relu6(x * 9), x.sigmoid()
    F.leaky_relu(x, s), F.softplus(x * 30), F.hardswish(x * 3), F.hardtanh(x), F.dropout(x, 0)
    F.softmax(x, dim=1), x.log_softmax(-1), torch.softmax(h, 0, torch.float32), b.softmax(-1)
    F.layer_norm(x, (4, 5)), F.layer_norm(x, (5,), v, W[0], s), F.rms_norm(x * 1e-4, [5], v)
    F.linear(x, W, m[0]), torch.matmul(x, m), W.matmul(m), x.bmm(x.mT), W @ m, W * v - W, W * s
    i.abs() / 3, i * s, i * x, u + i, h * v.double().sum(), h + b, i.sqrt(), (x > 0) * n
    i + x.sum(), x.where(x > 0, v), x.dtype == torch.float32, x.round(decimals=1).abs()
    h.mul(1e5) / 1e5, h == 0.1, (x > 0) ** 2, torch.add(x, v, alpha=s), torch.pow(n, x), 1 - b
    torch.clamp(x, min=s), i.clamp(max=s), x.clamp_min(v), torch.where(x > 0, i, s)
    x.masked_fill(v > 0, -math.inf), torch.where(v > 0, 1.0, 0), torch.full_like(i, n), x.erf()
    x.abs().rsqrt(), i.reciprocal(), i.floor(), (x * 9).round(), i.div(7, rounding_mode="floor")
    x.transpose(1, 2), m.transpose(0, 1), m.t(), x.permute(2, 0, 1), torch.permute(x, (1, 0, 2))
    x.view(x.size(0), -1), x.flatten(1), x.unsqueeze(-1).squeeze((0, 3)), v.expand(n, -1), W[:n] + v
    x.chunk(3, -1), x.split(n, dim=1), torch.split(x, [1, 4], 2), x.mT.contiguous().view(-1)
    h.float().to(h.dtype), x.type_as(b), x.long(), x.dim(), x.numel(), x.size()
    (x * 2).relu_(), F.relu(x + 1, inplace=True), x.clone().masked_fill_(v > 0, s).add_(v)
"""


def assert_like_pytorch(function, *args):
    ours, theirs = kernels.fuse(function)(*args), function(*args)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("line", [line.strip() for line in LINES.strip().splitlines()])
def test_like_pytorch(interpreted, line):
    function = eval(f"lambda {', '.join(ARGUMENTS)}: ({line})", SCOPE)
    assert_like_pytorch(function, *ARGUMENTS.values())


def test_modules_are_traced_and_follow_their_weights(interpreted):
    nn = torch.nn
    model = nn.Sequential(
        nn.LayerNorm(5), nn.Linear(5, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 3)
    )
    fused, x = kernels.fuse(lambda x: model(x)), ARGUMENTS["x"]
    with torch.no_grad():
        model.eval()
        assert [step.kind for step in fused.plan(x).steps] == [
            "reduce_broadcasted",
            *["matmul"] * 2,
        ]
        for _ in range(2):
            torch.testing.assert_close(fused(x), model(x))
            model[1].weight *= 2


@pytest.mark.sweep
def test_on_the_real_kernels(untuned):
    def block(x, w):
        y = F.silu(F.conv2d(x, w, padding=1, groups=x.size(1)))
        return y.flatten(2).max(dim=2).values / y.std((2, 3))

    fused, arrays = kernels.fuse(block), (tensor(2, 4, 6, 7), tensor(4, 1, 3, 3))
    torch.testing.assert_close(fused(*arrays, device="cpu"), block(*arrays))


def test_a_plan_made_from_a_parameter_under_no_grad_does_not_cut_a_later_graph(interpreted):
    w, x = torch.nn.Parameter(torch.ones(3)), torch.ones(3)
    scaled = kernels.fuse(lambda x: x * (w * 2))
    with torch.no_grad():
        assert scaled(x).tolist() == [2, 2, 2]
    with pytest.raises(TypeError, match="requires grad"):
        scaled(x)


def test_convolutions_of_every_rank_have_pytorchs_shapes():
    for rank in (1, 2, 3):
        layer, x = (
            getattr(torch.nn, f"Conv{rank}d")(4, 8, 3, 2, 1, groups=4),
            tensor(2, 4, *[7] * rank),
        )
        with torch.no_grad():
            assert f"-> float32{list(layer(x).shape)}" in str(kernels.fuse(layer).plan(x))


@pytest.mark.parametrize("call", ["var(1)", "std()", "max(1)", "transpose(0, 1)"])
def test_what_numpy_can_read_keeps_its_meaning_and_warns_of_tensors(interpreted, call):
    function, m = eval(f"lambda m: m.{call}"), ARGUMENTS["m"]
    with pytest.warns(UserWarning, match="NumPy's meaning, which is not PyTorch's"):
        result = kernels.fuse(function)(m)
    np.testing.assert_allclose(result, function(m.numpy()), 1e-6)


@pytest.mark.filterwarnings("error")
def test_a_captured_tensor_does_not_make_numpy_code_pytorchs(interpreted):
    weights, x = SCOPE["W"], ARGUMENTS["x"]
    result = kernels.fuse(lambda x: (weights * x).var(axis=1))(x)
    torch.testing.assert_close(result, (weights * x).var(1, correction=0))


@pytest.mark.parametrize(
    ("code", "operation"),
    [
        ("torch.cumsum(x, 0)", "PyTorch's cumsum"),
        ("x.abs().topk(2)", "Tensor.topk"),
        ("x.size(0) * x.item()", "Tensor.item"),
        ("F.dropout(x)", "dropout while training"),
        ("F.softmax(x)", "softmax without dim="),
        ("x.to('cuda')", r"Tensor.to\('cuda'\)"),
        ("x.view(torch.int32)", "a view as another dtype"),
        ("x.relu_()", "writing to an argument"),
        ("x.clone(memory_format=torch.channels_last)", "this call of Tensor.clone"),
        ("np.sort(x * x.size)", "np.sort"),
    ],
)
def test_the_rest_is_refused_by_name(code, operation):
    with pytest.raises(TypeError, match=f'(?s)cannot trace {operation}.*File "<string>"'):
        kernels.fuse(eval(f"lambda x: {code}", SCOPE))(ARGUMENTS["x"])


@pytest.mark.sweep
def test_the_spellings_do_not_import_pytorch():
    script = """
import sys, numpy as np
from nbtune import kernels
plan = kernels.fuse(lambda x: x.sum(dim=0, keepdim=True) / 2).plan(np.ones((2, 3), int))
assert "float32[1, 3]" in str(plan) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_pytorchs_code_finds_that_its_arrays_are_tensors(interpreted):
    def function(x, bias):
        y = F.relu(x + bias if isinstance(bias, torch.Tensor) else x)
        return y * (torch.is_tensor(y) + 2 * isinstance(y, (int, torch.Tensor)))

    for bias in (ARGUMENTS["v"], None):
        assert_like_pytorch(function, ARGUMENTS["x"], bias)


@pytest.mark.parametrize(
    "question", ["isinstance(x, torch.Tensor)", "torch.is_tensor(x)", "x.dtype == torch.float32"]
)
def test_numpys_code_that_asks_for_pytorch_warns_of_tensors(interpreted, question):
    with pytest.warns(UserWarning, match="gives this function NumPy's meaning, in which"):
        kernels.fuse(eval(f"lambda x: x + ({question})", SCOPE))(ARGUMENTS["x"])


def test_what_was_computed_from_parameters_is_not_cut_from_a_later_graph(interpreted):
    class Holder:
        weight = torch.nn.Parameter(tensor(5))

    frozen, x = tensor(5), ARGUMENTS["x"]
    of_class = kernels.fuse(lambda x: x + Holder.weight * 2)
    of_frozen = kernels.fuse(lambda x: x + frozen * 2)
    with torch.no_grad():
        of_class(x)
    of_frozen(x)
    frozen.requires_grad_()
    for fused in (of_class, of_frozen):
        with pytest.raises(TypeError, match="requires grad"):
            fused(x)


def test_what_was_computed_under_autocast_stays_there(interpreted):
    a, b, x = tensor(4, 4), tensor(4, 5), ARGUMENTS["x"]
    fused = kernels.fuse(lambda x: x + (a @ b).float())
    for is_on in (True, False, True):
        with torch.autocast("cpu", enabled=is_on):
            torch.testing.assert_close(fused(x), x + (a @ b).float())
