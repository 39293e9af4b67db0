"""One block of each of the benchmark's models, with seeded weights, against float64 NumPy."""

import math

import numpy as np
import pytest

import kernels
from benchmarks import _minilm, _mobilenet
from tests.kernels.helpers import assert_close

from .checks import normal

pytestmark = [
    pytest.mark.usefixtures("untuned"),
    pytest.mark.parametrize("device", ["cuda", pytest.param("cpu", marks=pytest.mark.sweep)]),
]


def normalised(x, weight, bias):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * weight + bias


def encoder_layer(x, layer, heads):
    mixed = []
    parts = np.split(x @ layer.qkv[0] + layer.qkv[1], 3, axis=1)
    for q, k, v in zip(*(np.split(part, heads, axis=1) for part in parts), strict=True):
        weights = np.exp(q @ k.T / math.sqrt(q.shape[1]))
        mixed.append(weights / weights.sum(1, keepdims=True) @ v)
    x = normalised(x + np.hstack(mixed) @ layer.mix[0] + layer.mix[1], *layer.first_norm)
    hidden = x @ layer.expand[0] + layer.expand[1]
    hidden *= (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2
    return normalised(x + hidden @ layer.shrink[0] + layer.shrink[1], *layer.second_norm)


@pytest.mark.sweep
def test_a_layer_of_minilm(device):
    width, heads = 384, 12
    shapes = [
        (width, 3 * width),
        (width, width),
        (width,),
        (width, 4 * width),
        (4 * width, width),
        (width,),
    ]
    layer = _minilm.Layer(
        *(
            (
                normal(*shape, seed=i) / math.sqrt(math.prod(shape[:-1])),
                normal(shape[-1], seed=i + 9),
            )
            for i, shape in enumerate(shapes)
        )
    )
    x, fused = normal(8, width), kernels.fuse(_minilm.block)
    steps = fused.plan(x, layer, heads, 1e-12).steps
    assert [step.operations[0] for step in steps] == [
        *("matmul", "matmul", "softmax", "matmul", "matmul", "layer_norm"),
        *("matmul", "matmul", "layer_norm"),
    ]
    expected = encoder_layer(x.astype(float), layer, heads)
    assert_close(fused(x, layer, heads, 1e-12, device=device), expected, rtol=2e-5, atol=2e-5)


def inverted_residual(x, block):
    y = np.pad(
        np.clip(x @ block.expand[0] + block.expand[1], 0, 6), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    _, rows, columns, _ = x.shape
    y = sum(
        y[:, i : i + rows, j : j + columns] * block.filter[0][i, j] for i, j in np.ndindex(3, 3)
    )
    return x + np.clip(y + block.filter[1], 0, 6) @ block.shrink[0] + block.shrink[1]


def test_a_block_of_mobilenet(device):
    block = _mobilenet.seeded_block(np.random.default_rng(0), 24, 6, 24, stride=1)
    x, fused = normal(1, 7, 7, 24) * 3, kernels.fuse(_mobilenet.block)
    assert [step.operations for step in fused.plan(x, block).steps] == [
        ("matmul", "add", "clip"),
        ("depthwise", "add", "clip"),
        ("matmul", "add", "add"),
    ]
    expected = inverted_residual(x.astype(float), block)
    assert_close(fused(x, block, device=device), expected, rtol=2e-5, atol=2e-5)
