"""Code that autograd alone would get wrong is measured right, or refused."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lipcheck
from lipcheck.profiling import onednn
from tests.models import Lambda
from tests.profile.oracle import NORMS, true_slopes


def slopes(model, x, **options):
    return pytest.approx(list(lipcheck.profile(model, data=x, **options).slopes), rel=1e-3)


def descent(x, steps=1):
    z = x
    for _ in range(steps):
        z = z.detach()
        z.requires_grad = True
        with torch.enable_grad():
            (z[:, :1].sin() * x[:, 1:2]).sum().backward()
        z = z + 3 * z.grad
    return z


@pytest.mark.parametrize("steps", [1, 2])
def test_a_forward_that_calls_backward(steps):
    def written_out(x):
        z = x
        for _ in range(steps):
            z = z + F.pad(3 * z[:, :1].cos() * x[:, 1:2], (0, 399))
        return z

    x = torch.randn(3, 400)
    assert slopes(Lambda(lambda x: descent(x, steps)), x) == true_slopes(written_out, x)


def test_a_gradient_that_reattaching_would_change_is_refused():
    def step(x):
        z = x.detach().requires_grad_()
        (z[:, :1] * z[:, :1].detach()).sum().backward()
        return x + z.grad

    with pytest.raises(lipcheck.ModelError, match="takes a gradient"):
        lipcheck.profile(Lambda(step), data=torch.randn(2, 400))


def by_numpy(x):
    return torch.from_numpy(np.asarray(x.detach()).copy())


def unseen(x):
    with torch.inference_mode():
        y = 50 * x
    return y.clone()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


HIDDEN = {
    "one output": lambda x: torch.cat([x, 3 * by_numpy(x)[:, :1]], 1),
    "a peak": lambda x: x / x.abs().max().item(),
    "a mean": lambda x: x + 2 * float(x.mean()),
    "a list of tensors": lambda x: torch.cat([x[0], torch.tensor([3 * x[0, 0]])]),
    "an offset": lambda x: torch.cat([x, 3 * by_numpy(x)[:, :1]], 1) + 1e6,
    "an offset, out of sight": lambda x: 0.1 * x + unseen(x) + 1e8,
    "at a later sample": lambda x: torch.cat([x, 3 * by_numpy(x)[:, :1].relu()], 1),
    "an array": lambda x: (x, (3 * x).detach().numpy()),
    "a list": lambda x: (x, (3 * x).tolist()),
    "a float": lambda x: SimpleNamespace(a=x, b={"sum": x.sum().item()}),
    "clipping": lambda x: 3 * Clipped.apply(x),
    "clipping one output": lambda x: torch.cat([x, 3 * Clipped.apply(x[:, :1])], 1),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_what_autograd_cannot_see_is_refused(name):
    x = torch.randn(2, 400)
    x[:, 0] = torch.tensor([-1, 1])
    with pytest.raises(lipcheck.ModelError, match="would be too low"):
        lipcheck.profile(Lambda(HIDDEN[name]), data=x, norm="inf", max_slope=1.5)


def test_an_output_beside_a_plain_one_can_be_chosen():
    model = Lambda(lambda x: {"scores": 2 * x, "sum": x.sum().item()})
    assert slopes(model, torch.randn(2, 3), until="scores") == [2, 2]


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def solved(x):
    z = torch.zeros_like(x)
    while ((new := 0.5 * z.tanh() + x) - z).norm().item() > 1e-5:
        z = new
    return new


def softmax(x):
    weights = (x - x.max().item()).exp()
    return weights / weights.sum()


def rewritten(x):
    y = x.sin()
    y.data = 1.05 * y.data
    return y


def overwritten(x):
    y = x.tanh()
    y += x
    return y


ORDINARY = {
    "a log": (lambda x: [str(x.tolist()), x.sin()][1], torch.sin),
    "a branch": (lambda x: x.sin() if x.min().item() >= 0 else x.exp(), torch.sin),
    "a shift that cancels": (softmax, lambda x: x.softmax(1)),
    "a test of convergence": (solved, solved),
    "numpy with its gradient": (NumpySine.apply, torch.sin),
    "a copy": (lambda x: x + torch.tensor(x).sin(), lambda x: x + x.sin()),
    "new data": (rewritten, lambda x: 1.05 * x.sin()),
    "an edit of a saved tensor": (overwritten, lambda x: x.tanh() + x),
    "such an edit in a branch": (
        lambda x: overwritten(x) if x[0, 0] else x.tanh() + x,
        lambda x: x.tanh() + x,
    ),
    "a checkpoint": (lambda x: checkpoint(torch.sin, x, use_reentrant=True), torch.sin),
    "saturation": (lambda x: (x + 8).tanh() + 1e-3 * x + 1e3, lambda x: (x + 8).tanh() + 1e-3 * x),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_is_measured(name):
    (fn, same), x = ORDINARY[name], torch.rand(20, 6)
    x[0, 0] = 0
    assert slopes(Lambda(fn), x) == true_slopes(same, x)
    assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)


@pytest.mark.parametrize("norm", NORMS[::2])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", [torch.matmul, torch.mm, torch.spmm, torch.sparse.mm])
def test_sparse_weights(product, layout, norm):
    dense, x = torch.randn(16, 16).relu(), torch.randn(3, 16)
    sparse = dense.to_sparse(layout=layout)
    truth = true_slopes(lambda x: (x @ dense.double().T).tanh(), x, norm)
    assert slopes(Lambda(lambda x: product(sparse, x.T).tanh()), x, norm=norm) == truth


def test_a_large_layer_with_a_bias_for_each_row(monkeypatch):
    monkeypatch.setattr(onednn, "_FEWEST_MULTIPLICATIONS", 0)
    weight, bias, x = torch.randn(5, 4), torch.randn(2, 5), torch.randn(3, 2, 4)
    model = Lambda(lambda x: F.linear(x, weight.to(x), bias.to(x)).tanh())
    assert slopes(model, x) == true_slopes(model, x)


@pytest.mark.parametrize(
    "cast", [torch.Tensor.half, lambda x: x.to(torch.half), lambda x: x.to(dtype=torch.half)]
)
def test_a_half_model_that_casts_its_input(cast):
    layer, x = nn.Sequential(nn.Linear(5, 5), nn.Tanh()).half(), torch.randn(3, 5)
    assert slopes(Lambda(lambda x, f: f(cast(x)), layer), x) == true_slopes(copy.deepcopy(layer), x)


@dataclass(frozen=True, slots=True)
class State:
    parts: tuple
    unused: torch.Tensor


class Cell(nn.Module):
    def forward(self, x, state):
        return 3 * x + 4 * state.parts[0].hidden


def test_a_part_varies_the_tensors_that_it_uses_of_an_object():
    def fn(x, cell):
        a, b = x.sin().chunk(2, 1)
        return cell(a, State((SimpleNamespace(hidden=b),), x))

    result = lipcheck.profile(Lambda(fn, Cell()), data=torch.randn(3, 4), module="layers.0")
    assert result.slopes == pytest.approx([5] * 3)
    assert list(result.input_shapes.values()) == [(1, 2), (1, 2)]
