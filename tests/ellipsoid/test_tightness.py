"""`tight=True` reaches the semidefinite optimum, repeats itself, and says how it is getting on."""

import csv
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.progress import listen
from lipcheck.proof.ellipsoid.planner import Capacity, plan_for
from lipcheck.rounding import root
from lipcheck.search.ellipsoid.multipliers import closed_form
from lipcheck.search.ellipsoid.search import trial
from tests.ellipsoid.oracles import Linearised, closed_form_bound, direction_bounds, sectors_of, tuned_bound
from tests.graphs import layerwise_of
from tests.models import Lambda, linear_of, random_mlp

DENSE = {
    "relu": lambda seed: random_mlp(4, 7, 6, 5, 3, seed=seed),
    "sigmoid": lambda seed: random_mlp(4, 8, 8, 1, activation=nn.Sigmoid, seed=seed),
    "leaky": lambda seed: random_mlp(4, 8, 8, 2, activation=lambda: nn.LeakyReLU(0.3), seed=seed),
    "gelu": lambda seed: random_mlp(4, 8, 8, 2, activation=nn.GELU, seed=seed),
    "skips": lambda seed: Lambda(
        lambda x, f, g: (y := (x + f(x)).relu()) - g(y),
        random_mlp(4, 6, 4, seed=seed),
        random_mlp(4, 6, 4, seed=seed + 1),
    ),
    "concatenation": lambda seed: Lambda(
        lambda x, f, g: g(torch.cat([x, f(x).tanh()], 1)),
        random_mlp(4, 6, 3, seed=seed),
        random_mlp(7, 6, 2, seed=seed + 1),
    ),
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@pytest.mark.parametrize("input_range", [None, pytest.param((0.0, 1.0), marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", DENSE)
def test_dense_graphs_match_lipsdp(kind, input_range, seed):
    layerwise = layerwise_of(DENSE[kind](seed), (1, 4), input_range)
    assert float(tuned_bound(layerwise)) == pytest.approx(Linearised(layerwise).lipsdp(), rel=0.005, abs=2e-4)


def test_the_closed_form_on_a_relu_chain_is_eclipse_fast():
    model = random_mlp(5, 9, 9, 9, 2).double()
    *hidden, last = (layer.weight.detach() for layer in model[::2])
    x = torch.eye(5, dtype=torch.float64)
    for weight in hidden:
        x = weight @ x @ weight.T
        p = torch.linalg.eigvalsh(x)[-1] / 2
        x = 4 * p**2 * torch.linalg.inv(4 * p * torch.eye(9) - x)
    expected = torch.linalg.eigvalsh(last @ x @ last.T)[-1].sqrt().item()
    layerwise = layerwise_of(model, (1, 5))
    plan = plan_for(sectors_of(layerwise), Capacity(64, 2**20, 64))
    assert float(root(trial(plan, closed_form(plan), "cpu").block.peak)) == pytest.approx(expected, rel=1e-7)
    assert closed_form_bound(layerwise) < expected


def test_an_operator_with_only_a_scalar_rule_leaves_the_rest_tight():
    before, after = random_mlp(4, 6, 6, 4), random_mlp(4, 6, 2, seed=1)
    apart = [
        Linearised(layerwise_of(part, (1, 4), box)).lipsdp()
        for part, box in [(before, None), (after, (0, 1))]
    ]
    bound = tuned_bound(layerwise_of(nn.Sequential(before, nn.Softmax(1), after), (1, 4)))
    assert float(bound) == pytest.approx(apart[0] * 0.5 * apart[1], rel=0.005)


@pytest.mark.slow
def test_tight_repeats_exactly_and_shows_its_best_bound():
    shown, estimate = [], partial(lipcheck.estimate, random_mlp(3, 8, 8, 2), input_shape=(1, 3))
    default = estimate().network
    with listen(lambda *event: shown.append(event)):
        first = estimate(tight=True).network
    torch.rand(7)
    state = torch.get_rng_state()
    assert estimate(tight=True).network.upper == first.upper < default.upper
    assert torch.get_rng_state().equal(state)
    _, done, total, details = zip(
        *(event for event in shown if event[0] == "Tightening the bound"), strict=True
    )
    assert list(done) == sorted(set(done)) and done[-1] == total[-1]
    bests = [float(detail.split()[-1]) for detail in details if detail]
    assert bests == sorted(bests, reverse=True) and bests[-1] == pytest.approx(first.upper, rel=1e-3)


def test_the_default_bound_scales_as_the_weights_do():
    model = random_mlp(6, 12, 12, 12, 3).double()
    before = closed_form_bound(layerwise_of(model, (1, 6)))
    model[2].weight.data *= 0.37
    assert float(closed_form_bound(layerwise_of(model, (1, 6))) / before) == pytest.approx(0.37, rel=1e-9)


@pytest.mark.slow
def test_the_default_bound_imports_no_compiler(samples):
    code = "import sys, lipcheck; lipcheck.estimate(sys.argv[1]); sys.exit('sympy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, samples / "mlp.onnx"], check=True)


def rows_with_a_best_known_bound():
    if not (folder := os.environ.get("LIPCHECK_CORPUS")):
        return []
    with (Path(folder) / "INDEX.tsv").open() as file:
        return [row for row in csv.DictReader(file, delimiter="\t") if row["best_known"]]


@pytest.mark.slow
@pytest.mark.parametrize("row", rows_with_a_best_known_bound(), ids=lambda row: row["file"])
def test_published_bounds_are_matched_unless_lipsdp_cannot_reach_them(row, corpus):
    upper = lipcheck.estimate(corpus / row["file"], tight=True).network.upper
    assert upper >= float(row["floor"] or 0)
    if upper > 1.01 * float(row["best_known"]):
        out_of_reach = Linearised(layerwise_of(corpus / row["file"], None)).lipsdp_from_below()
        assert 1.01 * float(row["best_known"]) < out_of_reach <= upper <= 1.005 * out_of_reach


@pytest.mark.slow
def test_resnet18():
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).eval()
    network = lipcheck.estimate(model, input_shape=(1, 3, 224, 224), tight=True).network
    assert network.lower < network.upper <= 1e16


def test_directions_of_a_linear_model_need_no_search():
    layerwise = layerwise_of(linear_of([[3.0, 0.0], [0.0, 4.0]]), (1, 2))
    bounds = direction_bounds(layerwise, torch.tensor([[1.0, -1.0]], dtype=torch.float64), tune=True)
    assert 5 <= bounds.item() <= 5 + 1e-9
