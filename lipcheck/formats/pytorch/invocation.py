"""One call of a module that can be made again and again, with other tensors in the places of its inputs."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lipcheck.errors import UsageError
from lipcheck.formats.pytorch.containers import contents_of
from lipcheck.formats.pytorch.gradients import Gradients
from lipcheck.formats.pytorch.held import described, fitted, spellings
from lipcheck.formats.pytorch.inputs import Input, arrange, working_tensor
from lipcheck.graph import Shape
from lipcheck.ops.assembly import require_size

Fixed = Sequence[tuple[str, Tensor]]

_MOST_SPELLINGS = 27


@dataclass(frozen=True)
class Invocation:
    target: Callable[..., Any]
    inputs: tuple[Input, ...]
    """Each has its `given` tensor."""
    nest: tuple[Sequence[Any], Mapping[str, Any]]
    """The positional and the keyword arguments."""
    holes: tuple[Tensor, ...]
    """The tensors of `nest` that each input takes the place of."""
    shared: tuple[Any, ...] = ()
    """What else in `nest` must not be copied."""
    assumptions: tuple[str, ...] = ()
    holds: bool = False
    """Whether some argument of the model is held, so that a constant may stand for something that varies."""
    gradients: Gradients | None = None
    """For a model that takes gradients itself."""

    @staticmethod
    def of(
        target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> Invocation:
        """A tensor that stands in several places is one input."""
        for name, tensor in tensors.items():
            if tensor.is_complex() or tensor.layout != torch.strided:
                raise UsageError(
                    f"The input '{name}' is complex or sparse. Wrap the module in one that takes real, dense "
                    "tensors."
                )
        names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        inputs = [Input(name, tuple(x.shape), given=x) for name, x in tensors.items() if names[id(x)] == name]
        return Invocation(target, tuple(inputs), (args, kwargs), tuple(tensors[each.name] for each in inputs))

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """In fresh containers, as the module may edit those."""
        if self.gradients is Gradients.OF_INPUTS:
            for tensor in filter(Tensor.is_floating_point, tensors):
                tensor.requires_grad_()
        memo = {id(each): each for each in self.shared} | dict(zip(map(id, self.holes), tensors, strict=True))
        return copy.deepcopy(self.nest, memo)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.gradients is None:
            return self.target(*args, **kwargs)
        with torch.set_grad_enabled(self.gradients is not Gradients.OWN):
            return self.target(*args, **kwargs)

    def with_tokens(self, place: int) -> Invocation:
        """The input at this place goes into an embedding."""
        inputs, each = list(self.inputs), self.inputs[place]
        given = each.tensor if each.is_whole else torch.ones_like(each.tensor, dtype=torch.long)
        inputs[place] = replace(each, role="tokens", given=given)
        return replace(self, inputs=tuple(inputs))


def from_shapes(
    module: nn.Module, shapes: Sequence[tuple[str | None, Shape]], fix: Fixed = ()
) -> Iterator[Invocation]:
    """One for each way in which the model might take its held inputs."""
    like, generator = working_tensor(module), torch.Generator().manual_seed(0)
    given: dict[str, Any] = {}
    positional, named = arrange(module, shapes, [name for name, _ in fix])
    for name, shape in (positional | named).items():
        if shape is not None:
            require_size(name, shape)
            given[name] = Input(name, tuple(shape)).example(like, generator)
    return _holding(module, list(positional), given, fix, typed=False)


def from_examples(module: nn.Module, examples: Any, fix: Fixed = ()) -> Iterator[Invocation]:
    """Each tensor is an input, also where one example is given for several."""
    examples = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), examples)
    listed = examples if isinstance(examples, tuple | list) else (examples,)
    pairs = list(examples.items()) if isinstance(examples, Mapping) else [(None, each) for each in listed]
    positional, named = arrange(module, pairs, [name for name, _ in fix if "." not in name], complete=True)
    given = positional | named
    for name, value in given.items():
        if closed := contents_of(name, value, lambda _: False).closed:
            raise UsageError(
                f"'{name}' in example_inputs holds a {closed}, whose tensors cannot be listed. "
                "Give tensors, in tuples, lists, dicts or dataclasses."
            )
    return _holding(module, list(positional), given, fix, typed=True)


def _holding(
    module: nn.Module, positional: list[str], given: dict[str, Any], fix: Fixed, *, typed: bool
) -> Iterator[Invocation]:
    """`typed` says whether the given tensors have the dtypes that the model takes."""
    inner = {name: tensor for name, tensor in _tensors(given).items() if name not in given}
    held, whole = dict(fix), {name: value for name, value in fix if name not in inner}
    if unknown := [name for name in whole if "." in name]:
        raise UsageError(
            f"The examples have no tensor '{unknown[0]}'. They hold {', '.join(inner) or 'none'}."
        )
    for name in held.keys() & inner.keys():
        inner[name].data = fitted(name, held[name], inner[name])
    options = [spellings(module, name, value, given.get(name), typed=typed) for name, value in whole.items()]
    assumptions = [described(name, value) for name, value in fix] + [
        f"What is no tensor in the input '{name}' is held as it was given."
        for name, value in given.items()
        if name not in held and any(isinstance(leaf, int | float | np.ndarray) for leaf in tree_leaves(value))
    ]
    for choice in itertools.islice(itertools.product(*options), _MOST_SPELLINGS):
        values = given | dict(zip(whole, choice, strict=True))
        keywords = {name: value for name, value in values.items() if name not in positional}
        call = Invocation.of(module, [values[name] for name in positional], keywords, _tensors(values))
        inputs = tuple(replace(each, role="held") if each.name in held else each for each in call.inputs)
        if all(each.role == "held" for each in inputs):
            raise UsageError("No input is left to vary. Give at least one tensor that --fix does not hold.")
        call = replace(call, inputs=inputs, shared=tuple(module.modules()))
        yield replace(call, assumptions=tuple(assumptions), holds=bool(assumptions))


def _tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return contents_of("", values, lambda _: False).tensors
