"""Programs that extend Numba, and a command that edits them and compares nbtune with plain Numba.

A program is one way to extend Numba, which reads a setting `$K`, and one place where that setting
lives, with the value `$V`. Each run is a forked process that knows nothing of the others.
"""

import importlib
import json
import os
import random
import sys
import tempfile
import traceback
from pathlib import Path

HEAD = """
import collections, ctypes, dataclasses, enum, functools, operator, os, pathlib, sys
import numba, numpy as np
from numba import njit, vectorize, guvectorize, stencil, cfunc, float64
from numba.core import cgutils, compiler, compiler_machinery, ir, rewrites, untyped_passes
from numba.core.imputils import lower_constant, Registry
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.experimental import jitclass, structref
from numba.extending import *
import settings, types
"""
TYPE = """
class Box: pass
class BoxType(numba.types.Type): pass
box_type, BOX = BoxType("box"), Box()
typeof_impl.register(Box)(lambda value, context: box_type)
register_model(BoxType)(models.OpaqueModel)
lower_constant(BoxType)(lambda c, b, t, value: c.get_dummy_value())
"""
SCALED = "lambda c, b, s, a: b.fmul(a[0], c.get_constant(float64, $K))"
TYPED = "def h(x): pass\ntype_callable(h)(lambda context: lambda x: float64)\n"
RETURNS = "\ndef _({0}):\n    k = $K\n    return lambda {0}: {1}"

# Each way's definitions, and an expression of `x` that uses them.
WAYS = {
    "overload": ("def h(x): pass\n@overload(h)" + RETURNS.format("x", "x * k"), "h(x)"),
    "inlined overload": (
        "def h(x): pass\n@overload(h, inline='always')" + RETURNS.format("x", "x * k"),
        "h(x)",
    ),
    "overload of NumPy": ("@overload(np.packbits)" + RETURNS.format("x", "k"), "np.packbits(x)"),
    "overload of an operator": (
        "@overload(operator.matmul)" + RETURNS.format("a, b", "a * k"),
        "x @ x",
    ),
    "overload that only Numba calls": (
        "@overload(operator.eq)\ndef _(a, b):\n    k = $K\n"
        "    if a == b == numba.types.slice2_type: return lambda a, b: k % 2 == 0",
        "[slice(0, 1)].count(slice(0, 1))",
    ),
    "method": (
        "@overload_method(numba.types.Float, 'mine')" + RETURNS.format("x", "k"),
        "x.mine()",
    ),
    "attribute": (
        "@overload_attribute(numba.types.Float, 'mine')" + RETURNS.format("x", "k"),
        "x.mine",
    ),
    "class method": (
        "@overload_classmethod(numba.types.Array, 'mine')" + RETURNS.format("cls", "k"),
        "numba.types.Array.mine()",
    ),
    "intrinsic": (f"@intrinsic\ndef h(t, x): return x(x), {SCALED}", "h(x)"),
    "lowering": (f"{TYPED}lower_builtin(h, float64)({SCALED})", "h(x)"),
    "own registry": (
        f"{TYPED}registry = Registry()\nregistry.lower(h, float64)({SCALED})\n"
        "cpu_target.target_context.install_registry(registry)",
        "h(x)",
    ),
    "compiled inside a lowering": (
        f"{TYPED}@lower_builtin(h, float64)\ndef _(c, b, s, a):\n    k = $K\n"
        "    return c.compile_internal(b, lambda x: x * k, s, a)",
        "h(x)",
    ),
    "template": (
        "def h(x): pass\n@infer_global(h)\nclass _(AbstractTemplate):\n"
        "    def generic(self, args, kws): return (numba.float32 if $K % 2 else float64)(*args)\n"
        "lower_builtin(h, float64)(lambda c, b, s, a: c.cast(b, a[0], float64, s.return_type))",
        "h(x)",
    ),
    "attribute of a type": (
        TYPE + "@infer_getattr\nclass _(AttributeTemplate):\n    key = BoxType\n"
        "    def resolve_size(self, box): return float64\n"
        "lower_getattr(BoxType, 'size')(lambda c, b, t, v: c.get_constant(float64, $K))",
        "BOX.size",
    ),
    "cast": (
        TYPE + "BoxType.can_convert_to = lambda s, c, o: numba.core.typeconv.Conversion.safe\n"
        "lower_cast(BoxType, float64)(lambda c, b, f, t, v: c.get_constant(float64, $K))\n"
        "h = intrinsic(lambda t, box: (float64(float64), lambda c, b, s, a: a[0]))",
        "h(BOX)",
    ),
    "operator of a type": (
        TYPE + "@overload(operator.neg)\ndef _(a):\n    k = $K\n"
        "    if a == box_type: return lambda a: k",
        "-BOX",
    ),
    "typeof": (
        "class Mine(float): pass\nMINE = Mine(0.1)\n"
        "typeof_impl.register(Mine)(lambda v, c: numba.float32 if $K % 2 else float64)",
        "MINE * x",
    ),
    "data model": (
        TYPE + "@register_model(BoxType)\nclass _(models.StructModel):\n"
        "    def __init__(self, m, t):\n"
        "        super().__init__(m, t, [('a', numba.types.UniTuple(float64, int($K)))])\n"
        "h = intrinsic(lambda t: (float64(), lambda c, b, s, a: c.get_constant(\n"
        "    float64, c.get_abi_sizeof(c.get_value_type(box_type)))))",
        "h()",
    ),
    "boxing": (
        TYPE + "box(BoxType)(lambda t, v, c: c.pyapi.long_from_longlong(cgutils.intp_t(int($K))))",
        "BOX",
    ),
    "structref": (
        "@structref.register\nclass PairType(numba.types.StructRef): pass\n"
        "class Pair(structref.StructRefProxy): pass\n"
        "structref.define_proxy(Pair, PairType, ['a'])\n"
        "@overload_method(PairType, 'get')" + RETURNS.format("p", "p.a * k"),
        "Pair(x).get()",
    ),
    "rewrite": (
        "@rewrites.register_rewrite('before-inference')\nclass _(rewrites.Rewrite):\n"
        "    def match(self, function, block, *_):\n        self.block = block\n"
        "        self.found = [a.value for a in block.find_insts(ir.Assign)\n"
        "                      if isinstance(a.value, ir.Const) and a.value.value == 0.125]\n"
        "        return bool(self.found)\n"
        "    def apply(self):\n        self.found[0].value = $K\n        return self.block",
        "x * 0.125",
    ),
    "pipeline": (
        "@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)\n"
        "class Pass(compiler_machinery.FunctionPass):\n    _name = 'mine'\n"
        "    def __init__(self): super().__init__()\n"
        "    def run_pass(self, state):\n"
        "        for a in state.func_ir.blocks[0].find_insts(ir.Assign):\n"
        "            if isinstance(a.value, ir.Const): a.value.value = $K\n"
        "        return True\n"
        "class Mine(compiler.CompilerBase):\n    def define_pipelines(self):\n"
        "        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)\n"
        "        passes.add_pass_after(Pass, untyped_passes.IRProcessing)\n"
        "        passes.finalize()\n        return [passes]\n"
        "h = njit(pipeline_class=Mine)(lambda x: x * 0.5)",
        "h(x)",
    ),
}

# Each place's definitions, and the expression that reads it. `settings` is another module.
PLACES = {
    "global": ("K = $V", "K"),
    "dict": ("opts = {'k': $V}", "opts['k']"),
    "nested": ("opts = [{'k': {$V}}]", "min(opts[0]['k'])"),
    "namespace": ("opts = types.SimpleNamespace(k=$V)", "opts.k"),
    "deque": ("opts = collections.deque([$V])", "opts[0]"),
    "private class attribute": ("class Opts: _k = $V", "Opts._k"),
    "slot": ("class Opts: __slots__ = 'k',\nopts = Opts()\nopts.k = $V", "opts.k"),
    "property": ("class Opts: _k = property(lambda self: $V)\nopts = Opts()", "opts._k"),
    "uncompared field": (
        "@dataclasses.dataclass\nclass Opts: k: float = dataclasses.field(compare=False)\n"
        "opts = Opts($V)",
        "opts.k",
    ),
    "function attribute": ("def opts(): pass\nopts.k = $V", "opts.k"),
    "cached function": ("K = [$V]\nopts = functools.cache(lambda: K[0])", "opts()"),
    "bound method": ("opts = {'k': $V}.get", "opts('k')"),
    "partial": ("opts = functools.partial(max, $V)", "opts(0)"),
    "assigned global": ("K = $V\ndef opts():\n    global K\n    K += 0\n    return K", "opts()"),
    "array of objects": ("opts = np.array([$V, None])", "opts[0]"),
    "enum": ("class Opts(enum.Enum): K = $V", "Opts.K.value"),
    "class in a function": (
        "K = $V\ndef opts():\n    class Opts: k = K\n    return Opts.k",
        "opts()",
    ),
    "other module": ("", "settings.K"),
    "attribute put on NumPy": ("np.K = $V", "np.K"),
    "arguments": ("sys.argv[:] = ['$V']", "float(sys.argv[0])"),
}
HIDDEN_PLACES = {
    "environment": ("os.environ['K'] = '$V'", "float(os.environ['K'])"),
    "getenv": ("os.environ['K'] = '$V'", "float(os.getenv('K'))"),
    "file": ("", "float(open('settings.py').read()[4:])"),
    "path": ("FILE = pathlib.Path('settings.py')", "float(FILE.read_text()[4:])"),
    "NumPy's files": ("np.save('k', $V)", "float(np.load('k.npy'))"),
    "import": ("def opts():\n    from settings import K\n    return K", "opts()"),
    "getattr": ("", "getattr(settings, 'k'.upper())"),
    "globals": ("K = $V", "globals()['K']"),
    "eval": ("K = $V", "eval('K')"),
    "ctypes": ("opts = ctypes.c_double($V)", "opts.value"),
    "thread-local": ("import threading\nopts = threading.local()\nopts.k = $V", "opts.k"),
}

# Whole programs: definitions, an expression, the two values of `$V`, and whether code is kept.
THIRD = "def h(x): return x / 3"
PROGRAMS = {
    "helper": ("K = $V\nh = njit(lambda x: x * K)", "h(x)", (2, 3), True),
    "jitable": ("K = $V\nh = register_jitable(lambda x: x * K)", "h(x)", (2, 3), True),
    "jitable's options": (
        "@register_jitable(error_model='$V')\ndef h(x): return x / (x - x)",
        "h(x)",
        ("python", "numpy"),
        True,
    ),
    "overload's options": (
        "def h(x): pass\n"
        "overload(h, jit_options={'error_model': '$V'})(lambda x: lambda x: x / (x - x))",
        "h(x)",
        ("python", "numpy"),
        True,
    ),
    "added overload": (
        "def h(x): pass\nif $V: overload(h, target='cpu')(lambda x: lambda x: 2)\n"
        "overload(h)(lambda x: lambda x: 1)",
        "h(x)",
        (0, 1),
        True,
    ),
    "signature": (f"@njit('$V(f8)')\n{THIRD}", "h(x)", ("f4", "f8"), True),
    "locals": (
        "@njit(locals={'y': numba.$V})\ndef h(x):\n    y = x / 3\n    return y",
        "h(x)",
        ("f4", "f8"),
        True,
    ),
    "ufunc's signature": (f"@vectorize(['$V(f8)'])\n{THIRD}", "h(x)", ("f4", "f8"), True),
    "ufunc's identity": (
        "h = vectorize(['f8(f8, f8)'], identity=$V)(lambda a, b: a + b)",
        "h.reduce(np.ones(0)) + x",
        (0, 1),
        True,
    ),
    "ufunc's added loop": (
        f"@vectorize\n{THIRD}\nh.add('$V(f8)')",
        "h(x)",
        ("f4", "f8"),
        True,
    ),
    "gufunc": (
        "@guvectorize(['($V[:], f8[:])'], '(n)->(n)')\ndef g(a, out): out[0] = a[0] * a[0] % 2\n"
        "@njit\ndef h(x):\n    out = np.ones(1)\n    g(np.full(1, 2**30 + 1, np.$V), out)\n"
        "    return out[0]",
        "h(x)",
        ("int64", "float64"),
        False,
    ),
    "stencil": ("h = stencil(cval=$V)(lambda a: a[1])", "h(np.ones(1))[0]", (2.0, 3.0), True),
    "jitclass": (
        "@jitclass([('a', numba.$V)])\nclass H:\n    def __init__(self, a): self.a = a",
        "H(x).a",
        ("f4", "f8"),
        False,
    ),
    "cfunc": ("h = cfunc('f8(f8)')(lambda x: x * $V)", "h(x)", (2, 3), False),
    "C function": (
        "h = ctypes.CDLL('libm.so.6').$V\nh.restype = ctypes.c_double\nh.argtypes = [h.restype]",
        "h(x)",
        ("sin", "cos"),
        False,
    ),
    "external function": (
        "h = numba.types.ExternalFunction('$V', float64(float64))",
        "h(x)",
        ("sin", "cos"),
        True,
    ),
    "address": (
        "T = [np.ones(9 * $V), np.full(1, 7.0)][1]\n@intrinsic\ndef h(t):\n"
        "    kind, at = numba.types.CPointer(float64), T.ctypes.data\n"
        "    return kind(), lambda c, b, s, a: cgutils.intp_t(at).inttoptr(c.get_value_type(kind))",
        "h()[0] * $V",
        (2, 3),
        False,
    ),
    "object mode": (
        "@njit\ndef h(x):\n    with numba.objmode(y='f8'): y = x * $V\n    return y",
        "h(x)",
        (2, 3),
        False,
    ),
    "module passed on": ("h = njit(lambda module: module.K)", "h(settings)", (2, 3), False),
    "array's order": ("T = np.ones((2, 2), order='$V')", "T.strides[0]", "CF", True),
    "record": ("T = np.ones(1, [('a', '$V')])", "T[0].a", ("i4", "f4"), True),
    "named tuple": ("T = collections.namedtuple('T', '$V')", "T(1, 2).a", ("a b", "b a"), True),
    "replaced function": ("np.sin = np.$V", "np.sin(x)", ("cos", "tan"), True),
    "Numba's switch": ("numba.config.BOUNDSCHECK = $V", "np.ones(9)[:2][3]", (0, 1), True),
    "bystanders": (
        "@jitclass([('a', float64)])\nclass H:\n    def __init__(self): self.a = 1\n"
        "    def __getitem__(self, i): return self.a\n"
        "H()[0], vectorize(['f8(f8)'])(lambda a: a)(1), stencil(lambda a: a[0])\n"
        "cfunc('f8(f8)')(lambda x: x)\ndef g(x): pass\n"
        "overload(g)(lambda x: os.environ and (lambda x: x))\n" + TYPE,
        "x * $V",
        (2, 3),
        True,
    ),
}


def chosen(seed):
    """Every way and every place at least once, paired at random, and every whole program."""
    rng = random.Random(seed)
    pairs = [(way, rng.choice([*PLACES])) for way in WAYS]
    pairs += [(rng.choice([*WAYS]), place) for place in PLACES | HIDDEN_PLACES]
    programs = dict(PROGRAMS)
    for way, place in pairs:
        (setting, reading), (source, expression) = (PLACES | HIDDEN_PLACES)[place], WAYS[way]
        source = f"{setting}\n{source.replace('$K', f'({reading})')}"
        first = float(rng.randrange(1, 9))
        # What `compile_internal` has kept cannot be told.
        kept = place in PLACES and way != "compiled inside a lowering"
        programs[f"{way}, {place}"] = source, expression, (first, first + 1), kept
    return programs


def outcome(function, *args):
    try:
        return repr(function(*args))
    except (ArithmeticError, IndexError) as error:
        return type(error).__name__


def report(compare):
    """Run the program in the current folder: what it gives, and whether and why it compiled."""
    from numba import njit
    from numba.core import event

    import nbtune

    sys.path.insert(0, "")
    body = importlib.import_module("program").body
    kernel = nbtune.autotune([{"A": 1}])(njit(body))
    with event.install_recorder("numba:compile") as recorder:
        got = outcome(kernel, 0.1)
    names = [each.data["dispatcher"].py_func.__name__ for _, each in recorder.buffer]
    expected = outcome(njit(body), 0.1, 1) if compare else None
    return got, expected, "body" in names, kernel.explain(0.1).not_stored


def run(folder, source, expression, value, compare=True):
    text = f"{HEAD}\n{source}\ndef body(x, A): return {expression}\n"
    (folder / "program.py").write_text(text.replace("$V", str(value)))
    (folder / "settings.py").write_text(f"K = {value!r}")
    (answer := folder / "answer").write_text('"the process died"')
    if not (child := os.fork()):
        try:
            import nbtune

            os.chdir(folder)
            with nbtune.settings(cache_dir=folder / "cache"):
                answer.write_text(json.dumps(report(compare)))
        except BaseException:
            answer.write_text(json.dumps(traceback.format_exc()[-1500:]))
        os._exit(0)
    os.waitpid(child, 0)
    if isinstance(found := json.loads(answer.read_text()), str):
        raise AssertionError(found)
    return found


def check(folder, source, expression, values, kept):
    before, expected, *_ = run(folder, source, expression, values[0])
    assert before == expected, f"{before} at first, not {expected}"
    got, expected, *_ = run(folder, source, expression, values[1])
    assert expected != before, "the edit changes nothing"
    assert got == expected, f"{got} after the edit, not {expected}"
    got, _, compiled, reason = run(folder, source, expression, values[0], compare=False)
    assert got == before, f"{got} after undoing the edit, not {before}"
    assert compiled == bool(reason) == (not kept), f"compiled: {compiled}, because {reason}"


def main(seed, *wanted):
    """Print each failure of the programs that `wanted` names, or starts to name, then a count."""
    import numba

    import nbtune

    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory() as root:
        with nbtune.settings(cache_dir=Path(root)):  # Every import, once for all the runs.
            nbtune.autotune([{"A": 1}])(numba.njit(lambda x, A: x))(1)
        programs = chosen(int(seed))
        starts = tuple(each for each in wanted if each not in programs) if wanted else ""
        programs = {k: v for k, v in programs.items() if k in wanted or k.startswith(starts)}
        for name, program in programs.items():
            try:
                check(Path(tempfile.mkdtemp(dir=root)), *program)
            except AssertionError as error:
                print(f"{name}: {error}", flush=True)
    print(len(programs), "programs")


if __name__ == "__main__":
    main(*sys.argv[1:])
