"""The race between PyTorch's operator and ours, for one layer and one kind of input.

Each side runs as the layer would run it: through autograd if there is a backward pass, and with
all of its time on the host. So the arguments only describe tensors, which makes the timer the wall
clock on a GPU too, and lets a compiler ask before any tensor exists.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch

import nbtune
from nbtune.library import hide_from_dynamo

from .._operands import order_of
from ..reduction import power_of_two
from ._forms import ON_KERNELS, ON_PYTORCH, Options, memory_format
from ._operator import Tensor

F = TypeVar("F", bound=Callable[..., Any])

PYTORCH, KERNELS = "PyTorch", "kernels"

_MOST_WINNERS = 4096


class _Sample(NamedTuple):
    """A tensor, but for its values."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: str
    needs_grad: bool

    def __str__(self) -> str:
        order = f" order {self.order}" * (list(self.order) != sorted(self.order))
        return f"{self.dtype}{list(self.shape)}{order}{' grad' * self.needs_grad}"


def _key(meta: Mapping[str, Any]) -> str:
    """x's sizes are rounded up to powers of two."""
    x, *parameters = (each and _Sample(*each) for each in meta["samples"])
    x = x._replace(shape=tuple(map(power_of_two, x.shape)))
    words = [f"{meta['kind']}{meta['options']}", *map(str, filter(None, (x, *parameters)))]
    return ", ".join([*words, *[f"autocast {meta['autocast']}"] * bool(meta["autocast"])])


def _machine(meta: Mapping[str, Any]) -> str:
    """What else the winner depends on."""
    words = [f"torch {torch.__version__}"]
    if meta["place"] == "cpu":
        return ", ".join([*words, f"{torch.get_num_threads()} threads", f"on {meta['device']}"])
    cudnn = torch.backends.cudnn
    flags = [name for name in ("enabled", "benchmark", "deterministic") if getattr(cudnn, name)]
    return ", ".join([*words, torch.cuda.get_device_name(), " ".join(["cuDNN", *flags])])


def _rtol(meta: Mapping[str, Any]) -> float:
    """PyTorch may multiply float32 as TF32, and rounds more often than we do in 16 bits."""
    dtype = meta["autocast"] or meta["samples"][0][2]
    return {"float64": 1e-8, "float32": 1e-2}.get(dtype, 1e-1)


layers = nbtune.OperationSet("accelerate", key=[_key, _machine], rtol=_rtol)


@lru_cache(maxsize=2)
def _tensors(samples: tuple[Any, ...], place: str) -> list[Tensor]:
    """With random values, which are not drawn from the program's generator."""
    generator, made = torch.Generator(place).manual_seed(0), []
    for each in samples:
        if (tensor := each) is not None:
            shape, order, dtype, needs_grad = each
            tensor = torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=place)
            tensor.normal_(generator=generator).requires_grad_(needs_grad)
        made.append(tensor)
    return made


@lru_cache(maxsize=2)
def _gradient(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, place: str) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator(place).manual_seed(1), device=place)
    return torch.empty_strided(shape, strides, dtype=dtype, device=place).copy_(values)


@lru_cache(maxsize=1)
def _busywork(threads: int) -> Tensor:
    return torch.empty(threads << 15, dtype=torch.uint8, device="cpu")  # PyTorch's least for each.


def _run_a_neighbour(place: str) -> None:
    """In a model, PyTorch's threads still spin from the layer before, on cores that ours need."""
    if place == "cpu":
        _busywork(torch.get_num_threads()).fill_(1)


def _step(
    form: Callable[..., Tensor], options: Options, samples: Any, place: str, autocast: str | None
) -> list[Tensor]:
    """Run the passes that are needed. Returns what the two sides must agree on."""
    arrays = _tensors(samples, place)
    _run_a_neighbour(place)
    with torch.autocast(place, getattr(torch, autocast)) if autocast else contextlib.nullcontext():
        y = form(*arrays, options)
    if not y.requires_grad:
        return [y]
    dy = _gradient(y.shape, y.stride(), y.dtype, place)
    wanted = [each for each in arrays if each is not None and each.requires_grad]
    _run_a_neighbour(place)
    gradients = torch.autograd.grad(y, wanted, dy)
    if y.element_size() == 2:
        # PyTorch's LayerNorm on the CPU adds up its parameters' gradients in 16 bits, and over
        # thousands of rows is off by a sixth.
        gradients = gradients[: int(arrays[0].requires_grad)]
    return [y, *gradients]


@lru_cache(maxsize=2)
def _keeps_layout(options: Options, samples: Any, place: str, autocast: str | None) -> bool:
    """Whether our convolution's result is contiguous wherever PyTorch's is."""
    y = _step(ON_PYTORCH["conv"], options, samples, place, autocast)[0]
    ours = memory_format(*_tensors(samples, place)[:2])
    return not y.is_contiguous() or y.is_contiguous(memory_format=ours)


@layers.candidate(name=PYTORCH)  # The first runs wherever there can be no race.
def _on_pytorch(
    kind: str, options: Options, samples: Any, place: str, autocast: str | None, device: str | None
) -> list[Tensor]:
    return _step(ON_PYTORCH[kind], options, samples, place, autocast)


@layers.candidate(name=KERNELS)
def _on_kernels(
    kind: str, options: Options, samples: Any, place: str, autocast: str | None, device: str | None
) -> list[Tensor]:
    if kind == "conv" and not _keeps_layout(options, samples, place, autocast):
        raise nbtune.TuningError("PyTorch's result is contiguous, and the model may count on that")
    try:
        return _step(partial(ON_KERNELS[kind], device=device), options, samples, place, autocast)
    except (TypeError, ValueError) as error:  # Such as a filter that is too large for the library.
        raise nbtune.TuningError(str(error)) from error


def _asked_while_compiling(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_asked_while_compiling
def host_device() -> str:
    """Where the library runs a layer on the CPU: there, unless the user asks for the GPU."""
    return "cuda" if nbtune.current_settings().device == "cuda" else "cpu"


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@hide_from_dynamo
def _raced(kind: str, options: Options, arrays: Any, place: Any, autocast: Any) -> str | None:
    on_gpu = place.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return None
    samples = tuple(
        each and (tuple(each[0]), order_of(*each[:2]), _name(each[2]), each[3]) for each in arrays
    )
    device = None if on_gpu else host_device()
    arguments = kind, options, samples, place.type, autocast and _name(autocast), device
    # The layer's caller may have switched autograd off, or be counting the tensors that it saves.
    with (
        torch.cuda.device(place) if on_gpu else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._DisableAutocast(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach),
    ):
        try:
            if (known := layers.explain(*arguments)).candidate is None:
                layers(*arguments)
                known = layers.explain(*arguments)
            # Mode "cached" would borrow the winner of the nearest key, which may be any layer's.
            return known.candidate and (known.candidate if known.results else PYTORCH)
        finally:
            for kept in (_tensors, _gradient, _keeps_layout):
                kept.cache_clear()


_winners: dict[tuple[Any, ...], tuple[str, Any]] = {}


@_asked_while_compiling
def winner(kind: str, options: Options, arrays: Any, place: Any, autocast: Any) -> str | None:
    """Who is to run a layer's call, or None if no race has settled that.

    Args:
        kind, options: As in `_forms`.
        arrays: For x, the weight and the bias: None, or the shape, the strides, the dtype, and
            whether a gradient is needed.
        place: Their `torch.device`.
        autocast: Its dtype, if it is on.
    """
    key, settings = (kind, options, arrays, place, autocast), nbtune.current_settings()
    name, then = _winners.get(key, (None, None))
    if then is not settings and (name := _raced(*key)) is not None:
        if len(_winners) >= _MOST_WINNERS:
            _winners.clear()
        _winners[key] = name, settings
    return name
