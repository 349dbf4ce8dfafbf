"""Writes a model with implicit layers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from lipcheck.formats import load_model
from lipcheck.formats.implicit.module import ImplicitModel
from lipcheck.formats.implicit.state import skeleton_of
from lipcheck.formats.implicit.stored import save_whole
from lipcheck.formats.implicit.unroll import write_unrolled
from lipcheck.formats.model import Model, Request
from lipcheck.rewrite.implicit.swap import is_onnx


def stored(
    module: nn.Module, draft: Path | None, iterations: int | None, request: Request
) -> tuple[Model, Mapping[str, int] | None]:
    """The model as it is read back, without trust, and for ONNX the iterations of each layer."""
    counts = None
    if draft and is_onnx(draft):
        skeleton = skeleton_of(module.state_dict(), "The model")
        counts, request = write_unrolled(skeleton, iterations, draft), Request(skeleton.input_shapes)
    elif draft:
        save_whole(module.state_dict() if isinstance(module, ImplicitModel) else module, draft)
    return load_model(draft or module, request), counts
