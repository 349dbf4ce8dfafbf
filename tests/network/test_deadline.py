"""Searches end at the deadline, and when nothing is left to gain. The clock here counts its own readings."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lipcheck
from lipcheck import budget, deadline, progress
from lipcheck.search import proposer
from lipcheck.search.ellipsoid import attempts, search
from lipcheck.search.lower import steepest
from tests.models import random_mlp

SEARCHES = {"Searching for a steeper slope", "Tightening the bound", "Branching"}


@pytest.fixture(autouse=True)
def no_polishing(monkeypatch):
    monkeypatch.setattr(budget, "ELLIPSOID_MOST_EVALUATIONS", 0)


@pytest.fixture
def ticking(monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr(deadline, "time", clock)
    monkeypatch.setattr(proposer, "time", clock)


def counted(command, *args, **options):
    """The result, and how often each task announced a step."""
    steps = Counter()
    with progress.listen(lambda task, *_: steps.update([task])):
        return command(*args, **options), steps


def strided():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.Conv2d(2, 1, 3, stride=2, padding=1)]
    return nn.Sequential(*layers).eval()


def test_a_schedule_that_is_cut_short_still_runs_to_its_end(ticking):
    assert list(deadline.paced(3)) == [0, 0.5, 1]
    with deadline.within(20):
        paces = list(deadline.paced(1000))
    assert 10 < len(paces) < 20 and paces == sorted(paces) and paces[-1] > 0.9


@pytest.mark.parametrize("timeout", [1e-3, 100])
@pytest.mark.parametrize(
    ("make", "options", "searches"),
    [
        (lambda: random_mlp(4, 12, 12, 2), {"input_range": (-2, 2)}, {"gap": 1e-6, "gains": True}),
        (lambda: random_mlp(3, 8, 2), {"input_range": (-2, 2), "norm": "inf"}, {"gap": 1e-6}),
        (strided, {"input_shape": (1, 1, 6, 6)}, {}),
    ],
    ids=["l2", "l-infinity", "convolutions"],
)
def test_the_deadline_leaves_an_interval_that_verifies(make, options, searches, timeout, ticking, tmp_path):
    model, options = make(), options | {"certificate": tmp_path / "c.npz"}
    report, steps = counted(lipcheck.estimate, model, tight=True, timeout=timeout, **options, **searches)
    assert 0 < report.network.lower <= report.network.upper <= report.network.product
    assert sum(steps[task] for task in (*SEARCHES, "Searching for a steep slope")) < timeout + 5
    replayed = lipcheck.verify(model, **options)
    assert replayed.passed and replayed.network.upper == pytest.approx(report.network.upper, rel=1e-9)


def test_a_slow_start_does_not_cost_the_default_bound(monkeypatch):
    monkeypatch.setattr(budget, "GRACE", 1e6)
    model = random_mlp(6, 24, 24, 3)
    late = lipcheck.estimate(model, timeout=1e-9).network
    assert late.upper == lipcheck.estimate(model).network.upper < late.product


def test_a_gate_with_a_timeout_branches_without_a_gap():
    model, box = random_mlp(3, 8, 8, 2), {"input_range": (-2, 2)}
    limit = 1.02 * lipcheck.estimate(model, gap=0.01, **box).network.upper
    assert lipcheck.check(model, max_bound=limit, **box).checks[0].verdict == "unproved"
    report = lipcheck.check(model, max_bound=limit, timeout=1e6, **box)
    assert report.passed and report.network.depends_on_limit


@pytest.mark.parametrize(("widths", "gap"), [((300, 1, 2), None), ((40, 8, 8, 2), 10.0)])
def test_no_search_starts_once_the_ends_are_close(widths, gap):
    _, steps = counted(lipcheck.estimate, random_mlp(*widths), tight=True, gap=gap)
    assert not SEARCHES & set(steps)


def test_a_large_model_is_not_tuned_past_a_proved_limit(monkeypatch):
    model, options = random_mlp(40, 4, 4, 2), {"max_bound": 1e6, "tight": True}
    small, steps = counted(lipcheck.check, model, **options)
    assert SEARCHES & set(steps) == {"Tightening the bound"} and not small.network.depends_on_limit
    monkeypatch.setattr(budget, "SMALL_MODEL", 0)
    large, steps = counted(lipcheck.check, model, **options)
    assert large.passed and not SEARCHES & set(steps) and large.network.depends_on_limit


@pytest.mark.parametrize("widths", [(8000, 2, 2), (2, 2, 8000)])
def test_wide_ends_count_as_work(widths, monkeypatch):
    entries = []

    def record(graph, domain, points, steps, dtype):
        entries.append(len(points) * steps * 8000)
        raise lipcheck.LipcheckError("Enough.")

    model = lipcheck.load(random_mlp(*widths))
    slopes = steepest.SlopeSearch(steepest.Problem(model.graph), steepest.Effort())
    slopes.quick()
    monkeypatch.setattr(steepest, "ascend", record)
    slopes.thorough()
    assert 0 < entries[0] < 1e8


def test_every_size_is_tuned_on_a_coarse_grid_and_proved_on_a_fine_one(monkeypatch, tmp_path):
    tuned = []
    monkeypatch.setattr(budget, "THOROUGH_SEARCH", budget.QUICK_SEARCH)
    monkeypatch.setattr(budget, "ELLIPSOID_TUNED_FREQUENCIES", 8)
    monkeypatch.setattr(attempts, "Search", lambda plan, at: tuned.append(plan) or search.Search(plan, at))
    torch.manual_seed(0)
    first, second, third = (nn.Conv1d(*ends, 3, padding=1) for ends in ((1, 4), (4, 4), (4, 1)))
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
    options = {"input_shape": (1, 1, 8), "any_size": True, "certificate": tmp_path / "c.npz"}
    default, tight = (lipcheck.estimate(model, tight=each, **options).network for each in (False, True))
    assert max(search.frequency_counts(*tuned)) <= 8 and tight.upper < 0.995 * default.upper
    assert lipcheck.verify(model, **options).passed


def test_gains_of_many_outputs_are_observed_by_columns():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 100), nn.Tanh())
    gains = lipcheck.estimate(model, gains=True).gains
    torch.testing.assert_close(torch.tensor(gains.lower), model[0].weight.abs(), rtol=1e-2, atol=0)


@pytest.mark.parametrize("norm", [1, "inf"])
def test_linear_bounds_are_not_sought_once_the_ends_meet(norm, monkeypatch, tmp_path):
    monkeypatch.setattr("lipcheck.proof.replay.longest_row_bound", lambda *_: pytest.fail("It was sought."))
    options = {"input_shape": (1, 1, 6, 6), "input_range": (0, 1), "norm": norm}
    options["certificate"] = tmp_path / "c.npz"
    assert 1 <= lipcheck.estimate(nn.AvgPool2d(2, 1), **options).network.upper < 1.0001
    assert lipcheck.verify(nn.AvgPool2d(2, 1), **options)
