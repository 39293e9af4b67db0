"""`Plan.to_state` and `Plan.from_state`."""

import copy
import json
import random
import subprocess
import sys

import numpy as np
import pytest

import kernels
from kernels.fusion._state import _checksum
from tests.kernels.helpers import place

from .checks import assert_same, normal

X, W, TABLE = normal(4, 6), normal(6, 5), normal(5)


def model(x, weights, scale=2.0, *, act=np.tanh, axis=1):
    y = act(x[::-1] @ weights["w"] * (1 / scale) + TABLE)
    return {"p": kernels.softmax(y.T, 0), "top": [y.max(axis), scale * 2, None]}


@pytest.fixture
def state():
    return json.loads(json.dumps(kernels.fuse(model).plan(X, {"w": W}).to_state(), allow_nan=False))


def node(state, kind):
    return next(each for each in state["nodes"] if each["kind"] == kind)


def resealed(state):
    return state | {"checksum": _checksum(state)}


def test_round_trip(interpreted, state):
    plan = kernels.Plan.from_state(state)
    assert (state["version"], plan.to_state()) == (1, state)
    assert str(plan) == str(kernels.fuse(model).plan(X, {"w": W}))
    assert_same(plan(X, {"w": W}), model(X, {"w": W}))
    assert_same(plan(weights={"w": W}, x=X, scale=5.0, act=np.tanh), model(X, {"w": W}, 5.0))


def test_a_store_may_reorder_keys_and_keep_numbers_as_doubles(state):
    stored = json.loads(json.dumps(state, sort_keys=True), parse_int=float)
    assert kernels.Plan.from_state(stored).to_state() == state


def test_numbers_that_json_lacks(interpreted):
    def function(x, floor=-np.inf, gain=np.float16(0.1)):  # noqa: B008
        return np.where(x > 0, x * gain, floor), np.where(x < 0, np.nan, -0.0), float("inf")

    text = json.dumps(kernels.fuse(function).plan(X).to_state(), allow_nan=False)
    assert_same(kernels.Plan.from_state(json.loads(text))(X), function(X))


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float16", "bfloat16", ">f8"])
def test_captured_arrays_of_any_dtype(interpreted, dtype):
    pytest.importorskip("ml_dtypes")
    table = np.arange(12).reshape(2, 6).astype(dtype).T
    plan = kernels.fuse(lambda x: x[:2].T * table).plan(X)
    assert_same(
        kernels.Plan.from_state(plan.to_state())(X),
        X[:2].T * table.astype(np.result_type(table, X)),
    )


def test_a_captured_device_array_is_stored(interpreted):
    weight = place(W.T, "cuda")
    plan = kernels.Plan.from_state(kernels.fuse(lambda x: x.T[:5, :1] * weight).plan(X).to_state())
    assert_same(plan(X), X.T[:5, :1] * W.T)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)])
def test_another_process_needs_no_function(untuned, tmp_path, device):
    def function(x, w, scale):
        return np.abs(x @ w * scale).sum(0)

    (tmp_path / "plan.json").write_text(
        json.dumps(kernels.fuse(function).plan(X, W, 2.0).to_state())
    )
    np.savez(tmp_path / "inputs", X, W)
    code = f"""if True:
        import json, kernels, nbtune, numpy as np
        plan = kernels.Plan.from_state(json.load(open("plan.json")))
        with nbtune.settings(mode="off", device="{device}"):
            np.save("result", plan(*np.load("inputs.npz").values(), 3.0))
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_same(np.load(tmp_path / "result.npy"), function(X, W, 3.0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[:3]}, r"is for x: float32\[4, 6\], not float32\[3, 6\]"),
        ({"x": X.astype(float)}, r"not float64\[4, 6\]"),
        ({"weights": {"v": W}}, r"weights: \{'w': float32\[6, 5\]\}, not \{'v'"),
        ({"scale": X}, "is for scale: float, not float32"),
        ({"act": np.sin}, "is for act: tanh, not sin"),
        ({"axis": 0}, "depends on the value of axis"),
    ],
)
def test_a_plan_refuses_other_arguments(state, changes, message):
    with pytest.raises(ValueError, match=message):
        kernels.Plan.from_state(state)(**{"x": X, "weights": {"w": W}} | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (json.dumps, "is a dict, not a str; parse it"),
        (lambda state: {}, "not a plan's state"),
        (lambda state: state | {"version": 2}, "has version 2, but this release reads version 1"),
        (lambda state: state | {"name": "other"}, "its checksum: the contents have changed"),
        (lambda state: state | {"extra": 1}, r"its fields: .*\['extra'\]"),
        (lambda state: state | {"nodes": state["nodes"][:-1]}, "used before it is defined"),
    ],
)
def test_damage_is_named(state, damage, message):
    with pytest.raises(ValueError, match=message):
        kernels.Plan.from_state(damage(state))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("slice", {"ranges": [[4, -1, 4], [0, 1, 6]]}, "reaches outside"),
        ("slice", {"ranges": [[3, -2, 4], [0, 1, 6]]}, "non-negative"),
        ("transpose", {"axes": [0, 0]}, "does not permute"),
        ("argument", {"shape": [40, 6]}, "does not match its parameter"),
        ("argument", {"index": 1}, "does not match its parameter"),
        ("constant", {"array": {"array": ["float32", [6], "AAAA"]}}, "node"),
        ("constant", {"array": {"array": ["object", [], "AAAAAAAAAAA="]}}, "unknown dtype"),
        ("reduction", {"axes": [2]}, "out of bounds"),
        ("reduction", {"operator": {"label": "os.system"}}, "invalid operator"),
        ("arithmetic", {"op": "np.load"}, "unknown operation"),
    ],
)
def test_a_right_checksum_does_not_excuse_a_wrong_graph(state, kind, options, message):
    node(state, kind)["options"] |= options
    with pytest.raises(ValueError, match=f"damaged in (?=node).*{message}"):
        kernels.Plan.from_state(resealed(state))


def places(data, path=()):
    """The path to every value in a JSON document."""
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield (*path, key)
            yield from places(data[key], (*path, key))


def changed(state, path, value):
    parent = state = copy.deepcopy(state)
    for key in path[:-1]:
        parent = parent[key]
    old, parent[path[-1]] = parent[path[-1]], value
    return state, old


def test_any_single_change_is_refused(state):
    draw = random.Random(0)
    for path in places(state):
        value = draw.choice([None, -1, 10**6, 1.5, "x", [], [[]], {}, {"node": 0}, True])
        damaged, old = changed(state, path, value)
        if json.dumps(old) != json.dumps(value):
            with pytest.raises(ValueError, match="plan's state"):
                kernels.Plan.from_state(damaged)


def test_names_never_become_code(interpreted, state, tmp_path):
    marker, accepted = tmp_path / "ran", []
    code = f"open({str(marker)!r}, 'w')"
    for path in places(state):
        damaged, old = changed(state, path, code)
        if isinstance(old, str) and path != ("checksum",):
            try:
                plan = kernels.Plan.from_state(resealed(damaged))
                result = plan(X, {"w": W})
            except ValueError:
                continue
            accepted.append(path)
            assert_same(list(result.values()), list(model(X, {"w": W}).values()))
    assert not marker.exists()
    assert all(path[-1] == "name" or path[0] == "result" for path in accepted) and accepted


def test_a_python_operator_cannot_be_stored():
    plan = kernels.fuse(lambda x: kernels.reduce(x, lambda a, b: a + b, 0)).plan(X)
    with pytest.raises(TypeError, match="a state holds no code"):
        plan.to_state()
