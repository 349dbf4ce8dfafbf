import gzip
import itertools
import operator
import random

import pytest
import torch

from lipcheck.errors import UsageError
from lipcheck.formats import smtlib, vnnlib
from lipcheck.formats.vnnlib import read_vnnlib

DECLARED = "; a (comment\n" + "".join(f"(declare-const {name} Real)\n" for name in ("X_1", "X_0", "Y_0"))
SECOND = "(assert (<= X_1 4))\n(assert (>= X_1 3))\n"
PLAIN = DECLARED + SECOND + "(assert (>= X_0 -0.5))\n(assert (<= X_0 2))\n(assert (<= Y_0 -9))\n"


def read(tmp_path, content):
    (path := tmp_path / "property").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_vnnlib(path)


@pytest.mark.parametrize(
    "first",
    [
        "(and (>= X_0 (- 0.5)) (>= 2e0 X_0))",
        "(<= (/ -1 2) X_0 +2.)",
        "(and (=> (<= 1 2) (>= X_0 -0.5)) (<= (+ X_0 1e40) (+ 1e40 2)) (or true (<= X_0 0)))",
        "(and (<= (* -2 X_0) 1) (< (- X_0 1) 1) (<= X_0 7))",
        "(not (or (< X_0 -.5) (> X_0 2)))",
        "(or (and (<= -0.5 X_0 2) (<= Y_0 0)) (and (<= -0.5 X_0 2) (>= Y_0 X_0)) (<= 5 X_0 4))",
    ],
)
def test_spellings_of_one_box(tmp_path, first):
    hull = read(tmp_path, f"{DECLARED}{SECOND}(assert {first})")
    assert (hull.lo.tolist(), hull.hi.tolist(), hull.notices) == ([-0.5, 3], [2, 4], ())
    assert len(hull.region.los) == 1


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-8-sig"),
        gzip.compress(PLAIN.encode()),
    ],
    ids=["returns", "utf-16", "marked", "gzipped"],
)
def test_ways_to_save_it(tmp_path, content):
    assert read(tmp_path, content).hi.tolist() == [2, 4]


def test_a_truncated_gzip_is_named(tmp_path):
    with pytest.raises(UsageError, match="Compressed file ended"):
        read(tmp_path, gzip.compress(PLAIN.encode())[:-12])


def test_the_second_version_of_the_language(tmp_path):
    text = (
        "(vnnlib-version <2.0>) (declare-network f (declare-input X real [1, 2]) (declare-output Y real [1]))"
    )
    hull = read(tmp_path, text + "(assert (<= 0 X[0, 1] 1)) (assert (= X[0,0] 5)) (assert (<= Y[0] 0))")
    assert (hull.lo.tolist(), hull.hi.tolist()) == ([5, 0], [5, 1])


def test_a_hull_says_that_it_is_one(tmp_path):
    hull = read(tmp_path, f"{DECLARED}{SECOND}(assert (or (<= 0 X_0 1) (= X_0 7)))")
    assert (hull.lo[0], hull.hi[0], hull.is_box) == (0, 7, False)
    assert (hull.region.los.tolist(), hull.region.his.tolist()) == ([[0, 3], [7, 3]], [[1, 4], [7, 4]])
    assert "hull of the 2 boxes" in hull.notices[0]
    assert "left out" in read(tmp_path, PLAIN + "(assert (<= (+ X_0 X_1) 3))").notices[0]


@pytest.mark.parametrize("relation", ["==", "!=", "=", "distinct", "<"])
@pytest.mark.parametrize("form", ["({} Y_0 1)", "(not ({} Y_0 X_0))", "({} (* Y_0 Y_0) 1 Y_0)"])
def test_conditions_on_outputs_play_no_part(tmp_path, relation, form):
    hull = read(tmp_path, f"{PLAIN}(assert {form.format(relation)})")
    assert (hull.lo.tolist(), hull.hi.tolist(), hull.notices) == ([-0.5, 3], [2, 4], ())
    assert len(hull.region.los) == 1


RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}


def random_formula(rng, depth, relations, factors):
    """Its text, and whether a point meets it."""
    if not depth:
        (a, b), edge, word = rng.choice(factors), rng.randint(0, 4), rng.choice(list(relations))
        text = f"({word} (+ (* {a} X_0) (* X_1 {b})) {edge})"
        return text, lambda x: relations[word](a * x[0] + b * x[1], edge)
    word, join = rng.choice([("and", all), ("or", any)])
    parts = [random_formula(rng, depth - 1, relations, factors) for _ in range(2)]
    text = f"({word} {parts[0][0]} {parts[1][0]})"
    if "<" in relations and rng.random() < 0.3:
        return f"(not {text})", lambda x: not join(holds(x) for _, holds in parts)
    return text, lambda x: join(holds(x) for _, holds in parts)


def on_a_square(tmp_path, text):
    return read(tmp_path, f"{DECLARED}(assert (and (<= 0 X_0 4) (<= 0 X_1 4)))(assert {text})")


def test_the_hull_is_that_of_the_points_which_meet_a_random_formula(tmp_path):
    rng, grid = random.Random(0), list(itertools.product(range(5), repeat=2))
    for _ in range(60):
        text, holds = random_formula(rng, 3, {"<=": operator.le, ">=": operator.ge}, [(1, 0), (0, 1)])
        if points := list(filter(holds, grid)):
            hull = on_a_square(tmp_path, text)
            assert hull.lo.tolist() == [min(axis) for axis in zip(*points, strict=True)]
            assert hull.hi.tolist() == [max(axis) for axis in zip(*points, strict=True)]
            assert hull.region.contains(torch.tensor(grid).double()).tolist() == list(map(holds, grid))


def test_a_point_is_inside_only_if_it_meets_a_random_formula(tmp_path):
    rng, relations = random.Random(0), RELATIONS | {"==": operator.eq, "!=": operator.ne}
    points = [*itertools.product(range(5), repeat=2)] + [
        (4 * rng.random(), 4 * rng.random()) for _ in range(40)
    ]
    for _ in range(100):
        text, holds = random_formula(rng, 2, relations, [(1, 0), (0, 1), (-1, 0), (1, 1), (2, -1)])
        if (truth := torch.tensor(list(map(holds, points)))).any():
            hull, x = on_a_square(tmp_path, text), torch.tensor(points, dtype=torch.float64)
            inside, in_hull = hull.region.contains(x), ((hull.lo <= x) & (x <= hull.hi)).all(1)
            assert (inside <= truth).all() and (truth <= in_hull).all()
            assert inside[25:].equal(truth[25:])  # Only on an edge can it not tell.
            assert not hull.is_box or in_hull.equal(truth)


@pytest.mark.parametrize(
    "text",
    ["(assert (<= (* X_0 X_1) 1))", "(declare-const r Real)(assert (<= X_0 r))", "(assert (<= X_0 (/ 9 0)))"],
)
def test_no_point_is_inside_a_condition_that_is_not_understood(tmp_path, text):
    hull = read(tmp_path, PLAIN + text)
    assert not hull.is_box and not hull.region.contains(torch.tensor([[1.0, 3.5]]))


def test_any_two_terms_may_be_the_equal_ones(tmp_path):
    assert on_a_square(tmp_path, "(not (distinct X_0 1 3))").hi[0] == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN[:-4], "line 9 is never closed"),
        (PLAIN.replace("-0.5", "-0,5"), "'-0,5' on line 7"),
        (PLAIN.replace("-0.5", "nan"), "'nan' on line 7"),
        (PLAIN.replace("-0.5", "3"), "contradict"),
        (PLAIN.replace("X_1", "X_2"), "without a gap"),
        (DECLARED + SECOND, "no lower limit on X_0"),
        (PLAIN + "(assert (or (<= X_5 1)))", "X_5.*declared"),
        (PLAIN + "(define-fun f () Real 1)", "define-fun"),
        ("(" * 500, "limit of 100"),
        ("", "declares no input"),
    ],
)
def test_a_damaged_property_gets_one_clear_error(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(vnnlib, "MOST_LIMITS", 1000)
    with pytest.raises(UsageError, match="past the limit of 1,000"):
        read(tmp_path, PLAIN + "(assert (or (<= X_0 1) (<= X_1 3.5)))" * 30)
    with pytest.raises(UsageError, match="past the limit"):
        read(tmp_path, gzip.compress(b" " * (vnnlib.MOST_BYTES + 1), 1))
    monkeypatch.setattr(smtlib, "MOST_WORDS", 100)
    with pytest.raises(UsageError, match="past the limit of 100 names"):
        read(tmp_path, PLAIN * 3)
