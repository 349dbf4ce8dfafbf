"""The one place where options become a function and a region."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck.errors import SettingError
from lipcheck.formats.model import Model
from lipcheck.gate.names import Names
from lipcheck.graph import Box, Graph, Value
from lipcheck.graph.box import exact
from lipcheck.measurement.sizes import at_other_sizes
from lipcheck.options.arrays import one_for_each, shapes_of
from lipcheck.options.ranges import PropertyBox, input_boxes
from lipcheck.options.samples import fitted
from lipcheck.options.settings import Settings
from lipcheck.proof.identity import minus_identity
from lipcheck.proof.problem import Ball, Problem, Region, Subset
from lipcheck.proof.transforms import compact, with_input_units, with_output_units, within_ball

_NEED_A_GRAPH = ("until", "around", "input_scale", "output_scale", "minus_identity", "gap", "gains")


def graph_of(model: Model, settings: Settings) -> Graph | None:
    """The model's own graph, cut at `--until`. None for weights alone, if no option needs more."""
    graph, name = model.graph, settings.until
    if graph is None:
        if option := next((each for each in _NEED_A_GRAPH if each in settings.given), None):
            raise needs_graph(option)
        return None
    if name is None:
        return graph
    if name not in graph.names:
        nearest = difflib.get_close_matches(name, graph.names, n=3, cutoff=0.4) or list(graph.names)[-3:]
        raise SettingError(
            f"The model has no layer or tensor '{name}'. Try one of: {', '.join(nearest)}.", "until"
        )
    return graph.ending_at(graph.names[name])


def known_graph(model: Model, settings: Settings) -> Graph:
    """`graph_of`, for a model that is known to have one."""
    graph = graph_of(model, settings)
    assert graph is not None
    return graph


def needs_graph(option: str) -> SettingError:
    return SettingError(
        f"--{option.replace('_', '-')} needs a graph, and this model has only weights. "
        "Give --arch or --input-shape.",
        option,
    )


def problem_of(model: Model, settings: Settings) -> Problem:
    """For a model that has a graph. The problem's inputs are the model's, divided by `input_units`."""
    graph = known_graph(model, settings)
    region, (common, scales) = _region(graph, settings), common_and_own_scales(graph, settings)
    divisors = _output_scales(graph, settings)
    if scales and region.ball:
        raise SettingError(
            "In the units of an --input-scale that differs between entries, the ball of --around is no ball. "
            "Give a box with --input-range, or use --norm inf.",
            "input_scale",
        )
    if settings.minus_identity:
        require_like_sizes(graph)

    def posed(reading: Graph) -> tuple[Graph, Region]:
        """The model as it was read at any one size."""
        if settings.minus_identity:
            reading = minus_identity(reading, settings.minus_identity, any_size=settings.any_size)
        inputs = dict(zip(graph.inputs, reading.inputs, strict=True))
        return with_input_units(
            with_output_units(reading, common, divisors),
            replace(region, boxes={inputs[value]: box for value, box in region.boxes.items()}),
            {inputs[value]: scale for value, scale in scales.items()},
        )

    others = _at_other_sizes(model, graph, settings) if settings.any_size else ()
    resized = tuple(posed(each)[0] for each in others)
    return Problem(
        *posed(graph), settings.norm, settings.any_size, resized, subset_of(graph, region, settings)
    )


def subset_of(graph: Graph, region: Region, settings: Settings) -> Subset | None:
    """For a property whose inputs do not fill their box."""
    if not isinstance(box := settings.input_range, PropertyBox) or not box.members:
        return None
    return Subset(box.members, input_units(graph, settings), Problem(graph, region).box)


def _at_other_sizes(model: Model, graph: Graph, settings: Settings) -> Iterator[Graph]:
    for other in filter(None, (graph_of(each, settings) for each in at_other_sizes(model))):
        if (len(other.inputs), len(other.outputs)) != (len(graph.inputs), len(graph.outputs)):
            raise SettingError(
                f"At the shape {shapes_of(other.inputs)} the model has other inputs or outputs, so no one "
                "bound covers every size. Leave out --any-size.",
                "any_size",
            )
        if not settings.minus_identity or _has_like_sizes(other):
            yield other


def input_units(graph: Graph, settings: Settings) -> Tensor:
    """What one unit of each of the problem's inputs is in the model's, laid end to end."""
    _, scales = common_and_own_scales(graph, settings)
    return torch.cat([scales.get(value, exact(1.0)).expand(value.shape).flatten() for value in graph.inputs])


def input_scales(graph: Graph, settings: Settings) -> Tensor:
    """What a slope's dx is divided by. A scale that all entries share is here, and not in `input_units`."""
    return common_and_own_scales(graph, settings)[0] * input_units(graph, settings)


def output_units(graph: Graph, settings: Settings) -> Tensor:
    pairs = zip(_output_scales(graph, settings), graph.outputs, strict=True)
    return torch.cat([scale.expand(value.shape).flatten() for scale, value in pairs])


def model_box(graph: Graph, settings: Settings) -> Box:
    """Around the region, in the model's own units."""
    return Problem(graph, _region(graph, settings)).box


def names_of(graph: Graph, settings: Settings) -> tuple[Names, Names]:
    """Of the inputs and the outputs. Raises unless each entry has one."""
    inputs, outputs = (sum(value.size for value in values) for values in (graph.inputs, graph.outputs))
    return Names("input", inputs, settings.input_names), Names("output", outputs, settings.output_names)


def in_model_units(points: Tensor, graph: Graph, settings: Settings) -> Tensor:
    """Points of the problem as inputs of the model. Rounding may not take them out of the range."""
    box = model_box(graph, settings)
    return (points * input_units(graph, settings)).clamp(box.lo, box.hi)


def assumptions_of(model: Model, settings: Settings) -> tuple[str, ...]:
    own = model.graph.assumptions if model.graph else ()
    return tuple(dict.fromkeys((*model.assumptions, *own, *_about_the_region(model, settings))))


def _about_the_region(model: Model, settings: Settings) -> Iterator[str]:
    if isinstance(settings.input_range, PropertyBox):
        yield from settings.input_range.assumptions
    if settings.has_region and (part := model.request.module):
        yield f"The region holds the inputs of '{part}' itself, and not those of the model around it."


def _region(graph: Graph, settings: Settings) -> Region:
    boxes = input_boxes(settings.input_range, graph)
    if settings.any_size:
        boxes = {
            value: Box.of(*(_per_channel(end, value, "input_range") for end in (box.lo, box.hi)))
            for value, box in boxes.items()
        }
    if settings.around is None or settings.within is None:
        return Region(boxes)
    centre, box = _centre(settings.around, graph), Problem(graph, Region(boxes)).box
    if ((centre < box.lo) | (centre > box.hi)).any():
        raise SettingError("The sample of --around lies outside --input-range. Widen the range.", "around")
    return within_ball(graph, boxes, Ball(centre, settings.within, settings.norm))


def _centre(sample: Tensor, graph: Graph) -> Tensor:
    if sample.numel() != sum(value.size for value in graph.inputs):
        raise SettingError(
            f"--around takes one sample, and x has the shape {tuple(sample.shape)} where the model takes "
            f"{shapes_of(graph.inputs)}. For the first of several samples, store x[:1].",
            "around",
        )
    return (fitted(sample[None], graph) if len(graph.inputs) == 1 else sample).flatten()


def common_and_own_scales(graph: Graph, settings: Settings) -> tuple[float, Mapping[Value, Tensor]]:
    """A scale that all entries share multiplies the output instead, which leaves the region as it is."""
    if (scale := settings.input_scale) is None:
        return 1.0, {}
    scales = dict(zip(graph.inputs, one_for_each(scale, graph.inputs, "--input-scale"), strict=True))
    if (scale == scale.min()).all():
        return scale.min().item(), {}
    if settings.any_size:
        return 1.0, {value: _per_channel(each, value, "input_scale") for value, each in scales.items()}
    return 1.0, scales


def _output_scales(graph: Graph, settings: Settings) -> list[Tensor]:
    scale = exact(1.0) if settings.output_scale is None else settings.output_scale
    pairs = zip(one_for_each(scale, graph.outputs, "--output-scale"), graph.outputs, strict=True)
    return [_per_channel(each, value, "output_scale") if settings.any_size else each for each, value in pairs]


def _per_channel(tensor: Tensor, value: Value, option: str) -> Tensor:
    tensor, spatial = compact(tensor), len(value.shape) - 2
    if spatial > 0 and max(tensor.shape[-spatial:], default=1) > 1:
        raise SettingError(
            f"--{option.replace('_', '-')} differs from place to place, which means nothing at another size. "
            "With --any-size, give one number, or one for each channel.",
            option,
        )
    return tensor


def _has_like_sizes(graph: Graph) -> bool:
    def long_axes(value: Value) -> list[int]:
        return [length for length in value.shape if length != 1]

    def alike(x: Value, y: Value) -> bool:
        return long_axes(x) == long_axes(y) or (x.size == y.size and [x.size] in map(long_axes, (x, y)))

    return len(graph.inputs) == len(graph.outputs) and all(map(alike, graph.inputs, graph.outputs))


def require_like_sizes(graph: Graph) -> None:
    if not _has_like_sizes(graph):
        raise SettingError(
            "--minus-identity needs an output of the input's shape, and the model maps "
            f"{shapes_of(graph.inputs)} to {shapes_of(graph.outputs)}. "
            "Hold other inputs with --fix, or choose the output with --until.",
            "minus_identity",
        )
