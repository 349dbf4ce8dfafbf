"""Whether a value that leaves torch, by `.item()` or numpy, comes back into the outputs.

A model may only log it or branch on it. So it runs again with other values leaving, and its outputs tell.
"""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.profiling.jacobian import gradients, rounding_of, typical_sizes
from lipcheck.profiling.tokens import TOKEN_ADVICE
from lipcheck.profiling.trace import Trace, as_rows
from lipcheck.search.norms.lanczos import noise

_STEPS = (1e-3, 1e-2, 1e-1, 1e0, 1e1, 1e2, 1e3)
_JITTER = 0.01
_NEGLIGIBLE = 0.01
_SHIFTS = (1, 2, -1, -2)


def require_no_escape(trace: Trace) -> None:
    """At one sample, which the caller names."""
    if trace.left_tokens and _tokens_return(trace):
        raise ModelError(
            "the model computes with its tokens outside torch, so slopes from the embeddings would be too "
            f"low. {TOKEN_ADVICE}"
        )
    if any(each.requires_grad for each in trace.left) and _reals_return(trace):
        raise ModelError(
            "a value that depends on the input leaves torch, as by .item() or .numpy(), and reaches an "
            "output, so autograd's slopes would be too low. Keep it a tensor, or choose an output or a part "
            "without it with --until or --module."
        )


def _results(trace: Trace) -> Tensor:
    rows = as_rows(trace.outputs)[0]
    return torch.cat([rows, rows.new_tensor(trace.plain)]).nan_to_num(0.0, 0.0, 0.0)


def _tokens_return(trace: Trace) -> bool:
    """A test for one token, such as the padding, has two outcomes. A number has more."""
    seen = {tuple(_results(trace).tolist())}
    for shift in _SHIFTS:
        with suppress(ModelError):  # There may be no such token.
            swaps = {turn: trace.left[turn] + shift for turn in trace.left_tokens}
            seen.add(tuple(_results(trace.beside(swaps=swaps)).tolist()))
    return len(seen) > 2


def _reals_return(trace: Trace) -> bool:
    """Beside the sample, which may lie on a branch's threshold, and along what moves the values most."""
    x = as_rows(trace.inputs)
    sizes = typical_sizes(x)
    # Towards the mean, so that a model which asserts the range of its input still runs.
    inwards = (x.mean() - x).where(x != x.mean(), sizes)
    jitter = _JITTER * inwards * (1 + noise(x.shape, 0, x).sigmoid())
    here = trace.beside(jitter)
    weights = [_weights(each, turn) for turn, each in enumerate(here.left, 1)]
    pulled = sizes * as_rows(gradients(here.left, list(here.inputs.values()), weights)).nan_to_num(
        0.0, 0.0, 0.0
    )
    for step in _STEPS if pulled.any() else ():
        move = step * sizes * pulled / pulled.abs().max()
        try:
            # A branch that flips shows on one side only.
            if (returns := _shows(trace, here, jitter + move)) and _shows(trace, here, jitter - move):
                return True
        except ModelError:
            if step == _STEPS[0]:
                raise
            break
        if returns is False:
            break
    return False


def _weights(left: Tensor, seed: int) -> Tensor:
    """Random signs over its size, so that a large value which is only logged does not drown a small one."""
    size = left.detach().abs().double().mean()
    return (noise(left.shape, seed, size).sign() / (size or 1)).to(left)


def _shows(trace: Trace, here: Trace, offset: Tensor) -> bool | None:
    """Whether the outputs there need other values to leave than here. None if rounding could hide it."""
    stale = {turn: each for turn, each in enumerate(here.left) if each.requires_grad}
    before, true, replayed = map(_results, (here, trace.beside(offset), trace.beside(offset, stale)))
    if not before.shape == true.shape == replayed.shape:
        return False
    hidden, rounding = (true - replayed).abs(), rounding_of(here) * true.abs()
    allowed = _NEGLIGIBLE * (replayed - before).abs().max()
    if (hidden > rounding.clamp(min=allowed)).any():
        return True
    return False if allowed >= rounding.max() else None
