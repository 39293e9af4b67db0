"""For `doctor`: what of a bundle this machine cannot use, told without loading the program."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from .._backends.python import HostDevice
from .._backends.toolchain import GPU, changes, file_digest, toolchain_here
from .._driver import Driver
from .._store.bundle import Bundle

_PACKAGE = Path(__file__).resolve().parents[1]
_MOST_FILES = 3


def misfits(bundle: Bundle, driver: Driver | None) -> Iterator[str]:
    """Each reason why a program would race or compile. `driver` is None unless the GPUs work."""
    gpus = driver.gpus if driver else []
    here = {HostDevice(simulated=False, may_use_gpu=False).name}
    here |= {f"{name} (sm_{major}{minor})" for name, (major, minor) in gpus}
    devices = {record.address.device for record in bundle.records.values()}
    if devices and not devices & here:
        yield f"its winners are for {_listed(devices)}, and this machine has {_listed(here)}"
    for capability in (None, *dict.fromkeys(capability for _, capability in gpus)):
        on_gpu = capability is not None
        built = [u.toolchain for u in bundle.uses if u.digest and (GPU in u.toolchain) == on_gpu]
        if built:
            ours = toolchain_here(on_gpu, capability)
            if found := min((changes(each, ours, "built") for each in built), key=len):
                yield f"its {'GPU' if on_gpu else 'CPU'} code does not fit: {'; '.join(found)}"
    if edited := sorted(_edited(bundle)):
        more = f" and {len(edited) - _MOST_FILES} more" * (len(edited) > _MOST_FILES)
        yield f"the source in {', '.join(edited[:_MOST_FILES])}{more} is not what was compiled"


def _listed(names: set[str]) -> str:
    return " and ".join(sorted(names))


def _edited(bundle: Bundle) -> Iterator[str]:
    """Those files of its kernels that can be found from here, and have changed."""
    roots = [Path(), *map(Path, sys.path), _PACKAGE, _PACKAGE.parent]
    for name in {name for use in bundle.uses for name in use.files}:
        found = {file_digest(root / name) for root in roots} - {None}
        if found and found.isdisjoint(use.files.get(name) for use in bundle.uses):
            yield name
