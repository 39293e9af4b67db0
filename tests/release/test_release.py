"""What release 0.1.0 promised and stored still holds. `write.py` made the files in `stored/`."""

import json
import shutil

import numpy as np
import pytest

import nbtune
from nbtune import kernels
from tests.nbtune.helpers import run
from tests.release import interface, machine

RELEASED = json.loads((machine.STORED / "interface.json").read_text())
PRELUDE = """
    import json, sys, warnings
    from tests.release import machine
    machine.pretend()
    import nbtune
    warnings.simplefilter("error", nbtune.TuningWarning)
    folder = machine.OF_THIS_PYTHON
"""


def breaks_calls(old, new):
    """Whether a call that fitted the parameters `old` fails or means something else under `new`."""
    if old is None or new is None:
        return old is not None
    old, new = ([parameter.split(" ", 2) for parameter in each] for each in (old, new))
    by_name = {name: rest for name, *rest in new}
    kinds = {kind for _, kind, *_ in new}
    for place, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR"):
            holds = kind in kinds
        else:
            new_kind, *new_default = by_name.get(name, [None])
            holds = new_kind in (kind, "POSITIONAL_OR_KEYWORD") and default in ([], new_default)
            holds = holds and (kind == "KEYWORD_ONLY" or new[place][0] == name)
        if not holds:
            return True
    known = {name for name, *_ in old}
    return any(not (rest or name in known or kind.startswith("VAR")) for name, kind, *rest in new)


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        (["x POSITIONAL_OR_KEYWORD None", "y POSITIONAL_OR_KEYWORD 1", "z KEYWORD_ONLY 0"], False),
        (["x POSITIONAL_OR_KEYWORD", "y POSITIONAL_OR_KEYWORD 2"], True),
        (["x POSITIONAL_OR_KEYWORD", "y KEYWORD_ONLY 1"], True),
        (
            ["x POSITIONAL_OR_KEYWORD", "z POSITIONAL_OR_KEYWORD 0", "y POSITIONAL_OR_KEYWORD 1"],
            True,
        ),
        (["x POSITIONAL_OR_KEYWORD", "y POSITIONAL_OR_KEYWORD 1", "z KEYWORD_ONLY"], True),
        (["x POSITIONAL_OR_KEYWORD"], True),
    ],
)
def test_what_counts_as_a_break(new, breaks):
    assert breaks_calls(["x POSITIONAL_OR_KEYWORD", "y POSITIONAL_OR_KEYWORD 1"], new) == breaks


def test_public_names_take_the_same_calls():
    released, today = RELEASED["names"], interface.names()
    assert released.keys() - today.keys() == set()
    assert {n: today[n] for n in released if breaks_calls(released[n], today[n])} == {}


def test_commands_keep_their_flags():
    today = interface.flags()
    for command, flags in RELEASED["flags"].items():
        assert {*flags} <= {*today[command]}, command


def test_a_fusion_plan_runs():
    plan = kernels.Plan.from_state(json.loads((machine.STORED / "plan.json").read_text()))
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((6, 8), "f4"), rng.standard_normal((8, 3), "f4")
    powers = np.exp(np.maximum(x.astype(float) @ w + [1, 2, 3], 0))
    with nbtune.settings(mode="off"):
        shares, lengths = plan(x, w, device="cpu")
    np.testing.assert_allclose(shares, 2 * powers / powers.sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(lengths, (x * x).sum(1), rtol=1e-5)


def test_users_kernels_hit_their_stored_winners(tmp_path):
    source = """
    import runpy, contextlib
    from pathlib import Path
    from tests.release import program

    def command(*arguments):
        sys.argv = ["nbtune", *map(str, arguments)]
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
            runpy.run_module("nbtune", run_name="__main__")

    def records(path):
        found = json.loads(path.read_text())["records"] if path.exists() else []
        return {record["kernel"]: record for record in found}

    def hits(**settings):
        with nbtune.settings(**settings):
            for kernel, on_device, _ in program.CALLS:
                found = kernel.explain(*program.arguments(on_device))
                assert found.source, f"{kernel.__name__} would race: {found.reason}"
                winner = released[kernel.__name__]["results"][0]
                assert dict(found.config) == winner["config"]
                assert found.candidate == winner.get("candidate", kernel.__name__)
            program.call_own_kernels()
        after = Path(f"{settings['cache_dir']}.json")
        command("export", after, "--cache-dir", settings["cache_dir"])
        return {name: record["results"] for name, record in records(after).items()}

    released = records(folder / "export.json")
    untouched = {name: record["results"] for name, record in released.items()}
    assert hits(cache_dir="cache") == untouched
    command("import", folder / "export.json", "--cache-dir", "imported")
    assert hits(cache_dir="imported") == untouched
    assert hits(cache_dir="empty", results=folder / "export.json") == {}
    print(len(untouched))

    for task in nbtune.Workload.load(folder / "workload.json"):
        assert not task.note, task
        print(task.kernel)
    nbtune.Workload.load(folder / "workload.json").save("again.json")
    assert '"state"' in (folder / "workload.json").read_text()
    assert '"state"' not in (text := Path("again.json").read_text()) and '"object"' in text
    """
    (results := tmp_path / "cache" / "nbtune-results").mkdir(parents=True)
    shutil.copy(machine.OF_THIS_PYTHON / "cache.db", results)
    count, *tasks = run(PRELUDE + source, env=machine.environment(), cwd=tmp_path)[0].splitlines()
    workload = json.loads((machine.OF_THIS_PYTHON / "workload.json").read_text())
    assert count == "7" and tasks == [task["kernel"] for task in workload["tasks"]]


@pytest.mark.sweep
def test_a_workload_tunes_what_the_program_then_calls(tmp_path):
    source = """
    from tests.release import program

    warnings.filterwarnings("ignore", ".* is not what was recorded")  # The library has changed.
    warnings.simplefilter("ignore", nbtune.CheckWarning)
    report = nbtune.tune(folder / "workload.json", max_trials_per_task=1, strategy="exhaustive")
    assert all(task.latency_ms for task in report.tasks), report
    """
    strictly = """
    from tests.release import program

    with nbtune.settings(mode="strict"):
        program.call_own_kernels()
        program.call_the_library()
    """
    # Workers see the real machine, so this one is not imaginary.
    prelude = PRELUDE.replace("machine.pretend()", "")
    env = machine.environment() | {"NBTUNE_CACHE_DIR": str(tmp_path)}
    for program in (source, strictly):
        run(prelude + program, env=env, cwd=tmp_path)
