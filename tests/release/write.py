"""Has release 0.1.0 write what is in `stored/`: `python -m tests.release.write`, in a clone.

Run it with each supported Python.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from tests.release import interface, machine

RELEASE = "187e06b"
ROOT = Path(__file__).parents[2]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        (installed := Path(scratch, "site-packages")).mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "nbtune", "kernels"], input=archive, cwd=installed, check=True)
        env = machine.environment() | {"NBTUNE_CACHE_DIR": str(Path(scratch, "cache"))}
        env["PYTHONPATH"] = os.pathsep.join([str(installed), env["PYTHONPATH"], str(ROOT)])
        command = [sys.executable, "-c", "from tests.release.write import write; write()"]
        subprocess.run(command, env=env, cwd=installed, check=True)


def write():
    machine.pretend()
    import nbtune
    from tests.release import program

    assert Path(nbtune.__file__).parents[1] == Path.cwd(), "this is not the release"
    (folder := machine.OF_THIS_PYTHON).mkdir(parents=True, exist_ok=True)
    _save("interface.json", {"names": interface.names(), "flags": interface.flags()})
    _save("plan.json", program.head.plan(*program.MATRICES).to_state())

    with warnings.catch_warnings(action="ignore"):
        program.call_own_kernels()
        cache = nbtune.current_settings().cache_dir
        shutil.copy(cache / "nbtune-results" / "cache.db", folder)
        subprocess.run(
            [sys.executable, "-m", "nbtune", "export", folder / "export.json"], check=True
        )
        with nbtune.record() as workload:
            program.call_own_kernels()
            program.call_the_library()
    workload.save(folder / "workload.json")


def _save(name, data):
    """One line for each entry of the two outer levels."""

    def spelled(value, depth):
        if not isinstance(value, dict) or depth == 2:
            return json.dumps(value)
        lines = (f"{json.dumps(key)}: {spelled(each, depth + 1)}" for key, each in value.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    (machine.STORED / name).write_text(spelled(data, 0) + "\n")


if __name__ == "__main__":
    main()
