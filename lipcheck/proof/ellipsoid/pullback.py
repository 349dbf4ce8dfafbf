"""Rows of a matrix, multiplied on the right by one linear operator: entry by entry, or at each frequency.

Rows are (frequency, row, coordinate), and set the precision. A vector stands for a diagonal matrix, which
spares the first product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lipcheck.graph import Node, Shape
from lipcheck.ops import Add, Concat, Conv, Copying, Dense, Diagonal, Linear, Resample, Reshape, Sum, Weighted
from lipcheck.ops.stencil import Stencil
from lipcheck.proof.ellipsoid.spaces import Frequencies, Pitch, Space
from lipcheck.spectral.grid import window_autocorrelation

FLAT_OPS = (Dense, Conv, Diagonal, Add, Copying, Resample, Sum)


def as_matrix(rows: Tensor) -> Tensor:
    return rows.diag_embed()[None] if rows.dim() == 1 else rows


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where either may be real, and a may be a diagonal."""
    if a.dim() == 1:
        return a[:, None] * b
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype) @ b.to(dtype)


def stencil_of(node: Node, rank: int) -> Stencil | None:
    op = node.op
    return op.stencil(node.inputs[0].shape, rank) if isinstance(op, Linear) and node.inputs else None


def layer_rank(node: Node) -> int | None:
    """For a layer with weights, how many axes follow its channels: 0 if it is dense."""
    axes = len(node.output.shape)
    return axes - 1 - node.op.channel_axis % axes if isinstance(node.op, Weighted) else None


def amplified(stencil: Stencil, reach: Pitch, points: Pitch) -> Stencil:
    """A filter whose symbols on a grid have this one's, at any frequency, as a convex combination.

    The combination is that of `spectral.grid`, and is the same for all filters with offsets in `reach`.
    """
    weight = stencil.weight.double()
    for offsets, far, count in zip(stencil.offsets.T, reach, points, strict=True):
        weight = weight / window_autocorrelation(2 * far + 1, count)[offsets + far] if far else weight
    return replace(stencil, weight=weight)


def acts_on_channels(node: Node, space: Space) -> bool:
    """Whether the node only scales, adds or stacks channels, alike at every position."""
    op = node.op
    if isinstance(op, Diagonal):
        return torch.equal(space.largest(op.slope, node.output), -space.largest(-op.slope, node.output))
    return isinstance(op, Add) or (
        isinstance(op, Concat) and op.axis == len(node.output.shape) - space.rank - 1
    )


@dataclass(frozen=True, eq=False)
class Link:
    """A linear node. On a torus its input's entries lie `spacing` grid points apart."""

    node: Node
    stencil: Stencil | None = None
    spacing: Pitch = ()

    def roundings(self, space: Space) -> int:
        """At least the number of roundings, in a row, behind one entry that `pull` returns."""
        op, terms = self.node.op, space.width(self.node.output)
        if self.stencil:
            return 4 * (terms + len(self.stencil.offsets)) + 64 * space.rank
        if isinstance(op, Conv):
            return terms * math.prod(op.weight.shape[2:])
        if isinstance(op, Resample):
            return sum(taps.index.numel() + 8 for taps in op.axes.values())
        return 16 if isinstance(op, Diagonal | Add) else terms + 2

    def waves(self, space: Space, frequencies: Frequencies | None) -> Tensor:
        """The factor on each tap of the stencil at each frequency. Real ones are all 1."""
        assert self.stencil
        offsets = self.stencil.offsets * torch.tensor(self.spacing, dtype=torch.long)
        if frequencies and space.rank:
            return frequencies.waves(offsets)
        return torch.ones(1, len(offsets), dtype=torch.float64)

    def pull(self, rows: Tensor, space: Space, frequencies: Frequencies | None) -> Sequence[Tensor]:
        """The rows for each input. Without frequencies, weights count as their sizes."""
        node, op, absolute = self.node, self.node.op, frequencies is None
        if self.stencil:
            return [_pull_filter(self.stencil, rows, self.waves(space, frequencies), absolute=absolute)]
        if isinstance(op, Diagonal):
            return [rows * space.largest(op.slope.abs() if absolute else op.slope, node.output).to(rows.real)]
        if isinstance(op, Add):
            return [rows, -rows if op.subtract and not absolute else rows]
        if isinstance(op, Reshape):
            return [rows]
        if isinstance(op, Weighted):
            weight = op.weight.tensor.to(rows)
            return [_pull_layer(node, op, weight.abs() if absolute else weight, rows)]
        rows, widths = as_matrix(rows), [space.width(value) for value in node.inputs]
        if space.torus:
            return rows.split(widths, -1)
        if isinstance(op, Copying):
            gathered = rows.new_zeros(*rows.shape[:2], 1 + sum(widths))
            return gathered.index_add(-1, self._places.to(rows.device), rows)[..., 1:].split(widths, -1)
        fields, shape = rows.reshape(-1, *node.output.shape), (rows.shape[1], *node.inputs[0].shape)
        if isinstance(op, Resample):
            axes = {axis + 1: taps.absolute() if absolute else taps for axis, taps in op.axes.items()}
            fields = _transposed(Resample(axes, op.label).run, shape, fields, rows.requires_grad)
        else:
            assert isinstance(op, Sum)
            fields = fields.expand(shape) / (widths[0] // node.output.size if op.mean else 1)
        return [fields.reshape(1, shape[0], -1)]

    @cached_property
    def _places(self) -> Tensor:
        assert isinstance(self.node.op, Copying)
        return self.node.op.index(*(value.shape for value in self.node.inputs)).flatten() + 1


def _pull_filter(stencil: Stencil, rows: Tensor, waves: Tensor, *, absolute: bool) -> Tensor:
    weight = stencil.weight.to(rows.real)
    taps = (weight.abs() if absolute else weight).reshape(-1, len(stencil.offsets)).T
    if waves.is_complex():
        symbols = torch.complex(waves.real.to(taps) @ taps, waves.imag.to(taps) @ taps)
    else:
        symbols = taps.sum(0, keepdim=True)
    if weight.dim() == 1:
        return as_matrix(rows) * symbols[:, None]
    symbols = symbols.unflatten(1, (stencil.groups, -1, weight.shape[1]))
    if stencil.groups == 1:
        return matmul(rows, symbols[:, 0])
    grouped = as_matrix(rows).unflatten(2, (stencil.groups, -1)).transpose(1, 2)
    return matmul(grouped, symbols).transpose(1, 2).flatten(2)


def _pull_layer(node: Node, op: Weighted, weight: Tensor, rows: Tensor) -> Tensor:
    (x,), y = node.inputs, node.output
    # Some exporters write a dense layer as a convolution that covers its whole input.
    edges = isinstance(op, Conv) and (op.geometry.transposed or any(map(any, op.geometry.padding)))
    plain = not edges and (isinstance(op, Conv) or weight.dim() == 2)
    if plain and (len(weight), weight[0].numel()) == (y.size, x.size):
        return matmul(rows, weight.flatten(1)[None])
    fields = as_matrix(rows).reshape(-1, *y.shape)
    if isinstance(op, Dense):
        return (fields @ weight).reshape(1, len(fields), -1)
    batch, live = (len(fields) * x.shape[0], *x.shape[1:]), rows.requires_grad or weight.requires_grad
    pulled = _transposed(lambda z: op.apply(z, weight), batch, fields.flatten(0, 1), live)
    return pulled.reshape(1, len(fields), -1)


def _transposed(linear: Callable[[Tensor], Tensor], shape: Shape, rows: Tensor, live: bool) -> Tensor:
    """With `live` it keeps gradients. `torch.func` would import a compiler, which takes a second."""
    with torch.enable_grad():
        probe = rows.new_zeros(shape).requires_grad_()
        return torch.autograd.grad((linear(probe) * rows).sum(), probe, create_graph=live)[0]
