"""A loop as explicit nodes, so that the layers around it can be bounded together with it.

For slopes of one sign, `monotone` gives dw' M dw <= 2 dw' N du with a diagonal N. Take any F with
F' M F >= (1 - s) I, and write dw = F p and y = F' N du. Then (1 - s) |p|^2 <= 2 p'y, which puts p in a ball:

    dw = F (y + e), where |e| <= |y| (1 + s) / (1 - s).

With F near M^(-1/2) nothing is lost: the ellipsoid then solves the semidefinite programme of the network.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from lipcheck.graph import Const, Node, Op, Site, Unproved, Value
from lipcheck.ops.entrywise import Add, Affine
from lipcheck.ops.implicit.loop import Loop, inlined
from lipcheck.ops.implicit.monotone import System
from lipcheck.ops.layers import Dense
from lipcheck.ops.moves import Concat, Move, Reshape
from lipcheck.rounding import Number, error_of

_MODERATE = 1e100


@dataclass(frozen=True, eq=False)
class _Anywhere(Op):
    """Some de with |de| <= gain |dy|. It is never run."""

    gain: float
    kind = "other"
    label = "loop"

    def gains(self, site: Site) -> Sequence[Number]:
        return [self.gain]


@dataclass(frozen=True, eq=False)
class Scattering:
    """L, and from it N, F' and F. On a torus F is diagonal too, and all three are shaped as channels."""

    multiplier: Tensor
    weights: Const
    there: Const
    back: Const
    spread: float = 1.0

    @staticmethod
    def of(system: System, multiplier: Tensor, factor: Tensor, spread: float = 1.0) -> Scattering:
        weights = (multiplier * (system.lo + system.hi))[: system.states]
        if factor.dim() == 1:
            weights, factor = (each.view(-1, *[1] * system.spatial_axes) for each in (weights, factor))
        return Scattering(
            multiplier,
            Const(weights),
            Const(factor if system.axis == 1 else factor.t()),
            Const(factor),
            spread,
        )

    @property
    def constants(self) -> tuple[Const, ...]:
        return self.weights, self.there, self.back


def can_scatter(loop: Loop, system: System) -> bool:
    is_plain = all(node.op.kind != "implicit" for node in loop.opened.nodes)
    return is_plain and not (system.lo * system.hi).any()


def inverse_root(margin: Tensor) -> Tensor:
    """An F with F' M F near I. Raises Unproved."""
    lower, failed = torch.linalg.cholesky_ex(margin)
    if failed:
        raise Unproved
    return torch.linalg.solve_triangular(lower.T, torch.eye(len(margin), dtype=margin.dtype), upper=True)


def dense_scattering(system: System, multiplier: Tensor) -> Scattering:
    """s is the distance of F' M F from I. Raises Unproved."""
    margin = system.sides(system.feedback(torch.tensor([0]))[0], multiplier)[0]
    sizes, factor = system.size_sides(multiplier)[0], inverse_root(margin)
    slack = matrix_norm(factor.T @ margin @ factor - torch.eye(len(margin))) * (1 + system.error)
    slack = (slack + 2 * system.error * matrix_norm(factor.abs().T @ sizes @ factor.abs())).item()
    if not (slack < 0.5 and (multiplier > 1 / _MODERATE).all() and (sizes < _MODERATE).all()):
        raise Unproved
    return Scattering.of(system, multiplier, factor, (1 + slack) / (1 - slack) * (1 + error_of(3)))


def diagonal_scattering(system: System, multiplier: Tensor, gain: float | Tensor) -> Scattering:
    """From a proved I + N^2 <= g M, which is F' M F >= I for F^2 = g / (1 + N^2) and any F above that."""
    squares = (multiplier * (system.lo + system.hi))[: system.states].square()
    return Scattering.of(system, multiplier, (gain / (1 + squares)).sqrt() * (1 + error_of(8)))


def scattered(node: Node, loop: Loop, axis: int | None, by: Scattering) -> list[Node]:
    """Nodes from the same input to the same output, whose differences include all of the node's."""
    nodes: list[Node] = []

    def apply(op: Op, *inputs: Value) -> Value:
        nodes.append(Node(node.name, op, inputs, Value(node.name, op.shape_for(*(x.shape for x in inputs)))))
        return nodes[-1].output

    drives = list(inlined(loop.drive, node.inputs, nodes))
    if axis is None:
        drives = [apply(Reshape((1, each.size)), each) for each in drives]
    along = (1 if axis is None else axis) % len(drives[0].shape)
    u = apply(Concat(along), *drives) if drives[1:] else drives[0]
    there, back = (Affine(each) if axis == 1 else Dense(each, None) for each in (by.there, by.back))
    y = apply(there, apply(Affine(by.weights, rounded=True), u))
    w = apply(back, apply(Add(), y, apply(_Anywhere(by.spread), y)))
    lengths, states = [each.shape[along] for each in drives], []
    for state, start, length in zip(loop.states, accumulate(lengths, initial=0), lengths, strict=False):
        part = (
            apply(Move(partial(torch.narrow, dim=along, start=start, length=length), "slice"), w)
            if drives[1:]
            else w
        )
        states.append(part if part.shape == state.shape else apply(Reshape(state.shape), part))
    (z,) = inlined(loop.readout, [*node.inputs, *states], nodes)
    return [*nodes, Node(node.name, Affine(), (z,), node.output)]
