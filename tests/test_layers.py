"""The layers of docs/architecture.md, read from every import: lazy and type-only ones too."""

import ast
import collections
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

import nbtune
import nbtune.library

ROOT = Path(__file__).parent.parent

# From the top down. A name is a module or a package, and every one must be here.
TUNER = [
    "__main__ _cli _report",
    "__init__ library",
    "_workloads",
    "_decorators _tuned _dispatch _fallback _inspection _lookup _online _explanation",
    "_race _search _advice",
    "_tuning_state _plans _spec _automatic _blocks _candidates _names _options _processes _tables",
    "_store _backends",
    "_source",
    "_arrays _call _config _settings _errors _gpu _driver _dynamo _numba _numba_cuda"
    " _numpy_compat _pickling _premises _replayable _threads _version",
]
OPERATIONS = ["conv", "gemm", "reduction"]
LIBRARY = [
    "__init__ _alias",
    "_torch fusion",
    " ".join(OPERATIONS),
    "_operands _expr _tracing",
    "_codegen _simd _sizes primitives",
]
LEVELS = {
    f"{package}.{name}": level
    for package, layers in (("nbtune", TUNER), ("kernels", LIBRARY))
    for level, names in enumerate(reversed(layers))
    for name in names.split()
}


def _module(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {
    _module(path): path
    for package in ("nbtune", "kernels")
    for path in sorted((ROOT / package).rglob("*.py"))
    if _module(path) != "nbtune.kernels"  # It only points at the folder `kernels/`.
}
TREES = {module: ast.parse(path.read_bytes()) for module, path in FILES.items()}


def imports_in(tree, package):
    """Each of our modules that the code imports, with the name that it takes from it, if any."""
    for node in ast.walk(tree):
        found = []
        if isinstance(node, ast.Import):
            found = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found = [("." * node.level + (node.module or ""), alias.name) for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            found = [(text, None) for text in _spellings(node.args[0], tree)]
        for spelled, name in found:
            target = importlib.util.resolve_name(spelled, package)
            target = re.sub(r"^nbtune\.(?=kernels\b)", "", target)
            if f"{target}.{name}" in FILES:
                yield f"{target}.{name}", None
            elif target in FILES:
                yield target, name


def _spellings(argument, tree):
    """What an `import_module` may import. For `f".{name}"`, any module that a string names."""
    if isinstance(argument, ast.Constant):
        return [argument.value]
    if not ast.unparse(argument).startswith("f'.{"):
        return []  # Whatever the user asked for.
    texts = (n.value for n in ast.walk(tree) if isinstance(n, ast.Constant) and n.value)
    spelled = (f".{text}" for text in texts)
    return [text for text in spelled if re.fullmatch(r"\.\w[\w.]*", text)]


def _package_of(module):
    return module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]


IMPORTS = [
    (module, target, name)
    for module, tree in TREES.items()
    for target, name in imports_in(tree, _package_of(module))
]


def part_of(module):
    """The entry of the tables above that holds a module."""
    return ".".join([*module.split("."), "__init__"][:2])


def test_every_kind_of_import_is_seen():
    source = """
if TYPE_CHECKING:
    from .._tuned import Tuned
def lazy(name="trials"):
    import numpy, nbtune.kernels.gemm
    from . import jobs
    importlib.import_module(".._report", __package__)
    import_module(f".{name}", __name__)
"""
    assert dict(imports_in(ast.parse(source), "nbtune._race")) == {
        "nbtune._tuned": "Tuned",
        **dict.fromkeys(["kernels.gemm", "nbtune._report"]),
        **dict.fromkeys(["nbtune._race.jobs", "nbtune._race.trials"]),
    }


def test_every_module_has_a_layer():
    unplaced = set(map(part_of, FILES)) ^ set(LEVELS)
    assert not unplaced, f"add these to the tables above, or take them out: {unplaced}"


def test_imports_point_down():
    upward = {
        f"{module} imports {target}"
        for module, target, _ in IMPORTS
        if (
            LEVELS[part_of(target)] > LEVELS[part_of(module)]
            if module.split(".")[0] == target.split(".")[0]
            else target.startswith("kernels") and part_of(module) != "nbtune._cli"
        )
    }
    assert not upward, "\n".join(sorted(upward))


@pytest.mark.parametrize("unit", [str, part_of], ids=["modules", "packages"])
def test_there_is_no_circle(unit):
    graph = collections.defaultdict(set)
    for module, target, _ in IMPORTS:
        graph[unit(module)] |= {unit(target)} - {unit(module)}
    graphlib.TopologicalSorter(graph).prepare()  # Its error names the circle.


def test_the_library_uses_only_the_tuners_public_names():
    public = {"nbtune": [*nbtune.__all__, "library"], "nbtune.library": nbtune.library.__all__}
    used = [each for each in IMPORTS if each[0].startswith("kernels")]
    used += [
        (module, ast.unparse(node.value), node.attr)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if module.startswith("kernels") and isinstance(node, ast.Attribute)
        if ast.unparse(node.value) in public
    ]
    private = {
        f"{module} uses {target}.{name}"
        for module, target, name in used
        if target.startswith("nbtune")
        if target not in public or name not in (None, *public[target])
    }
    assert not private, "\n".join(sorted(private))


def test_an_operations_private_modules_are_its_own():
    operations = [f"kernels.{name}" for name in OPERATIONS]
    reaching = {
        f"{module} imports {target}"
        for module, target, name in IMPORTS
        if part_of(target) in operations and part_of(module) != part_of(target)
        if "._" in f"{target}.{name}"
    }
    assert not reaching, "\n".join(sorted(reaching))


def test_no_class_name_is_defined_twice():
    homes = collections.defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    twice = [f"{name}: {modules}" for name, modules in homes.items() if len(modules) > 1]
    assert not twice, "\n".join(twice)


def test_nothing_below_the_decorator_names_tuned():
    naming = {
        module
        for module, tree in TREES.items()
        if module.startswith("nbtune") and LEVELS[part_of(module)] < LEVELS["nbtune._tuned"]
        if re.search(r"\bTuned(Function)?\b", ast.dump(tree))
    }
    assert not naming, "\n".join(sorted(naming))
