"""The benchmarks' statistics, turn-taking and report."""

import json
from itertools import groupby

import pytest

from benchmarks._harness import Report, Timing, interleave, parser
from tests import standin
from tests.nbtune.helpers import finish, run, start


def test_statistics():
    timing = Timing((100.0, 1.0, 2.0, 3.0, 4.0))
    assert (timing.median, timing.spread) == (3, 2 / 3)
    assert timing / Timing((1.5,)) == 2
    assert timing.giga_per_second(6e6) == 2


def test_contenders_take_turns_and_rotate():
    order = []
    calls = {name: lambda name=name: order.append(name) for name in "abc"}
    timings = interleave(calls, parser("").parse_args(["--device=cpu", "--samples=3"]))
    assert "".join(name for name, _ in groupby(order)) == "abc" + "abc" + "bca" + "cab"
    assert [len(timing.samples) for timing in timings.values()] == [3, 3, 3]


def report(*flags):
    made = Report("Title", parser("").parse_args(["--device=cpu", *flags]))
    made.add("times", problem="small", ours=Timing((1.0, 2.0, 3.0)))
    made.add("times", problem="[large]", note="too much shared memory")
    assert made.target("gain", 2.0, at_least=1.5)
    assert not made.target("cost", 2.0, at_most=1.3)
    made.finish()


def test_report_prints_and_saves(tmp_path, capsys):
    report(f"--json={tmp_path / 'report.json'}")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("2 ms ±50%", "[large]", "shared memory", "MISSED"))
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    assert tables["times"][0]["ours"]["samples_ms"] == [1, 2, 3]
    assert [row["result"] for row in tables["Targets"]] == ["met", "MISSED"]


def test_report_plots(tmp_path):
    pytest.importorskip("matplotlib")
    report(f"--plot={tmp_path / 'report.png'}")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_trouble_costs_one_row_and_the_rest_is_saved_as_it_comes(tmp_path, capsys):
    path = tmp_path / "report.json"
    made = Report("Title", parser("").parse_args(["--device=cpu", f"--json={path}"]))
    calls = {"kernels": lambda: 1, "absent": lambda: __import__("absent"), "wrong": lambda: 2}
    for problem in (1, 2):
        with made.attempt(problem):
            passed = made.checked(problem, calls, lambda name, call: call() == problem)  # noqa: B023
            made.add("times", problem=problem, passed=" ".join(passed))
    tables = json.loads(path.read_text())["tables"]
    assert tables["times"] == [{"problem": 1, "passed": "kernels"}]
    assert [row["what"] for row in tables["Skipped"]] == ["absent for 1", "wrong for 1"]
    assert [row["what"] for row in tables["Failed"]] == ["2"]
    with pytest.raises(SystemExit, match="1"):
        made.finish()
    assert "No module named 'absent'" in capsys.readouterr().out


def test_shares_hold_each_problem_once():
    def share(first):
        made = Report("Title", parser("").parse_args([f"--share={first}/3"]))
        return made.mine("abcd") + made.mine("efg")

    assert list(map(share, (1, 2, 3))) == [["a", "d", "g"], ["b", "e"], ["c", "f"]]


def test_processes_that_take_turns_time_while_the_others_rest(tmp_path):
    source = """
        import sys, time
        from benchmarks._harness import Report, interleave, parser

        name, log = sys.argv.pop(1), open(sys.argv.pop(1), "a", buffering=1)
        options = parser("").parse_args()
        Report("Title", options)
        print(name, "starts", file=log)
        while open(log.name).read().count("starts") < 2:
            time.sleep(0.01)
        for _ in range(3):
            first = iter(["prepares"] * 20)

            def call():
                print(name, next(first, "times"), file=log)
                time.sleep(0.001)

            for _ in range(19):
                call()
            interleave({"kernels": call}, options)
            print(name, "prepares", file=log)
    """
    log, flags = tmp_path / "log", ["--device=cpu", "--samples=3", f"--turns={tmp_path}"]
    for process in [start(source, name, log, *flags) for name in "ab"]:
        finish(process)
    runs = [line for line, _ in groupby(log.read_text().splitlines())]
    assert runs.count("a times") == runs.count("b times") == 3  # Nothing came in between.


@pytest.mark.sweep
def test_a_slow_host_is_not_counted_as_the_gpus_time():
    source = """
        import time
        from benchmarks._harness import interleave, parser
        from numba import cuda

        kernel = cuda.jit("void()")(lambda: None)[1, 1]

        def slow():
            time.sleep(0.002)  # What the stand-in's clock charges for the three launches.
            kernel(), kernel(), kernel()

        def waiting():
            kernel()
            time.sleep(0.12)

        options = parser("").parse_args(["--samples=1"])
        timings = interleave({"slow": slow, "waiting": waiting}, options)
        print(timings["slow"].median < 0.1, timings["waiting"].has_host_time)
    """
    env = standin.environment(host_launch_us=600)
    assert run(source, env=env)[0] == "True True\n"


@pytest.mark.sweep
def test_no_benchmark_needs_a_peer(tmp_path):
    source = """
        import runpy, sys
        for name in "torch numexpr onnxruntime threadpoolctl pytest huggingface_hub".split():
            sys.modules[name] = None
        for name, *parts in map(str.split, sys.argv[1:]):
            sys.argv = [name, *parts, "--tiny", "--samples=1", "--device=cpu", f"--json={name}"]
            runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    """
    parts = "--layout=NHWC --share=1/1 catalogue"
    commands = [f"depthwise {parts}", "matmul odd", "reductions sum", "fusion", "models"]
    env = standin.environment(gpu=False) | {"NBTUNE_MODE": "off"}
    run(source, *commands, env=env, cwd=tmp_path)
    for command in commands:
        tables = json.loads((tmp_path / command.split()[0]).read_text())["tables"]
        assert "torch" in str(tables.pop("Skipped"))
        assert next(iter(tables.values()))[0]["kernels"]["median_ms"] > 0
