"""What depthwise is compared with: a plain copy, PyTorch, cuDNN and ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from benchmarks._depthwise_layers import Layer
from benchmarks._harness import threads
from nbtune import kernels

Calls = dict[str, Callable[[], Any]]


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads())


def copies(torch: Any, x: np.ndarray, count: int, device: str) -> Calls:
    """Ways to copy `count` elements into existing memory. The fastest is the yardstick."""
    source, target = np.resize(x, count), np.ones(count, x.dtype)
    if device == "cuda":
        from numba import cuda

        here, there = cuda.to_device(source), cuda.to_device(target)
        return {"copy by the driver": lambda: there.copy_to_device(here)}
    own, *others = zip(*(np.array_split(each, threads()) for each in (target, source)), strict=True)

    def with_numpy() -> None:
        pending = [_helpers().submit(np.copyto, *part) for part in others]
        np.copyto(*own)
        for future in pending:
            future.result()

    calls: Calls = {"copy by NumPy": with_numpy}
    if torch:
        old, new = torch.from_numpy(source), torch.from_numpy(target)
        calls["copy by PyTorch"] = lambda: new.copy_(old)
    return calls


def allocating(
    torch: Any, layer: Layer, x: np.ndarray, w: np.ndarray, layout: str, device: str
) -> Calls:
    """Calls that return new NCHW tensors, which for NHWC are stored `channels_last`."""
    images, weights, options = torch.from_numpy(x), torch.from_numpy(w), layer.options
    if layout == "NHWC":
        images, weights = images.permute(0, 3, 1, 2), weights.permute(2, 0, 1)[:, None].contiguous()
    images, weights = images.to(device), weights.to(device)

    def with_torch() -> Any:
        return torch.conv2d(images, weights, groups=layer.channels, **options)

    def without_cudnn() -> Any:
        with torch.backends.cudnn.flags(enabled=False):
            return with_torch()

    def with_cudnn() -> Any:
        geometry = layer.padding, (layer.stride,) * 2, (layer.dilation,) * 2, layer.channels
        return torch.cudnn_convolution(images, weights, *geometry, True, False, False)

    peers = {"PyTorch": without_cudnn, "cuDNN": with_cudnn}
    return {
        "allocating": lambda: kernels.depthwise(images, weights, device=device, **options),
        **(peers if device == "cuda" else {"PyTorch": with_torch}),
    }


def onnx_runtime(layer: Layer, x: np.ndarray, w: np.ndarray, layout: str, out: Any) -> Calls:
    """ONNX Runtime into an existing output. It takes only NCHW, so it is given that for both."""
    if x.dtype != np.float32:
        return {}
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    axes = [layout.index(axis) for axis in "NCHW"]
    x, y = (
        np.ascontiguousarray(x.transpose(axes)),
        np.full([out.shape[a] for a in axes], np.nan, "f4"),
    )
    weights = w if layout == "NCHW" else w.transpose(2, 0, 1)[:, None]
    node = helper.make_node(
        "Conv",
        ["x", "w"],
        ["y"],
        group=layer.channels,
        pads=layer.padding * 2,
        strides=[layer.stride] * 2,
        dilations=[layer.dilation] * 2,
    )
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)]
        for name, array in (("x", x), ("y", y))
    )
    graph = helper.make_graph(
        [node], "layer", inputs, outputs, [numpy_helper.from_array(weights, "w")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def run(_keep: np.ndarray = x) -> np.ndarray:
        session.run_with_iobinding(binding)
        return y

    return {"ONNX Runtime": run}
