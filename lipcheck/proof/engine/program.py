"""What the engine works on: flat variables, joined by affine maps and functions of one variable."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Node, Shape, Value
from lipcheck.graph.linear import DenseMatrix, LinearOperator
from lipcheck.graph.patches import ReceptiveField
from lipcheck.proof.engine.rules import Rule
from lipcheck.proof.engine.tensors import Interval
from lipcheck.rounding import error_of

Terms = Sequence[tuple[LinearOperator, int]]
Slip = Callable[[Mapping[int, Interval]], Tensor]
"""From the ranges so far, how far the last variable may be from its step's exact result, entry by entry."""


@dataclass(frozen=True, eq=False)
class AffineStep:
    """The sum of T x over the terms, plus a constant that is within `bias[1]` of `bias[0]`."""

    terms: Terms
    bias: Interval | None = None

    @property
    def matrix(self) -> Tensor | None:
        """If the step is one stored matrix, in which rows can be looked up."""
        operators = [operator for operator, _ in self.terms]
        return operators[0].entries if len(operators) == 1 and isinstance(operators[0], DenseMatrix) else None


@dataclass(frozen=True, eq=False)
class ElementwiseStep:
    rule: Rule
    source: int


@dataclass(frozen=True, eq=False)
class Stretch:
    """In l2, a variable moves by at most the sum of gain |du| over some earlier variables u."""

    gains: Sequence[tuple[int, Tensor | float]]
    is_orthogonal: bool = False
    """Then the terms add as squares."""


Step = AffineStep | ElementwiseStep | None
"""None for the input, and for a value of which only a box is known."""


def sources_of(step: Step) -> list[int]:
    return (
        [source for _, source in step.terms]
        if isinstance(step, AffineStep)
        else [step.source]
        if step
        else []
    )


@dataclass(eq=False)
class Program:
    """Variable 0 is the input, and variable i is the result of step i. The properties are for a whole one."""

    sizes: list[int]
    device: str
    steps: list[Step] = field(default_factory=lambda: [None])
    works: list[int] = field(default_factory=lambda: [0])
    """To take one vector through each step."""
    output: int = 0
    variables: dict[Value, int] = field(default_factory=dict)
    shapes: dict[int, Shape] = field(default_factory=dict)
    ceilings: dict[int, float] = field(default_factory=dict)
    monotone: dict[int, list[int]] = field(default_factory=dict)
    """Variables that are functions of some earlier ones, and never fall as an entry of those rises."""
    obstacles: list[str] = field(default_factory=list)
    """Why the program is not the whole graph, node by node."""
    roundoff: dict[int, Slip] = field(default_factory=dict)
    """For a program that stands for a run in floats."""
    opaque: dict[int, tuple[Node, list[int]]] = field(default_factory=dict)
    """This and the rest are for a program on l2 balls. An opaque step has a node, and its inputs."""
    gains: dict[LinearOperator, float] = field(default_factory=dict)
    abs_gains: dict[LinearOperator, float] = field(default_factory=dict)
    """The l2 norms of T and of |T|, or more."""
    stretches: dict[int, list[Stretch]] = field(default_factory=dict)
    escapes: set[int] = field(default_factory=set)
    """Variables whose ball may be far smaller than their steps would make it."""

    def add(self, step: Step, size: int) -> int:
        terms, passes = (step.terms, 1) if isinstance(step, AffineStep) else ((), 6)
        self.works.append(sum(operator.work for operator, _ in terms) + passes * budget.ENTRY_WORK * size)
        self.steps.append(step)
        self.sizes.append(size)
        return len(self.steps) - 1

    @cached_property
    def error(self) -> float:
        """Covers any run of affine steps, together with the sums that join the steps' results."""
        runs: list[int] = []
        for step in self.steps:
            sources = sources_of(step) if isinstance(step, AffineStep) else []
            own = sum(self.sizes[source] + 8 for source in sources)
            runs.append(own + max((runs[source] for source in sources), default=0))
        return error_of(max(runs) + max(self.width, 2 * max(self.sizes)) + 4 * len(self.steps) + 32)

    @cached_property
    def neurons(self) -> dict[int, ElementwiseStep]:
        return {i: step for i, step in enumerate(self.steps) if isinstance(step, ElementwiseStep)}

    @cached_property
    def spans(self) -> dict[int, slice]:
        """The input's entries and each elementwise step's neurons are numbered end to end."""
        ends = accumulate((self.sizes[i] for i in (0, *self.neurons)), initial=0)
        return {i: slice(*pair) for i, pair in zip((0, *self.neurons), pairwise(ends), strict=True)}

    @property
    def width(self) -> int:
        return self.sizes[0] + sum(self.sizes[i] for i in self.neurons)

    @cached_property
    def released(self) -> dict[int, list[int]]:
        """The variables that no later step reads."""
        last = {source: variable for variable, step in enumerate(self.steps) for source in sources_of(step)}
        finished = defaultdict(list)
        for source, variable in last.items():
            finished[variable].append(source)
        return finished

    def with_rules(self, rules: Mapping[int, Rule]) -> Program:
        """It shares everything else, and what has been worked out about it."""
        changed = copy.copy(self)
        vars(changed).update({name: getattr(self, name) for name in ("error", "spans", "released")})
        changed.neurons = self.neurons | {
            i: ElementwiseStep(rule, self.neurons[i].source) for i, rule in rules.items()
        }
        changed.steps = [changed.neurons.get(i, step) for i, step in enumerate(self.steps)]
        return changed

    def run(self, x: Tensor) -> list[Tensor]:
        """Every variable for inputs (regions, rows, n), with no allowance for rounding."""
        values = [x]
        for step, size in zip(self.steps[1:], self.sizes[1:], strict=True):
            if isinstance(step, ElementwiseStep):
                values.append(step.rule(values[step.source]))
            else:
                assert step
                terms = [operator.apply(values[source]) for operator, source in step.terms]
                terms += [step.bias[0].expand(*x.shape[:2], size)] if step.bias else []
                values.append(sum(terms[1:], terms[0]) if terms else x.new_zeros(*x.shape[:2], size))
        return values

    def behind(self, variable: int) -> list[int]:
        """The variables that it depends on."""
        found: set[int] = set()
        for later in range(variable, 0, -1):
            if later == variable or later in found:
                found.update(sources_of(self.steps[later]))
        return sorted(found)

    def windows(self, variable: int) -> dict[int, ReceptiveField]:
        """The variables in which a row for one entry of this one is a patch that saves work."""
        found = {variable: ReceptiveField.at_one_place(self.shapes.get(variable, ()))}
        for later in range(variable, 0, -1) if found[variable] else ():
            if later in found:
                window, step = found[later], self.steps[later]
                if window and budget.PATCH_COST * window.size > self.sizes[later]:
                    window = found[later] = None
                reads = [(window, source) for source in sources_of(step)]
                if window and isinstance(step, AffineStep):
                    reads = [(operator.window_behind(window), source) for operator, source in step.terms]
                for read, source in reads:
                    known = found.get(source, read)
                    found[source] = known and read and known.joined(read)
        windows = {i: window for i, window in found.items() if window}
        return windows if len(set(windows.values())) > 1 else {}

    def row_cost(self, variable: int, *, patches: bool) -> tuple[float, int]:
        """The work to bound one entry of the variable, and the most entries that its row holds."""
        windows, step = self.windows(variable) if patches else {}, self.steps[variable]
        is_looked_up = isinstance(step, AffineStep) and step.matrix is not None
        widths = {
            i: min(self.sizes[i], budget.PATCH_COST * windows[i].size) if i in windows else self.sizes[i]
            for i in (0, *self.behind(variable), *[variable] * (not is_looked_up))
        }
        work = sum(self.works[i] * width / self.sizes[i] for i, width in widths.items())
        return work + 4 * budget.ENTRY_WORK * widths[0] + budget.PATCH_WORK * len(windows), max(
            widths.values()
        )

    @cached_property
    def backward_work(self) -> float:
        """To bound one side of every neuron, by whole rows."""
        sources = [step.source for step in self.neurons.values()]
        return sum(self.sizes[source] * self.row_cost(source, patches=False)[0] for source in sources)

    def units(self, regions: int = 1) -> Tensor:
        return torch.eye(self.sizes[0], dtype=torch.float64, device=self.device).expand(regions, -1, -1)
