"""A fused model in a workload."""

import base64
import functools
import json

import numpy as np
import pytest

import kernels
import nbtune

WEIGHT = 1234.5


def recorded(size):
    """A model with arrays wherever a plan can have one: captured, as a default, in a partial."""
    weights = [np.full((size, 2 * size), WEIGHT, "f4"), np.full((size, 2 * size), WEIGHT, "f4").T]
    shift = functools.partial(np.add, np.full(size, WEIGHT, "f4"))

    @kernels.fuse
    def model(x, scale=np.full(size, WEIGHT, "f4"), finish=shift):  # noqa: B008
        return finish((x @ weights[0]) @ weights[1] * scale)

    run = functools.partial(model, np.ones((4, size), "f4"), device="cpu")
    with nbtune.settings(mode="off"):
        run()  # A warm call must not slip past the recorder.
        with nbtune.record() as workload:
            run()
            run()
    return run, workload


def test_a_file_holds_the_plan_once_and_none_of_its_values(tmp_path):
    recorded(128)[1].save(path := tmp_path / "workload.json")
    text, encoded = path.read_text(), base64.b64encode(np.full(3, WEIGHT, "f4")).decode()
    assert str(WEIGHT) not in text and encoded not in text and len(text) < 10_000
    first, *others = json.loads(text)["tasks"]
    assert first["function"].endswith("kernels:Plan._launch")
    assert {task["calls"] for task in (first, *others)} == {2}
    assert {task["same_call_as"] for task in others} == {0}
    assert [task.note for task in nbtune.Workload.load(path)] == [""] * (1 + len(others))


def test_a_plan_that_holds_code_is_saved_as_a_problem(tmp_path):
    @kernels.fuse
    def model(x, w):
        return kernels.reduce(x @ w, lambda a, b: a + b, 0.0, 1)

    with nbtune.record() as workload:
        model(np.ones((4, 8), "f4"), np.ones((8, 8), "f4"), device="cpu")
    with pytest.warns(nbtune.TuningWarning, match="(?s)cannot be tuned from.*holds no code"):
        workload.save(tmp_path / "workload.json")


@pytest.mark.sweep
def test_workers_tune_the_models_own_keys(tmp_path):
    with nbtune.settings(cache_dir=tmp_path / "cache"):
        run, workload = recorded(96)
        workload.save(path := tmp_path / "workload.json")
        report = nbtune.tune(path, max_trials_per_task=1, strategy="exhaustive")
        assert report.trials and not report.errors
        assert [task.key for task in report.tasks] == [task.key for task in workload]
        with nbtune.settings(mode="strict"):
            run()
