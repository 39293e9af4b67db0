import pickle
import random

import numpy as np
import pytest

from nbtune import Config, bucket, cdiv, space
from nbtune._config import bucketed


def test_every_spelling_is_the_same_config():
    config = Config(ITEMS=4, block=256)
    assert config == Config({"ITEMS": 4}, block=256) == {"ITEMS": 4, "block": 256}
    assert hash(config) == hash(Config({"block": np.int64(256), "ITEMS": 4}))
    assert config["ITEMS"] == 4 and config.kwargs == {"ITEMS": 4}
    assert pickle.loads(pickle.dumps(config)) == config


def test_a_config_cannot_be_changed():
    values = {"TILE": [4, 8]}
    config = Config(values)
    values["TILE"].append(1)
    assert config["TILE"] == (4, 8)
    with pytest.raises(TypeError):
        config["TILE"] = 1
    with pytest.raises(TypeError):
        config.kwargs["TILE"] = 1
    with pytest.raises(AttributeError):
        config.block = 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Config(block=0), "block must be a positive integer"),
        (lambda: Config(block=(1, 2, 3, 4)), "up to three"),
        (lambda: Config(sharedmem=1.5), "sharedmem must be an integer"),
        (lambda: Config({"A": 1}, A=2), "'A' twice"),
        (lambda: Config(A={}), "'A' must be hashable"),
        (lambda: Config(4), "a Config or a dict"),
        (lambda: space(A=4), r"write A=\[4\]"),
        (lambda: space(A=[]), "no values for A"),
        (lambda: space(A=[1, 1]), "duplicate value for A"),
        (lambda: bucket(3), "name of an argument"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_space_is_the_filtered_product():
    found = space(A=[1, 2, 3], block=[32, 64], where=lambda c: c["A"] * c["block"] <= 96)
    expected = [(1, 32), (1, 64), (2, 32), (3, 32)]
    assert [(c["A"], c["block"]) for c in found] == expected
    assert len(found) == 4 and found[-1] == Config(A=3, block=32) and found[1:3] == list(found)[1:3]
    assert sorted(map(repr, found.shuffled(random.Random(1)))) == sorted(map(repr, found))


def test_a_huge_space_builds_only_what_is_asked_for():
    asked = []
    huge = space(**dict.fromkeys("ABCDEFGHI", range(10)), where=lambda c: asked.append(c) or True)
    assert huge and next(huge.shuffled(random.Random(0))) == asked[-1]
    assert len(asked) == 2
    assert space(**dict.fromkeys("ABCDEFGHI", range(10)))[123_456_789]["E"] == 5


def test_buckets_round_up_to_powers_of_two():
    values = [0, 1, 2, 3, 1024, 1025, -5, 2.5, (3, 16, 17)]
    assert [bucketed(v, "n") for v in values] == [0, 1, 2, 4, 1024, 2048, -8, 4, (4, 16, 32)]
    assert [cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
