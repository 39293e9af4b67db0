"""A wrong config never wins. The wrong ones here are also the fastest."""

import dataclasses

import numpy as np
import pytest
from numba import cuda, njit, typed

from nbtune import CheckWarning, Config, TuningError, autotune, space
from tests.nbtune.helpers import errors_of, no_warnings, ramp, records

HALF, NAN, OFF = "half", "nan", "off"


def faulty(kinds, **options):
    """Doubles x into out, in as many wrong ways as `kinds` names."""
    last = []

    def double(x, out, KIND):
        last.append(KIND)
        count = x.size // 2 if KIND == HALF else x.size
        out[:count] = 2 * x[:count]
        if KIND in (NAN, OFF):
            out[1] = np.nan if KIND == NAN else out[1] * 1.1

    def timer(call):
        call()
        return 1.0 if isinstance(last[-1], str) else 2.0 + last[-1]

    return autotune([Config(KIND=kind) for kind in kinds], do_bench=timer, **options)(double)


@pytest.mark.parametrize("stale", [0.0, np.nan, "the answer"])
@pytest.mark.parametrize("kinds", [(HALF, 0), (0, HALF), (NAN, 0), (0, NAN), (OFF, 0, 1), (0, OFF)])
def test_a_wrong_config_loses_wherever_it_is_listed(kinds, stale):
    kernel, x = faulty(kinds), ramp()
    out = 2 * x if stale == "the answer" else np.full_like(x, stale)
    [wrong] = [kind for kind in kinds if isinstance(kind, str)]
    if (wrong, stale) == (HALF, "the answer"):
        kernel = faulty(kinds, outputs=["out"])  # Nothing else tells which array a launcher writes.
    with pytest.warns(CheckWarning, match=rf"(?s)KIND=0 .*KIND={wrong}: out differs.*check=False"):
        kernel(x, out)
    np.testing.assert_array_equal(out, 2 * x)
    assert kernel.best_config["KIND"] == 0 and errors_of(records()[0]) == {f"KIND={wrong}": "check"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_a_gpu_config_that_writes_half_loses_even_if_the_output_holds_the_answer(order, dtype):
    @autotune(space(SHARE=[2, 1][::order], block=[64]), grid=5)
    @cuda.jit
    def double(x, out, SHARE):
        i = cuda.grid(1)
        if i < x.size // SHARE:
            out[i] = 2 * x[i]

    x = ramp(dtype=dtype)
    with pytest.warns(CheckWarning):
        double(cuda.to_device(x), cuda.to_device(2 * x))
    assert double.best_config["SHARE"] == 1


def test_a_reference_overrules_the_majority():
    def writes(x, out):
        out[:] = 2 * x
        out[1] *= 1.1

    def returns(x, out):
        return np.where(np.arange(x.size) == 1, 2.2, 2) * x

    for reference in (writes, returns):
        kernel, x = faulty([0, 1, OFF], reference=reference, name=reference.__name__), ramp()
        with pytest.warns(CheckWarning, match="disagree with the reference"):
            kernel(x, np.zeros_like(x))
        assert kernel.best_config["KIND"] == OFF


def test_a_reference_gets_host_copies_of_device_arrays():
    @autotune(space(A=[1, 2], block=[1]), grid=1, reference=lambda x: x.__iadd__(2))
    @cuda.jit
    def add(x, A):
        x[0] += A

    x = cuda.to_device(np.zeros(1))
    with pytest.warns(CheckWarning):
        add(x)
    assert x[0] == 2


def test_when_every_config_fails_the_reference_nothing_runs():
    x, out = ramp(), np.zeros(300, "f4")
    with pytest.raises(TuningError, match=r"(?s)KIND=half: out differs.*KIND=nan: out differs"):
        faulty([HALF, NAN], reference=lambda x, out: 2 * x)(x, out)
    assert not out.any()


def test_the_check_can_be_loosened_or_switched_off():
    for index, options in enumerate(
        [{"check": False}, {"rtol": 0.2}, {"atol": lambda meta: np.inf}]
    ):
        kernel = faulty([0, OFF], name=f"k{index}", **options)
        with no_warnings():
            kernel(ramp(), ramp())
        assert kernel.best_config["KIND"] == OFF


def test_switching_the_check_on_does_not_trust_an_unchecked_winner():
    faulty([0, OFF], check=False)(ramp(), ramp())
    with pytest.warns(CheckWarning):
        (kernel := faulty([0, OFF]))(ramp(), ramp())
    assert kernel.best_config["KIND"] == 0
    (kernel := faulty([0, OFF], rtol=0.2))(ramp(), ramp())
    assert kernel.best_config["KIND"] == OFF


def test_a_config_that_is_added_later_is_checked_against_the_leader():
    faulty([0, 1])(ramp(), ramp())
    with pytest.warns(CheckWarning):
        (kernel := faulty([OFF, 0, 1]))(ramp(), ramp())
    assert kernel.best_config["KIND"] == 0


def test_returned_values_are_compared():
    @autotune(space(A=[2, 1, 3]))
    def power(x, A):
        return x.size, {"y": x ** (2 if A != 2 else 3)}

    with pytest.warns(CheckWarning, match=r"A=2: the result\[1\] differs"):
        assert power(ramp(3))[1]["y"].tolist() == [1, 4, 9]


@njit
def sum_in_parts(x, out, PARTS):
    parts = np.zeros(PARTS, x.dtype)
    for i in range(x.size):
        parts[i % PARTS] += x[i]
    out[0] = parts.sum()


def test_sums_that_differ_only_in_rounding_do_not_alarm():
    kernel, random = autotune(space(PARTS=[1, 64]), ["x"])(sum_in_parts), np.random.default_rng(0)
    noise = random.standard_normal(100_000)
    for x in (
        np.full(1_000_000, 0.1),
        noise[:-1],
        noise - noise.mean(),
        random.random(120) * 1e-20,
    ):
        with no_warnings():
            kernel(x.astype("f4"), np.zeros(1, "f4"))
    assert [len(record.timed) for record in records()] == [2] * 4


def test_nan_and_infinity_that_all_configs_give_do_not_alarm():
    x = np.array([np.nan, np.inf, -np.inf, 1, 0], "f2")
    with no_warnings():
        faulty([0, 1])(x, np.zeros_like(x))


def test_tiny_outputs_are_still_compared():
    with pytest.warns(CheckWarning):
        faulty([0, OFF])(np.full(9, 1e-20, "f4"), np.zeros(9, "f4"))


@pytest.mark.parametrize("data", ["random", "ones"])
@pytest.mark.parametrize("scale", [1, 1e-6])
def test_a_long_sum_or_mean_that_drops_its_tail_loses(data, scale):
    @autotune(space(TILE=[1000, 65536]))
    def total(x, TILE):
        return x[: x.size // TILE * TILE].sum() * np.float32(scale)

    x = np.random.default_rng(0).random(10**6, "f4") if data == "random" else np.ones(10**6, "f4")
    with pytest.warns(CheckWarning, match="TILE=65536: the result differs"):
        total(x)


def test_a_reference_notices_a_kernel_that_writes_nothing():
    @autotune(space(A=[1, 2]), reference=lambda x, y: np.copyto(y, x))
    @njit
    def forgetful(x, y, A):
        y = x  # noqa: F841

    with pytest.raises(TuningError, match="y differs"):
        forgetful(ramp(), np.zeros(300, "f4"))


def test_the_order_of_a_returned_dict_does_not_matter():
    with no_warnings():
        autotune(space(A=[1, -1]))(lambda A: dict([("a", 1), ("b", 2)][::A]))()


def test_a_wrong_config_that_came_first_is_outvoted_in_the_end():
    with pytest.warns(CheckWarning):
        for count in (1, 2, 3):
            (kernel := faulty([OFF, 0, 1][:count]))(ramp(), ramp())
    assert kernel.best_config["KIND"] == 0 and errors_of(records()[0]) == {"KIND=off": "check"}


def test_small_outputs_beside_large_ones_are_compared():
    @autotune(space(SMALL=[1, 0]))
    def mixed(SMALL):
        return np.array([SMALL] * 40 + [1e4] * 60, "f4")

    with pytest.warns(CheckWarning, match="SMALL=0"):
        mixed()


def test_what_is_written_but_not_compared_is_still_protected():
    @autotune(space(A=[1, 2]), outputs=["out"])
    @njit
    def counted(out, count, A):
        out[0] = 1
        count[0] += A

    with no_warnings():
        counted(np.zeros(1), count := np.zeros(1))
    assert count[0] == counted.best_config["A"]


@njit
def doubled(x, PARTS):
    out = np.empty_like(x)
    for i in range(min(x.size, abs(PARTS) * x.size // 8)):
        out[i] = 2 * x[i]
    return out


def tensor_doubled(x, PARTS):
    torch = pytest.importorskip("torch")
    out, count = torch.empty(x.size), abs(PARTS) * x.size // 8
    out[:count] = torch.from_numpy(2 * x[:count])
    return {"size": x.size, "out": out.view(2, -1)}


@pytest.mark.parametrize("parts", [(8, 9, 7), (7, 8), (7, -7, 8)])
@pytest.mark.parametrize(
    ("function", "dtype"),
    [(doubled, "f4"), (doubled, "i8"), (doubled.py_func, "f2"), (tensor_doubled, "f4")],
)
def test_a_config_that_leaves_part_of_a_new_array_unwritten_loses(function, dtype, parts):
    kernel = autotune(space(PARTS=parts), ["x"], do_bench=lambda call: 1)(function)
    for size in (64, 200, 4000, 20000):
        x = (ramp(size, "i8") % 100 + 1).astype(dtype)
        function(x, 8)  # Leaves the answer with the allocator.
        # Pages that went back to the system meanwhile come with zeros in place of the marker.
        with pytest.warns(
            CheckWarning, match=r"PARTS=7: the result.* (nothing written|0\.?0?) for"
        ):
            kernel(x)
        timed = [r.config["PARTS"] for r in kernel.explain(x).results if r.time_ms]
        assert sorted(timed) == [count for count in parts if count >= 8]


@pytest.mark.parametrize("value", [np.True_, np.uint8(0xA5), np.uint8(0)])
def test_no_answer_hides_an_unwritten_part_by_looking_like_a_marker(value):
    @autotune(space(COUNT=[3000, 3001, 2999]))
    def full(COUNT):
        out = np.empty(3000, value.dtype)
        out[:COUNT] = value
        return out

    with pytest.warns(CheckWarning, match="COUNT=2999"):
        full()


def test_arrays_that_are_returned_but_not_new_keep_their_values():
    table, rows = np.ones((64, 9)), iter(range(64))
    returns = [lambda x, A: table, lambda x, A: table[next(rows)], lambda x, A: x[::2]]
    for function in returns:
        with no_warnings():
            result = autotune(space(A=[1, 2]), do_bench=lambda call: 1)(function)(x := np.ones(9))
        assert (result == 1).all() and (table == 1).all() and (x == 1).all()


def spoiling(x, out, KIND):
    """Doubles x, but for the element that `KIND` picks."""
    for i in range(x.size):
        out[i] = 2 * x[i]
    if KIND < 0:
        out[1] = np.nan
    elif KIND == 1:
        out[2] = 0


@pytest.mark.parametrize("stale", [0.0, np.nan, "the answer"])
@pytest.mark.parametrize("compiled", [False, True])
def test_one_finite_result_beats_a_majority_with_nan(compiled, stale):
    kernel = autotune(space(KIND=[-1, -2, -3, 0]))(njit(spoiling) if compiled else spoiling)
    out = 2 * ramp() if stale == "the answer" else np.full(300, stale, "f4")
    with pytest.warns(CheckWarning, match=r"KIND=-3: out differs .* nan for 4.0 at \[1\]"):
        kernel(ramp(), out)
    np.testing.assert_array_equal(out, 2 * ramp())


def test_a_majority_keeps_the_nan_that_its_input_calls_for():
    x = np.array([1, 2, np.nan], "f4")
    with pytest.warns(CheckWarning, match="KIND=1"):
        autotune(space(KIND=[1, 0, 2]))(spoiling)(x, out := np.zeros(3, "f4"))
    np.testing.assert_array_equal(out, 2 * x)

    @autotune(space(COUNT=[2, 4, 5]))
    def root(x, out, COUNT):
        with np.errstate(invalid="ignore"):
            out[:COUNT] = np.sqrt(x[:COUNT])

    with pytest.warns(CheckWarning, match="COUNT=2"):
        root(np.array([1, 4, 9, -1.0]), out := np.zeros(4))
    np.testing.assert_array_equal(out, [1, 2, 3, np.nan])


def test_the_largest_group_is_found_among_many_that_disagree():
    runs = []

    @autotune(space(A=range(30)), do_bench=lambda call: 1)
    def scatter(out, A):
        runs.append(A)
        out[:] = min(A, 28) + 1

    with pytest.warns(CheckWarning):
        scatter(out := np.zeros(9))
    assert out[0] == 29 and len(runs) < 3 * 30


@dataclasses.dataclass
class Answer:
    values: object
    seconds: float = dataclasses.field(compare=False)
    parent: object = None

    def __post_init__(self):
        self.parent = self


@pytest.mark.parametrize(
    "packed",
    [lambda x, k: Answer(x, k), lambda x, k: typed.List(x[:3]), lambda x, k: x.tolist()],
    ids=["dataclass", "typed list", "long list"],
)
def test_a_wrong_answer_is_seen_inside_what_is_returned(packed):
    kernel = autotune(space(K=[0, 1, 2]))(lambda x, K: packed(x + (K == 0), K))
    with pytest.warns(CheckWarning, match="K=0: the result differs"):
        kernel(np.ones(2000))
    assert errors_of(records()[0]) == {"K=0": "check"}
