"""Runs the tests, compute-sanitizer and the benchmarks on a real GPU, into one report."""

from __future__ import annotations

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbtune


def steps(benchmarks: list[str]) -> list[list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-q"]
    commands = [[sys.executable, "-m", "nbtune", "doctor"], [*pytest, "-n", "auto", "-m", ""]]
    if sanitizer := shutil.which("compute-sanitizer"):
        # The tuner's own tests fault the device on purpose, so only the library's run here.
        for tool in ("memcheck", "racecheck"):
            commands.append(
                [sanitizer, f"--tool={tool}", "--error-exitcode=1", *pytest, "tests/kernels"]
            )
    return commands + [[sys.executable, "-m", f"benchmarks.{name}"] for name in benchmarks]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("benchmarks", nargs="*")
    options = parser.parse_args()
    if nbtune.cuda_extra() is None:
        parser.exit(1, "No GPU was found. `make test` runs the same tests on the stand-in.\n")
    summary = [] if shutil.which("compute-sanitizer") else ["skipped  compute-sanitizer: not found"]
    with options.report.open("w") as report:
        for command in steps(options.benchmarks):
            line = shlex.join([Path(command[0]).name, *command[1:]])
            print(line, flush=True)
            print(f"\n$ {line}", file=report, flush=True)
            failed = subprocess.run(command, stdout=report, stderr=subprocess.STDOUT).returncode
            summary.append(f"{'FAILED' if failed else 'passed':8} {line}")
        print("", *summary, sep="\n", file=report)
    print("", *summary, f"The full output is in {options.report}.", sep="\n")
    return any(line.startswith("FAILED") for line in summary)


if __name__ == "__main__":
    sys.exit(main())
