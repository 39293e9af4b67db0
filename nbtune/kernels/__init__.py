"""Makes the checkout's top-level `kernels/` folder this package. Nothing else belongs here.

This file is not installed: `setup.py` puts that folder in its place.
"""

# ruff: noqa: F403, F405

import os
import sys
from importlib.machinery import SourceFileLoader
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernels import *
else:
    __path__[:] = [os.path.normpath(os.path.join(__file__, "..", "..", "..", "kernels"))]
    __file__ = __spec__.origin = os.path.join(__path__[0], "__init__.py")
    __loader__ = __spec__.loader = SourceFileLoader(__name__, __file__)
    __loader__.exec_module(sys.modules[__name__])
