"""From an ONNX file to a Model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from lipcheck.errors import ModelError, UsageError
from lipcheck.files import sha256_of
from lipcheck.formats.free_inputs import free_notice, require_masks_in_range
from lipcheck.formats.model import Model, Request
from lipcheck.formats.onnx import parts
from lipcheck.formats.onnx.batch import mixing_nodes
from lipcheck.formats.onnx.crosscheck import crosscheck
from lipcheck.formats.onnx.document import Document, parse_model, prepare, reporting_damage
from lipcheck.formats.onnx.guesses import nodes_of_unknown_shape
from lipcheck.formats.onnx.inputs import Interface, interface_of
from lipcheck.formats.onnx.sampling import sampling_notices
from lipcheck.formats.onnx.size_uses import size_uses
from lipcheck.formats.onnx.storage import read_bytes
from lipcheck.formats.onnx.translate import Translation, UnknownShape
from lipcheck.formats.onnx.writer import write_changed
from lipcheck.formats.runnable import GraphModule
from lipcheck.formats.size_uses import SizeUse
from lipcheck.report import Source


def read_onnx(path: Path, request: Request) -> Model:
    with reporting_damage(str(path)):
        document = prepare(parse_model(read_bytes(path), str(path)), path)
        model = _model(document, request, Source(path=str(path), sha256=sha256_of(path), format="onnx"))
    return replace(model, write=partial(write_changed, path.absolute()), stored=document.read_stored)


def read_onnx_bytes(data: bytes, request: Request, source: Source) -> Model:
    """A model that is kept inside another file. It can have no external data, and is not written back."""
    name = source.path or "The model"
    with reporting_damage(name):
        return _model(prepare(parse_model(data, name), None), request, source)


def uses_of_sizes(path: Path, requests: Sequence[Request]) -> list[SizeUse]:
    with reporting_damage(str(path)):
        return list(size_uses(prepare(parse_model(read_bytes(path), str(path)), path), requests))


def _model(document: Document, request: Request, source: Source) -> Model:
    interface = interface_of(document, request)
    declared = tuple(each.name for each in interface.inputs)
    if interface.advice and request.module is not None:
        raise UsageError(f"The shape that '{request.module}' gets is unknown. {interface.advice}.")
    if interface.advice and not interface.lookups:
        listing = Translation(document, interface, sized=False)
        if layers := listing.graph().unplaced:
            notice = (
                f"The file leaves the input's size open, so only its layers are listed. {interface.advice}."
            )
            return Model(
                source=source, graph=None, layers=layers, notices=(notice,),
                request=request, make_module=partial(_refuse, notice), declared=declared,
            )  # fmt: skip
    if interface.tokens and request.module is None:
        require_masks_in_range(interface.settings, request.input_range)
    translation = _translated(document, interface, request)
    part = None if request.module is None else translation.groups.part(request.module, translation.fed)
    graph = translation.graph(part)
    if not graph.inputs:
        raise ModelError(
            "No output of the model depends on a real input or an embedding, so there is nothing to measure."
        )
    assumptions = crosscheck(translation, graph, (part or translation).fed, request.input_range)
    assumptions += (parts.ASSUMPTION.format(request.module),) if part else ()
    graph = replace(graph, assumptions=graph.assumptions + assumptions)
    notices = (*map(free_notice, interface.settings), *sampling_notices(translation))
    return Model(
        source=source, graph=graph, notices=() if part else notices, parts=translation.groups.names,
        request=request, make_module=partial(GraphModule, graph), fed=(part or translation).fed,
        tokens={each.name: each.shape for each in interface.inputs if each.name in interface.tokens},
        embed=translation.lookups.embedded, declared=declared,
    )  # fmt: skip


def _translated(document: Document, interface: Interface, request: Request) -> Translation:
    """For one sample, up to any node that shows an open axis to be no batch, or a stand-in to matter."""
    # Without layers there is nothing to list, and a token model's lookups are found only at some length.
    translation = Translation(document, interface, sized=not interface.advice or bool(interface.lookups))
    mixing: dict[str, UnknownShape] | None = {}
    if interface.batch_advice and not interface.advice:
        mixing = mixing_nodes(
            translation, lambda n: Translation(document, interface_of(document, request, n))
        )
    if unknown_shapes := nodes_of_unknown_shape(translation) | (mixing or {}):
        translation = Translation(document, interface, unknown_shapes=unknown_shapes)
    if mixing is None:
        translation.b.assume(
            "The open batch axis is taken to be 1, as the model runs at no other length that was tried."
        )
    return translation


def _refuse(notice: str) -> NoReturn:
    raise ModelError(notice)
