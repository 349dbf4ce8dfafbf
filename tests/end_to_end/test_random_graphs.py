"""No Jacobian or secant of a random network may beat its bound, in either format and any norm."""

import copy

import numpy as np
import pytest
import torch

import lipcheck
from tests.oracles import jacobian_norm
from tests.random_models import random_model
from tests.seeds import seeds

SEEDS = seeds(12)


def steepest_seen(model, shape, lo, hi, norm, extra):
    exact = copy.deepcopy(model).double()
    random = torch.Generator().manual_seed(0)
    draws = torch.rand((4, *shape), generator=random, dtype=torch.float64)
    points = [*(lo + (hi - lo) * draws), *extra]
    slopes = [jacobian_norm(exact, point, norm=norm) for point in points[2:]]
    for a, b in zip(points[::2], points[1::2], strict=True):
        rise, run = (torch.linalg.vector_norm(d, float(norm)) for d in (exact(a) - exact(b), a - b))
        slopes.append((rise / run).item())
    return max(slopes), slopes[-1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_no_slope_beats_the_bound(seed, tmp_path):
    norm, ranged = ("2", "2", "inf", "1")[seed % 4], seed % 3 > 0
    lo, hi = [(-3.0, 3.0), (-1.0, 1.0), (0.2, 0.3)][seed % 3]
    model, shape = random_model(seed, products=ranged)
    torch.onnx.export(
        model, (torch.zeros(shape),), tmp_path / "model.onnx", dynamo=False, opset_version=13 + seed % 7
    )
    options = {"norm": norm, "input_range": (lo, hi) if ranged else None, "witness": tmp_path / "witness.npz"}
    # The exporter folds BatchNorm and rounds constants in float32, which gives a slightly different function.
    for source, given, slack in [(model, shape, 1e-7), (tmp_path / "model.onnx", None, 1e-4)]:
        report = lipcheck.estimate(source, input_shape=given, **options)
        network = report.network
        assert network.status == "certified", network.reasons
        with np.load(tmp_path / "witness.npz") as saved:
            pair = [torch.from_numpy(saved[key]) for key in ("x1", "x2")]
        seen, at_witness = steepest_seen(model, shape, lo, hi, norm, pair)
        assert seen <= network.upper * (1 + slack) + 1e-9
        assert network.lower <= min(network.upper, at_witness * (1 + 100 * slack) + 1e-7)
        assert network.upper <= network.product
        assert not ranged or all(lo <= point.min() and point.max() <= hi for point in pair)
        assert all(layer.lower <= layer.upper for layer in report.layers if layer.lower is not None)
