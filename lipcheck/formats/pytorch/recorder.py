"""Watches one forward pass, operator by operator, and writes its tape.

The pass runs below autograd, where operators arrive as they were called: `linear`, `lstm`. One that has no
converter is opened up into the operators by which torch defines it. Only a pass that takes gradients itself
runs above autograd, which opens up every operator, and whose backward operators are recorded like any other.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lipcheck.formats.pytorch.constants import HELD, Constants
from lipcheck.formats.pytorch.converters import converter_for
from lipcheck.formats.pytorch.dispatch import EagerDispatchMode
from lipcheck.formats.pytorch.exits import LEAVES_TORCH, Exits, unwatched
from lipcheck.formats.pytorch.folded import FoldedCall, folded_call
from lipcheck.formats.pytorch.memory import Memory
from lipcheck.formats.pytorch.results import EXOTIC, SHAPED_BY_DATA, escape_reason, result_slot
from lipcheck.formats.pytorch.schemas import COMPOSITE, Schema, schema_of
from lipcheck.formats.pytorch.scopes import Scopes
from lipcheck.formats.pytorch.sizes import require_modest_result
from lipcheck.formats.pytorch.tape import (
    Call,
    Escape,
    Lookup,
    Operator,
    Slot,
    Tape,
    leaves,
    mapped,
    tensors_in,
)
from lipcheck.formats.verify import digest
from lipcheck.graph import Const
from lipcheck.ops.matrices import is_matrix

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_READS_ONLY_SHAPES = _UNINITIALISED | {
    "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "is_same_size", "is_pinned",
    "_assert_tensor_metadata", "_assert_async", "_has_compatible_shallow_copy_type", "result_type",
}  # fmt: skip
_OVERWRITES = {"copy", "fill", "zero"}
_READS_ENTRIES = {"index", "index_select", "gather", "cat"}


class WantsTokens(Exception):
    """An input that was given real numbers went into an embedding."""

    def __init__(self, place: int) -> None:
        self.place = place


class Recorder(EagerDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        constants: Constants,
        scopes: Scopes,
        embedded: Iterator[Tensor | None] | None = None,
        digests: dict[Slot, Tensor] | None = None,
    ) -> None:
        """`embedded` gives tensors to stand in for the embeddings of tokens, for as long as it lasts.

        `digests` is filled with one for each real result.
        """
        super().__init__()
        self.tape, self.constants, self.scopes = Tape(), constants, scopes
        self.embedded, self.digests = embedded or iter(()), digests
        self.memory = Memory(constants, self.tape.steps, scopes.place)
        self.exits, self.above_autograd = Exits(self.escape, self.memory.depends_on_input), False
        self.consulted: set[str] = set()
        """The stored tensors whose values reached Python."""
        self.folded: list[FoldedCall] = []
        """The calls of layers on constants, as a held input is one."""

    @staticmethod
    def innermost() -> Recorder:
        """The one that is watching now. The parts of an implicit layer have one of their own."""
        return [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder)][-1]

    @property
    def is_watching(self) -> bool:
        """Not while it is suspended, or on another thread."""
        return self in _get_current_dispatch_mode_stack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            nullcontext() if self.above_autograd else torch._C._AutoDispatchBelowAutograd(),
            self.exits,
            self,
        ):
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For work that needs autograd, or a recorder of its own."""
        with (
            torch.overrides._pop_mode_temporarily(),
            torch.utils._python_dispatch._pop_mode_temporarily(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield

    def escape(self, label: str, reason: str, tensors: Sequence[Tensor]) -> None:
        """Note that the tensors were read unseen. That only matters if one of them depends on the input."""
        with unwatched():
            slots = [self.memory.read(tensor) for tensor in tensors if self.memory.depends_on_input(tensor)]
            self.consulted.update(*(self.constants.origin(tensor).uses for tensor in tensors))
        if slots:
            self.tape.steps.append(
                Escape(place=self.scopes.place(label), arguments=slots, label=label, reason=reason)
            )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, Operator):
            self.escape(func.name(), "it runs code that the recording cannot see", tensors_in([args, kwargs]))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            schema = schema_of(func)
            arguments = schema.bind(args, kwargs)
            tensors = tensors_in(arguments)
            varies = any(map(self.memory.depends_on_input, tensors))
            if varies and schema.name in ("_linalg_check_errors", "_assert_async"):
                self.exits.can_raise(schema.name, tensors)
            if varies and schema.name == "_linalg_check_errors":  # As for a covariance that varies.
                return None
            if schema.is_composite and self._opens(schema, arguments, varies):
                with self, self.scopes.inside(schema.name):
                    return func._op_dk(COMPOSITE, *args, **kwargs)
            if torch.Tag.inplace_view in schema.tags or (varies and self._is_read_later(schema, arguments)):
                return self._view(func, schema, arguments)
            if schema.is_random(arguments) or (varies and schema.name not in _READS_ONLY_SHAPES):
                return self._record(func, schema, arguments)
            return self._fold(func, schema, arguments)

    def _opens(self, schema: Schema, arguments: dict[str, Any], varies: bool) -> bool:
        if not varies:
            return schema.is_random(arguments)
        # Torch may read a tensor of sizes straight from its memory.
        sizes = [tensor for tensor in tensors_in(arguments)[1:] if not tensor.is_floating_point()]
        if schema.name.startswith(("tensor_split", "_pad_packed")):
            self.escape(schema.name, SHAPED_BY_DATA, sizes)
        whole = schema.name in _READS_ONLY_SHAPES or schema.is_random(arguments)
        return not whole and converter_for(schema, arguments) is None

    def _is_read_later(self, schema: Schema, arguments: dict[str, Any]) -> bool:
        """A view needs no step of its own: its layout tells which entries it holds, once it is read."""
        return schema.is_view and (
            converter_for(schema, arguments) is None or self.memory.is_patched(tensors_in(arguments)[0])
        )

    def _view(self, operator: Operator, schema: Schema, arguments: dict[str, Any]) -> Any:
        output = self._run(operator, schema, arguments)
        if (
            schema.is_view
            and not schema.written
            and not all(map(self.memory.depends_on_input, tensors_in(output)))
        ):
            self.escape(schema.name, EXOTIC, tensors_in(arguments))
        return output

    def _run(self, operator: Operator, schema: Schema, arguments: dict[str, Any]) -> Any:
        # Neither the user's generators nor running statistics may move on.
        quiet = {"generator": None} if "generator" in arguments else {}
        if "running_mean" in arguments and (arguments.get("training") or arguments.get("use_input_stats")):
            quiet = {} if schema.written else {"running_mean": None, "running_var": None}
        args, kwargs = schema.split(arguments | quiet)
        return operator(*args, **kwargs)

    def _fold(self, operator: Operator, schema: Schema, arguments: dict[str, Any]) -> Any:
        tensors, written = tensors_in(arguments), _written(schema, arguments)
        for tensor in written:
            self.constants.protect(tensor)
        output = self._run(operator, schema, arguments)
        results = tensors_in(output)
        if schema.name in _UNINITIALISED:
            output.untyped_storage().fill_(0)
        elif not results and schema.name not in _READS_ONLY_SHAPES:
            self.escape(schema.name, LEAVES_TORCH, tensors)
        if folded := folded_call(schema, arguments, self.constants, self.scopes):
            self.folded.append(folded)
        self.constants.computed(schema.name, tensors, results)
        for tensor in written:
            self.constants.edited(schema.name, tensors, tensor)
        return output

    def _record(self, operator: Operator, schema: Schema, arguments: dict[str, Any]) -> Any:
        described = self._describe(schema, arguments)
        operands = [leaf for leaf in leaves(described) if isinstance(leaf, Slot)]
        sources = [leaf.source for leaf in leaves(described) if isinstance(leaf, Const) and leaf.source]
        if _can_raise(schema, arguments, operands):
            self.exits.can_raise(schema.name, tensors_in(arguments))
        place = self.scopes.place(schema.name, sources)
        if "embedding" in schema.name and _looks_up_tokens(schema, described, self.tape):
            output = self._run(operator, schema, arguments)
            if (stand_in := next(self.embedded, None)) is not None:
                output = stand_in.to(output, copy=True)
            slot, read = self.memory.adopt(output), (described["weight"], described["indices"])
            self.tape.steps.append(Lookup(place=place, arguments=read, results=(slot,)))
            return output
        require_modest_result(place.name, operator, schema, arguments)
        written = _written(schema, arguments)
        for tensor in written:
            if not self.memory.depends_on_input(tensor):
                self.constants.protect(tensor)
                self.memory.prepare_write(tensor)
        output = self._run(operator, schema, arguments)
        results = tensors_in(output)
        results += [tensor for tensor in written if not any(tensor is result for result in results)]
        if reason := escape_reason(schema, described, output, results):
            self.tape.steps.append(Escape(place=place, arguments=operands, label=schema.name, reason=reason))
            return output
        slots = tuple(result_slot(schema, operands, result) for result in results)
        weights = list(filter(self._is_stored_matrix, leaves(described)))
        is_packed = any(isinstance(leaf, torch.ScriptObject) for leaf in leaves(described))
        entrywise = torch.Tag.pointwise in schema.tags or schema.name in _READS_ENTRIES
        entrywise |= "embedding" in schema.name and described.get("per_sample_weights") is None
        matrices = filter(is_matrix, weights if entrywise else ())
        names = (each.source or min(self.constants.uses_of(each) - {HELD}) for each in matrices)
        self.tape.steps.append(
            Call(
                place=place,
                operator=operator,
                arguments=described,
                results=slots,
                random=schema.is_random(arguments),
                has_weights=not entrywise and (is_packed or bool(weights)),
                keys=tuple(
                    sorted({key for each in weights for key in self.constants.uses_of(each)} - {HELD})
                ),
                matrix=next(names, ""),
            )
        )
        for result, slot in zip(results, slots, strict=True):
            edited = any(result is tensor for tensor in written)
            (self.memory.write if edited else self.memory.bind)(result, slot)
            if self.digests is not None and result.is_floating_point():
                self.digests[slot] = digest(result)
        return output

    def _is_stored_matrix(self, leaf: Any) -> bool:
        return (
            isinstance(leaf, Const)
            and len(leaf.shape) > 1
            and leaf.tensor.dtype not in (torch.bool, torch.long)
            and bool(self.constants.uses_of(leaf) - {HELD})
        )

    def _describe(self, schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as a tape holds them. What is only overwritten is not read."""
        unread = schema.outs | ({"self"} if schema.name in _OVERWRITES else set())

        def described(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return _blank(leaf) if name in unread else self.memory.read(leaf)

        return {name: mapped(partial(described, name), value) for name, value in arguments.items()}


def _blank(tensor: Tensor) -> Const:
    return Const(torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))


def _can_raise(schema: Schema, arguments: dict[str, Any], operands: Sequence[Slot]) -> bool:
    """Whether real inputs may make it fail: it has no rule, or takes integers, as an index or a divisor."""
    dtypes = {slot.dtype for slot in operands if not slot.tokens}
    has_integers = any(not (d.is_floating_point or d.is_complex or d == torch.bool) for d in dtypes)
    return has_integers or (bool(dtypes) and converter_for(schema, arguments) is None)


def _written(schema: Schema, arguments: dict[str, Any]) -> list[Tensor]:
    return tensors_in([arguments[name] for name in schema.written])


def _looks_up_tokens(schema: Schema, arguments: dict[str, Any], tape: Tape) -> bool:
    """A bag of embeddings, or a table with a `max_norm`, also wants tokens, but is no plain lookup."""
    indices, table = arguments.get("indices"), next(iter(arguments.values()))
    if not isinstance(indices, Slot) or not isinstance(table, Const):
        return False
    # Real indices are an error, so whatever input they come from was meant to be whole.
    place = tape.input_behind(indices) if indices.dtype.is_floating_point else indices.copy_of
    if not indices.tokens and place is not None:
        raise WantsTokens(place)
    return indices.tokens and schema.name == "embedding"
