"""The exceptions and warnings that nbtune raises."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(__file__)


class TuningError(RuntimeError):
    """No config works for a call, or `strict` mode has no stored winner for it.

    A plain launcher may raise it to refuse a config: the race records the reason and goes on.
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


def warn(message: str, category: type[Warning] = TuningWarning) -> None:
    """Issue a warning that points at the nearest caller outside nbtune."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE + os.sep, "<nbtune")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
