"""An autotuner for Numba kernels."""

from ._arrays import as_array, stream_of
from ._config import Config, space
from ._errors import TuningError
from ._keys import bucket, cdiv, constexpr
from ._numpy_compat import install
from ._settings import current_settings, settings

install()
__version__ = "0.1.0"
