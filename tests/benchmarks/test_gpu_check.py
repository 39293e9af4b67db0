"""The GPU check, on the stand-in. `.ci/run` rehearses the whole of it."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks import accuracy, gpu_check
from tests import standin
from tests.nbtune.helpers import ROOT, finish

# Takes the flags that the real one takes, and like it fails a right program without the second.
SANITIZER = """#!/bin/sh
here=$(dirname "$0")
echo "$1" >> "$here/calls"
[ "$2" = --report-api-errors=no ] || exit 1
case "$1" in
    --tool=memcheck) {memcheck};;
    --tool=racecheck) {racecheck};;
esac
"""
WRITE_A_ROW = """for last; do :; done
    echo '{"title": "T", "tables": {"Skipped": [{"what": "a peer", "why": "absent"}]}}' > "$here/a"
    mv "$here/a" "${last#--json=}" """


def start(folder, *flags, env=None, **tools):
    env = dict(env or standin.environment(devices="H100"))
    if tools:
        (tool := folder / "compute-sanitizer").write_text(SANITIZER.format(**tools))
        tool.chmod(0o755)
        env["PATH"] = os.pathsep.join([str(folder), env["PATH"]])
    command = [sys.executable, "-m", "benchmarks.gpu_check", folder / "report.txt", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=env, **pipes)


def steps(folder, stage):
    found = json.loads((folder / "report.json").read_text())["steps"]
    return [step for step in found if step["stage"] == stage]


def standing(folder):
    return [step["status"] for step in steps(folder, "sanitizer")]


def test_it_writes_figures_as_they_come_and_goes_on_where_it_stopped(tmp_path):
    hang = f'echo $$ > "$here/pid"; {WRITE_A_ROW}; exec sleep 600'
    process = start(tmp_path, "--only=sanitizer", memcheck="true", racecheck=hang)
    (report := tmp_path / "report.txt").touch()
    while "a peer" not in report.read_text() or "passed" not in standing(tmp_path):
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    finish(process)
    assert standing(tmp_path) == ["passed", "stopped"]
    text = report.read_text()
    assert all(part in text for part in ("Stand-in H100", "rehearsal", "a peer", "not asked for"))
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)

    (tmp_path / "calls").unlink()
    fault = "echo 'ERROR SUMMARY: 1 error'; exit 1"
    finish(start(tmp_path, "--only=sanitizer", memcheck="exit 1", racecheck=fault), status=1)
    assert standing(tmp_path) == ["passed", "FAILED"] and "1 error" in report.read_text()
    assert (tmp_path / "calls").read_text().split() == ["--tool=racecheck"]


def test_it_ends_in_time_and_keeps_another_cards_report(tmp_path):
    tools = {"memcheck": "exec sleep 600", "racecheck": "exec sleep 600"}
    finish(start(tmp_path, "--only=sanitizer", "--minutes=0.05", **tools))
    assert {*standing(tmp_path)} <= {"stopped", "not reached"}
    assert all("time" in step["why"] for step in steps(tmp_path, "sanitizer"))

    unsupported = dict.fromkeys(tools, "echo 'Error: Device not supported'; exit 1")
    env = standin.environment(devices="T4")
    finish(start(tmp_path, "--only=sanitizer", env=env, **unsupported))
    assert standing(tmp_path) == ["skipped", "skipped"]
    [earlier] = tmp_path.glob("report-*.txt")
    assert "H100" in earlier.read_text() and "T4" in (tmp_path / "report.txt").read_text()


def test_without_a_gpu_it_says_so_and_needs_no_package(tmp_path):
    for name in ("numpy", "numba", "rich", "pytest"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    env = standin.environment(gpu=False) | {"PYTHONPATH": str(tmp_path)}
    assert "No GPU was found" in finish(start(tmp_path, env=env), status=1)[0]
    assert {step["why"] for step in steps(tmp_path, "accuracy")} == {"no GPU was found"}


def test_each_family_of_kernels_gets_a_process(tmp_path):
    [stage] = [each for each in gpu_check.plan(False, tmp_path, 1) if each.name == "accuracy"]
    assert len(stage.steps) == len(accuracy.FAMILIES)


@pytest.mark.sweep
def test_the_sanitizer_runs_a_real_sample(tmp_path):
    through = 'shift 3; exec "$@"'
    finish(start(tmp_path, "--only=sanitizer", memcheck=through, racecheck=through))
    for step in steps(tmp_path, "sanitizer"):
        [row] = step["tables"]["Errors against float64"]
        assert step["status"] == "passed" and row["error"] < row["allowed"]
