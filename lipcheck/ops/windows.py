"""Which inputs each output reads along one axis, for pooling and resizing."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """A sliding window along one axis."""

    kernel: int
    stride: int
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    ceil_mode: bool = False

    def outputs(self, size: int) -> int:
        room = size + sum(self.padding) - self.dilation * (self.kernel - 1) - 1
        if not self.ceil_mode:
            return room // self.stride + 1
        steps = -(-room // self.stride)
        # A last window that would start in the padding is dropped.
        return steps if steps * self.stride >= size + self.padding[0] else steps + 1

    def positions(self, size: int) -> Tensor:
        """(outputs, kernel); positions outside 0..size-1 are padding."""
        starts = torch.arange(self.outputs(size)) * self.stride - self.padding[0]
        return starts[:, None] + torch.arange(self.kernel) * self.dilation


@dataclass(frozen=True, eq=False)
class Taps:
    """A sparse matrix: output i is the sum over k of weight[i, k] * x[index[i, k]]."""

    index: Tensor
    weight: Tensor
    size: int
    """The length of the input."""
    window: Window | None = None
    """The sliding window that these taps spell out, if any."""

    @staticmethod
    def of_matrix(matrix: Tensor) -> Taps:
        used = matrix != 0
        width = max(1, int(used.sum(1).max()))
        index = used.byte().argsort(dim=1, descending=True, stable=True)[:, :width]
        return Taps(index, matrix.double().gather(1, index), matrix.shape[1])

    @staticmethod
    def of_entries(rows: Tensor, columns: Tensor, weights: Tensor, shape: tuple[int, int]) -> Taps:
        """Weights at one place add up."""
        places, owners = (rows * shape[1] + columns).unique(return_inverse=True)
        sums = torch.zeros(len(places), dtype=torch.float64).index_add(0, owners, weights.double())
        rows, counts = places // shape[1], (places // shape[1]).bincount(minlength=shape[0])
        slots = rows, torch.arange(len(rows)) - (counts.cumsum(0) - counts)[rows]
        blank = rows.new_zeros(shape[0], max(1, int(counts.max())))
        return Taps(
            blank.index_put(slots, places % shape[1]), blank.double().index_put(slots, sums), shape[1]
        )

    @staticmethod
    def sums(window: Window, size: int) -> Taps:
        positions = window.positions(size)
        inside = (positions >= 0) & (positions < size)
        return Taps(positions.clamp(0, size - 1), inside.double(), size, window)

    @staticmethod
    def averages(window: Window, size: int, *, count_padding: bool) -> Taps:
        sums, positions = Taps.sums(window, size), window.positions(size)
        counted = (positions < size + window.padding[1]).double() if count_padding else sums.weight
        return Taps(sums.index, sums.weight / counted.sum(1, keepdim=True).clamp(min=1), size, window)

    @staticmethod
    def adaptive(size: int, outputs: int) -> Taps:
        """The averages of torch's adaptive pooling."""
        if size % outputs == 0:
            return Taps.averages(Window(size // outputs, size // outputs), size, count_padding=True)
        places = torch.arange(outputs)
        starts, ends = places * size // outputs, -(-(places + 1) * size // outputs)
        positions = starts[:, None] + torch.arange(int((ends - starts).max()))
        inside = (positions < ends[:, None]).double()
        return Taps(positions.clamp(max=size - 1), inside / inside.sum(1, keepdim=True), size)

    @property
    def outputs(self) -> int:
        return len(self.index)

    def matrix(self) -> Tensor:
        return self.weight.new_zeros(self.outputs, self.size).scatter_add(1, self.index, self.weight)

    def transposed(self) -> Taps:
        used = self.weight != 0
        return Taps.of_entries(
            self.index[used], used.nonzero()[:, 0], self.weight[used], (self.size, self.outputs)
        )

    def absolute(self) -> Taps:
        return Taps(self.index, self.weight.abs(), self.size, self.window)

    def support(self) -> Taps:
        return Taps(self.index, (self.weight != 0).double(), self.size, self.window)

    def column_sums(self) -> Tensor:
        return self.weight.new_zeros(self.size).index_add(0, self.index.flatten(), self.weight.flatten())

    def sum_along(self, x: Tensor, axis: int) -> Tensor:
        if self.size <= 8 * self.index.shape[1]:
            return (x.movedim(axis, -1) @ self.matrix().to(x).T).movedim(-1, axis)
        columns = zip(self.index.to(x.device).T, self.weight.to(x).T, strict=True)
        trailing = [1] * (x.dim() - axis - 1)
        terms = (x.index_select(axis, index) * weight.reshape(-1, *trailing) for index, weight in columns)
        return sum(terms, next(terms))

    def max_along(self, x: Tensor, axis: int) -> Tensor:
        """The largest entry among the taps in use; an unused tap repeats one of those."""
        used = self.weight != 0
        index = self.index.where(used, self.index.gather(1, used.byte().argmax(1, keepdim=True))).to(x.device)
        if index.numel() <= self.size:
            return x.index_select(axis, index.flatten()).unflatten(axis, index.shape).amax(axis + 1)
        best = x.index_select(axis, index[:, 0])
        for column in index.T[1:]:
            best = torch.maximum(best, x.index_select(axis, column))
        return best
