import base64
import dataclasses
import hashlib
import json
import re
from html.parser import HTMLParser

import pytest

from nbtune._report import content, page
from nbtune._store.records import Result
from nbtune._store.store import Store

from .stored import HOSTILE, make_record
from .stored import nbtune_command as run


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(html)
        self.data = json.loads(self.texts["data"])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.tags:
            tag, attributes = self.tags[-1]
            self.texts.setdefault(attributes.get("id", tag), text)


def grid(time, **fields):
    configs = [{"TM": tm, "block": block} for tm in (2, 4) for block in (64, 128)]
    return make_record(times=[(config, time(**config)) for config in configs], **fields)


def losers(*records):
    return content.page_data(records)[0]["losers"]


def test_a_race_carries_times_spreads_resources_rates_and_failures():
    record = make_record(times=(4.0, 1.0, "no\nroom", 2.0), flops=8e9, nbytes=2e6)
    used = {"registers": 40, "local_bytes": 16, "shared_bytes": 0}
    record = record.with_results([dataclasses.replace(record.winner, resources=used)])
    [kernel] = content.page_data([record])
    [race] = kernel["races"]
    assert (race["key"], race["gain"], race["ms"], kernel["gain"]) == ("n=1024", 2.0, 1.0, 2.0)
    assert [[kernel["configs"][index], *rest] for index, *rest in race["results"]] == [
        ["block=256", 40, 16, 0, "", "", True, "1 ms", 1.0, 0.01, 9, "8,000", "2"],
        ["block=1024", None, None, None, "", "", True, "2 ms", 2.0, 0.01, 9, "4,000", "1"],
        ["block=128", None, None, None, "", "", True, "4 ms", 4.0, 0.01, 9, "2,000", "0.5"],
        ["block=512", None, None, None, "no\nroom", "refused", True],
    ]


def test_a_parameter_matters_by_what_its_worst_value_costs_with_the_others_tuned():
    first = grid(lambda TM, block: 50.0 if (TM, block) == (2, 64) else 4 / TM)
    second = grid(lambda TM, block: 8.0 if TM == 2 else 1.0)
    assert content.slowdowns(first) == {"TM": {"4": 1, "2": 2}, "block": {"64": 1, "128": 1}}
    tile, block = content.parameters(map(content.slowdowns, (first, second)))
    assert (tile.name, block.name, block.effect) == ("TM", "block", 1)
    assert tile.effect == pytest.approx(4) and tile.values == pytest.approx({"4": 1, "2": 4})


def test_candidates_are_a_parameter_and_keep_their_own_apart():
    races = [("a", {"K": 1, "L": 1}, 1.0), ("a", {"K": 2, "L": 1}, 2.0)]
    races += [("b", {"K": 1}, 12.0), ("b", {"K": 2}, 4.0)]
    results = [Result(config, name, ms, relative=ms) for name, config, ms in races]
    assert content.slowdowns(make_record(times=()).with_results(results)) == {
        "(candidate)": {"a": 1, "b": 4},
        "a: K": {"1": 1, "2": 2},
        "b: K": {"1": 3, "2": 1},
    }


def test_configs_that_win_no_key_are_pointed_out():
    small = make_record(n=1, times=(1.0, 2.0, 3.0, "no room"))
    large = make_record(n=2, times=(2.0, 1.0, 1.5, "no room"))
    assert losers(small, large) == [["block=1024", 2, None], ["block=512", 2, 1.5]]


@pytest.mark.parametrize("elsewhere", [{"device": "Z"}, {"checksum": "twin"}])
def test_a_config_that_another_device_or_a_twin_needs_is_not(elsewhere):
    here, there = make_record(times=(1.0, 2.0)), make_record(times=(2.0, 1.0), **elsewhere)
    assert losers(here, there) == []
    assert losers(here, make_record("zzz", times=(2.0, 1.0))) == [["block=256", 1, 2.0]]


def test_nor_is_one_that_never_ran_or_is_gone_already():
    record = make_record(times=(1.0, 2.0))
    illegal = Result({"block": 1}, stage="when", error="not legal")
    gone = dataclasses.replace(record.winner, removed=True)
    record = record.with_results([illegal, gone])
    assert losers(record, make_record(n=1, times=[({"block": 2}, "no room")])) == []
    assert content.page_data([record])[0]["races"][0]["winner"] == 1


def test_odd_records_make_a_page():
    extreme = [
        Result({"a": i}, None, 0.0, 1e299, relative=r) for i, r in enumerate((5e-324, 1e299))
    ]
    odd = dataclasses.replace(make_record(flops=1e299), results=tuple(extreme))
    backwards = dataclasses.replace(make_record(n=1), results=tuple(extreme[::-1]))
    others = make_record("empty", times=()), make_record("failed", times=("no",))
    data = Parsed(page([odd, backwards, *others])).data
    assert [kernel["gain"] is None for kernel in data] == [True, True, False]


def test_names_stay_text():
    name = HOSTILE + "<!--<script>$data"
    times = [({name: name}, 1.0), ({name: 2}, 2.0), ({name: 3}, name)]
    record = make_record(name, name, times, checksum=name, device=name, module=name, check=name)
    parsed, plain = Parsed(page([record])), Parsed(page([make_record()]))
    assert parsed.tags == plain.tags and "<" not in parsed.texts["data"]
    assert parsed.data[0]["name"].startswith(r"\x1b[31m</script><img src=x")
    assert not re.search(r"innerHTML|outerHTML|insertAdjacent|\.write|eval", parsed.texts["script"])


def test_the_page_loads_nothing_and_its_policy_admits_its_own_code():
    parsed = Parsed(html := page([make_record()]))
    assert not re.search(r"https?:|url\(|@import|\b(src|href)=", html)
    [policy] = [found["content"] for _, found in parsed.tags if "http-equiv" in found]
    assert policy.startswith("default-src 'none'")
    for tag in ("style", "script"):
        digest = base64.b64encode(hashlib.sha256(parsed.texts[tag].encode()).digest()).decode()
        assert f"{tag}-src 'sha256-{digest}'" in policy
    ids = {found.get("id") for _, found in parsed.tags}
    assert set(re.findall(r'byId\("(\w+)"\)', parsed.texts["script"])) <= ids


def test_the_command_writes_3000_races_to_one_small_file(tmp_path):
    records = [make_record(f"k{n % 30}", n, (1.0, 2.0, "no room")) for n in range(3000)]
    Store(tmp_path).put(*records)
    path = tmp_path / "report.html"
    assert (
        run("report", "-o", path, "--cache-dir", tmp_path).out == f"Wrote 3,000 races to {path}\n"
    )
    data = Parsed(path.read_text()).data
    assert [len(kernel["races"]) for kernel in data] == [100] * 30
    assert [race["key"] for race in data[0]["races"][:5]] == [f"n={n}" for n in range(0, 150, 30)]
    assert path.stat().st_size < 1.5e6
