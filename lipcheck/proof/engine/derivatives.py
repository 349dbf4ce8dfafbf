"""The tangent and adjoint passes of a program, as programs.

A difference of outputs is J times the difference of inputs, where J has each activation's secant slopes.
So a column of J is the result of a program whose elementwise steps multiply by a slope in an interval, and a
row is that of its transpose.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lipcheck.graph.linear import IDENTITY, LinearOperator
from lipcheck.proof.engine.program import AffineStep, ElementwiseStep, Program, Terms
from lipcheck.proof.engine.rules import Rule, Sector
from lipcheck.proof.engine.tensors import Interval


@dataclass(frozen=True, eq=False)
class Derivative:
    program: Program
    """Its rules come with the slopes."""
    sectors: list[int]
    """Its step for each elementwise step of the original, in the original's order."""
    is_adjoint: bool

    def with_slopes(self, slopes: Sequence[Interval]) -> Program:
        return self.program.with_rules(
            {i: Sector(*each) for i, each in zip(self.sectors, slopes, strict=True)}
        )


def _summed(program: Program, terms: Terms, original: Program, like: int) -> int:
    if len(terms) == 1 and terms[0][0] is IDENTITY:
        return terms[0][1]
    return _added(program, AffineStep(terms), original, like)


def _added(program: Program, step: AffineStep | ElementwiseStep, original: Program, like: int) -> int:
    variable = program.add(step, original.sizes[like])
    program.shapes[variable] = original.shapes.get(like, ())
    return variable


def tangent(original: Program) -> Derivative:
    """x -> J x, for a program without obstacles."""
    program, new = Program([original.sizes[0]], original.device), [0]
    for variable, step in list(enumerate(original.steps))[1:]:
        if isinstance(step, AffineStep):
            terms = [(operator, new[source]) for operator, source in step.terms]
            new.append(_summed(program, terms, original, variable))
        elif step:
            new.append(_added(program, ElementwiseStep(Rule(), new[step.source]), original, variable))
    program.output = new[original.output]
    program.monotone = {
        new[i]: [new[source] for source in sources]
        for i, sources in original.monotone.items()
        if all(new[source] < new[i] for source in sources)
    }
    return Derivative(program, [new[i] for i in original.neurons], False)


def adjoint(original: Program) -> Derivative:
    """y -> J' y, for a program without obstacles."""
    program, sectors = Program([original.sizes[original.output]], original.device), []
    terms: dict[int, list[tuple[LinearOperator, int]]] = defaultdict(list, {original.output: [(IDENTITY, 0)]})
    for variable, step in reversed(list(enumerate(original.steps))):
        total = program.output = _summed(program, terms[variable], original, variable)
        if isinstance(step, AffineStep):
            for operator, source in step.terms:
                terms[source].append((operator.transposed, total))
        elif step:
            sectors.append(_added(program, ElementwiseStep(Rule(), total), original, variable))
            terms[step.source].append((IDENTITY, sectors[-1]))
    return Derivative(program, sectors[::-1], True)
