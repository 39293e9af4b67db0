"""What works on a plain Numba kernel works on the tuned one."""

import ctypes
import io

import numpy as np
import pytest
from numba import cuda, njit, types
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32

from nbtune import CheckWarning, Config, TuningError, autotune, space

from .helpers import costed, errors_of, make_saxpy, no_warnings, ramp, records


@cuda.jit
def visit(out):
    x, y, z = cuda.grid(3)
    if z < out.shape[0] and y < out.shape[1] and x < out.shape[2]:
        cuda.atomic.add(out, (z, y, x), 1)


def test_forall_has_one_thread_for_each_point():
    bare, listed = autotune(fold=[])(visit), autotune(space(block=[32, (8, 4), (4, 2, 2)]))(visit)
    for points in [(37, 11, 5), (37, 11), (37,), (0, 4)]:
        for kernel in (bare, listed)[: 1 + (len(points) > 1)]:
            out = cuda.to_device(np.zeros((*points, 1, 1)[2::-1], "i4"))
            with no_warnings():
                kernel.forall(points)(out)
            assert (out.copy_to_host() == 1).all()
        assert 0 in points or np.size(bare.best_config["block"]) == len(points)
    with pytest.raises(TuningError, match=r"more dimensions than forall\(\(4, 4\)\)"):
        listed.with_config({"block": (4, 2, 2)}).forall((4, 4))(out)
    for points in [(), (1, 2, 3, 4), (1, -1), (1.5, 2)]:
        with pytest.raises(ValueError, match="forall's count must be"):
            bare.forall(points)


@pytest.mark.parametrize("depth", [2, 4])
def test_a_grid_of_three_dimensions_is_spelled_out_whole(depth):
    kernel = autotune(space(block=[(4, 2, 2), (8, 2, 2)]))(visit)
    with pytest.raises(ValueError, match=rf"write visit\[\(2, 4, {depth}\),\]"):
        kernel[(2, 4, depth)](cuda.to_device(np.zeros((8, 8, 8), "i4")))


def test_with_config_runs_that_config_and_no_race():
    saxpy, x = make_saxpy(), cuda.to_device(ramp(96))
    pinned = saxpy.with_config({"ITEMS": 3, "block": 32})
    pinned[1](1.0, x, x, 96)
    np.testing.assert_array_equal(x.copy_to_host(), 2 * ramp(96))
    assert pinned is saxpy.with_config(Config(block=32, ITEMS=3)) and not records()
    assert pinned.best_config == Config(ITEMS=3, block=32) and saxpy.best_config is None
    assert costed([1, 2]).with_config({"COST": 2})(np.zeros(1)) == 2
    with pytest.raises(ValueError, match="a block that is not that of"):
        pinned[1, 64](1.0, x, x, 96)
    with pytest.raises(ValueError, match="lacks 'ITEMS'"):
        saxpy.with_config({"block": 32})
    with pytest.raises(ValueError, match="did you mean 'ITEMS'"):
        saxpy.with_config({"ITEMS": 1, "ITEM": 1})
    with pytest.raises(TypeError, match=r"saxpy.with_config\("):
        saxpy[1](1.0, x, x, 96, ITEMS=2)


SIZE = 1


def test_a_dispatchers_questions_are_answered_for_the_winner():
    def reverse(x):
        s, t = cuda.shared.array(SIZE, types.float32), cuda.threadIdx.x
        s[t] = x[t]
        cuda.syncthreads()
        x[t] = s[7 - t]

    x = cuda.to_device(ramp(8))
    for _ in range(2):  # The second finds its code in the cache.
        kernel = autotune(space(SIZE=[8, 16], block=[8]))(cuda.jit(reverse))
        assert kernel.py_func is reverse and not kernel.overloads
        assert kernel.specialize(x).get_shared_mem_per_block() in (32, 64)
        kernel[1](x)
        (signature,), size = kernel.signatures, 4 * kernel.best_config["SIZE"]
        assert kernel.get_shared_mem_per_block() == {signature: size}
        assert (
            kernel.overloads[signature].regs_per_thread == kernel.get_regs_per_thread()[signature]
        )
        assert f"[{size}]" in kernel.inspect_asm(signature)
        kernel.inspect_types(text := io.StringIO())
        assert "cuda.syncthreads()" in text.getvalue()
    kernel.specialize(x)[1](x)
    np.testing.assert_array_equal(x.copy_to_host(), ramp(8)[::-1])


@autotune
@njit
def factorial(n):
    if n < 2:
        return SIZE
    return n * factorial(n - 1)


@pytest.mark.sweep
def test_compiled_code_can_still_call_a_function_that_got_the_one_line():
    assert njit(lambda n: factorial(n))(4) == factorial(4) == 24
    assert autotune(space(SIZE=[7]))(njit(lambda n: factorial(n)))(1) == 7


def test_an_njit_function_answers_too_and_a_launcher_does_not():
    for _ in range(2):
        kernel = autotune(space(SIZE=[12345]))(njit(lambda n: n * SIZE))
        assert kernel(2) == 24690 and kernel.signatures == [(types.int64,)]
        assert "12345" in kernel.inspect_asm(kernel.signatures[0])
    assert not hasattr(costed([1]), "py_func")


@pytest.mark.parametrize("debug", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_memory_behind_a_raw_pointer_is_updated_once(debug):
    pointer = types.CPointer(types.float32)

    @autotune(space(block=[32, 64]))
    @cuda.jit(types.void(pointer, pointer, types.int32), debug=debug, opt=not debug)
    def add(x, y, n):
        i = cuda.grid(1)
        if i < n:
            y[i] += x[i]

    memory = cuda.to_device(np.ones(300, "f4"))
    first = memory.__cuda_array_interface__["data"][0]
    with no_warnings():
        add.forall(100)(first, first + 400, 100)
        add.forall(100)(ctypes.c_void_p(first), first + 400, 100)
    assert memory.copy_to_host().tolist() == [1] * 100 + [3] * 100 + [1] * 100
    assert len(records()[0].timed) == 2


def test_a_grid_that_synchronises_is_launched_cooperatively():
    signature = (types.int32[::1], types.int32[::1])

    @autotune(space(grid=[3, 100_000], block=[32]))
    @cuda.jit(signature)
    def shift(x, out):
        i, grid = cuda.grid(1), cuda.cg.this_grid()
        own = cuda.shared.array(32, types.int32)
        own[cuda.threadIdx.x] = x[i]
        for _ in range(2):
            value = x[(i + 32) % x.size]
            grid.sync()
            x[i] = value
            grid.sync()
        out[i] = x[i] - own[cuda.threadIdx.x]

    assert 3 <= shift.overloads[signature].max_cooperative_grid_blocks(32) < 100_000
    values = ramp(96, "i4")
    x, out = cuda.to_device(values), cuda.device_array(96, "i4")
    shift(x, out)
    np.testing.assert_array_equal(out.copy_to_host(), np.roll(values, -64) - values)
    assert errors_of(records()[0]) == {"grid=100000 block=32": "refused"}


@cuda.jit
def noise(out, states, SKIP):
    for i in range(cuda.grid(1), out.size - SKIP, cuda.gridsize(1)):
        out[i] = xoroshiro128p_uniform_float32(states, cuda.grid(1))


def test_random_states_raise_no_false_alarm_and_advance_once():
    states, twins = (create_xoroshiro128p_states(128, seed=1) for _ in range(2))
    out, expected = (cuda.device_array(300, "f4") for _ in range(2))
    kernel = autotune(space(block=[32, 64], SKIP=[0]))(noise)
    with no_warnings():
        kernel[2](out, states)
    noise[2, kernel.best_config["block"]](expected, twins, 0)
    assert len(records()[0].timed) == 2
    assert states.copy_to_host().tobytes() == twins.copy_to_host().tobytes()
    np.testing.assert_array_equal(out.copy_to_host(), expected.copy_to_host())
    with pytest.warns(CheckWarning, match="SKIP=200.*nothing written"):
        autotune(space(block=[32], SKIP=[200, 0]))(noise)[2](out, states)
