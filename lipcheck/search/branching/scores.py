"""Where to split a cell."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from lipcheck.graph import Answer
from lipcheck.proof.branching.cells import Cells
from lipcheck.proof.branching.jacobians import Derivatives
from lipcheck.proof.branching.network import Network

_KINK_SHARE, _CROWD = 0.3, 24
"""A kink is cut if it has that share of the best input's score, while so few neurons are unstable."""
_SHARE_STEPS = 2**40
"""Coarser than float64, whose roundoff would tell how large the centre's entries are."""


def neuron_scores(network: Network, found: Derivatives, excess: Tensor | None, backward: bool) -> Tensor:
    """What the doubt in each neuron's slope adds to the bound, in the first order."""
    y, spans = found.far, network.spans[1:][:: -1 if backward else 1]
    scores = y.centre.new_zeros(len(y.centre), len(network.lo))
    if not spans:
        return scores
    if excess is None:
        shares = y.radii.norm(dim=1) * y.generators.norm(dim=2)
    else:
        rows, worst = torch.arange(len(scores)), excess.argmax(1)
        width = y.centre.shape[2]
        shares = y.radii[rows, worst // width] * y.generators[rows, :, worst % width].abs()
    owners = torch.cat([neurons + span.start for neurons, span in zip(found.neurons, spans, strict=True)], 1)
    return scores.scatter(1, owners[:, : shares.shape[1]], shares.nan_to_num(1e100, 1e100))


def _input_scores(network: Network, cells: Cells, scores: Tensor) -> Tensor:
    """Each neuron's score, shared among t and the inputs by how much of its range is due to each."""
    count = network.spans[0].stop
    total = 1e-250 * (cells.hi - cells.lo)[:, :count]
    for z, span in zip(cells.values[1:], network.spans[1:], strict=True):
        parts = (z.generators[:, :count] * z.radii[:, 0, :count, None]).square()
        total += (parts @ (scores[:, span] / (parts.sum(1) + 1e-200))[..., None])[..., 0]
    return total


def _sharpness(network: Network, cells: Cells) -> Tensor:
    """A cut is blunt where a neuron's range is due to relaxing earlier ones, and not to the input."""
    count = network.spans[0].stop
    parts = [(z.radii[..., :count] @ z.generators[:, :count].abs() / z.reach)[:, 0] for z in cells.values]
    return (torch.cat([parts[0][:, :1], *parts], 1).nan_to_num(1.0) ** 8).clamp(min=0.25)


def _thresholds(network: Network, cells: Cells) -> tuple[Tensor, Tensor]:
    """Each variable's midpoint, or a kink inside its range; and which are kinks."""
    lo, hi = cells.lo, cells.hi
    # A range without an end is cut ever further out.
    middle = (lo / 2 + hi / 2).where(
        (hi - lo).isfinite(), (2 * lo.abs() + 1).where(lo > -torch.inf, -2 * hi.abs() - 1)
    )
    middle, is_kink = middle.nan_to_num(0.0, 0.0, 0.0), torch.zeros_like(lo, dtype=torch.bool)
    for span, place in _kinks(network):
        inside = (lo[:, span] < place) & (place < hi[:, span])
        middle[:, span] = place.where(inside, middle[:, span])
        is_kink[:, span] |= inside
    return middle, is_kink


def _kinks(network: Network) -> Iterator[tuple[slice, Tensor]]:
    for layer, span in zip(network.layers, network.spans[1:], strict=True):
        if not all(map(callable, layer.curve.pieces)):
            for knot in layer.curve.knots:
                yield (
                    span,
                    torch.as_tensor(knot, dtype=torch.float64).expand(layer.shape).flatten().to(network.lo),
                )


def as_shares(network: Network, variable: Tensor, threshold: Tensor) -> Answer:
    """Thresholds as shares of their variables' ranges, as the midpoints of a ball spell out its centre.

    A kink is the model's own number, and must be met exactly.
    """
    lo, hi = network.lo.cpu()[variable], network.hi.cpu()[variable]
    share = ((threshold - lo) / (hi - lo) * _SHARE_STEPS).round() / _SHARE_STEPS
    is_share = (hi - lo).isfinite() & share.isfinite()
    for span, place in _kinks(network):
        at_kink = torch.full_like(network.lo, torch.nan).slice_scatter(place, 0, span.start, span.stop)
        is_share &= threshold != at_kink.cpu()[variable]
    return {"threshold": share.where(is_share, threshold), "is_share": is_share.long()}


def best_split(network: Network, cells: Cells, scores: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """An input where they are few, unless one kink holds much of the doubt, which no box could leave."""
    thresholds, is_kink = _thresholds(network, cells)
    best, variable = gains.max(1)
    if cells.values and network.layers:
        of_inputs = _input_scores(network, cells, scores)
        of_input, entry = of_inputs.max(1)
        of_kink, kink = (gains * is_kink * _sharpness(network, cells)).max(1)
        # Among many unstable neurons only a smaller box helps, as a cut leaves the zonotope as it is.
        crowding = (scores.count_nonzero(1) / _CROWD).clamp(min=1).square()
        at_kink = of_kink > _KINK_SHARE * crowding * of_input
        variable = kink.where(at_kink, entry.where(of_input * 4 >= best, variable))
    threshold = thresholds.gather(1, variable[:, None])
    divides = (cells.lo.gather(1, variable[:, None]) < threshold) & (
        threshold < cells.hi.gather(1, variable[:, None])
    )
    return variable.where(divides[:, 0] & (best > 0), -1), threshold[:, 0]
