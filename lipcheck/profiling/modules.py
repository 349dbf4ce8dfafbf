"""Runs a module's own code on the samples. Nothing is recorded, so no operator needs a rule."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from lipcheck.errors import LipcheckError, ModelError, UsageError
from lipcheck.formats.pytorch.constants import storage_of
from lipcheck.formats.pytorch.containers import contents_of
from lipcheck.formats.pytorch.implicit import LAYERS
from lipcheck.formats.pytorch.inputs import argument_names
from lipcheck.formats.pytorch.invocation import Invocation
from lipcheck.formats.pytorch.scopes import Scopes
from lipcheck.formats.pytorch.state import preserved
from lipcheck.profiling.interception import Interception, varies
from lipcheck.profiling.onednn import Kernels
from lipcheck.profiling.trace import Stacks, Trace

Lookup = tuple[str, Tensor, Tensor]
"""A layer's name, its indices and its table."""


class UnknownEnd(UsageError):
    """`--until` names neither a submodule that is called nor an output."""


class Harness:
    """A module that is set up to be differentiated, with the hooks through which a subject follows it."""

    def __init__(self, root: nn.Module) -> None:
        self.root, self.active, self.kernels = root, list[ModuleSubject](), Kernels()
        stored = reversed([*root.named_parameters(), *root.named_buffers()])
        self._keys = {_address(tensor): key for key, tensor in stored}
        self.scopes = Scopes(lambda: bool(self.active), lambda _: 0, self._leave)
        self.scopes.follow(root.named_modules(), self._label)
        for layer in (each for each in root.modules() if isinstance(each, LAYERS)):
            layer.register_forward_pre_hook(partial(self._count_solvers, 1))
            layer.register_forward_hook(partial(self._count_solvers, -1), always_call=True)

    def key_of(self, weight: Tensor) -> str | None:
        return self._keys.get(_address(weight))

    def _label(self, tensor: Tensor, key: str) -> None:
        self._keys[_address(tensor)] = key

    def _leave(self, path: str, _: int, returned: Any) -> None:
        self.active[-1].note_end(path, returned)

    def _count_solvers(self, step: int, *_: Any) -> None:
        """An implicit layer has its own gradient, and its solver's steps are no layers."""
        if self.active:
            self.active[-1].mode.solvers += step


def _address(tensor: Tensor) -> int:
    return 0 if (storage := storage_of(tensor)) is None else storage.data_ptr()


@contextmanager
def harnessed(root: nn.Module, device: str) -> Iterator[Harness]:
    """With copies of its tensors, in float32 at least and without gradients. Nothing stays changed."""
    with ExitStack() as stack:
        stack.enter_context(preserved(root))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The fused kernels have no second backward pass.
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device != "cpu":
            has_cells = any(isinstance(each, nn.RNNBase) for each in root.modules())
            stack.enter_context(torch.backends.cudnn.flags(enabled=not has_cells, allow_tf32=False))
        for tensor in (*root.parameters(), *root.buffers()):
            if tensor.requires_grad and tensor.is_leaf:
                stack.callback(tensor.requires_grad_)
                tensor.requires_grad_(False)
            dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else None
            tensor.data = tensor.data.to(device, dtype, copy=True)
        yield Harness(root)


class ModuleSubject:
    """From the call's real inputs and the embeddings of its tokens, or from the arguments of `part`."""

    def __init__(self, harness: Harness, call: Invocation, part: str | None, until: str | None) -> None:
        self.harness, self.call, self.part = harness, call, part
        self.until, self.end = until, (until or part or "").partition("#")[0]
        self.assumptions, self.notices = list(call.assumptions), list[str]()
        self.reattaches, self.is_random = True, False
        self.embeddings: Mapping[int, int] = {}
        """For each lookup that depends on tokens, by its turn, the first that gives the same rows."""
        self.lookups: list[Lookup] = []

    def run(self, samples: Stacks, trace: Trace) -> Stacks:
        stacks = [
            self._stack(each.name, each.tensor, samples) for each in self.call.inputs if each.role != "held"
        ]
        names = [each.name for each in self.call.inputs if each.role != "held"]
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
        self.mode = Interception(
            trace,
            self.harness.scopes,
            self.harness.kernels,
            self.harness.key_of,
            self._look_up,
            level=_functorch.maybe_current_level(),
            reattaches=self.reattaches,
        )
        self.lookups, self._embedded, self._ends = [], dict[int, Tensor](), list[dict[str, Tensor]]()
        with ExitStack() as stack:
            if self.part:
                part = self.harness.root.get_submodule(self.part)
                stack.enter_context(part.register_forward_pre_hook(self._cut, prepend=True, with_kwargs=True))
            if self.is_random:
                torch.manual_seed(0)
            self.harness.active.append(self)
            stack.callback(self.harness.active.pop)
            with self.mode, torch.enable_grad():
                returned = self.call.target(*args, **kwargs)
        return self._outputs(returned)

    def _look_up(self, name: str, indices: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        turn = len(self.lookups)
        self.lookups.append((name, indices, table))
        if (first := self.embeddings.get(turn)) is None:
            return rows
        if first == turn:
            vary = torch.Tensor.requires_grad_ if self.part else partial(self.mode.trace.vary, name)
            self._embedded[turn] = self.mode.on_stack(lambda stack: vary(stack.detach()), rows)
        return self._embedded[first].reshape(rows.shape).clone()

    def _cut(self, part: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Each call of the part starts anew, at what the model gives it."""
        fresh: dict[int, Tensor] = {}

        def cut(name: str, tensor: Tensor) -> Tensor:
            if varies(tensor) and id(tensor) not in fresh:
                with torch._C.DisableTorchFunction():
                    fresh[id(tensor)] = self.mode.on_stack(partial(self.mode.trace.vary, name), tensor)
            return fresh.get(id(tensor), tensor)

        named = zip(argument_names(part, len(args)), args, strict=False)
        return (
            tuple(tree_map_only(Tensor, partial(cut, name), each) for name, each in named),
            {name: tree_map_only(Tensor, partial(cut, name), each) for name, each in kwargs.items()},
        )

    def note_end(self, path: str, returned: Any) -> None:
        if path == self.end:
            self._ends.append({name: tensor.clone() for name, tensor in _real_tensors(returned).items()})

    def _outputs(self, returned: Any) -> dict[str, Tensor]:
        ends, self._ends, self._embedded = self._ends, [], {}
        calls = {f"{self.end}#{turn}": each for turn, each in enumerate(ends, 1)}
        if self.until in calls:
            return calls[self.until]
        if ends and self.until in (None, self.end):
            return {f"{call}.{name}": tensor for call, each in calls.items() for name, tensor in each.items()}
        if self.part and self.until is None:
            raise UsageError(f"The model does not call '{self.part}'. Choose a module that it calls.")
        outputs = _real_tensors(returned)
        chosen = {
            key: y for key, y in outputs.items() if self.until in (None, key, key.removeprefix("output."))
        }
        if self.until and not chosen:
            raise UnknownEnd(f"The model calls no submodule '{self.until}', and has no such output.")
        return chosen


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
