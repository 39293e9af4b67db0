"""The library as PyTorch's operators, with gradients, and `accelerate`. See docs/pytorch.md.

`_operator` has what all operators share. `_conv`, `_matmul` and `_reductions` define them, on the
public functions and the row programs of `_gradients`. `_layers` and `_race` are `accelerate`.
Importing this package does not import PyTorch; importing one of its modules may.
"""

from __future__ import annotations

import sys
from typing import TypeVar

Model = TypeVar("Model")

if sys.modules.get("torch"):  # An exported program can be loaded only once its operators exist.
    from . import _functions  # noqa: F401


def accelerate(model: Model, *, race: bool = True) -> Model:
    """Give a PyTorch model the library's depthwise convolutions and norms, in place.

    Each depthwise `Conv1d`, `Conv2d` and `Conv3d`, `LayerNorm` and `RMSNorm` becomes a subclass
    of itself, and keeps its parameters and hooks. `print(model)` shows those layers, and who won.

    Args:
        model: A `torch.nn.Module`.
        race: Whether each layer races PyTorch's own operator for each kind of input, and runs the
            winner. If not, it always runs the library's kernels.

    Returns:
        `model`.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(race, bool):
        raise TypeError(f"race must be True or False, not {race!r}")
    from ._layers import swap

    for module in model.modules():
        swap(module, race)
    return model
