"""Makes a Model of a .nnet, .mat or .npz file."""

from dataclasses import replace
from pathlib import Path

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.checkpoint.factories import is_chain
from lipcheck.formats.checkpoint.layers import weights_of
from lipcheck.formats.checkpoint.read import from_code
from lipcheck.formats.checkpoint.weights_only import from_weights
from lipcheck.formats.detect import Format
from lipcheck.formats.matrices.matlab import MatFile
from lipcheck.formats.matrices.nnet import NNet
from lipcheck.formats.matrices.npz import Npz
from lipcheck.formats.model import Model, Request
from lipcheck.ops import activations
from lipcheck.report import Source

_NO_ACTIVATION = "The file names no activation. Give it for a proof, as in --arch chain:relu."


def read_matrices(path: Path, kind: Format, request: Request) -> Model:
    store = NNet(path, request.units) if kind == "nnet" else Npz(path) if kind == "npz" else MatFile(path)
    source = Source(path=str(path), sha256=store.sha256(), format=kind)
    if request.arch and not is_chain(request.arch):
        return from_code(store, path, request, source)
    # The .nnet format fixes the side.
    reading = replace(request, side="Wx", table=None) if kind == "nnet" else request
    weights = weights_of(store.groups, reading, any_name=True)
    if all(layer.op == "unknown" for layer in weights.layers.values()):
        raise ModelError(f"{path} holds no matrix of weights. Check that it is the model, and not its data.")
    if isinstance(store, NNet):
        if request.input_range and not request.units:
            store.require_raw(request.input_range)
        steps = [*[activations.RELU] * (len(weights.layers) - 1), None]
        return from_weights(store, weights, request, source, ordered=True, steps=steps, around=store.around)
    named = store.steps(len(weights.orientations)) if isinstance(store, MatFile) else None
    if named is not None and request.arch:
        raise UsageError(f"{path} names its own activations, so --arch does not apply. Leave it out.")
    model = from_weights(store, weights, request, source, ordered=kind == "npz", steps=named)
    return model if model.graph else replace(model, notices=(*model.notices, _NO_ACTIVATION))
