"""Installing the package, and the CUDA packages that it may find."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests import standin
from tests.nbtune.helpers import ROOT, run

MLIR = """
    import numpy as np, nbtune
    from numba_cuda_mlir import cuda
    from nbtune import autotune, cdiv, constexpr, space
    from tests.nbtune.helpers import errors_of, records

    @cuda.jit(device=True)
    def twice(v):
        return 2 * v

    @autotune(
        space(ITEMS=[1, 4, 1 << 16], block=[64, 2048]),
        key=["x"],
        grid=lambda meta: cdiv(meta["x"].size, meta["block"] * meta["ITEMS"]),
    )
    @cuda.jit
    def add(x, y, STEP: constexpr, ITEMS):
        tile = cuda.shared.array((64, ITEMS + 1), np.float32)
        for j in range(ITEMS):
            i = cuda.grid(1) * ITEMS + j
            if i < x.size:
                tile[cuda.threadIdx.x, j] = twice(x[i]) + STEP
                cuda.syncwarp(1 << cuda.laneid)
                y[i] += tile[cuda.threadIdx.x, j]

    x, y = np.ones(999, "f4"), cuda.to_device(np.zeros(999, "f4"))
    add(cuda.to_device(x), y, 1)
    add(cuda.to_device(x), y, 1, stream=cuda.stream())
    cuda.synchronize()
    add(x[:500], x[:500], 2)
    counts = [(len(record.timed), len(errors_of(record))) for record in records()]
    print(set(y.copy_to_host().tolist()), x.sum(), counts)
"""


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda_mlir"), reason="needs numba-cuda-mlir")
@pytest.mark.sweep
@pytest.mark.parametrize("hidden", ["nothing", "numba_cuda"])
def test_kernels_for_numba_cuda_mlir_tune(tmp_path, hidden):
    source = f"\n    import sys; sys.modules[{hidden!r}] = None" + MLIR
    assert run(source, folder=tmp_path)[0] == "{6.0} 2999.0 [(2, 4), (2, 4)]\n"


@pytest.mark.sweep
def test_the_wheel_holds_the_product_alone_and_runs_the_readme_elsewhere(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=left_out)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(target)
    assert {re.split("[/-]", name)[0] for name in names} == {"nbtune", "kernels.py"}
    assert {"nbtune/py.typed", "nbtune/kernels/primitives/__init__.py"} <= set(names)

    examples = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S))
    examples += f"\nimport kernels; assert kernels.__file__.startswith({str(target)!r})"
    env = standin.environment()
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(target), env.get("PYTHONPATH"))))
    for command in (["-c", examples], ["-m", "nbtune", "report", "-o", "report.html"]):
        subprocess.run([sys.executable, *command], env=env, cwd=target.parent, check=True)
    assert "blur" in (tmp_path / "report.html").read_text()


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_second_process_compiles_none_of_the_library(device):
    source = """
        import sys, numpy as np, kernels
        from numba.core import compiler
        from numba.cuda import dispatcher
        if sys.argv[2] == "again":
            compiler.compile_extra = dispatcher._Kernel.__init__ = None
        x, on = np.ones((24, 32), "f4"), {"device": sys.argv[1]}
        image, filters = x.reshape(1, 8, 12, 8), np.ones((3, 3, 8), "f4")
        results = kernels.matmul(x, x.T, **on), kernels.softmax(x, **on), kernels.sum(x, 0, **on)
        results += kernels.depthwise(image, filters, layout="NHWC", **on),
        print([float(result.max()) for result in results])
    """
    for turn in ("first", "again"):
        assert run(source, device, turn)[0] == "[32.0, 0.03125, 24.0, 9.0]\n"
