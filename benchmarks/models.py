"""Whole forward passes at batch 1, on `kernels`, eager PyTorch and ONNX Runtime.

The first run downloads all-MiniLM-L6-v2 and its ONNX export from Hugging Face, 180 MB in all.
Every contender goes from host arrays to host arrays, and is checked against PyTorch first.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nbtune
from benchmarks import _minilm, _mobilenet
from benchmarks._harness import Report, device_of, interleave, parser, threads

TOLERANCE = 1e-4  # as a share of the largest output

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


def _session(model: str | bytes, device: str) -> Any:
    """An ONNX Runtime session, or None if this build of it cannot run on `device`."""
    import onnxruntime

    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    return onnxruntime.InferenceSession(model, options, providers=[provider])


def _placer(device: str) -> Callable[[np.ndarray], Any]:
    if device == "cpu":
        return np.asarray
    from numba import cuda

    return cuda.to_device


def _compare(report: Report, problem: str, calls: dict[str, Callable[[], Any]]) -> None:
    """Check, time and report one input. PyTorch may enter several ways, and its best counts."""
    torch_names = [name for name in calls if name.startswith("PyTorch")]
    expected = calls[torch_names[0]]()
    errors = {
        name: float(np.abs(call() - expected).max() / np.abs(expected).max())
        for name, call in calls.items()
    }
    for name, error in errors.items():
        if not error <= TOLERANCE:
            raise SystemExit(f"{problem}: {name} differs from PyTorch by {error:.1e}")
    timings = interleave(calls, report.options)
    ours = timings["kernels"]
    torch = min((timings[name] for name in torch_names), key=lambda timing: timing.median)
    ratios = {"against PyTorch": torch / ours}
    if "ONNX Runtime" in timings:
        ratios["against ONNX Runtime"] = timings["ONNX Runtime"] / ours
    table = problem.partition(",")[0]
    report.add(table, problem=problem, **timings, **ratios, error=f"{errors['kernels']:.1e}")
    if device_of(report.options) == "cpu":
        report.target(f"{problem}: speed against PyTorch", torch / ours, at_least=1)


def minilm(report: Report, device: str) -> None:
    model = _minilm.pretrained()
    encoders = {
        "kernels": _minilm.on_kernels(model, _placer(device)),
        "PyTorch": _minilm.on_torch(model, device),
    }
    if session := _session(_minilm.download("onnx/model.onnx", _minilm.ONNX_REPOSITORY), device):
        encoders["ONNX Runtime"] = _minilm.on_onnx(session)
    for tokens in map(_minilm.tokenize, report.options.sentence or SENTENCES):
        calls = {name: partial(encode, tokens) for name, encode in encoders.items()}
        _compare(report, f"MiniLM, {len(tokens)} tokens", calls)  # type: ignore[arg-type]


def mobilenet(report: Report, device: str) -> None:
    random = np.random.default_rng(0)
    model = _mobilenet.seeded(random)
    nhwc = random.standard_normal((1, 224, 224, 3), np.float32)
    nchw = np.ascontiguousarray(nhwc.transpose(0, 3, 1, 2))
    calls: dict[str, Callable[[], Any]] = {
        "kernels": partial(_mobilenet.on_kernels(model, _placer(device)), nhwc),
        "PyTorch NCHW": partial(_mobilenet.on_torch(model, device, False), nchw),
        "PyTorch channels_last": partial(_mobilenet.on_torch(model, device, True), nhwc),
    }
    if session := _session(_mobilenet.as_onnx(model, nchw.shape), device):
        calls["ONNX Runtime"] = lambda: session.run(None, {"images": nchw})[0]
    _compare(report, "MobileNetV2, 224 x 224", calls)


MODELS = {"minilm": minilm, "mobilenet": mobilenet}


def _options() -> argparse.Namespace:
    flags = parser(__doc__, samples=15)
    flags.add_argument("--model", choices=MODELS, help="run only this one")
    flags.add_argument("--sentence", action="append", help="for MiniLM; may be repeated")
    flags.set_defaults(timing="wall")
    return flags.parse_args()


def main() -> None:
    import torch

    options = _options()
    device, report = device_of(options), Report("Models", options)
    torch.set_num_threads(threads())
    torch.backends.cudnn.allow_tf32 = False
    with nbtune.settings(device=device):
        for name in [options.model] if options.model else MODELS:
            MODELS[name](report, device)
    report.finish()


if __name__ == "__main__":
    main()
