"""Layers that only held inputs feed. Their results are constants, so the graph does not show them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from lipcheck.formats.onnx import listing
from lipcheck.formats.onnx.step import CONVERTERS, MAKES_LAYERS, Entry, OnnxNode
from lipcheck.graph import StoredLayer
from lipcheck.ops.inner import as_inner


class HeldLayers:
    def __init__(self) -> None:
        self._constants: set[Entry] = set()

    def add_input(self, entry: Entry) -> None:
        self._constants.add(entry)

    def follow(self, step: OnnxNode, made: Mapping[str, Entry]) -> None:
        if self._constants.isdisjoint(step.entries) or step.op in ("Shape", "Size"):
            return
        constants = [entry for entry in made.values() if not entry.values]
        self._constants.update(constants)
        if constants:
            for layer in self._layers(step):
                step.b.unplaced.append(replace(layer, op="unknown") if layer.obstacle else as_inner(layer))

    def _layers(self, step: OnnxNode) -> Iterator[StoredLayer]:
        stored = replace(step, entries=[None if each in self._constants else each for each in step.entries])
        if step.key in listing.RECURRENT:
            yield from listing.recurrent_layers(step)
        elif step.key in MAKES_LAYERS and any(stored.entries[:2]):
            if layer := listing.stored_layer(stored, None):
                yield layer
            elif tensor := listing.weights_held(stored):
                yield listing.unproved_layer(step, tensor, "only held inputs feed it")
        elif step.key not in CONVERTERS and (tensor := listing.weights_held(stored)):
            yield listing.unproved_layer(step, tensor, "only held inputs feed it")
