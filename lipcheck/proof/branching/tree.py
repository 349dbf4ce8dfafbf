"""A tree of splits, and the bound that its leaves prove.

A split cuts a cell in two at a threshold on one variable, so the leaves cover the region whatever the splits
are. Along a segment, the derivative is almost everywhere the Jacobian of some leaf: where a pre-activation
stays on a threshold its own derivative is 0, and either side's slope will do. The region is convex, so the
largest bound of a leaf is a Lipschitz constant.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lipcheck.graph.choices import Answer, Unproved, entry
from lipcheck.proof.branching.cells import enclose, follows_values
from lipcheck.proof.branching.cuts import is_refuted, narrowed
from lipcheck.proof.branching.jacobians import Chain, measure, runs_backward
from lipcheck.proof.branching.network import Interval, Network
from lipcheck.proof.branching.semidefinite import fits_semidefinite, semidefinite_bound
from lipcheck.proof.branching.zonotopes import DERIVATIVE_SYMBOLS, VALUE_SYMBOLS
from lipcheck.proof.paths import L2, Norm
from lipcheck.ranks import Job, run_all

DEEPEST = 1024
_BATCH_ENTRIES = 2**22
_NONE = torch.zeros(0, dtype=torch.int64)
_NO_SPLITS = {"parent": _NONE, "variable": _NONE, "threshold": _NONE.double()}


def roots(network: Network) -> Interval:
    """The whole region, or the faces of a projective network's cube."""
    if not network.projective:
        return network.lo[None], network.hi[None]
    ends = torch.stack([network.lo, network.hi])[:, : network.spans[0].stop]
    side, variable = ends.nonzero(as_tuple=True)
    lo, hi = (
        end.expand(len(side), -1).scatter(1, variable[:, None], ends[side, variable, None])
        for end in (network.lo, network.hi)
    )
    return lo, hi


def batch_size(network: Network, norm: Norm | None) -> int:
    """Cells that are bounded together, so that the memory is capped."""
    widths, directions = network.widths, network.widths[-runs_backward(network, norm)]
    entries = (directions + sum(min(width, DERIVATIVE_SYMBOLS) for width in widths[1:-1])) * max(widths)
    entries += (directions + (widths[0] + 2 * VALUE_SYMBOLS) * follows_values(network)) * sum(widths)
    return max(16 if entries < _BATCH_ENTRIES // 2 else 1, min(512, _BATCH_ENTRIES // entries))


@dataclass(frozen=True, eq=False)
class Tree:
    """The roots are the first cells. Split k cuts `parent[k]`, and adds the part below and the part above."""

    parent: Tensor
    variable: Tensor
    threshold: Tensor

    def limits(self, network: Network, cells: Tensor) -> Interval:
        lo, hi = roots(network)
        first, rows = len(lo), torch.arange(len(cells))
        ends = torch.full((len(cells), 2, lo.shape[1]), torch.inf, dtype=torch.float64)
        cells = cells.clone()
        for _ in range(DEEPEST):
            if not len(rows := rows[cells[rows] >= first]):
                break
            split, above = (cells[rows] - first) // 2, (cells[rows] - first) % 2
            place = (rows, above, self.variable[split])
            ends[place] = ends[place].minimum(self.threshold[split] * (1 - 2 * above))
            cells[rows] = self.parent[split]
        # A deeper cell keeps only its last limits, and lies in the hull of the roots.
        lo, hi, root = (
            torch.cat([lo, network.lo[None]]),
            torch.cat([hi, network.hi[None]]),
            cells.clamp(max=first),
        )
        return lo[root].maximum(-ends[:, 1].to(lo)), hi[root].minimum(ends[:, 0].to(lo))


@dataclass(frozen=True, eq=False)
class Multipliers:
    """A sparse matrix with a row for each cell and a column for each variable, sorted by cell."""

    cell: Tensor
    variable: Tensor
    value: Tensor

    @staticmethod
    def read(answer: Answer, name: str, variables: int) -> Multipliers:
        if f"{name}_cell" not in answer:
            return Multipliers(_NONE, _NONE, _NONE.double())
        cell = entry(answer, f"{name}_cell", (-1,), torch.int64)
        variable = entry(answer, f"{name}_variable", (len(cell),), torch.int64)
        if ((variable < 0) | (variable >= variables)).any() or (cell[1:] < cell[:-1]).any():
            raise Unproved
        return Multipliers(cell, variable, entry(answer, f"{name}_value", (len(cell),)))

    def rows(self, cells: Tensor, like: Tensor) -> Tensor:
        """For cells in rising order."""
        start, stop = torch.searchsorted(self.cell, torch.stack([cells[0], cells[-1] + 1])).tolist()
        row = torch.searchsorted(cells, self.cell[start:stop])
        found = cells[row] == self.cell[start:stop]
        dense = torch.zeros(like.shape, dtype=torch.float64)
        dense[row[found], self.variable[start:stop][found]] = self.value[start:stop][found]
        return dense.to(like)


def replay_tree(network: Network, norm: Norm | None, answer: Answer) -> Tensor:
    """The largest of each of `measure`'s quantities over the leaves. Raises Unproved.

    A threshold that `is_share` marks says how far along its variable's whole range the cut lies.
    """
    answer = {**_NO_SPLITS, **answer}
    parent = entry(answer, "parent", (-1,), torch.int64)
    shape, first = (len(parent),), len(roots(network)[0])
    variable, threshold = entry(answer, "variable", shape, torch.int64), entry(answer, "threshold", shape)
    is_later = parent >= first + 2 * torch.arange(len(parent))
    if (is_later | (parent < 0) | (variable < 0) | (variable >= len(network.lo))).any():
        raise Unproved
    if "is_share" in answer:
        lo, hi = network.lo.cpu()[variable], network.hi.cpu()[variable]
        threshold = threshold.where(
            entry(answer, "is_share", shape, torch.int64) == 0, lo.lerp(hi, threshold)
        )
        if not threshold.isfinite().all():
            raise Unproved
    tree = Tree(parent, variable, threshold)
    refutations, lipsdp = (
        Multipliers.read(answer, name, len(network.lo)) for name in ("refutation", "lipsdp")
    )
    is_leaf = torch.ones(first + 2 * len(parent), dtype=torch.bool).index_fill(0, parent, False)
    work = partial(_largest, network, norm, tree, refutations, lipsdp)
    jobs = [
        Job(len(batch), partial(work, batch))
        for batch in is_leaf.nonzero()[:, 0].split(batch_size(network, norm))
    ]
    return torch.stack(run_all("Checking the branches", jobs)).amax(0)


@torch.no_grad()
def _largest(
    network: Network,
    norm: Norm | None,
    tree: Tree,
    refutations: Multipliers,
    lipsdp: Multipliers,
    leaves: Tensor,
) -> Tensor:
    cells = enclose(network, *tree.limits(network, leaves))
    lo, hi = narrowed(network, cells)
    is_empty = cells.is_empty | (lo > hi).any(1)
    if cells.values and (multipliers := refutations.rows(leaves, lo)).any():
        is_empty |= is_refuted(network, cells, multipliers)
    backward, multipliers = runs_backward(network, norm), lipsdp.rows(leaves, lo)
    chain = Chain.of(network, lo.minimum(hi), hi, backward=backward)
    is_tuned = multipliers.any(1) & (norm is L2 and fits_semidefinite(network))
    bounds = [lo.new_zeros(1, 1 if norm else network.widths[0] * network.widths[-1])]
    if (rows := ~is_empty & ~is_tuned).any():
        bounds.append(measure(chain.of_cells(rows), norm)[0])
    if (rows := ~is_empty & is_tuned).any():
        by_layer = [multipliers[rows, span] for span in network.spans[1:]]
        bounds.append(semidefinite_bound(chain.of_cells(rows), by_layer[::-1] if backward else by_layer))
    return torch.cat(bounds).amax(0).cpu()
