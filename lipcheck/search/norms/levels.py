"""Proposes a level just above a matrix's top eigenvalue. A poor estimate costs time, never soundness."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Answer
from lipcheck.rounding import error_of
from lipcheck.search.norms.lanczos import lanczos, noise
from lipcheck.search.proposer import Proposer, propose
from lipcheck.spectral.cholesky import Level, margin


@dataclass(frozen=True, eq=False)
class Eigenpair:
    """The highest that was seen in a family of matrices, and the member that has it."""

    value: float
    vector: Tensor
    index: int


@propose.register
def _level(question: Level, proposer: Proposer, path: str) -> Answer:
    matrix, effort = question.matrix, proposer.effort
    vector = _top_vector(matrix, question.attempts + effort.refine, effort.seed)
    image = matrix @ vector
    value = float(torch.vdot(vector, image).real / torch.vdot(vector, vector).real)
    residual = float(torch.linalg.vector_norm(image - value * vector))
    slack = 2 * (residual + float(margin(matrix, value))) + error_of(len(matrix)) * abs(value)
    if path not in proposer.notes or value > proposer.notes[path].value:
        proposer.notes[path] = Eigenpair(value, vector.clone(), question.index)
    level = value + slack
    if level <= question.tried:
        level = question.tried + slack * 4**question.attempts
    return {"level": torch.tensor(level, dtype=torch.float64)}


def _top_vector(matrix: Tensor, care: int, seed: int) -> Tensor:
    if len(matrix) <= budget.SMALL_ORDER or care > 1:
        return torch.linalg.eigh(matrix).eigenvectors[:, -1]
    tolerance = 1e-13 if care else 5e-8 if len(matrix) <= budget.LARGE_ORDER else 8e-5
    if not care and len(matrix) > budget.LARGE_ORDER and 1e-12 < matrix.diagonal().abs().max() < 1e12:
        # Reading the matrix takes most of each step.
        single = matrix.to(torch.complex64 if matrix.is_complex() else torch.float32)
        return top_vector(single, tolerance, seed).to(matrix)
    return top_vector(matrix, tolerance, seed + care)


def top_vector(matrix: Tensor, tolerance: float, seed: int) -> Tensor:
    return lanczos(
        matrix.mv,
        noise([len(matrix)], seed, matrix),
        max_steps=480,
        until=lambda ritz: ritz.steps >= 8 and ritz.residual <= tolerance * abs(ritz.value),
    )[1]
