"""MobileNetV2 with seeded weights, on `kernels` and on its peers.

Batch normalisation is folded into the weights for all of them, as it is for any deployment.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtune import kernels

Array = Any
Pair = tuple[Array, Array]  # weight and bias

# Expansion, channels, blocks and first stride: table 2 of Sandler et al., arXiv:1801.04381.
STAGES = (
    *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
    *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
)
STEM_CHANNELS, HEAD_CHANNELS, CLASSES = 32, 1280, 1000


class Block(NamedTuple):
    """Products' weights are (inputs, outputs), and filters are (3, 3, channels)."""

    expand: Pair | None
    filter: Pair
    shrink: Pair
    stride: int

    @property
    def is_residual(self) -> bool:
        inputs = self.expand[0].shape[0] if self.expand else self.shrink[0].shape[0]
        return self.stride == 1 and inputs == self.shrink[0].shape[1]


class Model(NamedTuple):
    stem: Pair  # (3, 3, 3, channels)
    blocks: list[Block]
    head: Pair
    classifier: Pair


def _seeded_pair(random: np.random.Generator, *shape: int, gain: float = 2.0) -> Pair:
    """Scaled so that activations neither die out nor all saturate."""
    weight = random.normal(0, math.sqrt(gain / math.prod(shape[:-1])), shape)
    return weight.astype(np.float32), random.normal(0, 0.1, shape[-1]).astype(np.float32)


def seeded_block(
    random: np.random.Generator, inputs: int, expansion: int, outputs: int, stride: int
) -> Block:
    hidden = inputs * expansion
    return Block(
        _seeded_pair(random, inputs, hidden) if expansion > 1 else None,
        _seeded_pair(random, 3, 3, hidden),
        _seeded_pair(random, hidden, outputs, gain=0.5),
        stride,
    )


def seeded(random: np.random.Generator, stages: int | None = None) -> Model:
    """The whole network, or one with only its first `stages`."""
    blocks, inputs = [], STEM_CHANNELS
    for expansion, outputs, count, stride in STAGES[:stages]:
        for number in range(count):
            blocks.append(seeded_block(random, inputs, expansion, outputs, 1 if number else stride))
            inputs = outputs
    return Model(
        _seeded_pair(random, 3, 3, 3, STEM_CHANNELS),
        blocks,
        _seeded_pair(random, inputs, HEAD_CHANNELS),
        _seeded_pair(random, HEAD_CHANNELS, CLASSES, gain=1.0),
    )


def _converted(model: Model, convert: Callable[[Pair], Pair]) -> Model:
    blocks = [
        Block(expand and convert(expand), convert(filters), convert(shrink), stride)
        for expand, filters, shrink, stride in model.blocks
    ]
    return Model(convert(model.stem), blocks, convert(model.head), convert(model.classifier))


def _activated(x: Array, pair: Pair) -> Array:
    return np.clip(x @ pair[0] + pair[1], 0, 6)


def block(x: Array, weights: Block) -> Array:
    """One inverted residual, for `x` of (batch, rows, columns, channels)."""
    y = _activated(x, weights.expand) if weights.expand else x
    y = kernels.depthwise(y, weights.filter[0], weights.stride, 1, layout="NHWC")
    y = np.clip(y + weights.filter[1], 0, 6) @ weights.shrink[0] + weights.shrink[1]
    return y + x if weights.is_residual else y


def on_kernels(model: Model, place: Callable[[Array], Array]) -> Callable[[np.ndarray], Array]:
    """NHWC images to scores. `place` puts a weight where the model is to run."""
    # The first layer is a product with each pixel's 27 inputs, which filters of a single 1 gather.
    pickers = place(np.tile(np.eye(9, dtype=np.float32).reshape(3, 3, 9), 3))
    by_channel = model.stem[0].transpose(2, 0, 1, 3).reshape(27, -1)
    model = model._replace(stem=(by_channel, model.stem[1]))
    stem, blocks, head, classifier = _converted(model, lambda p: (place(p[0]), place(p[1])))

    @kernels.fuse
    def classify(images: Array) -> Array:
        x = _activated(kernels.depthwise(images, pickers, 2, 1, layout="NHWC"), stem)
        for weights in blocks:
            x = block(x, weights)
        return _activated(x, head).mean(axis=(1, 2)) @ classifier[0] + classifier[1]

    return classify


def _as_filters(weight: np.ndarray) -> np.ndarray:
    """Any of the weights as (outputs, inputs of a group, rows, columns)."""
    weight = {2: weight[None, None], 3: weight[..., None, :], 4: weight}[weight.ndim]
    return np.ascontiguousarray(weight.transpose(3, 2, 0, 1))


def _forward(x: Any, model: Model, convolve: Callable[..., Any], add: Callable[..., Any]) -> Any:
    """The network up to its pooling, from a peer's `convolve(x, pair, stride, is_activated)`."""
    x = convolve(x, model.stem, 2, True)
    for each in model.blocks:
        y = convolve(x, each.expand, 1, True) if each.expand else x
        y = convolve(convolve(y, each.filter, each.stride, True), each.shrink, 1, False)
        x = add(y, x) if each.is_residual else y
    return convolve(x, model.head, 1, True)


def on_torch(model: Model, device: str, channels_last: bool) -> Callable[[np.ndarray], Array]:
    """The same in eager PyTorch. It takes NHWC images if `channels_last`, else NCHW."""
    import torch
    from torch.nn import functional

    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensors: dict[int, tuple[Array, Array]] = {}

    def convolve(x: Array, pair: Pair, stride: int, is_activated: bool) -> Array:
        if id(pair) not in tensors:
            filters = torch.from_numpy(_as_filters(pair[0])).to(device, memory_format=layout)
            tensors[id(pair)] = filters, torch.from_numpy(pair[1]).to(device)
        filters, bias = tensors[id(pair)]
        _, inputs, size, _ = filters.shape
        y = functional.conv2d(x, filters, bias, stride, size // 2, 1, x.shape[1] // inputs)
        return functional.hardtanh_(y, 0.0, 6.0) if is_activated else y

    weight, bias = (torch.from_numpy(a.T.copy()).to(device) for a in model.classifier)

    @torch.inference_mode()
    def classify(images: np.ndarray) -> Array:
        x = torch.from_numpy(images).to(device)
        x = _forward(
            x.permute(0, 3, 1, 2) if channels_last else x, model, convolve, torch.Tensor.add_
        )
        return functional.linear(x.mean((2, 3)), weight, bias).cpu().numpy()

    return classify


def as_onnx(model: Model, shape: tuple[int, ...]) -> bytes:
    """The same as an ONNX model, whose input "images" is NCHW of `shape`."""
    from onnx import TensorProto, helper, numpy_helper

    nodes: list[Any] = []
    constants: list[Any] = []

    def emit(op: str, *inputs: Any, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(constants)}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(op, names, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolve(x: str, pair: Pair, stride: int, is_activated: bool) -> str:
        filters = _as_filters(pair[0])
        group, pads = len(filters) if pair[0].ndim == 3 else 1, [filters.shape[-1] // 2] * 4
        y = emit("Conv", x, filters, pair[1], strides=[stride] * 2, pads=pads, group=group)
        return emit("Clip", y, np.float32(0), np.float32(6)) if is_activated else y

    features = _forward("images", model, convolve, lambda y, x: emit("Add", y, x))
    scores = emit("Gemm", emit("Flatten", emit("GlobalAveragePool", features)), *model.classifier)
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)]
        for name, sizes in (("images", shape), (scores, (shape[0], CLASSES)))
    ]
    graph = helper.make_graph(nodes, "MobileNetV2", ends[0], ends[1], constants)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
