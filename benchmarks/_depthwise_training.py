"""The forward and the backward pass, in one to three dimensions, against PyTorch's operators.

Both sides get the same tensors, add a bias, and allocate their results. Neither runs autograd.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks._depthwise_layers import CATALOGUE
from benchmarks._harness import Report, Timing, Wrong, device_of, interleave
from nbtune import kernels

FORWARD, BOTH = "forward", "forward and backward"
CHECKED_CHANNELS = 3


class Convolution(NamedTuple):
    """`shape` has the channels first. The padding is causal for a sequence, and else "same"."""

    shape: tuple[int, ...]
    kernel: int
    stride: int = 1
    dilation: int = 1
    calls: int = 1

    def __str__(self) -> str:
        options = [f"{n}{v}" for n, v in zip("ksd", self[1:4], strict=True) if v > 1]
        return " ".join(["x".join(map(str, self.shape)), *options])

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def padding(self) -> int:
        """Before each axis. PyTorch's users pad a sequence on both sides, and drop the end."""
        return (self.kernel - 1) * self.dilation // (1 if self.rank == 1 else 2)

    @property
    def options(self) -> dict[str, Any]:
        padding = "causal" if self.rank == 1 else self.padding
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation}


SUITES = {
    "training": tuple(
        Convolution(layer.shape("NCHW"), layer.kernel, layer.stride, layer.dilation, layer.calls)
        for layer in CATALOGUE
    ),
    "sequences": (
        Convolution((2, 1536, 2048), 4),  # Mamba, of 130 million and 2.8 billion parameters
        Convolution((1, 5120, 2048), 4),
        Convolution((16, 256, 500), 31),  # Conformer, medium and large
        Convolution((8, 512, 750), 31),
    ),
    "volumes": (
        Convolution((2, 54, 16, 56, 56), 3),  # X3D-M
        Convolution((2, 108, 16, 56, 56), 3, stride=2),
        Convolution((2, 216, 16, 14, 14), 3),
        Convolution((1, 64, 32, 32, 32), 5),  # MedNeXt
    ),
}


def _pytorchs(torch: Any, layer: Convolution, x: Any, w: Any, bias: Any, dy: Any) -> dict[str, Any]:
    stride, padding, dilation = (
        [n] * layer.rank for n in (layer.stride, layer.padding, layer.dilation)
    )
    options = stride, padding, dilation, False, [0] * layer.rank, len(w)
    length = dy.shape[-1]
    if layer.rank == 1:  # Not timed, though PyTorch's users pay for it.
        is_last, dy = dy.stride(1) == 1, torch.nn.functional.pad(dy, (0, layer.padding))
        dy = dy.mT.contiguous().mT if is_last else dy.contiguous()

    def forward() -> list[Any]:
        return [torch.convolution(x, w, bias, *options)[..., :length]]

    def both() -> list[Any]:
        backward = torch.ops.aten.convolution_backward
        return [*forward(), *backward(dy, x, w, [len(w)], *options, [True] * 3)]

    return {FORWARD: forward, BOTH: both}


def _ours(layer: Convolution, x: Any, w: Any, bias: Any, dy: Any, device: str) -> dict[str, Any]:
    convolve: Any = (kernels.depthwise1d, kernels.depthwise, kernels.depthwise3d)[layer.rank - 1]
    layout = ("NCL", "NCHW", "NCDHW")[layer.rank - 1]
    options: dict[str, Any] = layer.options | {"layout": layout, "device": device}

    def forward() -> list[Any]:
        return [convolve(x, w, bias=bias, **options)]

    return {
        FORWARD: forward,
        BOTH: lambda: [*forward(), *kernels.depthwise_backward(dy, x, w, **options)],
    }


def contenders(
    torch: Any, layer: Convolution, channels_last: bool, device: str
) -> dict[tuple[str, str], Callable[[], Any]]:
    """The calls by (who, what), each checked against float64 in channels from every part."""
    generator, channels = torch.Generator().manual_seed(0), layer.shape[1]
    values = torch.randn(1_000_003, generator=generator).to(device)

    def random(*shape: int, is_last: bool = False) -> Any:
        count = math.prod(shape)
        data = values.roll(count).repeat(count // len(values) + 1)[:count]
        return (
            data.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
            if is_last
            else data.view(shape)
        )

    image = [-(-size // layer.stride) for size in layer.shape[2:]]
    x, dy = (
        random(*layer.shape[:2], *sizes, is_last=channels_last)
        for sizes in (layer.shape[2:], image)
    )
    arrays = x, random(channels, 1, *[layer.kernel] * layer.rank), random(channels), dy.neg_()
    found = {"kernels": _ours(layer, *arrays, device), "PyTorch": _pytorchs(torch, layer, *arrays)}
    if device == "cuda":

        def without_cudnn(call: Callable[[], Any]) -> Any:
            with torch.backends.cudnn.flags(enabled=False):
                return call()

        found["cuDNN"] = found["PyTorch"]
        found["PyTorch"] = {
            name: partial(without_cudnn, call) for name, call in found["cuDNN"].items()
        }

    some = torch.linspace(0, channels - 1, CHECKED_CHANNELS).long().to(device)

    def parts(tensors: Sequence[Any], axes: Sequence[int]) -> list[Any]:
        return [
            each.index_select(axis, some).double() for each, axis in zip(tensors, axes, strict=True)
        ]

    expected = _pytorchs(torch, layer, *parts(arrays, (1, 0, 0, 1)))[BOTH]()
    for name, calls in found.items():
        for got, wanted in zip(parts(calls[BOTH](), (1, 1, 0, 0)), expected, strict=True):
            if (
                not (got - wanted).abs().max()
                <= (1e-4 if name == "kernels" else 1e-2) * wanted.abs().max()
            ):
                raise Wrong(f"the result of {name} is wrong")
    return {(name, what): call for name, calls in found.items() for what, call in calls.items()}


def _measure(
    report: Report, torch: Any, layer: Convolution, channels_last: bool
) -> dict[Any, Timing]:
    device = device_of(report.options)
    calls: Any = contenders(torch, layer, channels_last, device)
    if device == "cuda" and layer.rank == 1:
        source, target = (torch.ones(layer.shape, device=device) for _ in range(2))
        calls["copy", FORWARD] = lambda: target.copy_(source)
    return interleave(calls, report.options)


def add_to(report: Report, name: str, layouts: Sequence[str]) -> None:
    """One of the `SUITES`. Of `layouts`, only the place of the channels counts."""
    device, layers = device_of(report.options), SUITES[name]
    if not (torch := report.torch(device)):
        return
    if report.options.tiny:
        layers = (layers[0]._replace(shape=(1, 16, *[8] * layers[0].rank), dilation=1),)
    for layout in layouts:
        title = f"{name}, channels {'last' if layout[-1] == 'C' else 'first'}"
        results: list[Any] = []
        for layer in report.mine(layers):
            with report.attempt(f"{layer}, {title}"):
                timings = _measure(report, torch, layer, layout[-1] == "C")
                results.append({})
                for what in FORWARD, BOTH:
                    times = {who: timing for (who, kind), timing in timings.items() if kind == what}
                    peer = min(times[who].median for who in times.keys() & {"PyTorch", "cuDNN"})
                    results[-1][what] = {
                        "peer": peer,
                        **{who: t.median for who, t in times.items()},
                    }
                    gain = peer / times["kernels"].median
                    report.add(
                        f"{title}: {what}", layer=str(layer), calls=layer.calls, **times, gain=gain
                    )
        if len(results) == len(layers):
            _judge(report, title, layers, results)


def _judge(report: Report, title: str, layers: Sequence[Convolution], results: list[Any]) -> None:
    on_gpu, rank = device_of(report.options) == "cuda", layers[0].rank
    goal = 1.5 if on_gpu or (rank == 2 and title.endswith("last")) else 3
    for what in [BOTH] if rank == 2 else [FORWARD, BOTH]:
        rows = [each[what] for each in results]
        totals = {
            who: sum(layer.calls * row[who] for layer, row in zip(layers, rows, strict=True))
            for who in rows[0]
        }
        report.target(
            f"{title}: {what}, against the peer", totals["peer"] / totals["kernels"], at_least=goal
        )
        worst = min(row["peer"] / row["kernels"] for row in rows)
        report.target(f"{title}: {what}, worst layer", worst, at_least=1)
        if "copy" in totals:
            report.target(
                f"{title}: share of a copy's bandwidth",
                totals["copy"] / totals["kernels"],
                at_least=0.9,
            )
