"""What the benchmarks share: fair interleaved timing, the common flags, and the report.

options = parser("Row sums").parse_args()
report = Report("Row sums", options)
timings = interleave({"kernels": ours, "NumPy": theirs}, options)
report.add("float32", problem="4096 x 4096", **timings)
report.target("speed against NumPy", timings["NumPy"] / timings["kernels"], at_least=2)
report.finish()
"""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numba
from rich.console import Console
from rich.markup import escape
from rich.table import Table

Call = Callable[[], object]

SHORTEST_SAMPLE_MS = 5.0
WARM_UP_S = 0.01  # cores that have slept run at half speed for about 5 ms
LONGEST_SETTLE_S = 0.5
FLUSH_BYTES = 256 << 20

# Huge pages for PyTorch's results, as NumPy's and ours have. Page faults would dwarf the work.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@dataclass(frozen=True)
class Timing:
    """Milliseconds per call, one per sample. `a / b` is the ratio of the medians."""

    samples: tuple[float, ...]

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

    def __str__(self) -> str:
        return f"{_number(self.median)} ms ±{self.spread:.0%}"


def geometric_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)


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
    return flags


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

    return cuda.device_array(FLUSH_BYTES, "u1")


def _device_ms(call: Call) -> float:
    from numba import cuda
    from numba.cuda.cudadrv.driver import device_memset

    start, end = cuda.event(), cuda.event()
    # Empties L2, and keeps the GPU busy while Python launches, so that the launch is not timed.
    for _ in range(4):
        device_memset(_flush_buffer(), 0, FLUSH_BYTES)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _sampler(call: Call, options: argparse.Namespace) -> Callable[[], float]:
    """Make the first, untimed calls, and return what takes one sample."""
    call()
    synchronize: Call = lambda: None  # noqa: E731
    if device_of(options) == "cuda":
        if options.timing == "device":
            return lambda: _device_ms(call)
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
    for turn in range(options.samples):
        first = turn % len(samplers)
        for name, sample in samplers[first:] + samplers[:first]:
            samples[name].append(sample())
    return {name: Timing(tuple(times)) for name, times in samples.items()}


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
        if package in sys.modules:
            found[package] = str(sys.modules[package].__version__)
    return found


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _cell(value: Any) -> str:
    return (
        "" if value is None else escape(_number(value) if isinstance(value, float) else str(value))
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Timing):
        return {"median_ms": value.median, "spread": value.spread, "samples_ms": value.samples}
    return str(value)


class Report:
    """Named tables and targets, printed at the end, and written where `--json` and `--plot` say."""

    def __init__(self, title: str, options: argparse.Namespace) -> None:
        self.title, self.options = title, options
        self.tables: dict[str, list[dict[str, Any]]] = {}

    def add(self, table: str, /, **row: Any) -> None:
        """Add a row. Its first cell names it; cells may be Timings, numbers, text or None."""
        self.tables.setdefault(table, []).append(row)

    def target(
        self, name: str, value: float, at_least: float | None = None, at_most: float | None = None
    ) -> bool:
        """Record a figure beside its target, and say whether it is met."""
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        bounds = [f"{sign} {b:g}" for sign, b in (("≥", at_least), ("≤", at_most)) if b is not None]
        verdict = "met" if met else "MISSED"
        self.add(
            "Targets", figure=name, value=float(value), target=", ".join(bounds), result=verdict
        )
        return met

    def finish(self) -> None:
        machine = hardware(device_of(self.options))
        console = Console(width=None if sys.stdout.isatty() else 200)
        console.print(f"{self.title}: " + ", ".join(f"{k} {v}" for k, v in machine.items()))
        for name in sorted(self.tables, key=lambda name: name == "Targets"):
            console.print(_table(name, self.tables[name]))
        if self.options.json:
            document = {"title": self.title, "hardware": machine, "tables": self.tables}
            self.options.json.write_text(json.dumps(document, indent=1, default=_plain) + "\n")
        if self.options.plot:
            _plot(self.title, self.tables, self.options.plot)


def _columns(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    table = Table(title=escape(title), title_justify="left", box=None, header_style="bold")
    columns = _columns(rows)
    for name in columns:
        text = all(isinstance(row.get(name, ""), str) for row in rows)
        table.add_column(escape(name), justify="left" if text else "right")
    for row in rows:
        table.add_row(*(_cell(row.get(name)) for name in columns))
    return table


def _plot(title: str, tables: dict[str, list[dict[str, Any]]], path: Path) -> None:
    """One panel for each table that holds Timings: a group of bars per row."""
    from matplotlib.figure import Figure

    panels = {}
    for name, rows in tables.items():
        timed = [c for c in _columns(rows) if any(isinstance(row.get(c), Timing) for row in rows)]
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
