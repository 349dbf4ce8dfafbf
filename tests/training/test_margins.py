import math

import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.graph import EVERYTHING, Box
from lipcheck.graph.box import exact
from lipcheck.options.settings import Settings
from lipcheck.proof.paths import L1, L2, LINF
from lipcheck.proof.scores import up_to_scores
from lipcheck.remedies.training.robustness import bound_of_scores
from lipcheck.training.margins import widen_margins
from tests.models import linear_of

RADIUS = 0.5


def blobs(seed, count=200):
    """The second input tells the classes apart without fail, but by far less than the radius."""
    random = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (count,), generator=random)
    noise = torch.randn(count, 2, generator=random) * torch.tensor([0.4, 0.01])
    return (2 * y[:, None] - 1) * torch.tensor([1.5, 0.1]) + noise, y


def brittle(outputs=2):
    """It leans on the second input."""
    head = [[-1.0, 1], [1, -1]][-outputs:]
    return nn.Sequential(
        linear_of([[4.0, 30], [-4, -30]], [0.0, 0]), nn.ReLU(), linear_of(head, [0.0] * outputs)
    )


def tuned(model, **options):
    return lipcheck.finetune(
        model, **{"target": 2, "data": blobs(0), "holdout": blobs(1), "steps": 60} | options
    )


@pytest.mark.parametrize(
    ("model", "norm"),
    [(brittle(), 2), (nn.Sequential(brittle(1), nn.Sigmoid()), "inf")],
    ids=["logits", "one probability"],
)
def test_a_brittle_classifier_is_certified_at_the_radius_as_certify_proves_it(model, norm):
    result = tuned(model, radius=RADIUS, norm=norm)
    assert lipcheck.check(result.module, max_bound=2, tight=True, norm=norm).passed
    assert result.before.certified_accuracy < 0.1 and result.after.certified_accuracy > 0.95
    proved = lipcheck.certify(result.module, data=blobs(1), radius=RADIUS, norm=norm)
    assert result.after.certified_accuracy == proved.certified_accuracy


def test_a_radius_that_leaves_a_constant_is_named():
    with pytest.raises(lipcheck.RewriteError, match="smaller --radius"):
        tuned(brittle(), radius=50)


def test_the_report_counts_what_only_local_bounds_prove():
    """The steep unit is off near every sample, so the global bound proves no radius over 0.1."""
    model = nn.Sequential(
        linear_of([[1.0, 0], [-1, 0], [0, 50]], [0.0, 0, -500]),
        nn.ReLU(),
        linear_of([[-1.0, 1, 1], [1, -1, -1]], [0.0, 0]),
    )
    assert tuned(model, target=1000, radius=RADIUS).after.certified_accuracy > 0.95


@pytest.mark.parametrize(
    ("options", "matters"),
    [({}, True), ({"keep": "outputs"}, False), ({"data": blobs(0)[0], "keep": "decisions"}, False)],
    ids=["labels", "outputs kept", "no labels"],
)
def test_the_radius_steers_only_decisions_with_labels(options, matters):
    options = {"target": 30, "steps": 10, "holdout": blobs(1)[0], **options}
    plain, asked = (tuned(brittle(), radius=radius, **options) for radius in (None, RADIUS))
    assert torch.equal(plain.module[0].weight, asked.module[0].weight) != matters
    assert any("--radius was not used" in notice for notice in asked.notices) != matters


def margins_at_zero(norm=L2, box=EVERYTHING):
    x, labels = torch.zeros(1, 2), torch.tensor([1])
    return widen_margins(None, x, x, labels, radius=1.0, norm=norm, box=box, bound=1.0)


@pytest.mark.parametrize(
    ("norm", "box", "worst"),
    [
        (L2, EVERYTHING, [0.6, -0.8]),
        (LINF, EVERYTHING, [1, -1]),
        (L1, EVERYTHING, [0, -1]),
        (LINF, Box(exact(-0.25), exact(2.0)), [1, -0.25]),
    ],
)
def test_margins_are_taken_at_the_worst_point_of_a_linear_model(norm, box, worst):
    seen = []
    model = linear_of([[0.0, 0], [-3, 4]], [0.0, 1])
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    margins_at_zero(norm, box).evaluate(model, torch.tensor([0]), 0.0)
    assert seen[-1][0].tolist() == pytest.approx(worst)


def test_scores_gain_nothing_by_growing_with_the_bound():
    model, rows = linear_of([[0.0, 0], [-0.3, 0.4]], [0.0, 1]), torch.tensor([0])
    plain, alike, wider = (
        margins_at_zero().evaluate(lambda x, scale=scale: scale * model(x), rows, excess)[0].item()
        for scale, excess in ((1, 0.0), (7, math.log(7)), (7, 0.0))
    )
    assert wider < plain == pytest.approx(alike)


@pytest.mark.parametrize(
    ("last", "options", "bound"),
    [
        ([], {}, 3),
        ([nn.Softmax(1)], {}, 6),
        ([nn.Sigmoid()], {}, 12),
        ([], {"input_scale": [0.5, 4], "output_scale": 10}, 60),
    ],
)
def test_the_target_is_carried_back_to_the_scores(last, options, bound):
    graph = lipcheck.load(nn.Sequential(brittle(), *last)).graph
    scores = up_to_scores(graph, lambda: EVERYTHING, blobs(0)[0])
    assert bound_of_scores(graph, scores, Settings.of(**options), 3) == pytest.approx(bound)
