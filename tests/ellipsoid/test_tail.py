"""An ellipsoid on the last layers is a proof wherever the graph is cut, and a large model gets one."""

from decimal import Decimal

import pytest
import torch

import lipcheck
from lipcheck import budget
from lipcheck.graph import Choices
from lipcheck.proof.ellipsoid.tail import Tail, tail_bound
from lipcheck.proof.paths import L2, along_paths
from tests.ellipsoid.oracles import Linearised
from tests.ellipsoid.test_soundness import random_cnn
from tests.graphs import layerwise_of
from tests.models import Lambda, random_mlp
from tests.norms import searching
from tests.random_models import random_model
from tests.seeds import seeds


def two_heads(seed):
    """One output is ready before most cuts, and the input is read again after them."""
    parts = [random_mlp(3, 5, 3, seed=seed + k) for k in range(3)]
    return Lambda(lambda x, f, g, h: (y := f(x), h(g(y) + x)), *parts), (1, 3)


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("maker", [random_model, random_cnn, two_heads])
def test_no_pattern_beats_a_tail_wherever_it_starts(maker, seed):
    layerwise = layerwise_of(*maker(seed))
    graph, steepest = layerwise.graph, Linearised(layerwise).steepest_pattern()
    so_far, found = along_paths(graph, layerwise.gains, L2, graph.inputs), []
    for first in (-2, *range(1, len(graph.nodes), 2), 10**9):
        search, cut = searching(), {"first": torch.tensor(first)}
        choices = Choices(
            lambda path, asked, s=search, cut=cut: cut if type(asked) is Tail else s(path, asked)
        )
        found += filter(None, [tail_bound(layerwise, so_far, choices, Decimal("inf"))])
    assert steepest <= min(found) * Decimal("1.000000001")


def test_the_default_bound_falls_off_with_the_work_and_replays(monkeypatch, tmp_path):
    model, options, uppers = random_mlp(*[32] * 9, seed=0), {"input_shape": (1, 32)}, []
    whole = lipcheck.estimate(model, **options).network
    monkeypatch.setattr(budget, "ELLIPSOID_QUICK_WORK_PER_NODE", 0)
    monkeypatch.setattr(budget, "ELLIPSOID_QUICK_WORK", 6e7)
    for work in (0, 3e7, 6e7):
        monkeypatch.setattr(budget, "ELLIPSOID_TAIL_WORK", work)
        uppers.append(lipcheck.estimate(model, **options, certificate=tmp_path / "proof.npz").network.upper)
    assert uppers[0] > uppers[1] > uppers[2] > whole.upper >= whole.lower
    monkeypatch.undo()
    assert lipcheck.verify(
        model, certificate=tmp_path / "proof.npz", **options
    ).network.upper == pytest.approx(uppers[2])
