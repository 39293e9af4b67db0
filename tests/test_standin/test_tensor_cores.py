"""ldmatrix and mma, against the PTX manual's fragment layouts and against Triton's kernels."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import standin

from .helpers import in_child, needs_sm, run

rng = np.random.default_rng(0)


def stored(matrix, dtype):
    """Values that a tensor-core type holds exactly, in its bits."""
    if dtype == "bf16":
        return (np.ascontiguousarray(matrix, "f4").view("u4") >> 16).astype("u2")
    return np.ascontiguousarray(matrix, "f2" if dtype in ("f16", "fp16") else "f4")


def registers(first, count):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def per_lane(action, pointer, first, count):
    """Load or store each lane's `count` consecutive words."""
    operands = registers(first, count), f"[{pointer}]"
    vector = f".v{count}" if count > 1 else ""
    return f"""
        mad.wide.u32 {pointer}, %t, {4 * count}, {pointer};
        {action}.global{vector}.b32 {", ".join(operands if action == "ld" else operands[::-1])};
    """


def mma(dtype, a, b, c):
    """`a @ b + c` for stacks of 16 x k, k x 8 and 16 x 8 matrices, by one instruction each."""
    k = a.shape[-1]
    group, member = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4
    i, j, n = np.arange(k // 2), np.arange(k // 4), np.arange(4)
    if dtype == "tf32":
        a_parts = a[:, group + 8 * (i % 2), member + 4 * (i // 2)]
        b_parts = b[:, member + 4 * j, group]
    else:
        a_parts = a[:, group + 8 * (i // 2 % 2), 2 * member + i % 2 + 8 * (i // 4)]
        b_parts = b[:, 2 * member + j % 2 + 8 * (j // 2), group]
    outputs = slice(None), group + 8 * (n // 2), 2 * member + n % 2
    a_parts, b_parts, d = stored(a_parts, dtype), stored(b_parts, dtype), stored(c[outputs], "f32")

    words = a_parts[0, 0].nbytes // 4
    body = f"""
        mov.u32 %r20, %ctaid.x; mad.lo.u32 %t, %r20, 32, %t;
        {per_lane("ld", "%a0", 0, words)} {per_lane("ld", "%a1", 4, words // 2)}
        {per_lane("ld", "%a2", 8, 4)}
        mma.sync.aligned.m16n8k{k}.row.col.f32.{dtype}.{dtype}.f32
            {registers(8, 4)}, {registers(0, words)}, {registers(4, words // 2)}, {registers(8, 4)};
        st.global.v4.b32 [%a2], {registers(8, 4)};
    """
    run(body, a_parts, b_parts, d, blocks=len(a), arch=80)
    result = np.empty(c.shape, "f4")
    result[outputs] = d
    return result


@pytest.mark.parametrize(
    ("dtype", "k"), [("f16", 16), ("bf16", 16), ("f16", 8), ("bf16", 8), ("tf32", 8)]
)
def test_mma(dtype, k):
    a, b, c = (rng.integers(-8, 8, shape) for shape in ((2, 16, k), (2, k, 8), (2, 16, 8)))
    np.testing.assert_array_equal(mma(dtype, a, b, c), a @ b + c)


def dot_products(dtype, a, b, c):
    """`sum(a * b) + c` for each row, as the first output of an mma."""
    k = 8 if dtype == "tf32" else 16
    left, right, start = (np.zeros((len(c), *shape)) for shape in ((16, k), (k, 8), (16, 8)))
    left[:, 0, : a.shape[1]], right[:, : a.shape[1], 0], start[:, 0, 0] = a, b, c
    return mma(dtype, left, right, start)[:, 0, 0]


def check_sums(gpu):
    """Cases that follow from the rule, and sums recorded on the card if a file of them is named."""
    kept = {"H100": 25, "A100": 24}[gpu]
    ulp, last = 2.0**-23, 2.0**-kept
    cases = [
        (1, [1.75 * ulp], 1 + ulp),  # the sum is cut, not rounded
        (-1, [-1.75 * ulp], -1 - ulp),
        (1, [last] * 8, 1 + 8 * last),
        (1, [last / 2] * 8, 1),  # each term is cut before it is added
        (1, [-last / 2] * 8, 1),
        (1, [ulp / 2, *[0] * 7, ulp / 2], 1 + ulp * (gpu == "H100")),  # 16 or 8 at a time
        (1, [np.inf], np.inf),
        (np.inf, [-np.inf], np.nan),
        (2.0**127, [2.0**127], np.inf),
    ]
    c, terms, expected = zip(*cases, strict=True)
    a = np.array([[*each, *[0] * (16 - len(each))] for each in terms])
    np.testing.assert_array_equal(dot_products("bf16", a, np.ones_like(a), c), expected)
    # 1.5 * 1.5 is above 2, but is aligned by the exponent of its inputs.
    a, b = np.array([[1.5, last, -1.5]]), np.array([[1.5, 1, 1.5]])
    assert dot_products("bf16", a, b, [0]) == last

    if recorded := os.environ.get("STANDIN_RECORDED_SUMS"):
        for name, dtype in ("fp16", "f16"), ("bf16", "bf16"), ("tf32", "tf32"):
            a, b, c, d = (np.load(recorded)[f"{gpu}_{name}_{part}"] for part in "abcd")
            np.testing.assert_array_equal(dot_products(dtype, a, b, c.ravel()), d.ravel())


@pytest.mark.standin
@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_mma_cuts_its_terms_and_its_sum(gpu):
    in_child(check_sums, gpu, env=standin.environment(devices=gpu))


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("tiles", [1, 2, 4])
def test_ldmatrix(tiles, trans):
    rows, out = np.arange(256, dtype="u2").reshape(32, 8), np.zeros((32, tiles, 2), "u2")
    body = f"""
        {per_lane("ld", "%a0", 0, 4)}
        mov.u32 %r4, dynamic; mad.lo.u32 %r5, %t, 16, %r4;
        st.shared.v4.b32 [%r5], {registers(0, 4)};
        bar.sync 0;
        xor.b32 %r5, %t, 31; mad.lo.u32 %r5, %r5, 16, %r4;
        ldmatrix.sync.aligned.m8n8.x{tiles}{trans}.shared.b16 {registers(0, tiles)}, [%r5];
        {per_lane("st", "%a1", 0, tiles)}
    """
    run(body, rows, out, shared=512)
    matrices = rows[::-1].reshape(4, 8, 8)[:tiles]
    matrices = matrices.transpose(0, 2, 1) if trans else matrices
    np.testing.assert_array_equal(out, matrices.reshape(tiles, 32, 2).transpose(1, 0, 2))


# dtype, tile, depth, B transposed, warps, stages. Triton multiplies fp32 as tf32.
TRITON_CASES = [
    (dtype, *shape)
    for dtype in ("fp16", "bf16", "fp32")
    for shape in [
        (64, 32, False, 4, 3),
        (32, 16, True, 2, 2),
        (128, 32, True, 8, 3),
        (16, 16, False, 1, 1),
    ]
]


def compiled_by_triton(cases, tmp_path_factory):
    """Compiled in a child, because Triton and Numba each bring their own LLVM."""
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton, as the independent source of PTX: pip install triton")
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, Path(__file__).with_name("triton_matmul.py"), json.dumps(cases)]
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    return dict(zip(cases, json.loads(output), strict=True))


@pytest.fixture(scope="module")
def triton_kernels(tmp_path_factory):
    return compiled_by_triton(TRITON_CASES, tmp_path_factory)


@pytest.mark.sweep
@pytest.mark.parametrize("case", TRITON_CASES, ids=str)
def test_tritons_matmul_gives_numpys_result(case, triton_kernels):
    needs_sm(80)
    dtype, tile, _, transposed, warps, stages = case
    ptx = triton_kernels[case]["ptx"]
    assert "mma.sync" in ptx and "ldmatrix" in ptx and ("cp.async" in ptx) == (stages > 1)

    m, n, k = 144, 80, 112
    a, b, c = rng.integers(-8, 8, (m, k)), rng.integers(-8, 8, (k, n)), np.zeros((m, n), "f4")
    arguments = [stored(a, dtype), stored(b.T if transposed else b, dtype), c, *np.int32([m, n, k])]
    arguments += [np.uint64(0)] * (ptx.count("\t.param ") - len(arguments))  # unused scratch space
    grid = -(-m // tile), -(-n // tile)
    standin.run_ptx(
        ptx, "matmul", grid, 32 * warps, *arguments, shared=triton_kernels[case]["shared"]
    )
    np.testing.assert_array_equal(c, a @ b)
