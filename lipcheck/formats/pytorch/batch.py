"""Tells whether a first axis that nobody gave counts samples, by running the model with it longer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from lipcheck.formats.pytorch.inputs import InputMismatch
from lipcheck.formats.pytorch.invocation import Invocation
from lipcheck.formats.pytorch.passes import passes_of
from lipcheck.formats.pytorch.reading import read_nested, settled
from lipcheck.formats.pytorch.recorder import WantsTokens

SAMPLES = 5
_CHOSEN = (True, False, False, True, False)


def mixes_samples(module: nn.Module, one: Invocation, many: Invocation) -> bool:
    """`many` has a first axis of SAMPLES where `one` has 1. A model that takes no such input mixes nothing.

    Each of two runs has NaN for some of the samples, which no ReLU or small weight can hide. No result may
    be reached from both groups, and what is left must be the results of a lone sample.
    """
    lone = [each.tensor.abs() if each.role == "real" else each.tensor for each in one.inputs]

    def batch(poisoned: bool) -> Iterator[Tensor]:
        for x, each in zip(lone, many.inputs, strict=True):
            if each.role != "real" or x.shape == each.shape:
                yield x.expand(each.shape)
            else:
                yield torch.cat([x * math.nan if chosen == poisoned else x for chosen in _CHOSEN])

    def mixes(call: Invocation) -> bool:
        longer = replace(many, gradients=call.gradients)
        with passes_of(module, read_nested) as passes, suppress(WantsTokens):
            runs = [passes.outputs(call, lone), *(passes.outputs(longer, [*batch(p)]) for p in (True, False))]
            return len({*map(len, runs)}) > 1 or not all(map(_keeps_apart, *runs))
        return False

    with suppress(InputMismatch):
        return settled([one], mixes)
    return False


def _keeps_apart(lone: Tensor, first: Tensor, second: Tensor) -> bool:
    if not first.numel() == second.numel() == SAMPLES * lone.numel():
        return False
    poisoned = first.isnan()
    if not (poisoned.any() or second.isnan().any()) and first.shape[:1] == (SAMPLES,):
        # A sign or an argmax turns NaN into a number, so there the rows must tell which results are clean.
        poisoned = torch.tensor(_CHOSEN, device=first.device).reshape(-1, *[1] * (first.dim() - 1))
    found = first.where(~poisoned, second).double().flatten().sort().values
    expected = lone.double().flatten().repeat(SAMPLES).sort().values
    scale = expected.nan_to_num(0.0, 0.0, 0.0).abs().max().item() if expected.numel() else 0.0
    return torch.allclose(found, expected, rtol=0, atol=0.05 * scale + 1e-5, equal_nan=True)
