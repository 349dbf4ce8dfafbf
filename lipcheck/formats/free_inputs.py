"""Masks, lengths and states that nobody gave a value: they vary like any other input."""

from __future__ import annotations

from collections.abc import Sequence

from lipcheck.errors import UsageError
from lipcheck.graph import Box


def free_notice(name: str) -> str:
    return (
        f"The input '{name}' varies like any other, over real numbers. "
        f"If it is a mask, a setting or a state, hold it with --fix {name}=VALUE."
    )


def require_masks_in_range(beside_tokens: Sequence[str], input_range: Box | None) -> None:
    """A range that was meant for the embeddings would shut out the values that a mask really takes."""
    if beside_tokens and input_range and input_range.lo.numel() == input_range.hi.numel() == 1:
        name, lo, hi = beside_tokens[0], input_range.lo.item(), input_range.hi.item()
        if not (lo <= 0 and hi >= 1):
            raise UsageError(
                f"--input-range is for the embeddings, and would keep '{name}' between {lo:g} and {hi:g}. "
                f"Hold it with --fix {name}=VALUE, or give a range for each entry in an .npz."
            )
