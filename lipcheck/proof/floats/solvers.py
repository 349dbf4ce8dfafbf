"""Roundoff in the operators that iterate: recurrent layers, and the solvers of implicit ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from lipcheck.graph import Box, Choices, Graph, Node
from lipcheck.graph.box import exact
from lipcheck.ops import Recurrent
from lipcheck.ops.base import largest
from lipcheck.ops.implicit import Body, FixedPointSolution, MonotoneEquilibrium, OdeSolution, QuadraticProgram
from lipcheck.ops.implicit.loop import split_at_drive
from lipcheck.ops.vector import length
from lipcheck.proof.floats.rules import Rule, Step, peak
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.replay import _body_bound
from lipcheck.rounding import float_above

Roundoff = Callable[[Graph, Choices], Callable[[list[Box]], tuple[Box, Tensor]]]
"""Gives, for a graph on boxes of inputs, a box of its output and the l2 length of its roundoff."""

_SPARE = 0.25
"""How far a computed state may lie outside the range of the exact one."""
_TOLERANCES = 100
ASSUMPTION = (
    "Each solver reaches its tolerance everywhere within the radii, and the result of a NeuralODE or a "
    f"ConvexQP is within {_TOLERANCES} times that tolerance."
)


def rule_for(
    node: Node, layerwise: Layerwise, tolerance: float, choices: Choices, body: Roundoff
) -> Rule | None:
    """Each rule gives the l2 length of what the whole result loses, which bounds every entry too."""
    op = node.op
    if isinstance(op, Recurrent):
        return _recurrent(op, node, layerwise, choices)
    if isinstance(op, FixedPointSolution):
        return _driven(op, tolerance, choices, body)
    if isinstance(op, MonotoneEquilibrium):
        return _equilibrium(op, tolerance)
    if isinstance(op, OdeSolution):
        growth = max(1.0, float_above(layerwise.gains(node)[0]))
        return lambda step: _by_tolerance(step, growth * (tolerance + step.precision.unit))
    if isinstance(op, QuadraticProgram):
        # It works in float64, whatever its input.
        return lambda step: (
            _by_tolerance(step, tolerance + op.precision) + step.precision.unit * _length(step.result)
        )
    return None


def _length(sizes: Tensor) -> Tensor:
    return length(sizes.reshape(len(sizes), -1), (1,))[:, 0]


def _by_tolerance(step: Step, tolerance: float) -> Tensor:
    """No proof bounds an adaptive solver's error, so this is an assumption, which the report states."""
    return _TOLERANCES * tolerance * _length(1 + step.result)


def _within_itself(size: Tensor, lost: Callable[[Tensor], Tensor]) -> Tensor:
    """An error e <= lost(size + e), for a `lost` that is increasing and concave, is at most lost(size + s)
    wherever that is below s. Each such bound can then stand for s."""
    spare = size / 4 + 1
    found = lost(size + spare)
    is_within = found < spare
    for _ in range(2):
        found = lost(size + found.where(is_within, spare))
    return found.where(is_within, math.inf)


def _driven(op: FixedPointSolution, tolerance: float, choices: Choices, body: Roundoff) -> Rule:
    """What f computes from x alone is the same in every iteration. Its roundoff therefore acts as a change of
    input, whose gain is far below that of a residual."""
    drive, f = split_at_drive(op.f)
    op, u = FixedPointSolution(f), f.inputs[1]
    alone = Graph((u,), (node := Node("", op, (u,), replace(f.inputs[0])),), (node.output,))
    gain = float_above(_body_bound(Body(alone, 0), choices.at("gain"))) if drive.nodes else 0.0
    in_loop = _fixed_point(float_above(_residual_gain(op, choices)), tolerance, body(f, choices.at("f")))
    in_drive = body(drive, choices.at("drive"))

    def rule(step: Step) -> Tensor:
        box, lost = in_drive([step.boxes[0]])
        return in_loop(replace(step, boxes=[box]), gain * lost)

    return rule


def _residual_gain(op: FixedPointSolution, choices: Choices) -> Decimal:
    written = op.written(op.f.inputs[1].shape)
    bodies = {key: body for key, body in op.bodies.items() if key not in ("x", "drive")}
    bodies |= {"entry": Body(written.loop.entry, 0)} if written else {}
    return op.residual_gain(
        {key: _body_bound(body, choices.at(str(key))) for key, body in bodies.items()}, choices
    )


def _fixed_point(
    gain: float, tolerance: float, roundoff: Callable[[list[Box]], tuple[Box, Tensor]]
) -> Callable[[Step, Tensor], Tensor]:
    """|z - z*| <= gain |f(z) - z|. The solver saw a residual within 2 tol |z|, with f's own roundoff."""

    def rule(step: Step, by_drive: Tensor) -> Tensor:
        def lost(size: Tensor) -> Tensor:
            entries = step.result + (size - _length(step.result)).reshape(
                peak(step.result, step.result).shape
            )
            relative = 2 * tolerance + 4 * step.precision.unit
            # The layer may return f(z), which is rounded once more.
            residual = relative * size + 2 * roundoff([Box(-entries, entries), step.boxes[0]])[1]
            return by_drive + residual * gain

        return _within_itself(_length(step.result), lost)

    return rule


def _equilibrium(op: MonotoneEquilibrium, tolerance: float) -> Rule:
    """The layer iterates y = C (2 act(y) - y) + (I + C) d, with d = U x + b, which contracts by c = |C|.

    So |y - y*| <= (2 tol |y| + roundoff) / (1 - c), where |y| <= 2 c |z| / (1 - c) + |d|. The computed C is
    taken to be within gamma_2n of the exact one in norm.
    """
    c, frobenius = (1.001 * matrix_norm(op.contraction, order).item() for order in (2, "fro"))
    weight, n = op.weight.tensor.double().abs(), len(op.contraction)
    bias = exact(op.bias.tensor if op.bias else 0.0).abs()

    def rule(step: Step) -> Tensor:
        p, drive = step.precision, _length(step.sizes[0] @ weight.T + bias)
        in_drive = (p.gamma(weight.shape[1] + 1) + 2 * p.unit) * drive
        relative = 2 * tolerance + p.gamma(2 * n + 4) * (1 + frobenius) + 2 * p.library

        def lost(size: Tensor) -> Tensor:
            y = 2 * c * size / (1 - c) + drive + math.sqrt(step.node.output.size)
            return (relative * (y + 2 * size + drive) + (1 + c) * in_drive) / (1 - c) + p.unit * size

        return _within_itself(_length(step.result), lost)

    return rule


def _recurrent(op: Recurrent, node: Node, layerwise: Layerwise, choices: Choices) -> Rule:
    """e_t <= A_t e_(t-1) + d, where A_t has the layer's own bounds from one state to the next.

    With T the size of a gate's terms, a gate is within g = (gamma_n + 3 u) T + lib + 4 u. A state of size S
    is then within (S + 4) g, and a GRU's within T g more, as its reset gate multiplies those terms.
    """
    site, states = layerwise.site(node, choices), len(node.inputs) - 1
    carried, lengths = torch.zeros(states, dtype=torch.float64), []
    first = (box.widened(absolute=_SPARE) for box in site.boxes[1:])
    for transition in op._transitions(replace(site, boxes=(site.boxes[0], *first))):
        carried = transition[:, :states] @ carried + 1
        lengths.append(carried)
    spread = _length(torch.cat(lengths)[None]) * math.sqrt(node.inputs[1].size)
    inward, inner = (largest(w.tensor.double().abs().sum(1)) for w in (op.input_weight, op.hidden_weight))
    bias = sum(largest(each.tensor.double().abs()) for each in (op.input_bias, op.hidden_bias) if each)
    n = op.input_weight.shape[1] + op.hidden_weight.shape[1] + 2

    def rule(step: Step) -> Tensor:
        p, (x, h, *c) = step.precision, (size.flatten(1).amax(1) for size in step.sizes)
        state = torch.stack([step.result.flatten(1).amax(1), h, *c]).amax(0) + _SPARE
        terms = inward * x + inner * (state if op.label == "rnn_relu" else h.clamp(min=1) + _SPARE) + bias
        gate = p.gamma(n) * terms + 3 * p.rounding(terms) + p.library + 4 * p.unit
        lost = spread * gate * (1 if op.label.startswith("rnn") else state + 4 + terms * (op.label == "gru"))
        # Only a state that nothing squashes can outgrow the size that was taken for it.
        return lost.where(lost < _SPARE, math.inf) if op.label == "rnn_relu" else lost

    return rule
