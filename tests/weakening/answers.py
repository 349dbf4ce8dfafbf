"""The best free numbers for the small cases, from closed forms. No search takes part."""

import itertools

import torch

from lipcheck.graph import Choices, Unproved
from lipcheck.ops.implicit.monotone import LoopMultiplier
from lipcheck.proof.ellipsoid.bounds import Attempt
from lipcheck.proof.ellipsoid.check import Multipliers, Ratio
from lipcheck.spectral.cholesky import Level
from lipcheck.spectral.fourier import GridPoints

SPARE = 2e-12
"""Room above an eigenvalue, for the rounding that its check allows for."""
COVERING_POINTS = 12


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def proved(result):
    if result is None:
        raise Unproved
    return result


def _best(question):
    match question:
        case Level(matrix=matrix, attempts=0):
            values = torch.linalg.eigvalsh(matrix)
            return {"level": values[-1] + SPARE * values.abs().max()}
        case GridPoints(rings=rings):
            return {"points": torch.tensor([ring.points or COVERING_POINTS for ring in rings])}
        case Attempt(number=0, any_size=any_size):
            return {"limits": torch.tensor([64, 2**20, 4, 8 * any_size])}
        case Multipliers(step=step, joint=joint):
            order = len(step.groups)
            top = torch.linalg.eigvalsh(joint.tensor[:, :order, :order]).max() * float(joint.scale)
            return {"log_multipliers": (top * (1 + SPARE) / step.uncertainty.clamp(min=1e-3)).log()}
        case Ratio():
            return {"ratio": tensor(1.0)}
        case LoopMultiplier(system=system):
            multiplier = 1 / system.inward.values.norm(dim=1)
            margin, driven = system.sides(system.feedback(torch.arange(system.count)), multiplier)
            ratios = torch.linalg.eigvals(torch.linalg.solve(margin, system.supply(driven).to(margin)))
            return {"multiplier": multiplier, "gain": ratios.real.max() * (1 + SPARE)}
    return {}


class Answers:
    """Hands a case a fresh place for each of its proofs."""

    def __init__(self):
        self._places = itertools.count()

    def __call__(self, given=None):
        """`given` has the answers to some types of question."""

        def source(path, question):
            return (given or {}).get(type(question)) or _best(question)

        return Choices(source).at(next(self._places))
