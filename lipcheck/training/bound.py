"""A problem's bound as a differentiable function of its operators."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress

import torch
from torch import Tensor, nn

from lipcheck.errors import ModelError
from lipcheck.graph import Const, Graph, Unproved
from lipcheck.graph.constants import Constants, uses_in
from lipcheck.ops import Diagonal, Weighted
from lipcheck.ops.implicit import MonotoneEquilibrium, Solved
from lipcheck.proof.paths import L2, LINF
from lipcheck.proof.problem import Problem
from lipcheck.proof.replay import bound_layers, gains_in
from lipcheck.search.effort import Effort
from lipcheck.search.searches import proposer_for
from lipcheck.training.ellipsoid import EllipsoidBound, pass_work
from lipcheck.training.entrywise import EntrywiseBound
from lipcheck.training.loops import TrainedLoops
from lipcheck.training.plans import plan_of


def followed_names(graph: Graph, in_loops: Collection[Const]) -> tuple[list[str], list[str]]:
    """The stored tensors whose changes the bound follows, and the nodes whose constants it takes as fixed."""
    names, fixed = {}, {}
    for node in graph.nodes:
        for op, role, const in uses_in(node.op):
            is_reached = const in in_loops or not isinstance(node.op, Solved)
            if isinstance(op, Weighted | Diagonal | MonotoneEquilibrium) and const.source and is_reached:
                names[const.source] = True
            elif const.source or role == "weight":
                fixed[node.name] = True
    return list(names), list(fixed)


class LogBound(nn.Module):
    """Its parameters are the multipliers. Like the proof, another norm may go by way of l2."""

    def __init__(self, problem: Problem, seed: int) -> None:
        super().__init__()
        choices = proposer_for(Effort(seed=seed, observe=False)).choices
        layerwise, graph = bound_layers(problem, choices), problem.graph
        _, obstacles = gains_in(layerwise, problem.norm)
        if obstacles:
            reasons = "; ".join(
                f"{node.name} ({node.op.label}): {why.reason}" for node, why in obstacles.items()
            )
            raise ModelError(
                f"The model has no bound to train against. {reasons}. Try --input-range or --until."
            )
        self.loops = TrainedLoops(layerwise, choices.at("training"), seed)
        explicit = self.loops.layerwise
        plan = plan_of(problem, explicit, choices)
        self.work = pass_work(plan)
        self.ellipsoid = EllipsoidBound(explicit.graph, plan, any_size=problem.any_size, seed=seed)
        self.entrywise = None if problem.norm is L2 else EntrywiseBound(layerwise, problem.norm)
        ends = graph.inputs if problem.norm is LINF else graph.outputs
        self.log_cost_of_l2 = math.inf if problem.any_size else math.log(sum(x.size for x in ends)) / 2
        # A plan can be without multipliers, and torch's optimisers refuse an empty list.
        self.unused = nn.Parameter(torch.zeros(0))

    def forward(self, constants: Constants) -> Tensor:
        try:
            with_loops, penalty = self.loops(constants)
            l2 = self.ellipsoid(with_loops)
        except Unproved:  # A weight is not finite.
            return self.ellipsoid.like + math.nan
        l2 = l2 + torch.as_tensor(penalty).to(l2)
        if self.entrywise is None:
            return l2
        with suppress(Unproved):
            return torch.minimum(l2 + self.log_cost_of_l2, self.entrywise(constants).to(l2))
        return l2 + self.log_cost_of_l2
