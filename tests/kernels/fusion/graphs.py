"""Seeded random functions of NumPy code.

Each line is tried in NumPy as it is drawn. Values stay small multiples of a quarter for as long as
they can, which makes sums exact in any order. Only such values meet comparisons, argmax and casts,
so no rounding error can turn into a different answer.
"""

import random

import numpy as np

DTYPES = ("float32",) * 4 + ("float64", "float16", "int32", "int64", "int8", "uint8", "bool")
LARGEST = 256

# {a}, {b} and {c} are arrays, {n} is a number, and {r} are a reduction's options.
CONTINUOUS = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {n}", "{n} - {a}", "{a} + {n}", "-{a}"),
    *("abs({a})", "{a} ** 2", "np.maximum({a}, {b})", "np.minimum({a}, {n})"),
    *("np.clip({a}, -1, {n})", "np.clip({a}, {b}, {c})", "np.where({exact} > 0, {b}, {c})"),
    *("np.where({exact}, {a}, {n})", "{a}.astype('float64')", "{a}.copy()"),
)
ROUNDING = (
    *("np.tanh({a})", "np.exp(-abs({a} * 1.0))", "np.sqrt(abs({a} * 1.0) + 1)", "np.sin({a})"),
    *("{a} / (abs({b} * 1.0) + 1)", "np.log1p(abs({a} * 1.0))", "{a} / 3"),
    *("{b} * np.tanh({a})", "({b} + np.sin({c})).sum(-1)"),
)
STEPPED = (
    *("{a} < {b}", "{a} == {n}", "{a} >= {n}", "{a} // 2", "{a} % 3", "np.floor({a})"),
    *("np.sign({a})", "{a} & {b}", "{a} ^ {b}", "~{a}", "np.logical_or({a}, {b})"),
    *("{a}.astype('int32')", "{a}.astype('float32')", "{a}.astype(bool)"),
    *("{a}.argmax({r})", "np.argmin({a}, {r})", "{a}.any({r})", "np.all({a}, {r})"),
)
REDUCING = (
    *("{a}.sum({r})", "np.max({a}, {r})", "{a}.min({r})"),
    *("{a} - {a}.max({k})", "{b} * {a}.sum({k})"),
)
AVERAGING = ("{a}.mean({r})", "np.var({a}, {r})", "{a} - np.mean({a}, {k})")
PRODUCTS = ("{a} @ {b}", "{a} @ {b}.T", "{a} @ {b} + {c}")
VIEWS = (
    *("{a}.T", "{a}[..., None]", "{a}[None]", "{a}[:, None]", "{a}.squeeze()", "{a}[::-1]"),
    *("{a}[0]", "{a}[..., 1:]", "{a}[..., ::2]", "{a}.reshape(-1)", "np.swapaxes({a}, 0, -1)"),
    *("{a}.reshape({a}.shape[::-1])", "np.broadcast_to({a}, (2, *{a}.shape))"),
)
FAMILIES = {
    CONTINUOUS: 8,
    ROUNDING: 2,
    STEPPED: 3,
    REDUCING: 4,
    AVERAGING: 1,
    PRODUCTS: 3,
    VIEWS: 4,
}


def _array(draw, sizes):
    rank = draw.choice([1, 2, 2, 2, 3, 3, 0])
    shape = [draw.choice([size] * 5 + [1]) for size in sizes[3 - rank :]]
    dtype = np.dtype(draw.choice(DTYPES))
    values = np.random.default_rng(draw.getrandbits(32)).integers(-6, 7, [2 * n for n in shape])
    values = np.asarray(
        values / 2 if dtype.kind == "f" else abs(values) if dtype.kind == "u" else values
    )
    values = values.astype(dtype, order=draw.choice("CCF"))
    view = values[(*(draw.choice([slice(n), slice(None, None, 2)]) for n in shape), ...)]
    return view if draw.random() < 0.3 else view.copy(order="K")


def _options(draw, rank):
    axis = draw.choice([-1, -1, -1, 0, None, draw.randrange(max(rank, 1)), (0, -1)])
    return f"axis={axis}, keepdims={draw.random() < 0.5}", f"axis={axis}, keepdims=True"


def _is_exact(value):
    return bool(np.all(value.astype(float) * 4 % 1 == 0))


class RandomFunction:
    """`function(*args)`, with its `source`. `tolerance` suits the narrowest float that it uses."""

    def __init__(self, seed, lines):
        draw = random.Random(seed)
        sizes = draw.choice([(2, 5, 5), (3, 4, 9), (2, 3, 17), (4, 4, 4), (1, 7, 33)])
        given = {f"x{number}": _array(draw, sizes) for number in range(draw.randint(1, 4))}
        scope = {"np": np, "scale": 1.5, "count": 3, **given}
        names, exact, body = list(given), set(given), []
        while len(body) < lines:
            [family] = draw.choices(list(FAMILIES), list(FAMILIES.values()))
            a, b, c = (draw.choice(names[-2:] if draw.random() < 0.6 else names) for _ in "abc")
            template = draw.choice(family)
            used = [
                name
                for name, field in zip((a, b, c), "abc", strict=True)
                if f"{{{field}}}" in template
            ]
            r, k = _options(draw, np.ndim(scope[a]))
            n = draw.choice(["2", "0.5", "scale", "count", "(1 - scale)", "np.float32(2)"])
            code = template.format(a=a, b=b, c=c, n=n, r=r, k=k, exact=draw.choice(sorted(exact)))
            try:
                with np.errstate(all="raise"):
                    value = eval(code, scope)
            except (TypeError, ValueError, IndexError, ArithmeticError):
                continue
            is_exact = exact.issuperset(used) and family not in (ROUNDING, AVERAGING)
            if (
                not 0 < value.size < 3000
                or value.ndim > 4
                or abs(value.astype(float)).max() > LARGEST
            ):
                continue
            is_half = any(x.dtype == np.float16 for x in (value, *map(scope.get, used)))
            if family is STEPPED and not is_exact:
                continue
            if is_half and (not is_exact or family in (REDUCING, PRODUCTS)):
                continue  # NumPy rounds each partial sum of float16.
            if code.endswith("** 2") and not value.ndim and scope[a].dtype == bool:
                continue  # NumPy gives int64 for a scalar, but int8 for an array of no axes.
            names.append(name := f"t{len(body)}")
            scope[name] = value
            body.append(f"{name} = {code}")
            if is_exact and _is_exact(value):
                exact.add(name)
        unused = [n for n in names[len(given) :] if not any(n in x.partition("=")[2] for x in body)]
        results = [*unused[-3:], *draw.sample(names, draw.randint(0, 1))] or names[-1:]
        head = f"def function({', '.join(given)}, scale, count):"
        self.source = "\n    ".join([head, *body, f"return {', '.join(results)}"])
        exec(self.source, namespace := {"np": np})
        self.function, self.args = namespace["function"], (*given.values(), 1.5, 3)
        is_single = any(scope[name].dtype == np.float32 for name in names if name not in exact)
        self.tolerance = 0 if exact.issuperset(names) else 1e-4 if is_single else 1e-11
