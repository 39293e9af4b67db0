"""The race: compile, run on copies, check, time."""
