"""Where steps run: in worker processes here, or in those of a Dask cluster's workers."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from concurrent.futures import CancelledError, wait
from typing import Any, Protocol

from .worker import OutOfTime, Worker

_POLL_SECONDS = 0.5
_REJOIN_SECONDS = 20.0  # How long a cluster may be without workers.


class Lost(Exception):
    """The machine is gone."""


class Machine(Protocol):
    is_local: bool

    def call(self, lane: str, request: bytes, timeout: float, seconds: float) -> Any:
        """As `Worker.call`, in the process that serves `lane`."""

    def close(self) -> None: ...


class LocalMachine:
    is_local = True

    def __init__(self) -> None:
        self._workers = {"build": Worker(), "run": Worker()}

    def call(self, lane: str, request: bytes, timeout: float, seconds: float) -> Any:
        return self._workers[lane].call(request, timeout, seconds)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


_serving: dict[str, LocalMachine] = {}  # On a Dask worker: the processes of each client's run.


def _call_here(name: str, *arguments: Any) -> tuple[bool, Any]:
    try:
        return True, _serving.setdefault(name, LocalMachine()).call(*arguments)
    except Exception as error:  # Dask would log it as a failure of its own.
        return False, error


def _close_here(name: str) -> None:
    if machine := _serving.pop(name, None):
        machine.close()


class DaskMachine:
    """One Dask worker. It runs the steps in processes of its own, so that no config can kill it."""

    is_local = False

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address, self._name = client, address, secrets.token_hex()
        self._closed = False

    def call(self, lane: str, request: bytes, timeout: float, seconds: float) -> Any:
        from distributed import KilledWorker

        deadline = time.monotonic() + seconds
        arguments = self._name, lane, request, timeout, seconds
        future = self._client.submit(_call_here, *arguments, workers=[self._address], pure=False)
        # Not `future.result(timeout)`: a timeout cancels the fetch, which Dask shares among all the
        # results that are ready together, and so would fail other workers' batches.
        gathering = self._client.gather(future, asynchronous=True)
        reply = asyncio.run_coroutine_threadsafe(gathering, self._client.loop.asyncio_loop)
        try:
            while not wait([reply], _POLL_SECONDS).done:
                if self._closed or time.monotonic() > deadline:
                    raise OutOfTime
                if self._address not in self._client.nthreads():
                    raise Lost(self._address)
            succeeded, value = reply.result()
        except (KilledWorker, CancelledError, OSError) as error:  # No config is to blame.
            raise Lost(self._address) from error
        finally:
            future.cancel()
        if succeeded:
            return value
        raise value

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(Exception):  # It may be gone.
            if self._address in self._client.nthreads():
                self._client.run(_close_here, self._name, workers=[self._address])


def addresses(client: Any, deadline: float) -> list[str]:
    """The cluster's workers. If it has none, wait a little for one."""
    give_up = min(time.monotonic() + _REJOIN_SECONDS, deadline)
    while not (found := list(client.nthreads())) and time.monotonic() < give_up:
        time.sleep(0.1)
    return found
