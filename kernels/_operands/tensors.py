"""Whether PyTorch must see a call on tensors, which is asked without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

Test = Callable[[Sequence[Any]], bool]


def is_recorded(torch: Any, first: Any) -> bool:
    """Whether operators are being traced or counted, or `first` handles them itself."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or type(first).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def refuse_tracing() -> None:
    """For a call that is no operator: a graph that is being traced would keep its result."""
    core = sys.modules["torch"]._C
    # TorchScript calls an `autograd.Function` again, and forward mode is off inside one.
    is_scripting = core._is_tracing() and core._is_fwd_grad_enabled()
    has_modes = core._len_torch_dispatch_stack()
    if is_scripting or (has_modes and core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY)):
        raise TypeError(
            "this call is not one of PyTorch's operators, so the trace would keep its result as a "
            "constant; wrap it in torch.library.custom_op"
        )


class _Tests(dict[type, Test | None]):
    """For the type of a call's first input, what asks that of its inputs. None but for tensors."""

    def __missing__(self, kind: type) -> Test | None:
        torch: Any = sys.modules.get("torch")

        def test(inputs: Sequence[Any]) -> bool:
            return (
                (torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs))
                or torch._C._is_any_autocast_enabled()
                or is_recorded(torch, inputs[0])
            )

        if len(self) >= 1024:
            self.clear()
        return self.setdefault(kind, test if torch and issubclass(kind, torch.Tensor) else None)


needs_pytorch = _Tests()
