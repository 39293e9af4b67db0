import json
import os
import random
import re
import tempfile
import threading
import tracemalloc
from pathlib import Path

import pytest

from nbtune._store import files
from nbtune._store.records import FormatError, NewerFormat

from .stored import HOSTILE, full_disk, make_record, ordinary_user, snapshot

RECORDS = [make_record("größe" + HOSTILE + "[{\\" * 99), make_record(times=(2.0, "no room", 1.0))]


@pytest.fixture
def path(tmp_path):
    files.write_results(path := tmp_path / "results.json", RECORDS)
    return path


def rewritten(text, **options):
    return json.dumps(json.loads(text), ensure_ascii=False, **options)


SAVED_AS = {
    "as written": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: rewritten(text, indent=4).replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 LE, no BOM": lambda text: text.encode("utf-16-le"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 BE, no BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "UTF-32 BE, no BOM": lambda text: text.encode("utf-32-be"),
    "tabs, sorted": lambda text: rewritten(text, indent="\t", sort_keys=True).encode(),
    "one line": lambda text: rewritten(text, separators=(",", ":")).encode(),
    "whole numbers": lambda text: re.sub(r"\.0\b", "", text).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_loads_the_same_however_it_was_saved(path, form):
    path.write_bytes(SAVED_AS[form](path.read_text()))
    assert files.read_results(path) == RECORDS


def test_the_order_is_stable_and_each_result_has_a_line(path):
    records = [make_record(name, n) for name in "abc" for n in (1, 20, 3)]
    files.write_results(path, records)
    first = path.read_bytes()
    random.Random(0).shuffle(records)
    files.write_results(path, records)
    assert path.read_bytes() == first
    files.write_results(path, files.read_results(path))
    assert path.read_bytes() == first
    assert sum(line.lstrip().startswith(b'{"config"') for line in first.splitlines()) == 18


MISTAKES = {
    "has 'records' twice": lambda text: text.replace('"version"', '"records": [], "version"', 1),
    "lacks 'version'": lambda text: text.replace('"version": 1,', "", 1),
    "records must be a list": lambda text: text.replace('"records"', '"records": 1, "other"'),
    "Extra data": lambda text: text + text,
    "is empty": lambda text: " \n",
    r"line \d+, column \d+: not valid JSON": lambda text: text[:-40],
    "line 3, column 1: resolve this merge": lambda text: text.replace(
        ",\n", ",\n<<<<<<< HEAD\n", 1
    ),
    "but it has none": lambda text: "[]",
    "but it says 'nbtune workload'": lambda text: text.replace("results", "workload", 1),
    "lacks 'records'": lambda text: text.replace("records", "entries"),
    r"records\[0\] lacks 'device'": lambda text: text.replace('"device"', '"gpu"', 1),
    r"records\[0\].results\[0\].time_ms must be a number": lambda text: text.replace(
        '"time_ms": 1.0', '"time_ms": "1,0"', 1
    ),
    r"records\[1\].results\[2\] needs either": lambda text: text.replace('"no room"', "null"),
    "line 5, .*NaN is not": lambda text: text.replace("1024", "NaN").replace("GPU", "NaN"),
    "1e999 is not a finite": lambda text: text.replace("1024", "1e999"),
    "digits": lambda text: text.replace("1024", "9" * 9000),
    "has 'n' twice": lambda text: text.replace('"n": 1024', '"n": 1024, "m": 1, "n": 1'),
    "line 2, .*nested more than 64": lambda text: "\n" + "[" * 1_000_000,
    "line 1, .*nested more than 64": lambda text: '{"a":' * 66 + "1" + "}" * 66,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_an_error_names_the_file_and_the_place(path, message):
    path.write_text(MISTAKES[message](path.read_text()))
    with pytest.raises(FormatError, match=f"results.json.*{message}"):
        files.read_results(path)


def test_text_in_a_code_page_is_refused(path):
    path.write_bytes(rewritten(path.read_text()).encode("cp1252", "ignore"))
    with pytest.raises(FormatError, match=r"byte \d+ is not valid text"):
        files.read_results(path)


def test_any_cut_or_changed_byte_gives_records_or_a_format_error(path):
    content, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(200):
        at = rng.randrange(len(content))
        rest = rng.choice([b"", content[at + 1 :], content[at + 1 :]])
        path.unlink()  # Cutting a file short makes some file systems wait for the disk.
        path.write_bytes(content[:at] + bytes([rng.choice(b'"\\[]{},:-0e\0\xff')]) + rest)
        try:
            assert len(files.read_results(path)) == 2
        except FormatError:
            refused += 1
    assert 100 < refused < 200


def test_nesting_up_to_the_limit_is_read(path):
    path.write_text('{"format": "x", "version": 1, "a": ' + "[" * 65 + "]" * 65 + "}")
    assert len(list(files.read_document(path, "x", 1, "a"))) == 1


@pytest.mark.parametrize("occurrence", [0, 1])
def test_a_newer_file_or_record_asks_for_an_upgrade(path, occurrence):
    data = json.loads(path.read_text())
    [data, data["records"][1]][occurrence]["version"] = 2
    path.write_text(json.dumps(data))
    with pytest.raises(NewerFormat, match="upgrade nbtune"):
        files.read_results(path)


def test_a_file_past_the_size_limit_is_refused_unread(path):
    os.truncate(path, files.MAX_BYTES + 1)  # Sparse.
    with pytest.raises(FormatError, match="larger than 256 MiB"):
        files.read_results(path)


def test_the_size_limit_holds_for_an_endless_stream_and_for_writing(path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(FormatError, match="larger than"):
        files.read_results(Path("/dev/zero"))
    before = path.read_bytes()
    with pytest.raises(FormatError, match="would be larger"):
        files.write_results(path, RECORDS * 2)
    assert path.read_bytes() == before


HEAD = '{"format": "nbtune results", "version": 1, '
FLOODS = {
    r"records\[0\] lacks 'version'": (HEAD + '"records": [', "{},", "{}]}"),
    r"records\[0\] must be an object": (HEAD + '"records": [', "[],", "[]]}"),
    "column 56: .*more than 20,000 values": (HEAD + '"records": [{"results": [', "{},", "{}]}]}"),
    "column 52: .*more than 20,000 values": (HEAD + '"notes":[', "[],", '[]], "records": []}'),
    "column 1: .*more than 20,000 values": ("[", "{},", "{}]"),
    "has 'a' twice": (HEAD, '"a":0,', '"records": []}'),
}


@pytest.mark.parametrize("message", FLOODS)
def test_a_flood_of_small_values_takes_no_more_memory_than_its_text(path, monkeypatch, message):
    monkeypatch.setattr(files, "MAX_BYTES", 8 << 20)
    monkeypatch.setattr(files, "MAX_RECORD_VALUES", 20_000)
    head, unit, tail = FLOODS[message]
    path.write_text(head + unit * (6_000_000 // len(unit)) + tail)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=message):
            files.shipped(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20  # As objects: 140 MiB.
    finally:
        tracemalloc.stop()


def test_the_limit_on_values_is_for_each_record_and_holds_for_writing(path, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_VALUES", 20_000)
    rng = random.Random(0)
    sizes = [rng.choice([1, 30, 1800]) for _ in range(20)]
    records = [
        make_record(f"k{k:02}", times=[({"i": i}, 1.0 + i) for i in range(size)])
        for k, size in enumerate(sizes)
    ]
    files.write_results(path, records)
    assert files.read_results(path) == records
    lines = path.read_text().splitlines()
    lines[-99] += "?"
    path.write_text("\n".join(lines))
    with pytest.raises(FormatError, match=f"line {len(lines) - 98}, .*Expecting"):
        files.read_results(path)
    with pytest.raises(FormatError, match="3,000 configs, too many"):
        files.write_results(path, [make_record(times=[({"i": i}, 1.0) for i in range(3000)])])


def test_a_pipe_can_be_written_and_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=files.write_results, args=(pipe, RECORDS), daemon=True).start()
    assert files.read_results(pipe) == RECORDS


def test_a_failed_write_leaves_the_old_file_and_no_litter(path):
    before = snapshot(path.parent)
    with full_disk(100), pytest.raises(OSError, match=r"results\.json"):
        files.write_results(path, RECORDS[:1])
    assert snapshot(path.parent) == before


def test_writing_keeps_permissions_and_links(path):
    path.chmod(0o640)
    (link := path.with_name("link.json")).symlink_to(path)
    files.write_results(link, RECORDS[:1])
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert files.read_results(path) == RECORDS[:1]


def test_a_read_only_file_is_read_and_not_replaced():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        files.write_results(path := Path(name, "results.json"), RECORDS)
        path.chmod(0o444)
        with ordinary_user():
            with pytest.raises(PermissionError):
                files.write_results(path, [])
            assert list(files.shipped(path).values()) == RECORDS


def test_shipped_results_follow_the_file_and_prefer_the_later_of_two(path):
    assert files.shipped(None) == {}
    assert files.shipped(path) is files.shipped(path)
    later, earlier = make_record(tuned_at=2.0), make_record(tuned_at=1.0)
    files.write_results(path, [later, earlier])
    assert files.shipped(path) == {later.address.text: later}
    path.unlink()
    with pytest.raises(FileNotFoundError, match="NBTUNE_RESULTS"):
        files.shipped(path)
