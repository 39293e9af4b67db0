"""The `nbtune` command. Each command imports what it needs when it runs, so that all start fast."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import sqlite3
import sys
import warnings
from collections.abc import Sequence

from .._errors import TuningError
from .._settings import current_settings, settings
from .._store import database
from .._store.records import FormatError
from .arguments import parse
from .output import Mistake, complain

_FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141  # The last two as a shell reports those signals.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(parse(argv))
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        complain("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten_output()
        return _PIPE_CLOSED
    except (Mistake, FormatError, TuningError) as error:
        complain(f"error: {error}")
    except OSError as error:
        complain(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
        _drop_unwritten_output()
    return _FAILED


def _run(args: argparse.Namespace) -> int:
    module, name = args.handler.split(".")
    handler = getattr(importlib.import_module(f".{module}", __name__), name)
    with contextlib.ExitStack() as stack:
        try:
            if args.cache_dir is not None:
                stack.enter_context(settings(cache_dir=args.cache_dir))
            if args.command != "doctor":  # It has its own way to tell of a bad variable.
                current_settings()
        except ValueError as error:
            raise Mistake(error) from None
        if args.command != "record":  # A script's warnings keep their file and line.
            stack.enter_context(warnings.catch_warnings())
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        try:
            return handler(args) or 0
        except sqlite3.Error as error:
            fix = "set NBTUNE_CACHE_DIR to a writable folder on a disk with room"
            if database.is_damage(error):
                fix = "run `nbtune clear` to repair it"
            elif database.is_busy(error):
                fix = "try again when the process that holds it has finished"
            root = current_settings().cache_dir
            raise Mistake(f"cannot use the cache in {root} ({error}); {fix}") from None


def _drop_unwritten_output() -> None:
    """Keep Python from trying a dead stream again as it exits, which prints a traceback."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
