"""A loaded model, and what the user asked of the loader."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from lipcheck.errors import RewriteError
from lipcheck.graph import Box, Graph, Shape, StoredLayer, Value
from lipcheck.report import Source

READING = ("weights", "table", "side", "padding", "units")
"""The fields of a request that settle what a file leaves open. Each is None unless the user gave it."""


@dataclass(frozen=True, eq=False)
class Request:
    input_shapes: tuple[tuple[str | None, Shape], ...] = ()
    """With the batch axis, each under its input's name; unnamed ones go to the inputs in order."""
    arch: str | None = None
    trust: bool = False
    example_inputs: tuple[Any, ...] | None = None
    """The arguments of one call of a live module, nested as it takes them."""
    module: str | None = None
    """Read this submodule alone, at the shape that it gets."""
    input_range: Box | None = None
    """Where the bound is to apply, and so where the reading is compared with the original."""
    fix: tuple[tuple[str, Tensor], ...] = ()
    """Inputs that are held, by name, at float64 values that broadcast to them."""
    weights: str | None = None
    """The place or the prefix of the state dict to read, in a file with several."""
    table: tuple[str, ...] | None = None
    """Globs for the stored tensors that are only looked up or added."""
    side: str | None = None
    """`Wx` or `xW`."""
    padding: str | None = None
    """The `padding_mode` of every stored kernel."""
    units: str | None = None
    """Of an .nnet file: `raw`, or `normalized` for the layers behind its header."""
    home: Path | None = None
    """The folder that a file was first read in, so that a draft of it is read with the same config.json."""
    code_only: bool = False
    """Whether a module is only to be run, so that it needs no graph."""


Change = float | Tensor
"""A factor for a stored tensor, or its new value, in the shape that `Model.stored` gives and in any dtype."""

Writer = Callable[[Mapping[str, Change], Path], None]
"""Writes the model to a path, in its own format, with each named stored tensor changed.

Files that belong with it (external data, shards) go beside that path, under names that stay valid when
the folder's contents are moved. It raises RewriteError where the file cannot take the edit.
"""


def not_stored(name: str) -> NoReturn:
    raise RewriteError(
        f"'{name}' is a constant of the model's code, not one of its stored tensors, so it cannot "
        "be changed. Make it a parameter or a buffer, or export the model to ONNX."
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """A model read from a file or recorded from a module."""

    source: Source
    graph: Graph | None
    """None where the file holds only weights, or the input shape is unknown."""
    layers: tuple[StoredLayer, ...] = ()
    """The layers in stored order, where there is no graph."""
    assumptions: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    """The submodules that run, or whose weights are in use. Reading one that is never called is an error."""
    ties: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each name of a submodule or a stored tensor that has several, all of them."""
    request: Request = field(default_factory=Request)
    make_module: Callable[[], nn.Module] = field(repr=False)
    write: Writer | None = field(default=None, repr=False)
    stored: Callable[[str], Tensor] = field(default=not_stored, repr=False)
    """The tensor that a `Const.source` names, as eval mode uses it. Do not write into it."""
    twins: Callable[[], list[str]] = field(default=list, repr=False)
    """The files in a folder that hold its weights once more, and that the last `write` changed alike."""
    declared: tuple[str, ...] = field(default=(), repr=False)
    """The names of an ONNX file's inputs."""
    tokens: Mapping[str, Shape] = field(default_factory=dict, repr=False)
    """Those that are looked up. The graph starts at their embeddings."""
    embed: Callable[[Mapping[str, Tensor]], Mapping[Value, Tensor]] = field(default=lambda _: {}, repr=False)
    """Those inputs of the graph, from a stack of samples for each of `tokens`."""
    fed: Mapping[str, Value] = field(default_factory=dict, repr=False)
    """The graph's inputs, under the names of the ONNX tensors that hold them."""

    def to_module(self) -> nn.Module:
        """A runnable module in eval mode. Raises ModelError for a file that holds only weights."""
        return self.make_module()
