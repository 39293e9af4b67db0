"""A stand-in GPU: a CUDA driver that runs compiled PTX on the CPU. See docs/stand-in-gpu.md."""

from ._control import Fault, last_refusal, options, run_ptx, take_fault, take_unimplemented
from ._counters import Counters, counters, launch_count
from ._environment import activate, environment, has_real_gpu, is_active

__all__ = [
    "Counters",
    "Fault",
    "activate",
    "counters",
    "environment",
    "has_real_gpu",
    "is_active",
    "last_refusal",
    "launch_count",
    "options",
    "run_ptx",
    "take_fault",
    "take_unimplemented",
]
