"""Which nbtune this is, and when this process read it from disk."""

import time

__version__ = "0.1.0"
IMPORTED_AT = time.time()
