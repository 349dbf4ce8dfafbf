"""Whatever a certificate holds, its replay is never below a true slope."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.graph import Box
from lipcheck.nn import Equilibrium, FixedPoint, NeuralODE
from lipcheck.proof.certificate import Certificate
from lipcheck.proof.paths import L1, L2, LINF, NORMS
from lipcheck.proof.problem import Problem, Region
from lipcheck.proof.replay import replay
from lipcheck.search.effort import Effort
from lipcheck.search.lower import steepest_secant
from lipcheck.search.searches import proposer_for
from tests.loops import plain_loop
from tests.models import linear_of, random_mlp
from tests.oracles import jacobian_norm
from tests.random_models import random_model
from tests.seeds import seeds

SEEDS = seeds(5)


def forgeries(array, rng):
    if array.is_floating_point():
        noise = torch.tensor([rng.gauss(0, 1) for _ in range(array.numel())]).reshape(array.shape)
        wild = rng.choice([0.0, -1.0, math.nan, math.inf, -math.inf, 1e300, 1e-300])
        return [array * 0.5, array - 1, array + noise, torch.full_like(array, wild), array.flatten()[1:]]
    return [array - 1, array * rng.choice([0, 2, -1, 2**40]), array.flatten().flip(0), array.double()]


def assert_unforgeable(problem, slope, rng, **effort):
    proposer = proposer_for(Effort(**effort))
    proposer.witness = steepest_secant(problem, proposer.effort, thorough=False) if effort else None
    honest, certificate = replay(problem, proposer.choices), Certificate(proposer.answers)
    assert replay(problem, certificate.choices()).upper.bound == honest.upper.bound
    layers = {node: honest.gains[node][0] for node in honest.layerwise.norms}
    for path, answer in certificate.answers.items():
        for name, array in answer.items():
            for forged in rng.sample(forgeries(array, rng), 2):
                answers = {**certificate.answers, path: {**answer, name: forged}}
                proof = replay(problem, replace(certificate, answers=answers).choices())
                assert proof.upper is None or proof.upper.bound >= slope * (1 - 1e-12), (path, name)
                if name == "level":
                    assert all(
                        float(proof.gains[n][0]) >= float(g) * 0.999
                        for n, g in layers.items()
                        if n in proof.gains
                    )
    return certificate.answers


def steepest(model, shape, lo, hi, norm):
    points = lo + (hi - lo) * torch.rand(4, *shape, dtype=torch.float64)
    return max(jacobian_norm(model.double(), point, norm=norm.order) for point in points)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed):
    model, shape = random_model(seed)
    graph, norm = lipcheck.load(model, input_shape=shape).graph, [L2, L2, LINF, L2, L1][seed % 5]
    region = Region(dict.fromkeys(graph.inputs, Box.of(-1.0, 1.0)) if seed % 2 else {})
    assert_unforgeable(Problem(graph, region, norm), steepest(model, shape, -1, 1, norm), random.Random(seed))


def positive(model):
    """With every neuron active the bound is reached, so that any successful forgery shows."""
    for parameter in model.parameters():
        parameter.data.abs_()
    return model


class Feedback(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear_of([[0.3, 0.2], [0.2, 0.3]])

    def forward(self, z, x):
        return self.layer(z) + x


EXACT = {
    "dense": (lambda: positive(random_mlp(3, 4, 4, 2)), (1, 3)),
    "by frequency": (
        lambda: positive(nn.Sequential(nn.Conv1d(2, 2, 3), nn.ReLU(), nn.Conv1d(2, 1, 3))),
        (1, 2, 900),
    ),
    "equilibrium": (lambda: Equilibrium(2, 3, activation="relu"), (1, 2)),
    "fixed point": (
        lambda: FixedPoint(Feedback()),
        (1, 2),
    ),
    "monotone loop": (
        lambda: nn.Sequential(
            plain_loop(torch.tensor([[0.5, 0], [0, -3]]), torch.eye(2)), linear_of([[1, 1]])
        ),
        (1, 2),
    ),
    "flow": (lambda: NeuralODE(linear_of([[0.3, 0.2], [0.2, 0.3]])), (1, 2)),
}


@pytest.mark.parametrize("kind", EXACT)
def test_networks_whose_bound_is_reached(kind):
    torch.manual_seed(0)
    make, shape = EXACT[kind]
    model = lipcheck.load(make(), input_shape=shape)
    lower = lipcheck.estimate(model).network.lower
    assert_unforgeable(Problem(model.graph), lower, random.Random(0))


@pytest.mark.parametrize("norm", ["2", "inf"])
def test_a_tree_of_splits_and_tuned_slopes(norm):
    torch.manual_seed(1)
    model = random_mlp(2, 8, 8, 2)
    graph = lipcheck.load(model).graph
    problem = Problem(
        graph, Region({graph.inputs[0]: Box.of(-1.0, 1.0)}, is_private=norm == "inf"), NORMS[norm]
    )
    slope = lipcheck.estimate(model, input_range=(-1, 1), norm=norm, gap=0.01).network.lower
    assert "tree" in assert_unforgeable(problem, slope, random.Random(0), gap=0.01)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entries: {"upper": entries["upper"]},
        lambda entries: entries | {"upper": np.float64("nan")},
        lambda entries: entries | {"upper": np.ones(2)},
        lambda entries: entries | {"version": np.int64(3)},
        lambda entries: entries | {"made_for": np.str_("[1")},
        lambda entries: entries | {"layers/0/level": np.array("text")},
        lambda entries: entries | {"layers/0/level": np.array([{}], dtype=object)},
    ],
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    model, path = linear_of([[1.0, 2.0], [3.0, 4.0]]), tmp_path / "c.npz"
    lipcheck.estimate(model, certificate=path)
    np.savez(path, **damage(dict(np.load(path))))
    with pytest.raises(lipcheck.LipcheckError, match=r"damaged|version"):
        lipcheck.verify(model, certificate=path)


def test_a_file_that_is_cut_or_garbled_anywhere_is_refused_or_read_whole(tmp_path):
    path, rng = tmp_path / "c.npz", random.Random(0)
    Certificate({"layers/0": {"level": torch.tensor(2.0).double()}}, 3.0, 0.5).save(path)
    whole = path.read_bytes()
    for _ in range(300):
        place = rng.randrange(len(whole))
        path.write_bytes(whole[:place] + rng.choice([b"", rng.randbytes(1) + whole[place + 1 :]]))
        try:
            assert Certificate.load(path).upper == 3.0
        except lipcheck.LipcheckError as error:
            assert "damaged" in str(error)
