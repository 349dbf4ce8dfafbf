"""How arrays among the options stand in reports and certificates. Stored baselines hold these forms."""

import hashlib
from typing import Any

from torch import Tensor

from lipcheck.graph import Box

_MOST_LISTED = 16


def describe(tensor: Tensor) -> Any:
    """For reports: a number, a short list or a digest. Arrays that differ have other descriptions."""
    if (tensor == tensor.min()).all():
        return tensor.min().item()
    while len(tensor) == 1:
        tensor = tensor[0]
    if tensor.numel() <= _MOST_LISTED:
        return tensor.tolist()
    return {"shape": list(tensor.shape), "sha256": hashlib.sha256(tensor.numpy().tobytes()).hexdigest()}


def describe_range(box: Box) -> list[float] | dict[str, Any]:
    """For reports: equal boxes give equal descriptions, and others do not. Stored baselines hold these."""
    lo, hi = box.lo.min().item(), box.hi.max().item()
    if (box.lo == lo).all() and (box.hi == hi).all():
        return [lo, hi]
    digest = hashlib.sha256(
        repr(tuple(box.lo.shape)).encode() + box.lo.numpy().tobytes() + box.hi.numpy().tobytes()
    )
    return {"lo": lo, "hi": hi, "sha256": digest.hexdigest()}


def describe_sample(sample: Tensor) -> Any:
    return describe(sample)
