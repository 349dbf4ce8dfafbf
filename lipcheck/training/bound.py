"""A problem's bound as a differentiable function of its operators."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from lipcheck.errors import ModelError
from lipcheck.graph import Graph
from lipcheck.graph.constants import Constants, constants_of
from lipcheck.ops import Diagonal, Weighted
from lipcheck.proof.paths import L2, LINF
from lipcheck.proof.problem import Problem
from lipcheck.proof.replay import bound_layers, gains_in
from lipcheck.search.effort import Effort
from lipcheck.search.searches import proposer_for
from lipcheck.training.ellipsoid import EllipsoidBound, pass_work
from lipcheck.training.entrywise import EntrywiseBound
from lipcheck.training.plans import plan_of


def followed_names(graph: Graph) -> tuple[list[str], list[str]]:
    """The stored tensors whose changes the bound follows, and the nodes whose constants it takes as fixed."""
    names, fixed = {}, {}
    for node in graph.nodes:
        for role, const in constants_of(node.op):
            if isinstance(node.op, Weighted | Diagonal) and const.source:
                names[const.source] = True
            elif const.source or role == "weight":
                fixed[node.name] = True
    return list(names), list(fixed)


class LogBound(nn.Module):
    """Its parameters are the ellipsoid's multipliers. Like the proof, another norm may go by way of l2."""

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
        plan = plan_of(problem, layerwise, choices)
        self.work = pass_work(plan)
        self.ellipsoid = EllipsoidBound(layerwise.graph, plan, any_size=problem.any_size, seed=seed)
        self.entrywise = None if problem.norm is L2 else EntrywiseBound(layerwise, problem.norm)
        ends = graph.inputs if problem.norm is LINF else graph.outputs
        self.log_cost_of_l2 = math.inf if problem.any_size else math.log(sum(x.size for x in ends)) / 2
        # A plan can be without multipliers, and torch's optimisers refuse an empty list.
        self.unused = nn.Parameter(torch.zeros(0))

    def forward(self, constants: Constants) -> Tensor:
        l2 = self.ellipsoid(constants)
        if self.entrywise is None:
            return l2
        return torch.minimum(l2 + self.log_cost_of_l2, self.entrywise(constants).to(l2))
