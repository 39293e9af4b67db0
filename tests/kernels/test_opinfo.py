"""The reductions, products and fused spellings, on the samples of PyTorch's OpInfo database."""

import numpy as np
import pytest

import kernels
import nbtune
from kernels.fusion._arguments import leaves, mapped

from .fusion.conftest import interpreted  # noqa: F401

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def database(torch):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def samples(torch, database, name, dtypes):
    """(the operation, its arguments, its keywords), for every variant of it."""
    found = []
    for info in (each for each in database if each.name == name):
        for dtype in (getattr(torch, each) for each in dtypes):
            if dtype in info.supported_dtypes("cpu"):
                torch.manual_seed(0)
                given = info.sample_inputs("cpu", dtype, set_seed=False)
                found += [(info.op, (each.input, *each.args), each.kwargs) for each in given]
    assert found, name
    return found


REDUCING = "sum nansum prod mean nanmean var std amax amin argmax argmin any all logsumexp"
FUNCTIONAL = "gelu silu relu6 hardswish leaky_relu softplus layer_norm rms_norm linear normalize"
FUSED = (
    f"""
    {REDUCING} max min count_nonzero softmax log_softmax linalg.vector_norm matmul bmm
    add sub mul div pow lt clamp where masked_fill sigmoid rsqrt round
    transpose permute flatten squeeze unsqueeze expand view chunk split
""".split()
    + [f"nn.functional.{name}" for name in FUNCTIONAL.split()]
)
# What these samples ask for and `fuse` says that it cannot do.
REFUSALS = {
    **dict.fromkeys(("add", "sub"), "out of bounds for uint8"),
    **{f"nn.functional.{name}_norm": "eps must not be negative" for name in ("layer", "rms")},
    "div": "rounding_mode='trunc'",
    "linalg.vector_norm": "a norm of order",
    "nn.functional.normalize": "a norm of order",
}


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", FUSED)
def test_fused(torch, database, name):
    compared = 0
    for op, args, kwargs in samples(torch, database, name, ["float32", "uint8"]):
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]

        def function(*arrays, op=op, given=(args, kwargs)):
            arrays[0].dim()  # It is PyTorch's code, even where NumPy could read the call.
            rest = iter(arrays)
            args, kwargs = mapped(given, lambda v: next(rest) if torch.is_tensor(v) else v)
            result = op(*args, **kwargs)
            return tuple(result) if isinstance(result, tuple) else result

        label = f"{[(x.dtype, x.shape) if torch.is_tensor(x) else x for x in args]} {kwargs}"
        try:
            ours = kernels.fuse(function)(*tensors)
        except (TypeError, ValueError, OverflowError) as error:
            assert REFUSALS.get(name, "no refusal") in str(error), f"{label}: {error}"
            continue
        torch.testing.assert_close(
            ours,
            function(*tensors),
            rtol=1e-4,
            atol=1e-4,
            equal_nan=True,
            msg=lambda text, label=label: f"{label}: {text}",
        )
        compared += 1
    assert compared


def as_numpys(name, x, dim=None, keepdim=False, unbiased=True, correction=None):
    """Our options for PyTorch's."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if isinstance(dim, tuple | list) and not (x.ndim and (dim or name in ("any", "all"))):
        dim = None
    options = {"axis": dim, "keepdims": keepdim}
    if name in ("var", "std"):
        options["ddof"] = int(unbiased) if correction is None else correction
    return options


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("std", "any", "logsumexp", "nanmean")),
        *((name, "complex64") for name in ("prod", "matmul")),
    ],
)
def test_public_functions(torch, database, name, dtype):
    for op, args, kwargs in samples(torch, database, name, [dtype]):
        if kwargs.get("dtype") is not None:
            continue
        expected = op(*args, **kwargs)
        options = {} if name == "matmul" else as_numpys(name, *args, **kwargs)
        with nbtune.settings(mode="off", device="cpu"):
            ours = getattr(kernels, name)(*args[: 1 + (name == "matmul")], **options)
        np.testing.assert_allclose(ours, expected, 1e-4, 1e-4, err_msg=str(options), strict=True)
