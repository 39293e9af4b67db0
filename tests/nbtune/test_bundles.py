"""Bundles: what goes in, what is used where, and what is said when something does not fit."""

import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numba
import pytest
from numba import cuda, njit
from numba.core.event import install_recorder

import nbtune
from nbtune import TuningError, autotune, constexpr, settings, space, specialize
from nbtune._cli import doctor
from nbtune._store import bundle, code
from nbtune._store.store import Store
from tests import standin

from . import shipped_program
from .helpers import ROOT, by_return_value, make_saxpy, no_warnings, ramp, run, saxpy_grid
from .stored import make_record, ordinary_user
from .stored import nbtune_command as command


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_cost(offset=0, **options):
    """Returns its cost. Each call of this gives a kernel that has nothing in memory."""
    options = {"do_bench": by_return_value, "check": False, "name": "cost"} | options
    return autotune(space(COST=[3, 1, 2]), **options)(njit(lambda n, COST: COST + offset))


def compiled(cache):
    return len(list(Path(cache).glob("nbtune-code/*.bin")))


def elsewhere(**more):
    """With the bundle and an empty cache, which keeps whatever has to be compiled."""
    Path("empty/nbtune-code").mkdir(parents=True, exist_ok=True)
    return settings(**{"cache_dir": "empty", "bundle": "b", "mode": "strict"} | more)


def bundled(path="b", *arguments):
    done = command("bundle", path, *arguments)
    assert (done.code, done.err) == (0, "")
    return sum(name.startswith("code/") for name in zipfile.ZipFile(path).namelist())


@pytest.fixture(scope="module")
def _cost_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    with settings(cache_dir=folder):
        assert make_cost()(0) == 1
        assert (compiled(folder), bundled(folder / "b")) == (3, 1)
    return folder / "b"


@pytest.fixture
def cost_bundle(_cost_bundle):
    return Path(shutil.copy(_cost_bundle, "b"))


@pytest.mark.parametrize("mode", ["strict", "cached", "tune", "online"])
def test_the_winner_runs_from_the_bundle_which_is_never_written(cost_bundle, mode):
    before = cost_bundle.read_bytes()
    with elsewhere(mode=mode), no_warnings():
        found = (kernel := make_cost()).explain(0)
        assert found.source == f"the bundle {cost_bundle.absolute()}" and found.not_bundled is None
        assert kernel(0) == 1 and len(found.results) == 3
    assert compiled("empty") == 0 and cost_bundle.read_bytes() == before


def test_a_bundle_is_read_only_when_it_is_named_as_one(cost_bundle, monkeypatch):
    with settings(results=cost_bundle), pytest.raises(ValueError, match="NBTUNE_BUNDLE"):
        make_cost()(0)
    assert "NBTUNE_BUNDLE" in command("import", "b").err
    monkeypatch.setenv("NBTUNE_BUNDLE", "b")
    assert make_cost().explain(0).source.startswith("the bundle")


def test_a_gpu_kernels_winner_goes_without_its_losers_or_the_checks_kernels(cache_dir, monkeypatch):
    # An earlier test may have compiled those, into another cache.
    monkeypatch.setattr("nbtune._backends.cuda_device._own_kernels", {})

    def call():
        make_saxpy(space(ITEMS=[1, 2], block=[64]), grid=saxpy_grid)(
            1.0, x := cuda.to_device(ramp()), x, 300
        )
        return x[0]

    assert call() == 2 and compiled(cache_dir) > 2 and bundled() == 1
    with elsewhere():
        assert call() == 2 and compiled("empty") == 0


def test_a_launcher_brings_the_kernels_of_its_winner_alone(cache_dir):
    def program():
        @specialize
        @njit
        def give(VALUE: constexpr):
            return VALUE

        @autotune(space(COST=[3, 1, 2]), do_bench=by_return_value, check=False)
        def launcher(COST):
            return give(0) + give(COST)  # A loser is the first to launch what all of them need.

        return launcher(), give(2)  # And the program needs what a loser has launched.

    assert program() == (1, 2) and (compiled(cache_dir), bundled()) == (4, 3)
    with elsewhere():
        assert program() == (1, 2) and compiled("empty") == 0


def test_a_runner_up_comes_along_once_a_call_has_needed_it():
    def make():
        return make_cost(when=lambda meta: meta["COST"] > meta["n"])

    assert (kernel := make())(0) == 1 and bundled() == 1
    assert kernel(1) == 2 and bundled() == 2
    with elsewhere():
        assert [(kernel := make())(1), kernel(0)] == [2, 1] and compiled("empty") == 0
        assert "another config" in kernel.explain(2).not_bundled and kernel(2) == 3


def test_code_from_a_script_that_cannot_be_imported_is_loaded():
    source = "import nbtune, numba\nresult = nbtune.specialize(numba.njit(lambda: 7))()"
    exec(source, {"__name__": "a script in a worker"})
    assert bundled() == 1
    gc.collect()  # Numba looks for the module only once it has forgotten the function.
    with elsewhere():
        exec(source, scope := {"__name__": "__main__"})
    assert scope["result"] == 7 and compiled("empty") == 0


def test_folded_and_pinned_kernels_come_along():
    def program():
        times = autotune(fold=["n"], do_bench=lambda call: 1)(njit(lambda n: 2 * n))
        results = times(3), make_cost().with_config({"COST": 7})(0)
        assert times.explain(4).reason.endswith("n, which is compiled in, is 4, not 3")
        return results

    assert program() == (6, 7) and bundled() == 2
    with elsewhere():
        assert program() == (6, 7) and compiled("empty") == 0


def test_a_former_winner_is_left_out():
    def make(costs):
        options = {"do_bench": by_return_value, "check": False}
        return autotune(space(COST=costs), **options)(njit(lambda COST: COST))

    assert (make([2])(), make([2, 1])(), bundled()) == (2, 1, 1)


def test_code_of_another_source_is_never_run(cost_bundle):
    with elsewhere(), pytest.raises(TuningError, match="changed source"):
        make_cost(offset=10)(0)
    with elsewhere(mode="cached"):
        assert (kernel := make_cost(offset=10))(0) == 13
        assert "not from the bundle: its code is for another source" in str(kernel.explain(0))


def test_code_of_another_numba_is_compiled_again_and_explained(cost_bundle, monkeypatch):
    with elsewhere():
        assert doctor.check_bundle(None).status == "ok"
        reason = f"built with Numba {numba.__version__}, now 9.9"
        monkeypatch.setattr(numba, "__version__", "9.9")
        with pytest.warns(nbtune.TuningWarning, match="now 9.9"):
            assert (kernel := make_cost())(0) == 1
        assert compiled("empty") == 1 and kernel.explain(0).not_bundled == reason
        assert (finding := doctor.check_bundle(None)).status == "note" and reason in finding.detail

        assert bundled("both", "--merge", "b") == 2  # As the finding advises.
    with settings(bundle="both"):
        assert doctor.check_bundle(None).status == "ok"


def test_doctor_names_an_edited_file_and_foreign_winners(cache_dir, monkeypatch):
    source = "import nbtune, numba\none = nbtune.specialize(numba.njit(lambda: 1))\none()\n"
    Path("app.py").write_text(source)
    exec(compile(source, "app.py", "exec"), {"__name__": "app"})
    Store(cache_dir).put(make_record())
    assert "saxpy will be compiled at each start: its code is not in" in command("bundle", "b").err
    monkeypatch.setenv("NBTUNE_BUNDLE", "b")
    assert "winners are for Test GPU" in (detail := doctor.check_bundle(None).detail)
    Path("app.py").write_text(source.replace("1", "2"))
    assert doctor.check_bundle(None).detail == (
        f"{detail}; the source in app.py is not what was compiled"
    )


def test_code_that_cannot_be_stored_is_warned_of():
    make = autotune(space(A=[1]), name="opaque")
    make(njit(lambda values, A: values.start))(slice(2))
    assert "opaque will be compiled at each start: the type of values" in command("bundle", "b").err


def test_patterns_merging_and_an_empty_cache(cache_dir, cost_bundle):
    before = cost_bundle.read_bytes()
    assert "nothing to bundle" in command("bundle", "b").err and cost_bundle.read_bytes() == before
    assert bundled("again", "--merge", "b") == 1 and Path("again").read_bytes() == before
    Store(cache_dir).put(make_record(), make_record(device="Other GPU"), make_record("scale"))
    assert "no winner matches 'x*'" in command("bundle", "c", "x*").err
    assert "1 for Other GPU" in command("bundle", "c", "sax*", "--merge", "b").out
    assert [record.address.kernel for record in bundle.read_records(Path("c"))] == ["saxpy"] * 2
    assert "Bundled 4 winners and 1 compiled kernel" in command("bundle", "b", "--merge", "b").out


def rezipped(change):
    def damage(content):
        Path("draft").write_bytes(content)
        with zipfile.ZipFile("draft") as old, zipfile.ZipFile("changed", "w") as new:
            for name in old.namelist():
                if (member := change(name, old.read(name))) is not None:
                    new.writestr(name, member)
        return Path("changed").read_bytes()

    return damage


DAMAGE = {
    "it is empty": lambda content: b"",
    "its end is missing": lambda content: content[:-100],
    "damaged.*copy it again": lambda c: c[: len(c) // 2] + b"?" * 8 + c[len(c) // 2 + 8 :],
    "damaged.*code/": rezipped(lambda name, member: None if "code/" in name else member),
    "damaged.*lacks 'kernel'": rezipped(lambda name, m: m.replace(b'"kernel"', b'"other"')),
    "version 2.*upgrade": rezipped(lambda name, m: m.replace(b'"version": 1', b'"version": 2')),
    "git lfs pull": lambda content: b"version https://git-lfs.github.com/spec/v1\n",
    "NBTUNE_RESULTS": lambda content: b'{"format": "nbtune results"}',
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_bundle_is_a_clear_error(cost_bundle, message):
    cost_bundle.write_bytes(DAMAGE[message](cost_bundle.read_bytes()))
    with elsewhere():
        for kernel in (make_cost(), specialize(njit(lambda n: n))):
            with pytest.raises(ValueError, match=message) as caught:
                kernel(0)
            assert str(cost_bundle.absolute()) in str(caught.value)
        assert doctor.check_bundle(None).status == "fail"
    assert command("bundle", "c", "--merge", "b").code == 1


def test_no_changed_byte_gives_other_content(cost_bundle):
    def content(found):
        return found.records, found.uses, found.code(found.uses[0].digest)

    good, expected, refused = cost_bundle.read_bytes(), content(bundle.Bundle(cost_bundle)), 0
    for place in (places := [*range(0, len(good), 97), *range(len(good) - 300, len(good))]):
        cost_bundle.write_bytes(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
        try:
            assert content(bundle.Bundle(cost_bundle)) == expected
        except ValueError:
            refused += 1
    assert refused > len(places) / 2


def test_a_missing_bundle_is_an_error():
    with settings(bundle="absent"), pytest.raises(FileNotFoundError, match="NBTUNE_BUNDLE"):
        make_cost()(0)


def test_a_copy_of_a_cache_serves_only_the_same_installation(_cost_bundle, monkeypatch):
    copy = shutil.copytree(_cost_bundle.parent, Path("image"))
    first, second, _ = (copy / "nbtune-code").glob("*.bin")
    second.chmod(0o666)
    assert code.cached(copy, first.stem) and not code.cached(copy, second.stem)
    (installed := Path("installed.py")).touch()
    monkeypatch.setattr(nbtune._version, "__file__", str(installed))
    assert not code.cached(copy, first.stem) and code.cached(_cost_bundle.parent, first.stem)


@pytest.fixture
def public_folder():
    """One that another user can enter, as pytest's own is not."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def test_another_user_runs_from_a_bundle_and_from_an_images_cache(_cost_bundle, public_folder):
    image = Path(shutil.copytree(_cost_bundle.parent, public_folder / "image"))
    image.chmod(0o755)
    with settings(cache_dir=image):
        make_cost()(0)  # This imports all, since that user may be unable to read Python's files.
    for place in ({"cache_dir": image}, {"cache_dir": image / "absent", "bundle": image / "b"}):
        kernel = make_cost()
        with (
            install_recorder("numba:compile") as events,
            settings(**place),
            no_warnings(),
            ordinary_user(),
        ):
            assert kernel(0) == 1
        assert not events.buffer


def another_user():
    """Arguments of `Popen` for nobody, if this process may do that and nobody can run Python."""
    nobody = {"user": 65534, "group": 65534, "extra_groups": []}
    try:
        subprocess.run([sys.executable, "-c", ""], check=True, capture_output=True, **nobody)
    except (OSError, subprocess.CalledProcessError):
        return {}
    return nobody


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_whole_way_compiles_nothing_elsewhere(public_folder, cache_dir, device, monkeypatch):
    monkeypatch.setenv("NBTUNE_DEVICE", device)
    source = Path(shipped_program.__file__).read_text()
    Path("program.py").write_text(source)
    run("""
        from nbtune._cli import main
        assert not main("record -o calls.json program.py library".split())
        assert not main("tune calls.json --max-trials-per-task=2 --strategy=exhaustive".split())
    """)
    assert 0 < bundled(public_folder / "b") < compiled(cache_dir)

    (home := public_folder / "home").mkdir(0o555)
    for package in ("nbtune", "kernels"):
        shutil.copytree(ROOT / package, public_folder / package)
    env = standin.environment(gpu=device == "cuda") | {"HOME": str(home), "NBTUNE_MODE": "strict"}
    env = {name: v for name, v in env.items() if name not in ("NBTUNE_CACHE_DIR", "XDG_CACHE_HOME")}
    user = another_user() if device == "cpu" else {}  # The stand-in's own files are private.
    place = {"folder": public_folder, "cwd": public_folder, **user}
    out, err = run(source, "library", env=env | {"NBTUNE_BUNDLE": "b"}, **place)
    assert json.loads(out) == [] and "nbtune" not in err and not any(home.iterdir())


@pytest.mark.sweep
@pytest.mark.standin
def test_one_bundle_serves_two_gpus_and_says_why_not_a_third(cache_dir):
    source = """
        import sys, numpy as np, nbtune
        from numba import cuda
        from nbtune._cli import doctor
        from tests.nbtune.helpers import make_saxpy, saxpy_grid
        from tests.nbtune.shipped_program import count_compilations

        compiled = count_compilations()
        saxpy = make_saxpy([dict(ITEMS=1, block=32)], grid=saxpy_grid)
        for gpu in cuda.gpus:
            with gpu, nbtune.settings(cache_dir=f"{sys.argv[1]}{gpu.id}"):
                saxpy(1.0, x := cuda.to_device(np.ones(9)), x, 9)
                print(x[0], bool(compiled), saxpy.explain(1.0, x, x, 9).not_bundled)
        print(doctor.check_bundle(doctor.find_driver()))
    """
    run(source, "tuned", env=standin.environment(devices="H100,T4"))
    assert bundled("b", "--cache-dir=tuned0") == 1
    assert bundled("b", "--cache-dir=tuned1", "--merge=b") == 2
    env = standin.environment(devices="T4,H100,L4") | {"NBTUNE_BUNDLE": "b"}
    *lines, finding = run(source, "new", env=env | {"NBTUNE_MODE": "cached"})[0].splitlines()
    assert lines[:2] == ["2.0 False None"] * 2 and lines[2].startswith("2.0 True the GPU's")
    assert "now sm_89" in lines[2] and "now sm_89" in finding


@pytest.mark.sweep
def test_code_for_another_processor_is_compiled_again(cost_bundle):
    source = """
        from nbtune._cli import doctor
        from tests.nbtune.test_bundles import make_cost
        kernel = make_cost()
        print(kernel(0), kernel.explain(0).not_bundled, doctor.check_bundle(None), sep="\\n")
    """
    env = standin.environment() | {"NBTUNE_BUNDLE": "b", "NBTUNE_MODE": "strict"}
    result, *reasons = run(source, env=env | {"NUMBA_CPU_NAME": "generic"})[0].splitlines()
    assert result == "1" and [", now generic with features" in r for r in reasons] == [True] * 2
