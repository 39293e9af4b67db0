"""The sentence encoder all-MiniLM-L6-v2, a six-layer BERT, on `kernels` and on its peers."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbtune import kernels

Array = Any
Pair = tuple[Array, Array]  # weight and bias

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_REPOSITORY = "Xenova/all-MiniLM-L6-v2"


class Layer(NamedTuple):
    """Products' weights are (inputs, outputs). Queries, keys and values share one product."""

    qkv: Pair
    mix: Pair
    first_norm: Pair
    expand: Pair
    shrink: Pair
    second_norm: Pair


class Model(NamedTuple):
    words: np.ndarray
    positions: np.ndarray  # with the embedding of the first token type added
    norm: Pair
    layers: list[Layer]
    heads: int
    eps: float


def download(name: str, repository: str = REPOSITORY) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def pretrained() -> Model:
    from safetensors.numpy import load_file

    config = json.loads(Path(download("config.json")).read_text())
    tensors = load_file(download("model.safetensors"))

    def pair(*names: str) -> Pair:
        weights, biases = ([tensors[f"{n}.{part}"] for n in names] for part in ("weight", "bias"))
        return np.ascontiguousarray(np.concatenate(weights).T), np.concatenate(biases)

    def layer(prefix: str) -> Layer:
        qkv = pair(*(f"{prefix}.attention.self.{name}" for name in ("query", "key", "value")))
        attention = "attention.output.dense", "attention.output.LayerNorm"
        rest = *attention, "intermediate.dense", "output.dense", "output.LayerNorm"
        return Layer(qkv, *(pair(f"{prefix}.{name}") for name in rest))

    words, positions, types = (
        tensors[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    layers = [layer(f"encoder.layer.{n}") for n in range(config["num_hidden_layers"])]
    heads, eps = config["num_attention_heads"], config["layer_norm_eps"]
    return Model(words, positions + types[0], pair("embeddings.LayerNorm"), layers, heads, eps)


def tokenize(sentence: str) -> np.ndarray:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
    return np.array(tokenizer.encode(sentence, padding=None).ids)


def block(x: Array, layer: Layer, heads: int, eps: float) -> Array:
    """One layer, for `x` of (tokens, width)."""
    tokens, width = x.shape
    qkv = x @ layer.qkv[0] + layer.qkv[1]
    q, k, v = qkv.reshape(tokens, 3, heads, -1).transpose(1, 2, 0, 3)
    weights = kernels.softmax(q @ k.swapaxes(1, 2) * (1 / math.sqrt(width // heads)))
    mixed = (weights @ v).swapaxes(0, 1).reshape(tokens, width)
    x = kernels.layer_norm(mixed @ layer.mix[0] + layer.mix[1] + x, *layer.first_norm, eps)
    hidden = kernels.matmul(x, layer.expand[0], bias=layer.expand[1], activation="gelu")
    x = hidden @ layer.shrink[0] + layer.shrink[1] + x
    return kernels.layer_norm(x, *layer.second_norm, eps)


def on_kernels(model: Model, place: Callable[[Array], Array]) -> Callable[[np.ndarray], Array]:
    """Token numbers to a unit vector. `place` puts a weight where the model is to run."""
    layers = [Layer(*((place(w), place(b)) for w, b in layer)) for layer in model.layers]
    positions, weight, bias = map(place, (model.positions, *model.norm))

    @kernels.fuse
    def encode(words: Array, positions: Array) -> Array:
        x = kernels.layer_norm(words + positions[: len(words)], weight, bias, model.eps)
        for layer in layers:
            x = block(x, layer, model.heads, model.eps)
        mean = x.mean(axis=0)
        return mean / np.linalg.norm(mean)

    return lambda tokens: encode(model.words[tokens], positions)


def on_torch(model: Model, device: str) -> Callable[[np.ndarray], Array]:
    """The same in eager PyTorch, with its fused attention and no modules' overhead."""
    import torch
    from torch.nn import functional

    def tensor(array: np.ndarray) -> Array:
        return torch.from_numpy(np.ascontiguousarray(array)).to(device)

    layers = [Layer(*((tensor(w.T), tensor(b)) for w, b in layer)) for layer in model.layers]
    words, positions = tensor(model.words), tensor(model.positions)
    first_norm = tuple(map(tensor, model.norm))

    def normalised(x: Array, norm: tuple[Array, ...]) -> Array:
        return functional.layer_norm(x, x.shape[-1:], *norm, model.eps)

    @torch.inference_mode()
    def encode(tokens: np.ndarray) -> Array:
        count = len(tokens)
        x = normalised(words[tensor(tokens)] + positions[:count], first_norm)
        for layer in layers:
            qkv = functional.linear(x, *layer.qkv).view(1, count, 3, model.heads, -1)
            mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            mixed = mixed.transpose(1, 2).reshape(count, -1)
            x = normalised(functional.linear(mixed, *layer.mix).add_(x), layer.first_norm)
            hidden = functional.gelu(functional.linear(x, *layer.expand))
            x = normalised(functional.linear(hidden, *layer.shrink).add_(x), layer.second_norm)
        return functional.normalize(x.mean(0), dim=0).cpu().numpy()

    return encode


def on_onnx(session: Any) -> Callable[[np.ndarray], Array]:
    """The same from a session of the published ONNX export, which shares no code with the rest."""

    def encode(tokens: np.ndarray) -> Array:
        ids = tokens[None]
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    return encode
