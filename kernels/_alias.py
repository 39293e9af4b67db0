"""Gives each module of `nbtune.kernels` a second name, without the `nbtune.`."""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


class _AliasImporter(MetaPathFinder, Loader):
    """Answers `import kernels.x` with `nbtune.kernels.x`, which Python would load a second time."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_ours = sys.modules.get("kernels") is sys.modules.get("nbtune.kernels")
        if is_ours and name.startswith("kernels.") and (real := find_spec(f"nbtune.{name}")):
            is_package = real.submodule_search_locations is not None
            return ModuleSpec(name, self, origin=real.origin, is_package=is_package)
        return None

    def exec_module(self, module: ModuleType) -> None:
        real = import_module(f"nbtune.{module.__name__}")
        # A thread that waits for this import already holds `module`, and will keep it.
        vars(module)["__getattr__"] = functools.partial(getattr, real)
        sys.modules[module.__name__] = real


_IMPORTER = _AliasImporter()


def install() -> None:
    """Put the library in place of the module `kernels`, which is being imported."""
    _IMPORTER.exec_module(sys.modules["kernels"])
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
