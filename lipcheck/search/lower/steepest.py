"""Shares a count of work among the searches. Without a timeout the model's size alone sets it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.errors import LipcheckError, ModelError
from lipcheck.graph import Graph, Value
from lipcheck.ops import Linear
from lipcheck.proof.problem import Problem
from lipcheck.search.effort import Effort
from lipcheck.search.lower.ascent import Secants, ascend
from lipcheck.search.lower.confirm import confirmed
from lipcheck.search.lower.domain import Domain
from lipcheck.search.lower.evolution import evolve
from lipcheck.search.lower.large import large_secant
from lipcheck.search.lower.work import has_solver, overhead, pass_dtype, pass_work
from lipcheck.search.witness import Witness

MOST_ENTRIES = 150_000_000
"""The most activations that one pass may keep for its gradient."""

_END_COST = 300
"""Of keeping one entry of a secant's inputs or outputs in step, in multiplications."""
_SUBSET_COST = 8
"""How many times dearer that is inside a property's own region."""
_MOST_END_WORK = 2**17 * _END_COST
_MOST_RESAMPLING = 2.5e10
_MOST_SOLVING = 2e10
"""Less than for other graphs, as a hard solve can take ten times the iterations that are counted."""
_LEAST_POPULATION, _OVERRUN = 16, 6
"""A smaller population finds nothing, so this one may take that many times its share of the work."""
_FEW_INPUTS = 32
"""With no more inputs than this, resampling finds what no gradient points to."""


@dataclass(frozen=True)
class _Budget:
    work: float
    step_work: float
    starts: tuple[int, int]
    steps: tuple[int, int]
    population: int
    generations: int


_QUICK = _Budget(work=2e9, step_work=1e7, starts=(1, 32), steps=(3, 30), population=256, generations=12)
_THOROUGH = _Budget(
    work=2e11, step_work=3e7, starts=(4, 256), steps=(12, 400), population=4096, generations=80
)


def steepest_secant(problem: Problem, effort: Effort, *, thorough: bool) -> Witness | None:
    search = SlopeSearch(problem, effort)
    found = search.quick()
    return search.thorough() if thorough else found


class SlopeSearch:
    """Each part gives the steepest secant so far: None if the graph does not run, or has no known input."""

    def __init__(self, problem: Problem, effort: Effort, data: Tensor | None = None) -> None:
        self.problem, self.data, self.work = problem, data, pass_work(problem.graph)
        self.domain = Domain(problem, effort.device, effort.seed)
        self.best: Witness | None = None

    def quick(self) -> Witness | None:
        graph = self.problem.graph
        if not self.domain.is_empty and all(_entries(ends) for ends in (graph.inputs, graph.outputs)):
            self._keep(self._search(_QUICK, None), math.inf)
        return self.best

    def thorough(self, enough: float = math.inf) -> Witness | None:
        """After `quick`. It ends once it has confirmed a slope above `enough`."""
        if self.best and _activations(self.problem.graph) <= MOST_ENTRIES and not deadline.has_passed():
            self._keep(self._search(_THOROUGH, self.data), enough)
        return self.best

    def _keep(self, stages: Iterator[list[Witness]], enough: float) -> None:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                for stage in stages:
                    found = [w for w in stage if self.problem.admits(torch.stack([w.first, w.second])).all()]
                    self.best = max(filter(None, (self.best, *found)), key=lambda w: w.slope, default=None)
                    if (self.best and self.best.slope > enough) or deadline.has_passed():
                        break
        except LipcheckError:
            pass
        except RuntimeError:
            # A borrowed implementation may lack float64 or a gradient. Our own operators never may.
            if _is_batched(self.problem.graph):
                raise

    def _search(self, budget: _Budget, data: Tensor | None) -> Iterator[list[Witness]]:
        graph, domain = self.problem.graph, self.domain
        if _activations(graph) > MOST_ENTRIES:
            yield [large_secant(graph, domain)]
            return
        dtype, fixed = pass_dtype(graph), overhead(graph)
        at_ends = (
            _END_COST * _entries((*graph.inputs, *graph.outputs)) * (_SUBSET_COST if domain.anchors else 1)
        )
        work = self.work + at_ends
        room = max(1, MOST_ENTRIES // (1 + _activations(graph))) if _is_batched(graph) else 1
        count = min(
            room, _clamped(min(budget.step_work / self.work, _MOST_END_WORK / at_ends), budget.starts)
        )
        if budget is _THOROUGH:
            count = int(min(count, (deadline.affordable() / budget.steps[0] - fixed) / work))
            if count < 1:
                return
        allowed = min(budget.work, _MOST_SOLVING) if has_solver(graph) else budget.work
        steps = _clamped(allowed / (count * work + fixed), budget.steps)
        points = domain.starts(count)
        if data is not None:
            chosen = data[torch.randperm(len(data), generator=domain.random)[: count - count // 4]]
            points[: len(chosen)] = domain.project(chosen.to(points))
        few = int((domain.width > 0).sum()) <= _FEW_INPUTS
        resamples = _can_resample(graph) and (few or budget is _THOROUGH)
        with deadline.share(0.5 if resamples else 0.8):
            secants = ascend(graph, domain, points, steps, dtype)
        yield self._confirmed(secants.steepest(1))
        if resamples:
            allowed = min(budget.work, _MOST_RESAMPLING, deadline.affordable())
            population = _clamped(allowed / budget.generations / work, (_LEAST_POPULATION, budget.population))
            generations = min(budget.generations, int(_OVERRUN * allowed / (population * work + 2 * fixed)))
            if generations >= 3:
                with deadline.share(0.8):
                    secants = evolve(graph, domain, secants, population, generations, dtype)
                yield self._confirmed(secants.steepest(1))

    def _confirmed(self, secant: Secants) -> list[Witness]:
        """A short secant stays clear of kinks, and a long one of rounding, or of a solver's error."""
        reach, found = secant.reaches.item(), list[Witness]()
        if has_solver(self.problem.graph):
            reaches = [reach, 1.0]
        else:
            reaches = [reach, reach * 1e-2, reach * 1e-4, 1.0] if self.work < 1e8 else [reach]
        for each in reaches:
            first, second = self.domain.ends(secant.points, secant.directions, each)
            with suppress(ModelError):
                found.append(confirmed(self.problem, first[0], second[0]))
            if deadline.has_passed() and any(witness.slope for witness in found):
                break
        return found


def _entries(values: Iterable[Value]) -> int:
    return sum(value.size for value in values)


def _activations(graph: Graph) -> int:
    return sum(node.output.size for node in graph.nodes if node.op.kind != "move")


def _clamped(count: float, limits: tuple[int, int]) -> int:
    return max(limits[0], min(limits[1], int(count)))


def _is_batched(graph: Graph) -> bool:
    return all(node.op.kind != "other" for node in graph.nodes)


def _can_resample(graph: Graph) -> bool:
    """A linear graph is as steep everywhere, and a solver works for as long as its hardest sample needs."""
    is_linear = all(isinstance(node.op, Linear) for node in graph.nodes)
    return _is_batched(graph) and not is_linear and not has_solver(graph)
