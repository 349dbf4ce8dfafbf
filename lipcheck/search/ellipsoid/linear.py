"""A plan's linear steps in the form that the searches use: rounded freely, and scaled to stay near 1."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Value
from lipcheck.ops import Add, Diagonal
from lipcheck.proof.ellipsoid.pullback import Link
from lipcheck.proof.ellipsoid.steps import Columns, Map

LOG_ZERO = -1e4

LogScaled = tuple[Tensor, float]
"""A tensor, and the logarithm of a factor on it."""


def cast(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(like.device, like.dtype.to_complex() if tensor.is_complex() else like.dtype)


def log_of(tensor: Tensor) -> Tensor:
    tensor = tensor.double().cpu()
    return tensor.clamp(min=5e-324).log().where(tensor > 0, LOG_ZERO)


def spread_rows(directions: Tensor) -> Tensor:
    """Few enough rows to tune for."""
    rows = directions[directions.any(1)]
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), budget.ELLIPSOID_DIRECTIONS)).long()]


def scaled_matrices(step: Map, like: Tensor) -> tuple[dict[Value | None, float], Columns]:
    """For each source, the largest entry of T, and T over that."""
    peaks, matrices = {}, {}
    for key, matrix in step.matrices(step.space.fibres()).items():
        sizes = matrix.abs()
        peak = sizes.max().item() or 1.0
        # Tiny entries would breed subnormal numbers, which are slow.
        matrix = (matrix / peak).where(sizes > peak * torch.finfo(like.dtype).eps ** 1.25, 0)
        peaks[key], matrices[key] = peak, cast(matrix, like)
    return peaks, matrices


def _summed(terms: list[LogScaled]) -> LogScaled:
    scale = max(own for _, own in terms)
    first, *rest = (term if own == scale else term * math.exp(own - scale) for term, own in terms)
    return sum(rest, first), scale


class Carrier:
    """Applies a map to vectors (frequency, coordinate, column). On a torus it forms no matrix."""

    def __init__(self, step: Map, like: Tensor) -> None:
        self.step, self.like, space = step, like, step.space
        self.peaks, self.matrices = ({}, {}) if space.torus else scaled_matrices(step, like)
        frequencies = space.frequencies(space.fibres())
        self.filters = {
            link: (cast(link.stencil.weight, like), cast(link.waves(space, frequencies), like))
            for link in step.links
            if link.stencil
        }

    def push(self, sources: Mapping[Value | None, LogScaled]) -> LogScaled:
        step, space = self.step, self.step.space
        if not space.torus:
            images = {key: matrix @ sources[key][0] for key, matrix in self.matrices.items()}
            return _summed(
                [
                    (x.real.sum(0)[None], math.log(self.peaks[key]) + sources[key][1])
                    for key, x in images.items()
                ]
            )
        scale = max(own for _, own in sources.values())
        values: dict[Value, Tensor] = {}
        for key, (vectors, own) in sources.items():
            held = (key,) if key else step.held
            parts = (vectors * math.exp(own - scale)).split([space.width(value) for value in held], 1)
            values |= dict(zip(held, parts, strict=True))
        for link in step.links:
            values[link.node.output] = self._through(link, [values[value] for value in link.node.inputs])
        joint = torch.cat([values[value] for value in step.results], 1)
        return space.folded(joint, step.stride), scale + math.log(math.prod(step.stride)) / 2

    def _through(self, link: Link, inputs: list[Tensor]) -> Tensor:
        op = link.node.op
        if link.stencil:
            return _filtered(inputs[0], *self.filters[link], link.stencil.groups)
        if isinstance(op, Diagonal):
            return inputs[0] * cast(self.step.space.largest(op.slope, link.node.output), self.like)[:, None]
        return op.run(*inputs) if isinstance(op, Add) else torch.cat(inputs, 1)


def _filtered(vectors: Tensor, weight: Tensor, waves: Tensor, groups: int) -> Tensor:
    if weight.dim() == 1:
        return vectors * (waves @ weight.to(waves))[:, None, None]
    taps = vectors.permute(1, 2, 0).contiguous()[:, None] * waves.T.contiguous()[:, None]
    parts = torch.view_as_real(taps) if taps.is_complex() else taps
    mixed = weight.reshape(groups, len(weight) // groups, -1) @ parts.reshape(groups, weight[0].numel(), -1)
    mixed = mixed.reshape(len(weight), *parts.shape[2:])
    return (torch.view_as_complex(mixed) if taps.is_complex() else mixed).permute(2, 0, 1)
