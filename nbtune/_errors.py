"""The exceptions and warnings that nbtune raises."""

import sys
import traceback
import warnings
from types import FrameType


class TuningError(RuntimeError):
    """No config works for a call, or `strict` mode has no stored winner for it.

    A plain launcher may raise it, before it changes anything, to refuse a config for one call.
    """


class Refused(TuningError):
    """The device cannot run one config. Nothing was launched."""


class Illegal(Refused):
    """`when` rules a config out for a call."""


class TuningWarning(UserWarning):
    """The base of nbtune's warnings."""


class CacheWarning(TuningWarning):
    """The cache cannot be read or written. The call's result is unaffected."""


class CheckWarning(TuningWarning):
    """Some configs gave a wrong output and were left out of the race."""


class KeyGrowthWarning(TuningWarning):
    """A kernel's key changes so often that the program keeps tuning."""


def is_declining(error: TuningError) -> bool:
    """Whether a launcher raised `error` itself, and so vouches that it has changed nothing."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return not _is_ours(frame)


def _is_ours(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith("<nbtune")
    return is_generated or is_tuner(frame.f_globals.get("__name__") or "")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_tuner(module: str) -> bool:
    """Whether a module is part of the tuner. To the tuner, `nbtune.kernels` is a user's code."""
    package, _, rest = module.partition(".")
    return package == "nbtune" and rest.partition(".")[0] != "kernels"


def warn(message: str, category: type[Warning] = TuningWarning) -> None:
    """Issue a warning that points at the nearest caller outside nbtune."""
    frame, level = sys._getframe(), 1
    while frame.f_back and (_is_ours(frame) or _package(frame) == "nbtune"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
