"""Records each of lipcheck's implicit layers as one step, so that its solver's loop stays off the tape."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from lipcheck.errors import ModelError
from lipcheck.formats.pytorch.implicit import LAYERS, assumption_for, op_for
from lipcheck.formats.pytorch.recorder import Recorder
from lipcheck.formats.pytorch.rehearsal import rehearse
from lipcheck.formats.pytorch.scopes import TrackedForward
from lipcheck.formats.pytorch.stored import stored_layers
from lipcheck.formats.pytorch.tape import CallSite, Escape, ImplicitCall, Slot
from lipcheck.graph import Graph, StoredLayer
from lipcheck.nn.implicit import SolvedLayer
from lipcheck.ops import Op, Opaque

RecordNested = Callable[[list[Tensor], nn.Module, Sequence[Tensor]], Graph]
"""Records a part of a layer, and adds to the list what the part may have left behind, as a hook can."""

_LEAKS = "it is a value from inside an implicit layer's solve. Use the layer's output instead"
_DIFFERENTIATED = "the model takes gradients, and lipcheck has no rule for one through an implicit layer"


def record_as_steps(root: nn.Module, record: RecordNested, prefix: str) -> None:
    """Replaces the `forward` of each implicit layer. The caller puts attributes back."""
    solved = [kind.forward for kind in LAYERS]
    for path, module in root.named_modules(prefix=prefix):
        if isinstance(module, LAYERS):
            # A layer inside the f of another was already taken, for the recording of the whole model.
            forward = inspect.unwrap(module.forward, stop=lambda each: not isinstance(each, TrackedForward))
            if isinstance(forward, _SolverStep) or getattr(forward, "__func__", None) in solved:
                vars(module)["forward"] = _SolverStep(path, module, record)


@dataclass(frozen=True)
class _SolverStep:
    """Reads the layer afresh at each call, as the model may have changed it since the last."""

    path: str
    layer: nn.Module
    record: RecordNested

    def __call__(self, x: Tensor) -> Tensor:
        recorder = Recorder.innermost()
        left: list[Tensor] = []
        with recorder.suspended():
            op = op_for(self.layer, x.clone(), partial(self.record, left), self.path)
            strays = list(map(recorder.memory.adopt, left))
            output = _solution(op, x)
            argument = recorder.memory.read(x)
            unread = stored_layers(self.layer, self.path) if isinstance(op, Opaque) else ()
        place, steps = CallSite(self.path or op.label), recorder.tape.steps

        def add(op: Op, result: Slot, unread: Sequence[StoredLayer] = ()) -> None:
            assumption = assumption_for(self.layer, x.dtype, self.path)
            step = partial(ImplicitCall, place=place, arguments=(argument,), results=(result,))
            steps.append(step(op=op, assumption=assumption, unread=unread))

        fault, inside = rehearse(self.layer, x, recorder)
        if recorder.above_autograd and torch.is_grad_enabled():
            fault = _DIFFERENTIATED
        for slot in strays + inside + _figures(self.layer, output, recorder):
            add(Opaque(op.label, "unsupported", _LEAKS, slot.shape), slot)
        if fault:
            steps.append(Escape(place=place, arguments=(argument,), label=op.label, reason=fault))
            return output
        with recorder.suspended():
            add(op, recorder.memory.adopt(output), unread)
        return output


def _figures(layer: nn.Module, output: Tensor, recorder: Recorder) -> list[Slot]:
    """Sets stand-ins for a solve's figures, which depend on the input, so that any use of them is seen."""
    if not isinstance(layer, SolvedLayer):
        return []
    with recorder.suspended():
        figures = {
            "iterations": output.new_ones((), dtype=torch.long),
            "residual": output.new_zeros(()),
            "converged": output.new_ones(math.prod(output.shape[:-1]), dtype=torch.bool),
        }
        vars(layer).update(figures)
        return list(map(recorder.memory.adopt, figures.values()))


def _solution(op: Op, x: Tensor) -> Tensor:
    """A sample that holds NaN gives NaN, and leaves the others as they are."""
    try:
        z = op.run(x.nan_to_num()).to(x, copy=True)
    except ModelError:
        # The layer's rule will say that it is not well-posed, and the later layers are still worth listing.
        z = x.new_zeros(op.shape_for(tuple(x.shape)))
    if x.dim() > 1 and z.shape[:1] == x.shape[:1]:
        z[x.isnan().flatten(1).any(1)] = math.nan
    return z
