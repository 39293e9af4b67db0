"""The options of `autotune` and `OperationSet`, checked when they are given."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ._config import Bucket, Config, KeyPart, Space, canonical
from ._premises import parsed
from ._source.naming import stored_form

Function = Callable[..., Any]

_FUNCTIONS = ("when", "pre_hook", "post_hook", "do_bench", "reference", "inputs", "flops", "nbytes")
_NAME_LISTS = ("outputs", "reset_to_zero", "restore_value")
_PRUNING = ("early_config_prune", "perf_model", "top_k")
_TRITON_ONLY = {
    "num_warps": "use block=, which counts threads",
    "num_stages": "make it a parameter of the kernel",
    "maxnreg": "use max_registers=",
    "pre_hook": "give pre_hook= to @autotune",
    "warmup": "a race sizes itself, and do_bench= replaces its timer",
    "rep": "a race sizes itself, and do_bench= replaces its timer",
    "cache_results": "results are always kept",
}


@dataclasses.dataclass(frozen=True)
class Options:
    """See `autotune`. None means not given."""

    configs: Sequence[Config] | None = None
    key: tuple[KeyPart, ...] | None = None
    grid: Any = None
    block: Any = None
    sharedmem: Any = None
    when: Function | None = None
    heuristics: Mapping[str, Function] | None = None
    prune_configs_by: Mapping[str, Any] | None = None
    outputs: tuple[str, ...] | None = None
    reset_to_zero: tuple[str, ...] | None = None
    restore_value: tuple[str, ...] | None = None
    pre_hook: Function | None = None
    post_hook: Function | None = None
    do_bench: Function | None = None
    reference: Function | None = None
    check: bool | None = None
    rtol: float | Function | None = None
    atol: float | Function | None = None
    inputs: Function | None = None
    flops: Function | None = None
    nbytes: Function | None = None
    strategy: Any = None
    max_trials: int | None = None
    fold: tuple[str, ...] | None = None
    is_bare: bool | None = None  # `autotune` got no configs. It is no option of the user's.

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        valid = [field.name for field in dataclasses.fields(cls) if field.name != "is_bare"]
        for name in given.keys() - valid:
            raise TypeError(f"there is no option {name!r}{advice(name, valid)}")
        return cls(**{k: _checked(k, value) for k, value in given.items() if value is not None})

    def over(self, fallback: Options) -> Options:
        """These options, with `fallback` for those that were not given."""
        return dataclasses.replace(
            fallback, **{k: v for k, v in vars(self).items() if v is not None}
        )

    def argument_names(self) -> Iterable[tuple[str, str]]:
        """Each argument that an option names, after the option's name."""
        for part in self.key or ():
            if not callable(part):
                yield "key", part.name if isinstance(part, Bucket) else part
        for option in _NAME_LISTS:
            yield from ((option, name) for name in getattr(self, option) or ())
        yield from (("fold", parsed(part)[0]) for part in self.fold or ())


def advice(name: str, valid: Collection[str]) -> str:
    """The end of a message about an unknown name."""
    if name in _TRITON_ONLY:
        return f"; that is Triton's: {_TRITON_ONLY[name]}"
    close = difflib.get_close_matches(name.lower(), lowered := {v.lower(): v for v in valid}, n=1)
    guess = f"; did you mean {lowered[close[0]]!r}?" if close else "."
    return f"{guess} The valid names are: {', '.join(valid) or '(none)'}"


def _checked(name: str, value: Any) -> Any:
    if name == "configs":
        return _configs(value)
    if name == "key":
        return _listed(name, value, lambda p: isinstance(p, str | Bucket) or callable(p))
    if name == "fold":
        parts = _listed(name, value, lambda item: isinstance(item, str) and bool(parsed(item)))
        return tuple(dict.fromkeys(part.replace(" ", "") for part in parts))
    if name in _NAME_LISTS:
        return _listed(name, value, lambda item: isinstance(item, str))
    if name in _FUNCTIONS and not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")
    if name == "heuristics":
        if not isinstance(value, Mapping) or not all(map(callable, value.values())):
            raise TypeError(f"heuristics must map names to functions of meta, not {value!r}")
        return dict(value)
    if name == "prune_configs_by":
        return _pruning(value)
    if name == "check" and not isinstance(value, bool):
        raise TypeError(f"check must be True or False, not {value!r}; a function is a reference=")
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if name in ("rtol", "atol") and not (callable(value) or (is_number and value >= 0)):
        raise ValueError(f"{name} must be a number of 0 or more, not {value!r}")
    if name == "max_trials":
        return positive_integer(name, value)
    return value


def positive_integer(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be an integer of 1 or more, not {value!r}")
    return int(value)


def _listed(name: str, value: Any, fits: Callable[[Any], bool]) -> tuple[Any, ...]:
    items = (value,) if fits(value) or not isinstance(value, Iterable) else tuple(value)
    for item in items:
        if not fits(item):
            others = ", bucket(name) or functions of meta" if name == "key" else ""
            raise TypeError(f"{name} must be a list of argument names{others}; it has {item!r}")
    return items


def _configs(value: Any) -> Sequence[Config]:
    if isinstance(value, Mapping | str) or not isinstance(value, Iterable):
        raise TypeError(
            f"configs must be a list of configs or a space(...), not {value!r}; "
            f"write @autotune(configs=[Config(...), ...], key=[...])"
        )
    configs = value if isinstance(value, Space) else tuple(map(Config, value))
    if not configs:
        cause = "`where` rejects every config" if isinstance(value, Space) else "the list is empty"
        raise ValueError(f"there are no configs ({cause}); give at least one")
    if not isinstance(configs, Space):
        seen = set()
        for config in configs:
            if (text := canonical(stored_form(config))) in seen:
                raise ValueError(f"configs has a duplicate: {config!r}; remove one")
            seen.add(text)
    return configs


def _pruning(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"prune_configs_by must be a dict with any of {_PRUNING}, not {value!r}")
    for name, item in value.items():
        if name not in _PRUNING:
            raise ValueError(f"prune_configs_by has {name!r}{advice(str(name), _PRUNING)}")
        if name != "top_k" and item is not None and not callable(item):
            raise TypeError(f"prune_configs_by[{name!r}] must be a function, not {item!r}")
    top_k = value.get("top_k")
    if top_k is not None and not (isinstance(top_k, float) and 0 < top_k <= 1):
        positive_integer("top_k, unless it is a share up to 1.0,", top_k)
    return dict(value)
