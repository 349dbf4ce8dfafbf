"""The limits of a gate, checked for sense before any model is loaded."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from lipcheck.errors import SettingError, UsageError
from lipcheck.gate.requirements import RangeLimit, read_paths, read_ranges, read_signs
from lipcheck.report import Layer, prefixes

DEFAULT_GROWTH = 0.05
EVERY_LAYER = "*"
_STEP_OF_A_LAYER = re.compile(r"(#\d+)?/(linear|conv\w+|lstm|gru|rnn_\w+)(#\d+)?$")
"""As in `rnn/linear#2`, where one layer applies several matrices."""


@dataclass(frozen=True)
class Limits:
    max_bound: float | None
    max_layer: Mapping[str, float]
    """By glob. A layer that several globs match must meet them all."""
    max_module: Mapping[str, float]
    max_growth: float | None
    """None where there is no baseline."""
    tolerance: float
    ranges: tuple[RangeLimit, ...] = ()
    properties: tuple[str, ...] = ()

    @property
    def has_bounds(self) -> bool:
        """Whether some limit is on a constant: the network's, a layer's or a submodule's."""
        return bool(self.max_layer or self.max_module) or (self.max_bound, self.max_growth) != (None, None)

    @property
    def has_requirements(self) -> bool:
        return bool(self.ranges or self.properties)

    @classmethod
    def of(
        cls,
        *,
        max_bound: float | None = None,
        max_layer: float | Mapping[str, float] | None = None,
        max_module: Mapping[str, float] | None = None,
        max_growth: float | None = None,
        tolerance: float = 0.0,
        slope_range: Any = None,
        increasing: Any = None,
        decreasing: Any = None,
        output_range: Any = None,
        property: Any = None,
        has_baseline: bool = False,
        required: bool = True,
    ) -> Limits:
        if not isinstance(max_layer, Mapping):
            max_layer = {} if max_layer is None else {EVERY_LAYER: max_layer}
        if max_module is not None and not isinstance(max_module, Mapping):
            raise UsageError(
                f"`max_module` maps globs to limits, as in {{'blocks.*': 0.9}}, not {max_module!r}."
            )
        if max_growth is not None and not has_baseline:
            raise SettingError(
                "--max-growth needs a baseline to grow from. Add --baseline REPORT.json.", "max_growth"
            )
        if has_baseline:
            max_growth = non_negative(DEFAULT_GROWTH if max_growth is None else max_growth, "max_growth")
        if (tolerance := non_negative(tolerance, "tolerance")) >= 1:
            raise UsageError(f"--tolerance is a fraction below 1, such as 1e-6, not {tolerance}.")
        limits = cls(
            None if max_bound is None else non_negative(max_bound, "max_bound"),
            {str(glob): non_negative(limit, "max_layer") for glob, limit in max_layer.items()},
            {str(glob): non_negative(limit, "max_module") for glob, limit in (max_module or {}).items()},
            max_growth,
            tolerance,
            (
                *read_ranges(slope_range, "slope_range"),
                *read_signs(increasing, "increasing"),
                *read_signs(decreasing, "decreasing"),
                *read_ranges(output_range, "output_range"),
            ),
            read_paths(property),
        )
        if required and not (limits.has_bounds or limits.has_requirements):
            raise UsageError(
                "No limit was given, so there is nothing to check. Set one, such as --max-bound, "
                "--max-layer, --baseline or --slope-range, or write a config with `lipcheck init MODEL`."
            )
        return limits

    def on_layers(self, layers: Sequence[Layer]) -> Iterator[tuple[Layer, float]]:
        """Each linear layer that has a limit, with its strictest. A limit that covers nothing is an error."""
        linear = [layer for layer in layers if layer.kind == "linear"]
        for glob in self.max_layer:
            if not any(_covers(glob, layer) for layer in linear):
                raise SettingError(_explain_no_match(glob, linear), "max_layer", glob)
        for layer in linear:
            if limits := [limit for glob, limit in self.max_layer.items() if _covers(glob, layer)]:
                yield layer, min(limits)

    def on_modules(self, names: Sequence[str]) -> dict[str, float]:
        """Each submodule that has a limit, with its strictest."""
        for glob in self.max_module:
            if not (matched := [name for name in names if _matches(name, glob)]):
                raise SettingError(_explain_no_module(glob, names), "max_module", glob)
            # A list of modules is no function. It is covered where the glob reaches into it.
            passed_over = _with_parents(names) - _with_parents(matched)
            if lists := sorted(name for name in passed_over if _matches(name, glob)):
                raise SettingError(
                    f"The glob `{glob}` matches '{lists[0]}', of which no call is recorded. Name the modules "
                    f"inside it, as in `{lists[0]}.*`, or choose a glob that leaves it out.",
                    "max_module",
                    glob,
                )
        limits = {
            name: [limit for glob, limit in self.max_module.items() if _matches(name, glob)] for name in names
        }
        return {name: min(each) for name, each in limits.items() if each}


def _with_parents(names: Sequence[str]) -> set[str]:
    return {prefix for name in names for prefix in prefixes(name)}


def non_negative(value: Any, name: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(f"--{name.replace('_', '-')} must be a finite number, 0 or more, not {value!r}.")
    return number


def linear_layers_matching(layers: Sequence[Layer], globs: Sequence[str]) -> set[str]:
    """The names that `--layer` chooses: all without a glob. A glob that matches nothing is an error."""
    linear = [layer for layer in layers if layer.kind == "linear"]
    if not linear:
        raise UsageError(
            "The model has no dense or convolution layer. `lipcheck estimate` lists what it has."
        )
    for glob in globs:
        if not any(_covers(glob, layer) for layer in linear):
            raise SettingError(_explain_no_match(glob, linear), "layer")
    return {layer.name for layer in linear if any(_covers(glob, layer) for glob in globs or ["*"])}


def _covers(glob: str, layer: Layer) -> bool:
    return any(_matches(name, glob) for name in (layer.name, layer.inside, *layer.aliases) if name)


def _matches(name: str, glob: str) -> bool:
    """A name matches itself even if it has brackets, and a module's name covers all that it applies."""
    forms = (name, name.rsplit("#", 1)[0], _STEP_OF_A_LAYER.sub("", name))
    return any(each == glob or fnmatchcase(each, glob) for each in forms)


def _explain_no_match(glob: str, linear: Sequence[Layer]) -> str:
    if not linear:
        return (
            "The model has no dense or convolution layer, so --max-layer would check nothing. "
            "Limit the network with --max-bound instead."
        )
    return (
        f"The glob `{glob}` matches no dense or convolution layer. The model has "
        f"{_nearest(glob, [layer.name for layer in linear])}; `lipcheck estimate` lists them all."
    )


def _explain_no_module(glob: str, names: Sequence[str]) -> str:
    if not names:
        return (
            "The model has no submodules that can be run, so --max-module would check nothing. "
            "It needs a PyTorch model with its code and its input shape, or an ONNX export of one."
        )
    return f"The glob `{glob}` matches no submodule that runs. The model has {_nearest(glob, names)}."


def _nearest(glob: str, names: Sequence[str]) -> str:
    nearest = get_close_matches(glob, names, n=4, cutoff=0.4) or names[:4]
    return f"{', '.join(nearest)}{' and more' * (len(names) > len(nearest))}"
