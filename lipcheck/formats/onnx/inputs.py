"""The model's inputs: their shapes, and the values of those that are held."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from onnx import TensorProto, ValueInfoProto
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.formats.model import Request
from lipcheck.formats.onnx.budget import require_room
from lipcheck.formats.onnx.document import Document
from lipcheck.formats.onnx.roles import Roles
from lipcheck.formats.onnx.tensors import REALS, integer_range, is_integer, type_name
from lipcheck.graph import Shape

Dims = tuple[int | str, ...]
"""A length, or the name of an open one; "" if it has none."""

_TRIAL_LENGTH = 8
_UNNAMED = ("", "?")


@dataclass(frozen=True, eq=False)
class OnnxInput:
    name: str
    dtype: int
    dims: Dims | None
    """None where the file gives no rank."""
    batch_axes: Mapping[int, str] = field(default_factory=dict)
    """The open axes that were given a length on the guess that they count samples, with their names."""

    @property
    def is_open(self) -> bool:
        return self.dims is None or any(isinstance(dim, str) for dim in self.dims)

    @property
    def shape(self) -> Shape:
        """With a stand-in for each open length."""
        return tuple(_TRIAL_LENGTH if isinstance(dim, str) else dim for dim in self.dims or ())

    @property
    def pattern(self) -> str:
        return "SHAPE" if self.dims is None else ",".join(str(dim) or "?" for dim in self.dims)

    def reopened(self) -> OnnxInput:
        dims = tuple(self.batch_axes.get(axis, dim) for axis, dim in enumerate(self.dims or ()))
        return OnnxInput(self.name, self.dtype, dims)


@dataclass(frozen=True, eq=False)
class Interface:
    inputs: list[OnnxInput]
    symbols: dict[str, int]
    """The lengths that the file's named axes have taken."""
    held: dict[str, Tensor]
    """The values of token and fixed inputs."""
    lookups: set[str]
    """The outputs of the Gather nodes that turn tokens into embeddings."""
    tokens: list[str]
    """The held inputs whose values are only stand-ins."""
    settings: list[str]
    """The free inputs that may well be masks, lengths or states."""

    @property
    def advice(self) -> str:
        """What to do about the open axes; empty if there are none."""
        return _advice([item for item in self.inputs if item.is_open])

    @property
    def batch_advice(self) -> str:
        """What to do if the axes that were taken for a batch are none; empty if there are no such axes."""
        return _advice([item.reopened() for item in self.inputs if item.batch_axes])


def _advice(inputs: Sequence[OnnxInput]) -> str:
    flags = [f"--input-shape {item.name}={item.pattern}" for item in inputs]
    return f"Pass {' '.join(flags)} with a number for each open axis to get a proof" if flags else ""


def declared_dims(item: ValueInfoProto, symbols: Mapping[str, int]) -> Dims | None:
    if not item.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbols.get(dim.dim_param, dim.dim_param)
        for dim in item.type.tensor_type.shape.dim
    )


def interface_of(document: Document, request: Request, samples: int = 1) -> Interface:
    """`samples` is the length of each open batch axis."""
    graph = document.model.graph
    stored = {
        *document.weights,
        *(t.name for t in graph.initializer),
        *(t.values.name for t in graph.sparse_initializer),
    }
    declared = [item for item in graph.input if item.name not in stored]
    if not declared:
        raise ModelError("The model has no input, so there is nothing to measure. Export it with its inputs.")
    names = [item.name for item in declared]
    fixed = dict(request.fix)
    _require_known("--fix", fixed, names)
    if len(fixed) == len(names):
        raise ModelError("--fix holds every input, so there is nothing to measure. Leave one free.")
    asked = _by_name(request, names)
    symbols: dict[str, int] = {}
    for item in declared:
        if item.name in asked:
            symbols |= _bound_symbols(item, asked[item.name])
        elif item.name in fixed:
            symbols = _symbols_of_value(item, fixed[item.name]) | symbols
    guessed = {name: samples for item in declared if (name := _batch_of(item)[1]) and name not in symbols}
    inputs = [
        OnnxInput(item.name, item.type.tensor_type.elem_type, asked[item.name])
        if item.name in asked
        else _as_declared(item, symbols, guessed, samples, fixed.get(item.name))
        for item in declared
    ]
    held = {item.name: _fixed_value(item, fixed[item.name]) for item in inputs if item.name in fixed}
    roles = Roles(document, {i.name: (i.dtype, i.shape) for i in inputs if i.name not in fixed})
    return Interface(
        inputs, symbols | guessed, held | roles.tokens, roles.lookups, list(roles.tokens), roles.settings
    )


def _require_known(flag: str, given: Iterable[str], names: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ModelError(
            f"{flag} names '{unknown[0]}', and the model's inputs are {_listed(names)}. Use one of those."
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _by_name(request: Request, names: Sequence[str]) -> dict[str, Shape]:
    asked = {name: shape for name, shape in request.input_shapes if name is not None}
    unnamed = [shape for name, shape in request.input_shapes if name is None]
    rest = [name for name in names if name not in asked]
    _require_known("--input-shape", asked, names)
    if len(unnamed) > len(rest):
        raise ModelError(
            f"There are more input shapes than inputs. Give one --input-shape for each of {_listed(names)}."
        )
    if len(unnamed) < len(rest):
        rest.sort(key=dict(request.fix).__contains__)
    return asked | dict(zip(rest, unnamed, strict=False))


def _bound_symbols(item: ValueInfoProto, shape: Shape) -> dict[str, int]:
    dims = declared_dims(item, {})
    if dims is None:
        return {}
    pairs = list(zip(dims, shape, strict=False))
    if len(dims) != len(shape) or any(isinstance(dim, int) and dim not in (0, given) for dim, given in pairs):
        raise ModelError(
            f"The input shape {','.join(map(str, shape))} does not fit '{item.name}', which the file "
            f"declares as {OnnxInput(item.name, 0, dims).pattern}. Correct --input-shape, with the batch "
            "axis, or leave it out."
        )
    return {dim: given for dim, given in pairs if isinstance(dim, str) and dim not in _UNNAMED}


def _symbols_of_value(item: ValueInfoProto, value: Tensor) -> dict[str, int]:
    """A length of 1 broadcasts, and so tells nothing."""
    pairs = zip(reversed(declared_dims(item, {}) or ()), reversed(value.shape), strict=False)
    return {dim: given for dim, given in pairs if isinstance(dim, str) and dim not in _UNNAMED and given != 1}


def _batch_of(item: ValueInfoProto) -> tuple[int | None, str]:
    """The open axis that may count samples, and its name. `batch.py` tells whether it does."""
    dims = declared_dims(item, {})
    if not dims:
        return None, ""
    axis = next((axis for axis, dim in enumerate(dims) if "batch" in str(dim).lower()), 0)
    # Some converters write an open batch axis as 0.
    if dims[axis] in (0, *_UNNAMED):
        return axis, ""
    return (axis, dim) if isinstance(dim := dims[axis], str) else (None, "")


def _as_declared(
    item: ValueInfoProto,
    symbols: Mapping[str, int],
    guessed: Mapping[str, int],
    samples: int,
    value: Tensor | None,
) -> OnnxInput:
    """The value of a fixed input settles the axes that are still open."""
    dtype, dims = item.type.tensor_type.elem_type, declared_dims(item, symbols)
    if dims is None:
        return OnnxInput(item.name, dtype, None if value is None else tuple(value.shape))
    batch, name = _batch_of(item)
    given = () if value is None or value.dim() != len(dims) else value.shape
    unnamed = None if name or batch is None or (given and given[batch] != 1) else batch
    axes = {axis: str(dim or "") for axis, dim in enumerate(dims) if dim in guessed or axis == unnamed}
    dims = tuple(
        samples if axis in axes else given[axis] if given and (isinstance(dim, str) or not dim) else dim
        for axis, dim in enumerate(dims)
    )
    return OnnxInput(item.name, dtype, dims, axes)


def _fixed_value(item: OnnxInput, value: Tensor) -> Tensor:
    """In the input's own shape and type."""
    require_room(item.name, math.prod(item.shape))
    if is_integer(item.dtype):
        least, most = integer_range(item.dtype)
        fits = (value == value.round()) & (value >= float(least)) & (value <= float(min(most, 2**62)))
        typed = value.bool() if item.dtype == TensorProto.BOOL else value.long()
    else:
        typed = value.to(REALS.get(item.dtype, torch.float32))
        fits = typed.isfinite() & (item.dtype in REALS)
    if not fits.all():
        raise ModelError(
            f"--fix gives '{item.name}' a value that its type, {type_name(item.dtype).lower()}, cannot hold."
        )
    try:
        return (
            typed.reshape(item.shape)
            if typed.numel() == 1 == math.prod(item.shape)
            else typed.expand(item.shape)
        )
    except RuntimeError as error:
        raise ModelError(
            f"--fix gives '{item.name}' the shape {tuple(value.shape)}, and the model takes {item.pattern}. "
            "Give one number, or an array of that shape."
        ) from error
