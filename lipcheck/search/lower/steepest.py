"""Shares a count of work among the searches. Without a timeout the model's size alone sets it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.errors import LipcheckError
from lipcheck.graph import Graph, Node, Value
from lipcheck.graph.constants import constants_in, graph_with
from lipcheck.ops import Affine, Dense, Linear, Reshape
from lipcheck.proof.paths import L2
from lipcheck.proof.problem import Problem
from lipcheck.search.effort import Effort
from lipcheck.search.lower.ascent import Secants, ascend
from lipcheck.search.lower.confirm import confirmed_along
from lipcheck.search.lower.domain import Domain
from lipcheck.search.lower.evolution import evolve
from lipcheck.search.lower.large import large_secant
from lipcheck.search.lower.patterns import steep_points
from lipcheck.search.lower.work import has_solver, overhead, pass_dtype, pass_work
from lipcheck.search.witness import Witness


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
            self._keep(self._search(budget.QUICK_SEARCH, None), math.inf)
        return self.best

    def lone_layer(self) -> int | None:
        """The place of a dense layer that is the whole problem. The search for its norm finds the slope."""
        problem, nodes = self.problem, self.problem.graph.nodes
        places = [place for place, node in enumerate(nodes) if not _keeps_lengths(node)]
        if len(places) != 1 or problem.norm is not L2 or problem.subset or not self.domain.free.all():
            return None
        op, shape = nodes[places[0]].op, (nodes[places[0]].output.size, len(self.domain.lo))
        return places[0] if isinstance(op, Dense) and op.weight.shape == shape else None

    def along_singular_vector(self, place: int, vector: Tensor) -> Witness | None:
        """The vector is on the narrower side of the lone layer's matrix."""
        op, vector = cast(Dense, self.problem.graph.nodes[place].op), vector.to(self.domain.lo)[None]
        if op.weight.shape[0] <= op.weight.shape[1]:
            vector = Dense(op.weight.map(torch.t), None).run(vector)
        domain, origin = self.domain, self.domain.project(torch.zeros_like(vector))
        self.best = next(
            iter(confirmed_along(self.problem, domain, origin, domain.steepest(vector), [1.0])), None
        )
        return self.best

    def thorough(self, enough: float = math.inf) -> Witness | None:
        """After `quick`. It ends once it has confirmed a slope above `enough`."""
        if (
            self.best
            and _activations(self.problem.graph) <= budget.MOST_ACTIVATIONS
            and not deadline.has_passed()
        ):
            self._keep(self._search(budget.THOROUGH_SEARCH, self.data), enough)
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

    def _search(self, size: budget.SearchSize, data: Tensor | None) -> Iterator[list[Witness]]:
        graph, domain = self.problem.graph, self.domain
        if _activations(graph) > budget.MOST_ACTIVATIONS:
            yield [large_secant(graph, domain)]
            return
        with deadline.share(0.4):
            steep = steep_points(graph, domain, size.pattern_work)
        for point, direction, slope in steep:
            yield confirmed_along(self.problem, domain, point, direction, budget.PATTERN_REACHES, self._known)
            if abs(self._known - slope) < budget.PATTERN_REALISED * slope:  # No ascent gets as far.
                return
        dtype, fixed = pass_dtype(graph), overhead(graph)
        at_ends = (
            budget.END_WORK
            * _entries((*graph.inputs, *graph.outputs))
            * (budget.SUBSET_COST if domain.anchors else 1)
        )
        work = self.work + at_ends
        room = max(1, budget.MOST_ACTIVATIONS // (1 + _activations(graph))) if _is_batched(graph) else 1
        count = min(
            room, _clamped(min(size.step_work / self.work, budget.MOST_END_WORK / at_ends), size.starts)
        )
        if size is budget.THOROUGH_SEARCH:
            count = int(min(count, (deadline.affordable() / size.steps[0] - fixed) / work))
            if count < 1:
                return
        allowed = min(size.work, budget.MOST_SOLVING) if has_solver(graph) else size.work
        steps = _clamped(allowed / (count * work + fixed), size.steps)
        if dtype == torch.float64:  # Otherwise each pass would cast the weights again.
            graph = graph_with(graph, {c: c.map(Tensor.double) for c in constants_in(graph)})
        points = domain.starts(count)
        if data is not None:
            chosen = data[torch.randperm(len(data), generator=domain.random)[: count - count // 4]]
            points[: len(chosen)] = domain.project(chosen.to(points))
        few = int((domain.width > 0).sum()) <= budget.RESAMPLED_INPUTS
        resamples = _can_resample(graph) and (few or size is budget.THOROUGH_SEARCH)
        with deadline.share(0.5 if resamples else 0.8):
            secants = ascend(graph, domain, points, steps, dtype)
        yield self._confirmed(secants.best(1))
        if resamples:
            allowed = min(size.work, budget.MOST_RESAMPLING, deadline.affordable())
            population = _clamped(
                allowed / size.generations / work, (budget.LEAST_POPULATION, size.population)
            )
            generations = min(
                size.generations, int(budget.OVERRUN * allowed / (population * work + 2 * fixed))
            )
            if generations >= 3:
                with deadline.share(0.8):
                    secants = evolve(graph, domain, secants, population, generations, dtype)
                yield self._confirmed(secants.best(1))

    def _confirmed(self, secant: Secants) -> list[Witness]:
        reach = secant.reaches.item()
        if has_solver(self.problem.graph):
            reaches = [reach, 1.0]
        elif _is_affine(self.problem.graph) and self.domain.free.all():
            reaches = [1.0]
        else:
            reaches = [reach, reach * 1e-2, reach * 1e-4, 1.0] if self.work < 1e8 else [reach]
        return confirmed_along(
            self.problem, self.domain, secant.points, secant.directions, reaches, self._known
        )

    @property
    def _known(self) -> float:
        return self.best.slope if self.best else 0.0


def _entries(values: Iterable[Value]) -> int:
    return sum(value.size for value in values)


def _activations(graph: Graph) -> int:
    return sum(node.output.size for node in graph.nodes if node.op.kind != "move")


def _clamped(count: float, limits: tuple[int, int]) -> int:
    return max(limits[0], min(limits[1], int(count)))


def _is_batched(graph: Graph) -> bool:
    return all(node.op.kind != "other" for node in graph.nodes)


def _keeps_lengths(node: Node) -> bool:
    return isinstance(node.op, Reshape) or (isinstance(node.op, Affine) and node.op.scale is None)


def _is_affine(graph: Graph) -> bool:
    return all(isinstance(node.op, Linear) for node in graph.nodes)


def _can_resample(graph: Graph) -> bool:
    """A linear graph is as steep everywhere, and a solver works for as long as its hardest sample needs."""
    return _is_batched(graph) and not _is_affine(graph) and not has_solver(graph)
