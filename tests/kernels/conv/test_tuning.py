"""Races, threads and other processes."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernels
import nbtune
from benchmarks._depthwise_layers import strategies
from benchmarks._depthwise_sizes import races
from tests.kernels.conv.cases import Case
from tests.kernels.helpers import assert_close, both_devices


@both_devices
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_race_agrees_and_is_remembered(device, layout, recwarn):
    case = Case((1, 16, 9, 16), layout=layout)
    expected, bounds = case.expected()
    assert_close(kernels.depthwise(**case.arguments(device)), expected, **bounds)
    assert not [w for w in recwarn if issubclass(w.category, nbtune.TuningWarning)]
    call = case.bound(device)
    raced = [each for each in call.tuned.explain(*call.arguments.values()).results if each.time_ms]
    candidates = 3 if device == "cuda" else {"NHWC": 2, "NCHW": 1}[layout]
    assert len({result.candidate for result in raced}) == candidates


@both_devices
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("size", [1, 3, 7, 31, 63])
def test_pruning_leaves_a_few_configs_and_never_none(device, layout, size, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1}, raising=False)
    for shape, stride, dtype in [
        ((1, 1, 1, 1), 1, "f2"),
        ((1, 80, 200, 200), 1, "f4"),
        ((1, 9, 4, 999), 50, "f8"),
    ]:
        case = Case(
            shape, (size, size), (stride, stride), (size // 2,) * 2, layout=layout, dtype=dtype
        )
        meta = case.bound(device).arguments
        kept = [config for each in strategies(device == "cuda") for config in each.contenders(meta)]
        assert 1 <= len(kept) <= 7, case


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_more_cores_race_more_cuda_tilings(layout, monkeypatch):
    meta = Case((1, 16, 64, 64), (3, 3), layout=layout).bound("cuda").arguments
    meta["sizes"], raced = meta["sizes"]._replace(batch=512), []
    for cores in 1, 2, 4, 64:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, n=cores: range(n), raising=False)
        raced.append({(s.name, c) for s in strategies(True) for c in s.contenders(meta)})
    assert raced[0] == raced[1] < raced[2] < raced[3]
    tiles = strategies(True)[layout == "NCHW"]
    assert {(tiles.name, config) for config in tiles.configs} <= raced[3]


@both_devices
@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCL", "NLC"])
@pytest.mark.parametrize(
    ("channels", "stride", "dtype"), [(32, 1, "f4"), (96, 2, "f4"), (2048, 1, "f2")]
)
def test_sizes_share_a_dozen_races(device, layout, channels, stride, dtype):
    sizes = np.linspace(70, 330, 120).astype(int) if "H" in layout else LENGTHS
    assert len(races(layout, sizes, channels, stride, dtype, device)) <= 12


LENGTHS = sorted({*range(1, 40), *range(40, 4097, 61), 1000, 1004, 2048, 4096})


@both_devices
def test_a_new_size_takes_the_winner_of_its_class(device):
    kernels.depthwise(**Case((1, 16, 9, 16), layout="NHWC").arguments(device))
    case = Case((2, 16, 11, 16), layout="NHWC")
    call = case.bound(device)
    assert call.tuned.explain(*call.arguments.values()).source
    expected, bounds = case.expected()
    assert_close(kernels.depthwise(**case.arguments(device)), expected, **bounds)


def test_threads_call_at_once():
    cases = [Case((2, 32, 30 + n, 32), layout=("NCHW", "NHWC")[n % 2]) for n in range(4)]

    def repeat(case):
        arguments, (expected, bounds) = case.arguments("cpu"), case.expected()
        with nbtune.settings(mode="off"):
            first = kernels.depthwise(**arguments)
            assert_close(first, expected, **bounds)
            return all(np.array_equal(kernels.depthwise(**arguments), first) for _ in range(50))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(repeat, cases))


def python(script, **variables):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


FORK = """
import os, threading, numpy as np, kernels
from numba.core import event

def right():
    x, w = np.ones((4, 16, 40, 40), "f4"), np.ones((16, 3, 3), "f4")
    return (kernels.depthwise(x, w, device="cpu") == 9).all()

with event.install_recorder("numba:run_pass") as passes:
    assert right()
if os.fork() == 0:
    os._exit(0 if right() and threading.active_count() == 3 else 1)
print(os.wait()[1], right(), threading.active_count(), "compiled" if passes.buffer else "loaded")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_the_thread_count_and_a_second_process(tmp_path):
    for how in "compiled", "loaded":
        printed = python(FORK, NUMBA_NUM_THREADS="3", NBTUNE_CACHE_DIR=str(tmp_path))
        assert printed == ["0", "True", "3", how]


OTHER_PROCESSOR = """
import numpy as np
from kernels import _simd
{}
from tests.kernels.conv.cases import Case, check
for layout in "NCHW", "NHWC":
    check(Case((2, 48, 15, 37), layout=layout), "cpu", lambda choices: choices[::{}])
    half = Case((1, 21, 9, 20), stride=(2, 2), padding=(1, 1), layout=layout, dtype=np.float16)
    check(half, "cpu", lambda choices: choices[:1])
from tests.kernels.conv.forms import Form
for layout in ("NCDHW", "NLC") * (_simd.VECTOR_BYTES == 32):
    form = Form(layout, (2, 2, 3)[-len(layout) + 2 :], 2, 2, mode="reflect")
    form.draw(2, 21, *(4, 5, 43)[-len(layout) + 2 :]).check_backward("cpu")
print(_simd.VECTOR_BYTES)
"""
AS_AVX512 = """
for module in _simd, _simd.memory:
    module.VECTOR_BYTES, module.REGISTERS = 64, 32
"""


@pytest.mark.sweep
def test_the_tilings_for_avx512():
    """LLVM splits vectors that are wider than the host's."""
    assert python(OTHER_PROCESSOR.format(AS_AVX512, 1)) == ["64"]


@pytest.mark.sweep
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("features", "width"), [("", "16"), ("+avx,+avx2,+fma,+f16c", "32")])
def test_narrower_processors(features, width):
    variables = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    assert python(OTHER_PROCESSOR.format("", 4), **variables) == [width]


FAR_APART = """
import numpy as np
from kernels._operands import view
from nbtune.library import view_of
from tests.kernels.conv.cases import Case, check, each_strategy
from numba import cuda

far = 2**31 + 64
room = cuda.device_array(far + 1024, np.float16)
for layout in "NCHW", "NHWC":
    case = Case((2, 16, 5, 8), (2, 2), layout=layout, dtype=np.float16)
    near = case.arranged(case.x)
    for image, start in zip(near, (0, far)):
        room[start : start + image.size].copy_to_device(image.ravel())
    x = view(view_of(room), near.shape, (far, *(stride // 2 for stride in near.strides[1:])))
    print(len(check(case, "cuda", each_strategy, x=x)))
"""


@pytest.mark.sweep
def test_an_image_past_two_to_the_31_on_cuda():
    assert python(FAR_APART, STANDIN_MEMORY_BYTES=str(6 << 30)) == ["3", "3"]
