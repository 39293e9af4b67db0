"""The registered operators, `torch.compile` and `torch.export`."""

import functools

import numpy as np
import pytest
from numba import cuda, njit

import kernels
import nbtune
from tests.kernels.pytorch.cases import AWKWARD, USUAL, assert_same_step, each, torch
from tests.nbtune.helpers import run

pytestmark = pytest.mark.filterwarnings("error:Dynamo")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Collects the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nbtune":
            self.found.setdefault(op, args)
        return op(*args, **kwargs or {})


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@each(USUAL)
def test_opcheck(case):
    inputs = case.inputs()
    with Calls() as forward:
        y = case.ours(*inputs)
    with Calls() as backward:
        y.backward(torch.ones_like(y))
    [(op, arguments)] = forward.found.items()
    torch.library.opcheck(op, arguments)
    for op, arguments in backward.found.items():
        torch.library.opcheck(op, [x.detach() if torch.is_tensor(x) else x for x in arguments])


@each(AWKWARD)
def test_the_operators_foresee_awkward_results(case):
    with Calls() as calls:
        assert_same_step(case.ours, case.theirs, case.inputs(), 1e-12)
    assert calls.found


@each(USUAL)
def test_a_whole_graph(case):
    compiled = torch.compile(case.ours, fullgraph=True, backend="aot_eager")
    assert_same_step(compiled, case.theirs, case.inputs(), 1e-12)


@each({name: USUAL[name] for name in ("depthwise1d", "matmul", "mean", "rms_norm")})
def test_one_graph_serves_every_size(case):
    compiled = torch.compile(case.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((11, "default"), (13, "fail_on_recompile")):
        shapes = [(size, *case.shapes[0][1:]), *case.shapes[1:]]
        with torch.compiler.set_stance(stance):
            assert_same_step(compiled, case.theirs, case._replace(shapes=shapes).inputs(), 1e-12)


@each(USUAL)
@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict):
    inputs = tuple(x.detach() for x in case.inputs())
    program = torch.export.export(Model(case.ours), inputs, strict=strict)
    assert "torch.ops.nbtune." in program.graph_module.code
    assert_same_step(program.module(), case.theirs, case.inputs(seed=1), 1e-12)


@pytest.mark.sweep
def test_autocast_in_a_graph():
    case = USUAL["matmul"]
    compiled = torch.compile(case.ours, fullgraph=True, backend="aot_eager")
    mixed = torch.autocast("cpu", torch.bfloat16)(compiled)
    y, *_ = assert_same_step(mixed, case.theirs, case.inputs(torch.float32), 2**-5)
    assert y.dtype == torch.bfloat16


@pytest.mark.sweep
def test_what_is_no_operator_cannot_be_exported():
    with pytest.raises(TypeError, match="not a PyTorch operator"):
        torch.export.export(Model(kernels.max), (torch.ones(3),))


@pytest.mark.sweep
def test_inductor():
    def block(depthwise, layer_norm, x, w, weight, bias):
        y = depthwise(x.permute(0, 3, 1, 2).sin(), w)
        return layer_norm(y.permute(0, 2, 3, 1), weight, bias).cos()

    conv, norm = USUAL["depthwise"], USUAL["layer_norm"]
    inputs = conv._replace(shapes=[(2, 5, 6, 19), (19, 1, 3, 3), (19,), (19,)]).inputs()
    sooner = {"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}
    ours = functools.partial(block, conv.ours, norm.ours)
    compiled = torch.compile(ours, fullgraph=True, options=sooner)
    assert_same_step(compiled, lambda *x: block(conv.theirs, norm.theirs, *x), inputs, 1e-12)


def _double(x, out, STEP):
    for i in range(len(x)):
        out[i] = 2 * x[i]


def _into_new(launch):
    return lambda x: (launch(x, out := torch.empty_like(x)), out)[1]


def _breaks():
    """Cold functions that double a vector, and are no operators."""
    on_cpu = nbtune.autotune(nbtune.space(STEP=[1, 2]))(njit(_double))
    on_gpu = nbtune.autotune(nbtune.space(STEP=[1, 2]))(cuda.jit(_double))
    return {
        "tuned": _into_new(on_cpu),
        "tuned on the GPU": _into_new(lambda x, out: on_gpu[1, 1](x, out)),
        "fused": kernels.fuse(lambda x: np.add(x, x)),
        "another function": lambda x: kernels.max(torch.stack([x, 2 * x]), 0),
        "out=": _into_new(lambda x, out: kernels.sum(torch.stack([x, x]), 0, out=out)),
    }


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.sweep] * (n != "tuned")) for n in _breaks()]
)
def test_all_else_is_a_clean_break(name):
    from torch._dynamo.convert_frame import input_codes

    double, graphs = _breaks()[name], []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    compiled = torch.compile(lambda x: double(x.exp()).log(), backend=backend)
    with nbtune.settings(mode="tune" if "tuned" in name else "off"):
        for x in torch.arange(6.0).view(2, 3):
            torch.testing.assert_close(compiled(x), x + np.log(2))
    assert ".exp()" in graphs[0] and ".log()" in graphs[-1]
    ours = (*nbtune.__path__, *kernels.__path__, "<nbtune")
    seen = [code for ref in input_codes.seen if (code := ref())]
    assert seen and not [code for code in seen if code.co_filename.startswith(ours)]


COLD = """
import sys
from nbtune.kernels import log_softmax, max  # Before PyTorch, so Dynamo is told of them later.
import torch

x = torch.randn(5, 77, requires_grad=True)
y = torch.compile(lambda a: log_softmax(a * 2) + 1, fullgraph=True, backend="aot_eager")(x)
expected = (x * 2).log_softmax(-1) + 1
torch.testing.assert_close(y, expected)
torch.testing.assert_close(*(torch.autograd.grad(each[0, 0], x) for each in (y, expected)))
assert torch.compile(max, backend="aot_eager")(x.detach()) == x.max()

class Model(torch.nn.Module):
    def forward(self, x):
        return log_softmax(x)

torch.export.save(torch.export.export(Model(), (x.detach(),)), sys.argv[1])
"""
LOAD = """
import sys, torch
from nbtune.kernels import accelerate

x = torch.randn(5, 77)
torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(x), x.log_softmax(-1))
"""


@pytest.mark.sweep
def test_a_cold_process_and_a_saved_program(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NBTUNE_DEVICE", "cpu")
    for script in (COLD, LOAD):
        run(script, str(tmp_path / "model.pt2"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_never_keeps_a_result_as_a_constant():
    from torch.fx.experimental.proxy_tensor import make_fx

    class Largest(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return kernels.max(x)

    def into(x):
        return kernels.sum(x, out=x.new_empty(()))

    x = torch.ones(3)
    for trace in (torch.jit.trace, lambda function, x: make_fx(function)(x)):
        for function in (kernels.max, into, kernels.fuse(lambda x: (x + 1, x + 2))):
            with pytest.raises(TypeError, match="keep its result as a constant"):
                trace(Model(function), x)
        assert trace(Model(kernels.sum), x)(x * 2) == 6
    assert torch.jit.trace(Model(Largest.apply), x)(x * 2) == 2
