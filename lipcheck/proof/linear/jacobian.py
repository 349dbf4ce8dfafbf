"""Bounds in l-infinity and l1 that keep the signs of the Jacobian (Shi et al. 2022).

A difference of outputs is J times the difference of inputs, where J has each activation's secant slopes.
A column of J is the result of a network whose nonlinearities are those slope intervals, and a row is that of
its transpose. Linear bounds on those networks bound the sum of absolute values.
"""

from __future__ import annotations

from collections import defaultdict
from decimal import Decimal

import torch

from lipcheck.graph import Choices, NoBound
from lipcheck.ops import Extremum, MaxPool, Mul, activations
from lipcheck.proof.linear.longest import INTERVAL_PASSES, longest_line
from lipcheck.proof.linear.lowering import is_affordable, lowered
from lipcheck.proof.linear.matrices import IDENTITY, Matrix, diagonal
from lipcheck.proof.linear.network import Map, Network, Nonlinearity
from lipcheck.proof.linear.outlines import Sector, function
from lipcheck.proof.linear.propagation import Means, Propagation
from lipcheck.proof.linear.tuned import DEFAULT_WORK, allowance
from lipcheck.proof.methods import within_time
from lipcheck.proof.paths import L2, LINF
from lipcheck.proof.problem import Problem
from lipcheck.proof.ranges import Ranges, confine, regions_of

_WORK_ON_A_RANGE = 5e10


def jacobian_bound(problem: Problem, ranges: Ranges, choices: Choices) -> Decimal | None:
    """None in l2, on a large graph, or if an operator has no linear bound."""
    graph = ranges.graph
    if problem.norm is L2 or not is_affordable(graph):
        return None
    allowed = allowance(choices.at("work"))
    work = within_time(max(allowed, _WORK_ON_A_RANGE * problem.box.is_finite), choices)
    network = lowered(graph, choices.device)
    output = network.joined(graph.outputs)
    if (
        network.opaque
        or INTERVAL_PASSES * sum(network.works) * min(network.sizes[0], network.sizes[output]) > work
    ):
        return None
    try:
        sectors = _sectors(problem, ranges, network, work)
    except NoBound:
        return None
    free = diagonal((problem.box.lo < problem.box.hi).double().to(choices.device))
    columns, rows = _tangent(network, sectors, free, output), _adjoint(network, sectors, free, output)
    lines, across = (rows, columns) if problem.norm is LINF else (columns, rows)
    bound = longest_line(lines, across, work, choices, split=allowed > DEFAULT_WORK)
    return Decimal(bound) if bound < torch.inf else None


def _sectors(problem: Problem, ranges: Ranges, network: Network, work: float) -> dict[int, Sector]:
    """Ranges are known for the graph's values, but not for the differences inside a maximum or a product."""
    inner = problem.box.is_finite and any(
        isinstance(n.op, Extremum | MaxPool | Mul) for n in ranges.graph.nodes
    )
    values = Propagation(network, regions_of(problem, network.device), Means(work / 2 * inner))
    for value in (*ranges.graph.inputs, *(node.output for node in ranges.graph.nodes)):
        confine(values, value, ranges.boxes[value])
    steps = [(i, step) for i, step in enumerate(network.steps) if isinstance(step, Nonlinearity)]
    return {i: Sector(*step.rule.slopes(*values.ranges[step.source])) for i, step in steps}


def _tangent(network: Network, sectors: dict[int, Sector], free: Matrix, output: int) -> Network:
    """x -> |J x|."""
    tangent = Network([network.sizes[0]], network.device)
    new = [tangent.linear([(free, 0)], network.sizes[0])]
    for variable, step in list(enumerate(network.steps))[1:]:
        if isinstance(step, Map):
            new.append(
                tangent.linear(
                    [(matrix, new[source]) for matrix, source in step.terms], network.sizes[variable]
                )
            )
        elif step:
            new.append(
                tangent.add(Nonlinearity(sectors[variable], new[step.source]), network.sizes[variable])
            )
    return _absolute(tangent, new[output])


def _adjoint(network: Network, sectors: dict[int, Sector], free: Matrix, output: int) -> Network:
    """y -> |J' y|."""
    adjoint = Network([network.sizes[output]], network.device)
    terms: dict[int, list[tuple[Matrix, int]]] = defaultdict(list, {output: [(IDENTITY, 0)]})

    def total(variable: int) -> int:
        alone = len(terms[variable]) == 1 and terms[variable][0][0] is IDENTITY
        return terms[variable][0][1] if alone else adjoint.linear(terms[variable], network.sizes[variable])

    for variable, step in reversed(list(enumerate(network.steps))):
        if isinstance(step, Map):
            weight = total(variable)
            for matrix, source in step.terms:
                terms[source].append((matrix if matrix is IDENTITY else matrix.transposed, weight))
        elif step:
            sloped = adjoint.add(Nonlinearity(sectors[variable], total(variable)), network.sizes[variable])
            terms[step.source].append((IDENTITY, sloped))
    return _absolute(adjoint, adjoint.linear([(free, total(0))], network.sizes[0]))


def _absolute(network: Network, variable: int) -> Network:
    size = network.sizes[variable]
    network.add(Nonlinearity(function(activations.ABS, (size,)), variable), size)
    return network
