"""A stored tree proves its own region, and no tree proves too little."""

import math
from contextlib import suppress
from functools import cache

import pytest
import torch

from lipcheck.graph import Unproved
from lipcheck.proof.engine import tree
from tests.engine.growing import grown, problem_of, replayed, sampled_jacobians
from tests.models import random_mlp

MODEL = random_mlp(6, 8, 8, 2)


@cache
def proved():
    problem = problem_of(MODEL, (1, 6), (0, 0.5))
    upper, proposer = grown(problem, gap=0.01)
    return problem, proposer.answers[""], proposer.witness.slope, upper


def test_a_tree_gives_no_false_bound_on_a_larger_box():
    _, answer, _, upper = proved()
    larger = problem_of(MODEL, (1, 6), (-3, 3))
    points = torch.rand(500, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 6 - 3
    assert (
        replayed(larger, answer)
        >= torch.linalg.matrix_norm(sampled_jacobians(larger, points), 2).max()
        > upper
    )


def test_the_refutations_are_needed():
    problem, answer, _, upper = proved()
    assert replayed(problem, {name: a for name, a in answer.items() if "refutation" not in name}) > upper


def damaged(array):
    yield from (array[:-1], array[:0], array[None], array.flip(0), -array, array + 1, array * 0)
    if array.is_floating_point():
        yield from (
            array.long(),
            *(torch.full_like(array, v) for v in (math.nan, math.inf, -math.inf, 1e308)),
        )
    else:
        yield from (array.double(), torch.full_like(array, 2**63 - 1))


def test_a_damaged_tree_gives_a_true_bound_or_none():
    problem, answer, lower, _ = proved()
    answer = answer | {name.replace("refutation", "lipsdp"): array.abs() for name, array in answer.items()}
    bounds = []
    for change in [{name: other} for name, array in answer.items() for other in damaged(array)]:
        with suppress(Unproved):
            bounds.append(replayed(problem, answer | change))
    assert len(bounds) > 20 and all(bound >= lower for bound in bounds)


def test_a_cell_cannot_be_its_own_parent():
    problem, answer, *_ = proved()
    with pytest.raises(Unproved):
        replayed(problem, answer | {"parent": 1 + 2 * torch.arange(len(answer["parent"]))})


def test_a_tree_past_the_deepest_proves_nothing(monkeypatch):
    problem, answer, *_ = proved()
    monkeypatch.setattr(tree, "DEEPEST", 2)
    with pytest.raises(Unproved):
        replayed(problem, answer)
