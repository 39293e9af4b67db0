"""Every private part of Numba that nbtune reaches.

Nothing here has a default, so a release of Numba that renames a part fails loudly. Numba is
imported only inside functions, which keeps `import nbtune` quick.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher


def compiles_on_demand(dispatcher: Dispatcher) -> bool:
    """False if the user declared the signatures, so that no other is compiled."""
    return dispatcher._can_compile
