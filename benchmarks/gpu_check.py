"""Checks and measures nbtune on this machine's GPU, the most valuable things first.

It installs nothing and needs no network. Each figure goes into the report, and the JSON file beside
it, as soon as it is known. Run it again to go on from where it stopped.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import enum
import hashlib
import importlib.metadata
import json
import math
import os
import platform
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from benchmarks._tables import FAILED, SKIPPED, Row, Tables, as_text, columns, write
from nbtune._driver import find_driver

ROOT = Path(__file__).resolve().parents[1]
STAGES = ("versions", "accuracy", "overhead", "headlines", "models", "tests", "sanitizer", "rest")

_PACKAGES = re.compile(
    r"numba.*|llvmlite|numpy|ml.dtypes|bytecode|diskcache|platformdirs|rich|cuda-.*|torch|triton"
    r"|nvidia-(nvvm|nvjitlink|cuda-nv|cudnn|cublas).*|cupy.*|jax|onnxruntime.*|pytest|hypothesis"
)
_BYTES_FOR_EACH = 4 << 30  # What one process of a benchmark may hold, on the host and on the GPU.
_MARGIN_S, _POLL_S = 2.0, 0.2
_LOG_LINES = 30


class Status(enum.StrEnum):
    WAITING = "not reached"
    RUNNING = "running"
    STOPPED = "stopped"
    SKIPPED = "skipped"
    PASSED = "passed"
    FAILED = "FAILED"


@dataclasses.dataclass
class Step:
    """One process. A benchmark among them is given a file for its tables."""

    name: str
    command: list[str]
    status: Status = Status.WAITING
    why: str = ""
    seconds: float = 0.0
    title: str = ""
    tables: Tables = dataclasses.field(default_factory=dict)
    output: str = ""

    @property
    def file_name(self) -> str:
        return re.sub(r"\W+", "-", self.name)


class Stage(NamedTuple):
    name: str
    steps: list[Step]
    processes: int
    most: float = 1.0  # The share of the time that it may take, so that it cannot starve the next.


def _family_count() -> int:
    """`len(accuracy.FAMILIES)`, from its source: importing it fails where Numba is broken."""
    tree = ast.parse((ROOT / "benchmarks" / "accuracy.py").read_bytes())
    values = {ast.unparse(n.targets[0]): n.value for n in tree.body if isinstance(n, ast.Assign)}
    return len(cast("ast.Tuple", values["FAMILIES"]).elts)


def plan(tiny: bool, work: Path, processes: int) -> list[Stage]:
    """`processes` is how many benchmarks there is room for at once."""
    python, families = [sys.executable, "-m"], _family_count()

    def benchmark(name: str, *flags: str, count: int = 1, label: str = "") -> list[Step]:
        command = [*python, f"benchmarks.{name}", *flags, "--device=cuda"]
        command += ["--tiny", "--samples=1"] * tiny
        if count == 1:
            return [Step(label or name, command)]
        shares = (f"{first}/{count}" for first in range(1, count + 1))
        return [Step(f"{label or name} {s}", [*command, f"--share={s}"]) for s in shares]

    def in_turns(name: str, *flags: str, count: int) -> list[Step]:
        return benchmark(name, *flags, f"--turns={work}", count=min(count, 2) if tiny else count)

    def tests(files: Sequence[Path], marks: str) -> list[Step]:
        pytest = [*python, "pytest", "-q", "-p", "no:cacheprovider", "-m", marks]
        names = [str(file.relative_to(ROOT)) for file in files]
        return [Step(f"{name} ({marks})", [*pytest, name]) for name in names]

    def sanitized(tool: str) -> Iterator[Step]:
        # cuda-python finds out what the driver has by calls that fail.
        flags = [f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=1"]
        for step in benchmark("accuracy", "--tiny", count=families, label=tool):
            yield Step(step.name, ["compute-sanitizer", *flags, *step.command])
            if tiny:
                return

    library = ROOT / "tests" / "kernels"
    files = sorted(ROOT.glob("tests/**/test_*.py"), key=lambda f: (library not in f.parents, f))
    files = [ROOT / "tests" / "test_layout.py"] if tiny else files
    sweeps = [file for file in files if "mark.sweep" in file.read_text()]
    headlines = [
        *in_turns("depthwise", "catalogue", count=14),
        *in_turns("matmul", "squares", *["transformer", "large"] * (not tiny), count=15),
        *in_turns("reductions", "sum", "softmax", *["layer_norm"] * (not tiny), count=11),
        *in_turns("fusion", count=1 if tiny else 5),
    ]
    in_full = [[name] for name in ("depthwise", "matmul", "reductions", "fusion", "porting")]
    in_full += [["depthwise", part] for part in ("training", "sequences", "volumes")]
    rest = [s for words in in_full for s in benchmark(*words, label=f"all {' '.join(words)}")]
    return [
        Stage("versions", [Step("doctor", [*python, "nbtune", "doctor"])], 1, 0.15),
        Stage("accuracy", benchmark("accuracy", count=2 if tiny else families), _cores(), 0.3),
        Stage("overhead", benchmark("overhead"), 1, 0.2),
        Stage("headlines", headlines, processes),
        Stage("models", in_turns("models", count=2), processes),
        Stage("tests", tests(files, "not sweep"), _cores()),
        Stage("sanitizer", [*sanitized("memcheck"), *sanitized("racecheck")], processes),
        Stage("rest", tests(sweeps, "sweep"), processes),
        Stage("rest", [] if tiny else rest, 1),
    ]


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def describe_machine() -> dict[str, Any]:
    """What must stay the same for a run to go on from an earlier one."""
    driver = find_driver()
    installed = {
        name.lower(): importlib.metadata.version(name)
        for each in importlib.metadata.distributions()
        if _PACKAGES.fullmatch((name := each.metadata["Name"] or "").lower())
    }
    folders = (ROOT / name for name in ("nbtune", "kernels", "benchmarks"))
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    gpus = [f"{name} (sm_{major}{minor})" for name, (major, minor) in driver.gpus] if driver else []
    return {
        "gpu": gpus[0] if gpus else None,
        "driver": driver and "CUDA {}.{}".format(*driver.version),
        "python": platform.python_version(),
        "source": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12],
        **dict(sorted(installed.items())),
    }


def _room_for_processes() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        sizes += [int(mib) << 20 for mib in subprocess.check_output(query, timeout=10).split()]
    return max(1, min(_cores(), min(sizes) // _BYTES_FOR_EACH))


class Check:
    """Runs the stages, and keeps the report and its JSON file up to date."""

    def __init__(self, report: Path, tiny: bool, restart: bool) -> None:
        self.report, self.json, self.tiny = report, report.with_suffix(".json"), tiny
        self.work = report.with_suffix(".work")
        self.machine = describe_machine() | {"sizes": "tiny" if tiny else "full"}
        self.stages = plan(tiny, self.work, _room_for_processes())
        self._written = ""
        self.work.mkdir(parents=True, exist_ok=True)
        if self.json.exists():
            self._resume(restart)

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for step in stage.steps]

    def _resume(self, restart: bool) -> None:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Not a report of this version.
            earlier = json.loads(self.json.read_bytes())
            if earlier["machine"] == self.machine and not restart:
                saved = {step["name"]: step for step in earlier["steps"]}
                for step in self.steps:
                    for field in ("status", "why", "seconds", "title", "tables", "output"):
                        setattr(step, field, saved.get(step.name, vars(step))[field])
                    step.status = Status(step.status)
                return
        stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(self.json.stat().st_mtime))
        for path in filter(Path.exists, (self.report, self.json)):
            kept = path.rename(path.with_stem(f"{path.stem}-{stamp}"))
            print(f"Starting over. The earlier results are in {kept}.")

    def run(self, chosen: Sequence[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for stage in self.stages:
            steps = [s for s in stage.steps if s.status not in (Status.PASSED, Status.FAILED)]
            if stage.name not in chosen:
                _give_reason(steps, "it was not asked for")
            elif stage.name != "versions" and not self.machine["gpu"]:
                _give_reason(steps, "no GPU was found")
            else:
                _give_reason(steps, "the time ran out first")
                end = min(deadline, time.monotonic() + max(stage.most * seconds, 60))
                self._run_stage(steps, stage.processes, end)
        self.save()

    def _run_stage(self, waiting: list[Step], processes: int, end: float) -> None:
        running: list[tuple[Step, subprocess.Popen[bytes], float]] = []
        try:
            while (waiting or running) and time.monotonic() < end:
                while waiting and len(running) < processes:
                    if process := self._start(step := waiting.pop(0)):
                        running.append((step, process, time.monotonic()))
                self.save()
                time.sleep(_POLL_S)
                for step, process, began in list(running):
                    self._collect(step, process.poll(), began)
                running = [each for each in running if each[0].status is Status.RUNNING]
        finally:
            for _, process, _ in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            for step, process, began in running:
                with contextlib.suppress(subprocess.TimeoutExpired):  # The driver may hold it.
                    process.wait(_MARGIN_S / 2 / len(running))
                self._collect(step, None, began)
                step.status, step.why = Status.STOPPED, "it did not end in time"
            self.save()

    def _start(self, step: Step) -> subprocess.Popen[bytes] | None:
        paths = str(ROOT), os.environ.get("PYTHONPATH")
        env = {name: value for name, value in os.environ.items() if not name.startswith("NBTUNE_")}
        env |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUTF8": "1"}
        env["NBTUNE_CACHE_DIR"] = str(self.work / "cache")  # Compiled code outlasts a stop.
        env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), "/usr/local/cuda/bin"])
        if self.tiny and step.name != "overhead":  # The library's races would compile for minutes.
            env |= {"NBTUNE_MODE": "off", "HF_HUB_OFFLINE": "1"}
        if not shutil.which(step.command[0], path=env["PATH"]):
            step.status, step.why = Status.SKIPPED, f"{step.command[0]} is not installed"
            return None
        (tables := self.work / f"{step.file_name}.json").unlink(missing_ok=True)
        is_benchmark = any(part.startswith("benchmarks.") for part in step.command)
        step.status, step.why = Status.RUNNING, ""
        with (self.work / f"{step.file_name}.log").open("wb") as log:
            return subprocess.Popen(
                [*step.command, *[f"--json={tables}"] * is_benchmark],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=env,
                start_new_session=True,  # So that its children can be ended with it.
            )

    def _collect(self, step: Step, code: int | None, began: float) -> None:
        """Take what a step has written. `code` is its exit status, or None while it runs."""
        with contextlib.suppress(FileNotFoundError):
            found = json.loads((self.work / f"{step.file_name}.json").read_bytes())
            # The figures of a run that was stopped stay, until this one has caught up with it.
            if code == 0 or _count(found["tables"]) >= _count(step.tables):
                step.title, step.tables = found["title"], found["tables"]
        step.seconds = round(time.monotonic() - began)
        if code is not None:
            log = (self.work / f"{step.file_name}.log").read_text(errors="replace")
            step.status, step.why = _outcome(step, code, log)
            is_wanted = step.status is Status.FAILED or step.name == "doctor"
            step.output = "\n".join(log.splitlines()[-_LOG_LINES:]) if is_wanted else ""
            print(f"{step.status:8}{step.seconds:4} s  {step.name}  {step.why}", flush=True)

    def save(self) -> None:
        steps = [{"stage": s.name, **vars(step)} for s in self.stages for step in s.steps]
        text = json.dumps({"machine": self.machine, "cores": _cores(), "steps": steps}, indent=1)
        if text != self._written:
            write(self.json, text)
            write(self.report, self.as_text())
            self._written = text

    def as_text(self) -> str:
        gpu = self.machine["gpu"] or "no GPU"
        lines = [f"nbtune on {gpu}, with {_cores()} cores"]
        if self.tiny or gpu.startswith("Stand-in"):
            lines += ["This is a rehearsal. Its times are not measurements of a GPU."]
        versions = [{"what": name, "version": value} for name, value in self.machine.items()]
        lines += [as_text({"Versions": versions, **_summary(self.stages)})]
        for stage in self.stages:
            for title, tables in _joined(stage.steps).items():
                lines += ["", f"## {title} ({stage.name})", as_text(tables)]
        for step in (step for step in self.steps if step.output):
            lines += ["", f"## The last lines of {step.name}", step.output]
        return "\n".join(lines)


def _give_reason(steps: list[Step], why: str) -> None:
    for step in steps:
        if step.status is Status.RUNNING:  # The check itself was killed.
            step.status, step.why = Status.STOPPED, "it did not end in time"
        elif step.status is Status.WAITING:
            step.why = why


def _count(tables: Tables) -> int:
    return sum(map(len, tables.values()))


def _outcome(step: Step, code: int, log: str) -> tuple[Status, str]:
    last = log.strip().rpartition("\n")[2][:200]
    if "pytest" in step.command:
        missing = re.search(r"No module named '?(?!nbtune|kernels|tests|numba)(\w+)", log)
        if code in (0, 5):  # 5: no test has these marks.
            return Status.PASSED, last
        if missing and " failed" not in last:
            return Status.SKIPPED, f"{missing[1]} is not installed"
    elif code == 0:
        return Status.PASSED, ""
    elif "Device not supported" in log or (step.tables and "first instrumented API call" in log):
        return Status.SKIPPED, "compute-sanitizer does not support this device"
    rows = (f"{row['what']}: {row['why']}" for row in step.tables.get(FAILED, ()))
    return Status.FAILED, "; ".join(rows) or last or f"exit status {code}"


def _summary(stages: list[Stage]) -> Tables:
    """How each stage stands, and everything that did not pass, with the reason."""
    standings: list[Row] = []
    missing: dict[tuple[str, str, str], list[str]] = {}
    for stage in (stage for stage in stages if stage.steps):
        counts = {str(s): sum(step.status is s for step in stage.steps) for s in Status}
        standings.append({"stage": stage.name, **{s: n or None for s, n in counts.items()}})
        for step in stage.steps:
            if step.status not in (Status.PASSED, Status.RUNNING):
                missing.setdefault((step.status, stage.name, step.why), []).append(step.name)
            for row in step.tables.get(SKIPPED, ()):
                missing[Status.SKIPPED, row["what"], row["why"]] = [row["what"]]
    rows = [
        {"result": str(status), "what": names[0] if len(names) == 1 else f"{len(names)} of {stage}"}
        | {"why": why}
        for (status, stage, why), names in missing.items()
    ]
    return {"Steps": standings} | ({"Failed, skipped or unfinished": rows} if rows else {})


def _joined(steps: list[Step]) -> dict[str, Tables]:
    """Each benchmark's tables, from all its shares, with the means of the ratios to its peers."""
    joined: dict[str, Tables] = {}
    for step in steps:
        for name, rows in step.tables.items():
            if name not in (SKIPPED, FAILED) and step.command[0] != "compute-sanitizer":
                joined.setdefault(step.title, {}).setdefault(name, []).extend(rows)
    for rows in (rows for tables in joined.values() for rows in tables.values() if len(rows) > 1):
        first, *names = columns(rows)
        means = {
            name: statistics.geometric_mean(row[name] for row in rows if name in row)
            for name in names
            if name.startswith(("vs ", "share of ")) and all(row.get(name, 1) > 0 for row in rows)
        }
        rows += [{first: "geometric mean", **means}] * bool(means)
    return joined


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def main(arguments: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    text = "where to write (default: %(default)s); the .json file and a .work folder go beside it"
    parser.add_argument("report", nargs="?", type=Path, default=Path("gpu-report.txt"), help=text)
    parser.add_argument("--minutes", type=_minutes, default=math.inf, help="end within this time")
    text = f"run only this stage; may be repeated. In order: {', '.join(STAGES)}"
    parser.add_argument("--only", action="append", choices=STAGES, metavar="STAGE", help=text)
    parser.add_argument("--restart", action="store_true", help="do not go on from an earlier run")
    text = "rehearse at tiny sizes, as is the default on the stand-in GPU"
    parser.add_argument("--tiny", action="store_true", help=text)
    options = parser.parse_args(arguments)
    if options.report.suffix in (".json", ".work") or options.report.is_dir():
        parser.error(f"report must name a text file, such as gpu-report.txt, not {options.report}")

    tiny = options.tiny or "STANDIN_DRIVER" in os.environ
    check = Check(options.report.absolute(), tiny, options.restart)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        left = 60 * options.minutes - _MARGIN_S - (time.monotonic() - began)
        check.run(options.only or STAGES, left)
    print(as_text(_summary(check.stages)))
    print(f"\nThe figures are in {check.report} and {check.json}.")
    if not check.machine["gpu"]:
        print("No GPU was found. `make test` runs the same tests on the stand-in.")
    return not check.machine["gpu"] or any(step.status is Status.FAILED for step in check.steps)


if __name__ == "__main__":
    sys.exit(main())
