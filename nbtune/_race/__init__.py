"""The race: compile the configs, run them on copies, check their outputs, and time them."""

from .race import Proposals, is_finished, run_race
from .trials import DeviceFault, TrialBatch, run_batch

__all__ = ["DeviceFault", "Proposals", "TrialBatch", "is_finished", "run_batch", "run_race"]
