"""Models in plain PyTorch for `kernels.accelerate` to change, and a loop that trains them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks._mobilenet import CLASSES, HEAD_CHANNELS, STAGES, STEM_CHANNELS

Tensor = Any


def _convolution(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> Any:
    convolve = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolve, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, expansion: int, outputs: int, stride: int) -> None:
        super().__init__()
        hidden, self.is_residual = inputs * expansion, stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *(_convolution(inputs, hidden) if expansion > 1 else ()),
            *_convolution(hidden, hidden, 3, stride, hidden),
            *_convolution(hidden, outputs)[:2],
        )
        # At 1, the network amplifies rounding: PyTorch's own two layouts drift 0.4% apart.
        nn.init.constant_(self.layers[-1].weight, 0.1 if self.is_residual else 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.is_residual else self.layers(x)


def mobilenet(stages: int | None = None) -> Any:
    """MobileNetV2 without its dropout, or only its first `stages`."""
    layers, inputs = _convolution(3, STEM_CHANNELS, 3, 2), STEM_CHANNELS
    for expansion, outputs, count, stride in STAGES[:stages]:
        for number in range(count):
            layers.append(InvertedResidual(inputs, expansion, outputs, 1 if number else stride))
            inputs = outputs
    layers += [*_convolution(inputs, HEAD_CHANNELS), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(HEAD_CHANNELS, CLASSES))


class ConvNeXtBlock(nn.Module):
    """Its layer scale starts at 1, since at the paper's 1e-6 no error would reach the loss."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.filter = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.expand = nn.Linear(channels, 4 * channels)
        self.shrink = nn.Linear(4 * channels, channels)
        self.scale = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.filter(x).permute(0, 2, 3, 1))
        y = self.scale * self.shrink(functional.gelu(self.expand(y)))
        return x + y.permute(0, 3, 1, 2)


class MambaBlock(nn.Module):
    """Mamba's norm, projections, causal convolution and gate. The selective scan is left out."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.filter = nn.Conv1d(2 * width, 2 * width, 4, padding=3, groups=2 * width)
        self.shrink = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y, gate = self.expand(self.norm(x)).chunk(2, -1)
        y = self.filter(y.transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)
        return x + self.shrink(functional.silu(y) * functional.silu(gate))


class Lesson(NamedTuple):
    """A model, and the one batch that it is to learn. Integer targets are classes."""

    model: Any
    x: Tensor
    target: Tensor
    rate: float

    def to(self, device: str, channels_last: bool = False) -> Lesson:
        layout = torch.channels_last if channels_last else torch.preserve_format
        x, target = (
            each.to(device, memory_format=layout) if each.ndim == 4 else each.to(device)
            for each in (self.x, self.target)
        )
        return self._replace(model=self.model.to(device, memory_format=layout), x=x, target=target)

    def trainer(self) -> Callable[[], Tensor]:
        """What takes one step of SGD, and gives the loss before it."""
        optimizer = torch.optim.SGD(self.model.parameters(), self.rate)
        is_block = self.target.is_floating_point()  # Inside a model, its input needs a gradient.
        measure = functional.mse_loss if is_block else functional.cross_entropy

        def step() -> Tensor:
            optimizer.zero_grad()
            loss = measure(self.model(self.x.detach().requires_grad_(is_block)), self.target)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step


def regression(model: Any, shape: tuple[int, ...], rate: float) -> Lesson:
    """A block learns to add a neighbour to each of its inputs."""
    x = torch.randn(shape)
    return Lesson(model, x, x + 0.5 * x.roll(1, -2), rate)


def lesson(name: str, is_tiny: bool) -> Lesson:
    """The same at every call."""
    torch.manual_seed(0)
    if name == "MobileNetV2":
        x = torch.randn((2, 3, 8, 8) if is_tiny else (8, 3, 128, 128))
        model, target = mobilenet(1 if is_tiny else None), torch.randint(CLASSES, x.shape[:1])
        return Lesson(model, x, target, rate=1e-4)
    if name == "ConvNeXt block":  # The first stage of ConvNeXt-T.
        shape = (2, 8, 7, 7) if is_tiny else (8, 96, 56, 56)
        return regression(ConvNeXtBlock(shape[1]), shape, shape[1] / 8)
    length, width = (9, 8) if is_tiny else (1024, 256)
    return regression(MambaBlock(width), (2 if is_tiny else 4, length, width), width / 8)
