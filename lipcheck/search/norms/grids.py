"""Proposes the grid of frequencies for a convolution: as fine as a count of work allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer
from lipcheck.search.norms.lanczos import lanczos, noise
from lipcheck.search.norms.levels import top_vector
from lipcheck.search.proposer import Proposer, propose
from lipcheck.spectral.axis import Ring
from lipcheck.spectral.cholesky import Family, squared_norms
from lipcheck.spectral.conv import Refinement
from lipcheck.spectral.fourier import GridPoints
from lipcheck.spectral.grid import COARSEST, Grid
from lipcheck.spectral.interpolation import node_count
from lipcheck.spectral.symbol import lattice


def _refines(proposer: Proposer) -> bool:
    return proposer.effort.refine and deadline.affordable() > budget.LEAST_WORK_TO_REFINE


@propose.register
def _refinement(question: Refinement, proposer: Proposer, path: str) -> Answer:
    return {"refined": torch.tensor(1)} if _refines(proposer) else {}


@propose.register
def _grid_points(question: GridPoints, proposer: Proposer, path: str) -> Answer:
    plain, kernel = budget.LATE_GRID if proposer.is_late else budget.USUAL_GRID, question.kernel
    limits = budget.REFINED_GRID if _refines(proposer) else plain
    if question.grams_on:
        grid = _affordable(question, limits, proposer.effort.seed)
    else:
        most = limits.entries / math.prod(kernel.shape[:3])
        grid = _planned(kernel.shape[3:], question.rings, limits.resolution, most)
    proposer.notes[path] = grid
    return {"points": torch.tensor(grid.points)}


def _planned(taps: Sequence[int], rings: Sequence[Ring], resolution: float, limit: float) -> Grid:
    """At most `resolution` points per axis for each tap after the first, and about `limit` in all."""
    most = [2 * math.ceil(resolution * (count - 1) / 2) for count in taps]
    grid = Grid.of([min(n, ring.points or n) for n, ring in zip(most, rings, strict=True)], taps, rings)
    if grid.count <= limit or resolution <= COARSEST:
        return grid
    return _planned(taps, rings, max(COARSEST, 0.9 * resolution), limit)


def _affordable(question: GridPoints, limits: budget.GridLimits, seed: int) -> Grid:
    """Try one grid, and change it if it needs too many factorizations or is needlessly coarse."""
    kernel, rings = question.kernel, question.rings
    assert question.grams_on
    taps, order, nodes = kernel.shape[3:], min(kernel.shape[1:3]), node_count(kernel)
    most = limits.entries / (len(kernel) * nodes)
    affordable = limits.flops / (len(kernel) * order**2 * (1.4 * order + 4 * nodes + 300))
    grid = _planned(taps, rings, limits.resolution, most)
    if grid.count <= (affordable / 8 if any(grid.covering) else 4 * affordable):
        return grid
    if any(grid.covering):
        grid = _planned(taps, rings, budget.TRIAL_RESOLUTION, most)
    family, _ = question.grams_on(grid)
    peak, index = _guess_peak(family, seed)
    contenders = 1 + int((family.ceilings > peak).sum())
    resolution = limits.resolution
    if any(grid.covering):
        reached = top_singular(kernel, peak_near(grid, index), seed).value
        # The overshoot falls with the square of the resolution.
        excess = max(1.0, (math.sqrt(peak) - reached) / (limits.overshoot * math.sqrt(peak)))
        resolution = min(resolution, budget.TRIAL_RESOLUTION * math.sqrt(excess))
    elif contenders <= 4 * affordable:
        return grid
    other = _planned(taps, rings, resolution, min(most, grid.count * affordable / contenders))
    return grid if grid.count / 2 < other.count < grid.count * 1.5 else other


def _guess_peak(family: Family, seed: int) -> tuple[float, int]:
    index = family.ceilings.argmax()
    matrices = family.members(index[None])[0]
    matrix = matrices[torch.linalg.matrix_norm(matrices).argmax()]
    value = float(torch.linalg.vector_norm(matrix @ top_vector(matrix, 1e-3, seed)))
    return value * (1 + 1e-7), int(index)


def peak_near(grid: Grid, index: int) -> tuple[float, ...]:
    """The frequency at `index`, or the nearest multiple of pi if the grid steps over one there."""
    angles = grid.frequencies(torch.tensor([index]))[0].tolist()
    axes = zip(angles, (math.pi * round(angle / math.pi) for angle in angles), grid.points, strict=True)
    return tuple(near if abs(angle - near) < 1.5 * math.pi / n else angle for angle, near, n in axes)


@dataclass(frozen=True)
class Singular:
    """An estimate of K(w)'s top singular value, the group that has it, and its left singular vector."""

    value: float
    group: int
    vector: Tensor


def top_singular(kernel: Tensor, frequency: Sequence[float], seed: int) -> Singular:
    angles = lattice([range(taps) for taps in kernel.shape[3:]], kernel) @ kernel.new_tensor(frequency)
    if any(angle % math.pi for angle in frequency):
        symbol = torch.view_as_complex(kernel.flatten(3) @ torch.stack([angles.cos(), -angles.sin()], 1))
    else:
        symbol = kernel.flatten(3) @ angles.cos()
    ritz, vectors = lanczos(
        lambda rows: (rows.conj() @ symbol).conj() @ symbol.mT,
        noise((len(symbol), 1, symbol.shape[1]), seed, symbol),
        max_steps=100,
        until=lambda ritz: ritz.steps >= 4 and ritz.residual <= 1e-3 * ritz.value,
    )
    group = int(squared_norms(vectors).argmax())
    return Singular(math.sqrt(max(0.0, ritz.value)), group, vectors[group, 0].to(torch.complex128))
