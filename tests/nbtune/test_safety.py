"""The first call has exactly the effect of one launch."""

import collections
import contextlib
import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest
from numba import cuda, njit, typed

import nbtune
from nbtune import autotune, space
from nbtune._store import LOCKS, own_files
from tests import standin
from tests.nbtune.helpers import costed, no_warnings, ramp, records

pytestmark = pytest.mark.filterwarnings("ignore:.*Host array used")
BLOCKS = space(block=[32, 128])
RECORD = np.dtype([("count", "i4"), ("value", "f8")], align=True)


def host(array):
    return array if isinstance(array, np.ndarray) else array.copy_to_host()


@cuda.jit
def add_on_gpu(a, b, eps, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] += a[i] + b[i] + eps


@njit
def add_on_cpu(a, b, eps, out, A):
    for i in range(out.size):
        out[i] += a[i] + b[i] + eps


def launch_on_gpu(a, b, eps, out, block):
    add_on_gpu[4, block](a, b, eps, out)


def add_in_numpy(a, b, eps, out, A):
    out += a + b + eps


KINDS = {
    "cuda": lambda: (autotune(BLOCKS, grid=4)(add_on_gpu), cuda.to_device),
    "cuda with host arrays": lambda: (autotune(BLOCKS, grid=4)(add_on_gpu), np.array),
    "cuda launcher": lambda: (autotune(BLOCKS)(launch_on_gpu), cuda.to_device),
    "njit": lambda: (autotune(space(A=[1, 2]))(add_on_cpu), np.array),
    "numpy": lambda: (autotune(space(A=[1, 2]))(add_in_numpy), np.array),
}
ALIASES = {
    "apart": lambda m: (m[:40], m[40:80], m[80:120]),
    "strided": lambda m: (m[0:120:3], m[1:120:3], m[2:120:3]),
    "twice": lambda m: (x := m[:40], m[40:80], x),
    "overlapping": lambda m: (m[:40], m[10:50], m[:20:1][:10]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_accumulating_kernel_adds_once_however_its_arrays_alias(kind):
    kernel, place = KINDS[kind]()
    for pick in ALIASES.values():
        expected, memory = ramp(130), place(ramp(130))
        a, b, out = pick(expected)
        out += a[: out.size] + b[: out.size] + 0.5
        a, b, out = pick(memory)
        nbtune.clear("*")
        with no_warnings():
            kernel(a[: out.size], b[: out.size], 0.5, out) if kind == "numpy" else kernel(
                a, b, 0.5, out
            )
        np.testing.assert_array_equal(host(memory), expected)
        assert len(records()[0].timed) == 2


def test_copies_keep_the_overlap_alignment_and_strides_of_the_originals():
    seen = []

    @autotune(space(A=[1, 2]))
    def look(x, y, A):
        seen.append((y.ctypes.data - x.ctypes.data, x.ctypes.data % 64, x.strides, y.strides))

    memory = ramp(100)
    look(memory[3:60:2], memory[50:10:-1])
    assert len(seen) > 2 and len(set(seen)) == 1


@pytest.mark.parametrize("place", [cuda.to_device, np.array])
def test_an_atomic_sum_is_right_on_the_tuning_call(place):
    @autotune(BLOCKS, grid=4)
    @cuda.jit
    def total(x, out):
        i = cuda.grid(1)
        if i < x.size:
            cuda.atomic.add(out, 0, x[i])

    out = place(np.zeros(1, "f4"))
    total(place(ramp(120)), out)
    assert host(out)[0] == 120 * 121 / 2


@pytest.mark.parametrize("place", [cuda.to_device, np.array])
def test_tuples_and_record_arrays(place):
    @autotune(BLOCKS, grid=1)
    @cuda.jit
    def bump(pair, table):
        if cuda.grid(1) == 0:
            pair[0][0] += 1
            pair[1][0][0] += 2
            table[1].count += 3
            table[1].value += 0.5

    first, second, table = place(np.zeros(1)), place(np.zeros(1)), place(np.zeros(2, RECORD))
    with no_warnings():
        bump((first, (second, 7)), table)
    assert (host(first)[0], host(second)[0], host(table)[1].item()) == (1, 2, (3, 0.5))


def test_containers_and_objects_change_once():
    @dataclasses.dataclass
    class State:
        total: np.ndarray

    @autotune(space(A=[1, 2]))
    def step(items, table, state, buffer, record, random, A):
        items.append(1)
        items[0] += 1
        table["x"] += 1
        table["calls"] += 1
        state.total += 1
        buffer[0] += 1
        record["count"] += 1
        return random.random()

    items, table = [np.zeros(1)], {"x": np.zeros(1), "calls": 0}
    state, buffer, rows = State(np.zeros(1)), bytearray(1), np.zeros(1, RECORD)
    with no_warnings():
        drawn = step(items, table, state, buffer, rows[0], np.random.default_rng(1))
    assert [items[0], len(items) - 1, *table.values(), state.total, buffer[0], rows["count"]] == [
        1
    ] * 7
    assert drawn == np.random.default_rng(1).random()


def test_a_typed_list_changes_once():
    @autotune(space(A=[1, 2]))
    @njit
    def push(items, A):
        items[0][0] += 1
        items.append(items[0])

    items = typed.List([np.zeros(1)])
    push(items)
    assert len(items) == 2 and items[0][0] == 1


class Foreign:
    """Another library's device array, which counts how often it is asked where it lies."""

    def __init__(self, array, stream=None):
        self.array, self.stream, self.reads = array, stream, 0

    @property
    def __cuda_array_interface__(self):
        self.reads += 1
        return self.array.__cuda_array_interface__ | {"stream": self.stream}


def test_foreign_arrays_change_once_and_a_warm_call_reads_their_interface_once():
    kernel = autotune(BLOCKS, ["out"], grid=4)(add_on_gpu)
    a, b, out = (Foreign(cuda.to_device(ramp(100))) for _ in range(3))
    kernel(a, b, 0.0, out)
    a.reads = b.reads = out.reads = 0
    kernel(a, b, 0.0, out)
    assert (a.reads, b.reads, out.reads) == (1, 1, 1)
    np.testing.assert_array_equal(out.array.copy_to_host(), 5 * ramp(100))


@pytest.mark.standin
def test_a_foreign_array_brings_its_stream():
    kernel, stream = autotune(BLOCKS, grid=4)(add_on_gpu), cuda.stream()
    arrays = [Foreign(cuda.to_device(ramp(100)), int(stream.handle)) for _ in range(3)]
    with standin.counters() as counted:
        kernel(*arrays[:2], 0.0, arrays[2])
    assert {launch.stream for launch in counted.launch_log} == {int(stream.handle)}


def test_tensors_change_once_and_those_that_need_grad_are_refused():
    torch = pytest.importorskip("torch")
    for kernel in (KINDS["njit"]()[0], KINDS["numpy"]()[0]):
        x, out = torch.ones(5), torch.zeros(5)
        kernel(x, x, 0.5, out)
        assert out.tolist() == [2.5] * 5
        with pytest.raises(TypeError, match="requires grad"):
            kernel(torch.ones(5, requires_grad=True), x, 0.5, out)


@pytest.mark.standin
@pytest.mark.parametrize("kind", ["cuda", "cuda launcher"])
@pytest.mark.parametrize("large", ["input", "output"])
def test_an_array_that_fills_most_of_the_device_tunes(tight_memory, kind, large):
    kernel, _ = KINDS[kind]()
    big, small = cuda.to_device(np.ones(1_500_000, "f4")), cuda.to_device(np.ones(100, "f4"))
    a, out = (big, small) if large == "input" else (small, big[::15_000])
    with no_warnings(), standin.counters() as counted:
        kernel(a, a, 0.0, out)
    assert out[0] == 3 and len(records()[0].timed) == 2
    if (kind, large) == ("cuda", "input"):
        assert max(t.bytes for t in counted.transfers if t.kind == "memcpy") < 100_000


class Subclass(np.ndarray):
    """Not an array that a race can copy, so it runs in place."""


@pytest.mark.parametrize("kind", [np.ndarray, Subclass])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("after", [1, 2, 5])
def test_an_error_in_mid_race_leaves_the_arguments_and_no_lock(cache_dir, kind, error, after):
    runs = []

    @autotune(space(A=[1, 2]))
    def failing(x, A):
        x += 1
        runs.append(A)
        if len(runs) == after:
            raise error

    x = np.zeros(3).view(kind)
    with pytest.raises(error):
        failing(x)
    assert not x.any() and not records() and not own_files(cache_dir, LOCKS)
    with no_warnings():
        failing(x)
    assert x[0] == 1


def test_hooks_and_zeroing_act_on_the_copies():
    events = []

    @autotune(
        space(A=[1, 2]),
        reset_to_zero=["out"],
        restore_value=["x"],
        pre_hook=lambda args, reset_only=False: events.append(("pre", args["A"], args["out"][0])),
        post_hook=lambda args, exception: events.append(("post", args["out"][0], exception)),
    )
    def accumulate(x, out, A):
        x += 1
        out += x

    x, out = np.ones(1), np.full(1, 10.0)
    accumulate(x, out)
    assert (x[0], out[0]) == (2, 12)
    assert set(events) == {("pre", 1, 0), ("pre", 2, 0), ("post", 2, None)}


def test_inputs_give_the_race_smaller_arguments():
    sizes = []

    @autotune(space(A=[1, 2]), ["x"], inputs=lambda meta: {"x": meta["x"][:2]})
    def bump(x, A):
        sizes.append(x.size)
        x += 1

    x = np.zeros(50)
    bump(x)
    assert set(sizes[:-1]) == {2} and sizes[-1] == 50 and (x == 1).all()
    with pytest.raises(TypeError, match="inputs= of add_one must return a dict"):
        costed([1, 2], inputs=lambda meta: {"y": 1})(x)


def test_a_tuned_method_changes_its_object_once():
    @dataclasses.dataclass(slots=True)
    class Fields:
        now: np.ndarray
        next: np.ndarray

    class Simulation:
        def __init__(self):
            self.grid = types.SimpleNamespace(fields=Fields(np.zeros(2), np.zeros(2)), owner=self)
            self.steps, self.log, self.counts = 0, collections.deque(), collections.Counter()
            self.masked = np.ma.masked_array([0.0, 0.0], [False, False])

        def __call__(self): ...

        @autotune(space(A=[1, 2]))
        def step(self, A):
            fields = self.grid.fields
            fields.next[:] = fields.now + 1
            fields.now, fields.next = fields.next, fields.now
            self.steps += 1
            self.log.append(self.steps)
            self.counts["steps"] += 1
            self.masked.mask[0] ^= True
            self.made = getattr(self, "made", 0) + 1

    simulation = Simulation()
    with no_warnings():
        simulation.step()
    fields = simulation.grid.fields
    assert (fields.now[0], fields.next[0], simulation.steps, simulation.made) == (1, 0, 1, 1)
    assert list(simulation.log) == [1] and simulation.counts == {"steps": 1}
    assert simulation.masked.mask.tolist() == [True, False]


@pytest.mark.parametrize("outputs", [None, ["position"]])
def test_the_check_never_feeds_a_kernel_values_that_it_could_not_have_had(outputs):
    @autotune(space(A=[1, 2]), outputs=outputs)
    @njit(boundscheck=True)
    def drift(position, field, A):
        for i in range(position.size):
            position[i] += 1e-9 * field[int(position[i])]

    with no_warnings():
        drift(np.linspace(0, 9.5, 50), np.ones(10))
    assert len(records()[0].timed) == 2


def test_host_arrays_in_a_named_tuple_or_on_a_stream():
    @autotune(BLOCKS, grid=1)
    @cuda.jit
    def bump(pair):
        if cuda.grid(1) == 0:
            pair.first[0] += 1
            pair.second[1] += 1

    pair, x, y = collections.namedtuple("Pair", "first second"), np.zeros(2), np.zeros(2)
    bump(pair(x, x))
    bump(pair(x, y), stream=cuda.stream())
    assert (x.tolist(), y.tolist()) == ([2, 1], [0, 1])


def test_an_iterator_is_not_used_up():
    with pytest.warns(nbtune.TuningWarning, match="items is an iterator"):
        assert autotune(space(A=[1, 2]))(lambda items, A: sum(items))(iter([1, 2])) == 3


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", ["tune", "online"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_race_keeps_no_argument_alive(kind, mode):
    kernel, place = KINDS[kind]()
    if "cuda" in kind:  # numba-cuda's compiler holds on to the frames that called it.
        kernel(place(ramp(9)), place(ramp(9)), 0.5, place(ramp(9)))
        nbtune.clear("*")
    arrays = [place(ramp(9)) for _ in range(3)]
    watched = [weakref.ref(array) for array in arrays]
    with no_collector(), nbtune.settings(mode=mode):
        kernel(*arrays[:2], 0.5, arrays[2])
        arrays.clear()
        assert [ref() is None for ref in watched] == [True] * 3


@pytest.mark.parametrize("reference", [None, lambda x, holder: x + 1])
@pytest.mark.filterwarnings("ignore::nbtune.CheckWarning")
def test_nor_does_one_with_objects_refusals_and_wrong_configs(reference):
    class Holder:
        pass

    @autotune(space(A=["refused", "full", 1, 1.0, 2]), reference=reference)
    def odd(x, holder, A):
        if isinstance(A, str):
            raise nbtune.TuningError("no") if A == "refused" else MemoryError
        return x + A

    x, holder = ramp(), Holder()
    holder.part = ramp()[::2]
    watched = [weakref.ref(each) for each in (x, holder, holder.part)]
    with no_collector():
        watched.append(weakref.ref(odd(x, holder)))
        del x, holder
        assert [ref() is None for ref in watched] == [True] * 4


def test_nor_does_a_config_that_the_linker_refuses():
    @autotune(space(SIZE=[1 << 20, 32], block=[32]), grid=1)
    @cuda.jit
    def shared(x, SIZE):
        tile = cuda.shared.array(SIZE, np.float32)
        tile[cuda.threadIdx.x] = 1
        cuda.syncthreads()
        x[cuda.threadIdx.x] = tile[int(x[cuda.threadIdx.x])]

    watched = weakref.ref(x := cuda.to_device(ramp(32) - 1))
    shared(x)
    del x
    gc.collect()
    assert watched() is None and shared.best_config["SIZE"] == 32


@pytest.mark.parametrize("nan", [float, np.float32, complex, lambda text: (1, float(text))])
def test_a_nan_in_a_key_is_a_warm_call(nan, caplog):
    kernel = autotune(space(A=[1, 2]), ["fill"])(lambda fill, A: None)
    with caplog.at_level("DEBUG", "nbtune"):
        kernel(nan("nan"))
        assert caplog.records
        caplog.clear()
        kernel(nan("nan"))
        assert not caplog.records and len(records()) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_a_tensor_carries_beside_its_memory_is_refused():
    torch = pytest.importorskip("torch")
    kernel, x = KINDS["njit"]()[0], torch.ones(5, dtype=torch.complex64) * 1j
    kernel(x, x, 0.5, out := torch.zeros_like(x))
    with pytest.raises(TypeError, match="resolve_conj"):
        kernel(x.conj(), x, 0.5, out)
    with pytest.raises(TypeError, match="resolve_neg"):
        kernel(x.conj().imag, x.imag, 0.5, out)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="tangent"):
        kernel(torch.autograd.forward_ad.make_dual(x, x), x, 0.5, out)
    assert out.tolist() == [0.5 + 2j] * 5
