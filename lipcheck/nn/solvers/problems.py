"""What a solver is given: a map on rows, and what is known of its Jacobian."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Factors:
    """The LU factors of I - J: one matrix for each sample, or one that all share."""

    lu: Tensor
    pivots: Tensor
    transposed: bool = False

    @classmethod
    def of(cls, jacobian: Tensor) -> "Factors":
        matrix = -jacobian
        matrix.diagonal(dim1=-2, dim2=-1).add_(1)
        return cls(*torch.linalg.lu_factor_ex(matrix)[:2])

    def transpose(self) -> "Factors":
        return Factors(self.lu, self.pivots, not self.transposed)

    def solve(self, rows: Tensor) -> Tensor:
        """(I - J)^-1 applied to each row. Where I - J is singular the row comes back as it is."""
        shared = self.lu.ndim == 2
        columns = rows.T if shared else rows[..., None]
        solved = torch.linalg.lu_solve(self.lu, self.pivots, columns, adjoint=self.transposed)
        solved = solved.T if shared else solved[..., 0]
        return torch.where(solved.sum(1, keepdim=True).isfinite(), solved, rows)


class Equation:
    """z = step(z) for any differentiable map of (samples, size) rows."""

    def __init__(self, step: Map) -> None:
        self._step = step
        self.factors: Factors | None = None  # the latest, kept for the backward pass

    def step(self, z: Tensor) -> Tensor:
        return self._step(z)

    def jacobians(self, z: Tensor) -> Tensor:
        """Each sample's Jacobian. One shift moves all samples, so that the map still sees a whole batch."""
        return torch.func.jacfwd(lambda shift: self.step(z + shift))(z.new_zeros(z.shape[1]))

    def shared_jacobian(self, z: Tensor) -> Tensor | None:
        """A rough Jacobian for the whole batch, or None if it would cost more than it saves.

        Each sample supplies other columns, so that it takes size / samples steps.
        """
        samples, size = z.shape
        if size > 64 * samples:
            return None
        reach = z.abs().amax(1, keepdim=True)
        reach = torch.where(reach > 0, reach, 1) * torch.finfo(z.dtype).eps ** (1 / 3)
        image = self.step(z)
        shifts = torch.eye(size + -size % samples, size, dtype=z.dtype, device=z.device).split(samples)
        return torch.cat([(self.step(z + reach * shift) - image) / reach for shift in shifts])[:size].T


class Adjoint(Equation):
    """u = gradient + J^T u, with J^T taken from the tape that leads from `state` to `image`."""

    def __init__(self, state: Tensor, image: Tensor, gradient: Tensor) -> None:
        super().__init__(lambda u: gradient + self._pull(u))
        self.state, self.image = state, image

    def _pull(self, u: Tensor) -> Tensor:
        rows = u.reshape_as(self.image)
        (pulled,) = torch.autograd.grad(self.image, self.state, rows, retain_graph=True, allow_unused=True)
        return torch.zeros_like(u) if pulled is None else pulled.reshape_as(u)

    def jacobians(self, z: Tensor) -> Tensor:
        basis = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
        return torch.stack([self._pull(each.expand_as(z)) for each in basis], dim=2)


class Recurrence(Equation):
    """z = activation(W z + injection), for an elementwise activation. Its Jacobian is diag(slopes) W."""

    def __init__(self, weight: Tensor, injection: Tensor, activation: Map) -> None:
        super().__init__(lambda z: activation(torch.addmm(injection, self.feed(z), weight.T)))
        self.weight, self.injection, self.activation = weight, injection, activation

    def feed(self, z: Tensor) -> Tensor:
        """What W multiplies, given the state."""
        return z

    def feed_of(self, columns: slice) -> Map:
        """`feed` for these columns of the state alone."""
        return self.feed

    def activation_of(self, columns: slice) -> Map:
        return self.activation

    def slopes(self, z: Tensor) -> Tensor:
        return slopes_at(self.activation, torch.addmm(self.injection, z, self.weight.T))

    def jacobians(self, z: Tensor) -> Tensor:
        return self.slopes(z)[:, :, None] * self.weight

    def shared_jacobian(self, z: Tensor) -> Tensor:
        return self.slopes(z).mean(0)[:, None] * self.weight


class Reflection(Recurrence):
    """r = 2 act(W r + drive) - W r. A drive that `act` cuts off leaves r small, however large it is."""

    def __init__(self, weight: Tensor, drive: Tensor, act: Map) -> None:
        super().__init__(weight, torch.zeros_like(drive), partial(_reflected, act, drive))
        self.drive, self.act = drive, act

    def activation_of(self, columns: slice) -> Map:
        return partial(_reflected, self.act, self.drive[:, columns].contiguous())


def _reflected(act: Map, drive: Tensor, fed: Tensor) -> Tensor:
    return 2 * act(fed + drive) - fed


class RecurrenceAdjoint(Recurrence):
    """u = W^T (gradient + slopes u), whose Jacobian is the transpose of its recurrence's."""

    def __init__(self, weight: Tensor, slopes: Tensor, gradient: Tensor) -> None:
        super().__init__(weight.T, torch.zeros_like(gradient), lambda u: u)
        self._slopes, self.gradient = slopes, gradient

    def feed(self, z: Tensor) -> Tensor:
        return torch.addcmul(self.gradient, self._slopes, z)

    def feed_of(self, columns: slice) -> Map:
        return partial(
            torch.addcmul, self.gradient[:, columns].contiguous(), self._slopes[:, columns].contiguous()
        )

    def jacobians(self, z: Tensor) -> Tensor:
        return self.weight * self._slopes[:, None, :]

    def shared_jacobian(self, z: Tensor) -> Tensor:
        return self.weight * self._slopes.mean(0)


def lengths(rows: Tensor) -> Tensor:
    """The l2 norm of each row, also where the squares would underflow or overflow."""
    plain = torch.linalg.vector_norm(rows, dim=1)
    if torch.equal(plain, plain.clamp(1e-15, 1e15)):
        return plain
    largest = rows.abs().amax(1).clamp_min_(torch.finfo(rows.dtype).tiny)
    return torch.linalg.vector_norm(rows / largest[:, None], dim=1) * largest


def slopes_at(activation: Map, point: Tensor) -> Tensor:
    """The derivative of an elementwise function, whatever the caller's grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        point = point.detach().clone().requires_grad_()
        return torch.autograd.grad(activation(point.clone()).sum(), point)[0]
