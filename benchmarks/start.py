"""How long a program waits: for MobileNetV2's first result, for new sizes, and for `nbtune.tune`.

Each start is a new process, with Python's bytecode cached as in an installed package. Its time runs
from importing nbtune to the first result, less the making of the weights. Importing NumPy and Numba
comes before that, and is the same for every version.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nbtune
from benchmarks import _mobilenet, _start_programs
from benchmarks._harness import (
    Report,
    Timing,
    Wrong,
    device_of,
    geometric_mean,
    interleave,
    on_host,
    parser,
)
from benchmarks._start_programs import FAMILIES, Family, Figures, mobilenet_inputs

OURS, OTHER = "this version", "other version"
TOLERANCE = 1e-4  # as a share of the largest score
COMPARED_SIZES = 8


class Starter:
    """Runs programs on one checkout or the other, and checks their scores."""

    def __init__(self, report: Report, folder: Path) -> None:
        self.report, self.options, self.folder = report, report.options, folder
        self.checkouts = {OURS: Path(__file__).parents[1]}
        if self.options.against:
            self.checkouts[OTHER] = self.options.against.absolute()
        self._expected: Any = None

    def cache(self, version: str, purpose: str = "model") -> Path:
        return self.folder / f"{version} {purpose}".replace(" ", "-")

    def python(self, version: str, cache: Path, *arguments: str, **variables: str) -> str:
        dropped = ("NBTUNE_", "PYTHONDONTWRITEBYTECODE")
        env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        paths = filter(None, (str(self.checkouts[version]), env.get("PYTHONPATH")))
        env |= {"PYTHONPATH": os.pathsep.join(paths), "NBTUNE_DEVICE": self.options.device}
        env |= {
            "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode"),
            "NBTUNE_CACHE_DIR": str(cache),
        }
        command = [sys.executable, "-P", *arguments]
        ended = subprocess.run(command, env=env | variables, stdout=subprocess.PIPE, check=True)
        return ended.stdout.decode()

    def run(
        self, version: str, cache: Path, program: str, env: dict[str, str], **options: Any
    ) -> Figures:
        options |= {"tiny": self.options.tiny, "device": device_of(self.options)}
        arguments = _start_programs.__file__, program, json.dumps(options)
        return dict(json.loads(self.python(version, cache, *arguments, **env).splitlines()[-1]))

    def start(
        self, version: str, cache: Path, env: dict[str, str] | None = None, **options: Any
    ) -> Figures:
        figures = self.run(version, cache, "first_call", env or {}, **options)
        scores = np.array(figures["scores"])
        if self._expected is None:  # Without PyTorch, the starts must at least agree.
            self._expected = scores
            if self.report.torch("cpu"):
                model, image = mobilenet_inputs(self.options.tiny)
                self._expected = _mobilenet.on_torch(model, "cpu", True)(image)
        if not abs(scores - self._expected).max() <= TOLERANCE * abs(self._expected).max():
            raise Wrong(f"the scores of {version} are wrong")
        return figures

    def cold(self, version: str, cores: int | None) -> Figures:
        """A start with an empty cache."""
        small = "import kernels, numpy; kernels.fuse(lambda x: x.sum(0))(numpy.ones((2, 2)))"
        self.python(version, self.cache(version), "-c", small)  # It writes the modules' bytecode.
        shutil.rmtree(self.cache(version), ignore_errors=True)
        return self.start(version, self.cache(version), cores=cores)

    def warmed(self, version: str) -> Path:
        self.start(version, self.cache(version))
        return self.cache(version)

    def in_turns(self, starts: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Any]:
        """Add a row for each of `starts`, and return their timings."""
        runs: dict[str, list[Figures]] = {name: [] for name in starts}
        for turn in range(rounds):
            for name in list(starts)[:: -1 if turn % 2 else 1]:
                runs[name].append(starts[name]())
        timings = {}
        for name, figures in runs.items():
            timings[name] = Timing(tuple(1e3 * each["seconds"] for each in figures))
            cells = {
                "time": timings[name],
                "importing Numba": Timing(tuple(1e3 * each["numba"] for each in figures)),
                "compiled by Numba in the process": max(each["compiles"] for each in figures),
            }
            self.report.add("MobileNetV2's first call", start=name, **cells)
        return timings


def _cores() -> int | None:
    """How many there are, where a process can be held to fewer."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def cold(starter: Starter) -> None:
    cores = min(_cores() or 0, 2) or None
    label = f"cold, {cores or 'all'} cores"
    starts = {f"{label}, {v}": partial(starter.cold, v, cores) for v in starter.checkouts}
    ours, *others = starter.in_turns(starts, starter.options.cold_samples).values()
    for other in others:
        starter.report.target(f"{label}, over the other version", ours / other, at_most=0.7)


def scaling(starter: Starter) -> None:
    if (most := _cores()) is None:
        starter.report.skip("scaling", "a process cannot be held to fewer cores here")
        return
    counts = sorted({most, *(2**n for n in range(most.bit_length()))})
    starts = {f"cold, cores: {n}": partial(starter.cold, OURS, n) for n in counts}
    timings = list(starter.in_turns(starts, starter.options.cold_samples).values())
    for count, timing in zip(counts, timings, strict=True):
        starter.report.add("Scaling", cores=count, **{"as fast as on one": timings[0] / timing})


def warm(starter: Starter) -> None:
    caches = {version: starter.warmed(version) for version in starter.checkouts}
    starts = {f"warm cache, {v}": partial(starter.start, v, caches[v]) for v in caches}
    ours, *others = starter.in_turns(starts, starter.options.samples).values()
    for other in others:
        starter.report.target("warm cache, over the other version", ours / other, at_most=0.5)


def bundle(starter: Starter) -> None:
    cache, file = starter.warmed(OURS), str(starter.folder / "model.bundle")
    starter.python(OURS, cache, "-m", "nbtune", "bundle", file)
    absent = starter.cache(OURS, "absent")

    def from_bundle() -> Figures:
        figures = starter.start(OURS, absent, {"NBTUNE_BUNDLE": file, "NBTUNE_MODE": "strict"})
        if figures["compiles"]:
            raise Wrong("a start from the bundle compiled")
        return figures

    name = f"bundle of {os.path.getsize(file) / 1e3:.0f} kB, no cache"
    starts = {name: from_bundle, "warm cache beside it": lambda: starter.start(OURS, cache)}
    bundled, cached = starter.in_turns(starts, starter.options.samples).values()
    starter.report.target("bundle, over a warm cache", bundled / cached, at_most=1.3)


def _forget_winners(starter: Starter, version: str, cache: Path) -> Path:
    starter.python(version, cache, "-c", "import nbtune; nbtune.clear('*')")  # The code stays.
    return cache


def tune(starter: Starter) -> None:
    for version in starter.checkouts:
        cache = starter.warmed(version)

        def start(tune: bool, version: str = version, cache: Path = cache) -> Figures:
            return starter.start(version, _forget_winners(starter, version, cache), tune=tune)

        starts = {
            f"code stored, nbtune.tune, {version}": lambda: start(True),
            f"code stored, racing, {version}": lambda: start(False),
        }
        rounds = starter.options.samples if version == OURS else starter.options.cold_samples
        tuned, raced = starter.in_turns(starts, rounds).values()
        if version == OURS:
            starter.report.target("nbtune.tune, over racing", tuned / raced, at_most=1.5)


def _losses(starter: Starter, family: Family, shared: Path) -> Iterator[float]:
    """For some sizes, the time with the shared winner over that with a race of its own."""
    options, device = starter.options, device_of(starter.options)
    step = -len(family.sizes) // COMPARED_SIZES
    for size in family.sizes[:3] if options.tiny else family.sizes[::step]:
        call, count = family.call(size, device), max(3, 5000 // (size + 20))

        def repeated(cache: Path, mode: str, call: Callable[[], Any], count: int = count) -> Any:
            with nbtune.settings(cache_dir=cache, mode=mode, device=device):
                for _ in range(count):
                    result = call()
            return result

        with tempfile.TemporaryDirectory(dir=starter.folder) as own:
            # Spelled differently, each call has its own launches bound, as it would in a program.
            calls = {
                "shared": partial(repeated, shared, "strict", partial(call, device=None)),
                "own": partial(repeated, Path(own), "tune", partial(call, device=device)),
            }
            with_shared, with_own = (on_host(each()) for each in calls.values())
            np.testing.assert_allclose(with_shared, with_own, rtol=1e-4, atol=1e-5)
            timings = interleave(calls, options)
        yield timings["shared"] / timings["own"]


def sizes(starter: Starter) -> None:
    report, wanted = starter.report, starter.options.family or ""
    for name, family in FAMILIES.items():
        if wanted not in name:
            continue
        with report.attempt(name):
            races = {}
            for version in starter.checkouts:
                cache = _forget_winners(starter, version, starter.cache(version, "sizes"))
                figures = starter.run(version, cache, "count_races", {}, family=name)
                races[f"races, {version}"] = figures["races"]
            losses = list(_losses(starter, family, starter.cache(OURS, "sizes")))
            cells = {"shared over own": geometric_mean(losses), "at worst": max(losses)}
            report.add("Many sizes", calls=name, sizes=len(family.sizes), **races, **cells)
            report.target(f"{name}: races", races[f"races, {OURS}"], at_most=12)
            report.target(f"{name}: shared over own", geometric_mean(losses), at_most=1.05)


ROWS = {row.__name__: row for row in (cold, scaling, warm, bundle, tune, sizes)}


def _options() -> argparse.Namespace:
    flags = parser(__doc__, samples=5)
    flags.add_argument("--row", choices=ROWS, action="append", help="only this; may be repeated")
    flags.add_argument("--family", help="for sizes: only those whose name has this in it")
    flags.add_argument("--against", type=Path, metavar="DIR", help="a checkout of another version")
    flags.add_argument("--cold-samples", type=int, default=1, help="for the starts that compile")
    flags.add_argument("--keep", type=Path, metavar="DIR", help="keep caches here, between runs")
    flags.set_defaults(timing="wall")
    options = flags.parse_args()
    if options.against and not (options.against / "benchmarks" / "_mobilenet.py").is_file():
        flags.error(f"--against must be the top folder of a checkout, not {options.against}")
    if options.family and not any(options.family in name for name in FAMILIES):
        flags.error(f"--family must be part of one of: {'; '.join(FAMILIES)}")
    if options.cold_samples < 1:
        flags.error("--cold-samples must be at least 1")
    return options


@contextmanager
def _folder(kept: Path | None) -> Iterator[Path]:
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        yield kept.absolute()
    else:
        with tempfile.TemporaryDirectory(prefix="nbtune-start-") as folder:
            yield Path(folder)


def main() -> None:
    options = _options()
    report = Report("Starts", options)
    with _folder(options.keep) as folder:
        starter = Starter(report, folder)
        for name in report.mine(options.row or ROWS):
            with report.attempt(name):
                ROWS[name](starter)
    report.finish()


if __name__ == "__main__":
    main()
