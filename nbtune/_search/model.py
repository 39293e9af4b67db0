"""The strategy that learns a cost model from its measurements."""

from .strategy import Random


class Model(Random):
    """Tries next the config that the model expects to gain most."""
