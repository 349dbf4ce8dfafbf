"""The flow of a differential equation, as a layer."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from lipcheck.errors import ConvergenceError, UsageError
from lipcheck.nn.implicit import count_samples, refuse_second_derivative, require_tolerance, working_dtype
from lipcheck.nn.reads import (
    Reads,
    Replacing,
    as_they_were,
    attributes_of,
    ending_at,
    kept_on,
    sources,
    unchanged,
    version,
)
from lipcheck.nn.solvers import default_tolerance
from lipcheck.nn.solvers.runge_kutta import MAX_STEPS, Field, Stepper, TimeStep, replayed_backwards
from lipcheck.nn.solvers.step_control import AdjointControl, StateControl

_FIRST_STEP = 0.05
"""As a share of t1."""
_HALVINGS = 30
_CHANGED = (
    "The f of a NeuralODE has changed since the forward pass, so its gradients would be wrong. Call backward "
    "before you change what f reads, or assign a new tensor to an attribute of f that is not scripted."
)


class NeuralODE(nn.Module):
    """`z(t1)`, where `dz/dt = f(z)` or `f(t, z)` and `z(0) = x`, by adaptive Runge-Kutta steps.

    Gradients reach x, t1 and every tensor that f reads. The backward pass runs the steps forwards again from
    a few kept states, so it is as stable as the forward pass, and memory does not grow with each step.

    Args:
        f: A module that keeps the shape of z. It is given the time first if it takes two arguments.
        t1: The time to integrate to. A negative one runs the flow backwards. An `nn.Parameter` is trained.
        tol: The error allowed in each step, relative to each sample's own state.
            Default: 7e-7 in float32, 1e-9 in float64.
        resolution: The share of t1 that a pulse in f must last, to be sure of being seen.
    """

    resolution = 0.01
    _version = 2

    def __init__(
        self, f: nn.Module, *, t1: float | Tensor = 1.0, tol: float | None = None, resolution: float = 0.01
    ) -> None:
        super().__init__()
        end = _as_time(t1)
        require_tolerance(tol)
        if not 1e-6 <= resolution <= 1:
            raise UsageError(f"resolution is a share of t1, from 1e-6 to 1, not {resolution}.")
        self.f, self.tol, self.resolution = f, tol, resolution
        self.t1: float | Tensor
        if isinstance(t1, Tensor) and t1.requires_grad and not isinstance(t1, nn.Parameter):
            self.register_buffer("t1", t1)
        else:
            self.t1 = t1 if isinstance(t1, nn.Parameter) else end

    def extra_repr(self) -> str:
        return f"t1={self.t1.tolist() if isinstance(self.t1, Tensor) else self.t1}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        # Version 1 stored no t1, and left it as the constructor had set it.
        if isinstance(self.t1, Tensor) and metadata.get("version", 1) < 2:
            state.setdefault(f"{prefix}t1", self.t1)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def tolerance(self, dtype: torch.dtype) -> float:
        """The error allowed in each step of an integration in this dtype."""
        return max(default_tolerance(dtype) / 10, 1e-9) if self.tol is None else self.tol

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise UsageError(
                f"NeuralODE takes real floating-point inputs, not {x.dtype}. "
                "Convert integers with x.float(), and complex numbers with torch.view_as_real."
            )
        t1 = self.t1
        time, learnt = _as_time(t1), isinstance(t1, Tensor) and t1.requires_grad and torch.is_grad_enabled()
        if x.numel() == 0 or (time == 0 and not learnt):
            return x.clone()
        solve = _Solve(self.f, time, self.tolerance(x.dtype), self.resolution, x)
        end = _AdjointMethod.apply(
            solve, solve.run(x.detach().to(working_dtype(x.dtype))), x, *solve.reads.values()
        )
        if isinstance(t1, Tensor) and learnt:
            # This adds 0, whose derivative in t1 is the rate at the end.
            end = end + (t1 - t1.detach()).reshape(()).to(end) * solve.last_rate
        return end.to(x.dtype)


def _as_time(t1: float | Tensor) -> float:
    if isinstance(t1, Tensor) and t1.numel() != 1:
        raise UsageError(f"t1 must be one number for the whole batch, not of shape {tuple(t1.shape)}.")
    if not math.isfinite(time := float(t1.detach() if isinstance(t1, Tensor) else t1)):
        raise UsageError(f"t1 must be finite, not {time}.")
    return time


def right_hand_side(f: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """f as a function of (t, z). Where its signature leaves that open, z alone is tried first."""
    forward = getattr(f, "forward", f)
    if isinstance(forward, torch.ScriptMethod):
        required = [each for each in forward.schema.arguments[1:] if not each.has_default_value()]  # type: ignore[attr-defined]
        return f if len(required) > 1 else lambda _, z: f(z)
    if inspect.isbuiltin(forward):
        return lambda _, z: f(z)
    parameters = inspect.signature(forward).parameters.values()
    if parameters and all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        return partial(_either, f)
    needed = [each for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
    return f if len(needed) > 1 else lambda _, z: f(z)


def _either(f: Callable[..., Tensor], t: Tensor, z: Tensor) -> Tensor:
    try:
        return f(z)
    except TypeError:
        return f(t, z)


def _largest(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True)


class _Solve:
    """One integration, with what its backward pass needs: the steps' times, and f as it was then."""

    def __init__(self, f: nn.Module, t1: float, tol: float, resolution: float, x: Tensor) -> None:
        self.f, self.rhs, self.t1, self.tol = f, right_hand_side(f), t1, tol
        self.dtype, self.shape, self.resolution = x.dtype, x.shape, resolution
        self.spacing = resolution * abs(t1)
        self.times, self.taping = [0.0], torch.is_grad_enabled()
        self.reads: dict[int, Tensor] = {}
        """The tensors that f reads and that want a gradient, by their id."""
        self.met = WeakValueDictionary[int, Tensor]()
        """All that it reads. The references are weak, as TorchScript makes more in each call."""
        self.versions: dict[int, int] = {}
        # A cache or TorchScript can hide that f reads its own weights.
        if self.taping and isinstance(f, nn.Module):
            self._note(f.parameters())

    def _rate(self, time: float, z: Tensor, watcher: Any) -> Tensor:
        """In the shape of z, which may have a sample in each row."""
        t, state = z.new_full((), time, dtype=self.dtype), z.reshape(self.shape).to(self.dtype, copy=True)
        if isinstance(watcher, Reads):
            watcher.made |= {id(each): each for each in (t, z, state)}
        with watcher:
            rate = self.rhs(t, state)
            if not isinstance(rate, Tensor) or rate.shape != self.shape:
                found = tuple(rate.shape) if isinstance(rate, Tensor) else f"a {type(rate).__name__}"
                raise UsageError(f"f must keep the shape of z, but turned {tuple(self.shape)} into {found}.")
            rate = rate.to(z.dtype, copy=True)
        return rate.reshape(z.shape)

    def _field(self, time: float, z: Tensor) -> Tensor:
        return self._rate(time, z, nullcontext())

    def _watched(self, time: float, z: Tensor) -> Tensor:
        rate = self._rate(time, z, watcher := Reads())
        self._note(watcher.found.values())
        return rate

    def _note(self, tensors: Iterable[Tensor]) -> None:
        for each in tensors:
            if id(each) not in self.met:
                self.met[id(each)], self.versions[id(each)] = each, version(each)
            if each.requires_grad:
                self.reads[id(each)] = each

    def _first_call(self, state: Tensor) -> Tensor:
        """On the tape: that shows what TorchScript reads, and f may cache what it computes from weights."""
        since = torch.autograd._get_sequence_nr()
        rate = self._rate(0.0, state, watcher := Reads())
        older = [
            each for each in watcher.found.values() if not each.grad_fn or each.grad_fn._sequence_nr() < since
        ]
        found = sources(rate, older, since)
        if any(each is None for each in found):
            found = sources(rate, older + kept_on(self.f), since)
        if any(each is None for each in found):
            raise UsageError(
                "The f of a NeuralODE gives a computed tensor to code that Python cannot watch, such as "
                "TorchScript, so that tensor would get no gradient. Keep it in an attribute of f."
            )
        self._note(older + [each for each in found if each is not None and id(each) not in watcher.made])
        return rate.detach()

    def run(self, state: Tensor) -> Tensor:
        attributes, field = attributes_of(self.f), self._watched if self.taping else self._field
        self.autocast = torch.autocast(
            kind := state.device.type, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )
        coarse = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.dtype
        self.eps = torch.finfo(coarse).eps
        self.first_rate = self.last_rate = self._first_call(state) if self.taping else field(0.0, state)
        if not self.first_rate.isfinite().all():
            raise ConvergenceError("NeuralODE met NaN or infinity. Check its input and weights.")
        with torch.no_grad(), self._explained("integrate to"):
            # A short move, as f may be defined only near the state.
            parts = [state, self.first_rate, state / 64 + self.first_rate * (self.t1 / 64)]
            parts = [each[:, None] if each.ndim == 1 else each for each in parts]
            self.samples = count_samples(partial(self._field, 0.0), *parts)
            state = state.reshape(self.samples, -1)
            control = StateControl(self.tol, abs(self.t1), state, self._reach(state))
            stepper = Stepper(control, self.spacing, _FIRST_STEP * abs(self.t1))
            for step in stepper.steps(field, 0.0, self.t1, state, self._field):
                self.times.append(step.end)
                state, self.last_rate = step.after, step.rates[-1].view(self.shape)
        # What f changes itself, such as a count of its calls, goes on changing.
        self.attributes = unchanged(attributes)
        self.steady = {key for key, each in self.met.items() if version(each) == self.versions[key]}
        self.drifts = any(
            each.is_floating_point() for key, each in self.met.items() if key not in self.steady
        )
        self.end = state.view(self.shape)
        return self.end

    def _reach(self, rows: Tensor) -> Tensor:
        """A sample that starts at 0 has no size to judge its errors by. What drives it gives one."""
        at_zero, reach = ~rows.any(1, keepdim=True), rows.new_zeros(len(rows), 1)
        for place in range(int(1 / self.resolution) + 1 if at_zero.any() else 0):
            rate = self._field(place * self.resolution * self.t1, rows)
            reach = reach.maximum(rate.abs().amax(1, keepdim=True).nan_to_num(0.0, 0.0))
        # One that nothing drives can only move if f mixes it with the others, so it takes its size from them.
        reach = reach * self.spacing
        return at_zero * torch.where(reach > 0, reach, reach.max().maximum(rows.abs().max()))

    def pull(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """Integrate a' = -a df/dz, and -a df/dp for each tensor p that f reads, from t1 back to 0."""
        reads, state = list(self.reads.values()), x.detach().to(gradient.dtype).reshape(self.samples, -1)
        sizes = [each.numel() for each in (x, *reads)]
        # Any loss scale then leaves room in the dtype. A gradient scaler expects to see its overflow.
        scale = gradient.abs().max()
        if not 0 < scale < math.inf:
            return [scale.expand(each.shape).to(each) for each in (x, *reads)]
        adjoint = torch.cat([gradient.flatten() / scale, gradient.new_zeros(sum(sizes[1:]))])
        control = AdjointControl(
            self.tol, self.spacing, gradient.reshape(self.samples, -1) / scale, sizes[1:]
        )
        stepper = Stepper(control, self.spacing, abs(self.t1), 5 * MAX_STEPS)
        with (
            as_they_were(self.attributes),
            ending_at(reads),
            self.autocast,
            self._explained("differentiate from"),
        ):
            self._require_same_start(state)
            for forward in replayed_backwards(self._field, self.times, state):
                self._require_same_step(forward, state)
                self._require_no_jump(forward)
                field = self._adjoint_field(forward.interpolant(), reads)
                for step in stepper.steps(field, forward.end, forward.start, adjoint):
                    adjoint = step.after
        parts = (adjoint * scale).split(sizes)
        return [part.view(each.shape).to(each) for part, each in zip(parts, (x, *reads), strict=True)]

    def _adjoint_field(self, state_at: Callable[[float], Tensor], reads: Sequence[Tensor]) -> Field:
        # With stand-ins, the tape that led to a computed tensor is not run in each call.
        stand_ins = {id(each): each.detach().requires_grad_() for each in reads if not each.is_leaf}
        watcher = Replacing(stand_ins) if stand_ins else nullcontext()
        places = {id(each): place for place, each in enumerate(reads, 1)}

        def field(time: float, adjoint: Tensor) -> Tensor:
            z = state_at(time).requires_grad_()
            with torch.enable_grad():
                rate = self._rate(time, z, watcher)
            if not rate.requires_grad:
                return torch.zeros_like(adjoint)
            wrt, cotangent = [z, *reads, *stand_ins.values()], adjoint[: z.numel()].view(z.shape)
            pulled = list(
                torch.autograd.grad(rate, wrt, -cotangent, retain_graph=True, materialize_grads=True)
            )
            for key, part in zip(stand_ins, pulled[len(places) + 1 :], strict=True):
                pulled[places[key]] = pulled[places[key]] + part
            return torch.cat([part.to_dense().flatten().to(adjoint) for part in pulled[: len(places) + 1]])

        return field

    def _require_same_start(self, start: Tensor) -> None:
        edited = any(version(x) != self.versions[key] for key, x in self.met.items() if key in self.steady)
        if edited or self._differs(self._field(0.0, start), self.first_rate, self.last_rate):
            raise UsageError(_CHANGED)

    def _require_same_step(self, step: TimeStep, start: Tensor) -> None:
        # What f makes for itself is new in each call, so only what two calls share comes from outside.
        if (strangers := self._strangers(step)) and strangers.keys() & self._strangers(step).keys():
            raise UsageError(_CHANGED)
        # Only values show a change in a Python number, or in what TorchScript reads.
        ends = (step.after, self.end, start), (step.rates[-1], self.last_rate, self.first_rate)
        if step.end == self.t1 and any(self._differs(*each) for each in ends):
            raise UsageError(_CHANGED)

    def _strangers(self, step: TimeStep) -> dict[int, Tensor]:
        """What f reads at the end of this step, and did not in the forward pass."""
        with torch.enable_grad():
            rate = self._rate(step.end, step.after, watcher := Reads())
        found = [*watcher.found.values(), *sources(rate, self.reads.values())]
        return {id(each): each for each in found if each is not None and id(each) not in self.met}

    def _differs(self, now: Tensor, then: Tensor, other_end: Tensor) -> bool:
        """An f that edits its own tensors, as a power iteration does, is never quite the same."""
        share = 1e-2 if self.drifts or self.eps > 1e-6 else 1e-4
        return not (now.reshape_as(then) - then).abs().max() <= share * then.abs().max().maximum(
            other_end.abs().max()
        )

    def _require_no_jump(self, step: TimeStep) -> None:
        """The adjoint system lacks the term for when the state crosses a jump, which forces a short step."""
        if abs(step.length) > 1e-2 * abs(self.t1):
            return
        low, high, at_low, at_high = step.before, step.after, step.rates[0], step.rates[-1]
        # Rounding makes small jumps too, and the stiffest flow that can be integrated magnifies it 1e5 times.
        size = _largest(high).clamp_min(self.end.abs().max().clamp_max(1))
        pace = _largest(at_high).maximum(_largest(self.first_rate.reshape_as(high)))
        least = 1e-2 * pace + 1e5 * self.eps * size / abs(self.t1)
        least = least.maximum(0.75 * _largest(at_high - at_low))
        # Halving the way shrinks a continuous change. The time is held, as a jump in it does no harm.
        for count in range(_HALVINGS):
            if not (_largest(at_high - at_low) > least).any():
                return
            if count == 0:
                at_low = self._field(step.end, low)
                continue
            at_middle = self._field(step.end, middle := (low + high) / 2)
            is_early = _largest(at_middle - at_low) > _largest(at_high - at_middle)
            low, at_low = low.where(is_early, middle), at_low.where(is_early, at_middle)
            high, at_high = middle.where(is_early, high), at_middle.where(is_early, at_high)
        raise UsageError(
            f"The f of a NeuralODE jumps as z moves, near t = {step.end:.4g}, so its gradients would be "
            "wrong. Make f continuous in z, for example with a steep sigmoid in place of a comparison."
        )

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except ConvergenceError as error:
            raise ConvergenceError(
                f"NeuralODE could not {action} t1 = {self.t1} ({error}). "
                "The state may blow up or be stiff: shorten t1, or raise tol."
            ) from error


class _AdjointMethod(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, solve: _Solve, end: Tensor, x: Tensor, *reads: Tensor) -> Tensor:
        ctx.solve = solve
        # Autograd then notices if one of them is edited in place.
        ctx.save_for_backward(x.clone(), *reads)
        return end.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return None, None, *ctx.solve.pull(ctx.saved_tensors[0], gradient)
