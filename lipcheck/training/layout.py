"""Where each constant of a graph comes from in the stored tensors.

A reader may transpose, slice, tile or scale a stored tensor on its way into the graph. Probes find that map
for any reader: they are stored, read back, and decoded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.errors import LipcheckError
from lipcheck.graph import Const, Graph
from lipcheck.graph.constants import Constants, constants_in, graph_with

Values = Mapping[str, Tensor]
"""Stored tensors, by name."""

ReadBack = Callable[[Values], Graph | None]
"""The graph of the model, once these values are stored in it."""

_MOST_DIGIT_VALUES = 2**16


@dataclass(frozen=True, eq=False)
class Placement:
    """constant = scale * stored.flatten()[index]"""

    source: str
    index: Tensor
    scale: Tensor
    in_order: bool
    """Whether the constant is the stored tensor, reshaped."""

    def constant(self, stored: Tensor) -> Tensor:
        if self.in_order:
            return stored.reshape(self.index.shape)
        entries = stored.flatten().index_select(0, self.index.flatten().to(stored.device))
        return entries.reshape(self.index.shape) * self.scale.to(stored)

    def in_stored(self, amounts: Tensor, stored: Tensor) -> Tensor:
        """The stored tensor whose constant is nearest to `amounts`. Entries that it does not read are 0."""
        if self.in_order:
            return amounts.reshape(stored.shape)
        index, scale = self.index.flatten().to(stored.device), self.scale.flatten().to(stored)
        zeros = stored.new_zeros(stored.numel())
        weights = zeros.index_add(0, index, scale.square())
        sums = zeros.index_add(0, index, amounts.flatten() * scale)
        return (sums / weights.where(weights > 0, 1.0)).reshape(stored.shape)


@dataclass(frozen=True, eq=False)
class Layout:
    placements: Mapping[Const, Placement]
    stored: Values
    """The tensors whose every use is among `placements`."""
    unplaced: tuple[str, ...]
    """Tensors that were asked for, and reach the graph in some other way."""

    def constants(self, values: Values) -> Constants:
        return {
            const: Const(place.constant(values[place.source])) for const, place in self.placements.items()
        }

    def describes(self, graph: Graph, values: Values, stored: Graph | None) -> bool:
        """Whether `stored` is the graph with these values, but for the rounding of the stored dtypes."""
        expected = [const.tensor for const in constants_in(graph_with(graph, self.constants(values)))]
        found = [const.tensor for const in constants_in(stored)] if stored else []
        slack = 4 * _rounding(self.stored)
        return [each.shape for each in expected] == [each.shape for each in found] and all(
            torch.equal(a, b) or torch.dist(a.double(), b.double()) <= slack * a.double().norm()
            for a, b in zip(expected, found, strict=True)
        )


def _rounding(tensors: Values) -> float:
    return max(
        torch.finfo(dtype).eps for dtype in (torch.float32, *(each.dtype for each in tensors.values()))
    )


def find_layout(
    graph: Graph, names: Iterable[str], stored: Callable[[str], Tensor], read_back: ReadBack
) -> Layout:
    """All the tensors are probed together, and halves of them only if that fails."""
    names, tensors = list(names), {}
    for name in names:
        try:
            tensor = stored(name)
        except LipcheckError:
            continue
        if tensor.is_floating_point() and tensor.numel() and tensor.isfinite().all():
            tensors[name] = tensor.detach().to("cpu", copy=True)
    placements = _placed(graph, tensors, read_back)
    found = {place.source for place in placements.values()}
    kept = {name: tensor for name, tensor in tensors.items() if name in found}
    return Layout(placements, kept, tuple(name for name in names if name not in found))


def _placed(graph: Graph, tensors: Values, read_back: ReadBack) -> dict[Const, Placement]:
    try:
        return _probed(graph, tensors, read_back) if tensors else {}
    except (LipcheckError, _Unexplained):
        items, half = list(tensors.items()), len(tensors) // 2
        parts = (items[:half], items[half:]) if half else ()
        return {
            const: place for part in parts for const, place in _placed(graph, dict(part), read_back).items()
        }


class _Unexplained(Exception):
    """A probe changed the graph in a way that no placement describes."""


def _probed(graph: Graph, tensors: Values, read_back: ReadBack) -> dict[Const, Placement]:
    """Probe k multiplies each entry by 1 + (digit k of its index) / base. Ratios then spell the index."""
    originals, random = list(constants_in(graph)), torch.Generator().manual_seed(0)

    def read(values: Values) -> list[Tensor]:
        if (probed := read_back(values)) is None:
            raise _Unexplained
        found = [const.tensor.double() for const in constants_in(probed)]
        if len(probed.nodes) != len(graph.nodes) or [c.shape for c in originals] != [t.shape for t in found]:
            raise _Unexplained
        return found

    plain = {name: _plain_probe(tensor, random) for name, tensor in tensors.items()}
    firsts = read(plain)
    rounding = _rounding(tensors)
    base, worth = min(_MOST_DIGIT_VALUES, max(2, int(1 / (8 * rounding)))), 1
    indices = {place: firsts[place] * 0 for place, const in enumerate(originals) if const.source in tensors}
    while worth < max(tensor.numel() for tensor in tensors.values()):
        spelt = read({name: _with_digits(probe, base, worth) for name, probe in plain.items()})
        for place, index in indices.items():
            index += ((spelt[place] / firsts[place] - 1) * base).round().nan_to_num(0, 0, 0) * worth
        worth *= base
    placements = {}
    for place, const in enumerate(originals):
        if const.source and const.source in tensors:
            placements[const] = _placement(const, indices[place].long(), firsts[place], plain[const.source])
            expected = placements[const].constant(tensors[const.source].double())
            if not torch.allclose(expected, const.tensor.double(), rtol=4 * rounding, atol=0):
                raise _Unexplained
        elif not torch.equal(firsts[place], const.tensor.double()):
            raise _Unexplained
    return placements


def _plain_probe(tensor: Tensor, random: torch.Generator) -> Tensor:
    """A power of two, which every dtype holds. Signs are mixed unless they may matter, as in a variance."""
    size = tensor.double().square().mean().sqrt().item() or 1.0
    signs = torch.randint(2, tensor.shape, generator=random) * 2 - 1 if (tensor < 0).any() else 1
    return torch.full(tensor.shape, size / 2, dtype=torch.float64).log2().round().exp2() * signs


def _with_digits(probe: Tensor, base: int, worth: int) -> Tensor:
    digits = torch.arange(probe.numel()).reshape(probe.shape) // worth % base
    return probe * (1 + digits.double() / base)


def _placement(const: Const, index: Tensor, probed: Tensor, probe: Tensor) -> Placement:
    assert const.source
    if index.numel() and not 0 <= index.min() <= index.max() < probe.numel():
        raise _Unexplained
    scale = probed / probe.flatten()[index]
    in_order = torch.equal(index.flatten(), torch.arange(probe.numel())) and bool((scale == 1).all())
    return Placement(const.source, index, scale, in_order)
