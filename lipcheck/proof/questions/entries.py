"""The signed ends of the Jacobian's entries, on the cells of a region."""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.decimals import exact_ranges
from lipcheck.proof.engine.program import Program
from lipcheck.proof.engine.propagation import Propagation
from lipcheck.proof.engine.signs import possible_signs
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.cells import whole_program
from lipcheck.proof.questions.jacobian import JacobianQuestion, derivatives_along, support
from lipcheck.proof.ranges import Ranges, input_ends


class JacobianEntries(JacobianQuestion):
    """Some rows of the Jacobian, or some columns of free inputs. Raises NoBound.

    The quantities are (2, lines, entries of a line): first minus each entry, and then the entry.
    """

    of_empty_cells = -torch.inf

    def __init__(
        self, problem: Problem, ranges: Ranges, device: str, by_rows: bool, lines: tuple[int, ...]
    ) -> None:
        program = whole_program(problem, device)
        super().__init__(problem, ranges, program, by_rows, len(lines))
        self.lines = torch.tensor(lines, device=device)
        self.length = program.sizes[0 if by_rows else program.output]
        self.quantities = 2 * len(lines) * self.length
        self.multipliers = {**self.multipliers, "exact": 1}

    def _neuron_ranges(self, problem: Problem, ranges: Ranges) -> list[Interval]:
        """Past a range that ends at a kink, rounding would leave a sliver with the other slope."""
        found, neurons = super()._neuron_ranges(problem, ranges), self.program.neurons.values()
        slivers = (
            (near > 0) & (near < budget.SLIVER * far.nan_to_num(posinf=1.0))
            for step, (lo, hi) in zip(neurons, found, strict=True)
            for kink in step.rule.kinks
            for near, far in ((kink - lo, hi - kink), (hi - kink, kink - lo))
        )
        if not any(each.any() for each in slivers):
            return found
        known = {step.source: ends for step, ends in zip(neurons, found, strict=True)}
        exact = exact_ranges(self.program, known | {0: input_ends(problem, self.program.device)})
        return [exact[step.source] for step in neurons]

    def directions(self, cells: int) -> Tensor:
        units = self.space.lo.new_zeros(len(self.lines), self.derivative.program.sizes[0])
        return units.scatter(1, self.lines[:, None], 1.0).expand(cells, -1, -1)

    def measure(self, slopes: list[Interval], cells: int) -> tuple[Tensor, Propagation]:
        program, directions = self.derivative.with_slopes(slopes), self.directions(cells)
        found = derivatives_along(program, directions)
        assert found.forward
        lo, hi = found.forward.interval(program.output)
        ends = torch.stack([-lo, hi], 1).nan_to_num(torch.inf, torch.inf, torch.inf)
        if self.length <= budget.MOST_ENTRIES_BY_LINES:
            units = torch.eye(self.length).to(lo)
            rows = torch.cat([-units, units]).expand(cells, len(self.lines), -1, -1)
            ends = ends.fmin(support(found, rows).view_as(ends))
        signs = torch.stack(possible_signs(program, directions.flatten(0, 1), found.ranges), 1)
        return ends.where(signs, ends.clamp(max=0)).unflatten(0, (cells, -1)).transpose(1, 2).flatten(
            1
        ), found

    def exactly(self, lo: Tensor, hi: Tensor) -> Tensor:
        """The quantities by intervals without rounding, for one cell's ranges."""
        program: Program = self.derivative.with_slopes(self.space.slopes(lo[None], hi[None]))
        found = [exact_ranges(program, {0: (x[None], x[None])}) for x in self.directions(1)[0]]
        far = lo.new_full((1, self.length), torch.inf)
        least, most = map(
            torch.cat, zip(*(each.get(program.output, (-far, far)) for each in found), strict=True)
        )
        return torch.cat([-least, most]).flatten()

    def _refined(self, bounds: Tensor, cells: Cells, lo: Tensor, hi: Tensor) -> Tensor:
        for cell in cells.multipliers["exact"].nonzero()[:, 0].tolist():
            bounds[cell] = bounds[cell].fmin(self.exactly(lo[cell], hi[cell]))
        return bounds
