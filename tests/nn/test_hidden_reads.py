"""What f reads out of Python's sight, or what changes before the backward pass, against closed forms."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from lipcheck.errors import UsageError
from lipcheck.nn import ConvexQP, FixedPoint, NeuralODE
from tests.models import linear_of
from tests.nn.test_fixed_point import assert_matches_unrolling, matrix, unrolled
from tests.nn.test_ode import Field

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

SCRIPT = torch.jit.CompilationUnit("""
def drive(z, c):
    return c - z

def gate(z, g):
    return z * g

def add_gated(h, z, g):
    h.add_(z * g)
""")
GAIN = 1 - math.exp(-1)
"""Of z(1) in c, where dz/dt = c - z."""


class Driven(nn.Module):
    def __init__(self):
        super().__init__()
        self.context = torch.zeros(1)

    def forward(self, z):
        return self.context - z


def flow_of(f):
    return NeuralODE(f, resolution=1, tol=1e-5)


@pytest.mark.parametrize("factor", [None, 3.0])
@pytest.mark.parametrize("whole", [False, True])
def test_a_context_that_only_torchscript_reads(whole, factor):
    f = torch.jit.script(Driven()) if whole else Field(lambda f, t, z: SCRIPT.drive(z, f.context))
    leaf = torch.ones(1, requires_grad=True)
    f.context = context = factor * leaf if factor else leaf
    gradients = torch.autograd.grad(flow_of(f)(torch.zeros(1)), [context, leaf])
    assert torch.cat(gradients).tolist() == pytest.approx([GAIN, (factor or 1) * GAIN], rel=1e-4)


def test_a_weight_behind_a_context_that_torchscript_reads_counts_once():
    f = Field(lambda f, t, z: SCRIPT.drive(z, f.context) + f.layer.weight, linear_of([[1.0]]))
    f.context = 2 * f.layer.weight
    flow_of(f)(torch.zeros(1, 1)).backward()
    assert f.layer.weight.grad.item() == pytest.approx(3 * GAIN, rel=1e-4)


def test_a_computed_tensor_that_cannot_be_found_is_an_error():
    context = 2 * torch.ones(1, requires_grad=True)
    with pytest.raises(UsageError, match="attribute of f"):
        flow_of(lambda z: SCRIPT.drive(z, context))(torch.zeros(1))


@pytest.mark.parametrize(
    ("weight", "before", "change"),
    [
        (0.0, torch.ones(1), lambda box: box["u"].fill_(-5)),
        (0.0, torch.ones(1), lambda box: box.update(u=torch.zeros(1))),
        (1.0, torch.ones(1, requires_grad=True), lambda box: box.update(u=box["u"].clone())),
        (1.0, torch.ones(1), lambda box: box["u"].data.mul_(1.002)),
        (1.0, 1.0, lambda box: box.update(u=1.002)),
    ],
)
def test_a_context_that_has_changed_is_an_error_though_it_does_not_show_at_first(weight, before, change):
    box, weight = {"u": before}, torch.tensor(weight, requires_grad=True)
    end = flow_of(lambda t, z: weight * t.sin() * box["u"] - z)(torch.zeros(1))
    change(box)
    with pytest.raises(UsageError, match="has changed"):
        end.backward()


def test_a_context_that_was_replaced_in_a_scripted_module_is_an_error():
    f = torch.jit.script(Driven())
    f.context = torch.ones(1, requires_grad=True)
    end = flow_of(f)(torch.zeros(1))
    f.context = torch.ones(1, requires_grad=True)
    with pytest.raises(UsageError, match="has changed"):
        end.backward()


def test_what_f_edits_or_caches_itself_is_no_change():
    f = Field(
        lambda f, t, z: (f.calls.add_(1), f.layer(z))[1], parametrizations.weight_norm(linear_of([[-1.0]]))
    )
    f.calls, x = torch.tensor(0), torch.ones(1, requires_grad=True)
    with parametrize.cached():
        total = flow_of(f)(x) + flow_of(f)(x)
    total.backward()
    length = f.layer.parametrizations.weight.original0
    assert [x.grad.item(), length.grad.item()] == pytest.approx([2 / math.e, -2 / math.e], rel=1e-4)


@pytest.mark.parametrize(
    "cell",
    [
        lambda h, z, g: h + SCRIPT.gate(z, g),
        lambda h, z, g: h + SCRIPT.gate(h, g),
        lambda h, z, g: (SCRIPT.add_gated(h, z, g), h)[1],
    ],
)
def test_a_fixed_point_trains_a_scripted_gate_that_starts_at_zero(cell):
    weight, gate = matrix(3, 0.4), nn.Parameter(torch.zeros(3).double())
    layer = FixedPoint(lambda z, x: torch.tanh(cell(z @ weight + x, z, gate)))
    layer.gate = gate
    assert_matches_unrolling(layer, torch.randn(2, 3).double(), steps=30)


def test_a_fixed_point_and_a_programme_keep_the_context_of_each_call():
    box, x = {}, torch.tensor([-3.0], requires_grad=True)
    fixed, programme = FixedPoint(lambda z, x: box["u"] * z + x), ConvexQP([[1]], G=[[1]], h=[9])
    ours = exact = 0
    for u in (0.25, -0.5):
        box["u"] = torch.tensor(u)
        programme.Q.fill_(1 + u)
        ours = ours + fixed(x) + programme(x)
        exact = exact + unrolled(fixed.f, x, 30) - x / (1 + u)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (ours, exact)))
