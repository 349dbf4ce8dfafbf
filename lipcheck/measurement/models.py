"""Opens the model that a run is about, or its submodules."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from lipcheck.formats import load_model
from lipcheck.formats.implicit import VERSION_KEY
from lipcheck.formats.model import Model
from lipcheck.graph.digest import digest_of
from lipcheck.measurement.problem import known_graph, names_of
from lipcheck.options.request import read_shapes
from lipcheck.options.samples import sample_shape
from lipcheck.options.settings import Settings
from lipcheck.progress import track
from lipcheck.ranks import rank_count, require_alike

ModelLike = str | os.PathLike[str] | nn.Module | Model


def open_model(module_or_path: ModelLike, settings: Settings) -> Model:
    model = load_model(module_or_path, settings.request)
    if model.graph and (settings.input_names or settings.output_names):
        names_of(known_graph(model, settings), settings)
    if rank_count() > 1:  # The same files are not enough where a model's code imports others.
        require_alike({"model that they have built": digest_of(model.graph)})
    return model


def open_parts(model: Model, names: Sequence[str]) -> Iterator[tuple[str, Model]]:
    """Each of these submodules alone, read for all inputs. A module's code gives them all in one go."""
    whole = replace(model, request=replace(model.request, input_range=None))
    recorded: Mapping[str, Model] = {}
    if names and model.source.format != "onnx" and not hasattr(model.to_module(), VERSION_KEY):
        from lipcheck.formats.pytorch.record import record_parts

        recorded = record_parts(whole, names)
    for name in track("Bounding submodules", names):
        source = model.source.path or model.to_module()
        yield name, recorded.get(name) or load_model(source, replace(whole.request, module=name))


def open_for_samples(module_or_path: ModelLike, settings: Settings, data: Any) -> Model:
    """Where neither the model nor the options tell the shape of its input, the data does."""
    model = open_model(module_or_path, settings)
    if model.graph or data is None or settings.request.input_shapes or isinstance(module_or_path, Model):
        return model
    shape = (1, *sample_shape(data))
    request = replace(settings.request, input_shapes=read_shapes(shape))
    return open_model(module_or_path, replace(settings, request=request))
