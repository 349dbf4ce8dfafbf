"""Turns two points into a witness: their float64 secant, less an allowance for the rounding of every node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.errors import ModelError
from lipcheck.graph import Graph, Node, Op, split_inputs
from lipcheck.proof.problem import Problem
from lipcheck.rounding import error_of
from lipcheck.search.lower.domain import Domain, size
from lipcheck.search.lower.work import pass_dtype
from lipcheck.search.witness import Witness


def confirmed_along(
    problem: Problem,
    domain: Domain,
    point: Tensor,
    direction: Tensor,
    reaches: Sequence[float],
    known: float = 0.0,
) -> list[Witness]:
    """A short secant stays clear of kinks, and a long one of rounding or a solver's error."""
    found: list[Witness] = []
    for reach in reaches:
        first, second = domain.ends(point, direction, reach)
        with suppress(ModelError):
            steepest = max([known, *(witness.slope for witness in found)])
            found += filter(None, [_confirmed(problem, first[0], second[0], steepest)])
        if deadline.has_passed() and (known or any(witness.slope for witness in found)):
            break
    return found


def _confirmed(problem: Problem, first: Tensor, second: Tensor, known: float) -> Witness | None:
    """For two float64 points of the region, each with the inputs laid end to end. None if no steeper."""
    graph, norm = problem.graph, problem.norm
    with torch.inference_mode(False), torch.no_grad():
        difference = _run(graph, first) - _run(graph, second)
        rise, run = size(difference, norm), size(first - second, norm)
        if known and rise <= known * (1 + budget.LEAST_SLOPE_GAIN) * run:
            return None
        # A kink may part the ends. That tells only on the short secants of a search in float64.
        ends = (first, second) if pass_dtype(graph) == torch.float64 else (first,)
        with torch.enable_grad():
            lost = 2 * torch.stack([rounding_along(problem, end, difference) for end in ends]).mean()
        # A saved witness is rounded as it goes back to the model's own units.
        slope = (rise - lost) / (run + error_of(4) * size(first * (first != second), norm))
    return Witness(max(0.0, slope.nan_to_num(0.0, 0.0).item()) * (1 - 1e-12), first.cpu(), second.cpu())


def _run(graph: Graph, point: Tensor, watch: Callable[[Node, Tensor], None] | None = None) -> Tensor:
    return torch.cat([output.flatten() for output in graph.run(*split_inputs(graph, point), watch=watch)])


def rounding_along(problem: Problem, point: Tensor, difference: Tensor) -> Tensor:
    """To first order, the sum over values of error . |d rise / d value|.

    The input is exact, but counts as rounded: that is what a first node costs if it cancels an offset.
    """
    graph, errors = problem.graph, [difference.new_zeros(())]
    probe = point.to(pass_dtype(graph)).clone().requires_grad_()
    live = dict(zip(graph.inputs, split_inputs(graph, probe.detach()), strict=True))

    def charge(value: Tensor, error: Callable[[], Tensor]) -> None:
        value.register_hook(lambda g: errors.append((g * error()).abs().nansum(dtype=torch.float64)))

    def watch(node: Node, value: Tensor) -> None:
        live[node.output] = value.detach()
        if value.requires_grad and node.op.kind != "move":
            charge(value, partial(node.op.run_error, *(live[v] for v in (node.output, *node.inputs))))
        for finished in graph.released[node]:
            del live[finished]

    charge(probe, partial(torch.mul, probe.detach(), Op.precision))
    outputs = _run(graph, probe, watch)
    if outputs.requires_grad:
        rise = difference.clone().requires_grad_()
        (direction,) = torch.autograd.grad(size(rise, problem.norm), rise)
        torch.autograd.grad(outputs @ direction.to(outputs), probe)
    return torch.stack(errors).sum()
