"""The benchmark of plain kernels with and without the one line."""

import json

import pytest

from benchmarks.porting import on_cpu, on_cuda
from benchmarks.porting.cases import cases
from tests.nbtune.helpers import run

MAIN = "from benchmarks.porting.__main__ import main; main()"


def test_every_case_has_a_kernel_for_each_device():
    names = [case.name for case in cases(40)]
    assert len(names) >= 12 and all(hasattr(m, n) for m in (on_cpu, on_cuda) for n in names)


@pytest.mark.sweep
@pytest.mark.standin
def test_short_loops_run_a_quarter_of_the_instructions_and_none_runs_more(tmp_path):
    run(MAIN, "--json", tmp_path / "report.json")  # It fails if any bit differs.
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    assert len(tables["PTX instructions executed"]) == len(cases(40))
    assert [row["result"] for row in tables["Targets"]] == ["met", "met"]


@pytest.mark.sweep
def test_it_runs_on_the_cpu():
    assert "filter_1d" in run(MAIN, "--device=cpu", "--tiny", "--samples=1")[0]
