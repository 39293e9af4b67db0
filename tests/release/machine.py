"""One imaginary machine, on which the release wrote its files and today's code reads them.

A result is filed under the device's name and the compilers' versions. Those are replaced here, at
their sources outside nbtune, so that the same files are hits wherever the tests run. Bytecode
cannot be replaced, so each minor version of Python has a folder of its own.
"""

import builtins
import importlib.metadata
import io
import sys
from pathlib import Path

from tests import standin

STORED = Path(__file__).with_name("stored")
OF_THIS_PYTHON = STORED / "python{}.{}".format(*sys.version_info)

_VERSIONS = {
    "numba": "0.68.1",
    "llvmlite": "0.50.0",
    "numba-cuda": "0.30.4",
    "nvidia-nvvm": "13.5.79",
    "nvidia-nvjitlink": "13.5.79",
    "nvidia-cuda-nvcc-cu12": None,
    "nvidia-nvjitlink-cu12": None,
}
_CPUINFO = "cpu family : 6\nmodel : 1\nmodel name : Imaginary CPU\n"


def environment():
    """For a process that is going to call `pretend`."""
    inherited = standin.environment(devices="H100")
    kept = {name: value for name, value in inherited.items() if not name.startswith("NUMBA_")}
    return kept | {"NUMBA_NUM_THREADS": "2", "NUMBA_ENABLE_AVX": "1"}


def pretend():
    """Call this before any kernel is defined."""
    import nbtune  # noqa: F401, I001  (lets numba-cuda compile under NumPy 2.5)
    import numba.cuda

    real_open, real_version = builtins.open, importlib.metadata.version

    def open_file(path, *args, **kwargs):
        if path == "/proc/cpuinfo":
            return io.StringIO(_CPUINFO)
        return real_open(path, *args, **kwargs)

    def version(name):
        if name not in _VERSIONS:
            return real_version(name)
        if _VERSIONS[name] is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return _VERSIONS[name]

    builtins.open, importlib.metadata.version = open_file, version
    numba.__version__ = _VERSIONS["numba"]
    importlib.import_module("numba.cuda.cudadrv.nvvm").NVVM.get_version = lambda self: (2, 0)
