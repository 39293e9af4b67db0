"""What child processes get."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import standin

ROOT = Path(__file__).parents[2]


def python(code, env=None, cwd=None, prefix=()):
    command = [*prefix, sys.executable, "-c", code]
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def doubled_on_the_gpu(values):
    from numba import cuda

    import nbtune  # noqa: F401

    @cuda.jit
    def double(x):
        x[cuda.grid(1)] *= 2

    x = cuda.to_device(np.array(values))
    double[1, len(values)](x)
    return x.copy_to_host().tolist()


def test_a_spawned_child_has_the_gpu():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(doubled_on_the_gpu, ([1, 2, 3],)) == [2, 4, 6]


def test_a_child_imports_nothing_until_it_needs_cuda(tmp_path):
    code = (
        "import sys; print([m for m in sys.modules if m.startswith(('cuda', 'num', '_standin'))])"
    )
    assert python(code, standin.environment(devices="T4"), tmp_path) == "[]"


def test_a_child_can_have_no_gpu():
    code = "from numba import cuda; print(cuda.is_available())"
    assert python(code, standin.environment(gpu=False)) == "False"


def test_another_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert python("pass", standin.environment(devices="T4")) == "theirs"


@pytest.mark.standin
def test_the_command_line_sets_up_several_devices():
    code = """if True:
        import os
        import nbtune, numpy as np
        from cuda.bindings import driver
        from numba import cuda

        @cuda.jit
        def fill(x):
            x[0] = 7

        for gpu in cuda.gpus:
            with gpu:
                x, device = cuda.device_array(1), cuda.get_current_device()
                fill[1, 1](x)
                total = cuda.current_context().get_memory_info().total
                cc, l2 = tuple(device.compute_capability), device.L2_CACHE_SIZE >> 20
                print(device.name, cc, l2, total, x[0])
        print(len({gpu.uuid for gpu in cuda.gpus}), flush=True)
        if not os.fork():
            print("forked:", driver.cuCtxGetCurrent()[0].name, flush=True)
            os._exit(0)
        os.wait()
    """
    options = "--device", "T4,A100,L4", "--l2-bytes", "0", "--memory-bytes", "4096"
    output = python(code, cwd=ROOT, prefix=[sys.executable, "-m", "tests.standin", *options])
    assert output.splitlines() == [
        "Stand-in Tesla T4 (7, 5) 4 4096 7.0",
        "Stand-in A100 (8, 0) 40 4096 7.0",
        "Stand-in L4 (8, 9) 48 4096 7.0",
        "3",
        "forked: CUDA_ERROR_NOT_INITIALIZED",
    ]


@pytest.mark.standin
def test_a_cubin_cached_by_one_process_runs_in_the_next(tmp_path):
    (tmp_path / "cached.py").write_text(
        "import nbtune\nfrom numba import cuda\n@cuda.jit(cache=True)\ndef fill(x): x[0] = 7\n"
    )
    code = """if True:
        from cached import cuda, fill
        x = cuda.device_array(1)
        fill[1, 1](x)
        print(x[0], len(fill.stats.cache_hits))
    """
    assert [python(code, cwd=tmp_path) for _ in range(2)] == ["7.0 0", "7.0 1"]
