"""`--arch chain`: the stored layers in order, with 1-Lipschitz steps of unknown kind between them."""

from collections.abc import Collection

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.checkpoint.layers import StoredWeights
from lipcheck.formats.checkpoint.naming import MATRIX, bias_of, is_bias, leaf_of, sibling
from lipcheck.formats.checkpoint.store import some
from lipcheck.formats.model import Request
from lipcheck.graph import Const, Graph, Shape, StoredLayer
from lipcheck.ops import BatchNorm, Builder, Dense, Op, Operand
from lipcheck.ops.assumed import SizeFree, UnknownStep
from lipcheck.ops.undecided import Padded

_CHAIN = (
    "By --arch chain, the user's word: the stored layers run once each, in order, with no skips or branches, "
    "and every step between them is 1-Lipschitz in the norm measured."
)
_ADVICE = "Name the model's code with --arch."


def chain_graph(weights: StoredWeights, request: Request) -> Graph:
    norms = {key: _batch_norm_keys(key, weights) for key in weights.tensors if _is_variance(key, weights)}
    parts = [name for key, names in norms.items() for name in (*names, sibling(key, "num_batches_tracked"))]
    require_one_chain(weights, request, besides={*parts, *filter(is_bias, weights.tensors)})
    builder = Builder()
    builder.assume(_CHAIN)
    x: Operand | None = None
    if request.input_shapes:
        x = builder.input(request.input_shapes[0][0] or "input", request.input_shapes[0][1])
    for place, (name, op, shape) in enumerate(_links(weights, builder)):
        x = x or builder.input("input", shape)
        if place or x.shape != shape or isinstance(op, BatchNorm):  # Only the size of its slope is bounded.
            builder.begin(f"before {name}")
            x = builder.apply(UnknownStep(shape), x)
        builder.begin(name)
        x = builder.apply(op, x)
    if x is None or x in builder.inputs:
        raise ModelError(f"The file has no dense or convolution layer to chain. {_ADVICE}")
    return builder.finish([x])


def require_one_chain(weights: StoredWeights, request: Request, besides: Collection[str | None] = ()) -> None:
    """Every stored tensor must be the weight or the bias of a plain layer, or be among `besides`."""
    if len(weights.state_dicts) > 1:
        raise ModelError(
            f"The state dicts {', '.join(weights.state_dicts)} are not one chain. Choose one with --weights."
        )
    if len(request.input_shapes) > 1:
        raise UsageError("A chain has one input. Give one --input-shape, or none.")
    plain = [
        key
        for key, layer in weights.layers.items()
        if layer.op != "unknown"
        and (key not in weights.undecided or MATRIX.fullmatch(leaf_of(key)))
        and not leaf_of(key).startswith(("weight_ih", "weight_hh", "in_proj", "q_proj"))
    ]
    counted = {*plain, *(bias_of(key, weights.tensors) for key in plain), *besides, *weights.declared}
    if others := [key for key in weights.tensors if key not in counted]:
        raise ModelError(
            f"A chain cannot count {some(others)}: the file does not tell its part in the model (such as "
            f"LayerNorm, PReLU, a scale, attention or a recurrent cell). If it multiplies nothing, name it "
            "with --table. For a state dict, name the model's code with --arch."
        )
    for layer in weights.layers.values():
        if layer.obstacle:
            raise ModelError(f"A chain cannot count '{layer.name}': {layer.obstacle}")


def chain_notices(weights: StoredWeights) -> tuple[str, ...]:
    """Signs that the model is not the chain that the user says it is."""
    layers = [layer for layer in weights.layers.values() if layer.kind == "linear"]
    for before, layer in zip([None, *layers], layers, strict=False):
        widens = before and before.op == layer.op == "linear" and before.shape[0] != layer.shape[1]
        if widens or {"downsample", "shortcut", "skip"} & set(layer.name.split(".")):
            return (f"'{layer.name}' does not seem to follow the layer before it. If so, the bound is void.",)
    return ()


def _links(weights: StoredWeights, builder: Builder) -> list[tuple[str, Op, Shape]]:
    """Each stored operator, with its name and the shape of its input."""
    links: list[tuple[str, Op, Shape]] = []
    for key in weights.tensors:
        layer = weights.layers.get(key)
        if layer and layer.kind == "embedding":
            builder.unplaced.append(layer)
            builder.assume(f"Tokens are integers, so the chain starts after the table '{layer.name}'.")
        elif layer:
            links.append((layer.name, *_layer(layer, key, weights)))
        elif _is_variance(key, weights):
            links.append((key.rpartition(".")[0] or "norm", *_batch_norm(key, weights)))
            builder.assume("Each BatchNorm uses its stored statistics, as in eval mode, with any eps.")
    return links


def _is_variance(key: str, weights: StoredWeights) -> bool:
    return leaf_of(key) == "running_var" and sibling(key, "running_mean") in weights.tensors


def _batch_norm_keys(key: str, weights: StoredWeights) -> list[str | None]:
    """Those of its scale, shift, mean and variance."""
    choices = (("weight", "gamma", "scale"), ("bias", "beta"), ("running_mean",), ("running_var",))
    return [
        next((name for leaf in leaves if (name := sibling(key, leaf)) in weights.tensors), None)
        for leaves in choices
    ]


def const_of(key: str | None, weights: StoredWeights) -> Const | None:
    tensor = weights.tensors.get(key or "")
    if tensor and not tensor.read:
        raise ModelError(
            f"'{key}' is computed by a parametrization that the file does not describe. {_ADVICE}"
        )
    return Const(tensor.read(), key) if tensor and tensor.read else None


def _layer(layer: StoredLayer, key: str, weights: StoredWeights) -> tuple[Op, Shape]:
    outputs, inputs = layer.shape[1::-1] if "transpose" in layer.op else layer.shape[:2]
    weight, bias = Const(layer.read(), layer.sources[0]), const_of(bias_of(key, weights.tensors), weights)
    fits = bias is None or bias.shape == (outputs,)
    # x W swaps the l1 and l-infinity norms of W x, and SizeFree covers both.
    oriented = key in weights.orientations and weights.orientations[key].known
    if oriented and fits and not layer.error:
        return Dense(weight, bias), (1, inputs)
    if layer.geometry:
        return Padded((1, outputs), weight, bias, layer.op, layer.error, layer.geometry), (1, inputs)
    return SizeFree((1, outputs), weight, bias, layer.op, layer.error), (1, inputs)


def _batch_norm(key: str, weights: StoredWeights) -> tuple[Op, Shape]:
    parts = [const_of(name, weights) for name in _batch_norm_keys(key, weights)]
    gamma, beta, mean, variance = parts
    assert mean and variance
    if {part.shape for part in parts if part} != {(variance.tensor.numel(),)}:
        raise ModelError(f"The tensors beside '{key}' do not make a BatchNorm. {_ADVICE}")
    if not variance.tensor.min() > 0:
        raise ModelError(f"'{key}' holds a 0, so the slope depends on an eps that is not stored. {_ADVICE}")
    # The file does not hold eps, and the slope is largest without one.
    return BatchNorm(gamma, beta, mean, variance, 0.0), (1, *variance.shape)
