"""The thread pool: every task once, from any thread, after a fork and at exit."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit

from kernels._simd import parallel_for, team
from kernels._simd.pool import fetch_add, pause, read


@njit(nogil=True)
def visit(team, counts, threads, meet):
    """Count each task's runs. Tasks wait, though not for ever, until `meet` have started."""

    def task(index, thread, counts, threads, started, meet):
        if counts[index] < 0:
            raise ValueError
        fetch_add(counts, index, 1)
        threads[index] = thread
        fetch_add(started, 0, 1)
        for _ in range(1 << 28):
            if read(started, 0) >= meet:
                break
            pause()

    parallel_for(team, len(counts), task, (counts, threads, np.zeros(1, np.int64), meet))


def run(members, tasks, meet=0):
    counts, threads = np.zeros((2, tasks), np.int64)
    visit(members, counts, threads, meet)
    assert (counts == 1).all()
    return set(threads.tolist())


@pytest.mark.parametrize("tasks", [0, 1, 2, 7, 1000])
@pytest.mark.parametrize("threads", [1, 3])
def test_each_task_runs_once(threads, tasks):
    for _ in range(50):
        assert run(team(threads), tasks) <= set(range(min(threads, tasks)))


def test_sleeping_workers_wake_and_all_take_part():
    for _ in range(3):
        time.sleep(0.02)
        assert run(team(3), 3, meet=3) == {0, 1, 2}


def test_callers_share_a_team():
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda tasks: run(team(3), tasks), range(1, 2000)))


def test_a_copied_team_runs_on_the_caller():
    copied = team(3).copy()
    copied.flags.writeable = False
    assert run(copied, 1000) == {0}


def test_a_task_that_raises_is_reported_and_the_team_survives():
    with pytest.raises(RuntimeError, match="task raised an exception"):
        visit(team(3), np.array([0, 0, -1]), np.zeros(3, np.int64), 0)
    assert run(team(3), 3, meet=3) == {0, 1, 2}


def test_compiled_code_holds_no_address():
    run(team(3), 1)
    assert not any(result.library.has_dynamic_globals for result in visit.overloads.values())


FORK_AND_EXIT = """
import os, sys
from kernels._simd import team
from tests.kernels.cpu.test_threads import run

before = team()
assert run(before, 3, meet=3) == {0, 1, 2} and len(before) == 3
if os.fork() == 0:
    assert run(before, 100) == {0}
    assert run(team(), 3, meet=3) == {0, 1, 2}
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), run(team(), 3, meet=3))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_thread_count_fork_and_exit():
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORK_AND_EXIT],
        env={**os.environ, "NUMBA_NUM_THREADS": "3"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "7 {0, 1, 2}\n", "")
