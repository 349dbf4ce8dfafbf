"""The box around a property's region may prove a limit. Only points of the region itself may break one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import relu

import lipcheck
from lipcheck import budget
from tests.models import Lambda

# A condition on [0, 1]^3, how far a point is from meeting it, and a sample that does.
REGIONS = {
    "corner": ("(<= (+ X_0 (* 2 X_1)) 0.5)", lambda x: x[:, 0] + 2 * x[:, 1] - 0.5, [0.2, 0.1, 0.5]),
    "sliver": (
        "(and (<= (- X_0 X_1) 0.0001) (<= (- X_1 X_0) 0.0001))",
        lambda x: (x[:, 0] - x[:, 1]).abs() - 1e-4,
        [0.4, 0.4, 0.5],
    ),
    "two ends": (
        "(or (<= X_1 0.01) (>= X_1 0.9))",
        lambda x: 0.445 - (x[:, 1] - 0.455).abs(),
        [0.5, 0.95, 0.5],
    ),
    "two planes": ("(or (= X_0 0.0) (= X_0 1.0))", lambda x: 0.5 - (x[:, 0] - 0.5).abs(), [1.0, 0.5, 0.5]),
}


@pytest.fixture(autouse=True)
def short_searches(monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "THOROUGH_SEARCH", budget.SearchSize(1e9, 1e7, (4, 16), (6, 6), 32, 3, 0))
    monkeypatch.setattr(budget, "QUICK_SEARCH", budget.SearchSize(1e9, 1e7, (4, 16), (8, 8), 32, 3, 0))
    monkeypatch.setattr(budget, "TREE_WORK", 5e8)
    monkeypatch.setattr(budget, "ELLIPSOID_MOST_EVALUATIONS", 0)
    monkeypatch.chdir(tmp_path)


def posed(condition, inputs=3):
    lines = [f"(declare-const X_{i} Real)(assert (>= X_{i} 0))(assert (<= X_{i} 1))" for i in range(inputs)]
    Path("p.vnnlib").write_text("\n".join([*lines, f"(assert {condition})"]))
    return {"input_shape": (1, inputs), "input_range": "p.vnnlib"}


def steep_outside(excess):
    """3 x_2 on the region."""
    return Lambda(lambda x: 3 * x[:, 2] + 50 * relu(excess(x) - 0.01))


def pair():
    return torch.tensor(np.concatenate([np.load("w.npz")[name] for name in ("x1", "x2")]))


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize("way", ["branching", "units", "ball"])
def test_every_observed_slope_is_the_regions_own(name, way):
    condition, excess, sample = REGIONS[name]
    options, slope = {
        "branching": ({"gap": 0.01, "gains": True, "data": torch.rand(8, 3)}, 3),
        "units": ({"input_scale": [0.25, 4, 2], "norm": "inf", "gains": True}, 6),
        "ball": ({"around": torch.tensor([sample]), "within": 0.3, "norm": 1}, 3),
    }[way]
    report = lipcheck.estimate(steep_outside(excess), witness="w.npz", **posed(condition), **options)
    assert 0.9 * slope < report.network.lower <= slope < 2 * slope < report.network.upper
    assert (excess(pair()) <= 1e-12).all() and ((pair() >= 0) & (pair() <= 1)).all()
    if way == "ball":
        assert ((pair() - options["around"]).norm(1, 1) <= 0.3).all()
    else:
        assert report.gains.lower[0] == pytest.approx((0, 0, slope), abs=1e-6)


@pytest.mark.parametrize(("limit", "verdict"), [(2, "violated"), (5, "unproved"), (200, "pass")])
def test_a_limit_is_broken_only_from_inside(limit, verdict):
    condition, excess, _ = REGIONS["corner"]
    report = lipcheck.check(steep_outside(excess), max_bound=limit, tight=True, **posed(condition))
    assert report.checks[0].verdict == verdict


def test_a_region_that_no_random_point_hits_gets_a_slope():
    options = posed(f"(<= (+ {' '.join(f'X_{i}' for i in range(60))}) 1)", 60)
    model = steep_outside(lambda x: x.sum(1) - 1)
    assert 2.7 < lipcheck.estimate(model, witness="w.npz", **options).network.lower <= 3
    assert (pair().sum(1) <= 1).all()


def test_without_a_sure_point_no_slope_is_claimed():
    model = steep_outside(REGIONS["sliver"][1])
    report = lipcheck.check(model, max_bound=5, gains=True, gap=0.1, **posed("(= X_0 X_1)"))
    assert report.network.lower is None and report.checks[0].verdict == "unproved"
    assert not any(report.gains.lower[0]) and any("No slope was observed" in each for each in report.notices)


@pytest.mark.parametrize(("condition", "attacked"), [("(<= (+ X_0 X_1) 2)", 0), ("(<= (+ X_0 X_1) 0.9)", 1)])
def test_a_class_is_flipped_only_from_inside(condition, attacked):
    """The class changes where x_0 + x_1 = 1."""
    model = Lambda(lambda x: torch.stack([1 - x[:, 1], x[:, 0]], 1))
    data = torch.tensor([[0.4, 0.4, 0.5]]), torch.tensor([0])
    assert lipcheck.certify(model, data=data, radius=0.3, **posed(condition)).attacked_accuracy == attacked
