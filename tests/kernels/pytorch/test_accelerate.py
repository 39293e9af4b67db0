"""`kernels.accelerate`."""

import copy
import pickle
import warnings

import pytest

import kernels
import nbtune
from tests import standin
from tests.kernels.pytorch.cases import each, step, torch

nn = torch.nn
TRAINING = "forward and backward"

# A layer, and the shape of its input.
LAYERS = {
    "LayerNorm": (lambda: nn.LayerNorm(19), (2, 3, 19)),
    "LayerNorm bare": (lambda: nn.LayerNorm((3, 19), elementwise_affine=False), (2, 3, 19)),
    "RMSNorm": (lambda: nn.RMSNorm(19), (2, 3, 19)),
    "Conv1d": (lambda: nn.Conv1d(3, 3, 4, padding=3, groups=3), (2, 3, 9)),
    "Conv2d": (lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3), (2, 3, 5, 6)),
    "Conv2d reflect": (
        lambda: nn.Conv2d(3, 6, (2, 3), padding="same", padding_mode="reflect", groups=3),
        (3, 5, 6),
    ),
    "Conv3d": (lambda: nn.Conv3d(2, 2, (2, 3, 3), padding=1, groups=2), (1, 2, 3, 4, 5)),
}


def _pair(case, race=False):
    """A layer with random parameters, its accelerated copy, and an input."""
    torch.manual_seed(0)
    plain = case[0]().double()
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(case[1], dtype=torch.float64, requires_grad=True)
    return plain, kernels.accelerate(copy.deepcopy(plain), race=race), x


def _step(layer, x, run=None):
    return step(lambda x, *parameters: (run or layer)(x), [x, *layer.parameters()])


@each(LAYERS, quick=["LayerNorm"])
def test_a_layer_computes_and_lays_out_what_it_did(case):
    plain, ours, x = _pair(case)
    channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for given in (x, channels_last):
        found, expected = _step(ours, given), _step(plain, given)
        torch.testing.assert_close(found, expected)
        assert found[0].stride() == copy.deepcopy(plain).float()(given.float()).stride()
    assert ours.winners == {TRAINING: "kernels"}


def test_only_pytorchs_own_depthwise_layers_and_norms_change():
    class Mine(nn.LayerNorm):
        pass

    others = [nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, groups=2), nn.Linear(4, 4), Mine(4)]
    kinds = [type(layer) for layer in others]
    model = nn.Sequential(*others, nn.Sequential(*(make() for make, _ in LAYERS.values())))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert kernels.accelerate(kernels.accelerate(model)) is model
    assert [type(layer) for layer in others] == kinds
    assert str(model).count("Accelerated") == len(LAYERS)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys


def test_hooks_pickles_and_copies():
    plain, ours, x = _pair(LAYERS["LayerNorm"])
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        torch.testing.assert_close(twin(input=x), plain(x))
        assert f"{TRAINING}: kernels" in str(twin) and not ours.winners
    calls = []
    plain.register_forward_hook(lambda *_: calls.append("forward"))
    plain.register_full_backward_hook(lambda *_: calls.append("backward"))
    _step(kernels.accelerate(plain, race=False), x)
    assert calls == ["forward", "backward"]


def test_what_only_pytorch_serves_is_left_to_it():
    plain, ours, x = _pair(LAYERS["LayerNorm"])
    torch.testing.assert_close(torch.vmap(ours)(x), plain(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(ours))(x), plain(x))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours(x[..., 1:])
    assert ours.to("meta")(x.to("meta")).shape == x.shape
    assert not ours.winners


def test_without_a_race_pytorch_runs():
    _, ours, x = _pair(LAYERS["LayerNorm"], race=True)
    assert "NativeLayerNorm" in ours(x).grad_fn.name()
    assert ours.winners == {TRAINING: "PyTorch"}


def _races(folder):
    from nbtune._store.store import Store

    return list(Store(folder).records("accelerate"))


@pytest.fixture
def racing(tmp_path):
    with nbtune.settings(mode="tune", cache_dir=tmp_path), warnings.catch_warnings():
        warnings.simplefilter("error", nbtune.TuningWarning)
        yield lambda: _races(tmp_path)


@pytest.mark.sweep
def test_mode_cached_does_not_borrow_another_layers_winner(racing):
    with torch.no_grad():
        norm, x = kernels.accelerate(nn.RMSNorm(1024)), torch.randn(4096, 1024)
        norm(x)  # PyTorch takes several times as long
        winners = dict(norm.winners)
        with nbtune.settings(mode="cached"):
            norm(x)
            plain, ours, x = _pair((lambda: nn.Conv1d(2, 2, 300, groups=2), (1, 2, 301)), True)
            torch.testing.assert_close(ours(x), plain(x))
    assert (norm.winners, ours.winners) == (winners, {"forward": "PyTorch"})


@pytest.mark.sweep
def test_each_race_has_both_sides_and_disturbs_nothing(racing):
    plain, ours, x = _pair(LAYERS["LayerNorm"], race=True)
    generator = torch.get_rng_state()
    with torch.inference_mode():
        torch.testing.assert_close(ours(x), plain(x))
    checkpointed = lambda x: torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=False)  # noqa: E731
    torch.testing.assert_close(_step(ours, x, checkpointed), _step(plain, x))
    assert torch.equal(torch.get_rng_state(), generator)
    assert [p.grad for p in ours.parameters()] == [None, None]
    winners = {}
    for record in racing():
        assert {result.candidate for result in record.timed} == {"PyTorch", "kernels"}
        winners[TRAINING if "grad" in str(record.address.key) else "forward"] = record.winner
    assert {passes: winner.candidate for passes, winner in winners.items()} == ours.winners
    assert ("nbtune" in ours(x).grad_fn.name()) == (ours.winners[TRAINING] == "kernels")


@pytest.mark.sweep
def test_pytorchs_16_bit_sums_do_not_put_us_out_of_the_race(racing):
    layer = kernels.accelerate(nn.LayerNorm(19))
    layer(torch.ones(8192, 19, dtype=torch.bfloat16, requires_grad=True))
    assert [len(record.timed) for record in racing()] == [2]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case",
    [(lambda: nn.Conv1d(2, 2, 300, groups=2), (1, 2, 300)), LAYERS["Conv3d"]],
    ids=["too long a filter", "another layout"],  # In float64, PyTorch's is never channels last.
)
def test_pytorch_runs_what_the_library_refuses(case, racing):
    plain, ours, x = _pair(case, race=True)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    torch.testing.assert_close(ours(x), plain(x), check_stride=True)
    assert ours.winners == {TRAINING: "PyTorch"}
    assert [r.stage for r in racing()[0].results if r.candidate == "kernels"] == ["refused"]


@pytest.mark.sweep
@pytest.mark.parametrize("race", [False, True])
def test_a_whole_graph_and_an_export(race, racing):
    case = lambda: nn.Sequential(LAYERS["Conv1d"][0](), nn.LayerNorm(12)), (2, 3, 9)
    plain, ours, x = _pair(case, race)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    with nbtune.settings(mode="tune" if race else "off"):
        torch.testing.assert_close(_step(ours, x, compiled), _step(plain, x))
        assert [len(record.timed) for record in racing()] == [2] * race
        program = torch.export.export(ours, (x.detach(),))
        assert program.graph_module.code.count("torch.ops.nbtune.") == (0 if race else 2)
        torch.testing.assert_close(program.module()(x), plain(x))


@pytest.mark.sweep
@pytest.mark.standin
@pytest.mark.parametrize("name", ["MobileNetV2", "ConvNeXt block", "Mamba-style block"])
def test_a_block_trains_on_the_gpu(name):
    from benchmarks import _training

    def lesson():
        if name != "MobileNetV2":
            return _training.lesson(name, is_tiny=True)
        torch.manual_seed(0)
        return _training.regression(_training.InvertedResidual(4, 2, 4, 1), (2, 4, 6, 6), 1.0)

    ours, theirs = lesson(), lesson()
    kernels.accelerate(ours.model, race=False)
    steps = ours.trainer(), theirs.trainer()
    with nbtune.settings(device="cuda"), standin.counters() as counted:
        losses = torch.tensor([[step() for step in steps] for _ in range(20)])
    assert counted.launches >= 20 * 3  # Each has a result and two gradients to compute.
    assert losses[-1, 0] < 0.95 * losses[0, 0]
    torch.testing.assert_close(losses[:, 0], losses[:, 1], rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("Conv1d", {"stride": 2}),
        ("Conv1d", {"padding": [1]}),
        ("Conv2d", {"dilation": (2,)}),
        ("Conv1d", {"_conv_forward": lambda x, weight, bias: x * weight.sum() + bias.sum()}),
        ("Conv2d reflect", {"dilation": (1, 2)}),
        ("LayerNorm bare", {"bias": nn.Parameter(torch.ones(3, 19, dtype=torch.float64))}),
    ],
)
def test_a_layer_that_was_edited_computes_what_pytorch_would(name, edit):
    plain, ours, x = _pair(LAYERS[name])
    for layer in (plain, ours):
        for attribute, value in edit.items():
            setattr(layer, attribute, value)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), plain(x))


def test_another_layer_of_the_same_type_works():
    _, ours, x = _pair(LAYERS["LayerNorm"])
    torch.testing.assert_close(type(ours)(19).double()(x), nn.LayerNorm(19).double()(x))


def test_too_long_a_filter_is_pytorchs_without_a_race():
    plain, ours, x = _pair((lambda: nn.Conv1d(2, 2, 300, groups=2), (1, 2, 301)))
    torch.testing.assert_close(ours(x), plain(x))
