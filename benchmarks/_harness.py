"""What the benchmarks share: fair interleaved timing, the common flags, and the report.

options = parser("Row sums").parse_args()
report = Report("Row sums", options)
for problem in report.mine(problems):
    with report.attempt(problem):
        timings = interleave({"kernels": ours, "NumPy": theirs}, options)
        report.add("float32", problem=problem, **timings)
        report.target("against NumPy", timings["NumPy"] / timings["kernels"], at_least=2)
report.finish()
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import platform
import statistics
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba

import nbtune  # noqa: F401  (lets numba-cuda compile under NumPy 2.5)
from benchmarks._tables import FAILED, SKIPPED, TARGETS, Tables, as_text, columns, write

Call = Callable[[], object]
T = TypeVar("T")

SHORTEST_SAMPLE_MS = 5.0
WARM_UP_S = 0.01  # cores that have slept run at half speed for about 5 ms
LONGEST_SETTLE_S = 0.5
NAP_MS, LEAST_HEAD_START_MS, MOST_HEAD_START_MS = 0.01, 0.4, 50.0

# Huge pages for PyTorch's results, as NumPy's and ours have. Page faults would dwarf the work.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@dataclass(frozen=True)
class Timing:
    """Milliseconds per call, one per sample. `a / b` is the ratio of the medians."""

    samples: tuple[float, ...]
    has_host_time: bool = False  # It was to be the device's time alone, but the call waits.

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.samples) < 2 or not self.median:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median

    def giga_per_second(self, amount: float) -> float:
        """GB/s from bytes, or GFLOP/s from operations."""
        return amount / self.median / 1e6

    def __truediv__(self, other: Timing) -> float:
        return self.median / other.median

    def to_json(self) -> dict[str, Any]:
        fields = {"median_ms": self.median, "spread": self.spread, "samples_ms": self.samples}
        return fields | ({"has_host_time": True} if self.has_host_time else {})


def geometric_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)


def ratios(timings: Mapping[str, Timing]) -> dict[str, float]:
    """How many times as fast as each peer `kernels` is, in columns named "vs PEER"."""
    ours = timings["kernels"]
    return {f"vs {name}": timing / ours for name, timing in timings.items() if name != "kernels"}


def threads() -> int:
    """The thread count that every side of a comparison must use."""
    return int(numba.config.NUMBA_NUM_THREADS)


def parser(description: str | None, samples: int = 7) -> argparse.ArgumentParser:
    """A parser with the flags that `interleave` and `Report` read."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    flags.add_argument(
        "--timing",
        choices=["device", "wall"],
        default="device",
        help="on a GPU: time between events with a cold L2, or synchronised wall time",
    )
    flags.add_argument("--samples", type=_positive, default=samples, help="per contender")
    flags.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    flags.add_argument("--plot", type=Path, metavar="FILE", help="also draw the timings here")
    flags.add_argument("--tiny", action="store_true", help="rehearse on a few tiny problems")
    text = "run only problem I and every Nth after it, and judge no target"
    flags.add_argument("--share", type=_share, metavar="I/N", help=text)
    text = "a folder shared with other benchmarks, which then prepare together and time alone"
    flags.add_argument("--turns", type=Path, metavar="DIR", help=text)
    return flags


def _share(text: str) -> tuple[int, int]:
    first, count = map(_positive, text.split("/"))
    if first > count:
        raise argparse.ArgumentTypeError("I must be at most N")
    return first, count


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@cache
def _has_gpu() -> bool:
    try:
        from numba import cuda

        return bool(cuda.is_available())
    except ImportError:
        return False


def device_of(options: argparse.Namespace) -> str:
    """Where `--device` says to run: "cuda" or "cpu"."""
    if options.device == "cuda" and not _has_gpu():
        raise SystemExit("--device cuda: no GPU was found")
    return "cuda" if options.device != "cpu" and _has_gpu() else "cpu"


def _others_running() -> bool:
    for task in Path("/proc/self/task").iterdir():
        try:
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
        except OSError:  # the thread has just ended
            continue
        if state == "R" and int(task.name) != threading.get_native_id():
            return True
    return False


def settle() -> None:
    """Wait until the last contender's idle threads stop spinning and give their cores back."""
    if sys.platform != "linux":
        time.sleep(LONGEST_SETTLE_S / 2)
        return
    deadline = time.perf_counter() + LONGEST_SETTLE_S
    while _others_running() and time.perf_counter() < deadline:
        time.sleep(0.001)


@contextmanager
def _threads_apart() -> Iterator[None]:
    """Keep this thread's core to itself. On a busy machine, Linux may wake a worker onto it."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else set()
    if len(cores) < 2:
        yield
        return

    def assign(mine: set[int], theirs: set[int]) -> None:
        for task in map(int, os.listdir("/proc/self/task")):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(task, mine if task == threading.get_native_id() else theirs)

    assign({min(cores)}, cores - {min(cores)})
    try:
        yield
    finally:
        assign(cores, cores)


def _wall_ms(call: Call, repeats: int, synchronize: Call) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


@cache
def _flush_buffer() -> Any:
    from numba import cuda

    return cuda.device_array(4 * cuda.get_current_device().L2_CACHE_SIZE, "u1")


@cache
def _sleeper() -> Any:
    from numba import cuda

    @cuda.jit("void(int64)")
    def sleep(naps: int) -> None:
        for _ in range(naps):
            cuda.nanosleep(int(NAP_MS * 1e6))

    with warnings.catch_warnings(action="ignore"):  # One thread under-uses the GPU.
        return sleep[1, 1]


class _DeviceTimer:
    """Times a call between two events, with a cold L2.

    The GPU sleeps while the host queues the events and the call, or else it would count the host's
    time. A sample for which it woke too early is taken again, with a longer head start.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._head_start_ms = call, LEAST_HEAD_START_MS
        self.has_host_time = False

    def __call__(self) -> float:
        from numba import cuda
        from numba.cuda.cudadrv.driver import device_memset

        flush, sleep = _flush_buffer(), _sleeper()
        asleep, start, end = cuda.event(), cuda.event(), cuda.event()
        while True:
            device_memset(flush, 0, flush.size)
            began = time.perf_counter()
            asleep.record()
            sleep(int(self._head_start_ms / NAP_MS))
            start.record()
            self._call()
            end.record()
            host_ms = (time.perf_counter() - began) * 1e3
            end.synchronize()
            is_late = host_ms > asleep.elapsed_time(start)
            if not is_late or self._head_start_ms >= MOST_HEAD_START_MS:
                self.has_host_time |= is_late
                return float(start.elapsed_time(end))
            self._head_start_ms = min(2 * max(self._head_start_ms, host_ms), MOST_HEAD_START_MS)


class _Turns:
    """Lets processes compile and check side by side, but time with all the others at rest.

    Each holds `machine` shared while it prepares, and alone while it times. Those that wait to time
    hold `queue`, so that nobody goes back to preparing before all of them have had their turn.
    """

    def __init__(self, folder: Path) -> None:
        flags = os.O_RDWR | os.O_CREAT
        self._machine, self._queue = (os.open(folder / n, flags) for n in ("machine", "queue"))
        self._prepare()

    def _prepare(self) -> None:
        import fcntl

        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._machine, fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    @contextmanager
    def alone(self) -> Iterator[None]:
        import fcntl

        fcntl.flock(self._machine, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._machine, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._machine, fcntl.LOCK_UN)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
            self._prepare()


_turns = cache(_Turns)


def _sampler(call: Call, options: argparse.Namespace) -> Callable[[], float]:
    """Make the first, untimed calls, and return what takes one sample."""
    call()
    synchronize: Call = lambda: None  # noqa: E731
    if device_of(options) == "cuda":
        if options.timing == "device":
            return _DeviceTimer(call)
        from numba import cuda

        synchronize = cuda.synchronize

    def sample() -> float:
        settle()
        with _threads_apart():
            # This wakes the contender's own threads, as they would be inside a running model.
            warm = time.perf_counter() + WARM_UP_S
            fastest = _wall_ms(call, 1, synchronize)
            while time.perf_counter() < warm:
                fastest = min(fastest, _wall_ms(call, 1, synchronize))
            return _wall_ms(call, math.ceil(SHORTEST_SAMPLE_MS / max(fastest, 1e-3)), synchronize)

    return sample


def interleave(calls: Mapping[str, Call], options: argparse.Namespace) -> dict[str, Timing]:
    """Time each call `options.samples` times, taking turns, so that drift touches all alike.

    On the CPU each sample starts once the others' threads are asleep, after a warm-up. On a
    GPU the calls must use the default stream.
    """
    samplers = [(name, _sampler(call, options)) for name, call in calls.items()]
    samples: dict[str, list[float]] = {name: [] for name in calls}
    if device_of(options) == "cuda" and options.timing == "device":
        _sleeper()  # Compiling it must not keep the others waiting.
    with _turns(options.turns).alone() if options.turns else nullcontext():
        for turn in range(options.samples):
            first = turn % len(samplers)
            for name, sample in samplers[first:] + samplers[:first]:
                samples[name].append(sample())
    return {
        name: Timing(tuple(samples[name]), getattr(sample, "has_host_time", False))
        for name, sample in samplers
    }


def hardware(device: str) -> dict[str, Any]:
    """The processor, the thread count, and the versions of the libraries in use."""
    from nbtune.kernels._simd import VECTOR_BYTES

    name = platform.processor() or platform.machine()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), name)
    found = {"cpu": name, "vector bits": 8 * VECTOR_BYTES, "threads": threads()}
    if device == "cuda":
        from numba import cuda

        gpu = cuda.get_current_device().name
        found["gpu"] = gpu.decode() if isinstance(gpu, bytes) else gpu
    for package in ("numba", "numpy", "torch", "onnxruntime"):
        if sys.modules.get(package):
            found[package] = str(sys.modules[package].__version__)
    return found


def on_host(result: Any) -> Any:
    """A NumPy, Numba or PyTorch array as a NumPy array."""
    if hasattr(result, "copy_to_host"):
        return result.copy_to_host()
    return result.cpu().numpy() if hasattr(result, "cpu") else result


def place(array: Any, device: str) -> Any:
    """A NumPy array as it is, or its copy on the GPU."""
    if device == "cpu":
        return array
    from numba import cuda

    return cuda.to_device(array)


class Wrong(Exception):
    """A contender's result is not the reference's."""


class Report:
    """Named tables and targets. `--json` gets each row as it comes, and `finish` prints all."""

    def __init__(self, title: str, options: argparse.Namespace) -> None:
        self.title, self.options = title, options
        self.tables: Tables = {}
        self._problems = itertools.count()
        if folder := getattr(options, "turns", None):
            _turns(folder)

    def mine(self, problems: Iterable[T]) -> list[T]:
        """Those of `problems` that `--share` gives this process."""
        first, count = self.options.share or (1, 1)
        return [problem for problem in problems if next(self._problems) % count == first - 1]

    def add(self, table: str, /, **row: Any) -> None:
        """Add a row. Its first cell names it; cells may be Timings, numbers, text or None."""
        self.tables.setdefault(table, []).append(row)
        self._save()

    def skip(self, what: str, why: str) -> None:
        if {"what": what, "why": why} not in self.tables.get(SKIPPED, ()):
            self.add(SKIPPED, what=what, why=why)

    @contextmanager
    def attempt(self, what: object, *, optional: bool = False) -> Iterator[None]:
        """An error in the block becomes a row, and the benchmark goes on after it.

        Trouble with what is `optional`, such as a peer or a download, is no failure.
        """
        try:
            yield
        except KeyboardInterrupt:
            self.add(FAILED, what=str(what), why="interrupted")
            self.finish()
        except Exception as error:
            said = str(error).strip().partition("\n")[0][:300]
            if optional:
                self.skip(str(what), f"{type(error).__name__}: {said}")
            else:
                traceback.print_exc()
                self.add(FAILED, what=str(what), why=f"{type(error).__name__}: {said}")

    def checked(
        self, problem: object, calls: Mapping[str, T], check: Callable[[str, T], bool]
    ) -> dict[str, T]:
        """The calls that run and pass `check`. A peer that does not is skipped; ours raises."""
        passed = {}
        for name, call in calls.items():
            as_peer = self.attempt(f"{name} for {problem}", optional=True)
            with nullcontext() if name == "kernels" else as_peer:
                if not check(name, call):
                    raise Wrong(f"the result of {name} is wrong")
                passed[name] = call
        return passed

    def torch(self, device: str) -> Any:
        """PyTorch in full float32 and with our thread count, or None if it cannot use `device`."""
        with self.attempt("PyTorch and the libraries behind it", optional=True):
            import torch

            if device == "cuda" and not torch.cuda.is_available():
                raise RuntimeError(f"PyTorch {torch.__version__} cannot use the GPU")
            torch.set_num_threads(threads())
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
            return torch
        return None

    def target(
        self, name: str, value: float, at_least: float | None = None, at_most: float | None = None
    ) -> bool:
        """Record a figure beside its target, and say whether it is met."""
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        bounds = [f"{sign} {b:g}" for sign, b in (("≥", at_least), ("≤", at_most)) if b is not None]
        cells = {"target": ", ".join(bounds), "result": "met" if met else "MISSED"}
        if not any(getattr(self.options, flag, None) for flag in ("share", "tiny")):
            self.add(TARGETS, figure=name, value=float(value), **cells)
        return met

    def mean_target(
        self, name: str, rows: Iterable[Mapping[str, float]], peer: str, at_least: float
    ) -> None:
        """A target for the geometric mean of some `ratios`, unless the peer was missing."""
        if gains := [row[f"vs {peer}"] for row in rows if f"vs {peer}" in row]:
            self.target(f"{name} against {peer}", geometric_mean(gains), at_least=at_least)

    def _plain(self) -> Tables:
        def plain(value: Any) -> Any:
            if isinstance(value, Timing):
                return value.to_json()
            return value if isinstance(value, int | float | None) else str(value)

        return {
            title: [{name: plain(value) for name, value in row.items()} for row in rows]
            for title, rows in self.tables.items()
        }

    def _save(self) -> None:
        if path := self.options.json:
            machine = hardware(device_of(self.options))
            write(path, {"title": self.title, "hardware": machine, "tables": self._plain()})

    def finish(self) -> None:
        """Print the tables, and exit with status 1 if anything failed."""
        machine = hardware(device_of(self.options))
        print(f"{self.title}: " + ", ".join(f"{k} {v}" for k, v in machine.items()))
        print(as_text(self._plain()), flush=True)
        self._save()
        if self.options.plot:
            _plot(self.title, self.tables, self.options.plot)
        if FAILED in self.tables:
            raise SystemExit(1)


def _plot(title: str, tables: Tables, path: Path) -> None:
    """One panel for each table that holds Timings: a group of bars per row."""
    from matplotlib.figure import Figure

    panels = {}
    for name, rows in tables.items():
        timed = [c for c in columns(rows) if any(isinstance(row.get(c), Timing) for row in rows)]
        if timed:
            panels[name] = (
                [r for r in rows if any(isinstance(r.get(c), Timing) for c in timed)],
                timed,
            )
    heights = [1 + 0.08 * len(rows) * (len(timed) + 1) for rows, timed in panels.values()] or [1]
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, (rows, timed)) in zip(grid, panels.items(), strict=False):
        for offset, column in enumerate(timed):
            bars = {
                i: row[column] for i, row in enumerate(rows) if isinstance(row.get(column), Timing)
            }
            axes.barh(
                [i + offset / (len(timed) + 1) for i in bars],
                [timing.median for timing in bars.values()],
                height=1 / (len(timed) + 1),
                xerr=[timing.median * timing.spread / 2 for timing in bars.values()],
                label=column,
            )
        axes.set_yticks(range(len(rows)), [str(next(iter(row.values()))) for row in rows])
        axes.set(title=name, xlabel="milliseconds (median, interquartile range)")
        axes.invert_yaxis()
        axes.legend()
    figure.savefig(path)
