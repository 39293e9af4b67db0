"""PyTorch, CuPy and JAX on a GPU: the real library where it can run, else an imitation of it.

Their GPU builds cannot run on the stand-in. An imitation has only names that the library has, so
one test serves both. The fixtures `torch`, `cupy` and `jax` give the module, and `framework` runs a
test with each. A child process calls `install(name)`.
"""

import functools
import importlib
import importlib.util
import os
import sys

from tests import standin

NAMES = ("torch", "cupy", "jax")
_HAS_GPU = {
    "torch": lambda torch: torch.cuda.is_available(),
    "cupy": lambda cupy: cupy.cuda.is_available(),
    "jax": lambda jax: jax.default_backend() == "gpu",
}


@functools.cache
def load(name):
    if not standin.is_active() and importlib.util.find_spec(name):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if _HAS_GPU[name](real := importlib.import_module(name)):
            return real
    return importlib.import_module(f".{name}", __name__)


def install(name):
    """The library, which `import name` gives too from now on."""
    sys.modules[name] = load(name)
    return sys.modules[name]


class Framework:
    """The few things that a test needs of any of the three."""

    def __init__(self, name):
        self.name, self.module = name, load(name)
        self.type = getattr(
            self.module, {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}[name]
        )

    def array(self, values, device=0):
        """A NumPy array's values on a GPU. The work that puts them there is still queued."""
        library = self.module
        if self.name == "jax":
            return library.device_put(values, library.devices()[device])
        if self.name == "cupy":
            with library.cuda.Device(device):
                return library.asarray(values).copy()
        if values.dtype.name == "bfloat16":
            return self.array(values.view("i2"), device).view(library.bfloat16)
        ready = library.tensor(values, device=f"cuda:{device}")
        with library.cuda.device(device):
            library.cuda._sleep(10_000_000)
        return ready.clone()

    def fetch(self, array):
        """Its values as a NumPy array, read as the library itself would read them."""
        import ml_dtypes
        import numpy as np

        assert isinstance(array, self.type)
        if self.name != "torch":
            return array.get() if self.name == "cupy" else np.asarray(array)
        if array.dtype is self.module.bfloat16:
            return self.fetch(array.view(self.module.int16)).view(ml_dtypes.bfloat16)
        return array.cpu().numpy()

    def device_of(self, array):
        return array.__dlpack_device__()[1]
