"""Turns a layer of `lipcheck.nn` into the one operator that stands for it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.pytorch.feasibility import is_feasible
from lipcheck.formats.pytorch.scopes import TrackedForward, joined
from lipcheck.graph import Const, Graph
from lipcheck.graph.constants import constants_in, graph_with
from lipcheck.nn import ConvexQP, Equilibrium, FixedPoint, NeuralODE
from lipcheck.nn.ode import right_hand_side
from lipcheck.ops import Dense, Op, Opaque
from lipcheck.ops.implicit import (
    FixedPointSolution,
    MonotoneEquilibrium,
    Nonlinearity,
    OdeSolution,
    QuadraticProgram,
)

LAYERS = (FixedPoint, Equilibrium, NeuralODE, ConvexQP)
_FREE_TO_REPLACE = {"__init__", "extra_repr", "forward", "tolerance", "zero_state"}

Record = Callable[[nn.Module, Sequence[Tensor]], Graph]


def op_for(layer: nn.Module, example: Tensor, record: Record, path: str = "") -> Op:
    """`record` gives the graph of a module that is called with these tensors. `path` is the layer's."""
    if replaced := _replaced_code(layer):
        shape = layer.zero_state(example).shape if isinstance(layer, FixedPoint) else example.shape
        shape = layer.input(example).shape if isinstance(layer, Equilibrium) else shape
        reason = f"it replaces '{replaced}' of lipcheck's layer, so it may solve something else"
        return Opaque("implicit", "unsupported", reason, tuple(shape))
    if isinstance(layer, Equilibrium):
        return _balance(layer, example, record, path)
    if isinstance(layer, FixedPoint):
        state = layer.zero_state(example)
        return FixedPointSolution(_nested(_WithFixedArguments(layer.f), [state, example], record, path))
    if isinstance(layer, NeuralODE):
        return _flow(layer, example, record, path)
    return _programme(layer, tuple(example.shape))


def _replaced_code(layer: nn.Module) -> str | None:
    """A method of the solve, other than `forward`, that a subclass or an attribute stands in for."""
    base = next(kind for kind in LAYERS if isinstance(layer, kind))
    own = {name for kind in base.__mro__[: base.__mro__.index(nn.Module)] for name in vars(kind)}
    for name in sorted(own - _FREE_TO_REPLACE):
        code = inspect.getattr_static(base, name)
        if inspect.isfunction(code) and inspect.getattr_static(layer, name) is not code:
            return name
    if isinstance(layer, Equilibrium):
        forward = inspect.unwrap(
            layer.activation.forward, stop=lambda each: not isinstance(each, TrackedForward)
        )
        if getattr(forward, "__func__", None) is not type(layer.activation).forward:
            return "activation.forward"
    return None


def _programme(layer: nn.Module, shape: tuple[int, ...]) -> Op:
    Q, A, b, G, h = (None if (each := getattr(layer, name)) is None else _copy(each) for name in "QAbGh")
    try:
        programme = ConvexQP(Q, A=A, b=b, G=G, h=h)
    except UsageError as error:
        fault = str(error).rstrip(".")
    else:
        if is_feasible(programme):
            return QuadraticProgram(programme)
        fault = "no point was found that satisfies all its constraints"
    return Opaque(QuadraticProgram.label, "unsupported", f"not proved well-posed: {fault}", shape)


def assumption_for(layer: nn.Module, dtype: torch.dtype, path: str) -> str:
    """How far the layer, as it runs, is from the function that was bounded."""
    assert isinstance(layer, LAYERS)
    error = "an error per step" if isinstance(layer, NeuralODE) else "a relative residual"
    return (
        f"The bound is for the exact solution of '{path or type(layer).__name__}'. "
        f"Its solver stops at {error} of {layer.tolerance(dtype):.2g}."
    )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


class _WithFixedArguments(nn.Module):
    """Gives f fixed arguments, whatever it calls its own, and lets it be a plain function."""

    def __init__(self, f: Callable[..., Tensor]) -> None:
        super().__init__()
        self.f = f

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        return self.f(z, x)


class _Field(nn.Module):
    """The time is clamped to the interval, which tells its range to the rules."""

    def __init__(self, f: nn.Module, t1: float) -> None:
        super().__init__()
        self.f, self.interval = f, sorted((0.0, t1))

    def forward(self, z: Tensor, t: Tensor) -> Tensor:
        return right_hand_side(self.f)(t.clamp(*self.interval), z)


def _flow(layer: NeuralODE, example: Tensor, record: Record, path: str) -> Op:
    """The graph of f takes z, and then t if it uses that."""
    t1 = float(layer.t1)
    f = _nested(_Field(layer.f, t1), [example, example.new_zeros(())], record, path)
    uses_time = f.consumers.get(f.inputs[1]) or f.inputs[1] in f.outputs
    field = f if uses_time else replace(f, inputs=f.inputs[:1], names={}, unused=())
    return OdeSolution(field, t1, layer.resolution)


def _nested(f: nn.Module, examples: Sequence[Tensor], record: Record, path: str) -> Graph:
    """Its stored tensors go by their keys in the whole model."""
    graph = record(f, examples)
    if [value.shape for value in graph.outputs] != [tuple(examples[0].shape)]:
        raise ModelError(
            f"The f of an implicit layer must return one tensor of its state's shape, "
            f"{tuple(examples[0].shape)}. Check --input-shape, and a FixedPoint's state_shape."
        )
    graph = graph_with(graph, {const: _placed(const, path) for const in constants_in(graph)})
    unplaced = (
        replace(each, sources=tuple(joined(path, key) for key in each.sources)) for each in graph.unplaced
    )
    return replace(graph, unplaced=tuple(unplaced))


def _placed(const: Const, path: str) -> Const:
    return Const(const.tensor, const.source and joined(path, const.source))


def _balance(layer: Equilibrium, example: Tensor, record: Record, path: str) -> Op:
    """U and b are recorded, so that hooks and parametrizations on them count."""
    drive = record(layer.input, [example])
    dense = drive.nodes[0].op if len(drive.nodes) == 1 else None
    activation = Nonlinearity.of_module(layer.activation)
    if (
        not isinstance(dense, Dense)
        or activation is None
        or layer.feedback.shape != 2 * dense.weight.shape[:-1]
    ):
        reason = "not proved well-posed: it is no longer a dense layer and an activation of slope 0 to 1"
        return Opaque(MonotoneEquilibrium.label, "unsupported", reason, drive.outputs[0].shape)
    weight, bias = (each and _placed(each, joined(path, "input")) for each in (dense.weight, dense.bias))
    assert weight
    feedback = Const(_copy(layer.feedback), joined(path, "feedback"))
    return MonotoneEquilibrium(weight, bias, feedback, activation)
