"""The benchmarks' statistics, turn-taking and report."""

import json
from itertools import groupby

import pytest

from benchmarks._harness import Report, Timing, interleave, parser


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
