"""What each depthwise kernel brings to its back end's race."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtune import Config, Tuned, autotune

Meta = Mapping[str, Any]


@dataclass(frozen=True)
class Strategy:
    """A kernel and its tilings.

    `obstacle` says why a config cannot run a call, if it cannot. Of the others, `prune` keeps those
    that may win, since each takes about a second to compile.
    """

    kernel: Any
    configs: Sequence[Config]
    obstacle: Callable[[Meta], str | None]
    prune: Callable[[list[Config], Meta], list[Config]]
    launch: Mapping[str, Any] = field(default_factory=dict)  # more options of `autotune`

    @property
    def name(self) -> str:
        return self.kernel.py_func.__name__

    def contenders(self, meta: Meta) -> list[Config]:
        """The configs that race for a call's arguments, most promising first."""
        legal = [config for config in self.configs if not self.obstacle({**meta, **config})]
        return self.prune(legal, meta) if legal else []

    def autotuned(self) -> Tuned:
        obstacle = self.obstacle
        return autotune(
            list(self.configs),
            when=lambda meta: not obstacle(meta),
            prune_configs_by={"early_config_prune": self.prune},
            **self.launch,
        )(self.kernel)
