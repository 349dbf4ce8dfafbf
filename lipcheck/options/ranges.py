"""The inputs that `--input-range` and `--around` describe."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import is_zipfile

import numpy as np
import torch
from torch import Tensor

from lipcheck.config.values import as_interval, is_a_path
from lipcheck.errors import SettingError, UsageError
from lipcheck.gate.names import Names
from lipcheck.graph import Box, Graph, Shape, Value
from lipcheck.options.arrays import as_numbers, broadcasts, one_for_each, read_npz, shapes_of, split_numbers
from lipcheck.options.data.tables import SUFFIXES

if TYPE_CHECKING:
    from lipcheck.formats.polytopes import Polytopes
    from lipcheck.formats.vnnlib import Declared

_FORMS = "Give LO,HI such as 0,1 or [0,-5],[1,5], an .npz file with arrays lo and hi, or a .vnnlib file."
_END = r"\[[^\[\]]*\]|[^\[\],]+"


@dataclass(frozen=True, eq=False)
class PropertyBox(Box):
    """The range of a .vnnlib property, which names every entry and so never broadcasts."""

    assumptions: tuple[str, ...]
    members: Polytopes | None
    """The property's own region, where that is less than the box."""
    declared: Sequence[Declared] = ()


def read_range(given: Any, names: Sequence[str] | None = None) -> Box:
    if isinstance(given, Mapping):
        given = _by_name(given, names)
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and is_a_path(given))
    if is_file and (str(given).lower().endswith(SUFFIXES) or Path(given).is_dir()):
        raise SettingError(
            f"{given} is a table or a folder, which --data takes, and --input-range does not. {_FORMS}",
            "input_range",
        )
    if is_file and not (str(given).lower().endswith(".npz") or is_zipfile(given)):
        from lipcheck.formats.vnnlib import read_vnnlib

        hull = read_vnnlib(Path(given))
        return _checked(
            PropertyBox(hull.lo, hull.hi, hull.notices, None if hull.is_box else hull.region, hull.declared)
        )
    if is_file:
        given = list(read_npz(given, ["lo", "hi"]).values())
    ends = _split_ends(given) if isinstance(given, str) else given
    ends = list(ends) if np.iterable(ends) and not isinstance(ends, str) else [ends]
    if len(ends) != 2:
        raise SettingError(f"The input range {given!r:.80} does not have two ends. {_FORMS}", "input_range")
    lo, hi = (as_numbers(end, "The input range", _FORMS) for end in ends)
    if not (broadcasts(lo, tuple(hi.shape)) or broadcasts(hi, tuple(lo.shape))):
        raise SettingError(
            f"The input range's ends have the shapes {tuple(lo.shape)} and {tuple(hi.shape)}. Use one shape.",
            "input_range",
        )
    _checked(Box(lo, hi), names)
    return Box.of(lo, hi)


def _by_name(given: Mapping[Any, Any], listed: Sequence[str] | None) -> list[tuple[float, ...]]:
    """The two ends. An input's own name wins over a glob, and an input that has neither is free."""
    if not listed or not given:
        raise SettingError(
            "A range by name needs --input-names, and an entry such as speed=0,30.", "input_range"
        )
    names, ends = Names("input", len(listed), listed), dict[int, tuple[float, float]]()
    given = {str(key): pair for key, pair in given.items()}
    for key, pair in given.items():
        try:
            interval = as_interval(pair)
        except ValueError as error:
            raise SettingError(f"--input-range `{key}` {error}.", "input_range", key) from error
        for place in names.matching(key, "input_range", key):
            if (names[place] == key or names[place] not in given) and ends.setdefault(
                place, interval
            ) != interval:
                raise SettingError(
                    f"Two globs give `{names[place]}` different ranges. Give it one by its own name.",
                    "input_range",
                    key,
                )
    return list(zip(*(ends.get(place, (-np.inf, np.inf)) for place in range(names.count)), strict=True))


def _split_ends(text: str) -> Any:
    """Of `0,1`, or of `[0,-5],[1,5]`, where a number can stand for either list."""
    if both := re.fullmatch(rf"\s*({_END})\s*,\s*({_END})\s*", text):
        return [split_numbers(end) for end in both.groups()]
    return split_numbers(text)


def _checked(box: Box, names: Sequence[str] | None = None) -> Box:
    if (reversed_ends := box.lo > box.hi).any():
        place, count = int(reversed_ends.flatten().nonzero()[0]), reversed_ends.numel()
        entry = f" at entry {names[place] if names and len(names) == count else place}" * (count > 1)
        raise SettingError(
            f"The input range is reversed{entry}, and so empty: LO must be below HI.", "input_range"
        )
    if not ((box.lo < np.inf) & (box.hi > -np.inf)).all() or not (box.lo < box.hi).any():
        raise SettingError(
            f"The input range is empty or a single point: LO must be below HI. {_FORMS}", "input_range"
        )
    return box


def input_boxes(box: Box | None, graph: Graph) -> dict[Value, Box]:
    if box is None:
        return {}
    size = sum(value.size for value in graph.inputs)
    if isinstance(box, PropertyBox) and box.lo.numel() != size:
        raise SettingError(
            f"The property has {box.lo.numel():,} inputs, and the model takes {size:,}, in the shape "
            f"{shapes_of(graph.inputs)}. Give the property that belongs to this model.",
            "input_range",
        )
    if isinstance(box, PropertyBox):
        require_declared(box.declared, graph, "input_range")
    los, his = (one_for_each(end, graph.inputs, "The input range") for end in (box.lo, box.hi))
    return dict(zip(graph.inputs, map(Box, los, his), strict=True))


def require_declared(declared: Sequence[Declared], graph: Graph, option: str) -> None:
    """A property's tensors go by their order, so their shapes and any names must agree with that.

    Axes of length 1 do not change the order of entries, and nor does flattening.
    """
    known = {value.name: (value,) for value in (*graph.inputs, *graph.outputs)} | dict(graph.names)
    for is_input, values in ((True, graph.inputs), (False, graph.outputs)):
        own = [each for each in declared if each.is_input == is_input]
        if not own or (len(own) == 1 and not own[0].node and len(_long_axes(own[0].shape)) <= 1):
            continue
        what, listed = "inputs" if is_input else "outputs", [f"'{each.name}' {each.shape}" for each in values]
        for each, value in zip_longest(own, values):
            axes = [_long_axes(tensor.shape) for tensor in (each, value) if tensor]
            is_flat = len(axes) == 2 and math.prod(axes[0]) == math.prod(axes[1]) and min(map(len, axes)) <= 1
            is_alike = is_flat or (len(axes) == 2 and axes[0] == axes[1])
            name = each and (each.node or each.name)
            names_another = any(other in known.get(name or "", ()) and other is not value for other in values)
            is_unknown = each and each.node and len(values) > 1 and value not in known.get(each.node, ())
            if not is_alike or names_another or is_unknown:
                given = ", ".join(f"'{each.node or each.name}' {each.shape}" for each in own)
                raise SettingError(
                    f"The property declares the {what} {given}, and the model has {', '.join(listed)}. "
                    "Declare them in the model's order and shapes.",
                    option,
                )


def _long_axes(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]


def held_entries(box: Box | None, shapes: Mapping[str, Shape]) -> set[int]:
    """The entries of inputs of these shapes that the range keeps at one value."""
    if box is None:
        return set()
    inputs = [Value(name, shape) for name, shape in shapes.items()]
    parts = zip(one_for_each(box.lo == box.hi, inputs, "The input range"), inputs, strict=True)
    held = torch.cat([part.expand(value.shape).flatten() for part, value in parts])
    return set(held.nonzero().flatten().tolist())


def read_centre(given: Any) -> Tensor:
    if isinstance(given, str | os.PathLike):
        given = read_npz(given, ["x"])["x"]
    centre = as_numbers(given, "The sample of --around")
    if not centre.numel() or not centre.isfinite().all():
        raise UsageError("The sample of --around must be finite numbers.")
    return centre
