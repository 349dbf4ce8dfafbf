"""A module's inputs: their names, their shapes and examples of them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from lipcheck.errors import ModelError
from lipcheck.graph import Shape

_MOST_GUESSES = 4
_T = TypeVar("_T")


class InputMismatch(ModelError):
    """The module does not take these inputs."""


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    by_keyword: bool = False
    role: Literal["real", "tokens", "held"] = "real"
    given: Tensor | None = None
    """The tensor of the first pass. Later ones get its dtype, its device and its layout."""

    @property
    def tensor(self) -> Tensor:
        assert self.given is not None
        return self.given

    @property
    def is_whole(self) -> bool:
        return not self.tensor.is_floating_point()

    def nearest(self, x: Tensor) -> Tensor:
        """What this input can hold of a random x. Whole numbers may be indices, so they keep their range."""
        if not self.is_whole or not x.numel():
            return x
        return (4 * x).round().clamp(int(self.tensor.min()), int(self.tensor.max()))

    def varied(self, real: Tensor | None, generator: torch.Generator) -> Tensor:
        """The tensor for a later pass. Some of the tokens become 0, which every table has."""
        if real is not None:
            return torch.empty_like(self.tensor).copy_(real)
        if self.role != "tokens":
            return self.tensor
        return self.tensor * torch.randint(2, self.shape, generator=generator).to(self.tensor)

    def redrawn(self, generator: torch.Generator) -> Input:
        """With other values, between those that it has."""
        real = None
        if self.role == "real" and not self.is_whole:
            share = torch.rand(self.shape, generator=generator, dtype=torch.float32).to(self.tensor)
            real = torch.lerp(self.tensor, self.tensor.mean(), share / 2 + 0.25) * 0.9
        return replace(self, given=self.varied(real, generator))

    def example(self, like: Tensor, generator: torch.Generator) -> Tensor:
        if self.role == "real":
            return torch.randn(self.shape, generator=generator, dtype=torch.float32).to(like)
        # The smallest vocabularies have two entries.
        return torch.randint(2, self.shape, generator=generator).to(like.device)


def working_tensor(module: nn.Module) -> Tensor:
    """An empty tensor with the dtype and the device that the module's inputs need.

    A scalar follows the tensor that it meets, so it tells neither. A module with nothing else gets the
    coarser of its dtype and the default one, as a radius that allows for that rounding allows for both.
    """
    stored = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
    if shaped := [tensor for tensor in stored if tensor.dim()]:
        return torch.empty(0, dtype=shaped[0].dtype, device=shaped[0].device)
    candidates = [*stored[:1], torch.empty(0)]
    dtype = max((tensor.dtype for tensor in candidates), key=lambda each: torch.finfo(each).eps)
    return torch.empty(0, dtype=dtype, device=candidates[0].device)


def parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    forward: Any = getattr(module, "forward", None)
    if forward is None or getattr(forward, "__name__", "") == "_forward_unimplemented":
        raise InputMismatch(f"{type(module).__name__} has no forward method. Pass the module that you call.")
    if isinstance(forward, torch.ScriptMethod):
        return [
            inspect.Parameter(
                argument.name.replace(".", "_"),
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=None if argument.has_default_value() else inspect.Parameter.empty,
            )
            for argument in forward.schema.arguments[1:]  # type: ignore[attr-defined]
        ]
    return list(inspect.signature(forward).parameters.values())


def argument_names(module: nn.Module, count: int) -> list[str]:
    """A name for each positional parameter of `forward`, and further ones for `count` arguments in all."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [each.name for each in parameters_of(module) if each.kind in kinds]
    return names + [f"input{place or ''}" for place in range(len(names), count)]


def arrange(
    module: nn.Module,
    values: Sequence[tuple[str | None, _T]],
    held: Sequence[str] = (),
    complete: bool = False,
) -> tuple[dict[str, _T | None], dict[str, _T | None]]:
    """Match values with the parameters of `forward`: those to pass by position, and those by keyword.

    A `held` parameter needs no value, and is None without one. Unnamed values pass it by, unless they are
    `complete` or there are enough of them.
    """
    parameters = parameters_of(module)
    listed = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    names, open_ended = [each.name for each in listed], len(listed) < len(parameters)
    given: dict[str, _T | None] = {name: value for name, value in values if name is not None}
    takes = f"The model's forward takes {', '.join(names) or 'no named input'}"
    if not open_ended and (unknown := [name for name in (*given, *held) if name not in names]):
        flag = "--fix" if unknown[0] in held else "example_inputs" if complete else "--input-shape"
        raise InputMismatch(f"{takes}, and nothing called '{unknown[0]}'. Use those names in {flag}.")
    unnamed = [value for name, value in values if name is None]
    keywords = [each.name for each in listed if each.kind == each.KEYWORD_ONLY] + _exported_keywords(module)
    positional = argument_names(module, len(values) + len(held) if open_ended else 0)
    positional = [name for name in positional if name not in keywords]
    required = [each.name for each in listed if each.default is each.empty]
    free = [name for name in dict.fromkeys([*positional, *names]) if name not in given]
    if not complete and len(unnamed) <= max(1, len({*required} - {*given, *held})):
        free = [name for name in free if name not in held]
    if len(unnamed) > len(free):
        what, flag = ("examples", "example") if complete else ("shapes", "--input-shape")
        raise InputMismatch(f"{takes}, but {len(values)} {what} were given. Give one {flag} for each.")
    given = dict.fromkeys(held) | given | dict(zip(free, unnamed, strict=False))
    if missing := [name for name in required if name not in given]:
        if complete:
            raise InputMismatch(f"{takes}, and '{missing[0]}' has no example. Add it to example_inputs.")
        raise InputMismatch(f"{takes}, and '{missing[0]}' has no shape. Add --input-shape {missing[0]}=...")
    leading = next((place for place, name in enumerate(positional) if name not in given), len(positional))
    rest = [name for name in dict.fromkeys([*names, *given]) if name in given]
    first = {name: given[name] for name in positional[:leading]}
    return first, {name: given[name] for name in rest if name not in first}


def inputs_for(module: nn.Module, shapes: Sequence[tuple[str | None, Shape]]) -> list[Input]:
    """Match the shapes with the parameters of `forward`, in its order."""
    positional, named = arrange(module, shapes)
    return [Input(name, tuple(shape or ()), name in named) for name, shape in (positional | named).items()]


def _exported_keywords(module: nn.Module) -> list[str]:
    """An exported program only takes each input in the way that it was given at export."""
    spec = getattr(module, "_in_spec", None)
    return list(spec.child(1).context) if isinstance(module, torch.fx.GraphModule) and spec else []


def call_with(module: nn.Module, inputs: Sequence[Input], tensors: Sequence[Tensor]) -> Any:
    pairs = list(zip(inputs, tensors, strict=True))
    keywords = {each.name: tensor for each, tensor in pairs if each.by_keyword}
    return module(*(tensor for each, tensor in pairs if not each.by_keyword), **keywords)


def exported_shapes(module: nn.Module, batch: int = 1) -> list[tuple[None, Shape]]:
    """The shapes that an exported program was made for, with a free first axis at `batch`."""
    if not isinstance(module, torch.fx.GraphModule):
        return []
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    if not all(isinstance(example, Tensor) for example in examples):
        return []
    shapes = [tuple(example.shape) for example in examples]
    if not all(isinstance(size, int) for shape in shapes for size in shape[1:]):
        return []
    return [(None, tuple(size if isinstance(size, int) else batch for size in shape)) for shape in shapes]


def dense_widths(module: nn.Module) -> list[int]:
    """Input widths worth trying, as layers need not be stored in the order they run."""
    matrices = [tensor for tensor in module.parameters() if tensor.dim() == 2]
    return list(dict.fromkeys(matrix.shape[1] for matrix in matrices))[:_MOST_GUESSES]
