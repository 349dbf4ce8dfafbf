"""Fills in the result of `implicit`."""

from collections.abc import Iterator, Mapping

from torch import nn

from lipcheck.errors import RewriteError
from lipcheck.formats.implicit.module import ImplicitModel
from lipcheck.formats.model import Model
from lipcheck.results.conversion import Candidate, Conversion, NewLayer
from lipcheck.rewrite.implicit.candidates import Replacement
from lipcheck.rewrite.implicit.distil import proved_gain


def listing_of(model: Model, found: Mapping[str, Replacement | str]) -> Conversion:
    candidates = tuple(_candidate(name, each) for name, each in found.items())
    return Conversion(model=model.source, candidates=candidates, notices=model.notices)


def _candidate(name: str, found: Replacement | str) -> Candidate:
    if isinstance(found, str):
        return Candidate(name=name, obstacle=found)
    outputs, inputs = found.op.weight.shape
    return Candidate(name=name, in_features=inputs, out_features=outputs, activation=found.op.activation.name)


def new_layer(replacement: Replacement, limit: float | None) -> NewLayer:
    op = replacement.op
    upper = proved_gain(op)
    if limit is not None and not upper <= limit:
        raise RewriteError(f"'{replacement.name}' cannot be held at {limit:g} in its dtype. Raise --limit.")
    return NewLayer(
        name=replacement.name,
        replaces=tuple(replacement.layers),
        in_features=op.weight.shape[1],
        out_features=op.weight.shape[0],
        activation=op.activation.name,
        upper=upper,
    )


def notices_on(
    module: nn.Module, unfitted: bool, iterations: int | None, counts: Mapping[str, int] | None
) -> Iterator[str]:
    if unfitted:
        yield (
            "With W = 0 the new layers give the original's outputs, so the data was only compared on. "
            "--collapse, or a --limit below a layer's bound, gives the fit something to do."
        )
    if iterations and counts is None:
        yield "--iterations applies to an .onnx output only. This model solves to a tolerance."
    if counts is None and isinstance(module, ImplicitModel):
        yield "The result holds a graph, in which the implicit layers train and the other weights are fixed."
