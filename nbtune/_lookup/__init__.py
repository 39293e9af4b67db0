"""A key that memory does not know: what is stored for it, what the mode says, and why."""

from .choosing import check_block, first_valid, raced_plan, stored_plan
from .misses import why_missing, why_not_bundled
from .noting import only_plan
from .stored import record_for, records_of

__all__ = [
    "check_block",
    "first_valid",
    "only_plan",
    "raced_plan",
    "record_for",
    "records_of",
    "stored_plan",
    "why_missing",
    "why_not_bundled",
]
