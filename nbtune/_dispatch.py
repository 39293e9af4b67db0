"""The warm call: a function written for one kernel's signature, which builds a key and launches.

Looping over the arguments costs 3 us for a kernel of four; the same steps written out cost 0.8.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ._arrays import DeviceView, view_of
from ._backends.binding import under_way
from ._call import (
    NOWHERE,
    SCALAR_TYPES,
    Call,
    Geometry,
    adopt,
    device_array_types,
    numba_array_types,
)
from ._config import Bucket, bucketed, constant_key, key_value
from ._dynamo import hide_from_dynamo
from ._errors import Refused, TuningError, is_declining
from ._fallback import premises_in_key
from ._gpu import current_device, has_several_devices
from ._numba_cuda import type_code
from ._plans import Memory
from ._settings import TOKEN_SCOPE, TOKEN_SOURCE
from ._spec import KernelSpec

_P = inspect.Parameter

# Each name here begins with `nb_` and ends with `_`, to keep clear of the user's parameters.
_FUNCTION = """
def entry({parameters}):
    if {surplus}:
        nb_reject_(nb_more_, nb_named_)
    nb_converted_ = nb_nothing_
    nb_gpu_ = {needs_gpu}
    {describe}
    nb_key_ = {token}, nb_gpu_ and nb_device_(), {key}
    if {stream} is not None:
        nb_at_ = nb_tuple_(nb_geometry_, (nb_at_[0], nb_at_[1], {stream}, nb_at_[3], nb_at_[4]))
    nb_plan_ = nb_lookup_(nb_key_)
    if nb_plan_ is not None and not nb_binding_:
        {short_cut}
    return nb_launch_(nb_key_, nb_call_type_({{{arguments}}}, nb_converted_, nb_at_, nb_gpu_))
"""
_OF_FUNCTION = """
        if not nb_converted_ and (nb_direct_ := nb_plan_.direct) is not None:
            if (nb_allows_ := nb_plan_.allows) is not None:
                nb_meta_ = nb_plan_.meta.copy()
                {fill}
            if nb_allows_ is None or nb_allows_(nb_meta_):
                nb_memory_.last = nb_plan_.first
                try:
                    return nb_direct_({operands})
                except nb_error_ as nb_caught_:
                    if not nb_declining_(nb_caught_):
                        raise
"""
_OF_KERNEL = """
        if (nb_place_ := nb_plan_.place) is not None:
            nb_meta_ = nb_plan_.meta.copy()
            if nb_block_:
                nb_meta_["block"] = nb_at_[1]
            {fill}
            if (nb_allows_ := nb_plan_.allows) is None or nb_allows_(nb_meta_):
                try:
                    nb_start_ = nb_place_(nb_meta_, nb_converted_, nb_at_)
                except nb_refused_:
                    pass
                else:
                    nb_memory_.last = nb_plan_.first
                    return nb_start_()
"""
# The key is one flat tuple: a nested one for each array costs 0.1 us to build, hash and compare.
_DESCRIBE = """
    nb_kind{i}_ = nb_type_({name})
    if nb_kind{i}_ is nb_ndarray_:
        nb_kind{i}_ = {name}.dtype
        nb_form{i}_ = {name}.flags.num
        nb_rank{i}_ = {name}.ndim
        {of_array}
    elif {name} < nb_unsigned_ if nb_kind{i}_ is nb_int_ else nb_kind{i}_ in nb_scalars_:
        nb_form{i}_ = nb_rank{i}_ = None
        {of_scalar}
    elif nb_kind{i}_ in nb_numba_arrays_:
        nb_kind{i}_, nb_gpu_ = nb_type_code_({name}), True
        nb_form{i}_, nb_rank{i}_ = None, nb_several_() and nb_view_of_({name}).layout.device
        {of_array}
    elif nb_kind{i}_ in nb_on_gpus_ and nb_type_(nb_view_ := nb_view_of_({name})) is nb_view_type_:
        nb_converted_ = {{**nb_converted_, {name!r}: nb_view_}}
        nb_kind{i}_, nb_gpu_ = nb_view_.layout.type_key, True
        nb_form{i}_ = nb_rank{i}_ = None
        {of_view}
    else:
        nb_converted_ = nb_converted_ or {{}}
        nb_kind{i}_, nb_form{i}_ = nb_adopt_({name!r}, {name}, nb_converted_)
        nb_gpu_ |= nb_form{i}_
        nb_rank{i}_ = None
        {of_other}
"""


class _Buckets(dict[Any, Any]):
    """`bucketed` for one argument, remembered. `lru_cache` takes 0.15 us longer."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __missing__(self, value: Any) -> Any:
        if len(self) >= 4096:
            self.clear()
        self[value] = rounded = bucketed(value, self._name)
        return rounded


def _key_value(value: Any, label: str) -> Any:
    value = key_value(value)
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"the key's {label} is a {type(value).__name__}, which cannot be hashed; key on a "
            f"number, string, tuple or array, or on a function of meta that returns one"
        ) from None
    return value


def _reject(spec: KernelSpec, more: tuple[Any, ...], named: dict[str, Any]) -> None:
    given = f"an argument {next(iter(named))!r}" if named else f"{len(more)} too many arguments"
    message = f"{spec.name}({', '.join(spec.signature.parameters)}) got {given}"
    chosen = sorted(spec.model.tuned_names & {*spec.model.target.signature().parameters})
    if chosen and (more or named.keys() & spec.model.tuned_names):
        message += f"; leave out {', '.join(chosen)}, which the configs choose"
        message += f", or choose one with {spec.name}.with_config(...)"
    raise TypeError(message)


def entry_for(
    spec: KernelSpec, memory: Memory, launch: Callable[[Hashable, Call], Any]
) -> Callable[..., Any]:
    """The function that a call runs. Unless its plan has a short cut, it ends in `launch`."""
    signature, parts = spec.signature, spec.options.key or ()
    names = list(signature.parameters)
    keyed = {p.name if isinstance(p, Bucket) else p for p in parts if not callable(p)}
    arguments = "".join(f"{name!r}: {name}, " for name in names)
    scope: dict[str, Any] = {
        "launch": launch,
        "memory": memory,
        "lookup": memory.plans.get,
        "reject": functools.partial(_reject, spec),
        "binding": under_way,  # A binding must see each launch.
        "refused": Refused,
        "tuple": tuple.__new__,
        "nan": math.nan,
        "nothing": {},  # Never written to.
        **TOKEN_SCOPE,
        "device": current_device,
        "error": TuningError,
        "declining": is_declining,
        "type": type,
        "int": int,
        "unsigned": 2**63,  # Numba types integers from here on as such.
        "ndarray": np.ndarray,
        "scalars": SCALAR_TYPES,
        "numba_arrays": numba_array_types,
        "on_gpus": device_array_types,
        "type_code": type_code,
        "several": has_several_devices,
        "view_of": view_of,
        "view_type": DeviceView,
        "adopt": adopt,
        "value": _key_value,
        "constant": constant_key,
        "call_type": Call,
        "geometry": Geometry,
        "nowhere": NOWHERE,
        "parts": parts,
        "defaults": {name: p.default for name, p in signature.parameters.items()},
    }
    describe, key = [], []
    for i, name in enumerate(names):
        if name in spec.constexprs:
            key.append(f"nb_constant_({name})")
        if name in spec.typed or name in keyed:
            describe.append(_describe(i, name, name in keyed))
            key.append(f"nb_kind{i}_, nb_form{i}_, nb_rank{i}_")
    if any(map(callable, parts)):
        describe.append(f"\n    nb_meta_ = {{{arguments}}}")
    for index, part in enumerate(parts):
        if callable(part):
            key.append(f"nb_value_(nb_parts_[{index}](nb_meta_), 'function')")
        elif isinstance(part, Bucket):
            scope[f"buckets{index}"] = _Buckets(part.name)
            key.append(f"nb_buckets{index}_[nb_value{names.index(part.name)}_]")
        else:
            key.append(f"nb_value{names.index(part)}_")
    if spec.is_kernel:
        describe.append("\n    nb_block_ = nb_at_[1] is not None and nb_at_.fixed_block")
        key.append("nb_block_")
    if spec.chooses_block:
        key.append("nb_at_.rank")
    if spec.folds:
        scope["folded"] = premises_in_key(spec, memory)
        key.append(f"nb_folded_({{{arguments}}}, nb_converted_)")
    kinds = {p.kind for p in signature.parameters.values()}
    surplus = ["nb_more_"] * (_P.VAR_POSITIONAL not in kinds)
    surplus += ["nb_named_"] * (_P.VAR_KEYWORD not in kinds)
    adds_stream = "stream" not in names and _P.VAR_KEYWORD not in kinds
    source = _FUNCTION.format(
        parameters=", ".join(_parameters(signature, adds_stream)),
        surplus=" or ".join(surplus) or "False",
        needs_gpu=spec.needs_gpu,
        token=TOKEN_SOURCE,
        describe="".join(describe),
        key=", ".join(key),
        arguments=arguments,
        short_cut=(_OF_KERNEL * spec.is_kernel + _OF_FUNCTION).format(
            fill="; ".join(f"nb_meta_[{name!r}] = {name}" for name in names),
            operands=", ".join(name for name in names if name not in spec.constexprs),
        ),
        stream="stream" if adds_stream or spec.takes_stream else "nb_none_",
    )
    scope |= {"more": (), "named": {}, "none": None}
    namespace = {f"nb_{name}_": value for name, value in scope.items()}
    exec(compile(source, f"<nbtune: call of {spec.name}>", "exec"), namespace)
    entry = namespace["entry"]
    entry.__name__ = entry.__qualname__ = spec.name
    return hide_from_dynamo(entry)


def _describe(i: int, name: str, keyed: bool) -> str:
    value = f"nb_value{i}_ = " if keyed else "pass  # "
    return _DESCRIBE.format(
        i=i,
        name=name,
        of_array=f"{value}{name}.shape",
        of_view=f"{value}nb_view_.layout.shape",
        of_scalar=f"{value}{name} if {name} == {name} else nb_nan_",  # One NaN equals itself.
        of_other=f"{value}nb_value_(nb_converted_.get({name!r}, {name}), {name!r})",
    )


def _parameters(signature: inspect.Signature, adds_stream: bool) -> Iterator[str]:
    """The kernel's own parameters, with room for what a mistaken caller might add."""

    def of_kind(kind: Any) -> list[str]:
        return [
            p.name if p.default is _P.empty else f"{p.name}=nb_defaults_[{p.name!r}]"
            for p in signature.parameters.values()
            if p.kind == kind
        ]

    if only := of_kind(_P.POSITIONAL_ONLY):
        yield from (*only, "/")
    yield from of_kind(_P.POSITIONAL_OR_KEYWORD)
    yield "*" + (of_kind(_P.VAR_POSITIONAL) or ["nb_more_"])[0]
    yield from of_kind(_P.KEYWORD_ONLY)
    yield from ["stream=None"] * adds_stream
    yield "nb_at_=nb_nowhere_"
    yield "**" + (of_kind(_P.VAR_KEYWORD) or ["nb_named_"])[0]
