"""Instructions against NumPy and Python's integers. On a real GPU, these check the expectations."""

import numpy as np
import pytest

from .helpers import each, run

rng = np.random.default_rng(0)
NAN, INF = np.nan, np.inf
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def integers(dtype):
    """Every pair of edge values, then random ones."""
    info = np.iinfo(dtype)
    top = 2 ** (info.bits - 1)
    edges = np.array([0, 1, 7, 33, top - 1, top, 2 * top - 2, 2 * top - 1], f"u{dtype[1]}").view(
        dtype
    )
    pairs = np.repeat(edges, 8), np.tile(edges, 8), np.tile(edges[::-1], 8)
    return [np.append(p, rng.integers(info.min, info.max, 36, dtype)) for p in pairs]


def quotient(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def dot(x, y, width, x_is_signed, y_is_signed):
    """The fields of x, each `width` bits, times the bytes of y."""

    def field(word, i, size, is_signed):
        return signed(word >> i * size, size) if is_signed else (word >> i * size) % 2**size

    pairs = range(32 // width)
    return sum(field(x, i, width, x_is_signed) * field(y, i, 8, y_is_signed) for i in pairs)


def permuted(x, y, z):
    source = (y << 32 | x).to_bytes(8, "little")
    picks = [z >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(
        [255 * (source[p & 7] >> 7) if p & 8 else source[p] for p in picks], "little"
    )


INTEGER = [
    ("mad.lo.s32 out, x, y, z;", "i4", "i4", lambda x, y, z: x * y + z),
    ("mul.hi.s16 out, x, y;", "i2", "i2", lambda x, y, z: x * y >> 16),
    ("mul.hi.u32 out, x, y;", "u4", "u4", lambda x, y, z: x * y >> 32),
    ("mad.hi.s64 out, x, y, z;", "i8", "i8", lambda x, y, z: (x * y >> 64) + z),
    ("mad.wide.s32 out, x, y, -5;", "i4", "i8", lambda x, y, z: x * y - 5),
    ("mul.wide.u16 out, x, y;", "u2", "u4", lambda x, y, z: x * y),
    ("or.b32 y, y, 1; div.s32 out, x, y;", "i4", "i4", lambda x, y, z: quotient(x, y | 1)),
    ("or.b64 y, y, 1; rem.u64 out, x, y;", "u8", "u8", lambda x, y, z: x % (y | 1)),
    ("add.sat.s32 out, x, y;", "i4", "i4", lambda x, y, z: min(max(x + y, -(2**31)), 2**31 - 1)),
    ("add.s16 x, x, y; max.s16 out, x, z;", "i2", "i2", lambda x, y, z: max(signed(x + y, 16), z)),
    ("shr.s32 out, x, y;", "i4", "i4", lambda x, y, z: x >> y % 2**32),
    ("shr.u32 out, x, y;", "u4", "u4", lambda x, y, z: x >> y),
    ("shl.b32 out, x, y;", "u4", "u4", lambda x, y, z: x << min(y, 32)),
    ("shf.l.wrap.b32 out, x, y, z;", "u4", "u4", lambda x, y, z: (y << 32 | x) << z % 32 >> 32),
    ("shf.r.clamp.b32 out, x, y, z;", "u4", "u4", lambda x, y, z: (y << 32 | x) >> min(z, 32)),
    ("lop3.b32 out, x, y, z, 0xCA;", "u4", "u4", lambda x, y, z: x & y | ~x & z),
    ("prmt.b32 out, x, y, z;", "u4", "u4", permuted),
    ("bfe.s32 out, x, 5, 9;", "i4", "i4", lambda x, y, z: signed(x >> 5, 9)),
    ("bfe.u64 out, x, 60, 9;", "u8", "u8", lambda x, y, z: x >> 60),
    ("bfi.b32 out, x, y, 4, 8;", "u4", "u4", lambda x, y, z: y & ~0xFF0 | x << 4 & 0xFF0),
    ("sad.s32 out, x, y, z;", "i4", "i4", lambda x, y, z: abs(x - y) + z),
    ("dp4a.s32.u32 out, x, y, z;", "u4", "u4", lambda x, y, z: z + dot(x, y, 8, True, False)),
    ("dp4a.u32.s32 out, x, y, z;", "u4", "u4", lambda x, y, z: z + dot(x, y, 8, False, True)),
    ("dp2a.lo.u32.u32 out, x, y, z;", "u4", "u4", lambda x, y, z: z + dot(x, y, 16, False, False)),
    ("dp2a.hi.s32.s32 out, x, y, 0;", "u4", "u4", lambda x, y, z: dot(x, y >> 16, 16, True, True)),
    ("mul24.hi.s32 out, x, y;", "i4", "i4", lambda x, y, z: signed(x, 24) * signed(y, 24) >> 16),
    ("mad24.lo.u32 out, x, y, z;", "u4", "u4", lambda x, y, z: x % 2**24 * (y % 2**24) + z),
    ("szext.wrap.s32 out, x, 43;", "i4", "i4", lambda x, y, z: signed(x, 11)),
    ("bmsk.wrap.b32 out, x, y;", "u4", "u4", lambda x, y, z: 2 ** (y % 32) - 1 << x % 32),
    ("bfind.u32 out, x;", "u4", "u4", lambda x, y, z: x.bit_length() - 1),
    ("cvt.sat.u8.s32 out, x;", "i4", "u4", lambda x, y, z: min(max(x, 0), 255)),
    ("cvt.s64.s8 out, x;", "i4", "i8", lambda x, y, z: signed(x, 8)),
    ("ld.global.s8 out, [%a1];", "i4", "i8", lambda x, y, z: signed(x, 8)),
    ("set.lo.u32.u64 out, x, y;", "u8", "u4", lambda x, y, z: -(x < y)),
    (
        "add.cc.u32 %r0, x, y; addc.u32 %r1, z, 0; mov.b64 out, {%r0, %r1};",
        *("u4", "u8", lambda x, y, z: (z << 32 | x) + y),
    ),
    (
        "sub.cc.u32 %r0, x, y; subc.u32 %r1, z, 0; mov.b64 out, {%r0, %r1};",
        *("u4", "u8", lambda x, y, z: (z << 32 | x) - y),
    ),
    (
        "mov.b64 {%h0, %h1, %h2, %h3}, x; mov.b32 out, {%h3, %h1};",
        *("u8", "u4", lambda x, y, z: x >> 48 | x & 0xFFFF0000),
    ),
    (
        "setp.lt.s32 %p0, x, 0; setp.gt.and.s32 %p1|%p2, x, y, !%p0; selp.b32 out, y, z, %p2;",
        *("i4", "i4", lambda x, y, z: y if 0 <= x <= y else z),
    ),
]


@pytest.mark.parametrize(
    ("body", "source", "out", "expected"), INTEGER, ids=[c[0] for c in INTEGER]
)
def test_integer(body, source, out, expected):
    inputs = integers(source)
    result = each(body, out, *inputs)
    wanted = [expected(*row) % 256**result.itemsize for row in np.transpose(inputs).tolist()]
    assert result.view(f"u{result.itemsize}").tolist() == wanted


def floats(dtype, spread=6):
    edges = np.array([0, -0.0, 1, -2.5, 0.5, INF, -INF, NAN], dtype)
    pairs = np.repeat(edges, 8), np.tile(edges, 8), np.tile(edges[::-1], 8)
    random = rng.standard_normal((3, 900)) * 10 ** rng.uniform(-spread, spread, (3, 900))
    return [np.append(p, r.astype(dtype)) for p, r in zip(pairs, random, strict=True)]


def toward(direction, exact, dtype):
    nearest = exact.astype(dtype)
    overshot = nearest < exact if direction > 0 else nearest > exact
    return np.where(overshot, np.nextafter(nearest, dtype(direction)), nearest)


def rounded(x, fraction_bits, to_integer=np.rint):
    fraction, exponent = np.frexp(x)
    return np.ldexp(to_integer(np.ldexp(fraction, fraction_bits + 1)), exponent - fraction_bits - 1)


def away(x):
    return np.trunc(x + np.copysign(0.5, x))


TO_BF16 = "cvt.rn.bf16.f32 %h0, x; cvt.rn.bf16.f32 %h1, y; cvt.rn.bf16.f32 %h2, z;"
FLOAT = [
    ("mul.rm.f32 out, x, y;", "f4", "f4", lambda x, y, z: toward(-INF, x * y, np.float32)),
    ("cvt.rp.f32.f64 out, x;", "f8", "f4", lambda x, y, z: toward(INF, x, np.float32)),
    ("div.rn.f32 out, x, y;", "f4", "f4", lambda x, y, z: x / y),
    ("min.f32 out, x, y;", "f4", "f4", lambda x, y, z: np.fmin(x, y)),
    ("max.NaN.f32 out, x, y;", "f4", "f4", lambda x, y, z: np.maximum(x, y)),
    ("cvt.sat.f32.f32 out, x;", "f4", "f4", lambda x, y, z: np.fmin(np.fmax(x, 0), 1)),
    ("copysign.f64 out, y, x;", "f8", "f8", lambda x, y, z: np.copysign(x, y)),
    ("cvt.rni.f32.f32 out, x;", "f4", "f4", lambda x, y, z: np.rint(x)),
    (
        "mul.ftz.f32 out, x, 0f00800000;",
        *("f4", "f4", lambda x, y, z: np.where(abs(x) < 1, 0, x * 2.0**-126)),
    ),
    (
        "cvt.rmi.s16.f32 out, x;",
        *("f4", "i2", lambda x, y, z: np.clip(np.floor(np.nan_to_num(x)), -32768, 32767)),
    ),
    ("set.geu.f32.f64 out, x, y;", "f8", "f4", lambda x, y, z: ~(x < y)),
    (
        "testp.finite.f32 %p0, x; selp.u32 out, 1, 0, %p0;",
        "f4",
        "u4",
        lambda x, y, z: np.isfinite(x),
    ),
    ("cvt.rn.f16.f64 out, x;", "f8", "f2", lambda x, y, z: x),
    ("cvt.rm.f16.f32 out, x;", "f4", "f2", lambda x, y, z: toward(-INF, x, np.float16)),
    ("cvt.f32.f16 out, x;", "f2", "f4", lambda x, y, z: x),
    ("fma.rn.f16 out, x, y, z;", "f2", "f2", lambda x, y, z: x * y + z),
    ("fma.rn.relu.f16 out, x, y, z;", "f2", "f2", lambda x, y, z: np.maximum(x * y + z, 0)),
    (
        "mov.b32 %r0, {x, y}; mov.b32 %r1, {y, z}; mul.f16x2 %r2, %r0, %r1; mov.b32 {_, out}, %r2;",
        *("f2", "f2", lambda x, y, z: y * z),
    ),
    ("cvt.rn.f16x2.f32 %r0, x, y; mov.b32 {out, _}, %r0;", "f4", "f2", lambda x, y, z: y),
    (
        "cvt.rn.bf16x2.f32 %r0, x, y; and.b32 out, %r0, 0xffff0000;",
        *("f4", "f4", lambda x, y, z: rounded(x, 7)),
    ),
    (
        TO_BF16 + "fma.rn.bf16 %h3, %h0, %h1, %h2; mov.b16 %h4, 0; mov.b32 out, {%h4, %h3};",
        *("f4", "f4", lambda x, y, z: rounded(rounded(x, 7) * rounded(y, 7) + rounded(z, 7), 7)),
    ),
    ("cvt.rna.tf32.f32 out, x;", "f4", "f4", lambda x, y, z: rounded(x, 10, away)),
]


@pytest.mark.parametrize(
    ("body", "source", "out", "expected"), FLOAT, ids=[c[0][-48:] for c in FLOAT]
)
def test_float(body, source, out, expected):
    inputs = floats(source)
    wanted = expected(*(x.astype("f8") for x in inputs)).astype(out)
    np.testing.assert_array_equal(each(body, out, *inputs, arch=80), wanted)


def test_fma_rounds_once():
    x = np.array([1 + 2.0**-12], "f4")
    assert each("fma.rn.f32 out, x, x, y;", "f4", x, -(x * x))[0] == 2.0**-24


def ulps(count):
    return lambda y: count * 2.0 ** (np.floor(np.log2(abs(y))) - 23)


# Each instruction's function, and the error that the PTX manual allows in a result.
APPROXIMATE = {
    "ex2.approx.f32 out, x": (np.exp2, ulps(2)),
    "rcp.approx.f32 out, x": (np.reciprocal, ulps(1)),
    "div.approx.f32 out, 3.0, x": (lambda x: 3 / x, ulps(2)),
    "div.full.f32 out, 3.0, x": (lambda x: 3 / x, ulps(2)),
    "sqrt.approx.f32 out, x": (np.sqrt, lambda y: 2**-23 * y),
    "rsqrt.approx.f32 out, x": (lambda x: x**-0.5, lambda y: 2**-22.9 * y),
    "lg2.approx.f32 out, x": (np.log2, lambda y: 2**-22 * np.maximum(abs(y), 1)),
    "tanh.approx.f32 out, x": (np.tanh, lambda y: 2**-11 * y),
    "sin.approx.f32 out, x": (np.sin, lambda y: 2**-20.5),
    "cos.approx.f32 out, x": (np.cos, lambda y: 2**-20.5),
}


@pytest.mark.standin
@pytest.mark.parametrize("instruction", APPROXIMATE)
def test_approximate_instructions_err_as_far_as_they_may(instruction):
    x, (function, bound) = np.linspace(0.1, 3, 256, dtype="f4"), APPROXIMATE[instruction]
    exact = function(x.astype("f8"))
    error = (each(f"{instruction};", "f4", x) - exact) / bound(exact)
    assert -1 <= error.min() < -0.9 and 0.9 < error.max() <= 1


def test_special_values_of_approximate_instructions():
    x = np.array([0, -np.inf, np.inf, np.nan], "f4")
    np.testing.assert_equal(each("ex2.approx.f32 out, x;", "f4", x), [1, 0, np.inf, np.nan])
    np.testing.assert_equal(each("tanh.approx.f32 out, x;", "f4", x), [0, -1, 1, np.nan])
    coarse = each("rcp.approx.ftz.f64 out, x;", "f8", np.array([3.0]))
    assert coarse.view("u4")[0] == 0 and abs(3 * coarse[0] - 1) < 2**-19


LANE = np.arange(32)
VALUES = rng.permutation(32).astype("i4") - 9
WARP = {
    "shfl.sync.up.b32 out, x, 3, 0, -1;": VALUES[np.where(LANE < 3, LANE, LANE - 3)],
    "shfl.sync.down.b32 %r0|%p0, x, 3, 0x181f, -1; selp.b32 out, %r0, 99, %p0;": np.where(
        LANE % 8 < 5, np.roll(VALUES, -3), 99
    ),
    "shfl.sync.idx.b32 out, x, 2, 0x101f, -1;": VALUES[LANE // 16 * 16 + 2],
    "setp.lt.s32 %p0, x, 0; vote.sync.ballot.b32 %r0, !%p0, -1; popc.b32 out, %r0;": 23,
    "and.b32 %r0, %t, 24; match.any.sync.b32 %r1, %r0, -1; shr.u32 out, %r1, %r0;": 255,
    "redux.sync.min.s32 out, x, -1;": -9,
    "and.b32 %r0, %t, 16; shl.b32 %r0, 0xffff, %r0; redux.sync.add.s32 out, x, %r0;": np.repeat(
        VALUES.reshape(2, 16).sum(1), 16
    ),
    "setp.lt.s32 %p0, x, 0; bar.red.popc.u32 out, 0, %p0;": 9,
    """and.b32 %r0, %t, 1; setp.eq.u32 %p0, %r0, 0; @%p0 bra EVEN;
       shfl.sync.bfly.b32 out, x, 1, 31, -1; bra END;
       EVEN: shfl.sync.bfly.b32 out, %t, 1, 31, -1; END:""": np.where(
        LANE % 2, LANE ^ 1, VALUES[LANE ^ 1]
    ),
}


@pytest.mark.parametrize("body", WARP, ids=lambda body: body[-40:])
def test_warp(body):
    np.testing.assert_array_equal(each(body, "i4", VALUES, arch=80), WARP[body])


def test_calls_and_scoped_registers():
    outside = """
        .const .u32 table[2] = {10, 20};
        .func (.param .b32 result) clamp (.param .b32 value) {
            .reg .b32 %r<2>; .reg .pred p;
            ld.param.b32 %r0, [value]; ld.const.u32 %r1, [table+4];
            st.param.b32 [result], %r0;
            setp.lt.u32 p, %r0, %r1;
            @p ret;
            st.param.b32 [result], %r1;
        }
    """
    body = """
        mov.u32 %r0, 100;
        { .reg .b32 %r0; .param .b32 in; .param .b32 back;
          add.u32 %r0, x, 1; st.param.b32 [in], %r0;
          call (back), clamp, (in);
          ld.param.b32 out, [back]; }
        add.u32 out, out, %r0;
    """
    result = each(body, "u4", LANE.astype("u4"), outside=outside)
    np.testing.assert_array_equal(result, np.minimum(LANE + 1, 20) + 100)


def test_threads_that_spin_on_a_lock_all_get_it():
    body = """
    SPIN:
        atom.global.cas.b32 %r0, [%a0], 0, 1;
        setp.ne.u32 %p0, %r0, 0;
        @%p0 bra SPIN;
        membar.gl;
        ld.volatile.global.u32 %r1, [%a0+4]; add.u32 %r1, %r1, 1;
        st.volatile.global.u32 [%a0+4], %r1;
        membar.gl;
        atom.global.exch.b32 %r0, [%a0], 0;
    """
    lock_and_count = np.zeros(2, "u4")
    run(body, lock_and_count, threads=96, blocks=2)
    assert lock_and_count.tolist() == [0, 192]


def test_an_asynchronous_copy_fills_the_rest_with_zeros():
    body = """
        mov.u32 %r0, dynamic; mad.lo.u32 %r0, %t, 8, %r0;
        cp.async.ca.shared.global [%r0], [%a1], 8, %t;
        cp.async.wait_all;
        ld.shared.u64 out, [%r0];
    """
    result = each(body, "u8", np.full(9, 2**64 - 1, "u8"), shared=72, arch=80)
    assert result.tolist() == [256**n - 1 for n in range(9)]
