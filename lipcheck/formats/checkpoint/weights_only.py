"""Makes a Model of weights that come without code: as a list of layers, or as a chain of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from torch import nn

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.checkpoint.chain import chain_graph, chain_notices
from lipcheck.formats.checkpoint.dense_network import (
    AfterLayer,
    DenseLayer,
    input_of,
    links_of,
    step_named_by,
    through,
)
from lipcheck.formats.checkpoint.layers import StoredWeights
from lipcheck.formats.checkpoint.layouts import Effective
from lipcheck.formats.checkpoint.naming import each_family
from lipcheck.formats.checkpoint.padding import padding_assumption
from lipcheck.formats.checkpoint.scaling import edits_for, stored_among
from lipcheck.formats.checkpoint.store import Store, some
from lipcheck.formats.model import Model, Request
from lipcheck.formats.runnable import GraphModule
from lipcheck.graph import Graph
from lipcheck.ops import Builder, Operand
from lipcheck.ops.shifted import refuse_to_run
from lipcheck.ops.undecided import WHICH_SIDE
from lipcheck.report import Source

Around = Callable[[Builder, Operand, Callable[[Operand], Operand]], Operand]
"""Adds what a file does before and after its layers, given the input and a function that adds those."""


def from_weights(
    store: Store,
    weights: StoredWeights,
    request: Request,
    source: Source,
    *,
    ordered: bool,
    steps: Sequence[AfterLayer] | None = None,
    around: Around = lambda _builder, x, layers: layers(x),
) -> Model:
    """`ordered` says that the file keeps its layers' order, and `steps` what it says follows each."""
    if not weights.state_dicts or all(layer.op == "unknown" for layer in weights.layers.values()):
        raise no_layers(source.path)
    if request.module or request.fix or request.example_inputs is not None:
        raise UsageError(
            f"{source.path} holds only layers, so it has no module to choose and no input to hold or show. "
            "Leave that option out, or for a state dict, name the model's code with --arch."
        )

    def make_module() -> NoReturn:
        raise ModelError(
            f"{source.path} holds only weights, so it cannot run. Name the model's code with --arch, or for "
            "dense layers their activation, as in --arch chain:relu."
        )

    model = Model(
        source=source,
        graph=None,
        assumptions=(*eval_mode_only(weights.tensors), *_assumptions(weights, request)),
        notices=_notices(weights, request),
        request=request,
        make_module=make_module,
        write=lambda changes, destination: store.write(edits_for(changes, weights.tensors), destination),
        stored=partial(stored_among, weights.tensors),
    )
    if request.arch == "chain":
        graph = chain_graph(weights, request)
        return replace(model, graph=graph, notices=(*model.notices, *chain_notices(weights)))
    if request.arch or steps is not None:
        graph, links = _dense_graph(weights, request, ordered, steps, around)
        side = f"The bound is a product of norms, and the network cannot run. {WHICH_SIDE}"
        notices = model.notices + (side,) * any(link.either_side for link in links)
        return replace(model, graph=graph, notices=notices, make_module=partial(_module, graph, links))
    unused = "The file holds only weights, so the input shape counts only together with --arch."
    return replace(
        model,
        layers=tuple(weights.layers.values()),
        notices=model.notices + (unused,) * bool(request.input_shapes),
    )


def _dense_graph(
    weights: StoredWeights,
    request: Request,
    ordered: bool,
    steps: Sequence[AfterLayer] | None,
    around: Around,
) -> tuple[Graph, list[DenseLayer]]:
    builder = Builder()
    links = links_of(weights, request, ordered=ordered)
    if steps is None:
        builder.assume(
            f"By --arch {request.arch}, the user's word: the stored layers run once each, in order, with "
            "that activation between each two and nothing else."
        )
        steps = [step_named_by(str(request.arch))] * (len(links) - 1) + [None]
    layers = partial(through, builder, links=links, steps=steps)
    return builder.finish([around(builder, input_of(builder, links, request), layers)]), links


def _module(graph: Graph, links: Sequence[DenseLayer]) -> nn.Module:
    if any(link.either_side for link in links):
        raise ModelError(WHICH_SIDE)
    return GraphModule(graph) if all(link.bias for link in links) else refuse_to_run()


def no_layers(path: Path | str | None) -> ModelError:
    return ModelError(
        f"{path} holds no named dense or convolution weights. Save model.state_dict(), and if its tensors "
        "have names of your own, name the model's code with --arch."
    )


def eval_mode_only(tensors: Mapping[str, Effective]) -> tuple[str, ...]:
    if not any(tensor.is_normalized for tensor in tensors.values()):
        return ()
    return (
        "Layers under spectral_norm are taken in eval mode, with their stored u and v. A forward pass in "
        "training mode normalises them afresh.",
    )


def _assumptions(weights: StoredWeights, request: Request) -> tuple[str, ...]:
    layers = weights.layers.items()
    tables = [each.name for key, each in layers if each.kind == "embedding" and key not in weights.declared]
    declared = [key for key in weights.tensors if key in weights.declared]
    assumptions = {
        padding_assumption(request.padding, listed=not request.arch): any(
            each.op.startswith("conv") for _, each in layers
        ),
        f"By --table, the user's word, these multiply nothing: {each_family(declared)}.": declared,
        "These are named as tables, and the config or the other layers' shapes agree, so they are kept out "
        f"of the product: {each_family(tables)}.": tables,
        "These are named as masks, gains or tables to add, and their axes or entries agree, so they are no "
        f"layers: {each_family(weights.unlisted)}.": weights.unlisted,
    }
    return tuple(assumption for assumption, applies in assumptions.items() if applies)


def _notices(weights: StoredWeights, request: Request) -> tuple[str, ...]:
    padded = not request.padding and any(layer.geometry for layer in weights.layers.values())
    undecided = [weights.layers[key].name for key in weights.undecided]
    notices = {
        f"The file holds several state dicts ({', '.join(weights.state_dicts[:6])}), and all of them count. "
        "Choose one with --weights.": weights.state_dicts[1:],
        f"These may be tables, and count as dense layers: {some(undecided)}. If they multiply nothing, "
        "name them with --table.": undecided,
        "The file does not tell how its kernels pad, so a limit has to hold under the worst mode, which is 3 "
        "times the zero-padded bound for a 3x3 kernel. For torch's default, give --padding zeros.": padded,
    }
    return tuple(notice for notice, applies in notices.items() if applies)
