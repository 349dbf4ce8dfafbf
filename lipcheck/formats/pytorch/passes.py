"""Runs a module under the recorder, as often as asked, and checks that each pass repeats the first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.nn.utils import parametrize

from lipcheck.errors import ModelError
from lipcheck.formats.pytorch.constants import Constants
from lipcheck.formats.pytorch.containers import contents_of
from lipcheck.formats.pytorch.counters import Counters
from lipcheck.formats.pytorch.ends import pruned
from lipcheck.formats.pytorch.exits import LEAVES_TORCH, script_lists_tensors, unwatched
from lipcheck.formats.pytorch.folded import FoldedCall
from lipcheck.formats.pytorch.gradients import WantsGradients
from lipcheck.formats.pytorch.inputs import Input, InputMismatch
from lipcheck.formats.pytorch.invocation import Invocation
from lipcheck.formats.pytorch.memory import Memory
from lipcheck.formats.pytorch.recorder import Recorder, WantsTokens
from lipcheck.formats.pytorch.scopes import ModuleCall, Scopes, joined
from lipcheck.formats.pytorch.solver_steps import RecordNested, record_as_steps
from lipcheck.formats.pytorch.state import outside_randomness, preserved, switch_to_eval
from lipcheck.formats.pytorch.tape import Alias, CallSite, Escape, MissingResults, Slot, Tape, TapeStep
from lipcheck.graph import Const
from lipcheck.ops.implicit.patience import briefly

_UNREPEATABLE = (
    "the model acts differently from call to call: it keeps state, draws random numbers or reads its input "
    "where the recording cannot see"
)
_CACHE_THEM = (
    ". If its parametrizations do, check it inside torch.nn.utils.parametrize.cached(), or remove them"
)
_CLOSED = "it returns a {}, in which not every real tensor can be found. Return a tuple or a dict of them"
_READS_MORE = (
    "besides its arguments, it reads a tensor that depends on the model's input. Choose a module around both"
)


class Unrepeatable(Exception):
    """A later pass differed from the first, whose tape now says so."""


@dataclass(frozen=True)
class Nesting:
    """Marks a recording made in the middle of another. The module stays in the mode that the model chose."""

    left: list[Tensor] = field(default_factory=list)
    """Collects what each pass leaves behind."""
    path: str = ""
    """The submodule that is called."""
    outer: Memory | None = None
    """What depends on the input in the pass that is waiting."""


class Passes:
    """Make these with `passes_of`. The module's state carries over from one pass to the next."""

    counters: Counters
    consulted: set[str]
    folded: list[FoldedCall]

    def __init__(
        self,
        root: nn.Module,
        constants: Constants,
        record: RecordNested,
        nesting: Nesting | None,
        as_it_is: bool,
    ) -> None:
        self.nesting, self.constants, self.path = nesting, constants, nesting.path if nesting else ""
        self.module = dict(root.named_modules())[self.path]
        self.scopes = Scopes(lambda: self.recorder.is_watching, self._enter, self._leave)
        self.recorder = Recorder(constants, self.scopes)
        self.on_entry: Callable[[ModuleCall], None] = lambda _: None
        self.ran: set[str] = set()
        """The submodules that gave something that may depend on the input."""
        if nesting is None and not as_it_is:
            # Some modules edit their weights when the mode changes.
            with self.recorder.watching():
                switch_to_eval(root)
        record_as_steps(self.module, record, self.path)
        self.scopes.follow(self.module.named_modules(prefix=self.path), self._label)

    def _label(self, tensor: Tensor, key: str) -> None:
        with unwatched():
            self.constants.label(tensor, key)

    def _enter(self, entry: ModuleCall) -> int:
        self.on_entry(entry)
        return len(self.recorder.tape.steps)

    def _leave(self, path: str, start: int, output: Any) -> None:
        tape = self.recorder.tape
        with unwatched():
            results, closed = self._results(output)
            slots = [read for _, read in results.values() if isinstance(read, Slot)]
        if closed:
            slots.append(Slot((), torch.float32))
            tape.steps.append(
                MissingResults(place=CallSite(path), results=(slots[-1],), reason=_CLOSED.format(closed))
            )
        if slots or len(tape.steps) > start or tape.escaped:
            self.ran.add(path)
        tape.steps.append(Alias(place=CallSite(path), arguments=slots, start=start))

    def _results(self, returned: Any) -> tuple[dict[str, tuple[Tensor, Slot | Const]], str | None]:
        """The real tensors in what a module returns, and the type of any object that may hide more."""
        memory = self.recorder.memory
        contents = contents_of("output", returned, lambda tensor: memory.depends_on_input(_bare(tensor)))
        results, closed = {}, contents.closed
        for name, tensor in contents.tensors.items():
            tensor = _bare(tensor)
            if tensor.is_complex():
                closed = "complex tensor" if memory.depends_on_input(tensor) else closed
            elif memory.depends_on_input(tensor) or tensor.is_floating_point():
                read = memory.read(tensor)
                if isinstance(read, Const) or not read.tokens:
                    results[name] = tensor, read
        return results, closed

    def _run(self, call: Invocation, tensors: Sequence[Tensor], recorder: Recorder) -> list[Tensor]:
        """Fills the recorder's tape, and gives the tensors that the module returned."""
        self.recorder, tape, randomness = recorder, recorder.tape, outside_randomness()
        recorder.memory.outer = self.nesting.outer if self.nesting else None
        recorder.above_autograd = call.gradients is not None
        for place, (each, tensor) in enumerate(zip(call.inputs, tensors, strict=True)):
            if each.role in ("real", "tokens"):
                slot = tape.inputs[each.name] = Slot(each.shape, tensor.dtype, each.role == "tokens", place)
                recorder.memory.bind(tensor, slot)
            else:
                self.constants.hold(tensor)
        args, kwargs = call.arguments(tensors)
        try:
            with recorder.watching(), _explained(call.inputs):
                returned = call.run(args, kwargs)
        finally:
            if self.nesting:
                self.nesting.left.extend(recorder.memory.survivors())
            if recorder.exits.met_autograd and not recorder.above_autograd:
                raise WantsGradients
        results, closed = self._results(returned)
        # What the model adds to a list or a dict that it was given is a result too.
        known = {*map(id, tensors), *(id(tensor) for tensor, _ in results.values())}
        for name, (tensor, read) in self._results([args, kwargs])[0].items():
            if isinstance(read, Slot) and id(tensor) not in known:
                results[name.replace("output", "argument", 1)] = tensor, read
        tape.outputs = {name: read for name, (_, read) in results.items()}
        if closed:
            tape.steps.append(Escape(place=CallSite("output"), label="output", reason=_CLOSED.format(closed)))
        if randomness != outside_randomness():
            tape.escape_first("random", "the model draws from Python's or numpy's random numbers")
        if recorder.memory.trespassed:
            tape.escape_first("context", _READS_MORE, self.path)
        return [tensor for tensor, _ in results.values()]

    def outputs(self, call: Invocation, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those that depend on the input, as far as the recording can follow it."""
        recorder = Recorder(self.constants, self.scopes)
        outputs = self._run(call, [tensor.clone() for tensor in tensors], recorder)
        return [] if recorder.tape.escaped else list(filter(recorder.memory.depends_on_input, outputs))

    def taped(self, call: Invocation) -> tuple[Tape, list[Tensor]]:
        """One pass, with all that it returned."""
        recorder = Recorder(self.constants, self.scopes)
        return recorder.tape, self._run(call, [each.tensor.clone() for each in call.inputs], recorder)

    def first(self, call: Invocation) -> Tape:
        recorder = Recorder(self.constants, self.scopes)
        self._run(call, [each.tensor.clone() for each in call.inputs], recorder)
        self.consulted, self.folded = recorder.consulted, recorder.folded
        self.counters = Counters(self.module, self.path, self._used(recorder.tape))
        if script_lists_tensors(self.module):
            recorder.tape.escape_first("tolist", LEAVES_TORCH)
        if self.nesting:
            self.constants.recall_all()
        return recorder.tape

    def _used(self, tape: Tape) -> set[str]:
        """The stored tensors that the pass depends on, as far as a bound can reach."""
        return self.keys_in(pruned(tape).up_to_escape())

    def keys_in(self, tape: Tape) -> set[str]:
        return self.consulted.union(
            *(self.constants.uses_of(each) for step in tape.steps for each in step.constants)
        )

    def again(
        self, first: Tape, call: Invocation, tensors: Sequence[Tensor], embedded: Sequence[Tensor | None] = ()
    ) -> tuple[list[Tensor], dict[Slot, Tensor]]:
        """The module's outputs, and a digest of what each slot of the first tape held this time.

        Raises Unrepeatable unless it took the same steps with the same constants, up to any escape.
        """
        found = self._repeat(first, call, tensors, embedded)
        if first.escaped:
            self.counters.used = self._used(first)
        if changed := self.counters.changed():
            self.counters.blind()
            try:
                self._repeat(first.copy(), call, tensors, embedded)
                changed = [key for key in self.counters.changed() if not self.counters.is_plain(key)]
            except (InputMismatch, Unrepeatable):
                pass
        if changed:
            first.escape_first(
                "state", f"'{changed[0]}' changes with each call, so a later call may act differently"
            )
            raise Unrepeatable
        return found

    def _repeat(
        self, first: Tape, call: Invocation, tensors: Sequence[Tensor], embedded: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], dict[Slot, Tensor]]:
        recorder, outputs = Recorder(self.constants, self.scopes, iter(embedded), {}), []
        try:
            outputs = self._run(call, [tensor.clone() for tensor in tensors], recorder)
        except InputMismatch:
            # Past an escape, the model may well turn this input down.
            if not first.escaped:
                raise
        mine, theirs = (
            each.up_to_escape() if first.escaped else pruned(each) for each in (first, recorder.tape)
        )
        index, twins = mine.compared(theirs)
        if index is not None:
            cached = any(map(parametrize.is_parametrized, self.module.modules()))
            reason = _UNREPEATABLE + _CACHE_THEM * cached
            _blame(first, mine.steps[index : index + 1], theirs.steps[index : index + 1], reason)
            raise Unrepeatable
        digests = recorder.digests or {}
        return outputs, {slot: digests[twin] for slot, twin in twins.items() if twin in digests}


@contextmanager
def passes_of(
    module: nn.Module, record: RecordNested, nesting: Nesting | None = None, *, as_it_is: bool = False
) -> Iterator[Passes]:
    """In eval mode unless `as_it_is`, with no gradients, autocast or compilation. Nothing stays changed."""
    with ExitStack() as stack:
        stack.enter_context(briefly())
        stack.enter_context(torch.inference_mode(False))
        # No gradient is taped either way, but TorchScript takes the fused attention path if they are off.
        scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
        stack.enter_context(torch.set_grad_enabled(scripted))
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield Passes(module, stack.enter_context(preserved(module)), record, nesting, as_it_is)


@contextmanager
def _explained(inputs: Sequence[Input]) -> Iterator[None]:
    try:
        yield
    except (ModelError, WantsTokens):
        raise
    except Exception as error:
        shapes = " and ".join(f"{each.name} of shape {each.shape}" for each in inputs)
        lines = str(error).strip().splitlines() or [type(error).__name__]
        # TorchScript puts its own traceback before the cause.
        cause = lines[-1] if "TorchScript" in lines[0] else lines[0]
        raise InputMismatch(
            f"The model does not run on {shapes}: {cause.rstrip('.: ')}. "
            "Give the shape that it takes with --input-shape, batch axis included. If that is its shape, "
            "export the model to ONNX and check that file."
        ) from error


def _blame(first: Tape, mine: list[TapeStep], theirs: list[TapeStep], reason: str) -> None:
    """Put an escape ahead of the step at which two passes part. Either list is empty at its tape's end."""
    escapes = [step for step in theirs if isinstance(step, Escape)]
    label, reason = (escapes[0].label, escapes[0].reason) if escapes else ("state", reason)
    index = first.steps.index(mine[0]) if mine else len(first.steps)
    name = mine[0].place.name if mine and index else ""
    first.steps.insert(index, Escape(place=CallSite(joined(name, label)), label=label, reason=reason))


def _bare(tensor: Tensor) -> Tensor:
    """Under `torch.vmap`, the whole batch."""
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor
