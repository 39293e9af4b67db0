import importlib.metadata
import json
import subprocess
import sys

import pytest

from nbtune import _driver
from nbtune._cli import doctor
from nbtune._driver import Driver
from nbtune._store.store import Store
from tests import standin

from .stored import full_disk, make_record, snapshot, sql
from .stored import nbtune_command as run

H100, V100 = ("H100", (9, 0)), ("V100", (7, 0))
TORCH_12, TORCH_13 = {"torch": "2.10.0+cu128"}, {"torch": "2.11.0+cu130"}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return Store(tmp_path / "cache")


@pytest.fixture
def installed(monkeypatch):
    """Call it with versions by name: then those distributions seem installed, and no others."""

    def install(versions):
        def version(name):
            if name not in versions:
                raise importlib.metadata.PackageNotFoundError(name)
            return versions[name]

        def requires(name):
            cuda = version(name).partition("+cu")[2][:2]
            return ["sympy", *([f"nvidia-cudnn-cu{cuda}==9.1"] if cuda else [])]

        monkeypatch.setattr(importlib.metadata, "version", version)
        monkeypatch.setattr(importlib.metadata, "requires", requires)

    return install


@pytest.fixture
def no_probe(monkeypatch):
    monkeypatch.setattr(doctor, "check_kernel", lambda *_: doctor.Finding("ok", "skipped"))


@pytest.mark.parametrize("gpu", [True, False])
def test_a_sound_installation_passes_and_tunes_a_kernel(tmp_path, gpu):
    environment = standin.environment(gpu=gpu) | {"NBTUNE_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-m", "nbtune", "doctor", "--json"],
        env=environment | {"NBTUNE_MODE": "strict"},
        cwd=tmp_path,
        capture_output=True,
    )
    found = {item["check"]: item for item in json.loads(done.stdout)}
    assert done.returncode == 0, found
    assert ("sm_" in found["driver"]["detail"]) is gpu
    assert found["test kernel"]["detail"].startswith(f"tuned on the {'GPU' if gpu else 'CPU'}")
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize(
    ("driver", "status", "advice"),
    [
        (None, "note", "LD_LIBRARY_PATH"),
        (Driver((13, 0), [], "CUDA_ERROR_NO_DEVICE"), "note", "CUDA_VISIBLE_DEVICES"),
        (Driver((13, 0), [], "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"), "fail", "reboot"),
        (Driver((11, 8), [H100]), "fail", "525"),
        (Driver((12, 4), [H100, H100]), "ok", "CUDA 12.4; 2 x H100 (sm_90)"),
    ],
)
def test_driver(monkeypatch, driver, status, advice):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(doctor.shutil, "which", lambda name: name)
    finding = doctor.check_driver(driver)
    assert finding.status == status and advice in (finding.fix or finding.detail)


@pytest.mark.parametrize(
    ("driver", "extra"),
    [
        (None, None),
        (Driver((13, 0), [], "CUDA_ERROR_NO_DEVICE"), None),
        (Driver((12, 8), [H100]), "cu12"),
        (Driver((13, 0), [H100, V100]), "cu12"),
        (Driver((14, 1), [H100]), "cu13"),
    ],
)
def test_cuda_extra(monkeypatch, installed, driver, extra):
    monkeypatch.setattr(_driver, "find_driver", lambda: driver)
    installed({"torch": "2.13.0+cpu"})
    assert _driver.cuda_extra() == extra
    installed(TORCH_12)
    assert _driver.cuda_extra() == (extra and "cu12")


CU12 = {"numba-cuda": "0.30.4", "nvidia-cuda-nvcc-cu12": "12.9"}
CU13 = {"numba-cuda": "0.30.4", "nvidia-nvvm": "13.0"}


@pytest.mark.parametrize(
    ("version", "gpu", "packages", "extra"),
    [
        (13, H100, {}, "cu13"),
        (12, H100, {}, "cu12"),
        (13, H100, TORCH_12, "cu12"),
        (13, H100, {"numba-cuda": "0.9.0"}, "cu13"),
        (12, H100, CU13, "cu12"),
        (13, V100, CU13, "cu12"),
        (13, H100, CU12, None),
        (13, H100, CU13, None),
    ],
)
def test_numba_cuda_must_fit_the_driver_and_the_gpu(installed, version, gpu, packages, extra):
    installed(packages)
    finding = doctor.check_numba_cuda(Driver((version, 0), [gpu]))
    assert finding.status == ("fail" if extra else "ok")
    assert not extra or f"nbtune[{extra}]" in finding.fix


SOUND_12 = CU12 | TORCH_12 | {"cuda-core": "1.2.2", "cuda-bindings": "12.9.4"}
SOUND_12 |= {"nvidia-cuda-nvcc-cu12": "12.8.93", "nvidia-nvjitlink-cu12": "12.8.93"}
SOUND_13 = CU13 | TORCH_13 | {"cuda-core": "1.2.2", "cuda-bindings": "13.0.3"}
SOUND_13 |= {"nvidia-nvjitlink": "13.0.88"}
OLDER_CORE = 'pip install "cuda-core>=1.2,<1.3"'


@pytest.mark.parametrize(
    ("packages", "fix"),
    [
        (SOUND_12, None),
        (SOUND_13, None),
        (SOUND_13 | {"cuda-core": "1.3.1", "cuda-bindings": "13.5.1"}, None),
        (SOUND_13 | {"nvidia-nvjitlink": "13.5.79"}, None),
        (SOUND_12 | {"cuda-core": "1.3.1"}, OLDER_CORE),
        (SOUND_13 | {"cuda-core": "1.3.1"}, OLDER_CORE),
        (SOUND_13 | {"nvidia-nvvm": "13.5.79"}, 'pip install "nvidia-nvvm==13.0.*"'),
        (
            SOUND_12 | {"nvidia-cuda-nvcc-cu12": "12.9.86", "cuda-core": "1.3.1"},
            f'{OLDER_CORE} "nvidia-cuda-nvcc-cu12==12.8.*"',
        ),
    ],
)
def test_each_mix_of_wheels_that_pytorch_causes_gets_its_cure(installed, packages, fix):
    installed(packages)
    assert doctor.check_numba_cuda(Driver((13, 0), [H100]))[::2] == ("fail" if fix else "ok", fix)
    assert doctor.check_numba_cuda(None)[::2] == ("note", fix)


def test_a_numba_that_does_not_import_fails_and_no_kernel_runs(monkeypatch, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs NumPy 2.4 or less')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    code, out, _ = run("doctor")
    assert code == 1 and "needs NumPy 2.4 or less" in out and "fix: pip" in out and "not run" in out


def test_hugging_faces_kernels_is_found(monkeypatch, tmp_path, no_probe):
    (info := tmp_path / "kernels-0.11.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kernels\nVersion: 0.11.0\n")
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    code, out, _ = run("doctor")
    assert code == 0 and "`kernels` 0.11.0" in out and "from nbtune import kernels" in out


def test_a_users_own_kernels_module_is_found_and_not_run(monkeypatch, tmp_path):
    (tmp_path / "kernels.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    finding = doctor.check_name_clash()
    assert finding.status == "note" and str(tmp_path / "kernels.py") in finding.detail


@pytest.mark.parametrize("variable", ["NBTUNE_MODE", "NBTUNE_RESULTS"])
def test_a_bad_variable_is_one_finding_among_the_others(monkeypatch, no_probe, variable):
    monkeypatch.setenv(variable, "nonsense")
    code, out, _ = run("doctor", "--json")
    [failed] = [item for item in json.loads(out) if item["status"] == "fail"]
    assert code == 1 and failed["check"] == "settings" and variable in failed["detail"]


def test_the_cache(store, monkeypatch):
    store.put(make_record())
    assert doctor.check_cache() == ("ok", f"{store.root}, with 1 result", None)
    assert len(list(store.records())) == 1
    with full_disk():
        full = doctor.check_cache()
        monkeypatch.setenv("NBTUNE_MODE", "cached")
        unneeded = doctor.check_cache()
    assert (full.status, unneeded.status) == ("fail", "note") and "NBTUNE_CACHE_DIR" in full.fix
    sql(store, "UPDATE Cache SET value = ?", '{"version": 9}')
    assert "upgrade" in doctor.check_cache().fix
    store.database.write_bytes(b"junk" * 1000)
    assert doctor.check_cache()[::2] == ("fail", "nbtune clear")


@pytest.mark.parametrize(
    ("source", "seconds", "said"),
    [
        ("raise OSError('no libnvvm')", 180, "OSError: no libnvvm"),
        ("e = OSError('too new'); e.add_note('while tuning'); raise e", 180, "OSError: too new"),
        ("import os; os.kill(os.getpid(), 9)", 180, "exit -9"),
        ("import time; time.sleep(60)", 0.1, "did not end"),
    ],
)
def test_a_kernel_that_fails_crashes_or_hangs_is_a_finding(
    monkeypatch, tmp_path, source, seconds, said
):
    (tmp_path / "numpy.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(doctor, "_PROBE_SECONDS", seconds)
    finding = doctor.check_kernel("GPU", Driver((12, 4), [H100]))
    assert finding.status == "fail" and said in finding.detail and "nbtune[cu12]" in finding.fix


def test_when_wheels_of_two_cudas_fail_pytorchs_is_kept(monkeypatch, tmp_path, installed):
    (tmp_path / "numpy.py").write_text("raise OSError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    installed(SOUND_13 | TORCH_12 | {"cuda-bindings": "12.9.4"})
    fix = doctor.check_kernel("GPU", Driver((13, 0), [H100])).fix
    assert fix == 'pip uninstall -y nvidia-nvvm && pip install "nbtune[cu12]"'
