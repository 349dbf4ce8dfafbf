"""Fits the new layers so that the model's outputs stay those of the original. No other weight changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.linalg import matrix_norm

from lipcheck.errors import RewriteError
from lipcheck.graph import EVERYTHING, Const, Graph, Site, Value, run_batch
from lipcheck.nn.equilibrium import contraction_of, recurrent_weight, respond
from lipcheck.ops.implicit import MonotoneEquilibrium
from lipcheck.progress import track
from lipcheck.rewrite.implicit.candidates import Replacement, with_replacements
from lipcheck.rounding import float_above
from lipcheck.search.effort import Effort
from lipcheck.search.searches import proposer_for

BATCH = 128
RATE = 0.02
NOISE = 0.3


class _Student(nn.Module):
    """A layer in training. It sees standardised inputs, so that one learning rate suits every model."""

    def __init__(self, op: MonotoneEquilibrium, inputs: Tensor, limit: float | None) -> None:
        super().__init__()
        rows = inputs.flatten(0, -2)
        self.op, self.limit = op, limit
        self.centre, self.deviation = rows.mean(0), _deviation(rows)
        self.layer = op.module().to(rows)
        self.layer.tol = 1e-3
        with torch.no_grad():
            self.scale = self.layer.input(rows).square().mean().sqrt().clamp(min=1e-20)
            self.layer.input.bias.copy_(self.layer.input(self.centre) / self.scale)
            self.layer.input.weight.mul_(self.deviation / self.scale)

    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """U, b and C. With a limit, U is shrunk to meet it."""
        contraction = contraction_of(self.layer.feedback)
        weight = self.layer.input.weight * (self.scale / self.deviation)
        if self.limit is not None:
            steepest = self.op.activation.curve.slopes(EVERYTHING).hi.item()
            gain = _plain_gain(steepest * recurrent_weight(contraction), steepest * weight)
            weight = weight * (self.limit / gain).clamp(max=1)
        return weight, self.scale * self.layer.input.bias - weight @ self.centre, contraction

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, contraction = self.weights()
        return respond(self.layer, x @ weight.T + bias, contraction)

    def finished(self) -> MonotoneEquilibrium:
        """In the stored dtype, and proved to meet the limit there."""
        dtype = self.op.weight.tensor.dtype
        weight, bias, feedback = (
            Const(each.detach().cpu().to(dtype)) for each in (*self.weights()[:2], self.layer.feedback)
        )
        op = replace(self.op, weight=weight, bias=bias, feedback=feedback)
        while self.limit is not None and (gain := proved_gain(op)) >= self.limit:
            factor = self.limit / gain * (1 - max(1e-6, torch.finfo(dtype).eps))
            op = replace(op, weight=Const(op.weight.tensor * factor))
        return op


def _plain_gain(recurrent: Tensor, weight: Tensor) -> Tensor:
    """The bound of `ops.implicit.monotone` at the multiplier I / |U|. Tuning that only lowers it."""
    identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    size = matrix_norm(weight, 2).clamp(min=1e-20)
    factor = torch.linalg.cholesky(2 * identity - recurrent - recurrent.T)
    return (
        size
        * matrix_norm(
            torch.linalg.solve_triangular(factor, torch.cat([identity, weight / size], 1), upper=False), 2
        )
        ** 2
    )


def _deviation(rows: Tensor) -> Tensor:
    """The typical distance of a row from the mean."""
    deviation = rows.var(0, correction=0).sum().sqrt()
    return deviation if deviation > 0 else torch.ones_like(deviation)


def distil(
    graph: Graph,
    replacements: Sequence[Replacement],
    x: Tensor,
    *,
    limit: float | None,
    steps: int,
    seed: int,
) -> list[Replacement]:
    """Train on blends of the samples with noise: the original labels any input, so few samples go far."""
    teacher = _from_replacements_on(graph, replacements)
    with torch.no_grad():
        pool = run_batch(graph.ending_at(teacher.inputs), [x.float()])
        students = [_student(teacher, each, pool, limit) for each in replacements]
        sizes = [_deviation(each.flatten(1)) for each in run_batch(teacher, pool)]
    student_graph = with_replacements(teacher, replacements)
    layers = {
        student_graph.producers[each.output]: student
        for each, student in zip(replacements, students, strict=True)
    }
    optimiser = torch.optim.Adam(nn.ModuleList(students).parameters(), betas=(0.9, 0.99))
    generator = torch.Generator().manual_seed(seed)
    for step in track("Fitting the implicit layers", range(steps)):
        optimiser.param_groups[0]["lr"] = RATE * min((step + 1) / 20, 1 - step / steps)
        batch = _blended(pool, generator)
        with torch.no_grad():
            targets = run_batch(teacher, batch)
        with torch.enable_grad():
            errors = [
                (ours - theirs) / size
                for ours, theirs, size in zip(
                    run_batch(student_graph, batch, layers), targets, sizes, strict=True
                )
            ]
            _descend(optimiser, torch.stack([error.square().sum() for error in errors]).sum() / BATCH)
    return [
        replace(each, op=student.finished()) for each, student in zip(replacements, students, strict=True)
    ]


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    if not loss.isfinite():
        raise RewriteError(
            "The model's outputs are not finite near these samples, so nothing can be fitted to them."
        )
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def _from_replacements_on(graph: Graph, replacements: Sequence[Replacement]) -> Graph:
    """The part of the graph that the swap affects. Its inputs are computed once, whatever lies before."""
    firsts = {each.nodes[0] for each in replacements}
    affected: set[Value] = set()
    for node in graph.nodes:
        if node in firsts or not affected.isdisjoint(node.inputs):
            affected.add(node.output)
    nodes = tuple(node for node in graph.nodes if node.output in affected)
    if blocker := next((node for node in nodes if node.op.kind == "other"), None):
        raise RewriteError(
            f"Fitting needs gradients through '{blocker.name}' ({blocker.op.label}). "
            "Use --until to stop before it."
        )
    inputs = dict.fromkeys(value for node in nodes for value in node.inputs if value not in affected)
    return Graph(tuple(inputs), nodes, tuple(value for value in graph.outputs if value in affected))


def _student(teacher: Graph, chosen: Replacement, pool: Sequence[Tensor], limit: float | None) -> _Student:
    """A collapsed run starts as the ridge regression of its last activation's input."""
    inputs, totals = run_batch(teacher.ending_at([chosen.input, chosen.nodes[-1].inputs[0]]), pool)
    op = chosen.op
    if len(chosen.layers) > 1:
        rows, targets = inputs.flatten(0, -2).double(), totals.flatten(0, -2).double()
        centred = rows - rows.mean(0)
        gram = centred.T @ centred
        gram.diagonal().add_(1e-2 * gram.diagonal().mean() + 1e-30)
        weight = torch.linalg.solve(gram, centred.T @ targets).T
        bias = targets.mean(0) - weight @ rows.mean(0)
        op = replace(op, weight=Const(weight.to(op.weight.tensor)), bias=Const(bias.to(op.weight.tensor)))
    return _Student(op, inputs, limit)


def _blended(pool: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """Each row is a sample, moved toward a second one, and by noise that is in scale with each feature."""
    first, second, third, fourth = torch.randint(len(pool[0]), (4, BATCH), generator=generator)
    share = torch.rand(BATCH, generator=generator) ** 2 / 2
    blends = []
    for values in pool:
        blend = values[first].lerp(values[second], share.to(values).reshape(-1, *[1] * (values.ndim - 1)))
        noise = torch.randn(blend.shape, generator=generator).to(values) * (values[third] - values[fourth])
        blends.append(blend + NOISE * noise)
    return blends


def proved_gain(op: MonotoneEquilibrium) -> float:
    outputs, inputs = op.weight.shape
    site = Site(((inputs,),), (EVERYTHING,), (outputs,), proposer_for(Effort()).choices)
    return float_above(op.gains(site)[0])
