"""Registers the operators, and gives each public function's form for tensors by its name."""

from ._conv import depthwise, depthwise1d, depthwise3d
from ._matmul import matmul
from ._reductions import layer_norm, log_softmax, mean, rms_norm, softmax, sum

FUNCTIONS = {
    "depthwise1d": depthwise1d,
    "depthwise": depthwise,
    "depthwise3d": depthwise3d,
    "matmul": matmul,
    "sum": sum,
    "mean": mean,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
}
