"""Proposes the diagonal multiplier that bounds an `Equilibrium` layer."""

import math

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer
from lipcheck.ops.implicit.multiplier import EquilibriumMultiplier, sides
from lipcheck.search.proposer import Proposer, propose


@propose.register
def _multiplier(question: EquilibriumMultiplier, proposer: Proposer, path: str) -> Answer:
    with deadline.share(0.5):
        multiplier, gain = _tuned(question.recurrent, question.weight, 1 / question.size)
    return {"multiplier": multiplier, "gain": multiplier.new_tensor(gain)}


def _tuned(recurrent: Tensor, weight: Tensor, start: float) -> tuple[Tensor, float]:
    """The best multiplier that a fixed number of Adam steps on its logarithm finds, and its least g."""
    logs = torch.full_like(recurrent[0], math.log(start))
    best = logs.exp(), math.inf
    mean, square, rate = torch.zeros_like(logs), torch.zeros_like(logs), 0.15
    steps = max(1, min(budget.EQUILIBRIUM_STEPS, budget.EQUILIBRIUM_WORK // len(logs) ** 3))
    for step, _ in enumerate(
        deadline.paced(steps, fewest=max(1, min(steps, budget.EQUILIBRIUM_SURE_WORK // len(logs) ** 3))), 1
    ):
        found = _least_gain(recurrent, weight, logs, sharpness=20 + 400 * (step / steps) ** 2)
        if found is None:
            logs, rate = best[0].log(), rate / 2
            mean.zero_()
            continue
        if found[0] < best[1]:
            best = logs.exp(), found[0]
        mean, square = mean.lerp(found[1], 0.3), square.lerp(found[1] ** 2, 0.1)
        spread = (square / (1 - 0.9**step)).sqrt()
        logs = logs - rate * (1 - step / steps) * mean / (spread + 0.1 * spread.mean() + 1e-30)
    return best[0], best[1] if best[1] < math.inf else 1.0


def _least_gain(
    recurrent: Tensor, weight: Tensor, logs: Tensor, sharpness: float
) -> tuple[float, Tensor] | None:
    """The least g with gS >= I + BB', and the gradient of a smooth stand-in. None unless S is definite."""
    with torch.enable_grad():
        logs = logs.detach().requires_grad_()
        supply, margin = sides(recurrent, weight, logs.exp())
        factor, failed = torch.linalg.cholesky_ex(margin)
        if failed:
            return None
        half = torch.linalg.solve_triangular(factor, supply, upper=False)
        gains = torch.linalg.eigvalsh(torch.linalg.solve_triangular(factor, half.T, upper=False))
        smooth = (sharpness * gains.clamp(min=1e-300).log()).logsumexp(0) / sharpness
        return gains[-1].item(), torch.autograd.grad(smooth, logs)[0]
