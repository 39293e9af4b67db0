"""The depthwise benchmark's command, on one small problem."""

import json

import pytest

from benchmarks.depthwise import CATALOGUE, main

PROBLEM = ["--problem=channels=16,size=9,width=16,kernel=3,kernel_width=4", "--samples=2"]
TILING = {"cpu": "--tiling=VECTORS=8", "cuda": "--tiling=ROWS=8"}  # There at every vector width.


def test_the_catalogue():
    assert (len(CATALOGUE), sum(layer.calls for layer in CATALOGUE)) == (14, 32)
    assert CATALOGUE[0].shape("NHWC") == (4, 48, 48, 1632) and CATALOGUE[0].padding == (4, 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)])
@pytest.mark.sweep
def test_one_problem_under_chosen_tilings(device, tmp_path):
    path = tmp_path / "report.json"
    main([*PROBLEM, f"--device={device}", "--layout=NCHW", TILING[device], f"--json={path}"])
    tables = json.loads(path.read_text())["tables"]
    layer, total = tables["problems, NCHW, float32"]
    assert total["kernels"] == layer["kernels"]["median_ms"] > 0
    assert layer["GB/s"] == pytest.approx(4 * 16 * 9 * (16 + 15) * 4 / total["kernels"] / 1e6)
    timed = [row for row in tables["problems, NCHW, float32, by tiling"] if "time" in row]
    assert timed and all(
        TILING[device].partition("=")[2] in row["tiling"] and row["samples"] == 2 for row in timed
    )
    assert tables["What tuning buys"][0]["its ms"] == min(r["time"]["median_ms"] for r in timed)


def test_a_tiling_that_cannot_run_is_a_row_with_its_reason(capsys):
    main([*PROBLEM, "--device=cpu", "--layout=NCHW", "--strategy=channel_vectors"])
    assert "needs channels last" in capsys.readouterr().out


def test_an_unknown_tiling_is_answered_with_the_known():
    with pytest.raises(SystemExit, match="row_vectors ROWS=1 VECTORS=8"):
        main([*PROBLEM, "--device=cpu", "--tiling=ROWS=99"])


@pytest.mark.sweep
def test_the_parts_for_training_and_for_sizes(tmp_path):
    pytest.importorskip("torch")
    path = tmp_path / "report.json"
    main(
        [
            "sequences",
            "sizes",
            "--tiny",
            "--samples=1",
            "--device=cpu",
            "--layout=NHWC",
            f"--json={path}",
        ]
    )
    tables = json.loads(path.read_text())["tables"]
    (row,) = tables["sequences, channels last: forward and backward"]
    assert row["gain"] == row["PyTorch"]["median_ms"] / row["kernels"]["median_ms"]
    assert len(tables["Shared races, NHWC"]) == 2
