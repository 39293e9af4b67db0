"""First calls on threads with small stacks, and forks that happen in the middle of them."""

import pytest

from tests.nbtune.helpers import run

FORK = """
    import functools, os, signal, sys, threading, time, warnings
    import nbtune
    warnings.simplefilter("ignore", DeprecationWarning)
    reached = threading.Event()

    def dawdle():
        if threading.current_thread().name == "first" and not reached.is_set():
            reached.set()
            time.sleep(0.3)

    def fork_during(call):
        reached.clear()
        (thread := threading.Thread(target=call, name="first")).start()
        assert reached.wait(100)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(call() != 3)
        thread.join()
        print(os.waitpid(child, 0)[1])

    # In an import that nbtune makes, of a module that takes logging's lock.
    def on_import(event, arguments):
        if event == "import" and arguments[0] == "nbtune._source.folding":
            dawdle()
            sys.modules["logging"].getLogger("new")
    sys.addaudithook(on_import)
    fork_during(lambda: nbtune.autotune([{"A": 1}])(lambda x, A: x + A)(2))

    # In the checksum.
    class Slow:
        def __call__(self, x): return x
        def __getattr__(self, name):
            dawdle()
            raise AttributeError(name)
    slow = Slow()
    fork_during(functools.partial(nbtune.autotune([{"A": 1}])(lambda x, A: slow(x) + A), 2))

    # In the compiler.
    import numba
    def same(x): pass
    numba.extending.overload(same)(lambda x: dawdle() or (lambda x: x))
    kernel = nbtune.autotune([{"A": 1}])(numba.njit(lambda x, A: same(x) + A))
    fork_during(lambda: kernel(2))
"""


def test_a_child_forked_during_another_threads_first_call_makes_the_same_call():
    assert run(FORK)[0].split() == ["0"] * 3


SMALL = """
    import threading, numpy as np
    from nbtune import kernels
    threading.stack_size(64 << 10)

    def call():
        x = np.ones((2, 8, 112, 112), "f4")
        y = kernels.depthwise(x, np.ones((8, 1, 3, 3), "f4"), device="cpu")
        columns = kernels.softmax(np.ones((64, 4096), "f4"), axis=0, device="cpu")
        print(y.min(), y.max(), columns.sum(), threading.stack_size(64 << 10))

    (thread := threading.Thread(target=call)).start()
    thread.join()
"""


@pytest.mark.sweep
def test_the_library_compiles_and_runs_on_small_stacks():
    assert run(SMALL)[0] == "9.0 9.0 4096.0 65536\n"
