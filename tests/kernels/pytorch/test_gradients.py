"""The library under eager autograd and autocast."""

import warnings

import numpy as np
import pytest

import kernels
import nbtune
from tests import standin
from tests.kernels.pytorch.cases import CASES, USUAL, F, assert_same_step, each, step, torch
from tests.nbtune.helpers import run


@each(CASES, quick=["softmax", "layer_norm", "mean", "sum"])
def test_gradients_are_pytorchs(case):
    assert_same_step(case.ours, case.theirs, case.inputs(), 1e-12)


@each(USUAL, quick=["softmax", "layer_norm"])
def test_gradcheck(case):
    assert torch.autograd.gradcheck(case.ours, case.inputs(), fast_mode=True)


@each(USUAL)
@pytest.mark.standin
def test_gradients_on_the_gpu(case):
    with nbtune.settings(device="cuda"):
        assert_same_step(case.ours, case.theirs, inputs := case.inputs(torch.float32), 1e-5)
        y = case.ours(*inputs)
        with standin.counters() as counted:
            y.backward(torch.ones_like(y))
    assert counted.launches or case is USUAL["sum"]  # Its gradient is a view.


@each({name: USUAL[name] for name in ("layer_norm", "softmax")})
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_config_agrees_in_a_race(case, device):
    with nbtune.settings(mode="tune", device=device), warnings.catch_warnings():
        warnings.simplefilter("error", nbtune.TuningWarning)
        assert_same_step(case.ours, case.theirs, case.inputs(torch.float32), 1e-5)


@each(USUAL, quick=["softmax", "sum"])
def test_a_second_derivative_raises(case):
    """Also where the incoming gradient is a constant, so that only the inputs lead to it."""
    inputs = case.inputs()
    y = case.ours(*inputs)
    dy = torch.ones_like(y, requires_grad=case in (USUAL["sum"], USUAL["mean"]))
    for gradient in torch.autograd.grad(y, inputs, dy, create_graph=True):
        with pytest.raises(RuntimeError, match="no second derivative"):
            (gradient.sum() + inputs[0].sum()).backward(retain_graph=True)


@each({name: USUAL[name] for name in ("matmul", "depthwise", "layer_norm", "log_softmax")})
def test_the_gradient_of_a_sum_is_broadcast(case):
    ours, theirs = case.inputs(), case.inputs()
    case.ours(*ours).sum().backward()
    case.theirs(*theirs).sum().backward()
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs])


@pytest.mark.sweep
def test_layer_norm_keeps_its_precision_far_from_zero():
    case = USUAL["layer_norm"]
    x, weight, bias = case.inputs(torch.float32)
    assert_same_step(case.ours, case.theirs, [x + 1e4, weight, bias], 1e-5)


@pytest.mark.sweep
def test_a_norm_of_16_bits_with_float32_parameters():
    case = USUAL["layer_norm"]._replace(shapes=[(8192, 19), (19,), (19,)])
    x, weight, bias = case.inputs(torch.float32)
    found = assert_same_step(case.ours, case.theirs, [x.bfloat16(), weight, bias], 2**-8)
    assert [each.dtype for each in found] == [torch.bfloat16] * 2 + [torch.float32] * 2


@pytest.mark.sweep
def test_complex_gradients():
    random = torch.Generator().manual_seed(0)
    a, b = (torch.randn(3, 3, dtype=torch.complex128, generator=random) for _ in "ab")
    inputs = [a.requires_grad_(), b.real.clone().requires_grad_()]
    assert torch.autograd.gradcheck(lambda a, b: kernels.mean(kernels.matmul(a, b), 0), inputs)


@each({name: USUAL[name] for name in ("matmul", "depthwise", "softmax")})
def test_autocast_gives_pytorchs_dtypes(case):
    def mixed(function):
        return torch.autocast("cpu", torch.bfloat16)(function)

    inputs = case.inputs(torch.float32)
    y, *gradients = assert_same_step(mixed(case.ours), case.theirs, inputs, 2**-5)
    assert y.dtype == (torch.float32 if case is USUAL["softmax"] else torch.bfloat16)
    assert {each.dtype for each in gradients} == {torch.float32}
    y.add_(1)  # As `ReLU(inplace=True)` would.
    with torch.no_grad():
        assert mixed(case.ours)(*inputs).dtype == y.dtype


def test_parameters_are_taken_while_no_graph_is_recorded():
    class Largest(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: kernels.max(x))

    x = torch.nn.Parameter(torch.arange(4.0, dtype=torch.float64))
    for call in (torch.no_grad()(kernels.max), torch.inference_mode()(kernels.max), Largest.apply):
        assert call(x) == 3


def test_what_has_no_gradient_raises():
    x = torch.ones(3, 19, dtype=torch.float64, requires_grad=True)
    calls = [
        lambda: kernels.max(x),
        lambda: kernels.fuse(lambda x: x + 1)(x),
        lambda: kernels.softmax(x, out=torch.empty_like(x)),
        lambda: kernels.softmax(x, stream=0),
        lambda: kernels.matmul(np.ones((2, 3)), x),
        lambda: kernels.depthwise1d(x, x[:, None, :2], padding="causal", state=x.detach()[:, :1]),
        lambda: kernels.depthwise_backward(x.detach(), x, x[:, None, :1], layout="NCL"),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="requires grad"):
            call()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        kernels.softmax(torch.autograd.forward_ad.make_dual(x, x))


def test_mistakes_get_the_librarys_own_errors():
    x = torch.ones(2, 3, 19, dtype=torch.float64, requires_grad=True)
    with pytest.raises(np.exceptions.AxisError):
        kernels.sum(x, 3)
    with pytest.raises(ValueError, match="weight must have the shape"):
        kernels.layer_norm(x, x[0, :, 0])
    with pytest.raises(ValueError, match="stride must"):
        kernels.depthwise(x, x, stride=(1, 1, 1))


def test_a_changed_input_is_noticed_and_other_arrays_are_constants():
    x, weight, bias = USUAL["layer_norm"].inputs()
    y = kernels.layer_norm(changed := x + 0, weight, bias)
    changed.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    arrays = weight.detach().numpy(), bias.tolist()
    torch.testing.assert_close(
        step(lambda x: kernels.layer_norm(x, *arrays), [x]),
        step(lambda x: F.layer_norm(x, (19,), weight, bias), [x]),
    )


def test_pytorch_is_not_imported_for_those_who_have_not():
    script = """
import sys, pytest
from nbtune.kernels import *
with pytest.raises(ValueError):
    sum([1.0], 3, device="cpu")
with pytest.raises(TypeError, match="model must be a torch.nn.Module"):
    accelerate(None)
assert "torch" not in sys.modules
"""
    run(script)


def test_a_numpy_weight_may_be_any_view_and_change_before_the_backward_pass():
    x, dy = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8)
    weight = torch.randn(8)
    expected = torch.autograd.grad(torch.layer_norm(x, (8,), weight), x, dy)
    for array in (weight.numpy().copy(), weight.flip(0).numpy()[::-1]):
        y = kernels.layer_norm(x, array)
        array *= 5
        torch.testing.assert_close(torch.autograd.grad(y, x, dy), expected)


def test_a_gradient_may_be_sparse_or_a_lazy_negation():
    x, dy = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8)
    expected = torch.autograd.grad(torch.layer_norm(x, (8,)), x, dy)
    for given in (dy.to_sparse(), torch._neg_view(-dy)):
        torch.testing.assert_close(torch.autograd.grad(kernels.layer_norm(x), x, given), expected)


def test_a_convolutions_options_may_be_arrays_when_it_is_recorded():
    x, w = torch.randn(2, 3, 5, 6, requires_grad=True), torch.randn(3, 1, 3, 3)
    y = kernels.depthwise(x, w, torch.ones(2, dtype=int).numpy(), torch.tensor([1, 0]))
    torch.testing.assert_close(y, torch.conv2d(x, w, None, 1, (1, 0), 1, 3))


def test_a_fused_function_sees_a_class_attribute_start_to_need_a_gradient():
    class Holder:
        w = torch.ones(3)

    fused = kernels.fuse(lambda x: x + Holder.w * 2)
    assert fused(torch.ones(3), device="cpu").tolist() == [3, 3, 3]
    Holder.w.requires_grad_()
    with pytest.raises(TypeError, match="requires grad"):
        fused(torch.ones(3), device="cpu")
