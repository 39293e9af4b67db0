"""Whole models: forward passes against eager PyTorch and ONNX Runtime, and training.

The forward passes are at batch 1. The first run downloads all-MiniLM-L6-v2 and its ONNX export from
Hugging Face, 180 MB in all. Every contender goes from host arrays to host arrays, and is checked
against PyTorch's CPU first.

Training takes 20 steps with and without `kernels.accelerate`, whose losses must agree, and then
times further steps.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nbtune
from benchmarks import _minilm, _mobilenet
from benchmarks._harness import Report, Wrong, device_of, interleave, parser, place, ratios, threads
from nbtune import kernels

Calls = dict[str, Callable[[], Any]]

TOLERANCE = 1e-4  # as a share of the largest output
STEPS, LOSS_TOLERANCE = 20, 1e-4  # as a share of each step's loss

SENTENCES = (
    "How do I reset my password?",
    "The ferry to the island runs twice a day in winter, but the afternoon crossing is often "
    "cancelled when the wind comes from the north.",
    "A sourdough starter is a colony of wild yeast and bacteria that lives in flour and water. "
    "Bakers feed it every day, throw half of it away, and wait until it doubles in size before "
    "mixing a dough. The acids that build up during the slow rise give the bread its sharp taste, "
    "and they also keep it from going stale as quickly as a loaf made with packaged yeast. In a "
    "cold kitchen the whole process can take two days, so most people plan it around a weekend.",
)


def _session(model: Callable[[], str | bytes], device: str) -> Any:
    import onnxruntime

    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError(f"this build has no {provider}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    return onnxruntime.InferenceSession(model(), options, providers=[provider])


def _compare(report: Report, problem: str, calls: Calls, reference: Callable[[], Any]) -> None:
    """Check, time and report one input. PyTorch may enter several ways, and its best counts."""
    errors, expected = {}, None
    with report.attempt(f"the check of {problem} against PyTorch", optional=True):
        expected = reference()

    def is_right(name: str, call: Callable[[], Any]) -> bool:
        result = call()
        if expected is None:
            return bool(np.isfinite(result).all())
        errors[name] = float(np.abs(result - expected).max() / np.abs(expected).max())
        return errors[name] <= TOLERANCE

    timings = interleave(report.checked(problem, calls, is_right), report.options)
    gains = ratios(timings)
    if by_torch := [gains.pop(name) for name in list(gains) if name.startswith("vs PyTorch")]:
        gains["vs PyTorch"] = min(by_torch)
    row = {"problem": problem, **timings, **gains, "error": errors.get("kernels")}
    report.add(problem.partition(",")[0], **row)
    if by_torch and device_of(report.options) == "cpu":
        report.target(f"{problem}: speed against PyTorch", min(by_torch), at_least=1)
    if (gain := gains.get("vs ONNX Runtime")) and device_of(report.options) == "cpu":
        report.target(f"{problem}: speed against ONNX Runtime", gain, at_least=1.2)


def minilm(report: Report, device: str) -> None:
    sentences = report.options.sentence or SENTENCES[: 1 if report.options.tiny else None]
    inputs = None
    with report.attempt("MiniLM", optional=True):
        model = _minilm.pretrained()
        inputs = list(map(_minilm.tokenize, sentences))
    if inputs is None:
        return
    encoders = {"kernels": _minilm.on_kernels(model, partial(place, device=device))}
    if report.torch(device):
        encoders["PyTorch"] = _minilm.on_torch(model, device)
    with report.attempt("ONNX Runtime", optional=True):
        exported = partial(_minilm.download, "onnx/model.onnx", _minilm.ONNX_REPOSITORY)
        encoders["ONNX Runtime"] = _minilm.on_onnx(_session(exported, device))

    def reference(tokens: np.ndarray) -> np.ndarray:
        return _minilm.on_torch(model, "cpu")(tokens)

    for tokens in inputs:
        calls: Calls = {name: partial(encode, tokens) for name, encode in encoders.items()}
        _compare(report, f"MiniLM, {len(tokens)} tokens", calls, partial(reference, tokens))


def mobilenet(report: Report, device: str) -> None:
    random, size = np.random.default_rng(0), 8 if report.options.tiny else 224
    model = _mobilenet.seeded(random, 1 if report.options.tiny else None)
    nhwc = random.standard_normal((1, size, size, 3), np.float32)
    nchw = np.ascontiguousarray(nhwc.transpose(0, 3, 1, 2))
    ours = _mobilenet.on_kernels(model, partial(place, device=device))
    calls: Calls = {"kernels": partial(ours, nhwc)}
    if report.torch(device):
        calls["PyTorch NCHW"] = partial(_mobilenet.on_torch(model, device, False), nchw)
        calls["PyTorch channels_last"] = partial(_mobilenet.on_torch(model, device, True), nhwc)
    with report.attempt("ONNX Runtime", optional=True):
        session = _session(partial(_mobilenet.as_onnx, model, nchw.shape), device)
        calls["ONNX Runtime"] = lambda: session.run(None, {"images": nchw})[0]
    problem = f"MobileNetV2, {size} x {size}"
    _compare(report, problem, calls, lambda: _mobilenet.on_torch(model, "cpu", False)(nchw))


def train(name: str, channels_last: bool, report: Report, device: str) -> None:
    if not report.torch(device):
        return
    from benchmarks._training import lesson

    ours, theirs = (lesson(name, report.options.tiny).to(device, channels_last) for _ in range(2))
    kernels.accelerate(ours.model)
    steps: Calls = {"kernels": ours.trainer(), "PyTorch": theirs.trainer()}
    losses = np.array([[float(step()) for step in steps.values()] for _ in range(STEPS)])
    gap = float(np.abs(losses[:, 0] / losses[:, 1] - 1).max())
    problem = f"{name}, {list(ours.x.shape)}" + ", channels_last" * channels_last
    if not gap <= LOSS_TOLERANCE:
        raise Wrong(f"the losses of {problem} differ by {gap:.1e} of PyTorch's")
    layers = [layer for layer in ours.model.modules() if hasattr(layer, "winners")]
    won = sum("kernels" in layer.winners.values() for layer in layers)
    timings = interleave(steps, report.options)
    row = {"first loss": losses[0, 0], "last loss": losses[-1, 0], "losses differ by": gap}
    row |= {"layers won": f"{won} of {len(layers)}"}
    report.add("A step of training", problem=problem, **timings, **ratios(timings), **row)
    report.target(f"{problem}: a step against PyTorch", ratios(timings)["vs PyTorch"], at_least=1)


MODELS: dict[str, Callable[[Report, str], None]] = {
    "mobilenet": mobilenet,
    "minilm": minilm,
    "train-mobilenet": partial(train, "MobileNetV2", False),
    "train-mobilenet-last": partial(train, "MobileNetV2", True),
    "train-convnext": partial(train, "ConvNeXt block", False),
    "train-convnext-last": partial(train, "ConvNeXt block", True),
    "train-mamba": partial(train, "Mamba-style block", False),
}


def _options() -> argparse.Namespace:
    flags = parser(__doc__, samples=15)
    text = 'run only this one, or with "train" all the training'
    flags.add_argument("--model", choices=[*MODELS, "train"], help=text)
    flags.add_argument("--sentence", action="append", help="for MiniLM; may be repeated")
    flags.set_defaults(timing="wall")
    return flags.parse_args()


def main() -> None:
    options = _options()
    report, device = Report("Models", options), device_of(options)
    chosen = [name for name in MODELS if options.model in (None, name, name.partition("-")[0])]
    for name in report.mine(chosen):
        with report.attempt(name), nbtune.settings(device=device):
            MODELS[name](report, device)
    report.finish()


if __name__ == "__main__":
    main()
