import contextlib
import json
import os
import pickle
import random
import sqlite3
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diskcache
import pytest

import nbtune
from nbtune._errors import CacheWarning
from nbtune._store import CODE, LOCKS, RESULTS, database, locks, own_files
from nbtune._store.records import ChecksumHistory
from nbtune._store.store import TROUBLE, Store, report_trouble

from .stored import HOSTILE, full_disk, make_record, ordinary_user, snapshot, sql

SAXPY, SCALE = make_record("saxpy"), make_record("scale")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache")


@pytest.fixture
def public_store():
    """A store that any user can reach, which one under `tmp_path` is not."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        store = Store(Path(name))
        store.put(SAXPY, SCALE)
        yield store


def kernels(store):
    return sorted(record.address.kernel for record in store.records())


def plant_newer(store, record):
    value = json.dumps({"version": 2, "anything": "else"})
    sql(store, "UPDATE Cache SET value = ? WHERE key = ?", value, record.address.text)
    return value


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_record_comes_back_as_it_went_in_and_can_be_replaced(store):
    record = make_record(HOSTILE, times=(2.0, "too large", 1.0), flops=10.0)
    assert store.put(record, SAXPY) == 2
    assert store.get(record.address) == record
    assert store.get(make_record(n=7).address) is None
    store.put(faster := make_record(times=(3.0, 0.5)))
    assert store.get(SAXPY.address) == faster
    store.remove([record, SCALE])
    assert kernels(store) == ["saxpy"]


def test_one_kernels_records_are_not_those_of_a_longer_name(store):
    names = ["sum", "sum2", 'sum",', "su", "süm", ""]
    store.put(*map(make_record, names))
    for name in names:
        assert [record.address.kernel for record in store.records(name)] == [name]


def test_reading_and_clearing_create_nothing(store):
    assert store.get(SAXPY.address) is None
    assert kernels(store) == store.clear() == store.clear("saxpy") == []
    store.remove([SAXPY])
    store.put()
    assert not store.root.exists()


def test_reading_writes_nothing(store):
    store.put(SAXPY)
    before = snapshot(store.root)
    assert store.get(SAXPY.address) and kernels(store) and store.clear(dry_run=True) == [SAXPY]
    assert snapshot(store.root) == before


@pytest.mark.parametrize("name", ["$HOME", "a b?mode=ro#c%41", "é~"])
def test_any_folder_name_is_taken_literally(tmp_path, name):
    store = Store(tmp_path / name)
    store.put(SAXPY)
    assert store.get(SAXPY.address) == SAXPY
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_diskcache_itself_reads_it_as_json_with_no_eviction_and_no_wal(store):
    store.put(SAXPY, SCALE)
    with diskcache.Cache(store.database.parent) as cache:
        assert len(cache) == 2
        assert json.loads(cache[SAXPY.address.text])["version"] == 1
        assert (cache.eviction_policy, cache.sqlite_journal_mode) == ("none", "truncate")
    assert sql(store, "PRAGMA journal_mode") == [("delete",)]


def test_settings_in_the_database_cannot_evict_or_turn_on_wal(store):
    store.put(SAXPY)
    settings = {"size_limit": 1, "cull_limit": 99, "sqlite_journal_mode": "wal"}
    diskcache.Cache(
        store.database.parent, eviction_policy="least-recently-used", **settings
    ).close()
    sql(store, "UPDATE Cache SET expire_time = 1")
    sql(store, "INSERT INTO Settings VALUES ('set', 'not a method'), ('disk_odd', 1), (x'00', 1)")
    assert sql(store, "PRAGMA journal_mode") == [("wal",)]
    store.put(*(make_record(n=n) for n in range(50)))
    assert len(kernels(store)) == 51
    assert sql(store, "PRAGMA journal_mode") == [("delete",)]


def test_a_large_record_stays_in_the_database(store):
    store.put(record := make_record(times=[({"i": i}, 1.0 + i) for i in range(2000)]))
    assert store.get(record.address) == record
    assert {p.name for p in store.database.parent.iterdir()} <= {"cache.db", "cache.db-journal"}


def test_put_stores_all_or_none(store):
    store.put(SAXPY)
    with pytest.raises(TypeError, match="JSON"):
        store.put(SCALE, make_record("bad", flops=object()))
    assert kernels(store) == ["saxpy"]


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("where", ["value", "file", "key"])
@pytest.mark.filterwarnings("ignore::nbtune._errors.CacheWarning")
def test_a_planted_pickle_is_never_loaded(store, tmp_path, where):
    store.put(SAXPY, SCALE)
    payload = pickle.dumps(Bomb(tmp_path / "loaded"))
    (outside := tmp_path / "outside.val").write_bytes(payload)
    change, value = {
        "value": ("mode = 4, value = ?", payload),
        "file": ("mode = 4, value = NULL, filename = ?", str(outside)),
        "key": ("raw = 0, key = ?", payload),
    }[where]
    for operation in (lambda: store.put(SAXPY), lambda: store.remove([SAXPY]), store.clear):
        store.put(SAXPY)
        sql(store, f"UPDATE OR REPLACE Cache SET {change} WHERE key = ?", value, SAXPY.address.text)
        if where == "key":
            assert store.get(SAXPY.address) is None
        else:
            with pytest.raises(TROUBLE):
                store.get(SAXPY.address)
        assert kernels(store) == ["scale"]
        operation()
    assert outside.exists() and not (tmp_path / "loaded").exists()
    pickle.loads(payload)
    assert (tmp_path / "loaded").exists()


GARBAGE_ROWS = ["", "{", "[]", "null", '{"version": 1}', '{"version": "1"}', b"\xff", 7, None]
GARBAGE_ROWS += ["[" * 100_000, "9" * 10_000, json.dumps(make_record("other").to_json())]


@pytest.mark.parametrize("value", GARBAGE_ROWS, ids=lambda value: repr(value)[:20])
def test_a_garbage_row_warns_once_spares_the_others_and_is_cleared(store, value):
    store.put(SAXPY, SCALE)
    sql(store, "UPDATE Cache SET value = ? WHERE key = ?", value, SAXPY.address.text)
    with pytest.raises(TROUBLE):
        store.get(SAXPY.address)
    with pytest.warns(CacheWarning, match="nbtune clear") as caught:
        assert kernels(store) == kernels(store) == ["scale"]
    assert len(caught) == 1
    assert store.clear("no_such_kernel") == []
    assert store.survey().trouble is None and kernels(store) == ["scale"]


def _replace_by_folder(store):
    store.database.unlink()
    store.database.mkdir()


def _repeat_rows(store):
    sql(store, "DROP INDEX Cache_key_raw")
    sql(store, "CREATE INDEX Cache_key_raw ON Cache(key)")
    sql(store, "INSERT INTO Cache (key, raw, mode, value) SELECT key, raw, mode, value FROM Cache")


def _leave_only_an_odd_setting(store):
    sql(store, "DROP TABLE Cache")
    sql(store, "INSERT INTO Settings VALUES ('disk_odd', 1)")


DAMAGE = {
    "repeated rows": _repeat_rows,
    "noise": lambda store: store.database.write_bytes(random.Random(0).randbytes(20_000)),
    "text": lambda store: store.database.write_text("not a database, and never was one\n" * 9),
    "cut short": lambda store: os.truncate(store.database, 5000),
    "no column": lambda store: sql(store, "ALTER TABLE Cache RENAME COLUMN mode TO other"),
    "no column to write": lambda store: sql(store, "ALTER TABLE Cache RENAME COLUMN tag TO other"),
    "no table, odd setting": _leave_only_an_odd_setting,
    "a folder": _replace_by_folder,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_clear_repairs_a_damaged_database(store, damage):
    store.put(SAXPY, SCALE)
    DAMAGE[damage](store)
    with pytest.raises(TROUBLE):
        store.put(SAXPY)
    store.clear()
    store.put(SAXPY)
    assert kernels(store) == ["saxpy"]


@pytest.mark.filterwarnings("ignore::nbtune._errors.CacheWarning")
def test_random_damage_is_only_ever_trouble_and_clear_repairs_it(tmp_path):
    records = [make_record(n=n) for n in range(20)]
    (model := Store(tmp_path / "model")).put(*records)
    noticed = 0
    for seed in range(60):
        rng, content = random.Random(seed), bytearray(model.database.read_bytes())
        for _ in range(rng.choice([1, 4, 16])):
            start = rng.randrange(rng.choice([100, 4096, len(content) - 8]))
            content[start : start + 8] = rng.randbytes(8)
        store = Store(tmp_path / str(seed))
        store.database.parent.mkdir(parents=True)
        store.database.write_bytes(content)
        for operation, argument in (
            (store.get, records[3].address),
            (kernels, store),
            (store.put, SCALE),
        ):
            try:
                operation(argument)
            except TROUBLE:
                noticed += 1
        store.clear()
        store.put(SAXPY)
        assert store.get(SAXPY.address) == SAXPY and kernels(store) == ["saxpy"], seed
    assert noticed > 30


def test_a_newer_format_is_left_alone(store):
    store.put(SAXPY, SCALE)
    value = plant_newer(store, SAXPY)
    with warnings.catch_warnings(action="error"):
        assert store.get(SAXPY.address) is None and kernels(store) == ["scale"]
    assert store.put(SAXPY) == 0
    assert store.clear() == [SCALE]
    sql(store, "INSERT INTO Cache (key, raw, mode, value) VALUES ('garbage', 1, 1, 'garbage')")
    assert store.clear() == []
    assert sql(store, "SELECT key, value FROM Cache") == [(SAXPY.address.text, value)]


def test_a_read_only_folder_is_read_and_not_harmed(public_store):
    store = public_store
    for path in store.root.rglob("*"):
        path.chmod(0o555)
    before = snapshot(store.root)
    with ordinary_user():
        assert store.get(SAXPY.address) == SAXPY and kernels(store) == ["saxpy", "scale"]
        for operation in (lambda: store.put(make_record(n=1)), store.clear):
            with pytest.raises(TROUBLE):
                operation()
    assert snapshot(store.root) == before


@pytest.mark.parametrize("mode", [0o444, 0])
def test_clear_repairs_a_database_that_another_user_left(public_store, mode):
    store = public_store
    store.database.parent.chmod(0o777)
    store.database.chmod(mode)
    with ordinary_user():
        with pytest.raises(TROUBLE):
            store.put(make_record(n=1))
        if mode:
            assert store.clear("saxpy") == [SAXPY] and kernels(store) == ["scale"]
        else:
            with pytest.raises(TROUBLE):  # It would take the other kernels with it.
                store.clear("saxpy")
            store.clear()
        assert store.put(SAXPY) == 1


def test_a_folder_that_cannot_be_made_is_trouble(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "cache")
    assert store.get(SAXPY.address) is None and store.clear() == []
    with pytest.raises(TROUBLE):
        store.put(SAXPY)


@pytest.mark.parametrize("room", [0, 10_000, 60_000])
def test_a_full_disk_loses_nothing(store, room):
    store.put(SAXPY, SCALE)
    with full_disk(room), pytest.raises(TROUBLE) as caught:
        store.put(*(make_record(n=n) for n in range(200)))
    assert not database.is_damage(caught.value) and not database.is_busy(caught.value)
    assert kernels(store) == ["saxpy", "scale"] and store.survey().trouble is None


def test_on_a_full_disk_clear_removes_everything_or_nothing(store):
    store.put(SAXPY, SCALE)
    with full_disk():
        with pytest.raises(TROUBLE):
            store.clear("saxpy")
        assert kernels(store) == ["saxpy", "scale"]
        assert len(store.clear()) == 2
    assert list(store.database.parent.iterdir()) == []


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_locked_database_is_not_taken_for_a_damaged_one(store, monkeypatch, lock):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.01)
    store.put(SAXPY)
    other = sqlite3.connect(store.database, isolation_level=None)
    other.execute(f"BEGIN {lock}")
    for operation in (lambda: store.put(SCALE), store.clear):
        with pytest.raises(TROUBLE, match="locked"):
            operation()
    other.close()
    assert kernels(store) == ["saxpy"]


@pytest.mark.parametrize("damaged", [False, True])
def test_clear_deletes_only_its_own_files(store, damaged):
    store.put(SAXPY)
    code, lock = f"{'0' * 64}.bin", f"{'0' * 32}.lock"
    own = [f"{CODE}/{code}", f"{CODE}/secret-0", f"{LOCKS}/{lock}"]
    foreign = ["cache.db", code, "thesis.tex", f"{CODE}/{'1' * 64}.bin/inside"]
    foreign += [f"{part}/notes.txt" for part in (RESULTS, CODE, LOCKS)]
    foreign += [f"{RESULTS}/cache.db.backup", f"other/{RESULTS}/cache.db"]
    for name in own + foreign:
        (store.root / name).parent.mkdir(parents=True, exist_ok=True)
        (store.root / name).write_text("mine")
    (link := store.root / CODE / f"{'2' * 64}.bin").symlink_to(store.root / "thesis.tex")
    if damaged:
        DAMAGE["noise"](store)
    store.clear("sax*")
    assert all((store.root / name).exists() for name in own)
    store.clear()
    assert not any((store.root / name).exists() for name in own) and not link.is_symlink()
    assert all((store.root / name).read_text() == "mine" for name in foreign)


def test_clear_does_not_empty_another_programs_database_behind_a_link(store, tmp_path):
    with diskcache.Cache(tmp_path / "theirs", sqlite_journal_mode="delete") as theirs:
        theirs["precious"] = 1
    store.database.parent.mkdir(parents=True)
    store.database.symlink_to(tmp_path / "theirs" / "cache.db")
    before = snapshot(tmp_path / "theirs")
    store.clear()
    assert snapshot(tmp_path / "theirs") == before and not store.database.is_symlink()


def test_clear_leaves_a_lock_that_is_held(store):
    with locks.hold(store.root, "race", patience=1):
        store.clear()
        assert len(own_files(store.root, LOCKS)) == 1


def test_public_clear_counts_and_makes_this_process_tune_again(store):
    timed = []

    @nbtune.autotune(
        configs=[{"K": 1}, {"K": 2}], key=["n"], do_bench=lambda _: timed.append(1) or 1
    )
    def cleared_kernel(n, K):
        return n

    with nbtune.settings(cache_dir=store.root):
        store.put(SAXPY, make_record(n=1), SCALE)
        cleared_kernel(1)
        timed.clear()
        assert nbtune.clear("sax") == 0 and nbtune.clear("sax*") == 2
        assert cleared_kernel(1) == 1 and not timed
        assert nbtune.clear() == 2
        assert cleared_kernel(1) == 1 and timed
        with pytest.raises(TypeError, match="name"):
            nbtune.clear(cleared_kernel)


@pytest.mark.parametrize("trouble", ["garbage", "full disk", "no folder"])
def test_a_call_on_a_broken_cache_is_right_and_warns_once(store, trouble):
    @nbtune.autotune(configs=[{"K": 1}, {"K": 2}], key=["n"], do_bench=lambda _: 1.0)
    def double(n, K):
        return 2 * n

    if trouble == "no folder":
        store.root.touch()
    else:
        store.put(SAXPY)
    if trouble == "garbage":
        DAMAGE["noise"](store)
    with nbtune.settings(cache_dir=store.root):
        disk = full_disk() if trouble == "full disk" else contextlib.nullcontext()
        with pytest.warns(CacheWarning) as caught, disk:
            assert [double(n) for n in (1, 2, 1)] == [2, 4, 2]
        assert len(caught) == 1
        if trouble != "no folder":
            nbtune.clear()
            assert double(1) == 2 and kernels(store) == ["double"]


def test_threads_share_one_warning(tmp_path):
    start = threading.Barrier(8)

    def report(_):
        start.wait()
        report_trouble(tmp_path, OSError("full"))

    with pytest.warns(CacheWarning) as caught, ThreadPoolExecutor(8) as pool:
        list(pool.map(report, range(8)))
    assert len(caught) == 1


PRELUDE = """
import os, random, signal, sys, threading, time
from pathlib import Path
from nbtune._store import database
from nbtune._store.store import Store
from tests.nbtune.stored import make_record

store = Store(Path(sys.argv[1]))
database._cache_class()

def fork(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
"""


def test_processes_write_and_clear_a_new_database_at_once(store):
    script = """
def work(worker):
    for n in range(8):
        store.put(make_record(f"k{worker}", n), make_record("scratch", n))
        assert store.get(make_record(f"k{worker}", n).address)
        store.clear("scratch")

database.BUSY_SECONDS = 300
assert not any(os.waitpid(pid, 0)[1] for pid in [fork(work, worker) for worker in range(8)])
"""
    run_script(PRELUDE + script, store.root)
    assert len(kernels(store)) == 64


def test_a_child_forked_while_a_thread_writes_can_write(store):
    script = """
writing = threading.Event()

def write():
    with database.transaction(store.database):
        writing.set()
        time.sleep(0.2)

threading.Thread(target=write).start()
writing.wait()
assert not os.waitpid(fork(store.put, make_record()), 0)[1]
"""
    run_script(PRELUDE + script, store.root)
    assert kernels(store) == ["saxpy"]


def test_a_child_forked_while_a_thread_imports_diskcache_can_write(store):
    script = """
importing = threading.Event()

def work():
    signal.alarm(60)
    store.put(make_record())

def dawdle(event, arguments):
    if event == "import" and arguments[0] == "diskcache.core" and not importing.is_set():
        importing.set()
        time.sleep(0.2)

sys.addaudithook(dawdle)
threading.Thread(target=store.put, args=[make_record("scale")]).start()
assert importing.wait(60)
assert not os.waitpid(fork(work), 0)[1]
"""
    run_script(PRELUDE.replace("database._cache_class()", "") + script, store.root)
    assert kernels(store) == ["saxpy", "scale"]


def test_200_kills_at_random_moments_lose_no_committed_record(store):
    script = """
def work(pipe, first):
    os.write(pipe, b"0")
    for n in range(first, first + 1000):
        store.put(make_record("left", n), make_record("right", n))
        os.write(pipe, b"1")

rng, interrupted = random.Random(0), 0
journal = store.database.with_name("cache.db-journal")
for first in range(0, 200_000, 1000):
    reader, writer = os.pipe()
    pid = fork(work, writer, first)
    os.close(writer)
    # Every other writer commits once first, however slow the machine is.
    said = b"".join(os.read(reader, 1) for _ in range(1 + first // 1000 % 2))
    time.sleep(rng.uniform(0, 0.008))
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    interrupted += journal.exists() and journal.stat().st_size > 0
    print(*range(first, first + (said + os.read(reader, 1000)).count(b"1")))
    os.close(reader)
assert interrupted, "no kill fell inside a transaction"
"""
    committed = set(map(int, run_script(PRELUDE + script, store.root).split()))
    left, right = ({r.address.key["n"] for r in store.records(name)} for name in ("left", "right"))
    assert len(committed) >= 100 and committed <= left == right
    assert store.survey().trouble is None


def version(checksum, tuned_at, **fields):
    return make_record(n=tuned_at, checksum=checksum, tuned_at=tuned_at, **fields)


def test_a_checksum_is_superseded_by_a_later_one_of_the_same_kernel_and_device():
    undone = [version("a", 1), version("b", 2), version("a", 3)]
    others = [version("c", 9, device="Other"), version("d", 9, module="other")]
    tied = [version("e", 5, kernel="tied"), version("f", 5, kernel="tied")]
    history = ChecksumHistory(records := undone + others + tied)
    assert [r.address.checksum for r in records if history.is_superseded(r)] == ["b"]


@pytest.mark.parametrize(
    ("checksum", "tuned_at", "stale"),
    [("a", 1, False), ("a", 3, True), ("b", 1, False), ("c", 3, True), ("c", 4, False)],
)
def test_a_newcomer_is_stale_if_only_other_checksums_were_tuned_after_it(checksum, tuned_at, stale):
    history = ChecksumHistory([version("a", 2), version("b", 4)])
    assert history.is_stale(version(checksum, tuned_at)) is stale
