"""The names through which a function can read values other than its arguments."""

from __future__ import annotations

from types import CodeType


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that `code` or a function inside it mentions, in sorted order."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return sorted(set(code.co_names).union(*inner))
