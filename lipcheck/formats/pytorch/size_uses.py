"""Runs a module with lengths that report their uses, and with each comparison of one answered both ways.

An answer is harmless if the model then raises an error of its own, or makes the very same calls.
"""

from __future__ import annotations

import dis
import inspect
import re
import traceback
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from lipcheck.formats.pytorch.containers import contents_of
from lipcheck.formats.pytorch.implicit import LAYERS
from lipcheck.formats.pytorch.invocation import Invocation
from lipcheck.formats.pytorch.lengths import Lengths, SymLength, values_of
from lipcheck.formats.pytorch.script_sizes import script_uses
from lipcheck.formats.pytorch.state import preserved, switch_to_eval
from lipcheck.formats.size_uses import BRANCHES, CUTS, STEPS, SizeUse, enlarges_by_a_fraction, is_out_of_reach
from lipcheck.graph import Shape

_MOST_RUNS = 256
_READS_SIZES = {"shape", "size", "numel", "nelement", "__len__", "stride", "nbytes", "sym_size", "sym_numel"}
_HIDES_SIZES = {"is_same_size", "_shape_as_tensor"}
_TAKES_ONLY_A_SHAPE = re.compile(r"_like$|^new_")
_FILLS = re.compile(r"zeros|ones|empty|full|expand|broadcast|repeat|tile|view|reshape|interpolate|pad|item__")
_LOST = "turns the size into a plain number, as int(), range() and the math module do"
_COUNTS = "computes a tensor from the size"
_UNSEEN = "hands the map to code that cannot be watched, such as a TorchScript function"


class _Diverged(BaseException):
    """The run has left the path of the first. The model's own `except` must not catch this."""


def size_uses(module: nn.Module, calls: Sequence[Invocation]) -> list[SizeUse]:
    """`calls` has one for each reading, the one at the given size first."""
    longest = max(length for call in calls for each in call.inputs for length in each.shape[2:] or [0])
    if (uses := list(script_uses(module, longest))) or isinstance(module, torch.jit.ScriptModule):
        return uses
    plain = [_Run(module, call) for call in calls]
    first = _Run(module, calls[0], plain)
    if first.error:
        return [*first.uses, SizeUse(_place(first.error), "does with the size what cannot be followed", True)]
    pending, runs = list(first.alternatives), 0
    while pending:
        answers, place = pending.pop(0)
        run, runs = _Run(module, calls[0], plain, answers, first.calls), runs + 1
        is_harmless = _is_raised(run.error) if run.error else run.calls == first.calls
        if not is_harmless or run.uses - first.uses or runs > _MOST_RUNS:
            return [SizeUse(place, BRANCHES, steers=True)]
        pending += run.alternatives
    if any(each.error or each.outline != first.outline for each in plain):
        return [SizeUse("The model", BRANCHES, steers=True)]
    return sorted(first.uses, key=lambda use: use.place)


class _Run(TorchFunctionMode):
    """One call of the module. With the `plain` runs at every size, the lengths that grow are followed."""

    def __init__(
        self,
        module: nn.Module,
        call: Invocation,
        plain: Sequence[_Run] = (),
        answers: Mapping[Hashable, bool] | None = None,
        expected: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        self.plain, self.answers, self.expected = plain, dict(answers or {}), expected
        self.alternatives: list[tuple[dict[Hashable, bool], str]] = []
        """For each new question: the answers that lead to its other side, and where it is asked."""
        self.calls: list[Any] = []
        self.outline: list[tuple[str, int]] = []
        self.shapes: list[Shape] = []
        """Of every tensor, in the order in which they turned up. That place is a tensor's number."""
        self.numbers: Any = WeakIdKeyDictionary()
        self.varying: set[int] = set()
        self.uses: set[SizeUse] = set()
        self.error: BaseException | None = None
        self.has_script = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
        self.stored = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        inputs = [each.tensor.clone() for each in call.inputs]
        self.varying.update(map(self._enter, inputs))
        args, kwargs = call.arguments(inputs)
        with preserved(module), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            switch_to_eval(module)
            for layer in (part for part in module.modules() if isinstance(part, LAYERS)):
                vars(layer)["forward"] = wrap_torch_function(lambda x: (x,))(layer.forward)  # As one call.
            try:
                with self:
                    returned = call.run(args, kwargs)
                self._note("return", list(contents_of("", returned, lambda _: True).tensors.values()))
            except (Exception, _Diverged) as error:
                self.error = error

    def decide(self, question: Hashable, answer: bool) -> bool:
        if question not in self.answers:
            self.alternatives.append((self.answers | {question: not answer}, _place()))
        return self.answers.setdefault(question, answer)

    def lose(self) -> None:
        self.uses.add(SizeUse(_place(), _LOST, steers=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.split(".")[0]
        given = [args, kwargs or {}]
        args, kwargs = _mapped(lambda leaf: values_of(leaf, 1)[0], given)
        if name in _READS_SIZES and args:
            return self._sizes(func, args, kwargs)
        if name in _HIDES_SIZES and self._takes_a_map(given):
            self.lose()
        try:
            result = func(*args, **kwargs)
        except (IndexError, RuntimeError):  # The model may catch it, and at another size there is none.
            if self._takes_a_map(given):
                self.uses.add(SizeUse(_place(), BRANCHES, steers=True))
            raise
        if results := _found(Tensor, result):
            self._note(name, given)
            self.outline.append((name, len(results)))
            operands = [self._number(tensor) for tensor in _found(Tensor, given)]
            made = [self._enter(tensor) for tensor in results]
            if not self.varying.isdisjoint(operands) and not _TAKES_ONLY_A_SHAPE.search(name):
                self.varying.update(made)
            if self.plain and (what := self._unseen_use(name, given, operands, made)):
                self.uses.add(SizeUse(_place(), what))
        return result

    def _takes_a_map(self, given: Any) -> bool:
        return any(
            self._growing(self.numbers[each]) for each in _found(Tensor, given) if each in self.numbers
        )

    def _note(self, name: str, given: Any) -> None:
        def described(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return self._number(leaf), id(leaf) * (id(leaf) in self.stored)
            return leaf.values if type(leaf) is SymLength else repr(leaf)

        self.calls.append((name, _mapped(described, given)))
        if self.expected is not None and self.expected[len(self.calls) - 1 :][:1] != self.calls[-1:]:
            raise _Diverged

    def _enter(self, tensor: Tensor) -> int:
        self.numbers[tensor] = len(self.shapes)
        self.shapes.append(tuple(tensor.shape))
        return self.numbers[tensor]

    def _number(self, tensor: Tensor) -> int:
        if tensor not in self.numbers:
            number = self._enter(tensor)
            if id(tensor) not in self.stored and self._growing(number):
                self.varying.add(number)
                self.uses |= set() if self.has_script else {SizeUse(_place(), _UNSEEN, steers=True)}
        return self.numbers[tensor]

    def _everywhere(self, number: int) -> list[Shape]:
        """The tensor's shape in each reading. One that lacks it, or squeezes it, shows nothing new."""
        own = self.shapes[number]
        shapes = (run.shapes[number] if number < len(run.shapes) else own for run in self.plain)
        return [shape if len(shape) == len(own) else own for shape in shapes]

    def _growing(self, number: int) -> list[int]:
        """With one reading alone, those are the axes after the channels."""
        if len(self.plain) == 1:
            return list(range(2, len(self.shapes[number]))) * (number in self.varying)
        lengths = zip(*self._everywhere(number), strict=True)
        return [axis for axis, each in enumerate(lengths) if len(set(each)) > 1]

    def _sizes(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensor, *rest = args
        if not self._growing(number := self._number(tensor)):
            return func(*args, **kwargs)
        shapes = self._everywhere(number)
        if len(shapes) == 1:  # A second, larger shape shows which of the results follow the size.
            shapes = [*shapes, (*shapes[0][:2], *(length + 1 for length in shapes[0][2:]))]
        results = [func(tensor.new_empty(shape, device="meta"), *rest, **kwargs) for shape in shapes]
        results[0] = func(*args, **kwargs)

        def followed(*values: int) -> Any:
            return (
                values[0] if len(set(values)) == 1 else SymLength(values[: len(self.plain)], self, whole=True)
            )

        return followed(*results) if isinstance(results[0], int) else Lengths(map(followed, *results))

    def _unseen_use(self, name: str, given: Any, operands: list[int], made: list[int]) -> str | None:
        lengths = [leaf for leaf in _found(int | float, given) if type(leaf) is SymLength]
        scales = _found(float, given[1].get("scale_factor")) if name == "interpolate" else []
        if any(length.steps for length in lengths) or enlarges_by_a_fraction(scales):
            return STEPS
        if operands and any(self._is_beyond(operands[0], *cut) for cut in _cuts(name, *given)):
            return CUTS
        is_sized = lengths or (any(map(self._growing, operands)) and not name.startswith("new_"))
        if is_sized and self.varying.isdisjoint(made) and len(self.plain) > 1:
            is_filled = all(map(self._growing, made)) and "cum" not in name
            return None if is_filled and (_FILLS.search(name) or not lengths) else _COUNTS
        return None

    def _is_beyond(self, number: int, axis: int, bound: Any) -> bool:
        if not isinstance(bound, int) or axis % len(self.shapes[number]) not in self._growing(number):
            return False
        lengths = [shape[axis] for shape in self._everywhere(number)]
        if type(bound) is SymLength:
            return all(abs(value) > length for value, length in zip(bound.values, lengths, strict=True))
        return is_out_of_reach(bound, lengths)


def _cuts(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[int, Any]]:
    """Each place at which the call cuts its first tensor if that is long enough, with its axis."""
    if name in ("__getitem__", "__setitem__"):
        parts = [part for part in (args[1] if isinstance(args[1], tuple) else [args[1]]) if part is not None]
        gap = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
        for place, part in enumerate(parts):
            if isinstance(part, slice):
                axis = place if place < gap else place - len(parts)
                yield from ((axis, bound) for bound in (part.start, part.stop, part.step))
    elif name == "slice":
        yield from ((args[1], bound) for bound in args[2:])
    elif name in ("split", "tensor_split", "chunk"):
        axis = kwargs.get("dim", args[2] if len(args) > 2 else 0)
        places = [args[1:2], [value for key, value in kwargs.items() if key != "dim"]]
        yield from ((axis, bound) for bound in _found(int, places))


def _mapped(fn: Any, nest: Any) -> Any:
    if isinstance(nest, slice):
        return slice(*_mapped(fn, (nest.start, nest.stop, nest.step)))
    if type(nest) is dict:
        return {key: _mapped(fn, part) for key, part in nest.items()}
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(_mapped(fn, part) for part in nest)
    return fn(nest)


def _found(kind: Any, nest: Any) -> list[Any]:
    leaves: list[Any] = []
    _mapped(leaves.append, nest)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _is_raised(error: BaseException) -> bool:
    """By `raise` or `assert`. Any other error may only come from an answer that does not fit this size."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code.co_code[last.tb_lasti] if last else 0
    return isinstance(error, Exception) and dis.opname[code] == "RAISE_VARARGS"


def _place(error: BaseException | None = None) -> str:
    """The innermost line of the model's own code."""
    outer = traceback.walk_stack(inspect.currentframe())
    frames = reversed([*traceback.walk_tb(error.__traceback__)]) if error else outer
    for frame, line in frames:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code is _Run.__init__.__code__:
            break
        if package not in ("lipcheck", "torch", "functools"):
            return f"Line {line} of {Path(frame.f_code.co_filename).name}"
    return "The model"
