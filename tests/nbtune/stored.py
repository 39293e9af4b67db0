"""Made-up records, disks that misbehave and the command line, for tests of what is stored."""

import contextlib
import io
import json
import os
import resource
import sqlite3
import warnings
from typing import NamedTuple

from nbtune._cli import main
from nbtune._store.records import Address, Record, Result

HOSTILE = '\x1b[31m</script><img src=x onerror=alert(1)>[bold]"&\u202e\n'


def make_record(kernel="saxpy", n=1024, times=(1.0, 2.0), *, checksum="a" * 64, **fields):
    """A race of `block=128`, `block=256`... or of the pairs of a config and its time in `times`.

    Text in place of a time is a failure.
    """
    results = []
    for index, item in enumerate(times):
        config, time = item if isinstance(item, tuple) else ({"block": 128 << index}, item)
        if isinstance(time, str):
            results.append(Result(config, stage="refused", error=time))
        else:
            results.append(Result(config, None, time, time / 100, samples=9, relative=time))
    device = fields.pop("device", "Test GPU")
    address = Address(kernel, checksum, device, {"x": "float32[:]"}, {"n": n})
    return Record(address, **{"module": "app", "tuned_at": 1e9} | fields).with_results(results)


def sql(store, statement, *values):
    with contextlib.closing(sqlite3.connect(store.database, isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextlib.contextmanager
def full_disk(room=0):
    """No file can be written past its first `room` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def ordinary_user():
    """Permissions count in this block, even if the tests run as root."""
    if os.geteuid():
        yield
        return
    os.setresuid(65534, 65534, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def nbtune_command(*arguments):
    """Run the command in this process, with its warnings shown as a user would see them."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(action="default"),
    ):
        try:
            code = main([*map(str, arguments)])
        except SystemExit as stop:
            code = stop.code
    return Outcome(code, out.getvalue(), err.getvalue())
