"""A fused function returns what the function would return now, whatever else has changed.

Each case is a small module that defines `f`, and then after `---` a change that alters its result.
"""

import cProfile
import functools
import gc
import sys
import textwrap
import weakref

import numpy as np
import pytest

import kernels
from tests.kernels.helpers import place

from .checks import assert_same, normal

X = normal(3)
PRELUDE = """
import collections, contextlib, dataclasses, enum, functools, itertools, logging, math, operator
import os, random, sys, threading, time, types, weakref
import numpy as np
import kernels
from types import SimpleNamespace as Space
G, W, M = 2.0, np.arange(1.0, 4), np.arange(1.0, 10).reshape(3, 3)
class Thing: pass
"""

CHANGES = {
    "a chain of attributes": "a = Space(b=Space(c=Space(g=2))); f = lambda x: x * a.b.c.g"
    " --- a.b.c.g = 3",
    "a chain in a helper": "a = Space(b=Space(g=2)); h = lambda o: o.b.g; f = lambda x: x * h(a)"
    " --- a.b = Space(g=3)",
    "either of two objects": "a, b = Space(g=2), Space(g=3); f = lambda x: x * (a if G else b).g"
    " --- a.g = 4",
    "an item": "d = {'a': [0, {'g': 2}]}; f = lambda x: x * d['a'][1]['g'] --- d['a'][1]['g'] = 3",
    "a list's length": "gs = [2]; f = lambda x: x * sum(gs) --- gs.append(1)",
    "a long list": "gs = list(range(99)); f = lambda x: x * sum(gs) --- gs[50] = 0",
    "a missing key": "d = {}; f = lambda x: x * d.get('g', 1) --- d['g'] = 3",
    "a dict's order": "d = {1: 0, 2: 0}; f = lambda x: x * next(iter(d)) --- d[1] = d.pop(1)",
    "an ordered dict": "d = collections.OrderedDict(a=1, b=2); f = lambda x: x * [*d.values()][0]"
    " --- d.move_to_end('a')",
    "a set": "s = {1}; f = lambda x: x + (2 in s) --- s.add(2)",
    "a deque": "q = collections.deque([2], 1); f = lambda x: x * q[0] --- q.append(3)",
    "a helper's global": "h = lambda x: x * G; f = lambda x: h(x) --- G = 3",
    "a helper in a table": "hs = [lambda x: x * G]; f = lambda x: [h(x) for h in hs] --- G = 3",
    "a helper's code": "h = lambda x: x * 2; f = lambda x: h(x)"
    " --- h.__code__ = (lambda x: x * 3).__code__",
    "a function's attribute": "h = lambda: 0; h.g = 2; f = lambda x: x * h.g --- h.g = 3",
    "a function's new attribute": "h = lambda: 0; f = lambda x: x * getattr(h, 'g', 1) --- h.g = 3",
    "a builtin that is hidden": "f = lambda x: abs(x) --- abs = lambda x: x * 3",
    "a default": "f = lambda x, g=2.0: x * g --- f.__defaults__ = (3.0,)",
    "a helper's default": "h = lambda x, *, g=2: x * g; f = lambda x: h(x)"
    " --- h.__kwdefaults__['g'] = 3",
    "a partial": "f = functools.partial(lambda o, x: x * o.g, o := Space(g=2)) --- o.g = 3",
    "a partial's keyword": "f = functools.partial(lambda x, g: x * g, g=2) --- f.keywords['g'] = 3",
    "a callback": "f = lambda x: x * max([1, 2], key=lambda n: n * G) --- G = -1",
    "a fused helper": "h = kernels.fuse(lambda x: x * G); f = lambda x: h(x) --- G = 3",
    "a vectorised helper": "h = np.vectorize(lambda v: v * G); f = lambda x: x * h([1, 2, 3])"
    " --- G = 3",
    "a decorator": """
        def scaled(function, g=2):
            @functools.wraps(function)
            def wrapper(x, shift=5):
                return function(x, shift) * g
            global cell; cell = wrapper.__closure__[1]
            return wrapper
        f = scaled(lambda x, shift=1: x + shift)
        --- cell.cell_contents = 3""",
    "NumPy's decorator": "f = np.errstate(all='ignore')(lambda x: x * G) --- G = 3",
    "a jitted helper": "import numba; h = numba.njit(lambda w: w[0]); f = lambda x: x * W * h(W)"
    " --- W[0] = 5",
    "a pattern": """
        o = Space(g=2)
        def f(x):
            match o:
                case Space(g=g): return x * g
        --- o.g = 3""",
    "a context manager": """
        @contextlib.contextmanager
        def gain(): yield G
        def f(x):
            with gain() as g: return x * g
        --- G = 3""",
    "single dispatch": "h = functools.singledispatch(lambda v: 2); f = lambda x: x * h(1)"
    " --- h.register(int, lambda v: 3)",
    "a cache that is cleared": "h = functools.lru_cache(lambda: G); f = lambda x: x * h()"
    " --- G = 3; h.cache_clear(); h()",
    "a cached array": "h = functools.cache(lambda: np.ones(3)); f = lambda x: x * (h() + 1)"
    " --- h()[0] = 5",
    "a table of results": """
        table = {}
        def f(x):
            if x.shape not in table: table[x.shape] = np.ones(x.shape)
            return x * table[x.shape]
        --- table[3,] = W""",
    "an import": """
        sys.modules["options"] = options = types.ModuleType("options"); options.g = 2
        def f(x):
            from options import g
            return x * g
        --- options.g = 3""",
    "the environment": "f = lambda x: x * float(os.getenv('FUSED_GAIN', 2))"
    " --- os.environ['FUSED_GAIN'] = '3'",
    "a logger": "log = logging.Logger('a', 30); f = lambda x: log.debug('b') or x * log.level"
    " --- log.setLevel(40)",
    "a weak reference": "o = Thing(); o.g = 2; r = weakref.ref(o); f = lambda x: x * r().g"
    " --- o.g = 3",
    "a property": "Thing.g = property(lambda o: o.h[0] * 2); o = Thing(); o.h = [1]"
    "; f = lambda x: x * o.g --- o.h[0] = 3",
    "a cached property": """
        class A:
            @functools.cached_property
            def g(self): return G
        a = A(); f = lambda x: x * a.g
        --- G = 3; del a.g""",
    "a class attribute": "Thing.g = 2; o = Thing(); f = lambda x: x * o.g --- Thing.g = 3",
    "one that is hidden": "Thing.g = 2; o = Thing(); f = lambda x: x * o.g --- o.g = 3",
    "one that a subclass hides": "Thing.g = 2; A = type('A', (Thing,), {}); f = lambda x: x * A().g"
    " --- A.g = 3",
    "another class": "Thing.g = 2; o = Thing(); f = lambda x: x * o.g"
    " --- o.__class__ = type('A', (), {'g': 3})",
    "a base's method": """
        Thing.h = lambda self, x: x * 2
        class A(Thing):
            def h(self, x): return super().h(x) + 1
        f = A().h
        --- Thing.h = lambda self, x: x * 3""",
    "a special method": "Thing.__len__ = lambda o: 2; o = Thing(); f = lambda x: x * len(o)"
    " --- Thing.__len__ = lambda o: 3",
    "a new special method": "o = Thing(); f = lambda x: x + bool(o)"
    " --- Thing.__bool__ = lambda o: False",
    "a constructor": "A = dataclasses.make_dataclass('A', ['o']); o = Space(g=2)"
    "; f = lambda x: x * A(o).o.g --- o.g = 3",
    "all fields": "a = dataclasses.make_dataclass('A', ['g'], slots=True)(2)"
    "; f = lambda x: x * dataclasses.astuple(a)[0] --- a.g = 3",
    "an enum's value": "E = enum.Enum('E', {'A': [2]}); f = lambda x: x * E.A.value[0]"
    " --- E.A.value[0] = 3",
    "hasattr": "o = Thing(); f = lambda x: x + hasattr(o, 'g') --- Thing.g = 1",
    "a deleted attribute": "o = Space(g=2); f = lambda x: x * getattr(o, 'g', 1) --- del o.g",
    "a computed name": "o = Space(g1=2); f = lambda x: x * getattr(o, f'g{len(x) - 2}')"
    " --- o.g1 = 3",
    "a computed name in a class": "Thing.g1 = 2; n = 'g1'; f = lambda x: x * getattr(Thing, n)"
    " --- Thing.g1 = 3",
    "vars": "o = Space(); f = lambda x: x + len(vars(o)) --- o.g = 1",
    "a getter": "o = Space(g=2); h = operator.attrgetter('g'); f = lambda x: x * h(o) --- o.g = 3",
    "a caught error": """
        o = Thing()
        def f(x):
            try: return x * o.g
            except AttributeError: return x + 1
        --- o.g = 3""",
    "a caught NameError": """
        def f(x):
            try: return x * H
            except NameError: return x + 1
        --- H = 3""",
    "__getattr__": "Thing.__getattr__ = lambda o, name: 2; o = Thing(); f = lambda x: x * o.g"
    " --- o.g = 3",
    "a generator that is not drawn from": "rng, on = np.random.default_rng(0), False"
    "; f = lambda x: x * (rng.random() + random.random() if on else G) --- G = 3",
    "a seeded generator": "n = 1; f = lambda x: x * np.random.default_rng(n).random(3) --- n = 2",
    "an array's shape": "f = lambda x: x * W --- W.shape = 3, 1",
    "an array's dtype": "f = lambda x: x * W --- W.dtype = np.int64",
    "an array's size": "W = np.ones((2, 3)); f = lambda x: (x * W).sum(0)"
    " --- W.resize((1, 3), refcheck=False)",
    "an array that moves": "W = np.ones(3); f = lambda x: x * W[::-1]"
    " --- W.resize(10**6, refcheck=False); W.resize(3, refcheck=False); W[:] = 3",
    "work on an array": "f = lambda x: (x * W, x * (W / 2)) --- W *= 3",
    "an element": "f = lambda x: x @ M * float(M[0, 0]) --- M *= 3",
    "a branch on an element": "f = lambda x: x @ M if M[0][0] > 0 else x * 2 --- M *= -1",
    "a copy of a view": "f = lambda x: x @ M.T.reshape(9).reshape(3, 3) --- M[0, 1] = 0",
    "a method of an array": "f = lambda x: x @ M / M.max() --- M[2, 2] = 90",
    "a function of arrays": "f = lambda x: x * np.concatenate([W[:1], M[0, 1:]]) --- M[0, 1] = 0",
    "an array's bytes": "f = lambda x: x * W * memoryview(W)[0] --- W[0] = 5",
    "an array of indices": "i = np.array([1]); f = lambda x: np.split(x, i) --- i[0] = 2",
    "an array's base": "V = W[:2]; f = lambda x: x * V.base.sum() --- W[2] = 7",
    "a whole namespace": "a, b = Space(g=2), Space(g=2); f = lambda x: x + (a == b) --- a.g = 3",
    "a format": "o = Thing(); o.g = 2; f = lambda x: x * int('{0.g}'.format(o)) --- o.g = 3",
    "a class's array": "Thing.w = W; f = lambda x: x * (Thing.w + 1) --- W[0] = 5",
    "a method's global array": "Thing.h = lambda o: W + 1; o = Thing(); f = lambda x: x * o.h()"
    " --- W[0] = 5",
    "the library on arrays": "f = lambda x: x * kernels.max(W) --- W[0] = 5",
    "a list as an array": "gs = [1, 2, 3]; f = lambda x: x * gs --- gs[0] = 5",
}

NET = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Layer(), Layer()])
    def forward(self, x):
        for layer in self.layers: x = layer(x)
        return x
class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.eye(3) + 1, requires_grad=False)
    def forward(self, x): return x @ self.w.T.numpy()
f = net = Net(); first = net.layers[0]
"""
TORCH_CHANGES = {
    "assigned weights": "net.load_state_dict({k: v * 2 for k, v in net.state_dict().items()},"
    " assign=True)",
    "copied weights": "net.load_state_dict({k: v * 2 for k, v in net.state_dict().items()})",
    "other data": "first.w.data = torch.ones(3, 3)",
    "data of another shape": "net.layers[1].w.data = torch.ones(5, 3)",
    "another dtype": "net.double()",
    "another layer": "net.layers.append(Layer())",
    "a hook": "first.register_forward_hook(lambda layer, args, y: y * 3)",
}

# Each call of these gives another result.
RESTLESS = {
    "a counter": "n = 0\ndef f(x):\n global n; n += 1; return x * n",
    "a counter in a helper": "o = Space(n=0); h = lambda: o.n\ndef f(x): o.n += 1; return x * h()",
    "a counter in a list": "c = [0]; h = lambda: sum(c)\ndef f(x): c[0] += 1; return x * h()",
    "a log": "log = []; h = lambda: len(log); f = lambda x: log.append(1) or x * h()",
    "a queue": "q = list(range(9)); f = lambda x: x * q.pop()",
    "a C object": "import ctypes; c = ctypes.c_int()\ndef f(x): c.value += 1; return x * c.value",
    "an iterator": "c = itertools.count(); f = lambda x: x * next(c)",
    "a generator": "c = (n for n in range(9)); f = lambda x: x * next(c)",
    "an array": "def f(x): W[0] += 1; return x * W",
    "a class's array": "Thing.w = W\ndef f(x): Thing.w[0] += 1; return x * W",
    "NumPy's generator": "r = np.random.default_rng(0); f = lambda x: x + r.normal(size=3)",
    "NumPy's old generator": "r = np.random.RandomState(0); f = lambda x: x + r.randn()",
    "Python's generator": "r = random.Random(0); f = lambda x: x + r.gauss()",
}
UNPREDICTABLE = {
    "time.perf_counter()": "calls perf_counter",
    "functools.partial(time.time)() % 1": "calls time",
    "__import__('datetime').datetime.now().microsecond": "calls __import__",
    "random.random()": "draws random numbers",
    "np.random.rand()": "draws random numbers",
    "np.random.default_rng().random()": "",
    "random.SystemRandom().random()": "",
}


def module_of(source):
    scope = {"__name__": "example"}
    exec(PRELUDE + textwrap.dedent(source).strip(), scope)
    return scope


def is_traced_again(fused):
    return "Traced again at every call" in str(fused.plan(X))


def assert_follows(source, change):
    scope = module_of(source)
    function, fused = scope["f"], kernels.fuse(scope["f"])
    assert_same(fused(X), before := function(X))
    assert_same(fused(X), before)
    assert not is_traced_again(fused), str(fused.plan(X))
    exec(change.strip(), scope)
    assert_same(fused(X), after := function(X))
    assert repr(after) != repr(before)


@pytest.mark.filterwarnings("ignore:Setting the (shape|dtype) on a NumPy array")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(interpreted, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "options", None)
    monkeypatch.setenv("FUSED_GAIN", "2")
    assert_follows(*CHANGES[name].split("---"))


@pytest.mark.parametrize("name", TORCH_CHANGES)
def test_a_change_to_a_torch_module_is_seen(interpreted, name):
    pytest.importorskip("torch")
    assert_follows(NET, TORCH_CHANGES[name])


@pytest.mark.parametrize("name", RESTLESS)
def test_a_function_that_changes_what_it_reads(interpreted, name):
    fused, plain = kernels.fuse(module_of(RESTLESS[name])["f"]), module_of(RESTLESS[name])["f"]
    for _ in range(4):
        assert_same(fused(X), plain(X))


@pytest.mark.parametrize("value", UNPREDICTABLE)
def test_clocks_and_random_numbers(interpreted, value):
    fused = kernels.fuse(module_of(f"f = lambda x: x + {value}")["f"])
    assert len({fused(np.zeros(1))[0] for _ in range(3)}) == 3
    assert f"at every call, because the function {UNPREDICTABLE[value]}" in str(fused.plan(X))


@pytest.mark.parametrize("read", ["np.loadtxt(path)", "float(path.read_text())"])
def test_a_file(interpreted, read, tmp_path):
    scope = module_of(f"f = lambda x: x * float({read})")
    scope["path"], fused = tmp_path / "gain", kernels.fuse(scope["f"])
    for gain in (2, 3):
        scope["path"].write_text(str(gain))
        assert_same(fused(X), X * gain)


@pytest.mark.parametrize(
    "use",
    [
        "x @ M + W",
        "M @ x * (W < x)",
        "x @ M.T * M[0] * M.reshape(9)[:3] / M.shape[0] / len(W)",
        "sum(x * row for row in np.transpose(M))",
        "kernels.layer_norm(x, W, o.w)",
        "o.h(x)",
        "x * o.base * V",
    ],
)
def test_arrays_that_only_kernels_read_may_change_without_another_trace(interpreted, use):
    scope = module_of(
        "Thing.h = lambda o, x: x * o.w; o = Thing(); o.w = -W; o.other = o.base = 2; log = []\n"
        "V = M[0]\n"
        f"def f(x): log.append(1); return {use}"
    )
    fused, x = kernels.fuse(scope["f"]), X.astype(float)
    fused(x)
    exec("W *= 2; M += 1; o.w -= 1; o.other = 1; G = 3", scope)
    result = fused(x)
    assert scope["log"] == [1]
    assert_same(result, kernels.fuse(scope["f"])(x))


def test_torch_weights_may_change_without_another_trace(interpreted):
    pytest.importorskip("torch")
    scope = module_of(NET + "log = []; f = torch.no_grad()(lambda x: log.append(1) or net(x))")
    fused = kernels.fuse(scope["f"])
    fused(X)
    scope["first"].w.mul_(2)
    result = fused(X)
    assert scope["log"] == [1]
    assert_same(result, scope["f"](X))


def test_weights_that_are_mapped_from_a_file_need_one_trace(interpreted, tmp_path):
    np.save(tmp_path / "w.npy", X)
    weights = np.load(tmp_path / "w.npy", mmap_mode="r")
    assert not is_traced_again(kernels.fuse(lambda x: x * weights[::-1]))


def test_captured_device_arrays(untuned):
    weights = place(np.eye(3, dtype=np.float32), "cuda")
    viewed = kernels.fuse(lambda x: x * weights[1])
    fetched = kernels.fuse(lambda x: x * weights.copy_to_host()[1])
    assert not is_traced_again(viewed) and is_traced_again(fetched)
    for gain in (1, 2):
        weights.copy_to_device(np.full((3, 3), gain, np.float32))
        assert_same((viewed(X, device="cuda"), fetched(X, device="cuda")), (X * gain, X * gain))


def test_the_operator_of_a_reduction(untuned):
    scope = module_of("""
        from numba.extending import register_jitable
        options = types.ModuleType("options"); options.inner = types.ModuleType("inner")
        options.inner.sizes, extra = np.array([7]), 0
        wrapped = register_jitable(lambda total: total % (options.inner.sizes[0] + extra))
        op = lambda a, b: wrapped(a + b)
        f = lambda x: kernels.reduce(x, op, 0)""")
    x, fused = np.arange(100), kernels.fuse(scope["f"])
    for change in ("", "options.inner.sizes[0] = 13", "extra = 4"):
        exec(change, scope)
        expected = functools.reduce(scope["op"], x)
        assert kernels.reduce(x, scope["op"], 0, device="cpu") == expected
        assert fused(x, device="cpu") == expected
        assert "Traced again" not in str(fused.plan(x))


def test_a_plan_is_kept_when_a_change_leaves_its_graph_alone(interpreted):
    scope = module_of("f = lambda x: x @ M.T if G > 0 else x")
    fused = kernels.fuse(scope["f"])
    plan = fused.plan(X)
    scope["G"] = 5
    assert fused.plan(X) is plan


def test_a_number_that_keeps_changing_stops_making_new_kernels(interpreted):
    scope = module_of("f = lambda x: x * G + 1")
    fused, programs = kernels.fuse(scope["f"]), set()
    for scope["G"] in range(2, 9):
        assert_same(fused(X), X * scope["G"] + 1)
        programs.add(fused.plan(X).steps[0]._kernel.program)
    assert len(programs) == 3


def test_replaced_arrays_are_freed(interpreted):
    scope = module_of("f = lambda x: x * W")
    fused, old = kernels.fuse(scope["f"]), weakref.ref(scope["W"])
    fused(X), fused(X[:1])
    gc.disable()
    try:
        scope["W"] = np.ones(3)
        fused(X)
        assert old() is None
    finally:
        gc.enable()


def test_a_profiler_goes_on_after_a_trace(interpreted):
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        assert not is_traced_again(kernels.fuse(lambda x: x + 1))
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_subclasses_that_compute_otherwise_are_refused(interpreted, tmp_path):
    matrix, square = np.matrix(np.eye(3)), kernels.fuse(lambda a: a * a)
    square(np.eye(3))
    with pytest.raises(TypeError, match=r"^a is a matrix.*np\.asarray"):
        square(matrix)
    with pytest.raises(TypeError, match=r"^a captured array is a matrix"):
        kernels.fuse(lambda x: x * matrix)(X)
    mapped = np.memmap(tmp_path / "x", X.dtype, "w+", shape=3)
    mapped[:] = X
    for plain in (mapped, X.view(type("Tagged", (np.ndarray,), {}))):
        assert_same(square(plain), X * X)
