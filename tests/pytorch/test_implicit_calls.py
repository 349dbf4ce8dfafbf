"""An implicit layer is bounded as it stands at each call, and only if its argument is all that it reads."""

import math

import pytest
import torch
from torch import nn
from torch.func import functional_call

import lipcheck
from lipcheck.nn import ConvexQP, Equilibrium, FixedPoint, NeuralODE
from tests.models import Lambda, linear_of
from tests.pytorch.recording import network_of, slope_of

ROW = (1, 2)


class Cell(nn.Module):
    """Calls `fn(self, z)` or `fn(self, z, x)`."""

    def __init__(self, fn, inner=None):
        super().__init__()
        self.fn, self.inner, self.kept = fn, inner, torch.zeros(ROW)

    def forward(self, *arguments):
        return self.fn(self, *arguments)


def with_context(x, layer):
    layer.f.kept = 100 * x
    return layer(x)


def with_written_context(x, layer):
    layer.f.kept[:, 0] = 100 * x[:, 0]
    return layer(torch.ones_like(x))


def replacing(name, make):
    return lambda x, layer: functional_call(layer, {name: make(x)}, x)


def with_duration(x, layer):
    layer.t1 = x.sum().abs()
    return layer(x)


READS_MORE = {
    "flow": (with_context, lambda: NeuralODE(Cell(lambda f, z: f.kept - z))),
    "fixed point": (with_context, lambda: FixedPoint(Cell(lambda f, z, x: z / 2 + f.kept))),
    "returned as it is": (with_context, lambda: FixedPoint(Cell(lambda f, z, x: f.kept))),
    "as a number": (with_context, lambda: FixedPoint(Cell(lambda f, z, x: z / 2 + f.kept.sum().item()))),
    "written in part": (with_written_context, lambda: FixedPoint(Cell(lambda f, z, x: z / 2 + f.kept))),
    "duration": (with_duration, lambda: NeuralODE(Cell(lambda f, z: -z))),
    "constraint": (
        replacing("h", lambda x: 100 * x[0]),
        lambda: ConvexQP(torch.eye(2), G=torch.eye(2), h=torch.ones(2)),
    ),
    "feedback": (replacing("feedback", lambda x: x.T @ x), lambda: Equilibrium(2, 2)),
    "bias": (replacing("input.bias", lambda x: 100 * x[0]), lambda: Equilibrium(2, 2)),
}


def assert_unsupported(model, reason):
    report = lipcheck.estimate(model, input_shape=ROW)
    assert report.network.status == "unsupported" and report.network.upper is None
    assert reason in str(report.to_dict())


@pytest.mark.parametrize("case", READS_MORE)
def test_a_layer_that_reaches_the_input_another_way_has_no_bound(case):
    call, build = READS_MORE[case]
    assert_unsupported(Lambda(call, build()), "besides its argument")


def test_a_layer_that_edits_its_argument_has_no_bound():
    layer = FixedPoint(Cell(lambda f, z, x: z / 2 + x.clamp_(-1, 1)))
    assert_unsupported(Lambda(lambda x, layer: layer(x) + x, layer), "edits its argument")


def keeping(f, z, x):
    f.kept = 100 * x
    return z / 2 + x


def test_a_value_kept_by_f_has_no_bound_only_where_it_is_used():
    layer = FixedPoint(Cell(keeping))
    assert network_of(layer, ROW).upper == pytest.approx(2)
    assert_unsupported(Lambda(lambda x, layer: layer(x) + layer.f.kept, layer), "from inside")


def test_a_constant_context_is_part_of_the_layer():
    def call(x, layer):
        layer.f.kept = torch.full(ROW, 3.0)
        return layer(x)

    model = Lambda(call, FixedPoint(Cell(lambda f, z, x: z / 2 + f.kept * x)))
    assert network_of(model, ROW).upper == pytest.approx(6)


def test_each_call_has_its_own_duration():
    def call(x, layer):
        for layer.t1 in (0.1, 3.0):
            x = layer(x)
        return x

    model = Lambda(call, NeuralODE(linear_of(torch.eye(2))))
    assert network_of(model, ROW).upper == pytest.approx(math.exp(3.1))


def test_each_call_has_its_own_weights():
    def call(x, layer):
        weights = [{"input.weight": scale * torch.eye(2).to(x)} for scale in (0.1, 50)]
        return sum(functional_call(layer, each, x) for each in weights)

    layer = Equilibrium(2, 2, activation="identity")
    nn.init.zeros_(layer.feedback)
    assert network_of(Lambda(call, layer), ROW).upper == pytest.approx(50.1)


def test_weights_that_are_edited_around_a_call_count_as_they_were_then():
    def call(x, layer):
        layer.f.inner.weight.data.mul_(16)
        z = layer(x)
        layer.f.inner.weight.data.div_(16)
        return z

    layer = FixedPoint(Cell(lambda f, z, x: z / 2 + f.inner(x), linear_of(torch.eye(2))))
    assert network_of(Lambda(call, layer), ROW).upper == pytest.approx(32)


def test_a_layer_inside_another_is_bounded():
    inner = ConvexQP(torch.eye(2) / 5)
    layer = FixedPoint(Cell(lambda f, z, x: z / 2 + f.inner(x), inner))
    assert network_of(layer, ROW).upper == pytest.approx(slope_of(layer, ROW))


def test_a_sibling_that_f_reaches_through_a_closure_is_bounded():
    """The sibling's output is 0 at every input that a recording tries."""
    sibling = Equilibrium(2, 2)
    sibling.input = linear_of(torch.eye(2), [-500, -500])
    nn.init.zeros_(sibling.feedback)
    layer = FixedPoint(lambda z, x: z / 2 + sibling(x))
    assert network_of(Lambda(lambda x, layer, _: layer(x), layer, sibling), ROW).upper == pytest.approx(2)


def test_f_stays_in_the_mode_that_the_model_chose():
    class KeepsTraining(nn.Sequential):
        def train(self, mode=True):
            return super().train(True)

    layer = FixedPoint(Cell(lambda f, z, x: z / 2 + (100 if f.training else 1) * x))
    assert network_of(layer, ROW).upper == pytest.approx(2)
    assert network_of(KeepsTraining(layer), ROW).upper == pytest.approx(200)


@pytest.mark.parametrize(
    "use",
    [
        lambda z, layer: z if layer.iterations < 30 else 0 * z,
        lambda z, layer: z if layer.converged.all() else 0 * z,
        lambda z, layer: z + layer.residual,
    ],
)
def test_the_figures_of_a_solve_depend_on_the_input(use):
    layer = Equilibrium(2, 2)
    layer(torch.ones(ROW))
    before = layer.iterations
    assert network_of(Lambda(lambda x, layer: use(layer(x), layer), layer), ROW).status == "unsupported"
    assert layer.iterations is before


class Rescaled(ConvexQP):
    def _terms(self):
        return [each / 50 for each in super()._terms()]


class Named(ConvexQP):
    def extra_repr(self):
        return "mine"


def test_a_layer_whose_code_was_changed_is_not_taken_for_the_original():
    assert_unsupported(Rescaled(torch.eye(2)), "replaces '_terms'")
    layer = Equilibrium(2, 2)
    layer.activation.forward = lambda y: 50 * y.relu()
    assert_unsupported(layer, "replaces 'activation.forward'")
    assert network_of(Named(torch.eye(2)), ROW).upper == pytest.approx(1)


@pytest.mark.parametrize(
    ("constraints", "status"),
    [
        ({"G": [[1, 1], [-1, -1]], "h": [0.1, -0.1]}, "certified"),
        ({"G": [[1, 1], [-1, -1]], "h": [1, -1 - 1e-8]}, "unsupported"),
        ({"G": [[0, 0]], "h": [-1]}, "unsupported"),
        ({"A": [[1, 0], [0, 1]], "b": [1, 1], "G": [[1, 1]], "h": [1]}, "unsupported"),
    ],
)
def test_a_programme_needs_a_feasible_point(constraints, status):
    assert network_of(ConvexQP(torch.eye(2), **constraints), ROW).status == status


def test_a_loosely_solved_fixed_point_is_certified_at_its_exact_solution():
    layer = FixedPoint(Cell(lambda f, z, x: (z / 2 + x).tanh()), solver="iterate", max_iter=12, tol=1e-3)
    data = torch.tensor([[1.0, -1]]), torch.tensor([0])
    result = lipcheck.certify(layer, data=data, radius=0.01, input_shape=ROW)
    assert result.certified_accuracy == 1


def test_a_duration_may_be_a_parameter():
    layer = NeuralODE(linear_of(torch.eye(2)))
    layer.t1 = nn.Parameter(torch.tensor(2.0))
    assert network_of(layer, ROW).upper == pytest.approx(math.exp(2))


@pytest.mark.parametrize("place", [0, 1, -1])
def test_features_that_a_hook_collects_inside_f_are_no_constants(place):
    features = []

    def call(x, layer):
        features.clear()
        return layer(x) + features[place]

    layer = FixedPoint(Cell(lambda f, z, x: z / 2 + f.inner(x) / 100, linear_of(100 * torch.eye(2))))
    layer.f.inner.register_forward_hook(lambda _, __, output: features.append(output))
    assert network_of(layer, ROW).upper == pytest.approx(2)
    assert_unsupported(Lambda(call, layer), "from inside")
