"""Advice from a race: the launch, the values tried and the bandwidth, and where it is shown."""

import dataclasses
import importlib.util
import itertools
import json
import re

import numpy as np
import pytest
from numba import cuda, float32

import nbtune
from nbtune import Config, autotune, kernels, space
from nbtune._advice.occupancy import current_gpu
from nbtune._advice.sentences import advice_on
from nbtune._gpu import call_driver
from nbtune._report import content

from .helpers import by_return_value, ramp, records
from .stored import HOSTILE, make_record
from .stored import nbtune_command as run

H100 = {"multiprocessors": 132, "threads": 2048, "blocks": 32, "registers": 65536}
H100 |= {"shared_bytes": 233472, "reserved_bytes": 1024, "float64_slowdown": 2}


def raced(configs, cost):
    """The advice after a race in which each config takes `cost(**config)`."""
    kernel = autotune(configs, do_bench=by_return_value, check=False)(lambda **c: cost(**c))
    kernel()
    return kernel.explain().advice


def test_a_winner_at_the_edge_is_told_the_next_value_until_it_is_inside():
    def cost(TILE, UNROLL):
        return (16 / TILE + TILE / 16) * (1 + abs(UNROLL - 2))

    tiles, steps = [1, 2, 4], []
    while advice := raced(space(TILE=tiles, UNROLL=[1, 2, 3]), cost):
        steps += advice
        tiles.append(int(re.fullmatch(r".* Race TILE=(\d+) too\.", *advice)[1]))
    assert tiles == [1, 2, 4, 8, 16, 32]
    assert steps[0] == (
        "TILE=4 is at the edge of the values tried: the largest, and 1.91x as fast as the next. "
        "Race TILE=8 too."
    )


def edge(values, times=(4.0, 2.0, 1.0), name="N", resources=None):
    configs = [value if isinstance(value, dict) else {name: value} for value in values]
    record = make_record(times=list(zip(configs, times, strict=True)))
    if resources:
        used = (dataclasses.replace(r, resources=resources(r.config)) for r in record.results)
        record = record.with_results(used)
    return [sentence.rpartition("Race ")[2] for sentence in advice_on(record)]


def test_the_next_value_goes_on_as_the_list_does():
    assert edge([32, 16, 8]) == ["N=4 too."]
    assert edge([10, 20, 30]) == ["N=40 too."]
    assert edge([4, 16, 64]) == ["N=256 too."]
    assert edge([128, 256, 768], name="block") == ["block=1024 too."]
    assert edge([[32, 2], [32, 4], [32, 8]], name="block") == ["block=(32,16) too."]
    assert edge([{"T": n, "block": n} for n in (64, 128, 256)]) == ["T=512 block=512 too."]


def test_there_is_no_edge_with_nothing_to_find_beyond_it():
    assert not edge([2, 4], (2.0, 1.0))
    assert not edge([False, True], (2.0, 1.0))
    assert not edge(["a", "b", "c"]) and not edge([0, 1, 2]) and not edge([4, 2, 1])
    assert not edge([1, 2, 4], (2.0, 1.02, 1.0)) and not edge([1, 2, 4], (1.5, 2.0, 1.0))
    assert not edge([1, 2, 4, 8], (4.0, 2.0, 1.0, "too much shared memory"))
    assert not edge([256, 512, 1024], name="block") and not edge([128, 64, 32], name="block")
    assert not edge([64, 128, 255], name="max_registers")
    assert not edge([{"T": n, "block": [n, n]} for n in (8, 16, 32)])
    for resources in (
        lambda config: {"threads": config["N"] ** 2},
        lambda config: {"threads": config["N"] * 16, "registers": 80},
        lambda config: {"shared_bytes": config["N"] * 1024},
        lambda config: {"blocks": 32 // config["N"]},
    ):
        assert not edge([8, 16, 32], resources=resources)


def winning(*results, code=None, **fields):
    """A record on an H100. Each of `results` is a config and its resources, the fastest first."""
    record = make_record(times=[(c, 1.0 + n) for n, (c, _) in enumerate(results)], **fields)
    plain = {"registers": 32, "local_bytes": 0, "shared_bytes": 0, "threads": 256, "blocks": 4096}
    facts = {"gpu": H100, "code": code or {"frame_bytes": 0}}
    return record.with_results(
        dataclasses.replace(result, resources=plain | used, facts={} if n else facts)
        for n, (result, (_, used)) in enumerate(zip(record.results, results, strict=True))
    )


@pytest.mark.parametrize(
    ("winner", "word", "rival"),
    [
        ({"blocks": 20}, "grid", {}),
        ({"registers": 128}, "occupancy", {}),
        ({"local_bytes": 48}, "spills", {"local_bytes": 0}),
    ],
)
def test_a_fix_that_has_lost_the_race_is_not_advised(winner, word, rival):
    [sentence] = advice_on(winning(({"max_registers": 32}, winner)))
    assert word in sentence
    assert not advice_on(winning(({"max_registers": 32}, winner), ({"max_registers": 64}, rival)))


def test_spills_are_told_what_caps_their_registers():
    def fix(**used):
        [sentence] = advice_on(winning(({}, {"local_bytes": 400} | used)))
        return sentence.partition(". ")[2]

    assert fix(registers=255, threads=128).startswith("No thread can have more: unroll less")
    assert fix(registers=64, threads=1024).startswith("A block of 1024 threads can have no more")
    assert fix(registers=64, threads=512).startswith("Race max_registers=128")


def test_a_record_of_the_last_release_gets_what_its_resources_allow():
    def advice(local_bytes, **fields):
        record = make_record(**fields)
        used = {"registers": 40, "local_bytes": local_bytes, "shared_bytes": 0}
        return advice_on(record.with_results([dataclasses.replace(record.winner, resources=used)]))

    assert "400 bytes in slow local memory" in advice(400)[0]
    assert not advice(40) and not advice(400, module="kernels.gemm")


def test_facts_that_were_tampered_with_break_nothing():
    place = {"file": HOSTILE, "line": 3, "text": HOSTILE, "name": "a", "type": "f", "bytes": 8}
    code = {"float64": [place], "arrays": [place], "array_bytes": 8, "frame_bytes": 8}
    record = winning(({}, {"local_bytes": 99, "blocks": 1}), code=code, nbytes=1e6)
    assert len(advice := advice_on(record)) == 4 and "".join(advice).isprintable()
    facts = record.winner.facts | {"copy_gb_s": 100.0}
    for junk in (None, 0, -1, 10**400, 1e-320, "x", [], [1], [{}], {"a": 1}):
        edits = [{name: junk} for name in facts]
        edits += [
            {part: facts[part] | {name: junk}} for part in ("gpu", "code") for name in facts[part]
        ]
        for edit in edits:
            edited = record.with_results([dataclasses.replace(record.winner, facts=facts | edit)])
            assert content.page_data([edited])[0]["races"][0]["advice"] == advice_on(edited)


def staged(x, out, SIZE):
    stage = cuda.shared.array(SIZE, float32)
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        stage[cuda.threadIdx.x] = x[i]
        cuda.syncwarp()
        out[i] = stage[cuda.threadIdx.x ^ 1]


def advice_on_launch(kernel, *launch):
    x = cuda.to_device(ramp(256))
    with nbtune.settings(mode="off"):
        return kernel[launch].explain(x, x).advice


@pytest.mark.standin
def test_occupancy_and_the_grid_are_cured_as_advised():
    kernel = autotune([Config(SIZE=1024)])(cuda.jit(staged))
    assert advice_on_launch(kernel, 4096, 128) == advice_on_launch(kernel, 128, 1024) == []
    assert advice_on_launch(kernel, (4, 5), 128) == [
        "A grid of 20 blocks leaves 112 of the device's 132 multiprocessors idle. Launch at least "
        "132 blocks, with less work for each, or else batch several calls into one."
    ]
    assert advice_on_launch(kernel, 132, 128) == []
    assert advice_on_launch(kernel, 9000, 16) == [
        "Its occupancy is 25%, limited by its block of 16 threads. To reach 50%, race a block of "
        "128 threads."
    ]
    assert advice_on_launch(kernel, 4096, 128, 0, 60 << 10) == [
        "Its occupancy is 19%, limited by its 65,536 bytes of shared memory for each block. To "
        "reach 50%, use at most 28,160 bytes of it, or share it among more threads."
    ]
    assert advice_on_launch(kernel, 4096, 128, 0, 28160 - 4096) == []
    assert advice_on_launch(kernel, 4096, 512, 0, 60 << 10) == []
    assert advice_on_launch(kernel, 200, 128, 0, 60 << 10)[0].endswith("over 396 blocks.")


@pytest.mark.sweep
def test_the_blocks_that_fit_are_those_that_the_driver_counts():
    kernel, x = cuda.jit(staged_1024), cuda.to_device(ramp(256))
    kernel[1, 128](x, x)
    [code] = kernel.overloads.values()
    used = {"registers": code.regs_per_thread, "shared_bytes": code.shared_mem_per_block}
    handle = call_driver("cuKernelGetFunction", int(code.library.get_cufunc().handle))
    for threads, dynamic in itertools.product((1, 32, 96, 200, 1024), (0, 5000, 24064, 24065)):
        room = current_gpu().blocks_by(used | {"threads": threads, "dynamic_shared_bytes": dynamic})
        counted = call_driver(
            "cuOccupancyMaxActiveBlocksPerMultiprocessor", handle, threads, dynamic
        )
        assert min(room.values()) == counted


def staged_1024(x, out):
    stage = cuda.shared.array(1024, float32)
    stage[cuda.threadIdx.x] = x[0]
    cuda.syncthreads()
    out[cuda.threadIdx.x + 1] = stage[cuda.threadIdx.x ^ 1]


SCALE = """
import nbtune
from numba import cuda

@nbtune.autotune(nbtune.space(block=[64, 128]), ["x"], nbytes=lambda meta: 8 * meta["x"].size)
@cuda.jit
def scale(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] * 0.1
"""


def scale_in(path, source=SCALE):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("app", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.scale


def launched(kernel, n):
    args = cuda.to_device(ramp(n)), cuda.device_array(n, "f4")
    kernel.forall(n)(*args)
    return args


@pytest.mark.standin
def test_explain_show_an_export_and_the_report_say_the_same(tmp_path, cache_dir):
    scale = scale_in(tmp_path / "app.py")
    explanation = scale.explain(*launched(scale, 4096))
    promoted, grid, bandwidth = advice = explanation.advice
    assert promoted.endswith("around 0.1 at app.py:10 (`out[i] = x[i] * 0.1`).")
    assert grid.startswith("A grid of") and "measured copy bandwidth" in bandwidth
    lines = "\n".join(f"advice: {sentence}" for sentence in advice)
    assert str(explanation).endswith(lines) and run("show", "scale").out.strip().endswith(lines)
    assert "<p>advice: A grid of" in explanation._repr_html_()

    run("export", export := tmp_path / "results.json")
    assert (
        json.loads(export.read_text())["version"] == 1 and str(tmp_path) not in export.read_text()
    )
    assert run("show", "scale", "--json", "--from", export).json[0]["advice"] == advice
    assert content.page_data(records())[0]["races"][0]["advice"] == advice

    # The stand-in copies in 1 us and 1 ns for each 1,000 bytes.
    [record] = records()
    assert record.winner.facts["copy_gb_s"] == pytest.approx(32768 / 1016, rel=0.01)
    share = 1.016e-3 / record.winner.time_ms
    assert f"GB/s, {share:.0%} of" in bandwidth and f"{share:.0%} of a copy" in str(explanation)

    # Stored code knows its lines, and follows them through an edit that changes no code.
    moved = scale_in(tmp_path / "moved.py", "\n\n" + SCALE.replace("    if", "    # Note\n    if"))
    stored = set(cache_dir.rglob("*.bin"))
    args = launched(moved, 4097)
    assert "0.1 at moved.py:13 (`out" in moved.explain(*args).advice[0]
    assert stored == set(cache_dir.rglob("*.bin")) and "moved.py:13" in run("show", "scale").out


def test_the_share_of_a_copy_is_advice_only_while_memory_could_go_faster():
    def advice(copy_gb_s, **work):
        record = make_record(**{"nbytes": 1e8} | work)  # At 100 GB/s.
        facts = {"copy_gb_s": copy_gb_s}
        return advice_on(record.with_results([dataclasses.replace(record.winner, facts=facts)]))

    assert advice(400.0) == [
        "It moves 100 GB/s, 25% of the device's measured copy bandwidth of 400 GB/s. Have the "
        "innermost loop touch neighbouring addresses, and spend fewer instructions on each element."
    ]
    assert not advice(120.0) and not advice(400.0, flops=1e10)
    assert not advice(400.0, nbytes=1e5, times=(0.001, 0.002))


@pytest.mark.sweep
@pytest.mark.standin
def test_fewer_instructions_bring_a_kernel_nearer_to_a_copy(tmp_path):
    def share(name, index):
        scale = scale_in(tmp_path / name, SCALE.replace("x[i] * 0.1", f"x[{index}]"))
        sentence = scale.explain(*launched(scale, 4096)).advice[-1]
        return int(re.search(r"(\d+)% of the device's measured copy", sentence)[1])

    assert share("scattered.py", "i * 33 % x.size") < share("in_order.py", "i")


def test_the_host_has_a_copy_measured_too():
    @autotune([Config(A=1)], nbytes=lambda meta: 1 << 20, do_bench=lambda call: 1000.0)
    def idle(x, A):
        pass

    idle(np.zeros(3))
    assert "under 1% of the device's measured copy" in idle.explain(np.zeros(3)).advice[0]


@pytest.mark.sweep
@pytest.mark.standin
def test_a_bare_autotune_is_judged_by_its_race_and_not_by_a_made_up_grid():
    @autotune
    @cuda.jit
    def double(x, out):
        i = cuda.grid(1)
        if i < x.size:
            out[i] = x[i] * 2

    assert double.explain(*launched(double, 8192)).advice == []


@pytest.mark.sweep
def test_an_online_race_gives_advice_too(tmp_path):
    scale = scale_in(tmp_path / "app.py")
    with nbtune.settings(mode="online"):
        while not records():
            launched(scale, 256)
    assert "app.py:10" in run("show", "scale").out


@pytest.mark.sweep
def test_the_librarys_kernels_get_none_and_cost_no_copy():
    kernels.sum(cuda.to_device(ramp(300)))
    assert records() and "advice:" not in run("show", "*").out
    assert not any(result.facts for record in records() for result in record.results)
