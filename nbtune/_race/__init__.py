"""The race: compile the configs, run them on copies, check their outputs, and time them."""

from .proposals import Proposals
from .race import is_finished, race
from .trials import DeviceFault, TrialBatch, run_batch

__all__ = ["DeviceFault", "Proposals", "TrialBatch", "is_finished", "race", "run_batch"]
