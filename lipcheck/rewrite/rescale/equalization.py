"""Shares out the network's factor so that the layers' norms come out as even as the equations allow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lipcheck.errors import RewriteError
from lipcheck.graph import Graph, Node, leading_to
from lipcheck.rewrite.rescale.equations import LinearForm
from lipcheck.rewrite.rescale.homogeneity import (
    ScaleConstraints,
    obstacle_to_scaling,
    scaled_values,
    weight_of,
)

_LN2 = math.log(2)
_LARGEST_LOG = 700
_ROUNDING = 1e-9
_WITH_WEIGHTS = ("linear", "recurrent", "implicit")


@dataclass(frozen=True)
class ScalePlan:
    factors: Mapping[str, float]
    alpha: float

    @property
    def log_alpha(self) -> float:
        return math.log(self.alpha)


def constraints_for(whole: Graph, part: Graph) -> ScaleConstraints:
    """The least disturbing equations that let the part's outputs be scaled. Raises RewriteError."""
    ends = scaled_values(part)
    for constraints, fed in _candidates(whole, part):
        if constraints.alpha and not fed:
            return constraints
    if constraints.alpha:
        raise RewriteError(
            f"'{fed[0]}' lies past --until, and would be given rescaled values that no later layer can undo. "
            "`lipcheck finetune` keeps those values."
        )
    raise RewriteError(
        f"No rescaling of the stored tensors scales this model's output: {obstacle_to_scaling(part, ends)}. "
        "Use --until to stop earlier, or --per-layer, which changes the function."
    )


def _candidates(whole: Graph, part: Graph) -> Iterator[tuple[ScaleConstraints, list[str]]]:
    """A model that goes on past the part keeps its outputs if it can, and else those of its other heads.

    Each comes with the layers past the part that would then see other inputs.
    """
    ends = scaled_values(part)
    later = set(ends)
    for node in whole.nodes:
        if not later.isdisjoint(node.inputs):
            later.add(node.output)
    needed = set(leading_to(whole.nodes, ends))
    dropped = {node for node in whole.nodes if node.output in later and node not in needed}
    rest = replace(whole, nodes=tuple(node for node in whole.nodes if node not in dropped))
    others = [
        value for value in (*whole.outputs, *(v for n in dropped for v in n.inputs)) if value not in later
    ]
    fed = [node.name for node in whole.nodes if node in dropped and node.op.kind in _WITH_WEIGHTS]
    for scales in (False, True):
        if set(part.outputs).isdisjoint(whole.outputs):
            yield ScaleConstraints(whole, ends, whole.outputs, (), scales=scales), []
        yield ScaleConstraints(rest, ends, others, [node.op for node in dropped], scales=scales), fed


class Equalization:
    """Least squares: each layer's log-norm is drawn to one common level, while log alpha is held."""

    def __init__(self, constraints: ScaleConstraints, log_norms: Mapping[Node, float]) -> None:
        """A layer that has no entry in `log_norms` is drawn to stay as it is."""
        self._equations = constraints.equations
        self._places = {name: place for place, name in enumerate(constraints.equations.free)}
        self._alpha = self._row(constraints.alpha)
        rows = np.array(
            [[*self._row({source: 1.0}), -(node in log_norms)] for node, source in constraints.layers.items()]
        )
        rows = rows.reshape(-1, len(self._places) + 1)
        norms = np.array([log_norms.get(node, 0.0) for node in constraints.layers])
        held = np.append(self._alpha, 0.0)[None]
        system = np.block([[rows.T @ rows, held.T], [held, np.zeros((1, 1))]])
        sides = np.zeros((len(system), 2))
        sides[:-1, 0], sides[-1, 1] = -rows.T @ norms, 1.0
        self._even, self._per_alpha = np.linalg.lstsq(system, sides, rcond=None)[0][:-2].T
        measured = {node: source for node, source in constraints.layers.items() if node in log_norms}
        self.is_chain = all(source in self._places for node, source in measured.items() if weight_of(node.op))
        """Whether no activation or join ties any layer's factor."""
        self._log_norms = np.full(len(self._places), -np.inf)
        for node, source in measured.items():
            if (place := self._places.get(source)) is not None:
                self._log_norms[place] = max(self._log_norms[place], log_norms[node])

    def _row(self, form: LinearForm) -> np.ndarray:
        row = np.zeros(len(self._places))
        for name, coefficient in self._equations.reduced(form).items():
            row[self._places[name]] = coefficient
        return row

    def plan(self, log_alpha: float, log_ceiling: float, *, powers_of_two: bool) -> ScalePlan:
        """Alpha comes out lower than asked if the layers' ceiling, or `powers_of_two`, needs that."""
        most = log_ceiling - self._log_norms
        logs = np.minimum(self._even + log_alpha * self._per_alpha, most)
        if powers_of_two:
            logs = _LN2 * self._whole(logs / _LN2, most / _LN2, log_alpha / _LN2)
        sources = (name for name in self._equations.ages if isinstance(name, str))
        factors = {source: _factor(f"'{source}'", self._row({source: 1.0}) @ logs) for source in sources}
        alpha = _factor("The output", self._alpha @ logs)
        return ScalePlan({source: factor for source, factor in factors.items() if factor != 1}, alpha)

    def _whole(self, wanted: np.ndarray, most: np.ndarray, budget: float) -> np.ndarray:
        """Round the way that lowers alpha, then undo that for the largest remainders while alpha has room."""
        way = np.sign(self._alpha)
        whole = np.where(way, way * np.floor(way * wanted + _ROUNDING), wanted.round())
        whole = np.minimum(whole, np.floor(most))
        for place in np.argsort(-np.abs(wanted - whole), kind="stable"):
            fits = self._alpha @ whole + abs(self._alpha[place]) <= budget + _ROUNDING
            if fits and whole[place] + way[place] <= most[place]:
                whole[place] += way[place]
        return whole


def _factor(subject: str, log: float) -> float:
    if abs(log) > _LARGEST_LOG:
        raise RewriteError(
            f"{subject} would be multiplied by 1e{log / math.log(10):.0f}, which would "
            f"{'overflow' if log > 0 else 'underflow'} any dtype. Choose a nearer target."
        )
    exponent = round(log / _LN2)
    return 2.0**exponent if abs(log - exponent * _LN2) < _ROUNDING else math.exp(log)
