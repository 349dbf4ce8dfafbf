"""What linear bounds work on: flat variables, joined by affine maps and functions of one variable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lipcheck.graph import Node, Value
from lipcheck.proof.linear.matrices import ENTRY_WORK, Matrix, diagonal, gather
from lipcheck.proof.linear.outlines import Rule
from lipcheck.rounding import error_of

Terms = Sequence[tuple[Matrix, int]]
Allowance = Callable[[Sequence[tuple[Tensor, Tensor]]], Tensor]
"""From the ranges so far, how far the last variable may be from its step's exact result, entry by entry."""


@dataclass(frozen=True, eq=False)
class Map:
    """The sum of T x over the terms, plus a constant that is within `doubt` of `bias`."""

    terms: Terms
    bias: Tensor
    doubt: Tensor


@dataclass(frozen=True, eq=False)
class Nonlinearity:
    rule: Rule
    source: int


Step = Map | Nonlinearity | None
"""None for the input, and for a value of which only a box is known."""


@dataclass(eq=False)
class Network:
    """Variable 0 is the inputs laid end to end, and variable i is the result of step i."""

    sizes: list[int]
    device: str
    steps: list[Step] = field(default_factory=lambda: [None])
    works: list[int] = field(default_factory=lambda: [0])
    """To take one vector through each step."""
    variables: dict[Value, int] = field(default_factory=dict)
    opaque: list[Node] = field(default_factory=list)
    """The nodes that have no linear bound."""
    longest_sum: int = 0
    roundoff: dict[int, Allowance] = field(default_factory=dict)
    """For a network that stands for a run in floats."""

    @property
    def error(self) -> float:
        """Covers any one step, together with the sums that join the steps' results."""
        return error_of(self.longest_sum + 2 * max(self.sizes) + 4 * len(self.steps) + 64)

    @cached_property
    def released(self) -> dict[int, list[int]]:
        """The variables that no later step reads, once the network is complete."""
        last = {source: variable for variable, step in enumerate(self.steps) for source in _sources(step)}
        finished = defaultdict(list)
        for source, variable in last.items():
            finished[variable].append(source)
        return finished

    def behind(self, variable: int) -> list[int]:
        """The variables that it depends on."""
        found: set[int] = set()
        for later in range(variable, 0, -1):
            if later == variable or later in found:
                found.update(_sources(self.steps[later]))
        return sorted(found)

    def work_behind(self, variable: int) -> int:
        """To bound one entry of the variable."""
        own = 0 if self.is_looked_up(variable) else self.works[variable]
        return own + sum(self.works[each] for each in self.behind(variable)) + 4 * ENTRY_WORK * self.sizes[0]

    def width_behind(self, variable: int) -> int:
        return max(
            self.sizes[each]
            for each in (0, *self.behind(variable), *[variable] * (not self.is_looked_up(variable)))
        )

    def is_looked_up(self, variable: int) -> bool:
        step = self.steps[variable]
        return isinstance(step, Map) and len(step.terms) == 1 and step.terms[0][0].entries is not None

    def add(self, step: Step, size: int) -> int:
        terms = step.terms if isinstance(step, Map) else ()
        passes = 6 if isinstance(step, Nonlinearity) else 1
        self.works.append(sum(matrix.work for matrix, _ in terms) + passes * ENTRY_WORK * size)
        self.longest_sum = max(self.longest_sum, sum(self.sizes[source] + 1 for _, source in terms))
        self.steps.append(step)
        self.sizes.append(size)
        return len(self.steps) - 1

    def linear(self, terms: Terms, size: int) -> int:
        zeros = torch.zeros(1, size, dtype=torch.float64, device=self.device)
        return self.add(Map(terms, zeros, zeros), size)

    def scaling(self, factor: float, size: int) -> Matrix:
        return diagonal(torch.full((size,), factor, dtype=torch.float64, device=self.device))

    def joined(self, values: Sequence[Value]) -> int:
        """A variable for the values laid end to end."""
        if len(values) == 1:
            return self.variables[values[0]]
        parts = zip(self.parts(values), values, strict=True)
        terms = [(part.transposed, self.variables[value]) for part, value in parts]
        return self.linear(terms, sum(value.size for value in values))

    def parts(self, values: Sequence[Value]) -> list[Matrix]:
        ends = [0, *accumulate(value.size for value in values)]
        return [gather(torch.arange(a, b, device=self.device), ends[-1]) for a, b in pairwise(ends)]


def _sources(step: Step) -> list[int]:
    return [source for _, source in step.terms] if isinstance(step, Map) else [step.source] if step else []
