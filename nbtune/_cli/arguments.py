"""The commands, their options and their help."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .._tables import printable

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PATTERN = "a kernel's name, with *, ? and [] as in a shell"
_NAMESAKES = (
    "Kernels that one factory makes share a name and differ in checksum, so all but the one tuned "
    "last count as superseded"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="nbtune",
        description="Inspect, tidy and ship the results of tuning.",
        epilog="`nbtune COMMAND --help` tells more.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"nbtune {__version__}")
    _cache_dir(parser, default=None)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(name: str, handler: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        found = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        found.set_defaults(handler=handler)
        _cache_dir(found, default=argparse.SUPPRESS)
        return found

    for add in (_add_browsing, _add_tidying, _add_workloads, _add_shipping):
        add(command)
    _json(command("doctor", "doctor.doctor", "check the installation and say how to fix it"))
    args = parser.parse_args(argv)
    if args.command is None:
        parser.exit(2, parser.format_help())
    return args


_Command = Callable[..., argparse.ArgumentParser]


def _add_browsing(command: _Command) -> None:
    listing = command("list", "results.list_winners", "list the stored winners")
    _pattern(listing)
    show = command("show", "results.show", "show each race of a kernel, with its failures")
    show.add_argument("pattern", metavar="KERNEL", help=_PATTERN)
    report = command("report", "results.report", "write the races as one self-contained web page")
    _pattern(report)
    _output(report, default="report.html", help="where to write it (default: %(default)s)")
    for parser in (listing, show, report):
        text = "read this exported file or bundle, and not the cache"
        parser.add_argument("--from", dest="source", type=_path, metavar="FILE", help=text)
    for parser in (listing, show):
        _json(parser)
    command("path", "results.path", "print the cache folder")


def _add_tidying(command: _Command) -> None:
    clear = command(
        "clear",
        "results.clear",
        "remove stored results, and repair a damaged cache",
        "With no pattern, compiled code goes too. Only nbtune's own files are ever deleted.",
    )
    prune = command(
        "prune",
        "results.prune",
        "remove results that are old or superseded",
        "A checksum is superseded once its kernel has been tuned on the same device under another. "
        f"{_NAMESAKES}: look with --dry-run first, or prune by age.",
    )
    text = "remove what was tuned or compiled more than AGE ago: 12h, 30d, 8w"
    prune.add_argument("--older-than", type=_age, metavar="AGE", help=text)
    text = "remove superseded checksums (the default, unless --older-than is given)"
    prune.add_argument("--superseded", action="store_true", help=text)
    for parser in (clear, prune):
        _pattern(parser)
        text = "say what would go, and remove nothing"
        parser.add_argument("-n", "--dry-run", action="store_true", help=text)
        _json(parser)


def _add_workloads(command: _Command) -> None:
    record = command(
        "record",
        "workloads.record",
        "run a script untuned and save the tuned calls that it makes",
        "Everything after SCRIPT goes to the script.",
    )
    _output(record, required=True, help="where to save the workload")
    # One argument, because argparse drops a `--` that follows a positional one.
    text = "a Python file, and its arguments"
    record.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help=text)

    tune = command(
        "tune",
        "workloads.tune",
        "tune a recorded workload under one budget",
        "Interrupted, it resumes from the cache.",
    )
    tune.add_argument("file", type=_path, metavar="FILE", help="a workload from `nbtune record`")
    options: list[tuple[str, Callable[[str], object], str, str]] = [
        ("max-trials-global", _whole_number(1), "N", "the most trials in all"),
        ("max-trials-per-task", _whole_number(1), "N", "the most trials for one kernel and key"),
        ("num-trials-per-iter", _whole_number(1), "N", "the trials that a task gets at a time"),
        ("max-seconds", _seconds, "S", "stop after this long"),
        ("trial-timeout", _seconds, "S", "give up on a config that takes longer than this"),
        ("seed", _whole_number(0), "N", "the seed of the strategy"),
        ("dask", _text, "ADDRESS", "run the trials on the workers of this Dask scheduler"),
    ]
    for name, kind, metavar, text in options:
        tune.add_argument(f"--{name}", type=kind, metavar=metavar, help=text)
    text = "how the next task is chosen"
    tune.add_argument("--scheduler", choices=("gradient", "round_robin"), help=text)
    text = "how a task's next configs are chosen"
    tune.add_argument("--strategy", choices=("model", "random", "exhaustive"), help=text)
    _json(tune)


def _add_shipping(command: _Command) -> None:
    export = command(
        "export",
        "results.export",
        "write stored results to a file that can be committed",
        "Use the file with `nbtune import`, or name it in NBTUNE_RESULTS.",
    )
    export.add_argument("file", type=_path, metavar="FILE", help="the JSON file to write")
    _pattern(export)
    text = f"leave out superseded checksums. {_NAMESAKES}"
    export.add_argument("--skip-superseded", action="store_true", help=text)
    bundle = command(
        "bundle",
        "bundle.bundle",
        "write the winners and their compiled code to one file",
        "Name the file in NBTUNE_BUNDLE. It is machine code: trust it as you would a wheel.",
    )
    bundle.add_argument("file", type=_path, metavar="FILE", help="the bundle to write")
    _pattern(bundle)
    bundle.add_argument("--skip-superseded", action="store_true", help=text)
    text = "take in this bundle too, such as one for another device; may be repeated"
    bundle.add_argument(
        "--merge", type=_path, action="append", default=[], metavar="BUNDLE", help=text
    )
    merge = command(
        "import",
        "results.merge",
        "merge an exported file into the cache",
        "A result is skipped as stale if its kernel was tuned here later, on the same device, but "
        "only under other checksums. A newer result is never replaced by an older one.",
    )
    merge.add_argument("file", type=_path, metavar="FILE", help="a file from `nbtune export`")
    text = "import stale results too, as after going back to older source"
    merge.add_argument("--keep-stale", action="store_true", help=text)
    _json(merge)


def _cache_dir(parser: argparse.ArgumentParser, default: str | None) -> None:
    text = "use this cache folder, whatever NBTUNE_CACHE_DIR says"
    parser.add_argument("--cache-dir", type=_path, default=default, metavar="DIR", help=text)


def _pattern(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", metavar="PATTERN", help=f"only {_PATTERN}")


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _output(parser: argparse.ArgumentParser, **options: Any) -> None:
    parser.add_argument("-o", "--output", type=_path, metavar="FILE", **options)


def _text(text: str) -> str:
    if not text:  # An unset shell variable must not mean the current folder.
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _path(text: str) -> Path:
    return Path(os.path.expanduser(_text(text)))  # A shell leaves `--from=~/file` as it is.


def _age(text: str) -> float:
    if found := re.fullmatch(r"(\d+\.?\d*) ?(s|m|h|d|w|hours?|days?|weeks?)", text):
        return float(found[1]) * _SECONDS[found[2][0]]
    raise argparse.ArgumentTypeError(f"{text!r} needs a number and s, m, h, d or w, as in 30d")


def _whole_number(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if text.isdecimal() and int(text) >= least:
            return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")

    return whole_number


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
