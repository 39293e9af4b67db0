import json
import os
import pty
import re
import subprocess
import sys
import time

import pytest

import nbtune
from nbtune._cli import results
from nbtune._store import CODE, files
from nbtune._store.store import Store

from .stored import HOSTILE, full_disk, make_record, snapshot, sql
from .stored import nbtune_command as run

DAY = 86400
PYTHON = [sys.executable, "-m", "nbtune"]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return Store(tmp_path / "cache")


def listed(*fields):
    return [tuple(item[name] for name in fields) for item in run("list", "--json").json]


def add_code(store, digit, days_old=0):
    path = store.root / CODE / f"{digit * 64}.bin"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(2048))
    os.utime(path, (time.time() - days_old * DAY,) * 2)
    return path


def test_version_path_and_help(store):
    assert run("--version") == (0, f"nbtune {nbtune.__version__}\n", "")
    assert run("path") == (0, f"{store.root}\n", "")
    elsewhere = f"{os.path.abspath('other')}\n"
    assert run("--cache-dir", "other", "path").out == elsewhere
    assert run("path", "--cache-dir", "other").out == elsewhere
    commands = re.findall(r"^    (\w+)  ", run("--help").out, re.M)
    assert len(commands) == 12
    for command in commands:
        assert run(command, "--help").out.startswith(f"usage: nbtune {command}")


def test_an_empty_cache_is_no_error_and_is_not_created(store):
    assert run("list", "--json").json == []
    assert run("list") == (0, "", f"nbtune: no results in {store.root}\n")
    for command in ("clear", "prune"):
        assert run(command) == (0, f"Removed 0 results from {store.root}\n", "")
    assert not store.root.exists()


def test_a_real_race_is_listed_shown_and_cleared():
    def scale(n, K):
        if K == 3:
            raise nbtune.TuningError("three is unlucky")
        return n

    configs = [{"K": 1}, {"K": 2}, {"K": 3}]
    tuned = nbtune.autotune(configs=configs, key=["n"])(scale)
    tuned(7)
    assert listed("kernel", "key", "config") == [("scale", {"n": 7}, dict(tuned.best_config))]
    assert re.search(r"K=3 .*three is unlucky", run("show", "scale").out)
    assert run("clear", "scale", "--json").json["removed"] == 1
    assert listed("kernel") == []


def test_list_has_one_entry_for_each_winner_in_numeric_order(store):
    store.put(make_record(n=1024, times=(4.0, 1.0, 2.0)), make_record(n=64), make_record("add"))
    store.put(make_record("hopeless", times=("too large",)))
    assert listed("kernel", "key", "device", "config", "time_ms", "checksum", "gain")[1:] == [
        ("saxpy", {"n": 64}, "Test GPU", {"block": 128}, 1.0, "a" * 64, 1.5),
        ("saxpy", {"n": 1024}, "Test GPU", {"block": 256}, 1.0, "a" * 64, 2.0),
    ]
    assert run("list", "sax*").out.splitlines() == [
        "kernel  key     config     time  gain   device",
        "saxpy   n=64    block=128  1 ms  1.50x  Test GPU",
        "saxpy   n=1024  block=256  1 ms  2.00x  Test GPU",
    ]
    assert "no race has a winner" in run("list", "hopeless").err


def test_list_shows_what_tells_two_rows_apart(store):
    single = make_record()
    double = type(single)(single.address._replace(types={"x": "float64[:]"}), single.results)
    store.put(single, double, make_record(checksum="old", tuned_at=1.0))
    out = run("list").out
    assert "x=float64[:]" in out and out.count("superseded") == 1


def test_shipped_results_come_before_the_cache_and_from_reads_only_a_file(store, monkeypatch):
    store.put(make_record(), make_record("cached"))
    files.write_results(store.root / "r.json", [make_record(times=(9.0, 8.0))])
    assert [item["time_ms"] for item in run("list", "--json", "--from", "cache/r.json").json] == [8]
    monkeypatch.setenv("NBTUNE_RESULTS", "cache/r.json")
    assert listed("kernel", "time_ms", "shipped") == [("cached", 1, False), ("saxpy", 8, True)]


def test_show_gives_each_race_with_its_failures(store):
    store.put(make_record(times=(2.0, "out of registers", 1.0), nbytes=5e6), make_record("other"))
    store.put(make_record(n=1, times=("no room",)), make_record(n=2, times=(), tuned_at=1e200))
    out = run("show", "saxpy").out
    assert out.count("saxpy n=") == 3 and "other" not in out and "No config has been tried" in out
    assert re.search(r"block=512 +1 ms +1% +5 +winner, 1.50x", out)
    assert re.search(r"block=256 +refused: out of registers", out)
    failed, _, won = run("show", "saxpy", "--json").json
    assert failed["config"] is None and failed["results"][0]["error"] == "no room"
    assert [result["time_ms"] for result in won["results"]] == [1.0, 2.0, None]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "commands:"),
        (["lst"], 2, "invalid choice"),
        (["show"], 2, "KERNEL"),
        (["clear", "--dry"], 2, "unrecognized"),
        (["clear", "--cache-dir", ""], 2, "empty"),
        (["prune", "--older-than", "30"], 2, "as in 30d"),
        (["prune", "--older-than", "3months"], 2, "as in 30d"),
        (["tune", "w.json", "--max-trials-global", "0"], 2, "1 or more"),
        (["tune", "w.json", "--max-seconds", "nan"], 2, "seconds above 0"),
        (["record", "script.py"], 2, "--output"),
        (["show", "saxpi"], 1, "did you mean 'saxpy'"),
        (["show", "SAX"], 1, "did you mean 'saxpy'"),
        (["report", "zzz"], 1, "nbtune list"),
        (["report", "-o", "cache"], 1, "cache: Is a directory"),
        (["export", "nowhere/r.json"], 1, "nowhere: No such folder"),
        (["export", "r.json", "zzz"], 1, "nothing to export"),
        (["import", "missing.json"], 1, "missing.json: No such file"),
        (["import", "cache"], 1, "Is a directory"),
        (["import", "cache/nbtune-results/cache.db"], 1, "not valid text"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_nothing(store, tmp_path, arguments, code, message):
    store.put(make_record())
    before = snapshot(tmp_path)
    outcome = run(*arguments)
    assert (outcome.code, outcome.out) == (code, "") and message in outcome.err
    assert snapshot(tmp_path) == before


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("NBTUNE_MODE", "fast")
    code, _, err = run("list")
    assert code == 1 and "NBTUNE_MODE is 'fast'" in err


def test_ctrl_c_ends_quietly(monkeypatch):
    def interrupted(args):
        raise KeyboardInterrupt

    monkeypatch.setattr(results, "path", interrupted)
    assert run("path") == (130, "", "nbtune: interrupted\n")


def test_clear_says_what_it_removes(store):
    store.put(make_record(n=1), make_record(n=2), make_record("scale"))
    code = add_code(store, "1")
    before = snapshot(store.root)
    assert run("clear", "--dry-run").out.splitlines() == [
        "kernel  results",
        "saxpy   2",
        "scale   1",
        f"Would remove 3 results and 1 file of compiled code (2 KiB) from {store.root}",
    ]
    assert snapshot(store.root) == before
    assert "did you mean 'saxpy'" in run("clear", "sax").out
    assert run("clear", "").code == 0
    assert run("clear", "sax*", "--json").json["kernels"] == {"saxpy": 2}
    assert listed("kernel") == [("scale",)] and code.exists()
    assert "Removed 1 result and 1 file" in run("clear").out
    assert listed("kernel") == [] and not code.exists()


def test_damage_points_at_clear_which_repairs_it(store):
    store.put(make_record(), make_record("scale"), make_record("future"))
    sql(store, "UPDATE Cache SET value = 'junk' WHERE key LIKE '%saxpy%'")
    sql(store, "UPDATE Cache SET value = ? WHERE key LIKE '%future%'", '{"version": 9}')
    code, out, err = run("list")
    assert code == 0 and "scale" in out and re.match("nbtune: warning: .*nbtune clear", err)
    out = run("clear").out
    assert "Repaired" in out and "Left alone: 1 result from a later release" in out
    store.database.write_bytes(b"junk" * 1000)
    code, _, err = run("list")
    assert code == 1 and "run `nbtune clear`" in err
    assert "Would repair" in run("clear", "-n").out and run("list").code == 1
    assert "Repaired" in run("clear").out and listed("kernel") == []


@pytest.mark.parametrize(
    ("arguments", "left", "code_left"),
    [
        ([], {"new", "aged"}, 2),
        (["--older-than", "30d"], {"new", "replaced"}, 1),
        (["--older-than", "2 weeks", "--superseded"], {"new"}, 1),
        (["--older-than", "1h", "sax*"], {"new", "aged"}, 2),
        (["--older-than", "0s"], set(), 0),
    ],
)
def test_prune(store, arguments, left, code_left):
    now = time.time()
    store.put(
        make_record(checksum="new", tuned_at=now),
        make_record(checksum="replaced", tuned_at=now - DAY),
        make_record("scale", checksum="aged", tuned_at=now - 40 * DAY),
    )
    code = add_code(store, "1"), add_code(store, "2", days_old=40)
    (secret := code[0].with_name("secret-0")).touch()
    before = snapshot(store.root)
    planned = run("prune", *arguments, "--dry-run", "--json").json
    assert snapshot(store.root) == before
    assert run("prune", *arguments, "--json").json == planned | {"dry_run": False}
    assert (planned["removed"], planned["code_files"]) == (3 - len(left), 2 - code_left)
    assert {checksum for (checksum,) in listed("checksum")} == left
    assert sum(path.exists() for path in code) == code_left and secret.exists()


def test_export_and_import_carry_records_unchanged(store, tmp_path):
    records = [make_record(), make_record(checksum="twin", tuned_at=5.0), make_record(HOSTILE)]
    store.put(*records)
    assert run("export", "all.json") == (0, "Exported 3 results to all.json\n", "")
    assert "2 results" in run("export", "some.json", "saxpy").out
    assert "1 result " in run("export", "some.json", "saxpy", "--skip-superseded").out
    assert files.read_results(tmp_path / "some.json") == records[:1]
    out = run("import", "all.json", "--cache-dir", "other").out
    assert out == "Imported 3 of 3 results: 3 added, 0 skipped as stale\n"
    assert run("import", "all.json", "--cache-dir", "other", "--json").json["unchanged"] == 3
    run("export", "again.json", "--cache-dir", "other")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "all.json").read_bytes()


def test_import_merges_and_skips_what_is_stale_or_older(store, tmp_path):
    here = [make_record(name, tuned_at=5.0) for name in ("edited", "newer", "older", "untried")]
    store.put(*here, make_record("future"))
    sql(store, "UPDATE Cache SET value = ? WHERE key LIKE '%future%'", '{"version": 9}')
    incoming = [
        make_record("edited", checksum="before", tuned_at=4.0),
        make_record("newer", times=(7.0,), tuned_at=4.0),
        make_record("older", times=(7.0,), tuned_at=6.0),
        make_record("untried", times=(), tuned_at=6.0),
        make_record("fresh", times=(7.0,)),
        make_record("future"),
    ]
    files.write_results(tmp_path / "r.json", incoming)
    first, second = run("import", "r.json").out.splitlines()
    assert "2 of 6 results: 1 added, 1 replaced, 1 skipped as stale, 3 skipped as older" in first
    assert second.endswith(": edited")
    times = {"edited": 1, "fresh": 7, "newer": 1, "older": 7, "untried": 1}
    assert listed("kernel", "time_ms") == list(times.items())
    assert run("import", "r.json", "--keep-stale", "--json").json["added"] == 1


def test_a_file_with_one_bad_record_imports_none(store, tmp_path):
    files.write_results(path := tmp_path / "r.json", [make_record("a"), make_record("b")])
    data = json.loads(path.read_text())
    data["records"][1]["results"][0]["time_ms"] = -1
    path.write_text(json.dumps(data))
    code, _, err = run("import", "r.json")
    assert code == 1 and "r.json: records[1].results[0].time_ms" in err
    assert not store.root.exists()


def test_import_on_a_full_disk_says_what_to_do(tmp_path):
    files.write_results(tmp_path / "r.json", [make_record()])
    with full_disk():
        code, _, err = run("import", "r.json")
    assert code == 1 and "NBTUNE_CACHE_DIR" in err and listed("kernel") == []


def hostile_record():
    times = [({HOSTILE: HOSTILE}, 1.0), ({"b": 1}, HOSTILE)]
    return make_record(HOSTILE, HOSTILE, times, checksum=HOSTILE, device=HOSTILE, module=HOSTILE)


@pytest.mark.parametrize(
    "arguments",
    [["list"], ["show", "*"], ["show", "img"], ["clear"], [HOSTILE], ["import", HOSTILE[:10]]],
)
def test_names_cannot_steer_the_terminal(store, arguments):
    store.put(hostile_record())
    _, out, err = run(*arguments)
    assert r"\x1b[31m" in out + err and (out + err).replace("\n", "").isprintable()


def test_a_terminal_gets_a_styled_table_in_which_names_stay_text(store):
    store.put(hostile_record())
    screen, terminal = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"}
    environment |= {"TERM": "xterm", "COLUMNS": "400"}
    subprocess.run([*PYTHON, "list"], stdout=terminal, env=environment, check=True)
    os.close(terminal)
    shown = b""
    while shown.count(b"\n") < 2:
        shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert b"\x1b[1m" in shown and b"\x1b[31m" not in shown and shown.count(b"[bold]") == 5


def test_a_pipe_gets_no_colour_and_survives_any_encoding(store):
    store.put(make_record("größe"))
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "FORCE_COLOR": "1"}
    done = subprocess.run([*PYTHON, "show", "*"], capture_output=True, env=environment, check=True)
    assert rb"gr\xf6\xdfe" in done.stdout and b"\x1b" not in done.stdout


@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"], ["path"], ["--help"]])
def test_a_closed_pipe_ends_quietly(store, arguments):
    store.put(*(make_record(n=n) for n in range(300)))
    reader, writer = os.pipe()
    os.close(reader)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    done = subprocess.run(
        [*PYTHON, *arguments], stdout=writer, stderr=subprocess.PIPE, env=environment
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_commands_on_results_import_no_heavy_package(store):
    store.put(make_record())
    script = """
import sys
from nbtune._cli import main
for line in "list", "show *", "report", "path", "export r", "clear", "import r", "prune":
    assert main(line.split()) == 0
assert not {"numba", "numpy", "llvmlite", "rich"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
