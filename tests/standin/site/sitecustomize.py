"""Connects a Python process to the stand-in GPU when it first imports NVIDIA's packages.

Python runs this at start-up, because `environment()` puts its folder on PYTHONPATH. Until those
imports it loads nothing, and it never puts the checkout on `sys.path`.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _standin_module(name):
    import importlib.util

    if "_standin" not in sys.modules:
        spec = importlib.util.spec_from_loader("_standin", loader=None, is_package=True)
        spec.submodule_search_locations.append(os.path.dirname(_HERE))
        sys.modules["_standin"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"_standin.{name}")


_AFTER_IMPORT = {
    "cuda.bindings": lambda module: _standin_module("_loader").install(),
    "cuda.core": lambda module: _standin_module("_images").record_links(module),
}


class StandinImportHook:
    def find_spec(self, name, path=None, target=None):
        if name not in _AFTER_IMPORT:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_connect(module):
                execute(module)
                _AFTER_IMPORT[name](module)

            spec.loader.exec_module = execute_and_connect
        return spec


def _run_the_hidden_sitecustomize():
    from importlib.machinery import PathFinder

    elsewhere = [each for each in sys.path if os.path.abspath(each) != _HERE]
    if spec := PathFinder.find_spec("sitecustomize", elsewhere):
        exec(spec.loader.get_code("sitecustomize"), {"__name__": __name__, "__file__": spec.origin})


if "STANDIN_DRIVER" in os.environ:
    sys.meta_path.insert(0, StandinImportHook())
if __name__ == "sitecustomize":
    _run_the_hidden_sitecustomize()
