"""The configs that nbtune adds: blocks for a bare `@autotune`, and the folded form of each."""

from __future__ import annotations

from collections.abc import Sequence

from ._config import Config, Space
from ._premises import FOLDED

# By the number of dimensions given to `forall`. The first is also the default. Some are long in the
# last dimension, for kernels that index rows by the first; a device refuses those that it must.
BLOCKS: dict[int, tuple[int | tuple[int, ...], ...]] = {
    1: (256, 64, 128, 512, 1024),
    2: ((32, 8), (16, 16), (128, 1), (64, 8), (8, 32), (2, 128)),
    3: ((32, 4, 2), (8, 8, 4), (64, 2, 1), (16, 4, 8), (2, 4, 32)),
}


def block_configs() -> list[Config]:
    """One config that leaves the block to the caller, and those for `forall`."""
    return [Config(), *(Config(block=block) for blocks in BLOCKS.values() for block in blocks)]


def rank_of(config: Config) -> int:
    """The number of dimensions that one of `block_configs` is for, or 0."""
    block = config.get("block", ())
    return len(block) if isinstance(block, tuple) else 1


def with_forms(configs: Sequence[Config], forms: Sequence[bool]) -> Sequence[Config]:
    """Each config in each of the forms, plain or folded, unless it names its own."""
    if isinstance(configs, Space):
        return configs if FOLDED in configs.axes else configs.with_axis(FOLDED, forms)
    return [
        Config({**config, FOLDED: form})
        for config in configs
        for form in ([config[FOLDED]] if FOLDED in config else forms)
    ]
