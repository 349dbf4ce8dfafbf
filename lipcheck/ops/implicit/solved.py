"""Runs a solver inside a graph. Solvers branch on their data, which `torch.vmap` forbids on its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lipcheck.errors import ConvergenceError, ModelError
from lipcheck.nn.implicit import DoubleBackwardError
from lipcheck.ops.base import Op
from lipcheck.ops.implicit.patience import note_failure


class Solved(Op):
    """An operator of one input whose output comes from a solver."""

    kind = "implicit"
    precision = 1e-10

    def solve(self, batch: Tensor) -> Tensor:
        """The outputs for inputs that are stacked along a new first axis."""
        raise NotImplementedError

    def run(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return _Batchwise.apply(self._solve_or_refuse, x.to(self.solved_in(x.dtype))[None])[0].to(x.dtype)

    def solved_in(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float64

    def run_error(self, output: Tensor, *inputs: Tensor) -> Tensor:
        """A solver's tolerance is relative to the whole state, so small entries share the largest's error."""
        return self.precision * output.abs().max().expand_as(output)

    def _solve_or_refuse(self, batch: Tensor) -> Tensor:
        try:
            return self.solve(batch)
        except ConvergenceError as error:
            note_failure()
            raise ModelError(str(error)) from error


class _Batchwise(torch.autograd.Function):
    """fn(*batches) for an fn that treats each index of the first axis alone."""

    @staticmethod
    def forward(fn: Callable[..., Tensor], *batches: Tensor) -> Tensor:
        return fn(*batches)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.fn = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def vmap(info: Any, axes: tuple, fn: Callable[..., Tensor], *batches: Tensor) -> tuple[Tensor, int]:
        stacks = [
            batch.expand(info.batch_size, *batch.shape) if axis is None else batch.movedim(axis, 0)
            for batch, axis in zip(batches, axes[1:], strict=True)
        ]
        result = _Batchwise.apply(fn, *(stack.flatten(0, 1) for stack in stacks))
        return result.unflatten(0, (info.batch_size, -1)), 0

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if len(ctx.saved_tensors) > 1:
            raise DoubleBackwardError("Implicit layers have first derivatives only.")
        return None, _Batchwise.apply(partial(_pull, ctx.fn), *ctx.saved_tensors, gradient)


def _pull(solve: Callable[[Tensor], Tensor], x: Tensor, cotangent: Tensor) -> Tensor:
    with torch.enable_grad():
        point = x.detach().requires_grad_()
        pairing = (solve(point) * cotangent).sum()
        return torch.autograd.grad(pairing, point)[0] if pairing.requires_grad else 0 * x
