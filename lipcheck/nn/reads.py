"""What a user's function reads besides its arguments, so that a later backward pass can see the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

Attributes = list[tuple[dict[str, Any], str, Any]]


class Reads(TorchFunctionMode):
    """Finds, by their id, the tensors that Python uses in one call and did not make in it.

    The results of code that is out of its sight, such as TorchScript, are among them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}
        self.made: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        for each in _tensors([*args, *kwargs.values()] if kwargs else args):
            if id(each) not in self.made:
                self.found[id(each)] = each
        result = self.call(func, args, kwargs or {})
        for each in _tensors([result]):
            self.made[id(each)] = each
        return result

    def call(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        return func(*args, **kwargs)


class Replacing(TorchFunctionMode):
    """Gives each operator a stand-in for the tensors that have one, by their id."""

    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: self.stand_ins.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)


def _tensors(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from (leaf for leaf in tree_leaves(item) if isinstance(leaf, Tensor))


def version(tensor: Tensor) -> int:
    """Rises with each edit in place."""
    return 0 if tensor.is_inference() else tensor._version


def sources(result: Tensor, known: Iterable[Tensor], since: int = 0) -> list[Tensor | None]:
    """What wants a gradient from `result`: the tape shows it also where Python does not.

    The walk ends at leaves and at `known` tensors. None stands for any other that is older than node `since`.
    """
    ends = {(each.grad_fn, each.output_nr): each for each in known if each.grad_fn}
    found: list[Tensor | None] = []
    edges: list[Any] = [(result.grad_fn, result.output_nr)]
    seen = set()
    while edges:
        node, _ = edge = edges.pop()
        if node is None or edge in seen:
            continue
        seen.add(edge)
        if edge in ends:
            found.append(ends[edge])
        elif isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
            found.append(node.variable)
        elif node._sequence_nr() < since:
            found.append(None)
        else:
            edges += node.next_functions
    return found


@contextmanager
def ending_at(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For as long as it lasts, a gradient reaches these tensors but not what they were computed from."""

    def drop(place: int, gradients: tuple) -> tuple:
        return *gradients[:place], None, *gradients[place + 1 :]

    with ExitStack() as stack:
        for each in tensors:
            if each.grad_fn:
                stack.enter_context(each.grad_fn.register_prehook(partial(drop, each.output_nr)))
        yield


def kept_on(f: Any) -> list[Tensor]:
    """The tensors in the attributes of f and of its parts."""
    values = [value for _, _, value in attributes_of(f)]
    for part in f.modules() if isinstance(f, nn.Module) else ():
        if isinstance(part, torch.jit.ScriptModule):
            values += torch._C._jit_debug_module_iterators(part._c)["named_attributes"]  # type: ignore[attr-defined]
    return list(_tensors([values]))


def attributes_of(f: Any) -> Attributes:
    modules = f.modules() if isinstance(f, nn.Module) else ()
    holders: list[Any] = [each for part in modules for each in (vars(part), part._parameters, part._buffers)]
    return [(holder, name, value) for holder in holders for name, value in holder.items()]


def unchanged(attributes: Attributes) -> Attributes:
    return [(holder, name, x) for holder, name, x in attributes if name in holder and holder[name] is x]


@contextmanager
def as_they_were(attributes: Attributes) -> Iterator[None]:
    """For as long as it lasts, undo what has been assigned or deleted since."""
    absent = object()
    now = [(holder, name, holder[name] if name in holder else absent) for holder, name, _ in attributes]  # noqa: SIM401
    for holder, name, value in attributes:
        holder[name] = value
    try:
        yield
    finally:
        for holder, name, value in now:
            if value is absent:
                del holder[name]
            else:
                holder[name] = value
