"""Plain iteration made cheaper for wide recurrences, where nearly all the time goes into products with W."""

import torch
from torch import Tensor

from lipcheck.nn.solvers.methods import Steps, iterate
from lipcheck.nn.solvers.problems import Equation, Recurrence, lengths

BLOCKS = 4
NARROWEST_BLOCK = 64
COARSE_WORK = 2**24
COARSE_ERROR = 2.0**-8


def sweep(problem: Equation, z: Tensor) -> Steps:
    """Block Gauss-Seidel: a sweep costs one plain step, and each block already sees those before it."""
    size = z.shape[1]
    if not isinstance(problem, Recurrence) or size < 2 * NARROWEST_BLOCK:
        return iterate(problem, z)
    width = max(NARROWEST_BLOCK, -(-size // BLOCKS))
    blocks = [slice(start, start + width) for start in range(0, size, width)]
    return (_coarse if _coarse_pays(z) else _exact)(problem, z, blocks)


def _coarse_pays(z: Tensor) -> bool:
    large = z.is_cpu and z.dtype == torch.float32 and z.numel() * z.shape[1] >= COARSE_WORK
    return large and torch.cpu._is_avx512_bf16_supported()


def _exact(problem: Recurrence, z: Tensor, blocks: list[slice]) -> Steps:
    fed = problem.feed(z).clone()
    # Sliced once: at a few hundred entries, making views costs as much as the products.
    pieces = [
        (
            problem.injection[:, block].contiguous(),
            problem.weight[block].T,
            problem.activation_of(block),
            problem.feed_of(block),
            fed[:, block],
        )
        for block in blocks
    ]
    while True:
        parts = []
        for injection, weight, activation, feed, target in pieces:
            parts.append(activation(torch.addmm(injection, fed, weight)))
            target.copy_(feed(parts[-1]))
        previous, z = z, torch.cat(parts, dim=1)
        yield z, z - previous


def _coarse(problem: Recurrence, z: Tensor, blocks: list[slice]) -> Steps:
    """Multiply only the change since an anchor, in bfloat16. Move the anchor when rounding starts to tell."""
    weights = [problem.weight[block].bfloat16() for block in blocks]
    maps = [(problem.activation_of(block), problem.feed_of(block)) for block in blocks]
    anchor, base, change = torch.zeros_like(z), problem.injection, problem.feed(z).bfloat16()
    while True:
        parts = []
        for block, weight, (activation, feed) in zip(blocks, weights, maps, strict=True):
            # The kernels are faster with a contiguous matrix on the left.
            product = (weight @ change.T).T if weight.is_contiguous() else change @ weight.T
            parts.append(activation(base[:, block] + product))
            change[:, block] = feed(parts[-1]) - anchor[:, block]
        previous, z = z, torch.cat(parts, dim=1)
        step = lengths(z - previous)[:, None]
        rounding = COARSE_ERROR * lengths(change.float())[:, None]
        yield z, step + rounding
        if (step / rounding).nan_to_num(0.0, 0.0).max() <= 4:
            anchor = problem.feed(z)
            base = torch.addmm(problem.injection, anchor, problem.weight.T)
            z = problem.activation(base.clone())
            change = (problem.feed(z) - anchor).bfloat16()
