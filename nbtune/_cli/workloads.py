"""`record` and `tune`: the commands that run the user's code."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import traceback
from argparse import Namespace
from typing import TYPE_CHECKING

import nbtune

from .._store import files
from .output import Mistake, complain, count, print_json

if TYPE_CHECKING:
    from distributed import Client

_TUNE_OPTIONS = ["max_trials_global", "max_trials_per_task", "num_trials_per_iter", "max_seconds"]
_TUNE_OPTIONS += ["trial_timeout", "scheduler", "strategy", "seed"]


def record(args: Namespace) -> int:
    script, *arguments = args.script[1:] if args.script[0] == "--" else args.script
    if not os.path.isfile(script):
        raise Mistake(f"there is no file {script}; give the script itself, without `python`")
    output = args.output.absolute()  # The script may change folder.
    files.check_writable(output)
    if output.exists() and output.samefile(script):
        raise Mistake(f"-o {args.output} would overwrite the script")
    with nbtune.record() as workload:
        status = _run_script(os.path.abspath(script), arguments)
    if status:
        complain(f"error: {script} failed, so {args.output} was not written")
        return status
    workload.save(output)
    calls = count(sum(task.weight for task in workload.tasks), "call")
    # Standard output is the script's.
    complain(f"recorded {calls} of {count(len(workload), 'task')} in {args.output}")
    if not len(workload):
        complain(f"warning: {script} called no tuned kernel in its own process")
    return 0


def _run_script(path: str, arguments: list[str]) -> int:
    """Run a script as `python` would, and return its exit code."""
    before = sys.argv, sys.path[:]
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BrokenPipeError:
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        sys.argv, sys.path[:] = before
    return 0


def tune(args: Namespace) -> int:
    options = {name: value for name in _TUNE_OPTIONS if (value := getattr(args, name)) is not None}
    with contextlib.redirect_stdout(sys.stderr):  # What the kernels' modules print is not ours.
        workload = nbtune.Workload.load(args.file)
        with contextlib.nullcontext() if args.dask is None else _connect(args.dask) as client:
            report = nbtune.tune(workload, client=client, **options)
    if args.json:
        print_json(report.to_json())
    else:
        print(report)
    return int(any(task.status == "failed" for task in report.tasks))


def _connect(address: str) -> Client:
    try:
        from distributed import Client
    except ImportError:
        raise Mistake('--dask needs Dask; install it with: pip install "nbtune[dask]"') from None
    try:
        return Client(address)
    except (OSError, ValueError, RuntimeError) as error:
        raise Mistake(f"no Dask scheduler answers at {address!r} ({error})") from None
