"""The lead that a score needs to stay ahead through a final softmax, sigmoid or tanh.

Those keep the order in real arithmetic. In floats they can round two scores to one, and a tie goes to the
first class.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import Box, Node
from lipcheck.graph.arithmetic import Arithmetic
from lipcheck.ops import Activation, LogSoftmax, Softmax, activations
from lipcheck.proof.floats.precision import Precision, casts


@dataclass(frozen=True, eq=False)
class Ties:
    steps: Sequence[Node]
    """From the scores to the model's output."""
    arithmetic: Arithmetic

    @property
    def saturates(self) -> bool:
        """Whether the lead depends much on where the scores lie."""
        return any(isinstance(node.op, Activation) for node in self.steps)

    def lead(self, own: Box, rivals: Box) -> Tensor:
        """If the own score exceeds every rival's by more than this, its output is strictly the largest."""
        return self._lead(0, own, rivals).nan_to_num(math.inf, math.inf).expand_as(rivals.lo)

    def _lead(self, place: int, own: Box, rivals: Box) -> Tensor:
        if place == len(self.steps):
            return torch.zeros_like(rivals.lo)
        node = self.steps[place]
        op, n, p = node.op, node.output.size, Precision.of(self.arithmetic.of(node.output)[0])
        cast = casts(self.arithmetic, node.output) or Precision.of()
        unit, tiny = p.unit + 2 * cast.unit, p.tiny + cast.tiny
        if isinstance(op, Activation):
            slip = p.library + unit + tiny
            after = self._lead(
                place + 1, *(op.curve.values(box).widened(absolute=slip) for box in (own, rivals))
            )
            return _through_curve(op, after + 2 * slip, own, rivals)
        if isinstance(op, Softmax):
            # All entries share one divisor. The largest is at least 1 / n, and a rival's is exp(-lead) of it.
            every = Box.of(torch.zeros_like(rivals.lo), 1.25)
            share = 2 * p.library + 8 * unit + 2 * n * (self._lead(place + 1, every, every) + 2 * tiny)
            return -torch.log1p(-share) * (1 + unit)
        if isinstance(op, LogSoftmax):
            # All entries lose one number, which is within u |scores| + 1 of the logarithm of the sum.
            size = math.log(n) + 1 + unit * own.magnitude
            every = Box.of(torch.full_like(rivals.lo, -math.inf), size)
            lead = (self._lead(place + 1, every, every) + 4 * unit * size + 2 * tiny) * (1 + 4 * unit)
            return lead + 4 * p.working.unit * own.magnitude
        if not cast.unit:
            return self._lead(place + 1, own, rivals)
        slips = [cast.rounding(box.magnitude) for box in (own, rivals)]
        return self._lead(place + 1, own.widened(absolute=slips[0]), rivals.widened(absolute=slips[1])) + sum(
            slips
        )


def _through_curve(op: Activation, gap: Tensor, own: Box, rivals: Box) -> Tensor:
    """Scores a > b with f(a) - f(b) <= gap both lie between f^-1(f(least a) - gap) and f^-1(f(most b) + gap).

    The slope of f is least at one of those ends, and a - b is at most the gap over that slope.
    """
    curve = op.curve
    inverse = torch.atanh if curve is activations.TANH else torch.logit
    # Twice the gap leaves room for the rounding of f and its inverse where f is nearly flat.
    top = inverse((curve.fn(rivals.hi) + 2 * gap).clamp(*curve.span)).minimum(own.hi)
    bottom = inverse((curve.fn(own.lo) - 2 * gap).clamp(*curve.span)).maximum(rivals.lo)
    slope = curve.pieces[0]
    assert callable(slope)
    return (1.01 * gap / slope(top).minimum(slope(bottom))).minimum((1.01 * (top - bottom)).clamp(min=0))
