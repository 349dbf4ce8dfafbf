"""Runs a module's own code on the samples. Nothing is recorded, so no operator needs a rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from lipcheck.errors import LipcheckError, ModelError, UsageError
from lipcheck.formats.free_inputs import free_notice
from lipcheck.formats.pytorch.containers import contents_of
from lipcheck.formats.pytorch.inputs import argument_names
from lipcheck.formats.pytorch.invocation import Invocation
from lipcheck.profiling.harness import Harness
from lipcheck.profiling.interception import Interception
from lipcheck.profiling.objects import attributes_in, plain_numbers
from lipcheck.profiling.origins import Origins
from lipcheck.profiling.reattachment import Reattachment, varies
from lipcheck.profiling.tokens import Lookups, UsedAsNumbers
from lipcheck.profiling.trace import Stacks, Subject, Trace

_T = TypeVar("_T")
_HELD = "The input '{}' has whole numbers, and is held at each sample's own."
_EMBEDDED = "Tokens are integers, so the slopes are from the embeddings that '{}' gives."


class UnknownEnd(UsageError):
    """`--until` names neither a submodule that is called nor an output."""


class ModuleSubject:
    """From the call's real inputs and the embeddings of its tokens, or from the arguments of `part`."""

    def __init__(
        self, harness: Harness, call: Invocation, part: str | None, until: str | None, masks: Collection[str]
    ) -> None:
        self.harness, self.call, self.part, self.masks = harness, call, part, masks
        self.until, self.end = until, (until or part or "").partition("#")[0]
        self.free = [each for each in call.inputs if each.role != "held"]
        self.assumptions = [
            *call.assumptions,
            *(_HELD.format(each.name) for each in self.free if each.is_whole),
        ]
        self.notices: list[str] = []
        self.reattaches, self.is_random, self.saves_copies = True, False, False

    def run(self, samples: Stacks, trace: Trace) -> Stacks:
        names = [each.name for each in self.free]
        stacks = [self._stack(each.name, each.tensor, samples) for each in self.free]
        for place, (name, stack) in enumerate(zip(names, stacks, strict=True)):
            if stack.is_floating_point():
                stacks[place] = stack.requires_grad_().clone() if self.part else trace.vary(name, stack)
        if len(stacks[0]) > 1:
            return torch.vmap(partial(self._once, trace))(*stacks)
        try:
            outputs = self._once(trace, *(stack[0] for stack in stacks))
        except LipcheckError:
            raise
        except Exception as error:
            shapes = " and ".join(
                f"{name} of shape {tuple(x.shape[1:])}" for name, x in zip(names, stacks, strict=True)
            )
            lines = str(error).strip().splitlines() or [type(error).__name__]
            cause = lines[-1] if "TorchScript" in lines[0] else lines[0]
            raise ModelError(f"The model does not run on {shapes}: {cause.rstrip('.: ')}.") from error
        return {name: output[None] for name, output in outputs.items()}

    def _stack(self, name: str, like: Tensor, samples: Stacks) -> Tensor:
        given = samples[name]
        stack = given.to(like, copy=True)
        if not like.is_floating_point() and not stack.cpu().to(given.dtype).equal(given.cpu()):
            raise UsageError(f"The model takes whole numbers as '{name}', and the data has others.")
        return stack.reshape(len(stack), *like.shape)

    def _once(self, trace: Trace, *tensors: Tensor) -> dict[str, Tensor]:
        """Under `torch.vmap` too, which keeps the samples apart whatever the model does with its axes."""
        free = iter(tensors)
        args, kwargs = self.call.arguments(
            [each.tensor.clone() if each.role == "held" else next(free) for each in self.call.inputs]
        )
        origins, self.tape = Origins(trace.cast), Reattachment(is_on=self.reattaches)
        lookups = Lookups(origins, self._embedded)
        self.mode = Interception(trace, self.harness, lookups, self.tape, _functorch.maybe_current_level())
        self._ends, self._is_measuring = list[dict[str, Tensor]](), not self.part
        self.numbers = set[str]()
        """The inputs of whole numbers that the measured function computes with."""
        with ExitStack() as stack:
            if self.part:
                part = self.harness.root.get_submodule(self.part)
                stack.enter_context(part.register_forward_pre_hook(self._cut, prepend=True, with_kwargs=True))
            if self.is_random:
                torch.manual_seed(0)
            if self.saves_copies:
                stack.enter_context(saved_tensors_hooks(_copy, lambda saved: saved))
            for each, tensor in zip(self.free, tensors, strict=True):
                if each.is_whole or self.harness.has_tables:
                    origins.start_at(each.name, tensor, is_mask=each.name in self.masks)
            if self.harness.has_tables or any(each.is_whole for each in self.free):
                stack.enter_context(origins)
            self.harness.active.append(self)
            stack.callback(self.harness.active.pop)
            stack.callback(self.tape.release, trace.inputs.values())
            with self.mode, torch.enable_grad():
                returned = self.call.target(*args, **kwargs)
        outputs = self._outputs(returned)
        self._note_tokens(lookups, trace)
        return outputs

    def _embedded(self, name: str, rows: Tensor) -> Tensor:
        """Ahead of a part, the rows only show what depends on the tokens."""
        vary = partial(self.mode.trace.embed, name) if self._is_measuring else torch.Tensor.requires_grad_
        return self.mode.on_stack(lambda stack: vary(stack.detach()), rows)

    def _note_tokens(self, lookups: Lookups, trace: Trace) -> None:
        """At every sample, as a branch may look up what the others do not."""
        if both := self.numbers & lookups.tokens:
            raise UsedAsNumbers(both)
        trace.left_tokens = [turn for turn, names in self.mode.carried.items() if names & lookups.tokens]
        if not self.part:
            trace.optional |= lookups.tokens  # Real numbers may be there only to be cast.
        stale = set(map(_HELD.format, lookups.inputs))
        said = [*self.assumptions, *(_EMBEDDED.format(name.partition("#")[0]) for name in trace.embeddings)]
        self.assumptions = [each for each in dict.fromkeys(said) if each not in stale]
        if trace.embeddings and not self.part:
            others = (each for each in self.free if not (each.is_whole or each.name in lookups.inputs))
            self.notices = [free_notice(each.name) for each in others]

    def _cut(self, part: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Each call of the part starts anew, at what the model gives it."""
        trace, lookups, fresh = self.mode.trace, self.mode.lookups, dict[int, tuple[Tensor, Tensor]]()
        self._is_measuring = True
        lookups.start_anew()
        lookups.origins.numbers.clear()

        def is_input(x: object) -> bool:
            return varies(x) or (
                isinstance(x, Tensor) and x.is_floating_point() and bool(lookups.origins.values_in(x))
            )

        def cut(name: str, tensor: Tensor) -> Tensor:
            if is_input(tensor) and id(tensor) not in fresh:
                lookups.origins.forget(value := tensor.detach().clone())
                own = self.mode.on_stack(partial(trace.vary, name), value)
                fresh[id(tensor)] = fresh[id(own)] = tensor, own
            return fresh[id(tensor)][1] if id(tensor) in fresh else tensor

        with torch._C.DisableTorchFunction():
            named = dict(zip(argument_names(part, len(args)), args, strict=False), **kwargs)
            given = {name: tree_map_only(Tensor, partial(cut, name), each) for name, each in named.items()}
            plain = set(trace.inputs)
            # In the object itself, as the part may edit it for the rest of the model.
            for name, each in given.items():
                for owner, key, value in attributes_in(each):
                    if any(map(is_input, tree_leaves(value))):
                        object.__setattr__(
                            owner, key, tree_map_only(Tensor, partial(cut, f"{name}.{key}"), value)
                        )
        trace.optional |= trace.inputs.keys() - plain  # A cache holds the keys of other layers too.
        return tuple(given.values())[: len(args)], {name: given[name] for name in kwargs}

    def note_end(self, path: str, returned: Any) -> None:
        if path == self.end:
            self._ends.append({name: tensor.clone() for name, tensor in self._ended(returned).items()})
        if path == self.part:
            self._is_measuring = False

    def _ended(self, returned: Any) -> dict[str, Tensor]:
        trace, origins = self.mode.trace, self.mode.lookups.origins
        outputs = _real_tensors(returned)
        self.numbers.update(origins.numbers, *map(origins.values_in, outputs.values()))
        if trace.left and self.until in (None, self.end):
            trace.plain += plain_numbers(returned)
        return outputs

    def _outputs(self, returned: Any) -> dict[str, Tensor]:
        ends, self._ends = self._ends, []
        calls = {f"{self.end}#{turn}": each for turn, each in enumerate(ends, 1)}
        if self.until in calls:
            return calls[self.until]
        if ends and self.until in (None, self.end):
            return {f"{call}.{name}": tensor for call, each in calls.items() for name, tensor in each.items()}
        if self.part and self.until is None:
            raise UsageError(f"The model does not call '{self.part}'. Choose a module that it calls.")
        chosen = {
            key: y
            for key, y in _real_tensors(returned).items()
            if self.until in (None, key, key.removeprefix("output."))
        }
        if self.until and not chosen:
            raise UnknownEnd(f"The model calls no submodule '{self.until}', and has no such output.")
        self._ended(chosen if self.until else returned)
        return chosen


def with_copies_if_edited(subject: Subject, work: Callable[[], _T]) -> _T:
    """Code for inference may overwrite what the backward pass needs. Copies are slow, so come second."""
    try:
        return work()
    except (RuntimeError, ModelError) as error:
        if not (isinstance(subject, ModuleSubject) and "modified by an inplace operation" in str(error)):
            raise
        subject.saves_copies = True
    return work()


def _copy(saved: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return saved.detach().clone()


def _real_tensors(returned: Any) -> dict[str, Tensor]:
    contents = contents_of("output", returned, varies)
    if contents.closed:
        raise ModelError(
            f"The model returns a {contents.closed}, in which not every tensor can be found. Return a tuple "
            "or a dict of them, or choose with --until."
        )
    tensors = {
        name: torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
        for name, y in contents.tensors.items()
    }
    return {name: y for name, y in tensors.items() if y.is_floating_point() and y.numel()}
