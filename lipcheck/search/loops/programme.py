"""The semidefinite programme of a loop, in which each neuron has one variable:

    minimise r, with Z = P'LQ + Q'LP + r E - C'C positive definite and the diagonal L positive.

The columns are the neurons and then the inputs, and E picks the inputs. The variables are L and then r.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget


def step_work(frequencies: int, neurons: int, columns: int) -> float:
    return (
        frequencies * columns * (8 * columns**2 + 6 * neurons * (neurons + columns)) + budget.LOOP_STEP_WORK
    )


@dataclass(frozen=True, eq=False)
class Programme:
    """`p` and `q` are (frequency, neuron, column), and `cost` is C'C."""

    p: Tensor
    q: Tensor
    cost: Tensor
    first_input: int

    @staticmethod
    def of(feedback: Tensor, inward: Tensor, outward: Tensor, lo: Tensor, hi: Tensor) -> Programme:
        """v = feedback w + inward x, and y = outward (w, x). Directions of x that nothing reads go."""
        count = len(lo)
        read = torch.cat([inward, outward[:, count:][outward[:, count:].any(1)]])
        basis = torch.linalg.qr(read.T).Q if read.shape[1] > len(read) else torch.eye(read.shape[1]).to(read)
        totals = torch.cat([feedback, (inward @ basis).to(feedback).expand(len(feedback), -1, -1)], 2)
        outputs = torch.cat([outward[:, :count], outward[:, count:] @ basis], 1)
        own = torch.eye(*totals.shape[1:]).to(totals)
        return Programme(own - lo[:, None] * totals, own - hi[:, None] * totals, outputs.T @ outputs, count)

    @property
    def step_work(self) -> float:
        return step_work(*self.p.shape) * (4 if self.p.is_complex() else 1)

    def linear_part(self, point: Tensor) -> Tensor:
        """Z + C'C."""
        mixed = self.p.mH @ (point[:-1, None] * self.q)
        matrix = mixed + mixed.mH
        matrix.diagonal(0, 1, 2)[:, self.first_input :] += point[-1]
        return matrix

    def pairings(self, matrix: Tensor) -> Tensor:
        """The adjoint of `linear_part`."""
        by_neuron = ((self.p @ (matrix + matrix.mH)) * self.q.conj()).real.sum((0, 2))
        return torch.cat([by_neuron, matrix.diagonal(0, 1, 2)[:, self.first_input :].real.sum()[None]])

    def schur_complement(self, x: Tensor, y: Tensor) -> Tensor:
        """The matrix of d -> pairings(x linear_part(d) y). It is cheap, as each neuron has rank 2."""

        def blocks(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            left = self.p @ matrix
            return left @ self.p.mH, left @ self.q.mH, self.q @ matrix @ self.q.mH

        (xpp, xpq, xqq), (ypp, ypq, yqq), first = blocks(x), blocks(y), self.first_input
        crossed, last = (xpq * ypq.mT).real.sum(0), self.pairings(x[..., first:] @ y[:, first:])
        matrix = last.repeat(len(last), 1)
        matrix[:-1, :-1] = crossed + crossed.T + (xpp * yqq.mT + xqq * ypp.mT).real.sum(0)
        matrix[:, -1] = last
        return matrix
