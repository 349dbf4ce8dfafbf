"""Power iteration with Lanczos acceleration. Its estimates approach the truth from below."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget


@dataclass(frozen=True)
class Ritz:
    """The state after `steps` products. Some eigenvalue lies within `residual` of `value`."""

    value: float
    residual: float
    gain: float
    """How much `value` rose in each of the latest steps."""
    steps: int


def noise(shape: Sequence[int], seed: int, like: Tensor) -> Tensor:
    """The same Gaussian sample on every device, without touching the global generator."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed), device="cpu").to(like)


def length(vector: Tensor) -> float:
    """The l2 norm, in double precision, even where the squares would leave the range of a float."""
    sizes = vector.abs().double()
    largest = float(sizes.max()) if sizes.numel() else 0.0
    return largest * float(torch.linalg.vector_norm(sizes / largest)) if largest else 0.0


def adjoint(image: Tensor, origin: Tensor, output: Tensor) -> Tensor:
    """A^T `output`, where autograd recorded `image` as A `origin` plus a constant."""
    # Passing `output` as `grad_outputs` would import sympy, which takes longer than most certificates.
    return torch.autograd.grad((image * output).sum(), origin, retain_graph=True, materialize_grads=True)[0]


def lanczos(
    apply: Callable[[Tensor], Tensor], start: Tensor, *, max_steps: int, until: Callable[[Ritz], bool]
) -> tuple[Ritz, Tensor]:
    """The top eigenvalue and unit eigenvector of the Hermitian map `apply`, whose norm should be moderate.

    A basis that outgrows its memory restarts from the best vector so far.
    """
    capacity = min(max_steps, start.numel(), max(8, min(160, budget.LANCZOS_ENTRIES // start.numel())))
    basis = start.new_empty(capacity, start.numel())
    basis[0] = start.reshape(-1) / length(start)
    diagonal: list[float] = []
    links: list[float] = []
    ritz = Ritz(0.0, 0.0, 0.0, 0)
    for step in range(1, max_steps + 1):
        known = basis[: len(diagonal) + 1]
        rest, overlap = _orthogonalize(apply(known[-1].view(start.shape)).reshape(-1), known)
        diagonal.append(overlap)
        links.append(float(torch.linalg.vector_norm(rest)))
        exhausted = links[-1] <= torch.finfo(start.dtype).eps * max(map(abs, diagonal))
        last = exhausted or step == max_steps or len(known) == start.numel()
        if last or len(known) == capacity or step - ritz.steps > len(known) // 8:
            value, weights = _top_of_tridiagonal(diagonal, links[:-1])
            gain = (value - ritz.value) / (step - ritz.steps)
            ritz = Ritz(value, links[-1] * abs(float(weights[-1])), gain, step)
            if last or until(ritz):
                break
        if len(known) < capacity:
            basis[len(known)] = rest / links[-1]
        else:
            basis[0] = weights.to(basis) @ known
            diagonal, links = [], []
    return ritz, (weights.to(basis) @ known).view(start.shape)


def _orthogonalize(vector: Tensor, basis: Tensor) -> tuple[Tensor, float]:
    """The part of `vector` outside the basis, and its overlap with the last row. Two passes beat rounding."""
    overlaps = (basis @ vector.conj()).conj()
    vector = vector - overlaps @ basis
    return vector - (basis @ vector.conj()).conj() @ basis, float(overlaps[-1].real)


def _top_of_tridiagonal(diagonal: list[float], links: list[float]) -> tuple[float, Tensor]:
    middle, side = (torch.tensor(part, dtype=torch.float64, device="cpu") for part in (diagonal, links))
    values, vectors = torch.linalg.eigh(middle.diag() + side.diag(-1))
    return float(values[-1]), vectors[:, -1]
