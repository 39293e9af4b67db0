"""`kernels` and `nbtune.kernels` are one library, and the first name yields to other packages."""

import os
import subprocess
import sys

import pytest

from tests.nbtune.helpers import ROOT, run

SAME = """
    import importlib.util, pickle, sys
    {first}
    import kernels.primitives, nbtune.kernels.primitives
    from kernels.fusion import Plan
    assert kernels is nbtune.kernels and kernels.primitives is nbtune.kernels.primitives
    assert Plan is nbtune.kernels.Plan and Plan.__module__.startswith("nbtune.kernels.")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "kernels":
            assert module.__name__ == module.__spec__.name == f"nbtune.{{name}}"
            assert module is sys.modules[module.__name__]
    assert pickle.loads(b"ckernels\\nsum\\n.") is pickle.loads(pickle.dumps(kernels.sum))
    assert importlib.util.find_spec("kernels.absent") is None
    print(kernels.__file__)
"""


@pytest.mark.parametrize("first", ["import kernels.primitives", "from nbtune import kernels"])
def test_both_names_give_the_same_modules(first, tmp_path):
    out, _ = run(SAME.format(first=first), cwd=tmp_path)
    assert out.strip() == str(ROOT / "kernels" / "__init__.py")


def test_setup_leaves_hugging_faces_plugin_its_own_package(tmp_path):
    pytest.importorskip("setuptools")
    (package := tmp_path / "kernels").mkdir()
    (package / "__init__.py").write_text("def write(*arguments): print('their plugin ran')")
    (about := tmp_path / "kernels-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: kernels\nVersion: 1")
    (about / "entry_points.txt").write_text("[egg_info.writers]\nkernels.lock=kernels:write")
    command = [sys.executable, "setup.py", "egg_info", "--egg-base", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert b"their plugin ran" in subprocess.check_output(command, cwd=ROOT, env=environment)


def test_the_checksum_reads_the_library_under_any_spelling():
    import nbtune.kernels.primitives
    from nbtune.kernels.primitives import fma

    from nbtune._source.checksum import references

    def kernel(x):
        return nbtune.kernels.primitives.fma(x, x, nbtune.cdiv(x, 2))

    assert set(references(kernel).values()) == {fma, nbtune}
