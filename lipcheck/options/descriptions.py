"""Turns the tensors among a run's options into the forms of `lipcheck.descriptions`."""

import hashlib
from typing import Any

from torch import Tensor

from lipcheck.descriptions import MOST_LISTED_ENDS, concealed, digested_box
from lipcheck.graph import Box

_MOST_LISTED = 16


def describe(tensor: Tensor) -> Any:
    """For reports: a number, a short list or a digest. Arrays that differ have other descriptions."""
    if (tensor == tensor.min()).all():
        return tensor.min().item()
    tensor = _without_leading_ones(tensor)
    if tensor.numel() <= _MOST_LISTED:
        return tensor.tolist()
    return {"shape": list(tensor.shape), "sha256": hashlib.sha256(tensor.numpy().tobytes()).hexdigest()}


def describe_range(box: Box) -> list[Any] | dict[str, Any]:
    """Two numbers, two short lists or a digest. Boxes that differ have other descriptions."""
    least, most = box.lo.min().item(), box.hi.max().item()
    if (box.lo == least).all() and (box.hi == most).all():
        return [least, most]
    if box.lo.numel() <= MOST_LISTED_ENDS:
        return [_without_leading_ones(end).tolist() for end in (box.lo, box.hi)]
    digest = digested_box(tuple(box.lo.shape), box.lo.numpy().tobytes(), box.hi.numpy().tobytes())
    return {"lo": least, "hi": most, "sha256": digest}


def describe_sample(sample: Tensor) -> Any:
    return concealed(describe(sample))


def _without_leading_ones(tensor: Tensor) -> Tensor:
    while len(tensor) == 1:
        tensor = tensor[0]
    return tensor
