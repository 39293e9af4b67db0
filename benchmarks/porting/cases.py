"""The arguments of each kernel, and how its author would launch it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class PortingCase(NamedTuple):
    name: str
    has_short_loop: bool
    arguments: tuple[Any, ...]
    points: tuple[int, ...]  # One CUDA thread for each.
    needs_its_block: bool = False  # Else the tuned kernel is launched with `forall`.

    @property
    def block(self) -> tuple[int, ...]:
        return (256,) if len(self.points) == 1 else (16, 16)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-count // size) for count, size in zip(self.points, self.block, strict=True))


def cases(side: int) -> list[PortingCase]:
    """Problems of about `side` squared elements."""
    random, n, square = np.random.default_rng(0), side * side, (side, side)
    edge, few = side + 4, max(n // 16, 64)

    def some(*shape: int) -> Any:
        return random.random(shape, np.float32)

    def out(*shape: int, dtype: Any = np.float32) -> Any:
        return np.zeros(shape, dtype)

    short = {
        "filter_2d": ((some(edge, edge), some(5, 5), out(*square)), square),
        "filter_1d": ((some(n + 8), some(9), out(n)), (n,)),
        "distances": ((some(side, 3), some(side, 3), out(*square)), square),
        "nearest_centre": ((some(n, 3), some(8, 3), out(n, dtype=np.int32)), (n,)),
        "n_body": ((some(4 * side, 3), some(4 * side), out(4 * side, 3)), (4 * side,)),
        "small_products": ((some(few, 4, 4), some(few, 4, 4), out(few, 4, 4)), (few,)),
        "transform": ((some(n, 3), some(3, 3), out(n, 3)), (n,)),
        "polynomial": ((some(n), some(8), out(n)), (n,)),
    }
    others = {
        "jacobi": ((some(*square), out(*square)), square),
        "saxpy": ((np.float32(2), some(n), some(n), out(n)), (n,)),
        "histogram": ((some(n), out(256, dtype=np.int32)), (n,)),
        "tiled_matmul": ((some(*square), some(*square), out(*square)), square),
        "monte_carlo": ((100, out(few)), (few,)),
        "mandelbrot": ((50, out(*square, dtype=np.int32)), square),
    }
    return [
        PortingCase(name, name in short, arguments, points, name == "tiled_matmul")
        for name, (arguments, points) in (short | others).items()
    ]
