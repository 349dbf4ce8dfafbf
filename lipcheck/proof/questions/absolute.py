"""|J| entry by entry from matrices of absolute values. It is loose, but every bounded operator has a rule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lipcheck.graph import Value
from lipcheck.graph.box import TINY
from lipcheck.proof.absolute import pulled, pushed
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.scaled import Scaled
from lipcheck.rounding import error_of, float_above


def absolute_jacobian(layerwise: Layerwise) -> Tensor:
    """One pass for each entry of the narrower end. Raises OverflowError and NoBound."""
    inputs, outputs = layerwise.graph.inputs, layerwise.graph.outputs
    if sum(value.size for value in outputs) < sum(value.size for value in inputs):
        return torch.stack([_joined(pulled(layerwise, unit), inputs) for unit in _units(outputs)])
    return torch.stack([_joined(pushed(layerwise, unit), outputs) for unit in _units(inputs)], 1)


def _units(values: Sequence[Value]) -> Iterator[dict[Value, Scaled]]:
    for value in values:
        for unit in torch.eye(value.size, dtype=torch.float64):
            yield dict.fromkeys(values, Scaled.uniform(0)) | {value: Scaled.of(1, unit.view(value.shape))}


def _joined(found: Mapping[Value, Scaled], values: Sequence[Value]) -> Tensor:
    parts = [(found.get(value, Scaled.uniform(0)), value.shape) for value in values]
    joined = torch.cat(
        [(float_above(part.scale) * part.pattern).expand(shape).flatten() for part, shape in parts]
    )
    return joined * (1 + error_of(1)) + TINY
