"""`@cuda.jit` kernels of numba-cuda-mlir. Their compiled code is not kept on disk."""

from __future__ import annotations

from typing import Any

from .._call import Meta, Placement
from .._gpu import numba_cuda
from .base import MAX_REGISTERS
from .jitted import Jitted, installed_version
from .kernel import CompiledKernel, Limits, linking, refuse_device_function


class MlirKernel(Jitted):
    is_kernel = needs_gpu = True
    never_stored = "numba-cuda-mlir cannot save its code"

    def __init__(self, dispatcher: Any) -> None:
        refuse_device_function(dispatcher)
        if dispatcher.targetoptions.get("experimental_ast_transforms"):
            raise TypeError(
                f"{dispatcher.__name__} uses experimental_ast_transforms, which compile its source "
                f"text and would undo its config's values; remove them, or tune a plain launcher"
            )
        super().__init__(dispatcher)

    def versions(self) -> dict[str, Any]:
        packages = ("numba-cuda-mlir", "nvidia-nvvm", "nvidia-nvjitlink", "nvidia-nvjitlink-cu12")
        return super().versions() | {"packages": {n: installed_version(n) for n in packages}}

    def typeof(self, operand: Any) -> Any:
        from numba_cuda_mlir.descriptor import typeof

        return typeof(operand)

    def machine(self, operands: Meta) -> Any:
        capability = numba_cuda().get_current_device().compute_capability
        return tuple(capability), operands.get(MAX_REGISTERS)

    def build(
        self, function: Any, names: tuple[str, ...], types: Any, operands: Meta, digest: Any
    ) -> CompiledKernel:
        options = dict(self.function.targetoptions)
        options["max_registers"] = operands.get(MAX_REGISTERS) or options["max_registers"]
        dispatcher = type(self.function)(function, targetoptions=options)
        with linking():
            dispatcher.compile_for(*types)
        return _MlirCode(names, dispatcher, types)


class _MlirCode(CompiledKernel):
    def __init__(self, names: tuple[str, ...], dispatcher: Any, types: Any) -> None:
        super().__init__(names)
        self._dispatcher, self._types = dispatcher, types

    def load(self) -> Limits:
        kernel, types = self._dispatcher, self._types
        resources = {
            "registers": kernel.get_regs_per_thread(types),
            "local_bytes": kernel.get_local_mem_per_thread(types),
            "shared_bytes": kernel.get_shared_mem_per_block(types),
        }
        # Its own launcher asks for more shared memory.
        return Limits(resources, kernel.get_max_threads_per_block(types), ask_for=int)

    def launch(self, placement: Placement, args: tuple[Any, ...]) -> None:
        grid, block, sharedmem, stream = placement
        self._dispatcher[grid, block, stream, sharedmem](*args)
