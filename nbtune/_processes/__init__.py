"""Other processes that work for this one, and how a call's arguments get there."""
