"""The gradient through an activation that is fused into a convolution or a product."""

from __future__ import annotations

from collections.abc import Callable

import torch

from . import _gradients
from ._operator import Operator, Tensor

chain = Operator(
    "chain(Tensor kept, Tensor dy, str name, int[]? axes, str? device) -> Tensor",
    _gradients.chain,
    lambda kept, *_: torch.empty_like(kept),
)


def kept_result(activation: str | None, y: Tensor) -> Tensor | None:
    """The result, if the backward pass needs it."""
    return y if activation in _gradients.FROM_RESULT else None


def before_activation(
    activation: str | None,
    dy: Tensor,
    y: Tensor | None,
    unactivated: Callable[[], Tensor],
    device: str | None,
) -> Tensor:
    """The gradient of an activation's input. That input was never stored, and is computed again."""
    if activation is None:
        return dy
    return chain(unactivated() if y is None else y, dy, activation, None, device)
