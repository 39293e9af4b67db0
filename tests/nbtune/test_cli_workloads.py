import json
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

import nbtune

from .stored import nbtune_command as run

PROGRAM = """
import sys
import numpy as np
import nbtune
from sizes import SIZES

@nbtune.autotune(configs=nbtune.space(STEP=[1, 50, 100]), key=["x"])
def total(x, STEP):
    return sum(x[i : i + STEP].sum() for i in range(0, x.size, STEP))

print("imported")
if __name__ == "__main__":
    print(sys.argv[1:], [int(total(np.ones(n))) for n in SIZES])
"""


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("app").mkdir()
    Path("app/main.py").write_text(PROGRAM)
    Path("app/sizes.py").write_text("SIZES = [100, 100, 200]")
    yield
    sys.modules.pop("sizes", None)


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_record_tune_export_and_run_elsewhere_with_no_race():
    arguments = ["-o", "--", "--json"]
    done = python("-m", "nbtune", "record", "-o", "work.json", "app/main.py", *arguments)
    assert done.stdout == f"imported\n{arguments} [100, 100, 200]\n"
    assert done.stderr == "nbtune: recorded 3 calls of 2 tasks in work.json\n"
    assert run("list", "--json").json == []

    done = python("-m", "nbtune", "tune", "work.json", "--max-trials-per-task", "2", "--json")
    assert done.returncode == 0, done.stderr
    tasks = json.loads(done.stdout)["tasks"]
    assert [(task["weight"], task["trials"]) for task in tasks] == [(2, 2), (1, 2)]

    assert run("export", "results.json").code == 0
    elsewhere = {"NBTUNE_MODE": "strict", "NBTUNE_CACHE_DIR": "elsewhere"}
    assert "TuningError" in python("app/main.py", **elsewhere).stderr
    done = python("app/main.py", NBTUNE_RESULTS="results.json", **elsewhere)
    assert done.stdout.endswith("[100, 100, 200]\n") and not Path("elsewhere").exists()
    assert run("import", "results.json", "--cache-dir", "elsewhere").code == 0
    assert python("app/main.py", **elsewhere).returncode == 0


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        ("import os; os.chdir('app'); sys.exit()", 0, "recorded 3 calls"),
        ("sys.exit(3)", 3, "work.json was not written"),
        ("sys.exit('no data')", 1, "no data\n"),
        ("open('missing')", 1, 'main.py", line 14'),
        ("def (", 1, "SyntaxError"),
    ],
)
def test_a_workload_is_saved_only_if_the_script_succeeds(tmp_path, ending, code, said):
    Path("app/main.py").write_text(PROGRAM + ending)
    outcome = run("record", "-o", "work.json", "--", "app/main.py")
    assert outcome.code == code and said in outcome.err
    assert "runpy" not in outcome.err and "_cli" + os.sep not in outcome.err
    assert (tmp_path / "work.json").exists() == (code == 0)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["record", "-o", "w.json", "python", "app/main.py"], "without `python`"),
        (["record", "-o", "nowhere/w.json", "app/main.py"], "No such folder"),
        (["record", "-o", "app/main.py", "app/main.py"], "would overwrite the script"),
        (["tune", "missing.json"], "No such file"),
        (["tune", "app/main.py"], "line 2, column 1: not valid JSON"),
    ],
)
def test_a_mistake_is_caught_before_anything_runs(arguments, said):
    code, out, err = run(*arguments)
    assert (code, out) == (1, "") and said in err


def test_a_script_with_no_tuned_call_gets_a_warning():
    code, _, err = run("record", "-o", "work.json", "app/sizes.py")
    assert code == 0 and "called no tuned kernel" in err


def test_a_task_that_cannot_be_tuned_fails_the_command():
    run("record", "-o", "work.json", "app/main.py")
    Path("app/main.py").write_text("")
    code, out, err = run("tune", "work.json")
    assert code == 1 and "defines no total" in out and "nbtune: warning:" in err


def test_running_out_of_time_is_no_failure_and_the_next_run_finishes():
    run("record", "-o", "work.json", "app/main.py")
    for flags, status in ((["--max-seconds", "0.001"], "pending"), ([], "tuned")):
        outcome = run("tune", "work.json", "--json", *flags)
        assert outcome.code == 0
        assert [task["status"] for task in outcome.json["tasks"]] == [status] * 2


def test_configs_that_fail_are_the_tasks_failure_only_once_none_is_left():
    run("record", "-o", "work.json", "app/main.py")
    Path("app/main.py").write_text(PROGRAM.replace("return sum(", "return 1 / 0 + sum("))
    for flags, code, status in ((["--max-trials-global", "2"], 0, "pending"), ([], 1, "failed")):
        outcome = run("tune", "work.json", "--json", *flags)
        assert outcome.code == code
        assert [task["status"] for task in json.loads(outcome.out)["tasks"]] == [status] * 2


def test_each_flag_reaches_tune_and_the_client_is_closed(monkeypatch):
    run("record", "-o", "work.json", "app/sizes.py")
    tune = mock.create_autospec(nbtune.tune, return_value=nbtune.Report([]))
    monkeypatch.setattr(nbtune, "tune", tune)
    dask = types.SimpleNamespace(Client=mock.MagicMock())
    monkeypatch.setitem(sys.modules, "distributed", dask)
    options = {"max_trials_global": 9, "max_trials_per_task": 4, "num_trials_per_iter": 2}
    options |= {"max_seconds": 1.5, "trial_timeout": 3.0, "seed": 0}
    options |= {"scheduler": "round_robin", "strategy": "random"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run("tune", "work.json", *flags, "--dask", "ADDRESS").code == 0
    client = dask.Client.return_value
    assert tune.call_args.kwargs == options | {"client": client.__enter__.return_value}
    dask.Client.assert_called_once_with("ADDRESS")
    client.__exit__.assert_called_once()

    dask.Client.side_effect = OSError("timed out")
    assert (
        "no Dask scheduler answers at 'ADDRESS'" in run("tune", "work.json", "--dask=ADDRESS").err
    )
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "nbtune[dask]" in run("tune", "work.json", "--dask=ADDRESS").err
