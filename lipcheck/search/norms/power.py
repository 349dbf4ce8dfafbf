"""The top singular value of any affine function, by autograd."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lipcheck.errors import ModelError, UsageError
from lipcheck.search.norms.lanczos import Ritz, adjoint, lanczos, length, noise


@dataclass(frozen=True)
class PowerIteration:
    """The function stretches the unit input `vector` by `sigma`. That is observed, not proved.

    `converged` says that the iteration met its tolerance before it ran out of steps.
    """

    sigma: float
    vector: Tensor
    converged: bool


def power_iteration(
    fn: Callable[[Tensor], Any],
    input_shape: Sequence[int],
    *,
    tol: float = 1e-6,
    max_iter: int = 500,
    seed: int = 0,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> PowerIteration:
    """Estimate the largest singular value of an affine function or module, from below.

    `input_shape` includes the batch axis. A module runs in eval mode and comes back unchanged. The input
    takes a module's dtype and device, or else the widest dtype that runs. `tol` is the relative residual.
    """
    if max_iter < 1 or not tol >= 0 or min(input_shape, default=1) < 1:
        raise UsageError(
            "power_iteration needs max_iter >= 1, tol >= 0 and an input_shape of positive sizes."
        )
    with torch.inference_mode(False), torch.enable_grad(), evaluating(fn):
        linear = _LinearPart(fn, _origin(fn, input_shape, dtype, device), seed)
        floor = max(tol, 4 * linear.eps)

        def is_converged(ritz: Ritz) -> bool:
            return ritz.residual <= floor * ritz.value

        ritz, vector = lanczos(
            lambda v: linear.pull_back(linear(v) / linear.gain) / linear.gain,
            noise(input_shape, seed, linear.origin.to(linear.working_dtype)),
            max_steps=max_iter,
            until=lambda ritz: ritz.steps >= 8 and is_converged(ritz),
        )
        vector = (vector / length(vector)).to(linear.origin.dtype)
        sigma, agrees = linear.slope_along(vector)
    return PowerIteration(sigma, vector, agrees and is_converged(ritz))


class _LinearPart:
    """v -> fn(v) - fn(0) and its adjoint. `gain` is a first idea of their norm."""

    def __init__(self, fn: Callable[[Tensor], Any], origin: Tensor, seed: int) -> None:
        self.fn, self.origin = fn, origin.requires_grad_()
        self.offset = _run(fn, origin)
        if not self.offset.requires_grad:
            raise UsageError(
                "power_iteration needs a function that autograd can follow from input to output."
            )
        coarsest = max(torch.finfo(origin.dtype), torch.finfo(self.offset.dtype), key=lambda info: info.eps)
        self.eps = coarsest.eps
        self.working_dtype = torch.promote_types(origin.dtype, torch.float32)
        probe = noise(self.offset.shape, seed + 1, self.offset)
        self.gain = length(self.pull_back(probe / (length(probe) or 1))) or 1.0
        # Subtracting fn(0) rounds away the answer unless the input is large enough to dwarf any bias.
        wanted = max(2.0**30, 2.0**10 * length(self.offset.detach()) / self.gain)
        room = coarsest.max * self.eps / max(1.0, self.gain)
        self.reach = 2.0 ** math.floor(math.log2(min(wanted, room)))

    def __call__(self, vector: Tensor) -> Tensor:
        with torch.no_grad():
            moved = _run(self.fn, (vector * self.reach).to(self.origin.dtype))
            return _finite((moved.double() - self.offset.double()) / self.reach)

    def pull_back(self, output: Tensor) -> Tensor:
        return _finite(adjoint(self.offset, self.origin, output).to(self.working_dtype))

    def slope_along(self, vector: Tensor) -> tuple[float, bool]:
        """The secant slope, and whether autograd agrees with it; it does not see through `detach`."""
        image = self(vector)
        sigma = length(image) / length(vector)
        size = max(length(image), length(self.offset.detach()) / self.reach)
        noise_level = max(math.sqrt(self.eps), 1e-4) * size  # float32 may hide inside a float64 function
        if length(image + 2 * self(vector / -2)) > noise_level:
            raise UsageError(
                "power_iteration needs an affine function. For a network, use lipcheck.estimate."
            )
        if not sigma:
            return 0.0, True
        by_autograd = float((self.pull_back(image / length(image)).double() * vector).sum())
        return sigma, abs(by_autograd - length(image)) <= noise_level


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ModelError(
            "The function gives NaN or infinite values. Check its weights, and that it is affine."
        )
    return values


def _run(fn: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """The outputs as one vector. The function gets a copy, which it may edit in place."""
    with _OutsideInferenceMode():
        result = fn(x.clone())
    return torch.cat(
        [each.reshape(-1) for each in (result if isinstance(result, tuple | list) else [result])]
    )


class _OutsideInferenceMode(TorchFunctionMode):
    """Autograd refuses weights that were made under `torch.inference_mode`, but takes copies of them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def usable(value: Any) -> Any:
            is_frozen = torch.is_grad_enabled() and isinstance(value, Tensor) and value.is_inference()
            return value.clone() if is_frozen else value

        return func(*map(usable, args), **{name: usable(value) for name, value in (kwargs or {}).items()})


def _origin(
    fn: Callable[[Tensor], Any],
    shape: Sequence[int],
    dtype: torch.dtype | None,
    device: torch.device | str | None,
) -> Tensor:
    """A zero input that the function accepts."""
    stored = [*fn.parameters(), *fn.buffers()] if isinstance(fn, nn.Module) else []
    # A scalar follows the dtype of the tensor that it meets.
    if weights := sorted(
        (each for each in stored if each.is_floating_point()), key=lambda each: not each.dim()
    ):
        dtype, device = dtype or weights[0].dtype, device or weights[0].device
    for candidate in [dtype] if dtype else [torch.float64, torch.float32, torch.float16, torch.bfloat16]:
        origin = torch.zeros(tuple(shape), dtype=candidate, device=device)
        try:
            _run(fn, origin)
        except (RuntimeError, ValueError, IndexError) as error:
            if candidate in (dtype, torch.float32):
                cause = error
        else:
            return origin
    raise UsageError(f"The function does not run on an input of shape {tuple(shape)}: {cause}") from cause


@contextmanager
def evaluating(fn: object) -> Iterator[None]:
    training = [module for module in fn.modules() if module.training] if isinstance(fn, nn.Module) else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
