"""The depthwise layers that are measured, their data, and the tilings that can run them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from nbtune.kernels.conv import ConvOptions, bind
from nbtune.kernels.conv._reference import depthwise
from nbtune.kernels.conv._spec import Meta

from benchmarks._choices import BoundCall
from nbtune import Config


class Layer(NamedTuple):
    """A convolution with "same" padding, which its network runs `calls` times."""

    channels: int
    size: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    calls: int = 1
    batch: int = 4
    width: int = 0  # of the image and of the filter, where they are not square
    kernel_width: int = 0

    def __str__(self) -> str:
        options = f" s{self.stride}" * (self.stride > 1) + f" d{self.dilation}" * (
            self.dilation > 1
        )
        return "{}x{}x{}x{} k{}x{}{}".format(*self.shape("NCHW"), *self.filter, options)

    @property
    def filter(self) -> tuple[int, int]:
        return self.kernel, self.kernel_width or self.kernel

    @property
    def padding(self) -> tuple[int, int]:
        rows, columns = (self.dilation * (size - 1) // 2 for size in self.filter)
        return rows, columns

    @property
    def options(self) -> dict[str, Any]:
        """For `kernels.depthwise`, and for PyTorch."""
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    def shape(self, layout: str) -> tuple[int, ...]:
        sizes = self.batch, self.channels, self.size, self.width or self.size
        return tuple(sizes["NCHW".index(axis)] for axis in layout)

    def operands(self, layout: str, dtype: str = "float32") -> tuple[np.ndarray, np.ndarray]:
        """Random images and weights."""
        generator = np.random.default_rng(0)
        x = np.resize(generator.standard_normal(1_000_003).astype(dtype), self.shape(layout))
        w = generator.standard_normal((self.channels, 1, *self.filter)).astype(dtype)
        return x, w if layout == "NCHW" else w[:, 0].transpose(1, 2, 0).copy()

    def bound(self, x: Any, w: Any, layout: str, out: Any = None) -> BoundCall:
        """The convolution of these arrays, where they are."""
        return BoundCall(bind, ConvOptions(layout=layout, **self.options), [x, w, None], [out])

    def checker(self, x: np.ndarray, w: np.ndarray, layout: str) -> Callable[[np.ndarray], bool]:
        """Tests a result: for NaN everywhere, and against float64 in channels from every part."""
        some = np.unique(np.linspace(0, self.channels - 1, 5).astype(int))

        def planes(images: np.ndarray) -> np.ndarray:
            return images.transpose([layout.index(axis) for axis in "NCHW"])[:, some].astype(float)

        filters = (w[:, 0] if layout == "NCHW" else w.transpose(2, 0, 1))[some]
        expected = depthwise(planes(x), filters, **self.options)
        tolerance = 16 * np.finfo(x.dtype).eps * abs(expected).max()
        return lambda y: not np.isnan(y.max()) and abs(planes(y) - expected).max() <= tolerance


# The layers of the depthwise benchmark of cubek (github.com/tracel-ai/cubek), with its call counts.
CATALOGUE = (
    Layer(1632, 48, 5, 1, 2, 7),
    Layer(672, 48, 3, 1, 1, 5),
    Layer(960, 48, 5, 1, 1, 5),
    Layer(192, 192, 3, 1, 1, 3),
    Layer(336, 96, 5, 1, 1, 3),
    Layer(2688, 48, 3, 1, 2, 1),
    Layer(1632, 48, 3, 1, 2, 1),
    Layer(960, 48, 5, 1, 2, 1),
    Layer(672, 48, 5, 1, 1, 1),
    Layer(336, 96, 3, 2, 1, 1),
    Layer(192, 192, 5, 2, 1, 1),
    Layer(144, 384, 3, 2, 1, 1),
    Layer(48, 384, 3, 1, 1, 1),
    Layer(24, 384, 3, 1, 1, 1),
)
# MobileNetV2 and ConvNeXt-T, on images of 224 x 224.
_MOBILENET = (
    Layer(32, 112, 3),
    Layer(96, 112, 3, stride=2),
    Layer(144, 56, 3),
    Layer(144, 56, 3, stride=2),
    Layer(192, 28, 3, calls=2),
    Layer(192, 28, 3, stride=2),
    Layer(384, 14, 3, calls=4),
    Layer(576, 14, 3, calls=2),
    Layer(576, 14, 3, stride=2),
    Layer(960, 7, 3, calls=3),
)
_CONVNEXT = tuple(Layer(96 << n, 56 >> n, 7, calls=calls) for n, calls in enumerate((3, 3, 9, 3)))
SUITES = {
    "catalogue": CATALOGUE,
    **{
        f"{name}-{batch}": tuple(layer._replace(batch=batch) for layer in layers)
        for name, layers in (("mobilenet", _MOBILENET), ("convnext", _CONVNEXT))
        for batch in (1, 32)
    },
}


class Tiling(NamedTuple):
    """One config of one strategy, for one call."""

    name: str
    obstacle: str | None
    rank: int | None  # its place among its strategy's configs that race; None if it is pruned
    launch: Any


def name_of(strategy: str, config: Any) -> str:
    return " ".join([strategy, *(f"{name}={value}" for name, value in config.kwargs.items())])


class TilingRules(NamedTuple):
    """A kernel's configs, why one cannot run a call, and which of the others race."""

    name: str
    configs: list[Config]
    obstacle: Callable[[Meta], str | None] = lambda meta: None
    prune: Callable[[list[Config], Meta], list[Config]] = lambda configs, meta: configs

    def contenders(self, meta: Meta) -> list[Config]:
        """The configs that race for a call's arguments, most promising first."""
        legal = [config for config in self.configs if not self.obstacle({**meta, **config})]
        return self.prune(legal, meta) if legal else []


def strategies(cuda: bool) -> list[TilingRules]:
    """The rules of each of a back end's kernels."""
    if not cuda:
        from nbtune.kernels.conv import _cpu_channels as channels
        from nbtune.kernels.conv import _cpu_rows as rows
        from nbtune.kernels.conv import _cpu_tiles as tiles

        return [
            TilingRules(
                "channel_vectors", channels.CONFIGS, channels.obstacle, channels.contenders
            ),
            TilingRules("row_vectors", rows.CONFIGS, rows.obstacle, rows.prune),
            TilingRules("window_tiles", tiles.CONFIGS, tiles.obstacle),
        ]
    from nbtune.kernels.conv import _cuda_registers as registers
    from nbtune.kernels.conv import _cuda_shared as shared

    def rules(name: str, configs: list[Config], cover: Any, prune: Any) -> TilingRules:
        return TilingRules(name, configs, lambda meta: cover(meta).obstacle, prune)

    return [
        rules(
            "channel_tiles", registers.CHANNEL_CONFIGS, registers.cover_channels, registers.prune
        ),
        rules("row_tiles", registers.ROW_CONFIGS, registers.cover_rows, registers.prune),
        rules("shared_tiles", shared.CONFIGS, shared.cover, shared.prune),
        TilingRules("one_output", registers.PLAIN_CONFIGS),
    ]


def tilings(call: BoundCall, batch: int | None = None) -> Iterator[Tiling]:
    """Every tiling of a call's back end, ranked for its batch size or for `batch`."""
    meta, launches = (
        call.arguments,
        {name_of(c.candidate, c.config): c.launch for c in call.choices()},
    )
    ranked = {**meta, "sizes": meta["sizes"]._replace(batch=batch)} if batch else meta
    for strategy in strategies(call.device is not None):
        racing = strategy.contenders(ranked)
        for config in strategy.configs:
            name = name_of(strategy.name, config)
            rank = racing.index(config) if config in racing else None
            yield Tiling(name, strategy.obstacle({**meta, **config}), rank, launches.get(name))
