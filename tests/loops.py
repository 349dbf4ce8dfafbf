"""Equilibrium models as their authors write them, and oracles for z = act(W z + U x)."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from lipcheck.nn import FixedPoint


class Body(nn.Module):
    """Calls `fn(z, x, *layers)`."""

    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, z, x):
        return self.fn(z, x, *self.layers)


def dense(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight.data = weight
    return layer


def monotone_matrix(size, margin=0.5, symmetric=2.0, skew=2.0, spread=0.0):
    """With `spread`, only a multiplier far from I shows that it is monotone."""
    a, b = torch.randn(2, size, size) / math.sqrt(size)
    gap = margin * torch.eye(size) + symmetric**2 * a.T @ a + skew * (b - b.T)
    return torch.eye(size) - (spread * torch.randn(size, 1)).exp() * gap


def plain_loop(w, u, activation=F.relu, **options):
    body = Body(
        lambda z, x, w, u: activation(w(z) + u(x)), dense(w), u if isinstance(u, nn.Module) else dense(u)
    )
    return FixedPoint(body, state_shape=(len(w),), **options)


def mondeq(inputs, size, margin=0.5):
    """Winston and Kolter (2020): W = (1 - m) I - A'A + B - B'."""

    def f(z, x, a, b, u):
        return F.relu((1 - margin) * z - a(z) @ a.weight + b(z) - z @ b.weight + u(x))

    a, b = (dense(torch.randn(size, size) / math.sqrt(size)) for _ in range(2))
    return FixedPoint(Body(f, a, b, nn.Linear(inputs, size)), state_shape=(size,))


def semidefinite_bound(w, u, c):
    """The least bound of any diagonal multiplier on y = C z, by cvxpy."""
    import cvxpy

    w, u, c = (each.detach().double().numpy() for each in (w, u, c))
    multiplier, square = cvxpy.diag(cvxpy.Variable(len(w), nonneg=True)), cvxpy.Variable()
    mixed, driven = multiplier @ (np.eye(len(w)) - w), multiplier @ u
    block = cvxpy.bmat([[mixed + mixed.T - c.T @ c, -driven], [-driven.T, square * np.eye(u.shape[1])]])
    return math.sqrt(cvxpy.Problem(cvxpy.Minimize(square), [(block + block.T) / 2 >> 0]).solve("CLARABEL"))


def steepest_pattern(w, u, c, slopes=(0.0, 1.0), norm=2):
    """The exact constant where U is onto: the largest Jacobian over every corner of the slopes."""
    w, u, c = (each.detach().double() for each in (w, u, c))
    corners = torch.cartesian_prod(*[torch.tensor(slopes).double()] * len(w)).view(-1, len(w), 1)
    jacobians = c @ torch.linalg.solve(torch.eye(len(w)) - corners * w, corners * u)
    return torch.linalg.matrix_norm(jacobians, float(norm)).max().item()
